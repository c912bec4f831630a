//! `SSM_CONV`: the short causal convolution of a state-space model.

use ggml_abi::Tensor;
use ggml_ops::SsmConv;

use super::node::{Cost, Node};

/// Channels that are done together, so that a token's results fill whole cache lines.
const CHANNELS: usize = 64;

pub fn ssm_conv(node: &Node, op: &SsmConv<Tensor>) {
    let [inputs, kernels] = node.sources([op.input, op.kernel]);
    let result = node.result;
    let [n_channels, n_tokens, n_seqs, _] = result.ne;
    let d_conv = kernels.ne[0];
    let n_groups = n_channels.div_ceil(CHANNELS);
    node.workers.for_each(n_groups * n_seqs, Cost::HEAVY.nanos(CHANNELS * n_tokens * d_conv), |items, scratch| {
        let [sums] = scratch.slices::<f32, 1>([CHANNELS * n_tokens]);
        for item in items {
            let seq = item / n_groups;
            let first = item % n_groups * CHANNELS;
            let group = first..n_channels.min(first + CHANNELS);
            for (slot, channel) in group.clone().enumerate() {
                let input = inputs.row([channel, seq, 0]).as_f32();
                let kernel = kernels.row([channel, 0, 0]).as_f32();
                for (window, sums) in input.windows(d_conv).zip(sums.chunks_exact_mut(CHANNELS)) {
                    sums[slot] = match (window, kernel) {
                        ([a, b, c, d], [p, q, r, s]) => a * p + b * q + c * r + d * s,
                        _ => window.iter().zip(kernel).map(|(value, weight)| value * weight).sum(),
                    };
                }
            }
            for (token, sums) in sums.chunks_exact(CHANNELS).enumerate() {
                // SAFETY: each item has its own channels of one sequence, and the result is never computed in place.
                unsafe { result.row([token, seq, 0]).slice(group.clone()).write(&sums[..group.len()]) };
            }
        }
    });
}
