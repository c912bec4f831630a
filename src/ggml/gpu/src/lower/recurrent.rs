//! Operators that carry a state from token to token, and those of hyper-connections.

use ggml_abi::{Tensor, ggml_op, ggml_type};

use super::Lowering;
use super::formula::Output;
use crate::launch::Call;
use crate::view::View;

/// A line of a state must fit in a team's registers.
const DEEPEST: usize = 1024;

impl Lowering<'_> {
    pub(super) fn scan(&mut self, node: Tensor, result: View) -> Option<()> {
        let call = Call::new("scan.c");
        let named = |call: Call, names: &[&str], views: &[View]| {
            names.iter().zip(views).fold(call, |call, (name, &view)| call.reads(name, view))
        };
        let (mut scale, mut kept, mut is_transposed) = (1.0, 1, false);
        let (call, states, ne, depth) = match node.op() {
            ggml_op::SSM_SCAN => {
                let [states, operands @ .., slots] = self.operands::<7>(node)?;
                kept = node.param(0);
                let call = named(call.flag("STATE_SPACE"), &["VALUES", "STEPS", "RATES", "KEYS", "QUERIES"], &operands);
                (call.reads_indices("SLOTS", slots), states, operands[0].ne, states.ne[0])
            }
            ggml_op::GATED_DELTA_NET => {
                let [operands @ .., states] = self.operands::<6>(node)?;
                let ne = operands[2].ne;
                (kept, scale) = (node.param(0), 1.0 / (ne[0] as f32).sqrt());
                let names = ["QUERIES", "KEYS", "VALUES", "DECAYS", "RATES"];
                (named(call.flag("DELTA_NET"), &names, &operands), states, ne, ne[0])
            }
            op => {
                let mut operands: Vec<View> = node.sources().map(|source| self.view(source)).collect::<Option<_>>()?;
                let states = operands.pop()?;
                let [width, heads, all_tokens, _] = operands.first()?.ne;
                let ne = [width, heads, all_tokens.checked_div(states.ne[1])?, states.ne[1]];
                let bonuses = (op == ggml_op::RWKV_WKV6 && operands.len() == 5).then(|| operands.remove(3));
                // These list the tokens of all sequences together.
                operands.iter_mut().for_each(|view| (view.ne, view.nb[3]) = (ne, view.nb[2] * ne[2]));
                let call = if op == ggml_op::RWKV_WKV7 {
                    named(call.flag("RWKV7"), &["QUERIES", "DECAYS", "KEYS", "VALUES", "READERS", "WRITERS"], &operands)
                } else {
                    (is_transposed, scale) = (true, if bonuses.is_some() { 1.0 } else { node.param(0) });
                    let call = call.only_if(bonuses.is_none_or(View::is_contiguous));
                    let bonuses = bonuses.map(|all| all.reshaped([width, heads, 1, 1]));
                    named(
                        call.may_read("BONUSES", bonuses, ggml_type::F32),
                        &["KEYS", "VALUES", "QUERIES", "DECAYS"],
                        &operands,
                    )
                };
                (call, states, ne, width)
            }
        };
        let [width, heads, tokens, sequences] = ne;
        let as_lines = |all: View, n2, n3| {
            all.reshaped([depth, width, n2, n3]).permuted(if is_transposed { [1, 0, 2, 3] } else { [0, 1, 2, 3] })
        };
        let (outputs, slots) = (result.reshaped(ne), states.len().checked_div(depth * width * heads)?);
        let team = depth.next_power_of_two().min(self.limits.subgroup);
        let call = call
            .reads("STATES", as_lines(states, heads, slots))
            .writes("RESULT", outputs)
            .writes("KEPT", as_lines(result.moved(4 * outputs.len()), heads * sequences, usize::max(kept, 1)))
            .constant("DEPTH", depth)
            .constant("TEAM", team)
            .number("scale", scale)
            .items(width * heads * sequences * team);
        self.push(call.only_if(tokens > 0 && depth <= DEEPEST && states.is_contiguous() && result.ty == ggml_type::F32))
    }

    pub(super) fn mix_streams(&mut self, node: Tensor, output: &Output) -> Option<()> {
        let call = Call::new("streams.c");
        match node.op() {
            ggml_op::DSV4_HC_PRE => {
                let [streams, weights] = self.operands(node)?;
                let call = call.flag("READ").reads("STREAMS", streams).reads("WEIGHTS", weights);
                self.each_element(
                    call.constant("IS_GATED", node.param::<bool>(1).into()).number("scale", node.param(0)),
                    output,
                )
            }
            ggml_op::DSV4_HC_POST => {
                let [layer, streams, shares] = self.operands(node)?;
                let call = call.flag("WRITE").reads("LAYER", layer).reads("STREAMS", streams).reads("SHARES", shares);
                self.each_element(call.may_read("MIXING", self.optional(node, 3)?, ggml_type::F32), output)
            }
            _ => {
                let ([logits, scales, biases], result) = (self.operands(node)?, output.view);
                let call = call.reads("LOGITS", logits).reads("SCALES", scales).reads("BIASES", biases);
                let call =
                    call.writes("RESULT", result).number("epsilon", node.param(0)).count("rounds", node.param(1));
                self.push(call.items(result.ne[2]).only_if(result.ne[..2] == [4, 4]))
            }
        }
    }
}
