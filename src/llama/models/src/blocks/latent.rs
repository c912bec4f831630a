//! Multi-head latent attention: every head's key and value come from one small vector, beside a shared part that turns.

use anyhow::{Context, Result};
use ggml_client::Tensor;

use super::{AttentionSpec, Block, Linear, Norm, NormKind, Rope, Scores, Selector, Steps};
use crate::{GraphBuilder, Scope, Swa};

#[derive(Clone, Copy)]
pub struct LatentSpec {
    pub heads: usize,
    /// The size of the vector that queries come from, or 0 if they come straight from the input.
    pub query_rank: usize,
    pub rank: usize,
    /// The sizes of one head. Of its key, the last `shared_size` elements are common to all heads.
    pub key_size: usize,
    pub value_size: usize,
    pub shared_size: usize,
    /// Whether the cache keeps the small vector. Older files have one matrix that expands it first.
    pub compressed: bool,
    pub norm: NormKind,
    pub rope: Option<Rope>,
    pub window: Option<Swa>,
    /// If the scores grow with the square of YaRN's magnitude: how fast that does.
    pub yarn_multiplier: Option<f32>,
    /// Zeros after each kept key, in a layer that has no shared part in a model whose others do.
    pub padding: usize,
    /// The attention of an earlier layer, whose cache this one reads in place of its own.
    pub source: Option<Scores>,
    pub sinks: bool,
}

impl LatentSpec {
    pub fn of(layer: &Scope<'_>, norm: NormKind, rope: Option<Rope>) -> Result<Self> {
        let (keys, dims) = (layer.keys, layer.hparams);
        let sizes = keys.optional("attention.key_length_mla")?.zip(keys.optional("attention.value_length_mla")?);
        let compressed = sizes.is_some_and(|(key_size, value_size)| key_size > 0 && value_size > 0)
            && !layer.has("attn_kv_b.weight");
        let (key_size, value_size) = sizes.filter(|_| compressed).unwrap_or((dims.head_dim_k, dims.head_dim_v));
        Ok(Self {
            heads: layer.of(&dims.n_head),
            query_rank: if layer.has("attn_q.weight") { 0 } else { keys.or("attention.q_lora_rank", 0)? },
            rank: keys.get("attention.kv_lora_rank")?,
            key_size,
            value_size,
            shared_size: dims.n_rot,
            compressed,
            norm,
            rope,
            window: None,
            yarn_multiplier: None,
            padding: 0,
            source: None,
            sinks: false,
        })
    }

    pub fn load(&self, layer: &Scope<'_>) -> Result<LatentAttention> {
        let (&Self { heads, query_rank, rank, key_size, value_size, shared_size, norm, .. }, width) =
            (self, layer.hparams.n_embd);
        let own_size =
            key_size.checked_sub(shared_size).context("the part of a key that turns is larger than the key")?;
        let expansion = match self.compressed {
            true => Expansion::Absorbed {
                keys: Linear::plain(layer, "attn_k_b", [own_size, rank, heads])?,
                values: Linear::plain(layer, "attn_v_b", [rank, value_size, heads])?,
            },
            false => Expansion::Explicit(Linear::plain(layer, "attn_kv_b", [rank, heads * (own_size + value_size)])?),
        };
        let (kv_heads, before_shared, cached_values) =
            if self.compressed { (1, rank, 0) } else { (heads, own_size, value_size) };
        let cached = AttentionSpec {
            heads,
            kv_heads,
            key_size: before_shared + shared_size + self.padding,
            sinks: self.sinks,
            value_size: cached_values,
            rope: self.rope.map(|rope| Rope { offset: before_shared, ..rope }),
            window: self.window,
            scale: Some((key_size as f32).sqrt().recip()),
            ..AttentionSpec::of(layer)
        };
        let mut query_latent = Steps::default();
        if query_rank > 0 {
            query_latent.push((
                Linear::plain(layer, "attn_q_a", [width, query_rank])?,
                norm.load(layer, "attn_q_a_norm", query_rank)?,
            ));
        }
        let (query_name, query_input) = if query_rank > 0 { ("attn_q_b", query_rank) } else { ("attn_q", width) };
        let load_compression = || {
            let matrix = Linear::plain(layer, "attn_kv_a_mqa", [width, rank + shared_size])?;
            anyhow::Ok((matrix, norm.load(layer, "attn_kv_a_norm", rank)?))
        };
        Ok(LatentAttention {
            spec: *self,
            query_latent,
            queries: Linear::plain(layer, query_name, [query_input, heads * key_size])?,
            query_steps: Steps::default(),
            compress: self.source.is_none().then(load_compression).transpose()?,
            shared_norm: None,
            indexer: None,
            expansion,
            scores: self.source.map_or_else(|| cached.load_scores(layer), Ok)?,
            gate: None,
            output: Linear::plain(layer, "attn_output", [heads * value_size, width])?,
        })
    }
}

enum Expansion {
    /// Queries are taken into the small vector's space, and the mixed vectors out of it.
    Absorbed {
        keys: Linear,
        values: Linear,
    },
    Explicit(Linear),
}

pub struct LatentAttention {
    spec: LatentSpec,
    /// From the input to the vector that queries come from.
    pub query_latent: Steps,
    queries: Linear,
    /// Applied to the finished queries.
    pub query_steps: Steps,
    compress: Option<(Linear, Norm)>,
    /// Applied to the part of the keys that all heads share, before it turns.
    pub shared_norm: Option<Norm>,
    pub indexer: Option<Box<dyn Selector>>,
    expansion: Expansion,
    pub scores: Scores,
    /// From the input to a factor for each mixed value, or for each head.
    pub gate: Option<Box<dyn Block>>,
    output: Linear,
}

/// Applies each head's own matrix to `[size, heads, entries]`.
fn per_head<'g>(pass: &GraphBuilder<'g>, matrices: &Linear, x: Tensor<'g>) -> Tensor<'g> {
    matrices.forward(pass, x.permute([0, 2, 1, 3])).permute([0, 2, 1, 3])
}

impl LatentAttention {
    pub fn mixed_width(&self) -> usize {
        self.spec.heads * self.spec.value_size
    }

    fn scaled_scores(&self, pass: &GraphBuilder<'_>) -> Scores {
        let (rope, stretch) = (pass.options.rope, pass.options.rope.freq_scale.recip().ln());
        let magnitude = |multiplier: f32| rope.attn_factor * (1.0 + 0.1 * stretch) * (1.0 + 0.1 * multiplier * stretch);
        Scores { scale: self.scores.scale * self.spec.yarn_multiplier.map_or(1.0, magnitude).powi(2), ..self.scores }
    }

    fn join<'g>(&self, own: Tensor<'g>, shared: impl FnOnce() -> Tensor<'g>) -> Tensor<'g> {
        if self.spec.shared_size == 0 {
            own.contiguous().pad([self.spec.padding, 0, 0, 0])
        } else {
            own.concat(shared(), 0)
        }
    }

    /// The keys and values that are kept of `x`, unless the layer reads another's.
    pub fn keys_and_values<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Option<[Tensor<'g>; 2]> {
        let (LatentSpec { heads, rank, key_size, value_size, shared_size, rope, .. }, (compress, norm)) =
            (self.spec, self.compress?);
        let (own_size, n) = (key_size - shared_size, x.dim(1));
        let both = pass.name(compress.forward(pass, x), "kv_cmpr_pe");
        let latent = norm.forward(pass, both.narrow(0, 0, rank));
        let shared =
            || (self.shared_norm, rope).forward(pass, both.narrow(0, rank, shared_size).unflatten(0, shared_size));
        Some(match &self.expansion {
            Expansion::Absorbed { .. } => {
                [self.join(latent.reshape([rank, 1, n]), shared), latent.reshape([rank, 1, n])]
            }
            Expansion::Explicit(matrix) => {
                let [k, v] =
                    matrix.forward(pass, latent).unflatten(0, own_size + value_size).split([own_size, value_size]);
                [self.join(k, || shared().repeat([shared_size, heads, n])), v.cont()]
            }
        })
    }

    /// `query_latent` is what [`query_latent`](Self::query_latent) makes of `x`.
    pub fn attend<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>, query_latent: Tensor<'g>) -> Tensor<'g> {
        let LatentSpec { heads, rank, key_size, value_size, shared_size, rope, .. } = self.spec;
        let own_size = key_size - shared_size;
        let q = pass.name(self.queries.forward(pass, query_latent), "q").unflatten(0, key_size);
        let mix = |own| {
            let q = self.join(own, || rope.forward(pass, q.narrow(0, own_size, shared_size)));
            let q = pass.name(self.query_steps.forward(pass, q), "Qcur");
            match self.keys_and_values(pass, x) {
                Some([k, v]) => self.scaled_scores(pass).attend(pass, [q, k, v]),
                None => self.scaled_scores(pass).attend_again(pass, q, rank),
            }
        };
        let mixed = match &self.expansion {
            Expansion::Absorbed { keys, values } => {
                let mixed = mix(per_head(pass, keys, q.narrow(0, 0, own_size)));
                per_head(pass, values, mixed.unflatten(0, rank)).reshape([heads * value_size, x.dim(1)])
            }
            Expansion::Explicit(_) => mix(q.narrow(0, 0, own_size)),
        };
        let gated = self.gate.as_ref().map_or(mixed, |gate| super::attention::apply_gate(mixed, gate.forward(pass, x)));
        pass.name(self.output.forward(pass, gated), "attn_out")
    }
}

impl Block for LatentAttention {
    fn forward<'g>(&self, pass: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let query_latent = self.query_latent.forward(pass, x);
        self.indexer.iter().for_each(|indexer| indexer.select(pass, x, query_latent));
        self.attend(pass, x, query_latent)
    }
}
