//! Running a graph.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ggml_abi::{GGML_MAX_SRC, Graph, Tensor, ggml_status, ggml_tensor};
use ggml_backend::exception::Exception;
use ggml_backend::{Status, error, transfer};

use crate::failure::report;
use crate::mul_mat::nodes::{self as mul_mat, MulMats};
use crate::ops::{self, Node};
use crate::plan::{self, Step};
use crate::scratch::Scratch;
use crate::threads::{ThreadPool, Workers};
use crate::{attention, repack};

/// A scheduler gives the CPU one graph for each of its splits, in turn.
const MAX_PLANS: usize = 256;

pub struct Settings<'a> {
    pub n_threads: usize,
    /// Threads to use in place of the executor's own.
    pub pool: Option<&'a ThreadPool>,
    /// Compute each node by itself, with the plain twins of the fast kernels.
    pub use_ref: bool,
    /// Asked after each step.
    pub should_abort: &'a dyn Fn() -> Result<bool, Exception>,
}

/// What is kept from one graph to the next: threads and plans.
#[derive(Default)]
pub struct Executor {
    pool: ThreadPool,
    /// The newest last.
    plans: Vec<Plan>,
}

struct Plan {
    /// The graph's, or 0 if the plan is not to be used again.
    uid: u64,
    steps: Vec<Step>,
}

impl Executor {
    /// # Safety
    /// The graph's tensors must be in memory that the CPU can use, and no other thread may be changing them.
    pub unsafe fn run(&mut self, graph: Graph, settings: &Settings) -> Status {
        let uid = if settings.use_ref { 0 } else { graph.uid() };
        self.plans.retain(|plan| plan.uid != 0);
        let index = match self.plans.iter().rposition(|plan| plan.uid == uid) {
            Some(index) => index,
            None => {
                let steps = plan::make(graph, !settings.use_ref).map_err(|node| {
                    error!("the CPU cannot compute {node:?} by {}", node.op_name().to_string_lossy());
                    ggml_status::FAILED
                })?;
                self.plans.drain(..(self.plans.len() + 1).saturating_sub(MAX_PLANS));
                self.plans.push(Plan { uid, steps });
                self.plans.len() - 1
            }
        };
        let workers = settings.pool.unwrap_or(&self.pool).workers(settings.n_threads);
        for step in &self.plans[index].steps {
            // SAFETY: the caller has promised host memory that no other thread changes, the earlier steps have computed
            // the operands, and the plan has checked what fusing demands.
            let computed = catch_unwind(AssertUnwindSafe(|| unsafe { compute(step, settings.use_ref, &workers) }));
            computed.map_err(|cause| report(step.node(), &*cause))?;
            if (settings.should_abort)().map_err(|exception| report(step.node(), &exception))? {
                return Err(ggml_status::ABORTED);
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`Executor::run`], and the step's operands must have been computed.
unsafe fn compute(step: &Step, use_ref: bool, workers: &Workers) {
    // SAFETY: the caller has promised computed operands in host memory. A step exists only for nodes that its function
    // supports.
    unsafe {
        match *step {
            Step::Op(node) => ops::compute(&Node::new(node, workers)),
            Step::Custom(node) => ops::custom::call(&Node::new(node, workers)),
            Step::FlashAttn(node) => attention::compute(node, use_ref, workers),
            Step::UnfusedAttention(node) => attention::unfused::compute(node, use_ref, workers),
            Step::MulMats(ref nodes) => mul_mat::compute(MulMats::Separate(nodes), use_ref, workers),
            Step::MulMatGlu { gate, up, glu } => mul_mat::compute(MulMats::Gated { gate, up, glu }, use_ref, workers),
            Step::RmsNormMul { norm, mul } => ops::norm::rms_norm_mul(&Node::new(mul, workers), norm),
            Step::InPlaceScan(nodes) => nodes.compute(workers),
            Step::Unpack(node) => compute_unpacked(node, use_ref, workers),
        }
    }
}

/// Computes a copy of the node whose repacked operands are ordinary copies. That is slow, and happens only if a
/// weight is put to another use than the one it was placed for.
///
/// # Safety
/// As for [`compute`].
#[cold]
unsafe fn compute_unpacked(node: Tensor, use_ref: bool, workers: &Workers) {
    let mut copy = node.read();
    let null = std::ptr::null_mut();
    let mut stand_ins: [(Option<ggml_tensor>, Scratch); GGML_MAX_SRC] = Default::default();
    for ((source, slot), (stand_in, memory)) in node.src_slots().into_iter().zip(&mut copy.src).zip(&mut stand_ins) {
        if let Some(source) = source.filter(|&source| repack::is_repacked(source)) {
            let [bytes] = memory.slices([source.n_bytes()]);
            transfer::read(source, 0, bytes);
            *slot = stand_in.insert(ggml_tensor {
                data: bytes.as_mut_ptr().cast(),
                buffer: null,
                view_src: null.cast(),
                ..source.read()
            });
        }
    }
    // SAFETY: the copy and its stand-ins live until this returns.
    unsafe {
        let step = Tensor::from_raw(&raw mut copy).and_then(Step::unfused);
        compute(&step.expect("the node was supported"), use_ref, workers);
    }
}
