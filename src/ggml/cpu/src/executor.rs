//! Running a graph.

use std::panic::{AssertUnwindSafe, catch_unwind};

use ggml_abi::{GGML_MAX_SRC, Graph, Tensor, ggml_status, ggml_tensor};
use ggml_backend::exception::Exception;
use ggml_backend::{Status, error, transfer};

use crate::failure::report;
use crate::matmul::nodes::{self as products, Products};
use crate::ops::{self, Node};
use crate::plan::{self, Step};
use crate::scratch::Scratch;
use crate::threads::{Pool, Workers};
use crate::{attention, repack};

/// A scheduler gives the CPU one graph for each of its splits, in turn.
const MOST_PLANS: usize = 256;

pub struct Settings<'a> {
    pub threads: usize,
    /// Threads to use in place of the executor's own.
    pub pool: Option<&'a Pool>,
    /// Compute each node by itself, with the plain twins of the fast kernels.
    pub is_plain: bool,
    /// Asked after each step.
    pub should_stop: &'a dyn Fn() -> Result<bool, Exception>,
}

/// What is kept from one graph to the next: threads and plans.
#[derive(Default)]
pub struct Executor {
    pool: Pool,
    /// By the graphs' `uid`, the newest last.
    plans: Vec<(u64, Vec<Step>)>,
}

impl Executor {
    /// # Safety
    /// The graph's tensors must be in memory that the CPU can use, and no other thread may be changing them.
    pub unsafe fn run(&mut self, graph: Graph, settings: &Settings) -> Status {
        let uid = if settings.is_plain { 0 } else { graph.uid() };
        self.plans.retain(|&(known, _)| known != 0);
        let index = match self.plans.iter().rposition(|&(known, _)| known == uid) {
            Some(index) => index,
            None => {
                let steps = plan::make(graph, !settings.is_plain).map_err(|node| {
                    error!("the CPU cannot compute {node:?} by {}", node.op_name().to_string_lossy());
                    ggml_status::FAILED
                })?;
                self.plans.drain(..(self.plans.len() + 1).saturating_sub(MOST_PLANS));
                self.plans.push((uid, steps));
                self.plans.len() - 1
            }
        };
        let workers = settings.pool.unwrap_or(&self.pool).workers(settings.threads);
        for step in &self.plans[index].1 {
            // SAFETY: the caller's promise, and the plan has checked what fusing demands.
            let computed = catch_unwind(AssertUnwindSafe(|| unsafe { compute(step, settings.is_plain, &workers) }));
            computed.map_err(|cause| report(step.node(), &*cause))?;
            if (settings.should_stop)().map_err(|exception| report(step.node(), &exception))? {
                return Err(ggml_status::ABORTED);
            }
        }
        Ok(())
    }
}

/// # Safety
/// As for [`Executor::run`], and the step's operands must have been computed.
unsafe fn compute(step: &Step, is_plain: bool, workers: &Workers) {
    // SAFETY: the caller's promise. A step exists only for nodes that its function supports.
    unsafe {
        match *step {
            Step::Operator(node, operator) => operator(&Node::new(node, workers)),
            Step::Attention(node) => attention::compute(node, is_plain, workers),
            Step::UnfusedAttention(node) => attention::unfused::compute(node, is_plain, workers),
            Step::Products(ref nodes) => products::compute(Products::Separate(nodes), is_plain, workers),
            Step::Gated { gates, products, glu } => {
                products::compute(Products::Gated { gates, products, glu }, is_plain, workers)
            }
            Step::WeightedNorm { norm, product } => ops::norm::weighted_rms(&Node::new(product, workers), norm),
            Step::Unpacking(node) => compute_unpacked(node, is_plain, workers),
        }
    }
}

/// Computes a copy of the node whose repacked operands are ordinary copies. That is slow, and happens only if a
/// weight is put to another use than the one it was placed for.
///
/// # Safety
/// As for [`compute`].
#[cold]
unsafe fn compute_unpacked(node: Tensor, is_plain: bool, workers: &Workers) {
    let (mut copy, null) = (node.read(), std::ptr::null_mut());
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
        let step = Tensor::from_raw(&raw mut copy).and_then(Step::alone);
        compute(&step.expect("the node was supported"), is_plain, workers);
    }
}
