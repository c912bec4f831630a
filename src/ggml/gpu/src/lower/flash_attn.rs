//! Flash attention, and the indexer and mask of sparse attention.

use ggml_abi::{Tensor, ggml_type};
use ggml_ops::{FlashAttnExt, LightningIndexer, TopKMask};

use super::{Lowering, Output};
use crate::{Call, View};

const THREADS: usize = 128;
/// A KV split is a multiple of this, which is a whole number of either kernel's rounds.
const KV_SPLIT_STEP: usize = 128;
const MAX_HEAD_DIM: usize = 1024;

/// A kernel that includes `flash_attn.h`.
pub struct AttentionKernel {
    pub call: Call,
    pub queries_per_group: usize,
    pub threads: usize,
}

/// How many of the fixed KV splits cover some cells. See `first_cell_of_split` in `flash_attn.h`.
fn n_fixed_splits(n_kv: usize) -> usize {
    let mut n_splits = 0;
    let mut split_len = 256;
    while n_kv > 64 * split_len {
        n_splits += 32;
        split_len *= 2;
    }
    n_splits + n_kv.div_ceil(split_len)
}

/// GQA: the most query heads that share both a K head and a V head.
fn gqa_ratio(op: FlashAttnExt<View>) -> Option<usize> {
    let n_head = op.q.ne[2];
    let share_kv = |count: &usize| [op.k, op.v].iter().all(|kv| (n_head / kv.ne[2].max(1)).is_multiple_of(*count));
    (1..=n_head).rev().find(share_kv)
}

impl Lowering<'_> {
    /// The prefill kernel, if tensor cores can take `n_queries` that read one KV head.
    fn flash_attn_mma(&self, n_queries: usize, head_dim_k: usize, head_dim_v: usize) -> Option<AttentionKernel> {
        let shape = self.limits.tensor_cores?;
        if n_queries <= 8 || self.is_invariant {
            return None;
        }
        let fits = |&(block, strip): &(usize, usize)| {
            let n_f16 = block * (head_dim_k.next_multiple_of(strip) + 8) + 64 * (strip + 8) + block * 72;
            2 * n_f16 + 4 * block * 68 + 512 <= self.limits.shared_bytes
                && THREADS / block <= self.limits.subgroup
                && block * head_dim_v <= 64 * THREADS
                && (block == 16 || n_queries > 16)
        };
        let (block, strip) = [(32, 64), (32, 32), (16, 64), (16, 32)].into_iter().find(fits)?;
        let call = Call::new("flash_attn_mma.c").on_tensor_cores(shape).constant("STRIP", strip);
        Some(AttentionKernel { call, queries_per_group: block, threads: THREADS })
    }

    /// The decode kernel, which is also the fallback.
    fn flash_attn_vec(&self, n_queries: usize, head_dim_k: usize) -> Option<AttentionKernel> {
        let fits =
            |block: &usize| 4 * block * head_dim_k.next_multiple_of(8) + 40 * THREADS <= self.limits.shared_bytes;
        let block = [8, 4, 2, 1].into_iter().filter(fits).find(|&block| block < 2 * n_queries)?;
        Some(AttentionKernel { call: Call::new("flash_attn_vec.c"), queries_per_group: block, threads: THREADS })
    }

    pub(super) fn flash_attn_views(&self, op: FlashAttnExt<Tensor>) -> Option<FlashAttnExt<View>> {
        let FlashAttnExt { scale, max_bias, logit_softcap, acc_prec, n_kv_max, .. } = op;
        Some(FlashAttnExt {
            q: self.view(op.q)?,
            k: self.view(op.k)?,
            v: self.view(op.v)?,
            mask: self.optional_view(op.mask)?,
            sinks: self.optional_view(op.sinks)?,
            kv_rows: self.optional_view(op.kv_rows)?,
            scale,
            max_bias,
            logit_softcap,
            acc_prec,
            n_kv_max,
        })
    }

    pub(super) fn flash_attn(&mut self, op: FlashAttnExt<View>, result: View) -> Option<()> {
        let [head_dim_k, n_tokens, _, n_seqs] = op.q.ne;
        let n_queries = n_tokens * gqa_ratio(op)?;
        let kernel = self
            .flash_attn_mma(n_queries, head_dim_k, op.v.ne[0])
            .filter(|_| !self.is_invariant_decode(n_tokens * n_seqs))
            .or_else(|| self.flash_attn_vec(n_queries, head_dim_k))?;
        self.launch_flash_attn(kernel, op, result)
    }

    /// Pushes a kernel, and after it the one that combines its KV splits.
    pub fn launch_flash_attn(&mut self, kernel: AttentionKernel, op: FlashAttnExt<View>, result: View) -> Option<()> {
        let FlashAttnExt { q, k, v, mask, sinks, kv_rows, .. } = op;
        let [head_dim_k, n_tokens, n_head, n_seqs] = q.ne;
        let head_dim_v = v.ne[0];
        let gqa_ratio = gqa_ratio(op)?;
        let n_groups = (n_tokens * gqa_ratio).div_ceil(kernel.queries_per_group) * (n_head / gqa_ratio) * n_seqs;
        let n_kv = kv_rows.map_or(k.ne[1], |rows| rows.ne[0]).max(1);

        // Splits that start at fixed cells give the same bits in any batch, since a masked one adds exact zeros.
        // Otherwise the KV cells are split only if there are too few groups to fill the device.
        let has_fixed_splits = !self.is_invariant && self.is_invariant_decode(n_tokens * n_seqs);
        let max_splits = if self.is_invariant { 1 } else { (2 * self.limits.cores / n_groups).max(1) };
        let kv_per_split = if has_fixed_splits { 0 } else { n_kv.div_ceil(max_splits).next_multiple_of(KV_SPLIT_STEP) };
        let n_splits = if has_fixed_splits { n_fixed_splits(n_kv) } else { n_kv.div_ceil(kv_per_split) };

        let call = kernel
            .call
            .reads_rows("QUERIES", q)
            .reads_rows("KEYS", k)
            .reads_rows("VALUES", v)
            .may_read("MASK", mask, ggml_type::F16)
            .may_read("SINKS", sinks, ggml_type::F32)
            .may_read("KV_ROWS", kv_rows, ggml_type::I32)
            .writes("RESULT", result)
            .constant("HEAD_DIM_K", head_dim_k)
            .constant("HEAD_DIM_V", head_dim_v)
            .constant("BLOCK", kernel.queries_per_group)
            .uint("gqa_ratio", gqa_ratio)
            .uint("kv_per_split", kv_per_split)
            .float("scale", op.scale)
            .float("max_bias", op.max_bias)
            .float("logit_softcap", op.logit_softcap)
            .groups(n_groups * n_splits, kernel.threads)
            .multiply_adds(&[head_dim_k + head_dim_v, n_kv, n_tokens, n_head, n_seqs])
            .only_if(head_dim_k > 0 && head_dim_k.max(head_dim_v) <= MAX_HEAD_DIM);
        if n_splits == 1 && !has_fixed_splits {
            return self.push(call.may_read("PARTIALS", None, ggml_type::F32));
        }
        let partials = self.scratch(ggml_type::F32, [head_dim_v + 2, n_splits, result.n_rows(), 1]);
        self.push(call.writes("PARTIALS", partials))?;
        let combine =
            Call::new("flash_attn_combine.c").reads("PARTIALS", partials).may_read("SINKS", sinks, ggml_type::F32);
        self.each_element(combine, &Output::plain(result))
    }

    pub(super) fn lightning_indexer(&mut self, op: LightningIndexer<Tensor>, output: &Output) -> Option<()> {
        let head_dim = op.k.ne()[0];
        let call = Call::new("lightning_indexer.c")
            .constant("N_CHUNKS", head_dim.div_ceil(8))
            .reads_rows("QUERIES", self.view(op.q)?)
            .reads_rows("KEYS", self.view(op.k)?)
            .reads("WEIGHTS", self.view(op.weights)?)
            .reads("MASK", self.view(op.mask)?)
            .multiply_adds(&[head_dim, op.q.ne()[1], output.view.n_elements()])
            .only_if((1..=MAX_HEAD_DIM).contains(&head_dim));
        self.each_element(call, output)
    }

    pub(super) fn top_k_mask(&mut self, op: TopKMask<Tensor>, result: View) -> Option<()> {
        let mask = self.view(op.mask)?;
        let unmask = |indices: View, scores: Option<View>, blocks: Option<View>| {
            let n_candidates = blocks.map(|blocks| blocks.ne[1]).or(scores.map(|scores| scores.ne[0]));
            Call::new("top_k_mask.c")
                .reads("MASK", mask)
                .reads_indices("TOP_K", indices)
                .writes("RESULT", result)
                .may_read("SCORES", scores, ggml_type::F32)
                .may_read("BLOCKS", blocks, ggml_type::I32)
                .uint("n_candidates", n_candidates.unwrap_or(mask.ne[0]))
                .items(indices.n_elements() * blocks.map_or(1, |blocks| blocks.ne[0]))
        };
        self.epilogue_only(&Output::filled(result, f32::NEG_INFINITY))?;
        self.push(unmask(self.view(op.top_k)?, self.optional_view(op.score)?, self.optional_view(op.blocks)?))?;
        if let Some(extra) = op.extra {
            self.push(unmask(self.view(extra)?, None, None))?;
        }
        Some(())
    }
}
