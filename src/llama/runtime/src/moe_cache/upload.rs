//! Sending a device the experts that a batch has chosen, and no others.

use std::time::Instant;

use ggml_client::{Error, Op, Result, WeightCopy};

use super::layout::expert_bytes;
use super::{CpuMisses, Group, Layer, MoeCache, Role};

/// Some kernels read this far past an expert, and must not find a NaN there.
const READ_PADDING: usize = 512;

/// A [`CopyCallback`](ggml_client::CopyCallback). `allows_cpu_share` must be what it was when the graph was built.
pub fn upload_experts(
    cache: Option<&mut MoeCache>,
    allows_cpu_share: bool,
    weight_copy: &mut WeightCopy<'_>,
) -> Result<bool> {
    let Some(cache) = cache else { return send_selected(weight_copy, |_| None, |_, _, _| Ok(())) };
    match cache.roles.get(&weight_copy.weight_id()) {
        Some(&Role::Table { layer }) => cache.look_up(layer, allows_cpu_share, weight_copy).map(|()| true),
        Some(&Role::Matrices { layer, bank }) => cache.serve_large_batch(layer, bank, weight_copy),
        _ => upload_experts(None, allows_cpu_share, weight_copy),
    }
}

/// Sends a large batch's experts. Those that have a slot are left to `copy`, which gets the bytes to fill and the first
/// slot.
fn send_selected(
    weight_copy: &mut WeightCopy<'_>,
    slot_of: impl Fn(usize) -> Option<usize>,
    mut copy: impl FnMut(&mut WeightCopy<'_>, std::ops::Range<usize>, usize) -> Result<()>,
) -> Result<bool> {
    let Some(mut chosen) = weight_copy.selected_ids(Op::MUL_MAT_ID)? else { return Ok(false) };
    chosen.sort_unstable();
    chosen.dedup();
    let (n_expert, size) = weight_copy.experts();
    for neighbours in chosen.chunk_by(|&a, &b| b == a + 1) {
        for run in neighbours.chunk_by(|&a, &b| slot_of(b) == slot_of(a).map(|slot| slot + 1)) {
            let bytes = run[0] * size..(run[0] + run.len()) * size;
            match slot_of(run[0]) {
                Some(slot) => copy(weight_copy, bytes, slot)?,
                None => weight_copy.send(bytes),
            }
        }
        let next = neighbours[0] + neighbours.len();
        if next < n_expert {
            weight_copy.send(next * size..next * size + READ_PADDING.min(size));
        }
    }
    Ok(true)
}

impl MoeCache {
    /// Serves a large batch, and leaves the cache as it is.
    fn serve_large_batch(&mut self, layer: usize, bank: usize, weight_copy: &mut WeightCopy<'_>) -> Result<bool> {
        let Layer { group, rank, .. } = self.layers[layer];
        let Group { banks, policy, .. } = &self.groups[group];
        let copied = &mut self.counts.copied;
        let bank = &banks[bank];
        let size = weight_copy.experts().1;
        let is_on_device = weight_copy.goes_to_device_of(bank);
        let slot_of = |expert| if is_on_device { policy.slot(rank, expert) } else { None };
        send_selected(weight_copy, slot_of, |weight_copy, bytes, slot| {
            copied.hits += bytes.len() / size;
            copied.bytes += bytes.len();
            weight_copy.send_from(bytes, bank, slot * size)
        })
    }

    /// Gives each of a small batch's experts a slot or leaves it to the CPU, and sends the table that says which.
    fn look_up(&mut self, layer: usize, allows_cpu_share: bool, weight_copy: &mut WeightCopy<'_>) -> Result<()> {
        let ids = weight_copy.selected_ids(Op::GET_ROWS)?.ok_or(Error::ComputeFailed)?;
        self.time_cpu();
        let Layer { index, group, rank, n_expert_used, ref matrices, ref table, ref mut fixed_share } =
            self.layers[layer];
        let Group { banks, policy, auto_share, .. } = &mut self.groups[group];
        let is_measured = self.clocks.is_some();
        self.trace.record(index, n_expert_used, &ids);
        let plan = policy.plan(rank, &ids, n_expert_used, |gains| {
            if !allows_cpu_share {
                0
            } else if is_measured {
                auto_share.take(gains)
            } else {
                fixed_share.take(gains.len())
            }
        });

        let started = Instant::now();
        let counters = self.counts.of_batch(ids.len() / n_expert_used);
        for (matrices, bank) in matrices.iter().zip(&*banks) {
            let size = expert_bytes(matrices);
            for run in plan.uploads.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b) {
                let (expert, slot) = run[0];
                weight_copy.upload(matrices, expert * size..(expert + run.len()) * size, bank, slot * size);
            }
            counters.bytes += plan.uploads.len() * size;
        }
        // Waiting costs this layer its overlap, so it is done rarely.
        if is_measured && !plan.uploads.is_empty() && auto_share.upload.wants_sample() {
            auto_share.submit.add(started.elapsed(), plan.uploads.len());
            weight_copy.wait();
            auto_share.upload.add(started.elapsed(), plan.uploads.len());
        }
        counters.hits += plan.hits;
        counters.misses += plan.uploads.len() + plan.on_cpu.len();
        counters.on_cpu += plan.on_cpu.len();

        let zero_slot =
            |expert: usize| plan.on_cpu.iter().find(|&&(other, _)| other == expert).map(|&(_, zero_slot)| zero_slot);
        let slot = |expert| policy.slot(rank, expert).or_else(|| zero_slot(expert)).unwrap_or(0) as i32;
        // The table's last transfer is over, since reading the ids has waited for the device.
        table.write(0, &(0..table.shape()[1]).map(slot).collect::<Vec<_>>());
        weight_copy.send(0..table.bytes());
        if let Some(missed) = &self.missed {
            missed.write(0, &ids.iter().map(|&id| zero_slot(id).map_or(-1, |_| id as i32)).collect::<Vec<_>>());
        }
        self.last_cpu_misses = CpuMisses { group, count: plan.on_cpu.len() };
        Ok(())
    }

    /// Records how long the CPU took for the misses of the lookup before.
    fn time_cpu(&mut self) {
        if let Some([Some(start), Some(end)]) = self.clocks.as_ref().map(|clocks| clocks.each_ref().map(|it| it.take()))
        {
            let CpuMisses { group, count } = self.last_cpu_misses;
            self.groups[group].auto_share.compute.add(end.saturating_duration_since(start), count);
        }
    }
}
