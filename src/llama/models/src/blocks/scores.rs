//! Attention proper: from queries, keys and values to the mixed values, through the cache if there is one.

use anyhow::{Result, ensure};
use ggml_abi::ggml_prec;
use ggml_client::{AttentionParams, Stored, Tensor, Type};

use super::masks::{Barrier, Sight, cross_mask};
use crate::{Columns, GraphBuilder, KvLayerId, KvView, Scope, SeqGroup, Span, Swa, Weight};

/// T5's positions: a learned score for each head and each bucket of distances.
#[derive(Clone, Copy)]
pub struct RelativeBias {
    table: Weight,
    buckets: usize,
    bidirectional: bool,
}

impl RelativeBias {
    /// Distances from here on share the last bucket.
    const FAR: f64 = 128.0;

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
        let (first, distance) = match self.bidirectional {
            true => (if offset > 0 { count } else { 0 }, offset.abs()),
            false => (0, (-offset).max(0)),
        };
        let exact = count / 2;
        let share = f64::from((distance as f32 / exact as f32).ln() * (count - exact) as f32)
            / (Self::FAR / f64::from(exact)).ln();
        let ranged = ((f64::from(exact) + share) as f32 as i32).clamp(0, count - 1);
        first + if distance < exact { distance } else { ranged }
    }

    /// `[columns, queries, heads, slices]`.
    fn scores<'g>(self, pass: &GraphBuilder<'g>, sight: Sight) -> Tensor<'g> {
        pass.shared(format_args!("pos_bias{sight}_{}", self.table.0), || {
            let buckets = sight.by_distance(pass, "pos_bucket", move |offset| self.bucket(offset));
            let ([columns, queries, _, slices], table) = (buckets.shape(), pass.weight(self.table));
            let by_head = table.get_rows(buckets.reshape([buckets.n_elements()]));
            by_head.reshape([table.dim(0), columns, queries, slices]).permute([2, 0, 1, 3]).cont()
        })
    }
}

#[derive(Clone, Copy)]
pub struct Scores {
    pub cache: Option<KvLayerId>,
    pub window: Option<Swa>,
    pub scale: f32,
    /// The limit of the scores, or 0.
    pub soft_cap: f32,
    /// ALiBi's largest bias, or 0.
    pub max_bias: f32,
    pub sinks: Option<Weight>,
    /// Whether queries see only the keys that a [`Selector`](super::Selector) has picked.
    pub selective: bool,
    pub barrier: Barrier,
    /// If each query has scores of its own for the nearest keys: for how many. Its sinks are then 0.
    /// See [`Self::DISTANCE_SCORES`].
    pub distances: Option<usize>,
    pub position_bias: Option<RelativeBias>,
    /// What keys and values are divided by to fit a cache of 8-bit floats.
    pub cache_scales: [Option<Weight>; 2],
}

/// What one node attends to.
struct Operands<'g> {
    /// `[key size, columns, heads, slices]`.
    keys: Tensor<'g>,
    /// Like the keys, or with the first two dimensions swapped.
    values: Tensor<'g>,
    transposed: bool,
    mask: Tensor<'g>,
    rows: Option<Tensor<'g>>,
    bias: Option<Tensor<'g>>,
}

/// From `[size, heads, entries]` to the group's `[size, slice length, heads, slices]`.
fn slices_of(x: Tensor<'_>, group: SeqGroup) -> Tensor<'_> {
    x.narrow(2, group.first, group.n_tokens()).unflatten(2, group.n_seq_tokens).permute([0, 2, 1, 3])
}

/// A rotation is its own inverse, and turning both the queries and the keys leaves the scores as they were.
pub(super) fn rotate<'g>(pass: &GraphBuilder<'g>, x: Tensor<'g>, matrix: Option<&Stored>) -> Tensor<'g> {
    matrix.map_or(x, |matrix| x.hadamard(pass.graph.import(matrix)))
}

/// Kept keys, neither quantized nor rotated.
pub(super) fn plain_keys<'g>(pass: &GraphBuilder<'g>, keys: Tensor<'g>, rotation: Option<&Stored>) -> Tensor<'g> {
    if matches!(keys.ty(), Type::F16 | Type::F32) { keys } else { rotate(pass, keys.cast(Type::F32), rotation) }
}

impl Scores {
    /// The name under which a layer with `distances` remembers its `[heads, distances + 1, entries]`.
    /// The last score is for all other keys.
    pub const DISTANCE_SCORES: &str = "the scores by distance";

    /// The mask of one node, which may have a part for each head or each key head.
    fn mask<'g>(&self, pass: &GraphBuilder<'g>, sight: Sight) -> Tensor<'g> {
        let plain = || sight.mask(pass, self.fused(pass), self.max_bias > 0.0);
        if self.selective && sight.cache.is_some() {
            return pass.recall(super::selection::name(sight.span));
        }
        let Some(count) = self.distances.map(|count| count as i32) else { return plain() };
        let nearness =
            sight.by_distance(pass, "distance", move |ahead| if (0..count).contains(&-ahead) { -ahead } else { count });
        let ([columns, queries, _, slices], group) = (nearness.shape(), sight.span.queries);
        let table = pass.recall(Self::DISTANCE_SCORES).narrow(2, group.first, group.n_tokens());
        let scores = table.get_rows(nearness.reshape([columns, queries * slices]));
        let scores = scores.reshape([table.dim(0), columns, queries, slices]).permute([2, 0, 1, 3]).cont();
        (scores + sight.mask(pass, false, false)).cast(if self.fused(pass) { Type::F16 } else { Type::F32 })
    }

    /// Puts keys and values in the cache, for later queries.
    pub fn store<'g>(&self, pass: &GraphBuilder<'g>, [k, v]: [Tensor<'g>; 2]) {
        let Some(cache) = self.cache.and_then(|slot| pass.host.kv_layer(slot)) else { return };
        let [key_scale, value_scale] = self.scales(pass, &cache);
        // Emitted together with the queries, the three stay in one run of nodes on their device.
        let v = rotate(pass, value_scale.map_or(v, |scale| v / scale), cache.value_rotation).emit();
        cache.store(pass, rotate(pass, key_scale.map_or(k, |scale| k / scale), cache.key_rotation).emit(), v);
    }

    fn scales<'g>(&self, pass: &GraphBuilder<'g>, cache: &KvView<'_>) -> [Option<Tensor<'g>>; 2] {
        let applies = [Some(cache.keys), cache.values].map(|part| part.is_some_and(|it| it.ty() == Type::F8_E4M3));
        [0, 1].map(|part| self.cache_scales[part].filter(|_| applies[part]).map(|scale| pass.weight(scale)))
    }

    /// Attends to the window, whose keys serve as values, and to any further keys that `more` gives for a node.
    /// Those are `[size, columns, 1, slices]`, with an F16 mask. The model must declare `gathers_window`.
    pub fn attend_with<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        [q, k]: [Tensor<'g>; 2],
        more: impl Fn(Span) -> Option<[Tensor<'g>; 2]>,
    ) -> Tensor<'g> {
        let Some(cache) = self.cache.and_then(|slot| pass.host.kv_layer(slot)) else {
            return self.attend(pass, [q, k, k]);
        };
        self.store(pass, [k, k]);
        let mixed = pass.key.spans[cache.cache].iter().map(|&span| {
            let sight = Sight::new(pass, span, Some(cache.cache), self.window);
            let mut keys = self.gather_keys(pass, &cache, sight);
            let mut mask = sight.mask(pass, true, false);
            if let Some([further, their_mask]) = more(span) {
                keys = keys.concat(further.cast(keys.ty()), 1);
                mask = mask.concat(their_mask, 0);
            }
            let operands = Operands { keys, values: keys, transposed: false, mask, rows: None, bias: None };
            self.mix(pass, slices_of(q, span.queries), operands).emit()
        });
        let mixed = mixed.reduce(|all, next| all.concat(next, 1));
        pass.name(mixed.unwrap_or_else(|| pass.graph.fail("the micro-batch is empty")), "kqv_out")
    }

    /// The listed keys of one head as `[size, columns, 1, slices]`, neither quantized nor rotated. Where a key lies in a
    /// window's cache depends on the batches before, and in the list it does not.
    fn gather_keys<'g>(&self, pass: &GraphBuilder<'g>, cache: &KvView<'_>, sight: Sight) -> Tensor<'g> {
        let [size, n_cells, n_streams, _] = cache.keys.shape();
        let cells = sight.cells_to_gather(pass).unwrap_or_else(|| pass.graph.fail("the window's cells are not listed"));
        let keys = pass.graph.import(cache.keys).reshape([size, n_cells * n_streams]).get_rows(cells);
        let [key_scale, _] = self.scales(pass, cache);
        let keys = rotate(pass, keys, cache.key_rotation);
        let keys = key_scale.map_or(keys, |scale| keys * scale);
        let ty = if self.fused(pass) || cache.keys.ty() == Type::F16 { Type::F16 } else { Type::F32 };
        keys.cast(ty).reshape([size, sight.span.n_kv, 1, sight.span.queries.n_seqs])
    }

    fn fused(&self, pass: &GraphBuilder<'_>) -> bool {
        pass.options.flash_attention && self.position_bias.is_none()
    }

    /// All three are `[head size, heads, entries]`. The result is `[value size * heads, entries]`.
    /// If the cache keeps no values, they must be the first elements of the keys.
    pub fn attend<'g>(&self, pass: &GraphBuilder<'g>, [q, k, v]: [Tensor<'g>; 3]) -> Tensor<'g> {
        match self.cache.map(|slot| (slot, pass.host.kv_layer(slot))) {
            Some((_, Some(cache))) => self.through_cache(pass, &cache, q, Some([k, v]), v.dim(0)),
            Some((slot, None)) => {
                pass.remember(format_args!("keys {}", slot.0), k);
                pass.remember(format_args!("values {}", slot.0), v);
                self.without_cache(pass, [q, k, v])
            }
            None => self.without_cache(pass, [q, k, v]),
        }
    }

    /// Attends to the keys and values of the earlier layer whose cache this is.
    pub fn attend_again<'g>(&self, pass: &GraphBuilder<'g>, q: Tensor<'g>, value_size: usize) -> Tensor<'g> {
        let slot = self.cache.unwrap_or_else(|| pass.graph.fail("the layer has no keys of its own and no cache"));
        match pass.host.kv_layer(slot) {
            Some(cache) => self.through_cache(pass, &cache, q, None, value_size),
            None => {
                let [k, v] = ["keys", "values"].map(|part| pass.recall(format_args!("{part} {}", slot.0)));
                self.without_cache(pass, [q, k, v])
            }
        }
    }

    fn without_cache<'g>(&self, pass: &GraphBuilder<'g>, [q, k, v]: [Tensor<'g>; 3]) -> Tensor<'g> {
        let [k, v] = [k, v].map(|x| if self.fused(pass) { x.cast(Type::F16) } else { x });
        let span = |&queries: &SeqGroup| Span { queries, columns: Columns::Ubatch, n_kv: queries.n_seq_tokens };
        let spans = pass.key.groups.iter().map(span);
        let mixed = self
            .each_span(pass, q, None, spans, |span| (slices_of(k, span.queries), slices_of(v, span.queries), false));
        pass.name(mixed, "kqv_out")
    }

    /// Attends to the encoder's keys and values, `[head size, heads, encoded rows]`.
    pub fn attend_to_encoder<'g>(&self, pass: &GraphBuilder<'g>, [q, k, v]: [Tensor<'g>; 3]) -> Tensor<'g> {
        let [keys, values] = [k, v].map(|x| if self.fused(pass) { x.cast(Type::F16) } else { x }.permute([0, 2, 1, 3]));
        let operands = Operands { keys, values, transposed: false, mask: cross_mask(pass), rows: None, bias: None };
        pass.name(self.mix(pass, q.permute([0, 2, 1, 3]), operands), "kqv_out")
    }

    /// Stores the new keys and values, if there are any, and attends to all that the cache then has.
    fn through_cache<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        cache: &KvView<'_>,
        q: Tensor<'g>,
        new: Option<[Tensor<'g>; 2]>,
        value_size: usize,
    ) -> Tensor<'g> {
        let [key_scale, value_scale] = self.scales(pass, cache);
        let q = rotate(pass, key_scale.map_or(q, |scale| q * scale), cache.key_rotation).emit();
        new.into_iter().for_each(|new| self.store(pass, new));
        let spans = pass.key.spans[cache.cache].iter().copied();
        let mixed = self.each_span(pass, q, Some(cache.cache), spans, |span| {
            let keys = cache.read(pass, cache.keys, q.dim(0), span);
            match cache.values {
                Some(values) if cache.transposed => (keys, cache.read_transposed(pass, values, value_size, span), true),
                Some(values) => (keys, cache.read(pass, values, value_size, span), false),
                None => (keys, keys.narrow(0, 0, value_size), false),
            }
        });
        let rotation = if cache.values.is_some() { cache.value_rotation } else { cache.key_rotation };
        pass.name(rotate(pass, value_scale.map_or(mixed, |scale| mixed * scale), rotation), "kqv_out")
    }

    fn each_span<'g>(
        &self,
        pass: &GraphBuilder<'g>,
        q: Tensor<'g>,
        cache: Option<usize>,
        spans: impl Iterator<Item = Span>,
        read: impl Fn(Span) -> (Tensor<'g>, Tensor<'g>, bool),
    ) -> Tensor<'g> {
        let mixed = spans.map(|span| {
            let mut sight = Sight::new(pass, span, cache, self.window);
            sight.barrier = self.barrier;
            let ((keys, values, transposed), mask, q) =
                (read(span), self.mask(pass, sight), slices_of(q, span.queries));
            let bias = self.position_bias.map(|bias| bias.scores(pass, sight));
            // ggml would deal the parts of a mask out to the heads in turn, so each key head gets a node of its own.
            let n_parts = if mask.dim(2) == q.dim(2) { 1 } else { mask.dim(2) };
            let parts = (0..n_parts).map(|part| {
                let [q, keys, values, mask] =
                    [q, keys, values, mask].map(|x| x.narrow(2, part * x.dim(2) / n_parts, x.dim(2) / n_parts));
                self.mix(
                    pass,
                    q,
                    Operands { keys, values, transposed, mask: mask.contiguous(), rows: sight.rows(pass), bias },
                )
            });
            parts.reduce(|all, next| all.concat(next, 0)).expect("there is a part").emit()
        });
        mixed.reduce(|all, next| all.concat(next, 1)).unwrap_or_else(|| pass.graph.fail("the micro-batch is empty"))
    }

    /// From queries `[size, slice length, heads, slices]` to `[value size * heads, entries]`.
    fn mix<'g>(&self, pass: &GraphBuilder<'g>, q: Tensor<'g>, operands: Operands<'g>) -> Tensor<'g> {
        let Operands { keys, values, transposed, mask, rows, bias } = operands;
        let Self { scale, soft_cap, max_bias, .. } = *self;
        let zeros = || self.distances.map(|_| pass.graph.filled([q.dim(2)], 0.0));
        let sinks = self.sinks.map(|it| pass.weight(it)).or_else(zeros);
        let mut params = AttentionParams { scale, logit_softcap: soft_cap, max_bias, sinks };
        let by_entry = if self.fused(pass) {
            q.flash_attn_ext([keys, values, mask], rows, &params)
        } else {
            let mut scores = pass.name(keys.mul_mat(q).with_acc_prec(ggml_prec::BF16), "kq");
            if soft_cap != 0.0 {
                (scores, params.scale) = ((scores * scale).soft_cap(soft_cap), 1.0);
            }
            let weights = bias.map_or(scores, |bias| scores + bias).soft_max_ext(mask, &params);
            let values = match (transposed, values.ty().is_quantized()) {
                (true, _) => values,
                (false, true) => values.cast(Type::F32).transpose().cont(),
                (false, false) => values.transpose().cont(),
            };
            pass.name(values.mul_mat(pass.name(weights, "kq_soft_max")), "kqv").permute([0, 2, 1, 3]).cont()
        };
        let [size, heads, slice_len, slices] = by_entry.shape();
        by_entry.reshape([size * heads, slice_len * slices])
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
