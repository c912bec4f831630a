//! Operators that carry a state from token to token.
//!
//! Each returns its results for the tokens, and then the states after the last one, as `[elements, sequences]`.
//! Those that take a number of `snapshots` give so many sets of states, each from one token earlier than the last.

use super::divides;
use crate::{Tensor, Type};

/// Whether all are F32 and have one shape.
fn alike(shape: [usize; 4], tensors: &[Tensor<'_>]) -> bool {
    tensors.iter().all(|tensor| tensor.ty() == Type::F32 && tensor.shape() == shape)
}

impl<'g> Tensor<'g> {
    /// Cuts a node's result into its two parts.
    fn results_and_states(self, shape: [usize; 4], n_sequences: usize) -> [Self; 2] {
        let (all, len) = (self.reshape([self.n_elements()]), shape.iter().product());
        let rest = all.dim(0) - len;
        [all.narrow(0, 0, len).reshape(shape), all.narrow(0, len, rest).reshape([rest / n_sequences, n_sequences])]
    }

    /// Slides `kernel`, `[taps, channels]`, along `[steps, channels, sequences]`. Channels come first in the result.
    pub fn convolve(self, kernel: Self) -> Self {
        let ([taps, channels, ..], [steps, _, sequences, _]) = (kernel.shape(), self.shape());
        let fits = alike([steps, channels, sequences, 1], &[self]) && kernel.n_elements() == taps * channels;
        self.require(fits && taps <= steps, "convolve", &[kernel]);
        let (x, kernel) = (self.contiguous(), kernel.real_rows("convolve").contiguous());
        node!(self, ggml_ssm_conv(x.raw, kernel.raw))
    }

    /// Mamba's selective scan of `[head size, heads, tokens, sequences]`.
    ///
    /// Each sequence starts from the row of `states` that `rows` names. `steps` is `[heads, tokens, sequences]`, `decay`
    /// is `[1 or state size, heads]`, and `b` and `c` are `[state size, groups, tokens, sequences]`.
    pub fn selective_scan(
        self,
        [states, rows]: [Self; 2],
        steps: Self,
        decay: Self,
        [b, c]: [Self; 2],
        snapshots: usize,
    ) -> [Self; 2] {
        let ([size, heads, tokens, sequences], [state_size, groups, ..]) = (self.shape(), b.shape());
        let fits = alike(self.shape(), &[self])
            && alike([state_size, groups, tokens, sequences], &[b, c])
            && alike([heads, tokens, sequences, 1], &[steps])
            && [1, state_size].into_iter().any(|len| decay.shape() == [len, heads, 1, 1])
            && alike([state_size * size * heads, states.dim(1), 1, 1], &[states])
            && (rows.ty(), rows.shape()) == (Type::I32, [sequences, 1, 1, 1]);
        self.require(
            fits && divides(groups, heads) && sequences > 0 && (1..=tokens).contains(&snapshots),
            "selective_scan",
            &[states, steps, decay, b, c],
        );
        let [x, b, c] = [self, b, c].map(|it| if it.strides()[..2] == [4, 4 * it.dim(0)] { it } else { it.copy() });
        let states = states.reshape([state_size, size, heads, states.dim(1)]);
        let (steps, decay) = (steps.contiguous(), decay.real_rows("selective_scan").contiguous());
        node!(self, ggml_ssm_scan(states.raw, x.raw, steps.raw, decay.raw, b.raw, c.raw, rows.raw, snapshots as i64))
            .results_and_states(self.shape(), sequences * snapshots)
    }

    /// The gated delta rule. This tensor is the states, and the others are `[size, heads, tokens, sequences]`.
    ///
    /// Queries and keys may have fewer heads, which are then tiled. `rate` has a size of 1, and `log_decay` may.
    pub fn delta_rule(self, [q, k, v]: [Self; 3], log_decay: Self, rate: Self, snapshots: usize) -> [Self; 2] {
        let [size, heads, tokens, sequences] = v.shape();
        let fits = alike(v.shape(), &[v])
            && alike([size, q.dim(1), tokens, sequences], &[q, k])
            && [1, size].into_iter().any(|len| alike([len, heads, tokens, sequences], &[log_decay]))
            && alike([1, heads, tokens, sequences], &[rate])
            && alike([size * size * heads, sequences, 1, 1], &[self]);
        let fits = fits && divides(q.dim(1), heads) && (1..=tokens).contains(&snapshots);
        self.require(fits && sequences > 0, "delta_rule", &[q, k, v, log_decay, rate]);
        let [q, k, log_decay, rate] = [q, k, log_decay, rate].map(Self::contiguous);
        let (v, states) = (v.with_contiguous_rows(), self.reshape([size, size, heads, sequences]));
        node!(self, ggml_gated_delta_net(q.raw, k.raw, v.raw, log_decay.raw, rate.raw, states.raw, snapshots as i64))
            .results_and_states(v.shape(), sequences * snapshots)
    }

    /// Runs one of the operators whose operands are all `[size, heads, tokens, sequences]`. This tensor is the states.
    fn mix<const N: usize>(self, operands: [Self; N], run: impl FnOnce(Self, [Self; N]) -> Self) -> [Self; 2] {
        let shape @ [size, heads, tokens, sequences] = operands[0].shape();
        let fits = alike(shape, &operands) && alike([size * size * heads, sequences, 1, 1], &[self]);
        self.require(fits && !shape.contains(&0), "linear attention", &operands);
        let operands = operands.map(|operand| operand.reshape([size, heads, tokens * sequences]));
        run(self.contiguous(), operands).results_and_states(shape, sequences)
    }

    /// Gated linear attention over queries, keys, values and decays. The results are multiplied by `scale`.
    pub fn linear_attention(self, operands: [Self; 4], scale: f32) -> [Self; 2] {
        self.mix(operands, |states, [q, k, v, decay]| {
            node!(self, ggml_gated_linear_attn(k.raw, v.raw, q.raw, decay.raw, states.raw, scale))
        })
    }

    /// RWKV 6's mixing of receptances, keys, values and decays. `bonus`, `[size, heads]`, weighs the current token.
    pub fn wkv6(self, operands: [Self; 4], bonus: Self) -> [Self; 2] {
        self.require(bonus.shape() == [operands[0].dim(0), operands[0].dim(1), 1, 1], "wkv6", &[bonus]);
        let bonus = bonus.real_rows("wkv6").contiguous();
        self.mix(operands, |states, [r, k, v, decay]| {
            node!(self, ggml_rwkv_wkv6(k.raw, v.raw, r.raw, bonus.raw, decay.raw, states.raw))
        })
    }

    /// RWKV 7's mixing of the same four, with the two factors of a change of rank one to the states.
    pub fn wkv7(self, operands: [Self; 6]) -> [Self; 2] {
        self.mix(operands, |states, [r, k, v, decay, a, b]| {
            node!(self, ggml_rwkv_wkv7(r.raw, decay.raw, k.raw, v.raw, a.raw, b.raw, states.raw))
        })
    }

    /// Each row divided by its length, or by `least` if that is more.
    pub fn unit_rows(self, least: f32) -> Self {
        let x = self.real_rows("unit_rows");
        node!(self, ggml_l2_norm(x.raw, least))
    }
}
