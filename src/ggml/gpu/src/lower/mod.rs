//! From nodes to launches.
//!
//! A function here gives `None` for what the kernels cannot do. So a device supports a node if lowering it works.

mod attention;
mod copies;
mod formula;
mod fusion;
mod images;
mod products;
mod recurrent;
mod rope;
mod rows;
mod sorting;
#[cfg(test)]
pub(crate) mod tests;

use std::collections::VecDeque;

use formula::Output;
use fusion::Step;
use ggml_abi::{Graph, Tensor, ggml_op, ggml_tensor_flag, ggml_type};
use products::Form;

use crate::driver::Limits;
use crate::launch::Call;
use crate::view::View;
use crate::{Launch, waves};

/// Steps take scratch memory one after another, so that neighbours need no barrier, and start again past this much.
const SCRATCH_RING: usize = 16 << 20;

/// What a graph is lowered for.
#[derive(Clone, Copy)]
pub struct Target {
    pub limits: Limits,
    /// Whether to use only kernels whose arithmetic does not depend on the batch.
    pub is_invariant: bool,
}

/// Where things are in device memory.
pub struct Addresses<'a> {
    /// `None` for a tensor that the device cannot reach.
    pub of_tensor: &'a dyn Fn(Tensor) -> Option<u64>,
    pub grids: u64,
    pub scratch: u64,
}

pub struct Plan {
    pub waves: Vec<Vec<Launch>>,
    /// How much the launches use from the scratch address on.
    pub scratch_bytes: usize,
}

pub fn has_work(node: &Tensor) -> bool {
    !node.op().is_empty() && !node.is_empty() && node.has_flag(ggml_tensor_flag::COMPUTE)
}

impl Target {
    pub fn supports(&self, node: Tensor) -> bool {
        const SOMEWHERE: u64 = 1 << 20;
        let of_tensor = |tensor: Tensor| Some(SOMEWHERE + tensor.view_offs() as u64);
        let addresses = Addresses { of_tensor: &of_tensor, grids: SOMEWHERE, scratch: SOMEWHERE };
        node.op().is_empty() || node.is_empty() || Lowering::new(self, &addresses).step(&Step::alone(node)).is_some()
    }

    /// Lowers some neighbouring nodes of a graph, or gives the first that cannot be.
    pub fn plan(&self, graph: Graph, nodes: &[Tensor], addresses: &Addresses) -> Result<Plan, Tensor> {
        let mut lowering = Lowering::new(self, addresses);
        let mut rest: VecDeque<_> = nodes.iter().copied().filter(has_work).collect();
        while let Some(&node) = rest.front() {
            let mut choices = Step::choices(graph, rest.make_contiguous(), self).into_iter();
            let step = choices.find(|step| step.is_safe(addresses) && lowering.step(step).is_some()).ok_or(node)?;
            step.remove_from(&mut rest);
        }
        let finish =
            |wave: Vec<Call>| wave.into_iter().map(|call| call.finish(&self.limits, addresses.grids)).collect();
        let waves = waves::arrange(lowering.calls).into_iter().map(finish).collect();
        Ok(Plan { waves, scratch_bytes: lowering.scratch_bytes })
    }

    /// Has the operands of each fused step kept until its end, so that its result does not take their memory.
    pub fn protect_fusions(&self, graph: Graph, keep: &mut dyn FnMut(Tensor, Tensor)) {
        let mut rest: VecDeque<_> = graph.nodes().iter().copied().filter(has_work).collect();
        while !rest.is_empty() {
            let step = Step::choices(graph, rest.make_contiguous(), self).swap_remove(0);
            if let [_, .., last] = step.nodes[..] {
                step.inputs().for_each(|(_, input)| keep(input.owner(), last));
            }
            step.remove_from(&mut rest);
        }
    }
}

struct Lowering<'a> {
    limits: &'a Limits,
    is_invariant: bool,
    addresses: &'a Addresses<'a>,
    calls: Vec<Call>,
    scratch_used: usize,
    scratch_bytes: usize,
    /// Tokens that an earlier product has converted, and their copies.
    converted: Vec<(View, Form, View)>,
    /// The result of the last call, if its kernel can also round it for a product.
    roundable: Option<View>,
}

impl<'a> Lowering<'a> {
    fn new(target: &'a Target, addresses: &'a Addresses<'a>) -> Self {
        let (limits, is_invariant, calls, converted) = (&target.limits, target.is_invariant, Vec::new(), Vec::new());
        Self { limits, is_invariant, addresses, calls, scratch_used: 0, scratch_bytes: 0, converted, roundable: None }
    }

    fn view(&self, tensor: Tensor) -> Option<View> {
        self.addresses.view(tensor)
    }

    fn operands<const N: usize>(&self, node: Tensor) -> Option<[View; N]> {
        (0..N).map(|index| self.view(node.src(index)?)).collect::<Option<Vec<_>>>()?.try_into().ok()
    }

    /// An operand that may be absent. The outer `None` is for one that is out of reach.
    fn optional(&self, node: Tensor, index: usize) -> Option<Option<View>> {
        node.src(index).map_or(Some(None), |source| self.view(source).map(Some))
    }

    /// Memory that lasts for this step.
    fn scratch(&mut self, ty: ggml_type, ne: [usize; 4]) -> View {
        let view = View::contiguous(ty, self.addresses.scratch + self.scratch_used as u64, ne);
        self.scratch_used += ty.row_bytes(view.len()).next_multiple_of(256);
        self.scratch_bytes = self.scratch_bytes.max(self.scratch_used);
        view
    }

    fn push(&mut self, call: Call) -> Option<()> {
        call.is_possible().then_some(())?;
        self.converted.retain(|(source, ..)| !call.overwrites(&source.bytes()));
        self.roundable = None;
        self.calls.extend((!call.is_empty()).then_some(call));
        Some(())
    }

    /// A kernel with a thread for each element of the result.
    fn each_element(&mut self, call: Call, output: &Output) -> Option<()> {
        self.push(output.attach(call).items(output.view.len()))?;
        self.roundable = Some(output.view).filter(|result| result.len() > 0);
        Some(())
    }

    /// Adds a step's calls, or none of them.
    fn step(&mut self, step: &Step) -> Option<()> {
        if self.scratch_used > SCRATCH_RING {
            self.scratch_used = 0;
            self.converted.clear();
        }
        let before = self.calls.len();
        let outcome = step.lower(self);
        if outcome.is_none() {
            self.calls.truncate(before);
            self.converted.clear();
            self.roundable = None;
        }
        outcome
    }

    /// A node that is not element-wise. Only those that [`fusion`] chains from may have a formula in `output`.
    fn node(&mut self, node: Tensor, output: &Output) -> Option<()> {
        use ggml_op::*;
        let result = output.view;
        match node.op() {
            MUL_MAT | MUL_MAT_ID => self.product(node, None, output),
            OUT_PROD => self.outer_product(node, output),
            SOLVE_TRI => self.solve(node, result),
            FLASH_ATTN_EXT => self.attention(node, result),
            LIGHTNING_INDEXER => self.index_cells(node, output),
            TOP_K_MASK => self.mask_all_but_picked(node, result),
            ROPE | ROPE_BACK => self.rope(node, result, None),

            NORM | RMS_NORM | L2_NORM | GROUP_NORM => self.norm(node, output),
            SOFT_MAX => self.soft_max(node, result),
            SUM | SUM_ROWS | MEAN | CUMSUM | ARGMAX | COUNT_EQUAL => self.reduce(node, result),
            ARGSORT | TOP_K => self.sort(node, result),

            // The back end does the waiting of SLEEP.
            DUP | CPY | CONT | SLEEP => self.copy(self.view(node.src(0)?)?, result),
            CONCAT => self.concatenate(node, result),
            SET | ACC => self.update_window(node, result),
            REPEAT => self.repeat(node, result),
            GET_ROWS => self.get_rows(node, output),
            SET_ROWS => self.set_rows(node, result),
            PAD | PAD_REFLECT_1D | ROLL | TRI | DIAG | WIN_PART | WIN_UNPART | GET_REL_POS | ADD_REL_POS | ARANGE
            | TIMESTEP_EMBEDDING => self.rearrange(node, output),

            IM2COL | IM2COL_3D => self.image_to_columns(node, result),
            CONV_2D | CONV_3D => self.convolve(node, result),
            COL2IM_1D | CONV_TRANSPOSE_1D | CONV_TRANSPOSE_2D | CONV_2D_DW | SSM_CONV | POOL_1D | POOL_2D => {
                self.slide_window(node, output)
            }
            UPSCALE => self.resample(node, output),

            SSM_SCAN | RWKV_WKV6 | RWKV_WKV7 | GATED_LINEAR_ATTN | GATED_DELTA_NET => self.scan(node, result),
            DSV4_HC_COMB | DSV4_HC_PRE | DSV4_HC_POST => self.mix_streams(node, output),
            _ => None,
        }
    }
}

impl Addresses<'_> {
    fn view(&self, tensor: Tensor) -> Option<View> {
        // An empty tensor may have no memory, but it must not pass for an absent one.
        let address = if tensor.is_empty() { self.grids + 16 } else { (self.of_tensor)(tensor)? };
        Some(View { ty: tensor.ty(), address, ne: tensor.ne(), nb: tensor.nb() })
    }
}
