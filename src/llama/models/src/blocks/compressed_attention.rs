//! DeepSeek V4's attention: a short sliding window, and beyond it compressed KV, all of it or an indexer's top-k.

use anyhow::Result;
use ggml_client::Tensor;

use super::{
    AttentionSpec, Block, CompressedKv, CompressedRows, Linear, Norm, NormKind, Rope, RopeMode, Sdpa, Steps, in_group,
    masked_all, unmask,
};
use crate::{GraphBuilder, Scope, SeqGroup, Span, Swa, TensorKey, Weight};

/// In V4.1, one layer picks candidate blocks of compressed KV, and later indexers look only within those.
#[derive(Clone, Copy)]
pub struct Candidates {
    pub block_size: usize,
    /// The blocks to pick, in the layer that does.
    pub count: Option<usize>,
    pub ratio: usize,
}

impl Candidates {
    fn apply<'g>(self, builder: &GraphBuilder<'g>, group: SeqGroup, scores: Tensor<'g>) -> Tensor<'g> {
        let Self { block_size, ratio, .. } = self;
        let [n_kv, n_seq_tokens, _, n_seqs] = scores.shape();
        let n_blocks = n_kv.div_ceil(block_size);
        let Some(count) = self.count else { return scores + builder.saved(CandidateMask(group)) };
        let newest = builder.per_seq("inp_newest_block", group, n_blocks * n_seq_tokens, move |_, tokens, out| {
            out.fill(0f32);
            for (query, row) in tokens.iter().zip(out.chunks_exact_mut(n_blocks)) {
                let last = ((query.positions[0] as usize + 1) / ratio).checked_sub(1);
                if let Some(bonus) = last.and_then(|last| row.get_mut(last / block_size)) {
                    *bonus = 1e30;
                }
            }
        });
        let padded = match n_blocks * block_size - n_kv {
            0 => scores,
            lacking => scores.concat(masked_all(builder.graph, [lacking, n_seq_tokens, 1, n_seqs]), 0),
        };
        let best = padded.max_pool(block_size) + newest.reshape([n_blocks, n_seq_tokens, 1, n_seqs]);
        let picked = unmask(masked_all(builder.graph, best.shape()), best.top_k(count.min(n_blocks)));
        let by_column =
            picked.reshape([1, n_blocks, n_seq_tokens, n_seqs]).repeat([block_size, n_blocks, n_seq_tokens, n_seqs]);
        builder.save(CandidateMask(group), by_column.reshape(padded.shape()).narrow(0, 0, n_kv));
        scores
    }
}

/// The blocks that were last picked for a group's queries.
#[derive(Clone, Copy, Debug, PartialEq)]
struct CandidateMask(SeqGroup);

impl TensorKey for CandidateMask {}

/// The rows that an indexer last picked for a group's queries.
#[derive(Clone, Copy, Debug, PartialEq)]
struct TopKMask(SeqGroup);

impl TensorKey for TopKMask {}

/// A lightning indexer, which picks the rows of compressed KV that each query may see.
pub struct CompressedIndexer {
    queries: Linear,
    head_weights: Linear,
    rope: Rope,
    /// Its keys are the last `head_dim` elements of these rows.
    keys: CompressedKv,
    head_dim: usize,
    top_k: usize,
    candidates: Option<Candidates>,
}

impl CompressedIndexer {
    pub fn load(layer: &Scope<'_>, rope: Rope, keys: CompressedKv, candidates: Option<Candidates>) -> Result<Self> {
        let own = layer.within("indexer.");
        let setting = |name| layer.size(&format!("attention.indexer.{name}"));
        let n_head = setting("head_count")?;
        let head_dim = setting("key_length")?;
        let top_k = setting("top_k")?;
        let queries = Linear::plain(&own, "attn_q_b", [layer.size("attention.q_lora_rank")?, n_head * head_dim])?;
        let head_weights = Linear::plain(&own, "proj", [layer.hparams.n_embd, n_head])?;
        Ok(Self { queries, head_weights, rope, keys, head_dim, top_k, candidates })
    }

    fn mask<'g>(&self, builder: &GraphBuilder<'g>, span: Span, q: Tensor<'g>, weights: Tensor<'g>) -> Tensor<'g> {
        let CompressedRows { rows, mask } = self.keys.read(builder, span);
        let group = span.queries;
        if mask.dim(0) <= self.top_k {
            return mask;
        }
        let keys = rows.narrow(0, rows.dim(0) - self.head_dim, self.head_dim).permute([0, 2, 1, 3]);
        let weights = in_group(weights, group, 1).reshape([q.dim(1), group.n_seq_tokens, 1, group.n_seqs]);
        let scores = in_group(q, group, 2).lightning_indexer(keys, weights, mask);
        let picks = self.candidates.map_or(scores, |it| it.apply(builder, group, scores)).top_k(self.top_k);
        // llama.cpp's Metal backend adds only tensors of one type.
        mask + unmask(masked_all(builder.graph, mask.shape()), picks).cast(mask.ty())
    }

    /// Saves a mask for each attention node, for this layer and for later ones.
    fn select<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>, q_latent: Tensor<'g>) {
        let q = rope_last_dims(
            builder,
            self.rope,
            self.queries.forward(builder, q_latent).unflatten(0, self.head_dim),
            builder.positions(),
        );
        let weights = self.head_weights.forward(builder, x) * ((self.head_dim * q.dim(1)) as f32).sqrt().recip();
        let q = self.keys.rotate(builder, q);
        if !self.keys.is_cached(builder) {
            return;
        }
        for &span in builder.key.spans.last().into_iter().flatten() {
            builder.save(TopKMask(span.queries), self.mask(builder, span, q, weights));
        }
    }
}

/// Applies RoPE to the last elements of each head.
pub fn rope_last_dims<'g>(builder: &GraphBuilder<'g>, rope: Rope, x: Tensor<'g>, positions: Tensor<'g>) -> Tensor<'g> {
    Rope { offset: x.dim(0).saturating_sub(rope.n_rot), ..rope }.rotate(builder, x, positions)
}

/// What a layer sees beyond its sliding window.
pub struct CompressedBranch {
    pub compressed_kv: CompressedKv,
    /// Steps that append to compressed KV, and return their input.
    pub compressors: Steps,
    pub indexer: Option<CompressedIndexer>,
    pub is_sparse: bool,
}

/// MQA, in which the keys serve as the values too.
pub struct CompressedAttention {
    head_dim: usize,
    rope: Rope,
    q_latent: (Linear, Norm),
    queries: Linear,
    q_norm: Option<NormKind>,
    keys: (Linear, Norm),
    sdpa: Sdpa,
    compressed: Option<CompressedBranch>,
    /// Each group of heads has its own matrix into a part of what the output matrix reads.
    output_a: Weight,
    output_a_shape: [usize; 3],
    output: Linear,
}

impl CompressedAttention {
    pub fn load(
        layer: &Scope<'_>,
        norm: NormKind,
        swa: Swa,
        normed_queries: bool,
        compressed: Option<CompressedBranch>,
    ) -> Result<Self> {
        let n_embd = layer.hparams.n_embd;
        let head_dim = layer.hparams.head_dim_k;
        let n_head = layer.of(&layer.hparams.n_head);
        let q_lora_rank = layer.size("attention.q_lora_rank")?;
        let n_groups = layer.size("attention.output_group_count")?;
        let rope = dsv4_rope(layer, compressed.is_some())?;
        let grouped = [n_head * head_dim / n_groups, layer.size("attention.output_lora_rank")?, n_groups];
        layer.set_swa(Some(swa));
        layer.require_gathered_swa_keys();
        let cached = AttentionSpec {
            n_head_kv: 1,
            head_dim_v: 0,
            swa: Some(swa),
            sinks: true,
            rotated: true,
            rope: Some(Rope { offset: head_dim.saturating_sub(rope.n_rot), ..rope }),
            ..AttentionSpec::of(layer)
        };
        Ok(Self {
            head_dim,
            rope,
            q_latent: (
                Linear::plain(layer, "attn_q_a", [n_embd, q_lora_rank])?,
                norm.load(layer, "attn_q_a_norm", q_lora_rank)?,
            ),
            queries: Linear::plain(layer, "attn_q_b", [q_lora_rank, n_head * head_dim])?,
            q_norm: normed_queries.then_some(norm),
            keys: (Linear::plain(layer, "attn_kv", [n_embd, head_dim])?, norm.load(layer, "attn_kv_a_norm", head_dim)?),
            sdpa: cached.load_sdpa(layer)?,
            compressed,
            output_a: layer.reshaped("attn_output_a.weight", grouped)?,
            output_a_shape: grouped,
            output: Linear::plain(layer, "attn_output_b", [grouped[1] * n_groups, n_embd])?,
        })
    }

    fn keys<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        rope_last_dims(builder, self.rope, self.keys.forward(builder, x).unflatten(1, 1), builder.positions())
    }

    /// Writes the K of `x` to the KV cache, without attending.
    pub fn store<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) {
        self.sdpa.store(builder, [self.keys(builder, x); 2]);
    }
}

impl Block for CompressedAttention {
    fn forward<'g>(&self, builder: &GraphBuilder<'g>, x: Tensor<'g>) -> Tensor<'g> {
        let q_latent = self.q_latent.forward(builder, x);
        let k = self.keys(builder, x);
        let q = self.q_norm.forward(builder, self.queries.forward(builder, q_latent).unflatten(0, self.head_dim));
        let q = rope_last_dims(builder, self.rope, q, builder.positions());
        if let Some(compressed) = &self.compressed {
            compressed.compressors.forward(builder, x);
            if let Some(indexer) = &compressed.indexer {
                indexer.select(builder, x, q_latent);
            }
        }
        let attn_out = self.sdpa.attend_with(builder, [q, k], |span| {
            let compressed = self.compressed.as_ref()?;
            let CompressedRows { rows, mask } = compressed.compressed_kv.read(builder, span);
            let mask = if compressed.is_sparse { builder.saved(TopKMask(span.queries)) } else { mask };
            Some([compressed.compressed_kv.plain(builder, rows.narrow(0, 0, self.head_dim)), mask])
        });
        // The values had RoPE applied as keys, which rotating the other way undoes.
        let backwards = builder.per_token("inp_pos_back", |token| -token.positions[0]);
        let attn_out = rope_last_dims(builder, self.rope, attn_out.unflatten(0, self.head_dim), backwards);
        let shape = self.output_a_shape;
        let by_group = attn_out.reshape([shape[0], shape[2], x.dim(1)]).permute([0, 2, 1, 3]);
        self.output.forward(
            builder,
            builder.weight(self.output_a).reshape(shape).mul_mat(by_group).permute([0, 2, 1, 3]).flatten_rows(),
        )
    }
}

/// Layers with compressed KV have a frequency base of their own, and only they have YaRN.
pub fn dsv4_rope(layer: &Scope<'_>, is_compressed: bool) -> Result<Rope> {
    let rope = Rope::load(layer, RopeMode::Normal)?;
    layer.set_yarn_mscale(0.0, 0.0);
    Ok(if is_compressed {
        Rope { base: Some(layer.keys.get("attention.compress_rope_freq_base")?), ..rope }
    } else {
        rope.plain()
    })
}
