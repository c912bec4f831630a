//! Turning a graph into each device's graphs, and the exchanges between them.

use std::cell::UnsafeCell;

use ::ggml_backend::{Owned, debug, error};
use ggml_abi::ggml_op::*;
use ggml_abi::*;
use ggml_core::{Context, graph};
use rustc_hash::FxHashMap;

use crate::layout::{Layout, Strided};
use crate::memory::Owner;
use crate::way::{Placed, Sources, Way, find_way};

/// The bytes of an owner, in some layout, that a tensor covers.
pub struct Span {
    pub owner: Owner,
    pub layout: Layout,
    pub offset: usize,
    pub len: usize,
}

pub enum Step {
    /// A graph for each device that has work.
    Compute(Vec<Option<(Graph, Owned<Context>)>>),
    /// Makes a partial tensor a mirrored one, where it lies.
    Reduce(Span),
    /// Copies to a tensor in each device's scratch memory.
    Gather(Span, Vec<Tensor>),
    /// Copies back from one.
    Scatter(Span, Tensor),
}

#[derive(Default)]
pub struct Plan {
    pub steps: Vec<Step>,
    /// The layouts that it expects of tensors from elsewhere.
    pub assumed: Vec<(Owner, Layout)>,
    /// The layouts that it leaves behind.
    pub produced: FxHashMap<Owner, Layout>,
    /// The tensors that lie in scratch memory, each with its device and offset. They have no address yet.
    pub in_scratch: Vec<(Tensor, usize, usize)>,
    pub scratch_bytes: usize,
    #[expect(clippy::vec_box, reason = "their addresses must not change")]
    structs: Vec<Box<UnsafeCell<ggml_tensor>>>,
}

/// Picks some of a node's sources.
type Choice<'a> = &'a dyn Fn(Tensor, &Placed) -> bool;

struct Planner {
    graph: Graph,
    n_devices: usize,
    plan: Plan,
    layouts: FxHashMap<Owner, Layout>,
    placed: FxHashMap<Tensor, Placed>,
    /// Each device's nodes since the last exchange, with the originals' use counts.
    pending: Vec<Vec<(Tensor, usize)>>,
    /// The scratch memory that the current node has taken.
    scratch_used: usize,
}

/// A failure is logged.
pub fn make(graph: Graph, n_devices: usize) -> Option<Plan> {
    let (layouts, placed) = Default::default();
    let mut planner = Planner {
        graph,
        n_devices,
        plan: Plan::default(),
        layouts,
        placed,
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

impl Planner {
    fn store(&mut self, tensor: ggml_tensor) -> Tensor {
        let place = Box::new(UnsafeCell::new(tensor));
        self.plan.structs.push(place);
        // SAFETY: the box stays as long as the plan.
        self.plan.structs.last().and_then(|place| unsafe { Tensor::from_raw(place.get()) }).expect("it was just stored")
    }

    /// A view of a device's tensor.
    fn alias(&mut self, of: Tensor, ne: [usize; 4], nb: [usize; 4], offset: usize) -> Tensor {
        let (data, view_offs) = (of.data().wrapping_add(offset).cast(), of.view_offs() + offset);
        let (buffer, view_src, name) = (of.buffer(), of.owner().as_ptr(), of.read().name);
        let view =
            self.store(ggml_tensor { buffer, nb, view_src, view_offs, data, name, ..ggml_tensor::new(of.ty(), ne) });
        if let Some(&(_, device, start)) = self.plan.in_scratch.iter().rfind(|(tensor, ..)| *tensor == of) {
            self.plan.in_scratch.push((view, device, start + offset));
        }
        view
    }

    fn layout(&mut self, owner: Owner) -> Layout {
        let assumed = &mut self.plan.assumed;
        let known = self.layouts.entry(owner).or_insert_with(|| {
            assumed.extend((!owner.is_fixed()).then(|| (owner, owner.layout())));
            owner.layout()
        });
        known.clone()
    }

    fn set_layout(&mut self, owner: Owner, layout: Layout) {
        self.layouts.insert(owner, layout.clone());
        self.plan.produced.insert(owner, layout);
    }

    /// `None` for a view that cuts across the slices of its owner.
    fn place(&mut self, tensor: Tensor) -> Option<Placed> {
        let owner = owner_of(tensor);
        let layout = self.layout(owner);
        if let Some(placed) = self.placed.get(&tensor) {
            // A partial tensor may have been reduced since.
            let layout = if let Layout::Sliced(_) = layout { placed.layout.clone() } else { layout };
            return Some(Placed { layout, parts: placed.parts.clone() });
        }
        let placed = if tensor == owner.tensor {
            let parts =
                (0..self.n_devices).map(|device| owner.part(device, &layout).map(|part| self.store(part))).collect();
            Placed { layout, parts }
        } else {
            self.place_view(tensor, owner, layout)?
        };
        self.placed.insert(tensor, placed.clone());
        Some(placed)
    }

    fn place_view(&mut self, view: Tensor, owner: Owner, layout: Layout) -> Option<Placed> {
        let (wholes, block_len) = (self.place(owner.tensor)?.parts, view.ty().block_len());
        let mut blocks =
            Strided { element: view.ty().block_bytes(), ne: view.ne(), nb: view.nb(), offset: view.view_offs() };
        let (layout, parts, row_unit) = match owner.ownership(&layout) {
            None => (layout, vec![Some(blocks); self.n_devices], 1),
            Some(_) if view.is_empty() => {
                (Layout::Mirrored, vec![Some(Strided { offset: 0, ..blocks }); self.n_devices], 1)
            }
            Some(ownership) => {
                blocks.ne[0] = Some(blocks.ne[0]).filter(|len| len.is_multiple_of(block_len))? / block_len;
                match ownership.view(blocks)? {
                    (Layout::Sliced(slices), parts) if slices.axis == 0 => {
                        (Layout::along(0, slices.runs.scaled(view.ne()[0])?), parts, block_len)
                    }
                    (layout, parts) => (layout, parts, block_len),
                }
            }
        };
        let part = |(whole, part): (&Option<Tensor>, Option<Strided>)| {
            let Strided { ne: [len, ne1, ne2, ne3], nb, offset, .. } = part?;
            Some(self.alias((*whole)?, [len * row_unit, ne1, ne2, ne3], nb, offset))
        };
        Some(Placed { layout, parts: wholes.iter().zip(parts).map(part).collect() })
    }

    /// Ends the devices' current graphs.
    fn flush(&mut self) -> Option<()> {
        let build = |nodes: &mut Vec<(Tensor, usize)>| {
            let context = Context::new(graph::overhead(nodes.len(), false), true)?;
            let graph = context.graph(nodes.len(), false);
            nodes.drain(..).for_each(|(node, uses)| graph::push_counted_node(graph, node, uses));
            field!(graph.uid = graph::next_uid());
            Some((!graph.nodes().is_empty()).then_some((graph, context)))
        };
        self.plan.steps.push(Step::Compute(self.pending.iter_mut().map(build).collect::<Option<_>>()?));
        Some(())
    }

    fn span(&mut self, tensor: Tensor) -> Span {
        let owner = owner_of(tensor);
        Span {
            owner,
            layout: self.layout(owner),
            offset: tensor.data().addr() - owner.tensor.data().addr(),
            len: tensor.n_bytes(),
        }
    }

    /// Makes a tensor whole on every device: where it lies if there is room, and else in scratch memory.
    fn mirror(&mut self, tensor: Tensor) -> Option<Placed> {
        let owner = owner_of(tensor);
        match self.layout(owner) {
            Layout::Mirrored => {}
            Layout::Partial(_) if !owner.is_fixed() => {
                self.flush()?;
                let span = self.span(owner.tensor);
                self.plan.steps.push(Step::Reduce(span));
                self.set_layout(owner, Layout::Mirrored);
            }
            _ => return self.gather(tensor),
        }
        self.place(tensor)
    }

    fn gather(&mut self, tensor: Tensor) -> Option<Placed> {
        // Leaves room for the padding that a device may read after a quantized matrix.
        const SPACING: usize = 4096;
        debug!("a meta device gathers {tensor:?}, whose slices do not suit its use");
        self.flush()?;
        let offset = self.scratch_used;
        self.scratch_used += (tensor.n_bytes() + SPACING).next_multiple_of(SPACING);
        self.plan.scratch_bytes = self.plan.scratch_bytes.max(self.scratch_used);
        let copy =
            ggml_tensor { nb: tensor.nb(), name: tensor.read().name, ..ggml_tensor::new(tensor.ty(), tensor.ne()) };
        let copies: Vec<Tensor> = (0..self.n_devices).map(|_| self.store(copy)).collect();
        self.plan.in_scratch.extend(copies.iter().enumerate().map(|(device, &copy)| (copy, device, offset)));
        let (span, parts) = (self.span(tensor), copies.iter().copied().map(Some).collect());
        self.plan.steps.push(Step::Gather(span, copies));
        Some(Placed { layout: Layout::Mirrored, parts })
    }

    fn add(&mut self, node: Tensor) -> Option<()> {
        self.scratch_used = 0;
        let owner = owner_of(node);
        let has_memory_of_its_own = node == owner.tensor && !owner.is_fixed();
        if !has_memory_of_its_own
            && matches!(self.layout(owner), Layout::Partial(devices) if !devices.is_power_of_two())
        {
            self.mirror(node)?;
        }
        let mut sources = Sources::new();
        for (index, source) in node.src_slots().into_iter().enumerate() {
            if let Some(source) = source.filter(|&source| source != node) {
                sources.push((index, source, self.place(source).or_else(|| self.gather(source))?));
            }
        }

        // Each attempt makes more of the sources whole: the sums, then all that is computed, then the weights too.
        let is_sum = |placed: &Placed| matches!(placed.layout, Layout::Partial(_));
        let attempts: [Choice; 4] = [
            &|_, _| false,
            &|source, placed| is_sum(placed) && !owner_of(source).is_fixed(),
            &|source, _| !owner_of(source).is_fixed(),
            &|_, _| true,
        ];
        for makes_whole in attempts {
            for (_, source, placed) in &mut sources {
                if placed.layout != Layout::Mirrored && makes_whole(*source, placed) {
                    *placed = self.mirror(*source)?;
                }
            }
            let given = if has_memory_of_its_own { None } else { self.place(node) };
            let way = (has_memory_of_its_own || given.is_some())
                .then(|| find_way(node, &sources, given.as_ref(), self.n_devices));
            if let Some(way) = way.flatten() {
                if has_memory_of_its_own {
                    self.set_layout(owner, way.layout.clone());
                }
                let result = given.or_else(|| self.place(node))?;
                return self.emit(node, &result, &sources, &way);
            }
        }

        // The result must lie in slices that cannot be computed on their own.
        let copy = self.gather(node)?;
        sources
            .iter_mut()
            .filter(|(_, source, _)| source.same_layout(node) && source.data() == node.data())
            .for_each(|(.., placed)| *placed = copy.clone());
        self.emit(node, &copy, &sources, &Way { layout: Layout::Partial(1), cuts: vec![None; sources.len()] })?;
        self.flush()?;
        let span = self.span(node);
        self.plan.steps.push(Step::Scatter(span, copy.parts[0]?));
        Some(())
    }

    fn emit(&mut self, node: Tensor, result: &Placed, sources: &Sources, way: &Way) -> Option<()> {
        for (rank, device) in (0..self.n_devices).filter(|&device| way.layout.includes(device)).enumerate() {
            let local = result.parts[device]?;
            let mut slots = node.src_slots().map(|source| source.map(|_| local));
            for ((index, _, placed), cut) in sources.iter().zip(&way.cuts) {
                let whole = placed.parts[device]?;
                slots[*index] = Some(match cut {
                    None => whole,
                    Some((axis, runs)) => {
                        let (mut ne, start) = (whole.ne(), runs.start_of(device)?);
                        ne[*axis] = runs.share(device);
                        let steps = if *axis == 0 { start / whole.ty().block_len() } else { start };
                        self.alias(whole, ne, whole.nb(), steps * whole.nb()[*axis])
                    }
                });
            }
            // A bias belongs in just one term of a sum.
            let is_term = matches!(way.layout, Layout::Partial(_)) && node.op() == ADD_ID && rank > 0;
            local.set_op(if is_term { SCALE } else { node.op() });
            local.set_op_params(node.op_params());
            if is_term {
                slots[1..].fill(None);
                [1f32, 0.0].into_iter().enumerate().for_each(|(index, value)| local.set_param(index, value));
            }
            slots.into_iter().enumerate().for_each(|(index, source)| local.set_src(index, source));
            local.set_flags(node.flags());
            self.pending[device].push((local, self.graph.use_count(node)));
        }
        Some(())
    }
}
