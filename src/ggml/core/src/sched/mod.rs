//! The scheduler: computes one graph on several backends.
//!
//! [`assign`] chooses a backend for each node, [`split`] cuts the graph into runs on one backend and finds what must
//! be copied between them, and [`run`] does the copying and computing. An allocated graph can be computed again and
//! again at no cost but that last step.

mod assign;
mod run;
mod split;

use std::cell::RefCell;

use assign::Assignment;
use ggml_abi::{Graph, Tensor, ggml_backend_dev_type, ggml_status};
use ggml_backend::{Aliased, Backend, BufferType, Event, Status, abort, error, require};
use split::Plan;

use crate::alloc::{Fit, GraphAllocator};

/// How many computations can be under way at once, each with its own copies of the inputs, in a pipelined scheduler.
const PIPELINE_DEPTH: usize = 4;

/// One of the scheduler's backends. Its index among them is its `backend_id`.
struct SchedBackend {
    handle: Backend,
    /// Where the tensors that it computes lie.
    buft: BufferType,
    /// If pipelined and the device has events: for each copy of the inputs, when the backend is done with it.
    done: Vec<Aliased<Event>>,
    /// If the backend can read results while it computes: when those reads are done.
    prefetched: Option<Aliased<Event>>,
}

impl SchedBackend {
    fn can_use(&self, buft: BufferType) -> bool {
        self.handle.device().can_use(buft)
    }

    fn supports(&self, node: Tensor) -> bool {
        self.handle.device().supports(node)
    }
}

/// What the eval callback is told.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EvalPhase {
    /// Before the node is computed. True asks to see its result.
    Before,
    /// False skips the rest of the split.
    After,
}

/// Why a new layout is needed.
#[derive(Clone, Copy, Debug)]
pub struct ReallocCause {
    pub backends_changed: bool,
    pub size_changed: bool,
}

pub type EvalCallback = Box<dyn Fn(Tensor, EvalPhase) -> bool>;
/// Given a backend, a weight in host memory, its copy and the split. True means that it has done the copying.
pub type CopyCallback = Box<dyn Fn(Backend, Tensor, Tensor, Graph) -> bool>;
pub type ReallocCallback = Box<dyn Fn(&Scheduler, Graph, ReallocCause)>;

#[derive(Default)]
pub struct Callbacks {
    pub eval: Option<EvalCallback>,
    pub copy: Option<CopyCallback>,
    pub realloc: Option<ReallocCallback>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Stage {
    /// No graph yet. The caller may assign tensors to backends.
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
    backends: Vec<SchedBackend>,
    n_copies: usize,
    offload: bool,
    state: RefCell<State>,
    pub callbacks: RefCell<Callbacks>,
}

impl Scheduler {
    /// The backends come in order of preference, the CPU last, each with the memory to compute in.
    ///
    /// With `pipelined`, a computation can start before the last has ended. With `offload`, large nodes go to a
    /// device that asks for them although their weights are in host memory.
    ///
    /// # Safety
    /// A graph that the scheduler has split must not be used once it has taken another, or is dropped.
    pub unsafe fn new(backends: &[(Backend, BufferType)], pipelined: bool, offload: bool) -> Self {
        let ends_with_cpu = backends.last().is_some_and(|(last, _)| last.device().kind() == ggml_backend_dev_type::CPU);
        require!(ends_with_cpu, "a scheduler's last backend must be a CPU");
        let n_copies = if pipelined { PIPELINE_DEPTH } else { 1 };
        let prepare = |&(backend, buft): &(Backend, BufferType)| {
            let device = backend.device();
            require!(device.can_use(buft), "{backend} cannot compute in {buft} memory");
            // SAFETY: an event's handle is lent to the backends only for a call.
            let new_event = || device.new_event().map(|event| unsafe { event.aliased() });
            let done = if pipelined { (0..n_copies).map(|_| new_event()).collect() } else { None };
            let prefetched = if backends.len() > 1 && backend.reads_async() { new_event() } else { None };
            SchedBackend { handle: backend, buft, done: done.unwrap_or_default(), prefetched }
        };
        let bufts: Vec<_> = backends.iter().map(|&(_, buft)| buft).collect();
        let state = State {
            stage: Stage::Fresh,
            assignment: Assignment::default(),
            plan: Plan::default(),
            // SAFETY: the caller does not use a graph's tensors after the next graph, or the scheduler's drop.
            allocator: unsafe { GraphAllocator::new(&bufts, true) },
            next_copy: 0,
        };
        Self {
            backends: backends.iter().map(prepare).collect(),
            n_copies,
            offload,
            state: state.into(),
            callbacks: RefCell::default(),
        }
    }

    pub fn backends(&self) -> impl ExactSizeIterator<Item = Backend> {
        self.backends.iter().map(|backend| backend.handle)
    }

    pub fn n_copies(&self) -> usize {
        self.n_copies
    }

    pub fn n_splits(&self) -> usize {
        self.state.borrow().plan.splits.len()
    }

    fn backend_id_of(&self, backend: Backend) -> usize {
        self.backends()
            .position(|other| other == backend)
            .unwrap_or_else(|| abort!("{backend} is not in this scheduler"))
    }

    pub fn buffer_type(&self, backend: Backend) -> BufferType {
        self.backends[self.backend_id_of(backend)].buft
    }

    pub fn buffer_size(&self, backend: Backend) -> usize {
        self.state.borrow().allocator.allocated_size(self.backend_id_of(backend))
    }

    /// Overrules the scheduler's choice for a tensor of the next graph.
    pub fn assign(&self, tensor: Tensor, backend: Backend) {
        self.state.borrow_mut().assignment.set(tensor, self.backend_id_of(backend));
    }

    pub fn backend_of(&self, tensor: Tensor) -> Option<Backend> {
        let State { assignment, plan, stage, .. } = &*self.state.borrow();
        // With a single backend, nothing is assigned.
        let only_choice =
            || (self.backends.len() == 1 && *stage != Stage::Fresh && plan.lifetimes.contains(tensor)).then_some(0);
        assignment.get(tensor).or_else(only_choice).map(|backend_id| self.backends[backend_id].handle)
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
        if self.backends.len() > 1 {
            assignment.complete(graph, &self.backends, self.offload).map_err(|node| {
                error!("no backend can compute {} for {node:?} where it must lie", node.op_name().to_string_lossy());
                ggml_status::FAILED
            })?;
        }
        plan.build(graph, &self.backends, assignment, self.n_copies, *next_copy);
        Ok(())
    }

    /// Splits a graph only to lay it out, and leaves it as it was.
    fn dry_run(&self, graph: Graph, lay_out: impl FnOnce(&mut GraphAllocator, &Plan) -> Status) -> Status {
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
        self.dry_run(graph, |allocator, plan| allocator.reserve(&plan.lifetimes))
    }

    /// The bytes that [`reserve`](Self::reserve) would take for each backend.
    pub fn measure(&self, graph: Graph) -> Result<Vec<usize>, ggml_status> {
        // What the caller has assigned for this graph counts, as it does when reserving.
        if self.state.borrow().stage != Stage::Fresh {
            self.reset();
        }
        self.dry_run(graph, |allocator, plan| {
            allocator.plan(&plan.lifetimes);
            Ok(())
        })?;
        Ok((0..self.backends.len()).map(|backend_id| self.state.borrow().allocator.planned_size(backend_id)).collect())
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
            if let Some(callback) = &self.callbacks.borrow().realloc {
                callback(
                    self,
                    graph,
                    ReallocCause { backends_changed: fit == Fit::OtherBufferType, size_changed: size != size_before },
                );
            }
            // Tensors are about to move, from under any work that is still queued.
            for backend in self.backends() {
                backend.synchronize();
            }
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
        run::run(&self.backends, &self.state.borrow().plan, &self.callbacks.borrow())
    }

    pub fn compute(&self, graph: Graph) -> Status {
        let result = self.compute_async(graph);
        self.synchronize();
        result.and_then(|()| self.backends().try_for_each(Backend::status))
    }

    /// Waits for every backend.
    pub fn synchronize(&self) {
        for backend in self.backends() {
            backend.synchronize();
        }
        // Every copy is free now. Starting from the first keeps the addresses of one token's graph for the next.
        if self.state.borrow().stage != Stage::Allocated
            && let Ok(mut state) = self.state.try_borrow_mut()
        {
            state.next_copy = 0;
        }
    }
}
