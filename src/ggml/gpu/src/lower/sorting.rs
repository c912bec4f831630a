//! Ranking a row's values, and routing tokens to experts by that.

use ggml_abi::{Tensor, ggml_op, ggml_sort_order, ggml_type};

use super::Lowering;
use crate::launch::Call;
use crate::view::View;

/// The keys that a group can sort in shared memory.
const LARGEST_CHUNK: usize = 2048;

/// The nodes from a router's logits to the weights of the chosen experts.
pub struct Routing {
    pub logits: Tensor,
    /// What makes scores of the logits: `SOFT_MAX`, or `UNARY` for the sigmoid.
    pub gating: Option<ggml_op>,
    /// It counts for the ranking, and not for the weights.
    pub preference: Option<Tensor>,
    pub ranking: Tensor,
    pub used: usize,
    /// Whether the weights are a softmax of the chosen scores.
    pub is_softened: bool,
    /// The least and the greatest sum that the weights are divided by, if they are.
    pub bounds: Option<[f32; 2]>,
    /// The weights' last factor and offset.
    pub line: [f32; 2],
}

impl Lowering<'_> {
    /// Each pass leaves sorted runs, cut to the result's length. While that discards most keys, passes sort what is
    /// left in chunks again. After that they merge pairs of runs.
    pub(super) fn sort(&mut self, node: Tensor, result: View) -> Option<()> {
        let ([mut source], wanted) = (self.operands(node)?, result.ne[0]);
        let is_top_k = node.op() == ggml_op::TOP_K;
        let is_falling = is_top_k || node.enum_param(0) == Some(ggml_sort_order::DESC);
        let mut run = None;
        loop {
            let (len, call) = (source.ne[0], Call::new("sort.c"));
            let call = if source.ty == ggml_type::I64 {
                call.reads_raw("SOURCE", source)
            } else {
                call.reads("SOURCE", source)
            };
            let (call, span) = match run.filter(|_| 4 * wanted > LARGEST_CHUNK) {
                Some(run) => (call.count("run", run).items(len.next_multiple_of(2 * run) * source.rows()), 2 * run),
                None => {
                    let chunk =
                        [64, 256, LARGEST_CHUNK].into_iter().find(|&chunk| chunk >= len).unwrap_or(LARGEST_CHUNK);
                    let threads = (chunk / 2).clamp(self.limits.subgroup, self.limits.threads);
                    (call.constant("CHUNK", chunk).groups(len.div_ceil(chunk) * source.rows(), threads), chunk)
                }
            };
            let (runs, kept) = (len.div_ceil(span), span.min(wanted));
            // TOP_K promises no order, but a seeded sampler picks by position. So it is the CPU's.
            let call = call.count("kept", kept).count("swaps", usize::from(is_top_k && wanted > 1));
            let call = call.count("flip", if is_falling { u32::MAX as usize } else { 0 });
            if runs <= 1 {
                return self.push(call.writes("RESULT", result).only_if(node.src(0)?.ty() != ggml_type::I64));
            }
            (source, run) = (self.scratch(ggml_type::I64, [runs * kept, source.rows(), 1, 1]), Some(kept));
            self.push(call.writes_raw("RESULT", source))?;
        }
    }

    pub(super) fn route(&mut self, routing: &Routing, weights: Tensor) -> Option<()> {
        let (logits, weights) = (self.view(routing.logits)?, self.view(weights)?);
        let ([count, tokens, ..], [scale, offset]) = (logits.ne, routing.line);
        let preference = routing.preference.map_or(Some(None), |preference| self.view(preference).map(Some))?;
        let mut call = Call::new("route.c")
            .reads("LOGITS", logits)
            .may_read("PREFERENCE", preference, ggml_type::F32)
            .writes("IDS", self.view(routing.ranking)?)
            .writes("WEIGHTS", weights.reshaped([routing.used, tokens, 1, 1]))
            .when(routing.gating == Some(ggml_op::SOFT_MAX), |call| call.flag("BY_SOFTMAX"))
            .when(routing.gating == Some(ggml_op::UNARY), |call| call.flag("BY_SIGMOID"))
            .when(routing.is_softened, |call| call.flag("SOFTMAX_OF_CHOSEN"))
            .number("scale", scale)
            .number("offset", offset);
        if let Some([least, greatest]) = routing.bounds {
            call = call.flag("NORMALIZES").number("least_sum", least).number("greatest_sum", greatest);
        }
        let threads = count.next_power_of_two().max(self.limits.subgroup);
        self.push(call.groups(tokens, threads).only_if(threads <= self.limits.threads && weights.is_contiguous()))
    }
}
