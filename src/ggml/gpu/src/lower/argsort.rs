//! `ARGSORT` and `TOP_K`.

use ggml_abi::{ggml_sort_order, ggml_type};

use super::{Lowering, require};
use crate::{Call, View};

/// The keys that a group can sort in shared memory.
const MAX_CHUNK: usize = 2048;

impl Lowering<'_> {
    /// Each pass leaves sorted runs of I64 keys, cut to the result's length. While that discards most keys, the next
    /// pass sorts what is left in chunks again. Otherwise it merges pairs of runs.
    pub(super) fn argsort(
        &mut self,
        mut source: View,
        order: ggml_sort_order,
        is_top_k: bool,
        result: View,
    ) -> Option<()> {
        require(source.ty != ggml_type::I64)?;
        let k = result.ne[0];
        let mut run_len = None;
        loop {
            let len = source.ne[0];
            let n_rows = source.n_rows();
            let mut call = Call::new("argsort.c");
            call = if run_len.is_some() { call.reads_raw("SOURCE", source) } else { call.reads("SOURCE", source) };
            let sorted_len;
            if let Some(run_len) = run_len
                && 4 * k > MAX_CHUNK
            {
                sorted_len = 2 * run_len;
                call = call.uint("run", run_len).items(len.next_multiple_of(sorted_len) * n_rows);
            } else {
                sorted_len = [64, 256].into_iter().find(|&chunk| chunk >= len).unwrap_or(MAX_CHUNK);
                let threads = (sorted_len / 2).clamp(self.limits.subgroup, self.limits.threads);
                call = call.constant("CHUNK", sorted_len).groups(len.div_ceil(sorted_len) * n_rows, threads);
            }
            let n_runs = len.div_ceil(sorted_len);
            let n_kept = sorted_len.min(k);
            // TOP_K promises no order, but a seeded sampler picks by position. So the first two swap, as on the CPU.
            call = call
                .uint("kept", n_kept)
                .uint("swaps", usize::from(is_top_k && k > 1))
                .uint("flip", if order == ggml_sort_order::DESC { u32::MAX as usize } else { 0 });
            if n_runs <= 1 {
                return self.push(call.writes("RESULT", result));
            }
            source = self.scratch(ggml_type::I64, [n_runs * n_kept, n_rows, 1, 1]);
            run_len = Some(n_kept);
            self.push(call.writes_raw("RESULT", source))?;
        }
    }
}
