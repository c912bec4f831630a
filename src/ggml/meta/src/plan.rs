//! Turning a graph into each device's graphs, and the collective operations between them.

use std::cell::UnsafeCell;

use ::ggml_backend::{Aliased, debug, error};

use ggml_abi::*;
use ggml_core::{Context, graph};
use ggml_ops::{AddId, Op, Scale};
use rustc_hash::FxHashMap;

use crate::buffer::Owner;
use crate::sharding::{Sharding, Strided};
use crate::sharding_plan::{Cut, Distributed, ShardingPlan, Source};

/// The bytes of an owner, in some sharding, that a tensor covers.
pub struct Span {
    pub owner: Owner,
    pub sharding: Sharding,
    pub offset: usize,
    pub len: usize,
}

/// One device's nodes between two collective operations.
pub struct LocalGraph {
    pub graph: Graph,
    _context: Aliased<Context>,
}

/// A tensor in a device's scratch memory.
pub struct ScratchTensor {
    pub tensor: Tensor,
    pub device: usize,
    pub offset: usize,
}

pub enum Step {
    /// A graph for each device that has work.
    Compute(Vec<Option<LocalGraph>>),
    /// Adds up a partial tensor in place, which makes it a mirrored one.
    AllReduce(Span),
    /// Copies to a tensor in each device's scratch memory.
    AllGather(Span, Vec<Tensor>),
    /// Copies back from one.
    Scatter(Span, Tensor),
}

#[derive(Default)]
pub struct Plan {
    /// The graph's.
    pub uid: u64,
    pub steps: Vec<Step>,
    /// The shardings that it expects of tensors from elsewhere.
    pub assumed: Vec<(Owner, Sharding)>,
    /// The shardings that it leaves behind.
    pub produced: FxHashMap<Owner, Sharding>,
    /// They have no address yet.
    pub in_scratch: Vec<ScratchTensor>,
    pub scratch_bytes: usize,
    #[expect(clippy::vec_box, reason = "their addresses must not change")]
    structs: Vec<Box<UnsafeCell<ggml_tensor>>>,
}

/// Picks some of a node's sources.
type Choice<'a> = &'a dyn Fn(Tensor, &Distributed) -> bool;

#[derive(Clone)]
struct PendingNode {
    local: Tensor,
    /// Of the original, in the whole graph.
    use_count: usize,
}

struct Planner {
    graph: Graph,
    n_devices: usize,
    plan: Plan,
    shardings: FxHashMap<Owner, Sharding>,
    distributed: FxHashMap<Tensor, Distributed>,
    /// Each device's nodes since the last collective operation.
    pending: Vec<Vec<PendingNode>>,
    /// The scratch memory that the current node has taken.
    scratch_used: usize,
}

/// A failure is logged.
pub fn make(graph: Graph, n_devices: usize) -> Option<Plan> {
    let mut planner = Planner {
        graph,
        n_devices,
        plan: Plan { uid: graph.uid(), ..Plan::default() },
        shardings: FxHashMap::default(),
        distributed: FxHashMap::default(),
        pending: vec![Vec::new(); n_devices],
        scratch_used: 0,
    };
    for &node in graph
        .nodes()
        .iter()
        .filter(|node| node.has_flag(ggml_tensor_flag::COMPUTE) && !node.op().is_empty() && !node.is_empty())
    {
        if let Some(stray) = node.sources().chain([node]).find(|&tensor| Owner::of(tensor).is_none()) {
            error!("a meta device cannot compute with {stray:?}, which is not in its memory");
            return None;
        }
        planner.add(node)?;
    }
    planner.flush()?;
    Some(planner.plan)
}

fn owner_of(tensor: Tensor) -> Owner {
    Owner::of(tensor).expect("`make` has checked")
}

/// Turns an `ADD_ID` node into one that only passes its input on.
fn drop_bias(node: Tensor) -> Option<()> {
    let input = AddId::decode(node).ok()?.a;
    for slot in 0..GGML_MAX_SRC {
        node.set_src(slot, None);
    }
    Op::Scale(Scale { a: input, scale: 1.0, bias: 0.0 }).encode(node);
    Some(())
}

impl Planner {
    fn store(&mut self, tensor: ggml_tensor) -> Tensor {
        self.plan.structs.push(Box::new(UnsafeCell::new(tensor)));
        // SAFETY: the box stays as long as the plan.
        self.plan.structs.last().and_then(|cell| unsafe { Tensor::from_raw(cell.get()) }).expect("it was just stored")
    }

    /// A view of a device's tensor.
    fn alias(&mut self, of: Tensor, ne: [usize; 4], nb: [usize; 4], offset: usize) -> Tensor {
        let data = of.data().wrapping_add(offset).cast();
        let view_offs = of.view_offs() + offset;
        let buffer = of.buffer();
        let view_src = of.owner().as_ptr();
        let name = of.read().name;
        let view =
            self.store(ggml_tensor { buffer, nb, view_src, view_offs, data, name, ..ggml_tensor::new(of.ty(), ne) });
        if let Some(&ScratchTensor { device, offset: start, .. }) =
            self.plan.in_scratch.iter().rfind(|it| it.tensor == of)
        {
            self.plan.in_scratch.push(ScratchTensor { tensor: view, device, offset: start + offset });
        }
        view
    }

    fn sharding(&mut self, owner: Owner) -> Sharding {
        let assumed = &mut self.plan.assumed;
        let known = self.shardings.entry(owner).or_insert_with(|| {
            if !owner.is_fixed() {
                assumed.push((owner, owner.sharding()));
            }
            owner.sharding()
        });
        known.clone()
    }

    fn set_sharding(&mut self, owner: Owner, sharding: Sharding) {
        self.shardings.insert(owner, sharding.clone());
        self.plan.produced.insert(owner, sharding);
    }

    /// `None` for a view that cuts across the shards of its owner.
    fn distribute(&mut self, tensor: Tensor) -> Option<Distributed> {
        let owner = owner_of(tensor);
        let sharding = self.sharding(owner);
        if let Some(distributed) = self.distributed.get(&tensor) {
            // A partial tensor may have been reduced since.
            let sharding = if let Sharding::Sharded(_) = sharding { distributed.sharding.clone() } else { sharding };
            return Some(Distributed { sharding, parts: distributed.parts.clone() });
        }
        let distributed = if tensor == owner.tensor {
            let parts =
                (0..self.n_devices).map(|device| owner.part(device, &sharding).map(|part| self.store(part))).collect();
            Distributed { sharding, parts }
        } else {
            self.distribute_view(tensor, owner, sharding)?
        };
        self.distributed.insert(tensor, distributed.clone());
        Some(distributed)
    }

    fn distribute_view(&mut self, view: Tensor, owner: Owner, sharding: Sharding) -> Option<Distributed> {
        let wholes = self.distribute(owner.tensor)?.parts;
        let block_len = view.ty().block_len();
        let mut blocks =
            Strided { element: view.ty().block_bytes(), ne: view.ne(), nb: view.nb(), offset: view.view_offs() };
        let (sharding, parts, row_unit) = match owner.ownership(&sharding) {
            None => (sharding, vec![Some(blocks); self.n_devices], 1),
            Some(_) if view.is_empty() => {
                (Sharding::Mirrored, vec![Some(Strided { offset: 0, ..blocks }); self.n_devices], 1)
            }
            Some(ownership) => {
                if !blocks.ne[0].is_multiple_of(block_len) {
                    return None;
                }
                blocks.ne[0] /= block_len;
                match ownership.view(blocks)? {
                    (Sharding::Sharded(shards), parts) if shards.axis == 0 => {
                        (Sharding::along(0, shards.runs.scaled(view.ne()[0])?), parts, block_len)
                    }
                    (sharding, parts) => (sharding, parts, block_len),
                }
            }
        };
        let part = |(whole, part): (&Option<Tensor>, Option<Strided>)| {
            let Strided { ne: [len, ne1, ne2, ne3], nb, offset, .. } = part?;
            Some(self.alias((*whole)?, [len * row_unit, ne1, ne2, ne3], nb, offset))
        };
        Some(Distributed { sharding, parts: wholes.iter().zip(parts).map(part).collect() })
    }

    /// Ends the devices' current graphs.
    fn flush(&mut self) -> Option<()> {
        let build = |nodes: &mut Vec<PendingNode>| {
            // SAFETY: the context holds only the graph, and the two are kept together.
            let context = unsafe { Context::new(graph::overhead(nodes.len(), false), true)?.aliased() };
            let graph = context.graph(nodes.len(), false);
            for node in nodes.drain(..) {
                graph::push_counted_node(graph, node.local, node.use_count);
            }
            graph::assign_uid(graph);
            Some((!graph.nodes().is_empty()).then_some(LocalGraph { graph, _context: context }))
        };
        self.plan.steps.push(Step::Compute(self.pending.iter_mut().map(build).collect::<Option<_>>()?));
        Some(())
    }

    fn span(&mut self, tensor: Tensor) -> Span {
        let owner = owner_of(tensor);
        Span {
            owner,
            sharding: self.sharding(owner),
            offset: tensor.data().addr() - owner.tensor.data().addr(),
            len: tensor.n_bytes(),
        }
    }

    /// Makes a tensor whole on every device: where it lies if there is room, and else in scratch memory.
    fn mirror(&mut self, tensor: Tensor) -> Option<Distributed> {
        let owner = owner_of(tensor);
        match self.sharding(owner) {
            Sharding::Mirrored => {}
            Sharding::Partial(_) if !owner.is_fixed() => {
                self.flush()?;
                let span = self.span(owner.tensor);
                self.plan.steps.push(Step::AllReduce(span));
                self.set_sharding(owner, Sharding::Mirrored);
            }
            _ => return self.gather(tensor),
        }
        self.distribute(tensor)
    }

    fn gather(&mut self, tensor: Tensor) -> Option<Distributed> {
        // Leaves room for the padding that a device may read after a quantized matrix.
        const SPACING: usize = 4096;
        debug!("a meta device gathers {tensor:?}, whose shards do not suit its use");
        self.flush()?;
        let offset = self.scratch_used;
        self.scratch_used += (tensor.n_bytes() + SPACING).next_multiple_of(SPACING);
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(self.scratch_used);
        let copy =
            ggml_tensor { nb: tensor.nb(), name: tensor.read().name, ..ggml_tensor::new(tensor.ty(), tensor.ne()) };
        let copies: Vec<Tensor> = (0..self.n_devices).map(|_| self.store(copy)).collect();
        self.plan.in_scratch.extend(copies.iter().enumerate().map(|(device, &tensor)| ScratchTensor {
            tensor,
            device,
            offset,
        }));
        let span = self.span(tensor);
        let parts = copies.iter().copied().map(Some).collect();
        self.plan.steps.push(Step::AllGather(span, copies));
        Some(Distributed { sharding: Sharding::Mirrored, parts })
    }

    fn add(&mut self, node: Tensor) -> Option<()> {
        self.scratch_used = 0;
        let owner = owner_of(node);
        let has_memory_of_its_own = node == owner.tensor && !owner.is_fixed();
        if !has_memory_of_its_own
            && matches!(self.sharding(owner), Sharding::Partial(devices) if !devices.is_power_of_two())
        {
            self.mirror(node)?;
        }
        let mut sources = Vec::new();
        for (slot, source) in node.src_slots().into_iter().enumerate() {
            // A cast is its own second source.
            if let Some(tensor) = source.filter(|&source| source != node) {
                let distributed = self.distribute(tensor).or_else(|| self.gather(tensor))?;
                sources.push(Source { slot, tensor, distributed });
            }
        }

        // Each attempt makes more of the sources whole: the sums, then all that is computed, then the weights too.
        let is_sum = |distributed: &Distributed| matches!(distributed.sharding, Sharding::Partial(_));
        let attempts: [Choice; 4] = [
            &|_, _| false,
            &|source, distributed| is_sum(distributed) && !owner_of(source).is_fixed(),
            &|source, _| !owner_of(source).is_fixed(),
            &|_, _| true,
        ];
        for makes_whole in attempts {
            for Source { tensor, distributed, .. } in &mut sources {
                if distributed.sharding != Sharding::Mirrored && makes_whole(*tensor, distributed) {
                    *distributed = self.mirror(*tensor)?;
                }
            }
            let given = if has_memory_of_its_own { None } else { self.distribute(node) };
            if !has_memory_of_its_own && given.is_none() {
                continue;
            }
            if let Some(sharding_plan) = ShardingPlan::find(node, &sources, given.as_ref(), self.n_devices) {
                if has_memory_of_its_own {
                    self.set_sharding(owner, sharding_plan.sharding.clone());
                }
                let result = given.or_else(|| self.distribute(node))?;
                return self.emit(node, &result, &sources, &sharding_plan);
            }
        }

        // The result must lie in shards that cannot be computed on their own.
        let copy = self.gather(node)?;
        for source in &mut sources {
            if source.tensor.same_layout(node) && source.tensor.data() == node.data() {
                source.distributed = copy.clone();
            }
        }
        self.emit(
            node,
            &copy,
            &sources,
            &ShardingPlan { sharding: Sharding::Partial(1), cuts: vec![None; sources.len()] },
        )?;
        self.flush()?;
        let span = self.span(node);
        self.plan.steps.push(Step::Scatter(span, copy.parts[0]?));
        Some(())
    }

    fn emit(
        &mut self,
        node: Tensor,
        result: &Distributed,
        sources: &[Source],
        sharding_plan: &ShardingPlan,
    ) -> Option<()> {
        for (rank, device) in (0..self.n_devices).filter(|&device| sharding_plan.sharding.includes(device)).enumerate()
        {
            let local = result.parts[device]?;
            let mut slots = node.src_slots().map(|source| source.map(|_| local));
            for (source, cut) in sources.iter().zip(&sharding_plan.cuts) {
                let whole = source.distributed.parts[device]?;
                slots[source.slot] = Some(match cut {
                    None => whole,
                    Some(Cut { axis, runs }) => {
                        let mut ne = whole.ne();
                        let start = runs.start_of(device)?;
                        ne[*axis] = runs.share(device);
                        let steps = if *axis == 0 { start / whole.ty().block_len() } else { start };
                        self.alias(whole, ne, whole.nb(), steps * whole.nb()[*axis])
                    }
                });
            }
            local.set_op(node.op());
            local.set_op_params(node.op_params());
            for (slot, source) in slots.into_iter().enumerate() {
                local.set_src(slot, source);
            }
            // A bias belongs in just one term of a sum.
            if matches!(sharding_plan.sharding, Sharding::Partial(_)) && node.op() == ggml_op::ADD_ID && rank > 0 {
                drop_bias(local)?;
            }
            local.set_flags(node.flags());
            self.pending[device].push(PendingNode { local, use_count: self.graph.use_count(node) });
        }
        Some(())
    }
}
