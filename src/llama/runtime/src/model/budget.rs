//! How much host memory may go to copies of weights that could be read from the mapped file instead.
//!
//! The system can drop a mapped page and read it again. It cannot drop a copy, so too many copies get the process
//! killed.

use llama_models::{Definition, Hparams};

/// The context that a load leaves room for, since it cannot know the real one.
const TYPICAL_N_CTX: usize = 8192;
const TYPICAL_N_UBATCH: usize = 512;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Budget {
    /// The bytes that are left for copies.
    room: usize,
    /// The bytes that are left beside all of the weights, for copies that are larger than their originals.
    growth: usize,
    /// Whether the weights and a context fit in memory together.
    pub model_fits: bool,
}

impl Budget {
    pub const NONE: Self = Self { room: 0, growth: 0, model_fits: false };

    pub fn new(free_bytes: usize, weight_bytes: usize, context_bytes: usize) -> Self {
        let room = free_bytes.saturating_sub(context_bytes.max(free_bytes / 4));
        let model_fits = weight_bytes.saturating_add(context_bytes) <= free_bytes;
        // The weights that do not fit pass through the page cache, which needs room too.
        Self { room: if model_fits { room } else { room / 2 }, growth: room.saturating_sub(weight_bytes), model_fits }
    }

    /// For weights that are copied in any case, so that only growth counts.
    pub fn without_mapping(self) -> Self {
        Self { room: usize::MAX, model_fits: true, ..self }
    }

    /// Returns whether there was room for a copy of `copy_bytes`, of weights that have `bytes`.
    pub fn take(&mut self, bytes: usize, copy_bytes: usize) -> bool {
        // Padding to whole panels is not worth counting.
        let added = if copy_bytes > bytes + bytes / 8 { copy_bytes - bytes } else { 0 };
        let (Some(room), Some(growth)) = (self.room.checked_sub(copy_bytes), self.growth.checked_sub(added)) else {
            return false;
        };
        *self = Self { room, growth, ..*self };
        true
    }
}

/// A rough size of a context's F16 KV cache, recurrent state and compute buffer.
pub(super) fn typical_context_bytes(definition: &Definition, hparams: &Hparams) -> usize {
    let mut bytes = 0.0;
    for cache in &definition.kv_layers {
        let per_token = cache.n_head_kv as f64 * (cache.head_dim_k as f64 + cache.head_dim_v.unwrap_or(0) as f64);
        bytes += 2.0 * per_token * hparams.n_ctx_train.min(TYPICAL_N_CTX) as f64;
    }
    for state in &definition.recurrent_layers {
        bytes += state.widths.iter().map(|&width| 4.0 * width as f64).sum::<f64>();
    }
    let n_ff = hparams.n_ff.iter().copied().max().unwrap_or(0);
    let activations_per_token = 4.0 * (hparams.n_embd as f64 + n_ff as f64) + hparams.n_vocab as f64;
    bytes += 4.0 * activations_per_token * TYPICAL_N_UBATCH as f64;
    bytes as usize
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_context_and_a_quarter_of_memory_stay_free() {
        assert_eq!(Budget::new(4000, 800, 500), Budget { room: 3000, growth: 2200, model_fits: true });
        assert_eq!(Budget::new(1400, 800, 500), Budget { room: 900, growth: 100, model_fits: true });
    }

    #[test]
    fn copies_grow_only_into_memory_that_all_weights_leave_free() {
        for mut budget in [Budget::new(1400, 800, 500), Budget::new(1400, 800, 500).without_mapping()] {
            assert!(budget.take(200, 280));
            assert!(!budget.take(200, 280));
            assert!(budget.take(200, 204));
        }
    }

    #[test]
    fn a_model_that_does_not_fit_leaves_room_for_the_page_cache() {
        assert_eq!(Budget::new(600, 800, 500), Budget { room: 50, growth: 0, model_fits: false });
        assert_eq!(Budget::new(400, 800, 500), Budget::NONE);
    }
}
