//! The states of recurrent layers.
//!
//! Each sequence has a row of its own in every table. One more row is never written, and empty sequences start from it.

use anyhow::{Context, Result, ensure};
use ggml_client::{Backing, BufferType, TensorSpec, Type};
use llama_models::{MicroBatch, StateLayer};

use super::Positions;
use super::plane::Plane;
use super::stream::{Payload, Reader, Writer};
use crate::storage::allocate;

pub struct States {
    /// For each layer its two parts, where it has them.
    pub layers: Vec<[Option<Plane>; 2]>,
    /// Each sequence's last position.
    pub ends: Vec<Option<i32>>,
    /// The layers of the whole model, which saved states name.
    model_layers: usize,
}

/// Saved states that have been read and checked in full.
pub struct SavedStates<'a> {
    ends: Vec<Option<i32>>,
    /// The row that each saved state goes to, and the further sequences that share it.
    rows: Vec<u32>,
    copies: Vec<(usize, usize)>,
    payloads: Vec<Payload<'a>>,
}

impl States {
    pub fn new(
        wanted: &[(&StateLayer, BufferType)],
        n_sequences: usize,
        model_layers: usize,
        imaginary: bool,
    ) -> Result<Self> {
        let mut specs = Vec::new();
        for &(layer, home) in wanted {
            for (part, width) in ["r", "s"].into_iter().zip(layer.widths).filter(|&(_, width)| width > 0) {
                let name = format!("cache_{part}_l{}", layer.layer);
                specs.push((home, TensorSpec::new(name, Type::F32, [width, n_sequences + 1])));
            }
        }
        let mut tensors = allocate(&specs, if imaginary { Backing::Imaginary } else { Backing::Zeroed })?.into_iter();
        let mut plane = |width| (width > 0).then(|| tensors.next())?.map(|tensor| Plane { tensor, transposed: false });
        let layers = wanted.iter().map(|(layer, _)| layer.widths.map(&mut plane)).collect();
        Ok(Self { layers, ends: vec![None; n_sequences], model_layers })
    }

    /// Every layer's first part, and then the second.
    fn parts(&self) -> impl Iterator<Item = Option<&Plane>> {
        (0..2).flat_map(|part| self.layers.iter().map(move |layer| layer[part].as_ref()))
    }

    pub fn planes(&self) -> impl Iterator<Item = &Plane> {
        self.parts().flatten()
    }

    pub fn row(&self, sequence: usize) -> usize {
        if self.ends[sequence].is_some() { sequence } else { self.ends.len() }
    }

    /// A state cannot lose its last tokens and keep earlier ones.
    pub fn can_remove(&self, sequence: usize, positions: &Positions) -> bool {
        positions.start == 0 || !self.ends_within(sequence, positions)
    }

    pub fn ends_within(&self, sequence: usize, positions: &Positions) -> bool {
        self.ends[sequence].is_some_and(|end| positions.contains(&end.into()))
    }

    pub fn copy(&mut self, source: usize, target: usize) -> Result<()> {
        self.ends[target] = self.ends[source];
        let mut planes = self.planes().filter(|_| self.ends[source].is_some());
        planes.try_for_each(|plane| plane.copy_to((0, &[source as u32]), plane, (0, &[target as u32])))
    }

    /// Records a micro-batch that has been computed. Sequences that shared its entries get the first one's state.
    pub fn advance(&mut self, batch: &MicroBatch) -> Result<()> {
        for last in batch.slices().map(|slice| &batch.entries[slice.end - 1]) {
            self.ends[last.sequence()] = Some(last.positions[0]);
            last.sequences.iter().skip(1).try_for_each(|other| self.copy(last.sequence(), other))?;
        }
        Ok(())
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
        let rows: Vec<u32> = saved.into_iter().map(|(row, _)| row).collect();
        out.put(&[0, self.model_layers as u32])?;
        self.parts().try_for_each(|plane| {
            out.put(&[Type::F32 as i32])?;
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
            rows.push(first as u32);
            copies.extend(others.iter().map(|&other| (first, other)));
        }
        input.expect(0_u32, "the transposition of recurrent states")?;
        input.expect(self.model_layers as u32, "the number of layers")?;
        let mut payloads = Vec::new();
        for plane in self.parts() {
            input.expect(Type::F32 as i32, "the type of recurrent states")?;
            input.expect(plane.map_or(0, Plane::cell_bytes) as u64, "the size of a recurrent state")?;
            payloads.extend(plane.filter(|_| count > 0).map(|plane| input.cells(plane, count)).transpose()?);
        }
        Ok(SavedStates { ends, rows, copies, payloads })
    }

    pub fn restore(&mut self, SavedStates { ends, rows, copies, payloads }: SavedStates<'_>) -> Result<()> {
        self.planes().zip(payloads).try_for_each(|(plane, payload)| payload.write(plane, 0, &rows))?;
        self.ends = ends;
        copies.into_iter().try_for_each(|(source, target)| self.copy(source, target))
    }
}
