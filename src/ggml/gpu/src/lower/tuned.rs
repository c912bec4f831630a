//! Lowering a [`Problem`]: by the variant that the tuner has chosen, or by the shared kernels.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::Op;

use super::mul_mat::Operands;
use super::rope::Direction;
use super::{Lowering, Output, require};
use crate::View;
use crate::problem::{MulMats, Problem};

/// In decode a matrix is timed alone. The driver's kernel may then be this much slower, since in a model it also saves
/// the launches that are fused to it.
const FUSION_ALLOWANCE: f32 = 1.2;

impl Lowering<'_> {
    /// The problem of a node that is not a mul_mat.
    pub(super) fn problem_of(&self, node: Tensor) -> Option<Problem> {
        // These are only invariant in decode.
        require(!self.is_invariant)?;
        let result = self.view(node)?;
        // The tuner's samples are aligned, and kernels are compiled for that.
        let is_like_a_sample = |view: View| !view.is_empty() && (view.ty.is_quantized() || view.has_aligned_rows());
        match Op::decode(node).ok()? {
            Op::FlashAttnExt(op) => {
                let op = self.flash_attn_views(op)?;
                require([op.q, op.k, op.v, result].into_iter().all(is_like_a_sample) && op.k.ne[2] == op.v.ne[2])?;
                require(
                    op.mask
                        .is_none_or(|mask| mask.ne[2] == 1 && mask.ty == ggml_type::F16 && mask.is_contiguous_rows()),
                )?;
                Some(Problem::FlashAttn { op, result })
            }
            Op::GatedDeltaNet(op) => {
                let op = self.gated_delta_net_views(op)?;
                require([op.q, op.k, op.v, op.state, result].into_iter().all(is_like_a_sample))?;
                Some(Problem::GatedDeltaNet { op, result })
            }
            _ => None,
        }
    }

    /// `None` leaves the problem's nodes to smaller steps, or to the shared kernels. A problem without a verdict is
    /// noted and skipped: the plan is made again when it has one.
    pub(super) fn tuned(&mut self, problem: &Problem) -> Option<()> {
        if let Problem::MulMat(mul_mats) = problem
            && (problem.is_decode() || self.is_invariant)
        {
            return self.invariant_mul_mats(mul_mats);
        }
        let Some(verdict) = (self.verdicts)(problem) else {
            self.untuned.push(problem.clone());
            return Some(());
        };
        require(!verdict.trials.is_empty())?;
        self.by_variant(problem, verdict.winner(1.0))
    }

    /// The variants for decode all give the same bits, whatever is fused to them, and the shared kernels give others.
    /// So each matrix belongs to one or the other in every batch, by its verdict for a single token.
    fn invariant_mul_mats(&mut self, mul_mats: &MulMats) -> Option<()> {
        let mut untuned = Vec::new();
        let mut for_one_token = None;
        for matrix in &mul_mats.matrices {
            let alone = Problem::MulMat(mul_mats.of_token(matrix, 0));
            match (self.verdicts)(&alone) {
                Some(verdict) => for_one_token = Some(verdict.winner(FUSION_ALLOWANCE)?.to_owned()),
                None => untuned.push(alone),
            }
        }
        let problem = Problem::MulMat(mul_mats.clone());
        let verdict = (self.verdicts)(&problem);
        if verdict.is_none() {
            untuned.push(problem.clone());
        }
        if !untuned.is_empty() {
            self.untuned.append(&mut untuned);
            return Some(());
        }
        if let Some(variant) = verdict?.fastest() {
            return self.by_variant(&problem, Some(variant));
        }
        // No variant is sound for this batch, so the one that is for a single token takes each in turn.
        require(mul_mats.is_plain())?;
        for token in 0..mul_mats.n_tokens() {
            let problem = Problem::MulMat(mul_mats.of_token(&mul_mats.matrices[0], token));
            self.by_variant(&problem, for_one_token.as_deref())?;
        }
        Some(())
    }

    /// Without a variant, by the shared kernels.
    pub(super) fn by_variant(&mut self, problem: &Problem, variant: Option<&str>) -> Option<()> {
        match (variant, problem) {
            (Some(variant), _) => self.driver_kernels?.lower(self, problem, variant),
            (None, Problem::MulMat(mul_mats)) => self.mul_mats_in_turn(mul_mats),
            (None, &Problem::FlashAttn { op, result }) => self.flash_attn(op, result),
            (None, &Problem::GatedDeltaNet { op, result }) => self.gated_delta_net(op, result),
        }
    }

    /// By the shared kernels, one operator after another.
    fn mul_mats_in_turn(&mut self, problem: &MulMats) -> Option<()> {
        let MulMats { ids, src_prec, .. } = *problem;
        let mut activations = problem.activations;
        if let Some(norm) = problem.norm {
            let normalized = self.scratch(ggml_type::F32, activations.ne);
            let output = norm.weight.map_or(Output::plain(normalized), |weight| Output::scaled(normalized, weight));
            self.norm_rows(activations, norm.eps, None, &output)?;
            activations = normalized;
        }
        for matrix in &problem.matrices {
            let mut output = matrix.output.clone();
            if let Some(gate) = matrix.gate {
                let gate_values = self.scratch(ggml_type::F32, output.view.ne);
                self.mul_mat_views(
                    Operands { weights: gate, activations, ids, src_prec },
                    &Output::plain(gate_values),
                )?;
                output = output.with_gate_values(gate_values);
            }
            if matrix.rope.is_some() || matrix.cache.is_some() {
                output.view = self.scratch(ggml_type::F32, output.view.ne);
            }
            self.mul_mat_views(Operands { weights: matrix.weights, activations, ids, src_prec }, &output)?;
            if let Some(mut op) = matrix.rope {
                op.a = output.view.reshaped(op.a.ne);
                let result = matrix.cache.map_or(matrix.output.view.reshaped(op.a.ne), |cache| cache.table);
                self.rope(op, Direction::Forward, result, matrix.cache.map(|cache| cache.rows))?;
            } else if let Some(cache) = matrix.cache {
                self.set_rows(output.view, cache.rows, cache.table)?;
            }
        }
        Some(())
    }
}
