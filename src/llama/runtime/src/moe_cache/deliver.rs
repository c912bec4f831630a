//! Sending a device the experts that a batch has chosen, and no others.

use std::time::Instant;

use ggml_client::{Error, Op, Result, WeightCopy};

use super::layout::expert_bytes;
use super::{Group, Layer, MoeCache, Role};

/// Some kernels read this far past an expert, and must not find a NaN there.
const OVERREACH: usize = 512;

/// A [`CopyCallback`](ggml_client::CopyCallback). `cpu_helps` must be what it was when the graph was built.
pub fn deliver(cache: Option<&mut MoeCache>, cpu_helps: bool, delivery: &mut WeightCopy<'_>) -> Result<bool> {
    let Some(cache) = cache else { return send_chosen(delivery, |_| None, |_, _, _| Ok(())) };
    match cache.roles.get(&delivery.weight_id()) {
        Some(&Role::Table { layer }) => cache.look_up(layer, cpu_helps, delivery).map(|()| true),
        Some(&Role::Matrices { layer, bank }) => cache.lend(layer, bank, delivery),
        _ => deliver(None, cpu_helps, delivery),
    }
}

/// Sends a large batch's experts. Those that have a slot are left to `copy`, which gets the bytes to fill and the first slot.
fn send_chosen(
    delivery: &mut WeightCopy<'_>,
    slot_of: impl Fn(usize) -> Option<usize>,
    mut copy: impl FnMut(&mut WeightCopy<'_>, std::ops::Range<usize>, usize) -> Result<()>,
) -> Result<bool> {
    let Some(mut chosen) = delivery.picked_by(Op::MUL_MAT_ID)? else { return Ok(false) };
    chosen.sort_unstable();
    chosen.dedup();
    let (n_experts, size) = delivery.experts();
    for neighbours in chosen.chunk_by(|&a, &b| b == a + 1) {
        for run in neighbours.chunk_by(|&a, &b| slot_of(b) == slot_of(a).map(|slot| slot + 1)) {
            let bytes = run[0] * size..(run[0] + run.len()) * size;
            match slot_of(run[0]) {
                Some(slot) => copy(delivery, bytes, slot)?,
                None => delivery.send(bytes),
            }
        }
        let next = neighbours[0] + neighbours.len();
        if next < n_experts {
            delivery.send(next * size..next * size + OVERREACH.min(size));
        }
    }
    Ok(true)
}

impl MoeCache {
    /// Serves a large batch, and leaves the cache as it is.
    fn lend(&mut self, layer: usize, bank: usize, delivery: &mut WeightCopy<'_>) -> Result<bool> {
        let Layer { group, rank, .. } = self.layers[layer];
        let (Group { banks, policy, .. }, copied) = (&self.groups[group], &mut self.counts.copied);
        let (bank, size) = (&banks[bank], delivery.experts().1);
        let is_near = delivery.reaches(bank);
        let slot_of = |expert| policy.slot(rank, expert).filter(|_| is_near);
        send_chosen(delivery, slot_of, |delivery, bytes, slot| {
            copied.hits += bytes.len() / size;
            copied.bytes += bytes.len();
            delivery.send_from(bytes, bank, slot * size)
        })
    }

    /// Gives each of a small batch's experts a slot or leaves it to the CPU, and sends the table that says which.
    fn look_up(&mut self, layer: usize, cpu_helps: bool, delivery: &mut WeightCopy<'_>) -> Result<()> {
        let ids = delivery.picked_by(Op::GET_ROWS)?.ok_or(Error::ComputeFailed)?;
        self.time_cpu();
        let Layer { index, group, rank, used, ref matrices, ref table, ref mut quota } = self.layers[layer];
        let (Group { banks, policy, balance, .. }, is_measured) = (&mut self.groups[group], self.clocks.is_some());
        self.trace.record(index, used, &ids);
        let plan = policy.plan(rank, &ids, used, |gains| match cpu_helps {
            true if is_measured => balance.take(gains),
            true => quota.take(gains.len()),
            false => 0,
        });

        let (started, tally) = (Instant::now(), self.counts.of_batch(ids.len() / used));
        for (matrices, bank) in matrices.iter().zip(&*banks) {
            let size = expert_bytes(matrices);
            for run in plan.uploads.chunk_by(|a, b| (a.0 + 1, a.1 + 1) == *b) {
                let (expert, slot) = run[0];
                delivery.upload(matrices, expert * size..(expert + run.len()) * size, bank, slot * size);
            }
            tally.bytes += plan.uploads.len() * size;
        }
        // Waiting costs this layer its overlap, so it is done rarely.
        if is_measured && !plan.uploads.is_empty() && balance.upload.wants_sample() {
            balance.handover.add(started.elapsed(), plan.uploads.len());
            delivery.wait();
            balance.upload.add(started.elapsed(), plan.uploads.len());
        }
        tally.hits += plan.hits;
        tally.misses += plan.uploads.len() + plan.left.len();
        tally.on_cpu += plan.left.len();

        let blank = |expert: usize| plan.left.iter().find(|&&(left, _)| left == expert).map(|&(_, blank)| blank);
        let slot = |expert| policy.slot(rank, expert).or_else(|| blank(expert)).unwrap_or(0) as i32;
        // The table's last transfer is over, since reading the ids has waited for the device.
        table.write(0, &(0..table.shape()[1]).map(slot).collect::<Vec<_>>());
        delivery.send(0..table.bytes());
        if let Some(missed) = &self.missed {
            missed.write(0, &ids.iter().map(|&id| blank(id).map_or(-1, |_| id as i32)).collect::<Vec<_>>());
        }
        self.last_left = (group, plan.left.len());
        Ok(())
    }

    /// Takes in how long the CPU took for the misses of the lookup before.
    fn time_cpu(&mut self) {
        if let Some([Some(start), Some(end)]) = self.clocks.as_ref().map(|clocks| clocks.each_ref().map(|it| it.take()))
        {
            let (group, n_experts) = self.last_left;
            self.groups[group].balance.compute.add(end.saturating_duration_since(start), n_experts);
        }
    }
}
