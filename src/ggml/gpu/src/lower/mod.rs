//! Lowering: from a graph's nodes to kernel launches.
//!
//! A function here returns `None` for what the kernels cannot do, so a device supports a node if lowering it works.
//! A driver's own kernels take the problems that the tuner gives them, and the shared kernels all else.

mod argsort;
mod conv;
mod copy;
mod dsv4_hc;
mod epilogue;
mod flash_attn;
mod fusion;
mod mul_mat;
mod projections;
mod rearrange;
mod recurrent;
mod reductions;
mod rope;
#[cfg(test)]
pub(crate) mod tests;
mod topk_moe;
mod tuned;

use std::collections::VecDeque;
use std::sync::Arc;

pub use epilogue::Output;
pub use flash_attn::AttentionKernel;
use fusion::Step;
use ggml_abi::{Graph, Tensor, ggml_sort_order, ggml_tensor_flag, ggml_type};
use ggml_ops::{Cont, Cpy, Map, Op, Sleep};
use mul_mat::ConvertedActivations;
pub use rope::with_rope_parameters;

use crate::driver::{DriverKernels, Limits};
use crate::problem::{MAX_DECODE_TOKENS, Problem};
use crate::tuning::Verdict;
use crate::{Call, Launch, View, barriers};

/// Steps take scratch memory one after another, so that neighbours need no barrier, and wrap around past this much.
const SCRATCH_RING_BYTES: usize = 16 << 20;

/// What a graph is lowered for.
#[derive(Clone, Copy)]
pub(crate) struct Target {
    pub limits: Limits,
    /// Whether to use only kernels whose arithmetic does not depend on the batch.
    pub is_invariant: bool,
    pub driver_kernels: Option<&'static dyn DriverKernels>,
}

/// Where things are in device memory.
pub(crate) struct Addresses<'a> {
    /// `None` for a tensor that the device cannot reach.
    pub of_tensor: &'a dyn Fn(Tensor) -> Option<u64>,
    pub grids: u64,
    pub scratch: u64,
}

pub(crate) struct Plan {
    /// The launches of a set may run concurrently. A barrier stands between sets.
    pub sets: Vec<Vec<Launch>>,
    /// How much the launches use from the scratch address on.
    pub scratch_bytes: usize,
    /// If there are any, their launches are missing.
    pub untuned: Vec<Problem>,
}

/// What the tuner knows of a problem.
pub(crate) type Verdicts<'a> = &'a dyn Fn(&Problem) -> Option<Arc<Verdict>>;

pub(crate) fn has_work(node: &Tensor) -> bool {
    !node.op().is_empty() && !node.is_empty() && node.has_flag(ggml_tensor_flag::COMPUTE)
}

/// For `?` on a condition that a kernel needs.
fn require(holds: bool) -> Option<()> {
    holds.then_some(())
}

/// The bits of a signed parameter, for a kernel whose unsigned arithmetic wraps.
fn as_uint(value: i32) -> usize {
    value.cast_unsigned() as usize
}

impl Target {
    pub fn supports(&self, node: Tensor) -> bool {
        const SOMEWHERE: u64 = 1 << 20;
        if node.op().is_empty() || node.is_empty() {
            return true;
        }
        let of_tensor = |tensor: Tensor| Some(SOMEWHERE + tensor.view_offs() as u64);
        let addresses = Addresses { of_tensor: &of_tensor, grids: SOMEWHERE, scratch: SOMEWHERE };
        Lowering::new(self, &addresses, &|_| None).first_possible(&[Step::alone(node)]).is_some()
    }

    /// Lowers consecutive nodes of a graph. The error is the first node that cannot be lowered.
    pub fn plan(
        &self,
        graph: Graph,
        nodes: &[Tensor],
        addresses: &Addresses,
        verdicts: Verdicts,
    ) -> Result<Plan, Tensor> {
        let mut lowering = Lowering::new(self, addresses, verdicts);
        let mut rest: VecDeque<_> = nodes.iter().copied().filter(has_work).collect();
        while let Some(&node) = rest.front() {
            let nodes = rest.make_contiguous();
            let mut candidates = Step::tuned_candidates(graph, nodes, self);
            candidates.extend(Step::candidates(graph, nodes, self));
            lowering.first_possible(&candidates).ok_or(node)?.remove_from(&mut rest);
        }
        Ok(lowering.finish())
    }

    /// Lowers one problem by a variant of the driver's, or else by the shared kernels.
    pub fn plan_problem(&self, problem: &Problem, variant: Option<&str>, grids: u64, scratch: u64) -> Option<Plan> {
        let addresses = Addresses { of_tensor: &|_| None, grids, scratch };
        let mut lowering = Lowering::new(self, &addresses, &|_| None);
        lowering.by_variant(problem, variant)?;
        Some(lowering.finish())
    }

    /// Has the allocator keep the inputs of each fused step until its end, so that its result does not overwrite them.
    pub fn protect_fusions(&self, graph: Graph, keep: &mut dyn FnMut(Tensor, Tensor)) {
        let mut rest: VecDeque<_> = graph.nodes().iter().copied().filter(has_work).collect();
        while !rest.is_empty() {
            let nodes = rest.make_contiguous();
            let step = Step::candidates(graph, nodes, self).swap_remove(0);
            // The tuner has not spoken yet, so either may be taken.
            for step in Step::tuned_candidates(graph, nodes, self).first().into_iter().chain([&step]) {
                if let [_, .., last] = step.nodes[..] {
                    for input in step.inputs() {
                        keep(input.tensor.owner(), last);
                    }
                }
            }
            step.remove_from(&mut rest);
        }
    }
}

/// The launches of a graph so far. Its public methods are for [`DriverKernels`].
pub struct Lowering<'a> {
    pub limits: &'a Limits,
    /// Whether to use only kernels whose arithmetic does not depend on the batch.
    pub is_invariant: bool,
    driver_kernels: Option<&'static dyn DriverKernels>,
    verdicts: Verdicts<'a>,
    untuned: Vec<Problem>,
    addresses: &'a Addresses<'a>,
    calls: Vec<Call>,
    scratch_used: usize,
    scratch_bytes: usize,
    converted: Vec<ConvertedActivations>,
    /// The result of the last call, if its kernel can also quantize it to int8 for a mul_mat.
    quantizable: Option<View>,
}

impl<'a> Lowering<'a> {
    fn new(target: &'a Target, addresses: &'a Addresses<'a>, verdicts: Verdicts<'a>) -> Self {
        Self {
            limits: &target.limits,
            is_invariant: target.is_invariant,
            driver_kernels: target.driver_kernels,
            verdicts,
            untuned: Vec::new(),
            addresses,
            calls: Vec::new(),
            scratch_used: 0,
            scratch_bytes: 0,
            converted: Vec::new(),
            quantizable: None,
        }
    }

    fn finish(self) -> Plan {
        let finish =
            |set: Vec<Call>| set.into_iter().map(|call| call.finish(self.limits, self.addresses.grids)).collect();
        let sets = barriers::concurrent_sets(self.calls).into_iter().map(finish).collect();
        Plan { sets, scratch_bytes: self.scratch_bytes, untuned: self.untuned }
    }

    /// Whether this is a batch that a device with driver kernels keeps invariant, with the shared kernels too.
    fn is_invariant_decode(&self, n_tokens: usize) -> bool {
        self.driver_kernels.is_some() && n_tokens <= MAX_DECODE_TOKENS
    }

    /// `None` for a tensor that the device cannot reach.
    fn view(&self, tensor: Tensor) -> Option<View> {
        self.addresses.view(tensor)
    }

    /// For a source that may be absent. The outer `None` is for one that the device cannot reach.
    fn optional_view(&self, tensor: Option<Tensor>) -> Option<Option<View>> {
        match tensor {
            Some(tensor) => self.view(tensor).map(Some),
            None => Some(None),
        }
    }

    /// Device memory that lasts for this step.
    pub fn scratch(&mut self, ty: ggml_type, ne: [usize; 4]) -> View {
        let view = View::contiguous(ty, self.addresses.scratch + self.scratch_used as u64, ne);
        self.scratch_used += ty.row_bytes(view.n_elements()).next_multiple_of(256);
        self.scratch_bytes = self.scratch_bytes.max(self.scratch_used);
        view
    }

    /// Adds a launch, or returns `None` if the device cannot make it.
    pub fn push(&mut self, call: Call) -> Option<()> {
        require(call.is_possible(self.limits))?;
        self.converted.retain(|converted| !call.overwrites(&converted.source.bytes()));
        self.quantizable = None;
        if !call.is_empty() {
            self.calls.push(call);
        }
        Some(())
    }

    /// A kernel that ends in `each_element.h`, with a thread for each element of the result.
    pub fn each_element(&mut self, call: Call, output: &Output) -> Option<()> {
        self.push(output.attach(call).items(output.view.n_elements()))?;
        if !output.view.is_empty() {
            self.quantizable = Some(output.view);
        }
        Some(())
    }

    /// Lowers the first of the candidates that can be computed.
    fn first_possible<'s>(&mut self, candidates: &'s [Step]) -> Option<&'s Step> {
        if self.scratch_used > SCRATCH_RING_BYTES {
            self.scratch_used = 0;
            self.converted.clear();
        }
        let addresses = self.addresses;
        candidates.iter().find(|step| step.is_safe(addresses) && self.attempt(|this| step.lower(this)))
    }

    /// Keeps all the calls that `lower` adds if it succeeds, and none if it does not.
    fn attempt(&mut self, lower: impl FnOnce(&mut Self) -> Option<()>) -> bool {
        let n_calls = self.calls.len();
        let scratch_used = self.scratch_used;
        if lower(self).is_some() {
            return true;
        }
        // Many steps are declined outright, which must not cost the next ones their conversions.
        if self.calls.len() != n_calls || self.scratch_used != scratch_used {
            self.calls.truncate(n_calls);
            self.converted.clear();
            self.quantizable = None;
        }
        false
    }

    /// An operator that is not element-wise. Only those that [`fusion`] chains from have an epilogue in `output`.
    fn shared_kernel(&mut self, op: Op<Tensor>, output: &Output) -> Option<()> {
        let result = output.view;
        match op {
            Op::MulMat(_) | Op::MulMatId(_) => self.mul_mat(op, None, output),
            Op::OutProd(op) => self.out_prod(op, output),
            Op::SolveTri(op) => self.solve_tri(op, result),
            Op::FlashAttnExt(op) => self.flash_attn(self.flash_attn_views(op)?, result),
            Op::LightningIndexer(op) => self.lightning_indexer(op, output),
            Op::TopKMask(op) => self.top_k_mask(op, result),
            Op::Rope(op) => self.rope(self.rope_views(op)?, rope::Direction::Forward, result, None),
            Op::RopeBack(op) => self.rope(self.rope_views(op)?, rope::Direction::Back, result, None),

            Op::RmsNorm(op) => self.norm(op, None, output),
            Op::Norm(op) => self.norm(op, Some("SUBTRACTS_MEAN"), output),
            Op::L2Norm(op) => self.norm(op, Some("L2_NORM"), output),
            Op::GroupNorm(op) => self.group_norm(op, output),
            Op::SoftMax(op) => self.soft_max(op, result),
            Op::Sum(op) => self.sum(self.view(op.a)?, result),
            Op::SumRows(op) => self.sum_rows(self.view(op.a)?, result, 1),
            Op::Mean(op) => self.sum_rows(self.view(op.a)?, result, op.a.ne()[0]),
            Op::Cumsum(op) => self.cumsum(self.view(op.a)?, result),
            Op::Argmax(op) => self.argmax(self.view(op.a)?, result),
            Op::CountEqual(op) => self.count_equal(op, result),
            Op::Argsort(op) => self.argsort(self.view(op.a)?, op.order, false, result),
            Op::TopK(op) => self.argsort(self.view(op.a)?, ggml_sort_order::DESC, true, result),

            // For SLEEP, the backend does the waiting.
            Op::Dup(Map { a })
            | Op::Cont(Cont { a, .. })
            | Op::Cpy(Cpy { src: a, .. })
            | Op::Sleep(Sleep { a, .. }) => self.cpy(self.view(a)?, result),
            Op::Concat(op) => self.concat(op, result),
            Op::Set(op) => self.set(op, result),
            Op::Acc(op) => self.acc(op, result),
            Op::Repeat(op) => self.repeat(self.view(op.a)?, result),
            Op::GetRows(op) => self.get_rows(op, output),
            Op::SetRows(op) => self.set_rows(self.view(op.rows)?, self.view(op.ids)?, result),

            Op::Im2col(op) => self.im2col(self.patches_of_im2col(op, result)?, result),
            Op::Im2col3d(op) => self.im2col(self.patches_of_im2col_3d(op, result)?, result),
            Op::Col2im1d(op) => self.col2im_1d(op, output),
            Op::Conv2d(op) => self.conv_2d(op, result),
            Op::Conv3d(op) => self.conv_3d(op, result),
            Op::Conv2dDw(op) => self.conv_2d_dw(op, output),
            Op::ConvTranspose1d(op) => self.conv_transpose_1d(op, result),
            Op::ConvTranspose2d(op) => {
                self.conv_transpose(self.view(op.kernel)?, self.view(op.input)?, op.stride, result)
            }
            Op::Pool1d(op) => self.pool(op.input, op.pool, output),
            Op::Pool2d(op) => self.pool(op.input, op.pool, output),
            Op::Upscale(op) => self.upscale(op, output),

            Op::SsmConv(op) => self.ssm_conv(op, output),
            Op::SsmScan(op) => self.ssm_scan(op, result),
            Op::GatedDeltaNet(op) => self.gated_delta_net(self.gated_delta_net_views(op)?, result),
            Op::RwkvWkv6(op) => self.rwkv_wkv6(op, result),
            Op::RwkvWkv7(op) => self.rwkv_wkv7(op, result),
            Op::GatedLinearAttn(op) => self.gated_linear_attn(op, result),
            Op::Dsv4HcComb(op) => self.dsv4_hc_comb(op, result),
            Op::Dsv4HcPre(op) => self.dsv4_hc_pre(op, output),
            Op::Dsv4HcPost(op) => self.dsv4_hc_post(op, output),
            _ => self.rearrange(op, output),
        }
    }
}

impl Addresses<'_> {
    fn view(&self, tensor: Tensor) -> Option<View> {
        // An empty tensor may have no memory, but it must not pass for an absent one.
        let address = if tensor.is_empty() { self.grids + 16 } else { (self.of_tensor)(tensor)? };
        Some(View { layout: tensor.layout(), address })
    }
}
