//! From a layer's input to its queries, keys and values.

use anyhow::Result;
use ggml_client::Tensor;

use super::{Bias, Block, Linear};
use crate::{GraphBuilder, Scope, Weight};

/// The matrices, in any of the forms that files have.
pub enum Projections {
    Split([Linear; 3]),
    /// One matrix. Some files still have a bias for each part.
    Fused {
        matrix: Linear,
        widths: [usize; 3],
        biases: [Option<Weight>; 3],
    },
    /// The keys serve as the values too, before either is normalised.
    SharedKeys([Linear; 2]),
}

impl Projections {
    const NAMES: [&str; 3] = ["attn_q", "attn_k", "attn_v"];

    pub fn load(layer: &Scope<'_>, input: usize, widths: [usize; 3], bias: Bias, prefer_fused: bool) -> Result<Self> {
        if layer.has("attn_qkv.weight") || prefer_fused && !layer.has("attn_q.weight") {
            let fused_bias = if layer.has("attn_q.bias") { Bias::Unusual } else { bias };
            let matrix = Linear::load(layer, "attn_qkv", [input, widths.iter().sum()], fused_bias)?;
            let matrix = matrix.shard_segments(layer, layer.attention_shards(), &widths);
            let [q, k, v] = [0, 1, 2].map(|part| Bias::Unusual.load(layer, Self::NAMES[part], [widths[part]]));
            return Ok(Self::Fused { matrix, widths, biases: [q?, k?, v?] });
        }
        let [q, k, v] = [0, 1, 2].map(|part| Linear::load(layer, Self::NAMES[part], [input, widths[part]], bias));
        Ok(Self::Split([q?, k?, v?].map(|matrix| matrix.shard_rows(layer, layer.attention_shards()))))
    }

    pub fn load_shared(layer: &Scope<'_>, input: usize, widths: [usize; 3]) -> Result<Self> {
        let [q, k] = [0, 1].map(|part| Linear::plain(layer, Self::NAMES[part], [input, widths[part]]));
        Ok(Self::SharedKeys([q?, k?].map(|matrix| matrix.shard_rows(layer, layer.attention_shards()))))
    }

    /// Each is `[its width, n_tokens]`.
    pub fn apply<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> [Tensor<'g>; 3] {
        match self {
            Self::Split(matrices) => Linear::apply_all(matrices.each_ref(), builder, x, None),
            Self::SharedKeys(matrices) => {
                let [q, k] = Linear::apply_all(matrices.each_ref(), builder, x, None);
                [q, k, k]
            }
            Self::Fused { matrix, widths, biases } => {
                let all = builder.name(matrix.forward(builder, x), "wqkv");
                [0, 1, 2].map(|part| {
                    let own = all.narrow(0, widths[..part].iter().sum(), widths[part]);
                    biases[part].map_or(own, |bias| own + builder.weight(bias))
                })
            }
        }
    }
}
