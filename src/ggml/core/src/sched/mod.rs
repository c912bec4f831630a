//! The scheduler: computes one graph on several back ends.
//!
//! [`assign`] chooses a back end for each node, [`split`] cuts the graph into runs on one back end and finds what must
//! be copied between them, and [`run`] does the copying and computing. An allocated graph can be computed again and
//! again at no cost but that last step.

mod assign;
mod run;
mod split;

use std::cell::RefCell;

use assign::Assignment;
use ggml_abi::{Graph, Tensor, ggml_backend_dev_type, ggml_status};
use ggml_backend::{Backend, BufferType, Event, Owned, Status, abort, error, require};
use split::Plan;

use crate::alloc::{Fit, GraphAllocator};

/// How many computations can be under way at once, each with its own copies of the inputs, in a pipelined scheduler.
const PIPELINE_DEPTH: usize = 4;

/// One of the scheduler's back ends.
struct Lane {
    backend: Backend,
    /// Where the tensors that it computes lie.
    memory: BufferType,
    /// If pipelined and the device has events: for each copy of the inputs, when the back end is done with it.
    done: Vec<Owned<Event>>,
    /// If the back end can read results while it computes: when those reads are done.
    prefetched: Option<Owned<Event>>,
}

impl Lane {
    fn can_use(&self, memory: BufferType) -> bool {
        self.backend.device().can_use(memory)
    }

    fn supports(&self, node: Tensor) -> bool {
        self.backend.device().supports(node)
    }
}

/// What the eval callback is told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Moment {
    /// Before the node is computed. True asks to see its result.
    Before,
    /// False skips the rest of the split.
    After,
}

/// Why a new layout is needed.
#[derive(Clone, Copy, Debug)]
pub struct Misfit {
    pub backends_changed: bool,
    pub size_changed: bool,
}

pub type EvalCallback = Box<dyn Fn(Tensor, Moment) -> bool>;
/// Given a back end, a weight in host memory, its copy and the split. True means that it has done the copying.
pub type CopyCallback = Box<dyn Fn(Backend, Tensor, Tensor, Graph) -> bool>;
pub type MisfitCallback = Box<dyn Fn(&Scheduler, Graph, Misfit)>;

#[derive(Default)]
pub struct Callbacks {
    pub eval: Option<EvalCallback>,
    pub copy: Option<CopyCallback>,
    pub misfit: Option<MisfitCallback>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No graph yet. The caller may assign tensors to back ends.
    Fresh,
    Split,
    Allocated,
}

struct State {
    stage: Stage,
    assignment: Assignment,
    plan: Plan,
    allocator: GraphAllocator,
    /// The copy of the inputs that the next graph uses.
    next_copy: usize,
}

/// Its methods take `&self`, since callbacks may ask it questions while it works.
pub struct Scheduler {
    lanes: Vec<Lane>,
    n_copies: usize,
    offload: bool,
    state: RefCell<State>,
    pub callbacks: RefCell<Callbacks>,
}

impl Scheduler {
    /// The back ends come in order of preference, the CPU last, each with the memory to compute in.
    ///
    /// With `pipelined`, a computation can start before the last has ended. With `offload`, large nodes go to a
    /// device that asks for them although their weights are in host memory.
    pub fn new(backends: &[(Backend, BufferType)], pipelined: bool, offload: bool) -> Self {
        let ends_with_cpu = backends.last().is_some_and(|(last, _)| last.device().kind() == ggml_backend_dev_type::CPU);
        require!(ends_with_cpu, "a scheduler's last back end must be a CPU");
        let n_copies = if pipelined { PIPELINE_DEPTH } else { 1 };
        let lane = |&(backend, memory): &(Backend, BufferType)| {
            let device = backend.device();
            require!(device.can_use(memory), "{backend} cannot compute in {memory} memory");
            let done = (0..n_copies).map(|_| pipelined.then(|| device.new_event()).flatten());
            let prefetched = (backends.len() > 1 && backend.reads_async()).then(|| device.new_event()).flatten();
            Lane { backend, memory, done: done.collect::<Option<_>>().unwrap_or_default(), prefetched }
        };
        let memories: Vec<_> = backends.iter().map(|&(_, memory)| memory).collect();
        let state = State {
            stage: Stage::Fresh,
            assignment: Assignment::default(),
            plan: Plan::default(),
            allocator: GraphAllocator::new(&memories, true),
            next_copy: 0,
        };
        Self {
            lanes: backends.iter().map(lane).collect(),
            n_copies,
            offload,
            state: state.into(),
            callbacks: RefCell::default(),
        }
    }

    pub fn backends(&self) -> impl ExactSizeIterator<Item = Backend> {
        self.lanes.iter().map(|lane| lane.backend)
    }

    pub fn n_copies(&self) -> usize {
        self.n_copies
    }

    pub fn n_splits(&self) -> usize {
        self.state.borrow().plan.splits.len()
    }

    fn lane_of(&self, backend: Backend) -> usize {
        self.backends()
            .position(|other| other == backend)
            .unwrap_or_else(|| abort!("{backend} is not in this scheduler"))
    }

    pub fn buffer_type(&self, backend: Backend) -> BufferType {
        self.lanes[self.lane_of(backend)].memory
    }

    pub fn buffer_size(&self, backend: Backend) -> usize {
        self.state.borrow().allocator.allocated_size(self.lane_of(backend))
    }

    /// Overrules the scheduler's choice for a tensor of the next graph.
    pub fn assign(&self, tensor: Tensor, backend: Backend) {
        self.state.borrow_mut().assignment.set(tensor, self.lane_of(backend));
    }

    pub fn backend_of(&self, tensor: Tensor) -> Option<Backend> {
        let State { assignment, plan, stage, .. } = &*self.state.borrow();
        // With a single back end, nothing is assigned.
        let only_choice =
            || (self.lanes.len() == 1 && *stage != Stage::Fresh && plan.lifetimes.contains(tensor)).then_some(0);
        assignment.get(tensor).or_else(only_choice).map(|lane| self.lanes[lane].backend)
    }

    /// Forgets the graph and the assignments. The graph's tensors must not be computed again.
    pub fn reset(&self) {
        let state = &mut *self.state.borrow_mut();
        state.assignment.clear();
        state.stage = Stage::Fresh;
    }

    /// Assigns and splits a graph. Nodes that need a copy of a source get that copy as their source.
    pub fn split(&self, graph: Graph) -> Status {
        let State { stage, assignment, plan, next_copy, .. } = &mut *self.state.borrow_mut();
        *stage = Stage::Split;
        plan.clear();
        if self.lanes.len() > 1 {
            assignment.complete(graph, &self.lanes, self.offload).map_err(|node| {
                error!("no back end can compute {} for {node:?} where it must lie", node.op_name().to_string_lossy());
                ggml_status::FAILED
            })?;
        }
        plan.build(graph, &self.lanes, assignment, self.n_copies, *next_copy);
        Ok(())
    }

    /// Splits a graph only to lay it out, and leaves it as it was.
    fn rehearse(&self, graph: Graph, lay_out: impl FnOnce(&mut GraphAllocator, &Plan) -> Status) -> Status {
        self.synchronize();
        let result = self.split(graph).and_then(|()| {
            let State { plan, allocator, .. } = &mut *self.state.borrow_mut();
            let result = lay_out(allocator, plan);
            plan.restore_sources();
            result
        });
        self.reset();
        result
    }

    /// Allocates buffers for the largest graph, so that later ones need no more.
    pub fn reserve(&self, graph: Graph) -> Status {
        self.rehearse(graph, |allocator, plan| allocator.reserve(&plan.lifetimes))
    }

    /// The bytes that [`reserve`](Self::reserve) would take for each back end.
    pub fn measure(&self, graph: Graph) -> Result<Vec<usize>, ggml_status> {
        // What the caller has assigned for this graph counts, as it does when reserving.
        if self.state.borrow().stage != Stage::Fresh {
            self.reset();
        }
        self.rehearse(graph, |allocator, plan| {
            allocator.plan(&plan.lifetimes);
            Ok(())
        })?;
        Ok((0..self.lanes.len()).map(|lane| self.state.borrow().allocator.planned_size(lane)).collect())
    }

    /// Splits a graph and gives its tensors memory, so that its inputs can be set.
    pub fn allocate(&self, graph: Graph) -> Status {
        require!(
            self.state.borrow().stage != Stage::Allocated,
            "the scheduler must be reset before it takes another graph"
        );
        let size_before = self.state.borrow().plan.size;
        self.split(graph)?;
        let (fit, size) = {
            let State { allocator, plan, .. } = &*self.state.borrow();
            (allocator.fit(&plan.lifetimes), plan.size)
        };
        if fit != Fit::Fits {
            if let Some(callback) = &self.callbacks.borrow().misfit {
                callback(
                    self,
                    graph,
                    Misfit { backends_changed: fit == Fit::OtherMemory, size_changed: size != size_before },
                );
            }
            // Tensors are about to move, from under any work that is still queued.
            self.backends().for_each(Backend::synchronize);
        }
        let State { stage, allocator, plan, next_copy, .. } = &mut *self.state.borrow_mut();
        if fit != Fit::Fits {
            allocator.reserve(&plan.lifetimes).inspect_err(|_| plan.restore_sources())?;
        }
        allocator.place(&plan.lifetimes)?;
        *next_copy = (*next_copy + 1) % self.n_copies;
        *stage = Stage::Allocated;
        Ok(())
    }

    /// Queues the allocated graph. If there is none, `graph` is allocated first.
    pub fn compute_async(&self, graph: Graph) -> Status {
        let stage = self.state.borrow().stage;
        if stage == Stage::Split {
            self.reset();
        }
        if stage != Stage::Allocated {
            self.allocate(graph).map_err(|_| ggml_status::ALLOC_FAILED)?;
        }
        run::run(&self.lanes, &self.state.borrow().plan, &self.callbacks.borrow())
    }

    pub fn compute(&self, graph: Graph) -> Status {
        let result = self.compute_async(graph);
        self.synchronize();
        result.and_then(|()| self.backends().try_for_each(Backend::status))
    }

    /// Waits for every back end.
    pub fn synchronize(&self) {
        self.backends().for_each(Backend::synchronize);
        // Every copy is free now. Starting from the first keeps the addresses of one token's graph for the next.
        if self.state.borrow().stage != Stage::Allocated
            && let Ok(mut state) = self.state.try_borrow_mut()
        {
            state.next_copy = 0;
        }
    }
}
