//! `SSM_CONV`: the short causal convolution of a state-space model.

use ggml_abi::Tensor;
use ggml_ops::SsmConv;
use ggml_simd::{Strided, TRANSPOSED};

use super::node::{Cost, Node};
use crate::isa::kernels;
use crate::view::View;

/// Channels that are done together, so that a token's results fill whole cache lines.
const CHANNELS: usize = 64;

pub fn ssm_conv(node: &Node, op: &SsmConv<Tensor>) {
    let [inputs, taps] = node.sources([op.input, op.kernel]);
    let result = node.result;
    let [n_channels, n_tokens, n_seqs, _] = result.ne;
    let n_groups = n_channels.div_ceil(CHANNELS);
    let padded = n_tokens.next_multiple_of(TRANSPOSED);
    node.workers.for_each(n_groups * n_seqs, Cost::HEAVY.nanos(CHANNELS * n_tokens * 2), |items, scratch| {
        let [by_channel, by_token] = scratch.slices::<f32, 2>([CHANNELS * padded, CHANNELS * TRANSPOSED]);
        for item in items {
            let seq = item / n_groups;
            let first = item % n_groups * CHANNELS;
            let channels = first..n_channels.min(first + CHANNELS);
            let inputs = inputs.part([0, first, seq, 0], [inputs.ne[0], channels.len(), 1, 1]);
            let taps = taps.part([0, first, 0, 0], [taps.ne[0], channels.len(), 1, 1]);
            // SAFETY: each item has its own channels of one sequence, and the result is never computed in place.
            let store = |token, sums: &[f32]| unsafe {
                result.row([token, seq, 0]).slice(channels.clone()).write(&sums[..channels.len()])
            };
            if let Some([inputs, taps]) = one_window_each(inputs, taps) {
                vectorized! {
                    for (sum, (window, taps)) in by_token.iter_mut().zip(inputs.iter().zip(taps)) {
                        *sum = convolve(window, taps);
                    }
                }
                store(0, by_token);
                continue;
            }
            vectorized! {
                for (channel, sums) in (0..channels.len()).zip(by_channel.chunks_exact_mut(padded)) {
                    convolve_row(inputs.row([channel, 0, 0]).as_f32(), taps.row([channel, 0, 0]).as_f32(), sums);
                }
            }
            for first in (0..n_tokens).step_by(TRANSPOSED) {
                (kernels().transpose)(
                    Strided { bytes: bytemuck::cast_slice(&by_channel[first..]), stride: 4 * padded },
                    by_token,
                );
                for (token, sums) in (first..n_tokens).zip(by_token.chunks_exact(CHANNELS)) {
                    store(token, sums);
                }
            }
        }
    });
}

/// The usual case in decode: a single token, and four taps.
fn one_window_each<'a>(inputs: View<'a>, taps: View<'a>) -> Option<[&'a [[f32; 4]]; 2]> {
    let all = [inputs, taps];
    all.iter().all(|it| it.ne[0] == 4 && it.is_contiguous()).then(|| all.map(|it| it.flat().as_f32().as_chunks().0))
}

#[inline(always)]
fn convolve(&[a, b, c, d]: &[f32; 4], &[p, q, r, s]: &[f32; 4]) -> f32 {
    a * p + b * q + c * r + d * s
}

#[inline(always)]
fn convolve_row(input: &[f32], taps: &[f32], sums: &mut [f32]) {
    if let Ok(taps) = taps.try_into() {
        for (sum, window) in sums.iter_mut().zip(input.windows(4)) {
            *sum = convolve(&[window[0], window[1], window[2], window[3]], taps);
        }
    } else {
        for (sum, window) in sums.iter_mut().zip(input.windows(taps.len())) {
            *sum = window.iter().zip(taps).map(|(value, tap)| value * tap).sum();
        }
    }
}
