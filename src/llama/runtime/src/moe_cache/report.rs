//! The trace and the counts. Other programs read both, so their forms are fixed.

use std::fs::File;
use std::io::{BufWriter, Write};
use std::path::Path;

use anyhow::{Context, Result};
use ggml_client::Device;

use super::layout::{BudgetShare, LayerGroup, expert_bytes};
use crate::storage::mebibytes;

/// Every lookup's experts, from which a cache of any size can be simulated.
pub struct Trace(Option<BufWriter<File>>);

fn words(values: impl IntoIterator<Item = usize>) -> impl Iterator<Item = u8> {
    values.into_iter().flat_map(|value| (value as u32).to_le_bytes())
}

fn long_words(values: impl IntoIterator<Item = usize>) -> impl Iterator<Item = u8> {
    values.into_iter().flat_map(|value| (value as u64).to_le_bytes())
}

impl Trace {
    pub const NONE: Self = Self(None);

    pub fn create(
        path: &Path,
        [n_layers, n_expert_used]: [usize; 2],
        devices: &[Device],
        layer_groups: &[LayerGroup],
        budget_shares: &[BudgetShare],
    ) -> Result<Self> {
        let mut head = b"MCT1".to_vec();
        head.extend(words([n_layers, n_expert_used, layer_groups.len()]));
        for (layer_group, budget_share) in layer_groups.iter().zip(budget_shares) {
            let device = devices.iter().position(|&device| device == layer_group.device).unwrap_or(0);
            head.extend(words([device, layer_group.n_expert(), layer_group.layers.len()]));
            head.extend(words(layer_group.layers.iter().map(|layer| layer.index)));
            head.extend([budget_share.share, budget_share.all_shares].into_iter().flat_map(f64::to_le_bytes));
            head.extend(long_words([
                budget_share.bytes,
                budget_share.device_bytes,
                layer_group.device.buffer_type().alignment(),
            ]));
            head.extend(words([layer_group.matrices().len()]));
            head.extend(long_words(layer_group.matrices().iter().map(expert_bytes)));
        }
        let file = File::create(path).and_then(|mut file| file.write_all(&head).map(|()| BufWriter::new(file)));
        Ok(Self(Some(file.with_context(|| format!("cannot write the MoE cache's trace to {}", path.display()))?)))
    }

    pub fn record(&mut self, layer: usize, n_expert_used: usize, ids: &[usize]) {
        self.attempt(|file| {
            file.write_all(
                &words([layer, n_expert_used, ids.len()]).chain(words(ids.iter().copied())).collect::<Vec<_>>(),
            )
        });
    }

    /// A full disk ends the trace, and not the generation.
    fn attempt(&mut self, write: impl FnOnce(&mut BufWriter<File>) -> std::io::Result<()>) {
        if let Some(Err(error)) = self.0.as_mut().map(write) {
            log::warn!("llama: the MoE cache's trace is cut short: {error}");
            self.0 = None;
        }
    }
}

impl Drop for Trace {
    fn drop(&mut self) {
        self.attempt(Write::flush);
    }
}

#[derive(Default)]
pub struct Counters {
    pub hits: usize,
    pub misses: usize,
    pub on_cpu: usize,
    pub bytes: usize,
}

/// Logged when the cache goes.
#[derive(Default)]
pub struct Counts {
    /// Of ubatches of up to 8 tokens, and of more.
    lookups: [Counters; 2],
    /// What larger batches took from the cache. Each matrix of an expert is a hit.
    pub copied: Counters,
}

impl Counts {
    pub fn of_batch(&mut self, n_tokens: usize) -> &mut Counters {
        &mut self.lookups[usize::from(n_tokens > 8)]
    }
}

impl Drop for Counts {
    fn drop(&mut self) {
        for (size, &Counters { hits, misses, on_cpu, bytes }) in ["<=", " >"].iter().zip(&self.lookups) {
            if hits + misses > 0 {
                let rate = 100.0 * hits as f64 / (hits + misses) as f64;
                let uploaded = mebibytes(bytes);
                log::info!(
                    "llama_moe_cache: ubatch {size} 8: hits = {hits}, misses = {misses} ({on_cpu} on the CPU), \
                     hit rate = {rate:.2}%, uploaded = {uploaded:.2} MiB"
                );
            }
        }
        if let Counters { hits: hits @ 1.., bytes, .. } = self.copied {
            log::info!(
                "llama_moe_cache: large batches: {hits} experts copied from the cache, {:.2} MiB",
                mebibytes(bytes)
            );
        }
    }
}
