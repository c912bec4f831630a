//! Scaled dot-product attention (SDPA), as flash attention or as `mul_mat` and softmax, through the KV cache if there
//! is one.

use anyhow::{Result, ensure};
use ggml_abi::ggml_prec;
use ggml_client::{AttentionParams, Stored, Tensor, Type};

use super::masks::{Barrier, MaskSpec, cross_mask};
use super::sparse_mask::SparseMask;
use crate::{Columns, GraphBuilder, KvLayerId, KvView, Scope, SeqGroup, Span, Swa, TensorKey, Weight};

/// T5's positions: a learned score for each head and each bucket of distances.
#[derive(Clone, Copy)]
pub struct RelativeBias {
    table: Weight,
    buckets: usize,
    bidirectional: bool,
}

impl RelativeBias {
    /// Distances from here on share the last bucket.
    const MAX_DISTANCE: f64 = 128.0;

    pub fn load(layer: &Scope<'_>, bidirectional: bool) -> Result<Option<Self>> {
        let buckets = layer.keys.get("attention.relative_buckets_count")?;
        ensure!(buckets >= 4, "relative attention needs 4 buckets or more, not {buckets}");
        layer.require_unfused_scores();
        let table = layer.optional("attn_rel_b.weight", [layer.of(&layer.hparams.n_head), buckets])?;
        Ok(table.map(|table| Self { table, buckets, bidirectional }))
    }

    /// Half of a direction's buckets hold one distance each, and the others ever wider ranges.
    fn bucket(self, offset: i32) -> i32 {
        let count = (self.buckets / if self.bidirectional { 2 } else { 1 }) as i32;
        let (first, distance) =
            if self.bidirectional { (if offset > 0 { count } else { 0 }, offset.abs()) } else { (0, (-offset).max(0)) };
        let exact = count / 2;
        let share = f64::from((distance as f32 / exact as f32).ln() * (count - exact) as f32)
            / (Self::MAX_DISTANCE / f64::from(exact)).ln();
        let ranged = ((f64::from(exact) + share) as f32 as i32).clamp(0, count - 1);
        first + if distance < exact { distance } else { ranged }
    }

    /// `[n_kv, n_seq_tokens, n_head, n_seqs]`.
    fn scores<'g>(self, builder: &GraphBuilder<'g>, mask_spec: MaskSpec) -> Tensor<'g> {
        builder.once(format_args!("pos_bias{mask_spec}_{}", self.table.0), || {
            let buckets = mask_spec.by_distance(builder, "pos_bucket", move |offset| self.bucket(offset));
            let [n_kv, queries, _, n_seqs] = buckets.shape();
            let table = builder.weight(self.table);
            let by_head = table.get_rows(buckets.reshape([buckets.n_elements()]));
            by_head.reshape([table.dim(0), n_kv, queries, n_seqs]).permute([2, 0, 1, 3]).cont()
        })
    }
}

#[derive(Clone, Copy)]
pub struct Sdpa {
    pub cache: Option<KvLayerId>,
    pub swa: Option<Swa>,
    pub scale: f32,
    /// The soft cap of the scores, or 0.
    pub soft_cap: f32,
    /// ALiBi's largest bias, or 0.
    pub max_bias: f32,
    pub sinks: Option<Weight>,
    /// Whether queries see only the keys that an [`Indexer`](super::Indexer) has picked.
    pub is_sparse: bool,
    pub barrier: Barrier,
    /// If each query has scores of its own for the nearest keys: for how many. Its sinks are then 0.
    /// See [`DistanceScores`].
    pub distances: Option<usize>,
    pub position_bias: Option<RelativeBias>,
    /// What keys and values are divided by to fit a KV cache of 8-bit floats.
    pub cache_scales: [Option<Weight>; 2],
}

/// `[n_head, distances + 1, n_tokens]`, saved by a layer with `distances`. The last score is for all other keys.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct DistanceScores;

impl TensorKey for DistanceScores {}

/// A layer's K and V in a graph without a KV cache, for later layers that share them.
#[derive(Clone, Copy, Debug, PartialEq)]
enum UncachedKv {
    K(KvLayerId),
    V(KvLayerId),
}

impl TensorKey for UncachedKv {}

/// What one node attends to.
struct Operands<'g> {
    /// `[head_dim_k, n_kv, n_head, n_seqs]`.
    keys: Tensor<'g>,
    /// Like the keys, or with the first two dimensions swapped.
    values: Tensor<'g>,
    transposed: bool,
    mask: Tensor<'g>,
    rows: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
}

/// From `[head_dim, n_head, n_tokens]` to the group's `[head_dim, n_seq_tokens, n_head, n_seqs]`.
fn by_seq_and_head(x: Tensor<'_>, group: SeqGroup) -> Tensor<'_> {
    x.narrow(2, group.first, group.n_tokens()).unflatten(2, group.n_seq_tokens).permute([0, 2, 1, 3])
}

/// The Hadamard rotation is its own inverse, and applying it to both Q and K leaves the scores as they were.
pub(super) fn hadamard_rotate<'g>(builder: &GraphBuilder<'g>, x: Tensor<'g>, matrix: Option<&Stored>) -> Tensor<'g> {
    matrix.map_or(x, |matrix| x.hadamard(builder.graph.import(matrix)))
}

/// Cached keys, dequantized and with the Hadamard rotation undone.
pub(super) fn plain_keys<'g>(builder: &GraphBuilder<'g>, keys: Tensor<'g>, rotation: Option<&Stored>) -> Tensor<'g> {
    if matches!(keys.ty(), Type::F16 | Type::F32) {
        keys
    } else {
        hadamard_rotate(builder, keys.cast(Type::F32), rotation)
    }
}

impl Sdpa {
    /// The mask of one node, which may have a part for each head or each KV head.
    fn mask<'g>(&self, builder: &GraphBuilder<'g>, mask_spec: MaskSpec) -> Tensor<'g> {
        let plain = || mask_spec.mask(builder, self.uses_flash_attn(builder), self.max_bias > 0.0);
        if self.is_sparse && mask_spec.cache.is_some() {
            return builder.saved(SparseMask(mask_spec.span.queries));
        }
        let Some(count) = self.distances.map(|count| count as i32) else { return plain() };
        let nearness = mask_spec
            .by_distance(builder, "distance", move |ahead| if (0..count).contains(&-ahead) { -ahead } else { count });
        let [n_kv, queries, _, n_seqs] = nearness.shape();
        let group = mask_spec.span.queries;
        let table = builder.saved(DistanceScores).narrow(2, group.first, group.n_tokens());
        let scores = table.get_rows(nearness.reshape([n_kv, queries * n_seqs]));
        let scores = scores.reshape([table.dim(0), n_kv, queries, n_seqs]).permute([2, 0, 1, 3]).cont();
        (scores + mask_spec.mask(builder, false, false)).cast(if self.uses_flash_attn(builder) {
            Type::F16
        } else {
            Type::F32
        })
    }

    /// Puts keys and values in the KV cache, for later queries.
    pub fn store<'g>(&self, builder: &GraphBuilder<'g>, [k, v]: [Tensor<'g>; 2]) {
        let Some(cache) = self.cache.and_then(|slot| builder.host.kv_layer(slot)) else { return };
        let [key_scale, value_scale] = self.scales(builder, &cache);
        // Emitted together with Q, the three stay in one split on their device.
        let v = hadamard_rotate(builder, value_scale.map_or(v, |scale| v / scale), cache.value_rotation).emit();
        cache.store(
            builder,
            hadamard_rotate(builder, key_scale.map_or(k, |scale| k / scale), cache.key_rotation).emit(),
            v,
        );
    }

    fn scales<'g>(&self, builder: &GraphBuilder<'g>, cache: &KvView<'_>) -> [Option<Tensor<'g>>; 2] {
        let applies = [Some(cache.keys), cache.values].map(|part| part.is_some_and(|it| it.ty() == Type::F8_E4M3));
        [0, 1].map(|part| if applies[part] { self.cache_scales[part].map(|scale| builder.weight(scale)) } else { None })
    }

    /// Attends to the sliding window, whose keys serve as values, and to any further keys that `more` gives for a node.
    /// Those are `[head_dim, n_kv, 1, n_seqs]`, with an f16 mask. The model must call `require_gathered_swa_keys`.
    pub fn attend_with<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        [q, k]: [Tensor<'g>; 2],
        more: impl Fn(Span) -> Option<[Tensor<'g>; 2]>,
    ) -> Tensor<'g> {
        let Some(cache) = self.cache.and_then(|slot| builder.host.kv_layer(slot)) else {
            return self.attend(builder, [q, k, k]);
        };
        self.store(builder, [k, k]);
        let attn_out = builder.key.spans[cache.cache].iter().map(|&span| {
            let mask_spec = MaskSpec::new(builder, span, Some(cache.cache), self.swa);
            let mut keys = self.gather_keys(builder, &cache, mask_spec);
            let mut mask = mask_spec.mask(builder, true, false);
            if let Some([further, their_mask]) = more(span) {
                keys = keys.concat(further.cast(keys.ty()), 1);
                mask = mask.concat(their_mask, 0);
            }
            let operands = Operands { keys, values: keys, transposed: false, mask, rows: None, bias: None };
            self.attention_nodes(builder, by_seq_and_head(q, span.queries), operands).emit()
        });
        let attn_out = attn_out.reduce(|all, next| all.concat(next, 1));
        builder.name(attn_out.unwrap_or_else(|| builder.graph.fail("the ubatch is empty")), "kqv_out")
    }

    /// The listed keys of one head as `[head_dim, n_kv, 1, n_seqs]`, neither quantized nor rotated. A key's cell in the
    /// SWA cache depends on the batches before, and its index in the list does not.
    fn gather_keys<'g>(&self, builder: &GraphBuilder<'g>, cache: &KvView<'_>, mask_spec: MaskSpec) -> Tensor<'g> {
        let [head_dim, n_cells, n_streams, _] = cache.keys.shape();
        let cells = mask_spec
            .cells_to_gather(builder)
            .unwrap_or_else(|| builder.graph.fail("the window's cells are not listed"));
        let keys = builder.graph.import(cache.keys).reshape([head_dim, n_cells * n_streams]).get_rows(cells);
        let [key_scale, _] = self.scales(builder, cache);
        let keys = hadamard_rotate(builder, keys, cache.key_rotation);
        let keys = key_scale.map_or(keys, |scale| keys * scale);
        let ty = if self.uses_flash_attn(builder) || cache.keys.ty() == Type::F16 { Type::F16 } else { Type::F32 };
        keys.cast(ty).reshape([head_dim, mask_spec.span.n_kv, 1, mask_spec.span.queries.n_seqs])
    }

    fn uses_flash_attn(&self, builder: &GraphBuilder<'_>) -> bool {
        builder.options.flash_attention && self.position_bias.is_none()
    }

    /// All three are `[head_dim, n_head, n_tokens]`. The result is `[head_dim_v * n_head, n_tokens]`. If the KV cache
    /// keeps no values, they must be the first elements of the keys.
    pub fn attend<'g>(&self, builder: &GraphBuilder<'g>, [q, k, v]: [Tensor<'g>; 3]) -> Tensor<'g> {
        match self.cache.map(|slot| (slot, builder.host.kv_layer(slot))) {
            Some((_, Some(cache))) => self.through_cache(builder, &cache, q, Some([k, v]), v.dim(0)),
            Some((slot, None)) => {
                builder.save(UncachedKv::K(slot), k);
                builder.save(UncachedKv::V(slot), v);
                self.without_cache(builder, [q, k, v])
            }
            None => self.without_cache(builder, [q, k, v]),
        }
    }

    /// Attends to the keys and values of the earlier layer whose KV cache this is.
    pub fn attend_shared_kv<'g>(&self, builder: &GraphBuilder<'g>, q: Tensor<'g>, head_dim_v: usize) -> Tensor<'g> {
        let slot = self.cache.unwrap_or_else(|| builder.graph.fail("the layer has no keys of its own and no cache"));
        match builder.host.kv_layer(slot) {
            Some(cache) => self.through_cache(builder, &cache, q, None, head_dim_v),
            None => {
                let k = builder.saved(UncachedKv::K(slot));
                let v = builder.saved(UncachedKv::V(slot));
                self.without_cache(builder, [q, k, v])
            }
        }
    }

    fn without_cache<'g>(&self, builder: &GraphBuilder<'g>, [q, k, v]: [Tensor<'g>; 3]) -> Tensor<'g> {
        let [k, v] = [k, v].map(|x| if self.uses_flash_attn(builder) { x.cast(Type::F16) } else { x });
        let span = |&queries: &SeqGroup| Span { queries, columns: Columns::Ubatch, n_kv: queries.n_seq_tokens };
        let spans = builder.key.groups.iter().map(span);
        let attn_out = self.each_span(builder, q, None, spans, |span| {
            (by_seq_and_head(k, span.queries), by_seq_and_head(v, span.queries), false)
        });
        builder.name(attn_out, "kqv_out")
    }

    /// Attends to the encoder's keys and values, `[head_dim, n_head, encoded rows]`.
    pub fn attend_to_encoder<'g>(&self, builder: &GraphBuilder<'g>, [q, k, v]: [Tensor<'g>; 3]) -> Tensor<'g> {
        let [keys, values] =
            [k, v].map(|x| if self.uses_flash_attn(builder) { x.cast(Type::F16) } else { x }.permute([0, 2, 1, 3]));
        let operands = Operands { keys, values, transposed: false, mask: cross_mask(builder), rows: None, bias: None };
        builder.name(self.attention_nodes(builder, q.permute([0, 2, 1, 3]), operands), "kqv_out")
    }

    /// Stores the new keys and values, if there are any, and attends to all that the KV cache then has.
    fn through_cache<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        cache: &KvView<'_>,
        q: Tensor<'g>,
        new: Option<[Tensor<'g>; 2]>,
        head_dim_v: usize,
    ) -> Tensor<'g> {
        let [key_scale, value_scale] = self.scales(builder, cache);
        let q = hadamard_rotate(builder, key_scale.map_or(q, |scale| q * scale), cache.key_rotation).emit();
        if let Some(new) = new {
            self.store(builder, new);
        }
        let spans = builder.key.spans[cache.cache].iter().copied();
        let attn_out = self.each_span(builder, q, Some(cache.cache), spans, |span| {
            let keys = cache.read(builder, cache.keys, q.dim(0), span);
            match cache.values {
                Some(values) if cache.transposed => {
                    (keys, cache.read_transposed(builder, values, head_dim_v, span), true)
                }
                Some(values) => (keys, cache.read(builder, values, head_dim_v, span), false),
                None => (keys, keys.narrow(0, 0, head_dim_v), false),
            }
        });
        let rotation = if cache.values.is_some() { cache.value_rotation } else { cache.key_rotation };
        builder
            .name(hadamard_rotate(builder, value_scale.map_or(attn_out, |scale| attn_out * scale), rotation), "kqv_out")
    }

    fn each_span<'g>(
        &self,
        builder: &GraphBuilder<'g>,
        q: Tensor<'g>,
        cache: Option<usize>,
        spans: impl Iterator<Item = Span>,
        read: impl Fn(Span) -> (Tensor<'g>, Tensor<'g>, bool),
    ) -> Tensor<'g> {
        let attn_out = spans.map(|span| {
            let mut mask_spec = MaskSpec::new(builder, span, cache, self.swa);
            mask_spec.barrier = self.barrier;
            let (keys, values, transposed) = read(span);
            let mask = self.mask(builder, mask_spec);
            let q = by_seq_and_head(q, span.queries);
            let bias = self.position_bias.map(|bias| bias.scores(builder, mask_spec));
            // ggml would broadcast the parts of a mask over the heads cyclically, so each KV head gets a node of its
            // own.
            let n_parts = if mask.dim(2) == q.dim(2) { 1 } else { mask.dim(2) };
            let parts = (0..n_parts).map(|part| {
                let [q, keys, values, mask] =
                    [q, keys, values, mask].map(|x| x.narrow(2, part * x.dim(2) / n_parts, x.dim(2) / n_parts));
                self.attention_nodes(
                    builder,
                    q,
                    Operands { keys, values, transposed, mask: mask.contiguous(), rows: mask_spec.rows(builder), bias },
                )
            });
            parts.reduce(|all, next| all.concat(next, 0)).expect("there is a part").emit()
        });
        attn_out.reduce(|all, next| all.concat(next, 1)).unwrap_or_else(|| builder.graph.fail("the ubatch is empty"))
    }

    /// From queries `[head_dim, n_seq_tokens, n_head, n_seqs]` to `[head_dim_v * n_head, n_tokens]`.
    fn attention_nodes<'g>(&self, builder: &GraphBuilder<'g>, q: Tensor<'g>, operands: Operands<'g>) -> Tensor<'g> {
        let Operands { keys, values, transposed, mask, rows, bias } = operands;
        let Self { scale, soft_cap, max_bias, .. } = *self;
        let zeros = || self.distances.map(|_| builder.graph.filled([q.dim(2)], 0.0));
        let sinks = self.sinks.map(|it| builder.weight(it)).or_else(zeros);
        let mut params = AttentionParams { scale, logit_softcap: soft_cap, max_bias, sinks };
        let by_token = if self.uses_flash_attn(builder) {
            q.flash_attn_ext([keys, values, mask], rows, &params)
        } else {
            let mut scores = builder.name(keys.mul_mat(q).with_acc_prec(ggml_prec::BF16), "kq");
            if soft_cap != 0.0 {
                scores = (scores * scale).soft_cap(soft_cap);
                params.scale = 1.0;
            }
            let weights = bias.map_or(scores, |bias| scores + bias).soft_max_ext(mask, &params);
            let values = match (transposed, values.ty().is_quantized()) {
                (true, _) => values,
                (false, true) => values.cast(Type::F32).transpose().cont(),
                (false, false) => values.transpose().cont(),
            };
            builder.name(values.mul_mat(builder.name(weights, "kq_soft_max")), "kqv").permute([0, 2, 1, 3]).cont()
        };
        let [head_dim, n_head, n_seq_tokens, n_seqs] = by_token.shape();
        by_token.reshape([head_dim * n_head, n_seq_tokens * n_seqs])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn buckets_are_exact_nearby_and_logarithmic_further_off() {
        let bias = |bidirectional| RelativeBias { table: Weight(0), buckets: 32, bidirectional };
        let offsets = [0, -1, 1, -7, -8, -12, 20, -127, 5000];
        assert_eq!(offsets.map(|offset| bias(true).bucket(offset)), [0, 1, 17, 7, 8, 9, 26, 15, 31]);
        assert_eq!([3, -15, -16, -50, -5000].map(|offset| bias(false).bucket(offset)), [0, 15, 16, 24, 31]);
    }
}
