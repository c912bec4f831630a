//! Which experts a cache keeps. It knows nothing of tensors or devices.
//!
//! Each use adds 1 to an expert's score, which halves every 128 tokens and outlasts eviction. A slot belongs to the
//! class `floor(log2(score))` of its last use. Of each class's least recently used slot, the one that has been idle
//! longest goes, where idleness counts half as much for each class up.

use std::collections::BTreeMap;

const HALF_LIFE: f32 = 128.0;
/// An expert that every token uses reaches a score of 185.
const N_CLASSES: usize = 8;

#[derive(Clone, Copy, Default)]
struct Expert {
    score: f32,
    /// On its layer's clock.
    last_use: u64,
    slot: Option<usize>,
}

#[derive(Clone, Copy)]
struct Slot {
    layer: usize,
    expert: usize,
    class: usize,
    tick: u64,
}

/// What to do about one layer's chosen experts.
#[derive(Debug, Default, PartialEq)]
pub struct Plan {
    pub hits: usize,
    /// Each expert to upload, in order, with its slot.
    pub uploads: Vec<(usize, usize)>,
    /// Each expert for the CPU, with the zero slot that the device reads in its place.
    pub on_cpu: Vec<(usize, usize)>,
}

pub struct Policy {
    n_slots: usize,
    /// Slots of zeros, which follow the others. There are at most 64.
    n_zero_slots: usize,
    /// By layer.
    experts: Vec<Vec<Expert>>,
    /// The tokens that each layer has seen.
    clocks: Vec<u64>,
    /// Those that are filled, which are the first.
    slots: Vec<Slot>,
    /// Slots by the tick of their last use.
    classes: [BTreeMap<u64, usize>; N_CLASSES],
    tick: u64,
}

impl Policy {
    pub fn new(n_layers: usize, n_expert: usize, n_slots: usize, n_zero_slots: usize) -> Self {
        let experts = vec![vec![Expert::default(); n_expert]; n_layers];
        let clocks = vec![0; n_layers];
        Self { n_slots, n_zero_slots, experts, clocks, slots: Vec::new(), classes: Default::default(), tick: 0 }
    }

    pub fn n_slots(&self) -> usize {
        self.n_slots
    }

    pub fn slot(&self, layer: usize, expert: usize) -> Option<usize> {
        self.experts[layer][expert].slot
    }

    /// `ids` has `n_expert_used` experts for each token, and no more different ones than there are slots.
    ///
    /// Once the cache is full, `n_for_cpu` says how many of the misses go to the CPU, the least used first. It is told,
    /// in that order, by how much each one's score exceeds that of the next expert to be evicted.
    pub fn plan(
        &mut self,
        layer: usize,
        ids: &[usize],
        n_expert_used: usize,
        n_for_cpu: impl FnOnce(&[f32]) -> usize,
    ) -> Plan {
        let mut plan = Plan::default();
        let mut misses = Vec::new();
        let mut chosen = vec![false; self.experts[layer].len()];
        for &expert in ids.iter().filter(|&&expert| !std::mem::replace(&mut chosen[expert], true)) {
            let score = self.score(layer, expert) + 1.0;
            let slot = self.slot(layer, expert);
            self.experts[layer][expert] = Expert { score, last_use: self.clocks[layer], slot };
            match slot {
                Some(slot) => self.occupy(slot, layer, expert),
                None => misses.push(expert),
            }
            plan.hits += usize::from(slot.is_some());
        }

        if self.slots.len() == self.n_slots && self.n_zero_slots > 0 && !misses.is_empty() {
            let score = |&expert: &usize| self.experts[layer][expert].score;
            misses.sort_by(|a, b| score(a).total_cmp(&score(b)).then(a.cmp(b)));
            let victim = self.slots[self.victim(layer, &chosen)];
            let least = self.score(victim.layer, victim.expert);
            let count = n_for_cpu(&misses.iter().map(|expert| score(expert) - least).collect::<Vec<_>>());
            plan.on_cpu = self.zero_slots_for(&misses[..count.min(misses.len())], ids, n_expert_used);
            misses.retain(|&expert| plan.on_cpu.iter().all(|&(other, _)| other != expert));
        }

        // In this order, neighbouring experts often get neighbouring slots, and go in one transfer.
        misses.sort_unstable();
        for expert in misses {
            let slot = if self.slots.len() < self.n_slots { self.slots.len() } else { self.victim(layer, &chosen) };
            self.occupy(slot, layer, expert);
            plan.uploads.push((expert, slot));
        }
        self.clocks[layer] += (ids.len() / n_expert_used) as u64;
        plan
    }

    fn idle(&self, layer: usize, expert: usize) -> u64 {
        self.clocks[layer] - self.experts[layer][expert].last_use
    }

    fn score(&self, layer: usize, expert: usize) -> f32 {
        self.experts[layer][expert].score * (-(self.idle(layer, expert) as f32) / HALF_LIFE).exp2()
    }

    /// Makes a slot the most recently used of its expert's class.
    fn occupy(&mut self, slot: usize, layer: usize, expert: usize) {
        let class = (self.experts[layer][expert].score.log2() as usize).min(N_CLASSES - 1);
        self.tick += 1;
        let new = Slot { layer, expert, class, tick: self.tick };
        match self.slots.get_mut(slot).map(|old| std::mem::replace(old, new)) {
            Some(old) => {
                self.classes[old.class].remove(&old.tick);
                self.experts[old.layer][old.expert].slot = None;
            }
            None => self.slots.push(new),
        }
        self.classes[class].insert(self.tick, slot);
        self.experts[layer][expert].slot = Some(slot);
    }

    fn victim(&self, layer: usize, chosen: &[bool]) -> usize {
        let is_spare = |&&slot: &&usize| self.slots[slot].layer != layer || !chosen[self.slots[slot].expert];
        let staleness = |&&slot: &&usize| {
            let Slot { layer, expert, class, .. } = self.slots[slot];
            self.idle(layer, expert) << (N_CLASSES - class)
        };
        // The last of equals wins, which is the lowest class.
        let oldest = self.classes.iter().rev().filter_map(|class| class.values().find(is_spare));
        *oldest.max_by_key(staleness).expect("there are more slots than chosen experts")
    }

    /// Devices expect a token's experts to differ, so each needs a zero slot that none of its tokens has yet.
    /// One that finds none is left out.
    fn zero_slots_for(&self, experts: &[usize], ids: &[usize], n_expert_used: usize) -> Vec<(usize, usize)> {
        let mut taken = vec![0u64; ids.len() / n_expert_used];
        let assign = |&expert: &usize| {
            let tokens = || (0..ids.len()).filter(|&at| ids[at] == expert).map(|at| at / n_expert_used);
            let zero_slot = tokens().fold(0, |all, token| all | taken[token]).trailing_ones() as usize;
            (zero_slot < self.n_zero_slots).then(|| {
                for token in tokens() {
                    taken[token] |= 1 << zero_slot;
                }
                (expert, self.n_slots + zero_slot)
            })
        };
        experts.iter().filter_map(assign).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn step(policy: &mut Policy, layer: usize, ids: &[usize]) -> Plan {
        policy.plan(layer, ids, ids.len(), |_| 0)
    }

    fn cached(policy: &Policy, layer: usize) -> Vec<usize> {
        (0..policy.experts[layer].len()).filter(|&expert| policy.slot(layer, expert).is_some()).collect()
    }

    #[test]
    fn empty_slots_fill_in_order_and_then_the_least_recently_used_goes() {
        let mut policy = Policy::new(1, 8, 3, 0);
        assert_eq!(step(&mut policy, 0, &[5, 2]).uploads, [(2, 0), (5, 1)]);
        assert_eq!(step(&mut policy, 0, &[7]).uploads, [(7, 2)]);
        assert_eq!(step(&mut policy, 0, &[2]), Plan { hits: 1, ..Plan::default() });
        assert_eq!(step(&mut policy, 0, &[0, 1]).uploads, [(0, 1), (1, 2)]);
        assert_eq!(cached(&policy, 0), [0, 1, 2]);
    }

    #[test]
    fn each_class_up_may_be_idle_twice_as_long() {
        for (uses, lifetime) in [(1, 1), (3, 2), (5, 4), (9, 8), (17, 16)] {
            let mut policy = Policy::new(1, 40, 2, 0);
            for _ in 0..uses {
                step(&mut policy, 0, &[0]);
            }
            // Each passer-by has been idle for one token when the next comes.
            let survived = (1..40).take_while(|&passer| step(&mut policy, 0, &[passer]).uploads[0].1 != 0).count();
            assert_eq!(survived, lifetime, "after {uses} uses");
        }
    }

    #[test]
    fn a_score_halves_in_128_tokens_of_its_layer_and_outlasts_eviction() {
        let mut policy = Policy::new(2, 4, 1, 0);
        step(&mut policy, 0, &[0]);
        for _ in 0..127 {
            step(&mut policy, 0, &[1]);
        }
        for _ in 0..500 {
            step(&mut policy, 1, &[1]);
        }
        assert_eq!((policy.slot(0, 0), policy.score(0, 0)), (None, 0.5));
    }

    #[test]
    fn a_chosen_expert_is_never_evicted_but_its_namesake_in_another_layer_is() {
        let mut policy = Policy::new(2, 4, 2, 0);
        step(&mut policy, 0, &[0, 1]);
        assert_eq!(step(&mut policy, 0, &[2, 0]).uploads, [(2, 1)]);
        assert_eq!(step(&mut policy, 1, &[0, 2]).uploads.len(), 2);
        assert_eq!((cached(&policy, 0), cached(&policy, 1)), (vec![], vec![0, 2]));
    }

    #[test]
    fn the_cpu_gets_the_least_used_misses_once_the_cache_is_full() {
        let mut policy = Policy::new(1, 8, 3, 3);
        assert_eq!(policy.plan(0, &[0, 1, 2], 3, |_| 3).on_cpu, []);
        assert_eq!(policy.plan(0, &[3, 0, 1], 3, |_| 1).on_cpu, [(3, 3)]);
        let plan = policy.plan(0, &[3, 5, 4], 3, |gains| gains.iter().filter(|&&gain| gain < 0.5).count());
        assert_eq!(plan, Plan { hits: 0, uploads: vec![(3, 2)], on_cpu: vec![(4, 3), (5, 4)] });
    }

    #[test]
    fn a_token_never_has_one_blank_twice() {
        let mut policy = Policy::new(1, 8, 3, 2);
        step(&mut policy, 0, &[5, 6, 7]);
        let plan = policy.plan(0, &[0, 1, 1, 2, 2, 0], 2, |_| 3);
        assert_eq!((plan.on_cpu, plan.uploads), (vec![(0, 3), (1, 4)], vec![(2, 0)]));
    }
}
