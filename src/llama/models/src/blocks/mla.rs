//! Multi-head latent attention (MLA): every head's K and V come from one small latent, beside a RoPE key that all heads
//! share.

use anyhow::{Context, Result};
use ggml_client::Tensor;

use super::{AttentionSpec, Block, Indexer, Linear, Norm, NormKind, Rope, Sdpa, Steps, apply_gate};
use crate::{GraphBuilder, Scope, Swa};

#[derive(Clone, Copy)]
pub struct MlaSpec {
    pub n_head: usize,
    /// The size of the latent that queries come from, or 0 if they come straight from the input.
    pub q_lora_rank: usize,
    pub kv_lora_rank: usize,
    /// The sizes of one head. Of its key, the last `qk_rope_dim` elements are common to all heads.
    pub head_dim_k: usize,
    pub head_dim_v: usize,
    pub qk_rope_dim: usize,
    /// Whether the KV cache holds the latent, with `k_b` and `v_b` absorbed into Q and the output. Older files have one
    /// matrix, `kv_b`, that expands it first.
    pub absorbed: bool,
    pub norm: NormKind,
    pub rope: Option<Rope>,
    pub swa: Option<Swa>,
    /// If the scores grow with the square of YaRN's magnitude: how fast that does.
    pub yarn_log_mul: Option<f32>,
    /// Zeros after each cached key, in a layer without a RoPE key in a model whose other layers have one.
    pub padding: usize,
    /// The attention of an earlier layer, whose KV cache this one reads in place of its own.
    pub source: Option<Sdpa>,
    pub sinks: bool,
}

impl MlaSpec {
    pub fn of(layer: &Scope<'_>, norm: NormKind, rope: Option<Rope>) -> Result<Self> {
        let keys = layer.keys;
        let hparams = layer.hparams;
        let sizes = keys.optional("attention.key_length_mla")?.zip(keys.optional("attention.value_length_mla")?);
        let absorbed = sizes.is_some_and(|(head_dim_k, head_dim_v)| head_dim_k > 0 && head_dim_v > 0)
            && !layer.has("attn_kv_b.weight");
        let (head_dim_k, head_dim_v) = match sizes {
            Some(sizes) if absorbed => sizes,
            _ => (hparams.head_dim_k, hparams.head_dim_v),
        };
        Ok(Self {
            n_head: layer.of(&hparams.n_head),
            q_lora_rank: if layer.has("attn_q.weight") { 0 } else { keys.or("attention.q_lora_rank", 0)? },
            kv_lora_rank: keys.get("attention.kv_lora_rank")?,
            head_dim_k,
            head_dim_v,
            qk_rope_dim: hparams.n_rot,
            absorbed,
            norm,
            rope,
            swa: None,
            yarn_log_mul: None,
            padding: 0,
            source: None,
            sinks: false,
        })
    }

    pub fn load(&self, layer: &Scope<'_>) -> Result<Mla> {
        let &Self { n_head, q_lora_rank, kv_lora_rank, head_dim_k, head_dim_v, qk_rope_dim, norm, .. } = self;
        let n_embd = layer.hparams.n_embd;
        let qk_nope_dim =
            head_dim_k.checked_sub(qk_rope_dim).context("the RoPE part of a key is larger than the key")?;
        // All heads of absorbed MLA read one small KV cache, which stays whole. The other form is not sharded.
        let shards = if self.absorbed { layer.attention_shards() } else { None };
        let expansion = if self.absorbed {
            let keys = Linear::plain(layer, "attn_k_b", [qk_nope_dim, kv_lora_rank, n_head])?;
            let values = Linear::plain(layer, "attn_v_b", [kv_lora_rank, head_dim_v, n_head])?;
            layer.shard_along(keys.weight, shards, 2);
            layer.shard_along(values.weight, shards, 2);
            Expansion::Absorbed { keys, values }
        } else {
            Expansion::Explicit(Linear::plain(layer, "attn_kv_b", [kv_lora_rank, n_head * (qk_nope_dim + head_dim_v)])?)
        };
        let n_head_kv = if self.absorbed { 1 } else { n_head };
        let rope_offset = if self.absorbed { kv_lora_rank } else { qk_nope_dim };
        let cached_values = if self.absorbed { 0 } else { head_dim_v };
        let cached = AttentionSpec {
            n_head,
            n_head_kv,
            head_dim_k: rope_offset + qk_rope_dim + self.padding,
            sinks: self.sinks,
            head_dim_v: cached_values,
            rope: self.rope.map(|rope| Rope { offset: rope_offset, ..rope }),
            swa: self.swa,
            scale: Some((head_dim_k as f32).sqrt().recip()),
            ..AttentionSpec::of(layer)
        };
        let mut q_latent = Steps::default();
        if q_lora_rank > 0 {
            q_latent.push((
                Linear::plain(layer, "attn_q_a", [n_embd, q_lora_rank])?,
                norm.load(layer, "attn_q_a_norm", q_lora_rank)?,
            ));
        }
        let (query_name, query_input) = if q_lora_rank > 0 { ("attn_q_b", q_lora_rank) } else { ("attn_q", n_embd) };
        let load_compression = || {
            let matrix = Linear::plain(layer, "attn_kv_a_mqa", [n_embd, kv_lora_rank + qk_rope_dim])?;
            anyhow::Ok((matrix, norm.load(layer, "attn_kv_a_norm", kv_lora_rank)?))
        };
        Ok(Mla {
            spec: *self,
            q_latent,
            queries: Linear::plain(layer, query_name, [query_input, n_head * head_dim_k])?.shard_rows(layer, shards),
            query_steps: Steps::default(),
            compress: self.source.is_none().then(load_compression).transpose()?,
            k_pe_norm: None,
            indexer: None,
            expansion,
            sdpa: self.source.map_or_else(|| cached.load_sdpa(layer), Ok)?,
            gate: None,
            output: Linear::plain(layer, "attn_output", [n_head * head_dim_v, n_embd])?
                .shard_columns(layer, shards, n_head),
        })
    }
}

enum Expansion {
    /// Queries are projected into the latent space, and the attention output out of it.
    Absorbed {
        keys: Linear,
        values: Linear,
    },
    Explicit(Linear),
}

pub struct Mla {
    spec: MlaSpec,
    /// From the input to the latent that queries come from.
    pub q_latent: Steps,
    queries: Linear,
    /// Applied to the finished queries.
    pub query_steps: Steps,
    compress: Option<(Linear, Norm)>,
    /// Applied to the shared RoPE key, before RoPE.
    pub k_pe_norm: Option<Norm>,
    pub indexer: Option<Box<dyn Indexer>>,
    expansion: Expansion,
    pub sdpa: Sdpa,
    /// The output gate: from the input to a factor for each element, or for each head.
    pub gate: Option<Box<dyn Block>>,
    output: Linear,
}

/// Applies each head's own matrix to `[head_dim, n_head, n_tokens]`.
fn per_head<'g>(builder: &GraphBuilder<'g>, matrices: &Linear, x: Tensor<'g>) -> Tensor<'g> {
    matrices.forward(builder, x.permute([0, 2, 1, 3])).permute([0, 2, 1, 3])
}

impl Mla {
    pub fn attn_out_width(&self) -> usize {
        self.spec.n_head * self.spec.head_dim_v
    }

    fn scaled_sdpa(&self, builder: &GraphBuilder<'_>) -> Sdpa {
        let rope = builder.options.rope;
        let log_factor = builder.options.rope.freq_scale.recip().ln();
        let magnitude =
            |multiplier: f32| rope.attn_factor * (1.0 + 0.1 * log_factor) * (1.0 + 0.1 * multiplier * log_factor);
        Sdpa { scale: self.sdpa.scale * self.spec.yarn_log_mul.map_or(1.0, magnitude).powi(2), ..self.sdpa }
    }

    fn join<'g>(&self, nope: Tensor<'g>, k_pe: impl FnOnce() -> Tensor<'g>) -> Tensor<'g> {
        if self.spec.qk_rope_dim == 0 {
            nope.contiguous().pad([self.spec.padding, 0, 0, 0])
        } else {
            nope.concat(k_pe(), 0)
        }
    }

    /// The K and V to cache for `x`. `None` if the layer reads another's KV cache.
    pub fn keys_and_values<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Option<[Tensor<'g>; 2]> {
        let MlaSpec { n_head, kv_lora_rank, head_dim_k, head_dim_v, qk_rope_dim, rope, .. } = self.spec;
        let (compress, norm) = self.compress?;
        let qk_nope_dim = head_dim_k - qk_rope_dim;
        let n_tokens = x.dim(1);
        let both = builder.name(compress.forward(builder, x), "kv_cmpr_pe");
        let latent = norm.forward(builder, both.narrow(0, 0, kv_lora_rank));
        let k_pe = || {
            (self.k_pe_norm, rope).forward(builder, both.narrow(0, kv_lora_rank, qk_rope_dim).unflatten(0, qk_rope_dim))
        };
        Some(match &self.expansion {
            Expansion::Absorbed { .. } => [
                self.join(latent.reshape([kv_lora_rank, 1, n_tokens]), k_pe),
                latent.reshape([kv_lora_rank, 1, n_tokens]),
            ],
            Expansion::Explicit(matrix) => {
                let [k, v] = matrix
                    .forward(builder, latent)
                    .unflatten(0, qk_nope_dim + head_dim_v)
                    .split([qk_nope_dim, head_dim_v]);
                [self.join(k, || k_pe().repeat([qk_rope_dim, n_head, n_tokens])), v.cont()]
            }
        })
    }

    /// `q_latent` is what [`q_latent`](Self::q_latent) makes of `x`.
    pub fn attend<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, q_latent: Tensor<'g>) -> Tensor<'g> {
        let MlaSpec { n_head, kv_lora_rank, head_dim_k, head_dim_v, qk_rope_dim, rope, .. } = self.spec;
        let qk_nope_dim = head_dim_k - qk_rope_dim;
        let q = builder.name(self.queries.forward(builder, q_latent), "q").unflatten(0, head_dim_k);
        let mix = |nope| {
            let q = self.join(nope, || rope.forward(builder, q.narrow(0, qk_nope_dim, qk_rope_dim)));
            let q = builder.name(self.query_steps.forward(builder, q), "Qcur");
            match self.keys_and_values(builder, x) {
                Some([k, v]) => self.scaled_sdpa(builder).attend(builder, [q, k, v]),
                None => self.scaled_sdpa(builder).attend_shared_kv(builder, q, kv_lora_rank),
            }
        };
        let attn_out = match &self.expansion {
            Expansion::Absorbed { keys, values } => {
                let attn_out = mix(per_head(builder, keys, q.narrow(0, 0, qk_nope_dim)));
                per_head(builder, values, attn_out.unflatten(0, kv_lora_rank)).reshape([n_head * head_dim_v, x.dim(1)])
            }
            Expansion::Explicit(_) => mix(q.narrow(0, 0, qk_nope_dim)),
        };
        let gated = self.gate.as_ref().map_or(attn_out, |gate| apply_gate(attn_out, gate.forward(builder, x)));
        builder.name(self.output.forward(builder, gated), "attn_out")
    }
}

impl Block for Mla {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let q_latent = self.q_latent.forward(builder, x);
        if let Some(indexer) = &self.indexer {
            indexer.select(builder, x, q_latent);
        }
        self.attend(builder, x, q_latent)
    }
}

/// Declares how YaRN's magnitude grows, and returns the multiplier for the scores. Files hold a tenth of it.
/// In DeepSeek's own models, all of the growth is in the scores.
pub fn yarn_log_multiplier(model: &Scope<'_>, all_in_scores: bool) -> Result<f32> {
    let multiplier = model.keys.or("rope.scaling.yarn_log_multiplier", 0.0)? / 0.1;
    let mscale = if all_in_scores && multiplier != 0.0 { multiplier } else { 1.0 };
    model.set_yarn_mscale(mscale, multiplier);
    Ok(multiplier)
}
