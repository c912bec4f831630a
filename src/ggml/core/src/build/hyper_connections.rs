//! Several residual streams that each layer reads from and writes to with learned weights.

use ggml_abi::Tensor;
use ggml_abi::ggml_type::F32;

use crate::Context;

fn is_f32(tensor: Tensor, ne: [usize; 4]) -> bool {
    tensor.ty() == F32 && tensor.ne() == ne
}

impl Context {
    /// Each token's matrix for mixing four streams, made doubly stochastic by Sinkhorn's iteration.
    pub fn stream_mixer(self, mixes: Tensor, scale: Tensor, base: Tensor, eps: f32, n_iterations: i32) -> Tensor {
        const STREAMS: usize = 4;
        // The weights for reading, for writing, and the matrix.
        const LEN: usize = 2 * STREAMS + STREAMS * STREAMS;
        let n_tokens = mixes.ne()[1];
        check!(mixes, scale, base, n_iterations =>
            is_f32(mixes, [LEN, n_tokens, 1, 1]),
            scale.ty() == F32 && scale.is_vector() && scale.ne()[0] >= 3,
            is_f32(base, [LEN, 1, 1, 1]),
            n_iterations > 0);
        node!(self.tensor(F32, [STREAMS, STREAMS, n_tokens, 1]), DSV4_HC_COMB(mixes, scale, base)[eps, n_iterations])
    }

    /// The weighted sum of the streams. With a `gate_scale`, each element has a gate in place of a weight.
    pub fn read_streams(self, streams: Tensor, weights: Tensor, gate_scale: Option<f32>) -> Tensor {
        let [len, n_streams, n_tokens, _] = streams.ne();
        check!(streams, weights =>
            n_streams > 0 && is_f32(streams, [len, n_streams, n_tokens, 1]),
            is_f32(weights, if gate_scale.is_some() { streams.ne() } else { [n_streams, n_tokens, 1, 1] }));
        let result = self.tensor(F32, [len, n_tokens, 1, 1]);
        node!(result, DSV4_HC_PRE(streams, weights)[gate_scale.unwrap_or(1.0), gate_scale.is_some()])
    }

    /// The streams, mixed if there is a `mixer`, plus a layer's output times each stream's weight.
    pub fn write_streams(self, output: Tensor, streams: Tensor, weights: Tensor, mixer: Option<Tensor>) -> Tensor {
        let [len, n_streams, n_tokens, _] = streams.ne();
        check!(output, streams, weights, mixer =>
            n_streams > 0 && is_f32(streams, [len, n_streams, n_tokens, 1]),
            is_f32(output, [len, n_tokens, 1, 1]),
            is_f32(weights, [n_streams, n_tokens, 1, 1]),
            mixer.is_none_or(|mixer| is_f32(mixer, [n_streams, n_streams, n_tokens, 1])));
        node!(self.tensor_like(streams), DSV4_HC_POST(output, streams, weights, mixer))
    }
}
