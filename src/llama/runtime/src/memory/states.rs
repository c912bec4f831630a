//! The states of recurrent layers.
//!
//! Each sequence has a run of rows in every table: its state, and then those of the tokens before, as far as it can be
//! taken back. One more row is never written, and empty sequences start from it.
//!
//! A graph updates a state in place, layer by layer, so one that stops halfway has destroyed it. Where graphs may be
//! aborted, each sequence therefore has a second run. A graph reads one run and writes the other, and they change roles
//! once it has finished.

use anyhow::{Context, Result, ensure};
use ggml_client::{Backing, BufferType, TensorSpec, Type};
use llama_models::{RecurrentLayer, Ubatch};

use super::plane::Plane;
use super::stream::{Payload, Reader, Writer};
use super::{MemoryParams, Positions};
use crate::storage::{allocate, synchronize};

pub struct States {
    /// For each layer its parts, where it has them.
    pub layers: Vec<[Option<Plane>; 3]>,
    /// Each sequence's last position.
    pub ends: Vec<Option<i32>>,
    /// For each sequence, the tokens that have been taken back, and those that still can be.
    taken_back: Vec<usize>,
    reach: Vec<usize>,
    rollback: usize,
    /// For each sequence, whether a failed graph or copy has overwritten some of its state.
    overwritten: Vec<bool>,
    /// Whether the tables have the second runs, and for each sequence whether its state lies in that one.
    has_second_runs: bool,
    in_second_run: Vec<bool>,
    /// Whether graphs write to the run that they do not read.
    alternates: bool,
    /// The layers of the whole model, which saved states name.
    model_layers: usize,
}

/// Saved states that have been read and checked in full.
pub struct SavedStates<'a> {
    sequence: Option<usize>,
    ends: Vec<Option<i32>>,
    /// The row that each saved state goes to, and the further sequences that share it.
    rows: Vec<u32>,
    copies: Vec<(usize, usize)>,
    payloads: Vec<Payload<'a>>,
}

fn n_rows(n_sequences: usize, rollback: usize, has_second_runs: bool) -> usize {
    n_sequences * (rollback + 1) * (1 + usize::from(has_second_runs)) + 1
}

impl States {
    pub fn new(wanted: &[(&RecurrentLayer, BufferType)], model_layers: usize, params: &MemoryParams) -> Result<Self> {
        let MemoryParams { n_sequences, rollback, no_alloc, abortable, .. } = *params;
        let mut specs = Vec::new();
        for &(layer, home) in wanted {
            for (part, width) in ["r", "s", "p"].into_iter().zip(layer.widths).filter(|&(_, width)| width > 0) {
                let name = format!("cache_{part}_l{}", layer.layer);
                specs.push((home, TensorSpec::new(name, Type::F32, [width, n_rows(n_sequences, rollback, abortable)])));
            }
        }
        let mut tensors = allocate(&specs, if no_alloc { Backing::NoAlloc } else { Backing::Zeroed })?.into_iter();
        let mut plane = |width| (width > 0).then(|| tensors.next())?.map(|tensor| Plane { tensor, transposed: false });
        let layers = wanted.iter().map(|(layer, _)| layer.widths.map(&mut plane)).collect();
        // A model that repeats layers has more than its file counts.
        let model_layers = wanted.last().map_or(0, |(last, _)| last.layer + 1).max(model_layers);
        Ok(Self {
            layers,
            ends: vec![None; n_sequences],
            taken_back: vec![0; n_sequences],
            reach: vec![0; n_sequences],
            rollback,
            overwritten: vec![false; n_sequences],
            has_second_runs: abortable,
            in_second_run: vec![false; n_sequences],
            alternates: false,
            model_layers,
        })
    }

    pub fn lacks_second_runs(&self) -> bool {
        !self.has_second_runs && !self.layers.is_empty()
    }

    /// Moves the states to tables that have the second runs. On failure nothing changes.
    pub fn add_second_runs(&mut self) -> Result<()> {
        let n_rows = n_rows(self.ends.len(), self.rollback, true);
        let old = || self.layers.iter().flatten().flatten();
        let spec = |plane: &Plane| {
            let spec = TensorSpec::new(plane.tensor.name().to_string(), Type::F32, [plane.width(), n_rows]);
            (plane.tensor.storage().buffer_type(), spec)
        };
        let tensors = allocate(&old().map(spec).collect::<Vec<_>>(), Backing::Zeroed)?;
        let new: Vec<Plane> = tensors.into_iter().map(|tensor| Plane { tensor, transposed: false }).collect();
        let live = (0..self.ends.len()).filter(|&sequence| self.ends[sequence].is_some());
        let runs = live.map(|sequence| self.first_row(sequence) as u32);
        let rows: Vec<u32> = runs.flat_map(|first| first..=first + self.rollback as u32).collect();
        for (from, to) in old().zip(&new) {
            from.copy_to((0, &rows), to, (0, &rows))?;
        }
        synchronize(new.iter().map(|plane| &plane.tensor))?;
        for (plane, larger) in self.layers.iter_mut().flatten().flatten().zip(new) {
            *plane = larger;
        }
        self.has_second_runs = true;
        Ok(())
    }

    /// Whether graphs should leave the states that they start from as they are, if there is room for that.
    pub fn preserve(&mut self, wanted: bool) {
        self.alternates = wanted && self.has_second_runs;
    }

    pub fn are_updated_in_place(&self) -> bool {
        !self.alternates && !self.layers.is_empty()
    }

    /// Until it is removed or replaced, a lost state cannot be continued, saved or copied.
    pub fn lose(&mut self, sequence: usize) {
        self.overwritten[sequence] = true;
    }

    pub fn is_lost(&self, sequence: usize) -> bool {
        self.overwritten[sequence] && self.ends[sequence].is_some()
    }

    /// The parts in the order in which they are saved, and whether their type is. Every tail comes first.
    fn parts(&self) -> impl Iterator<Item = (Option<&Plane>, bool)> {
        let tails = self.layers.iter().flat_map(|[tail, _, extra]| [(tail.as_ref(), true), (extra.as_ref(), false)]);
        let matrices = self.layers.iter().map(|[_, matrix, _]| (matrix.as_ref(), true));
        tails.filter(|&(plane, typed)| typed || plane.is_some()).chain(matrices)
    }

    pub fn planes(&self) -> impl Iterator<Item = &Plane> {
        self.parts().filter_map(|(plane, _)| plane)
    }

    /// The row that is never written. It lies between the first runs and the second.
    fn zero_row(&self) -> usize {
        self.ends.len() * (self.rollback + 1)
    }

    fn run(&self, sequence: usize, is_second: bool) -> usize {
        sequence * (self.rollback + 1) + if is_second { self.zero_row() + 1 } else { 0 }
    }

    fn first_row(&self, sequence: usize) -> usize {
        self.run(sequence, self.in_second_run[sequence])
    }

    /// The first row of the run that a graph writes.
    pub fn next_row(&self, sequence: usize) -> usize {
        self.run(sequence, self.in_second_run[sequence] != self.alternates)
    }

    pub fn row(&self, sequence: usize) -> usize {
        self.ends[sequence].map_or(self.zero_row(), |_| self.first_row(sequence) + self.taken_back[sequence])
    }

    /// Zeroes the row that empty sequences start from, if the batch has any.
    pub fn renew_start(&self, batch: &Ubatch) {
        let starts = batch.tokens.iter().any(|entry| self.ends[entry.seq_id()].is_none());
        for plane in self.planes().filter(|_| starts) {
            plane.write(0, &[self.zero_row() as u32], &vec![0; plane.cell_bytes()]);
        }
    }

    /// Gives a sequence another end, from which there is no way back.
    pub fn reset(&mut self, sequence: usize, end: Option<i32>) {
        (self.ends[sequence], self.taken_back[sequence], self.reach[sequence]) = (end, 0, 0);
        self.overwritten[sequence] = false;
    }

    /// A state can lose its last tokens and keep earlier ones only once after each batch, and only a few. A lost one
    /// can only go whole.
    pub fn can_remove(&self, sequence: usize, positions: &Positions) -> bool {
        if self.is_lost(sequence) {
            return positions.start <= 0 && self.ends_within(sequence, positions);
        }
        let end = self.ends[sequence].filter(|_| positions.start > 0 && self.ends_within(sequence, positions));
        end.is_none_or(|end| i64::from(end) - positions.start < self.reach[sequence] as i64)
    }

    /// [`can_remove`](Self::can_remove) must allow it.
    pub fn remove(&mut self, sequence: usize, positions: &Positions) {
        let Some(end) = self.ends[sequence].filter(|_| self.ends_within(sequence, positions)) else { return };
        self.reset(sequence, (positions.start > 0).then(|| positions.start as i32 - 1));
        self.taken_back[sequence] = (i64::from(end) + 1 - positions.start) as usize;
    }

    pub fn ends_within(&self, sequence: usize, positions: &Positions) -> bool {
        self.ends[sequence].is_some_and(|end| positions.contains(&end.into()))
    }

    /// The copy of a lost state is lost too, and so is one that fails.
    pub fn copy(&mut self, source: usize, target: usize) -> Result<()> {
        self.reset(target, self.ends[source]);
        self.overwritten[target] = true;
        let [from, to] = [self.row(source), self.first_row(target)].map(|row| [row as u32]);
        if self.ends[source].is_some() {
            self.planes().try_for_each(|plane| plane.copy_to((0, &from), plane, (0, &to)))?;
        }
        self.overwritten[target] = self.overwritten[source];
        Ok(())
    }

    /// Records a micro-batch that has been computed. Sequences that shared its entries get the first one's state.
    pub fn advance(&mut self, batch: &Ubatch) -> Result<()> {
        let mut outcome = Ok(());
        for slice in batch.seq_ranges() {
            let (last, len) = (&batch.tokens[slice.end - 1], slice.len());
            self.reset(last.seq_id(), Some(last.positions[0]));
            self.in_second_run[last.seq_id()] ^= self.alternates;
            self.reach[last.seq_id()] = match self.layers.is_empty() {
                // Then the states are the rings of summaries, which have room for so many more tokens.
                true => len.min(self.rollback),
                false if len <= self.rollback + 1 => len - 1,
                false => 0,
            };
            for other in last.seq_ids.iter().skip(1) {
                outcome = outcome.and(self.copy(last.seq_id(), other));
            }
        }
        outcome
    }

    /// Writes the number of states, each one's position and sequences, and then the tables' rows.
    pub fn save(&self, out: &mut Writer<'_>, sequence: Option<usize>) -> Result<()> {
        let wanted = |row: u32| sequence.is_none_or(|only| only == row as usize);
        let saved: Vec<(u32, i32)> =
            (0..).zip(&self.ends).filter_map(|(row, &end)| Some((row, end?))).filter(|&(row, _)| wanted(row)).collect();
        out.put(&[saved.len() as u32])?;
        for &(row, end) in &saved {
            if sequence.is_some() { out.put(&[end, 0])? } else { out.put(&[end, 1, row as i32])? }
        }
        let rows: Vec<u32> = saved.into_iter().map(|(sequence, _)| self.row(sequence as usize) as u32).collect();
        out.put(&[0, self.model_layers as u32])?;
        self.parts().try_for_each(|(plane, typed)| {
            typed.then(|| out.put(&[Type::F32 as i32])).transpose()?;
            out.put(&[plane.map_or(0, Plane::cell_bytes) as u64])?;
            plane.filter(|_| !rows.is_empty()).map_or(Ok(()), |plane| out.put_cells(plane, 0, &rows))
        })
    }

    pub fn read<'a>(&self, input: &mut Reader<'a>, sequence: Option<usize>) -> Result<SavedStates<'a>> {
        let mut ends = self.ends.clone();
        ends.iter_mut()
            .enumerate()
            .filter(|&(at, _)| sequence.is_none_or(|it| it == at))
            .for_each(|(_, end)| *end = None);
        let (count, mut rows, mut copies) = (input.get::<u32>()? as usize, Vec::new(), Vec::new());
        for _ in 0..count {
            let [end, n_owners] = input.get::<[i32; 2]>()?;
            ensure!(end >= 0 && sequence.is_some() == (n_owners == 0), "the state has a sequence that ends at {end}");
            let named = (0..n_owners).map(|_| Ok(input.get::<u32>()? as usize)).collect::<Result<Vec<_>>>()?;
            let owners: Vec<usize> = sequence.into_iter().chain(named).collect();
            for &owner in &owners {
                let free = ends.get_mut(owner).filter(|end| end.is_none());
                *free.with_context(|| format!("the state's sequence {owner} has no place in this context"))? =
                    Some(end);
            }
            let (&first, others) = owners.split_first().context("the state has a part that is in no sequence")?;
            rows.push(self.first_row(first) as u32);
            copies.extend(others.iter().map(|&other| (first, other)));
        }
        input.expect(0_u32, "the transposition of recurrent states")?;
        input.expect(self.model_layers as u32, "the number of layers")?;
        let mut payloads = Vec::new();
        for (plane, typed) in self.parts() {
            typed.then(|| input.expect(Type::F32 as i32, "the type of recurrent states")).transpose()?;
            input.expect(plane.map_or(0, Plane::cell_bytes) as u64, "the size of a recurrent state")?;
            payloads.extend(plane.filter(|_| count > 0).map(|plane| input.cells(plane, count)).transpose()?);
        }
        Ok(SavedStates { sequence, ends, rows, copies, payloads })
    }

    pub fn restore(&mut self, SavedStates { sequence, ends, rows, copies, payloads }: SavedStates<'_>) -> Result<()> {
        self.planes().zip(payloads).try_for_each(|(plane, payload)| payload.write(plane, 0, &rows))?;
        sequence.map_or(0..ends.len(), |only| only..only + 1).for_each(|it| self.reset(it, ends[it]));
        copies.into_iter().try_for_each(|(source, target)| self.copy(source, target))
    }
}
