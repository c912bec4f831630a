//! A context's part in speculative decoding, as a target or as a draft (a draft model, or the MTP layers).
//!
//! A draft waits for its target's devices before it reads what they made, and for its own afterwards. A target never
//! locks a draft, so they cannot deadlock.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use ggml_client::{Backing, Storage, Stored, TensorSpec, Type};
use llama_models::{DeviceTable, KeptStates, Site, TargetTensor};

use super::{Context, ContextParams};
use crate::{Batch, Model};

/// Another context, which may be in use elsewhere.
pub trait Target: Send + Sync {
    /// Runs `work` with the context locked.
    fn with_context(&self, work: &mut dyn FnMut(&mut Context) -> Result<()>) -> Result<()>;
}

fn with_target<T>(target: &dyn Target, work: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
    let mut work = Some(work);
    let mut result = None;
    target.with_context(&mut |context| {
        if let Some(work) = work.take() {
            result = Some(work(context)?);
        }
        Ok(())
    })?;
    result.context("the target could not be locked")
}

#[derive(Default)]
pub(super) struct DraftLinks {
    /// Whether the context runs the MTP (NextN) layers.
    pub is_mtp: bool,
    /// The context whose weights, features or KV cache a draft model reads, and its model.
    target: Option<Arc<dyn Target>>,
    pub target_model: Option<Arc<Model>>,
    /// The context whose states the entries may name.
    state_source: Option<Arc<dyn Target>>,
    /// The other context's device table, as it was when a batch last named its rows.
    source_rows: Option<Stored>,
    /// This context's own, by [`DeviceTable`].
    pub device_tables: [Option<Stored>; 2],
    keeps_taps_on_device: bool,
}

impl DraftLinks {
    pub fn new(model: &Model, params: &ContextParams) -> Result<Self> {
        let traits = &model.traits;
        let name = &model.architecture_name;
        let has_mtp = model.body().is_ok_and(|body| body.network(true).traits.is_mtp);
        ensure!(params.is_mtp || !traits.is_mtp, "the file has only layers for multi-token prediction");
        ensure!(
            !params.is_mtp || has_mtp || traits.draft.borrows_kv_cache,
            "the model has no layers for multi-token prediction, or was loaded without load_mtp"
        );
        let needed = traits.draft.borrows_weights || traits.draft.borrows_kv_cache;
        ensure!(
            params.target.is_some() || !needed,
            "this {name} model needs its target's context as ctx_other (a tool that fits memory goes on without)"
        );
        let target = if needed || traits.draft.variant.is_some() { params.target.clone() } else { None };
        let target_model =
            target.as_deref().map(|target| with_target(target, |it| Ok(it.model.clone()))).transpose()?;
        let draft_links = Self { is_mtp: params.is_mtp, target, target_model, ..Self::default() };
        let has_weights = [TargetTensor::TokenEmbd, TargetTensor::Output]
            .into_iter()
            .all(|what| draft_links.target_tensor(what).is_some());
        let has_values =
            draft_links.target_model.iter().all(|it| it.allocated_body().is_ok()) || model.allocated_body().is_err();
        ensure!(
            !needed || has_weights && has_values,
            "the target has no plain token embeddings and output matrix to share"
        );
        Ok(draft_links)
    }

    pub fn target_tensor(&self, what: TargetTensor) -> Option<&Stored> {
        let traits = || self.target_model.as_ref().map(|model| &model.traits);
        let weight = match what {
            TargetTensor::DeviceTable => return self.source_rows.as_ref(),
            TargetTensor::TokenEmbd => traits()?.token_embd,
            TargetTensor::Output => traits()?.output,
            TargetTensor::OutputScale => traits()?.output_scale,
        };
        // A draft would not undo a transform that is folded in.
        let weight = weight.filter(|weight| traits().is_some_and(|traits| !traits.folds.contains_key(weight)));
        Some(&self.target_model.as_ref()?.body().ok()?.weights[weight?.0])
    }
}

/// A draft that holds its target's memory. It gives that back when dropped, even if the work on it unwinds.
struct BorrowedMemory<'a> {
    draft: &'a mut Context,
    target: &'a mut Context,
}

impl Drop for BorrowedMemory<'_> {
    fn drop(&mut self) {
        self.draft.scheduler.synchronize();
        self.target.memory = self.draft.memory.take();
    }
}

impl Context {
    /// Whether the context reads from the one that it was given as its target.
    pub fn has_target(&self) -> bool {
        self.draft_links.target.is_some()
    }

    /// Whether its memory is the target's, which it never changes.
    pub fn borrows_memory(&self) -> bool {
        self.model.traits.draft.borrows_kv_cache
    }

    /// Runs `work`. If this context attends to its target's KV cache, that is moved here meanwhile.
    pub(super) fn with_target_memory<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let target = match &self.draft_links.target {
            Some(target) if self.borrows_memory() => target.clone(),
            _ => return Ok(work(self)),
        };
        with_target(&*target, |target| {
            let fits = target.memory.as_ref().is_some_and(|memory| {
                memory.n_seqs() >= self.sizes.n_seq_max
                    && [false, true].iter().all(|&it| memory.last_kv_layer(it).is_some())
            });
            ensure!(
                fits && target.model.traits.memory.swa == self.model.traits.memory.swa,
                "the target's cache is not the draft's kind"
            );
            target.apply_k_shifts()?;
            target.finish_work()?;
            self.memory = target.memory.take();
            self.options.flash_attention = target.options.flash_attention;
            let borrowed = BorrowedMemory { draft: self, target };
            Ok(work(borrowed.draft))
        })
    }

    /// The device table whose rows this context's batches may name, once it has been filled.
    fn source_table(&self) -> Result<Stored> {
        let draft = &self.traits().draft;
        let (source, kind, width) = match draft.variant {
            Some(_) => (&self.draft_links.target, DeviceTable::Taps, draft.feature_width),
            None => (&self.draft_links.state_source, DeviceTable::States, draft.state_width),
        };
        let table = with_target(source.as_deref().context("the context has no source of rows")?, |source| {
            source.finish_work()?;
            source.draft_links.device_tables[kind as usize].clone().context("the source keeps no rows on its device")
        })?;
        let device = table.storage().buffer_type().device();
        let mut devices = self.draft_links.target_model.iter().chain([&self.model]).flat_map(|model| model.devices());
        ensure!(
            table.host_address().is_some() || devices.any(|&it| Some(it) == device),
            "the rows are on another device"
        );
        ensure!(Some(table.shape()[0]) == width, "the source's rows are of another length");
        Ok(table)
    }

    /// Whether entries can name the features that a target keeps on its device.
    pub fn takes_feature_rows(&self) -> bool {
        self.traits().draft.variant.is_some() && self.source_table().is_ok()
    }

    /// Returns whether entries can now name the source's states.
    pub fn set_state_source(&mut self, source: Option<Arc<dyn Target>>) -> Result<bool> {
        let drafts = |source: &dyn Target| with_target(source, |it| Ok(it.draft_links.is_mtp || it.has_target()));
        ensure!(source.as_deref().map(drafts).transpose()? != Some(true), "a draft cannot be a source of states");
        self.draft_links.state_source = if self.draft_links.is_mtp { source } else { None };
        Ok(self.draft_links.state_source.is_some() && self.source_table().is_ok())
    }

    /// Binds the source's device table if a batch names its rows, and returns whether it names any.
    pub(super) fn bind_source_rows(&mut self, batch: &Batch) -> Result<bool> {
        let Some(last) = batch.tokens().iter().filter_map(|entry| entry.row).max() else { return Ok(false) };
        let table = self.source_table()?;
        ensure!((last as usize) < table.shape()[1], "the source has no row {last}");
        let rows_are_features = self.traits().draft.variant.is_some();
        ensure!(
            batch.tokens().iter().all(|entry| entry.token.is_none() || !rows_are_features),
            "a token cannot have such a row"
        );
        if self.draft_links.source_rows.as_ref().is_none_or(|known| known.as_ptr() != table.as_ptr()) {
            self.draft_links.source_rows = Some(table);
            self.loaded = None;
        }
        Ok(true)
    }

    fn set_device_table(&mut self, table: DeviceTable, shape: Option<[usize; 2]>) -> Result<()> {
        self.synchronize();
        self.draft_links.device_tables[table as usize] = None;
        self.loaded = None;
        let Some(shape) = shape else { return Ok(()) };
        let backing = Backing::Zeroed(self.model.allocated_body()?.devices.device_of(Site::Output).buffer_type());
        self.draft_links.device_tables[table as usize] =
            Some(Storage::single(TensorSpec::new("shelf", Type::F32, shape), backing)?);
        Ok(())
    }

    /// Whether to keep each entry's input to a layer. One past the last layer stands for that one's output.
    pub fn set_tap(&mut self, layer: usize, wanted: bool) -> Result<()> {
        ensure!(layer <= self.model.hparams.n_layer, "the model has no layer {layer}");
        self.options.tapped_layers.retain(|&tapped| tapped != layer);
        if wanted {
            self.options.tapped_layers.push(layer);
        }
        self.keep_taps_on_device(self.draft_links.keeps_taps_on_device)
    }

    /// Whether those inputs stay on the device.
    pub fn keep_taps_on_device(&mut self, wanted: bool) -> Result<()> {
        self.draft_links.keeps_taps_on_device = wanted;
        let width = self.options.tapped_layers.len() * self.model.hparams.n_embd;
        self.set_device_table(DeviceTable::Taps, (wanted && width > 0).then_some([width, self.sizes.n_batch]))
    }

    /// Each entry's input to a layer, in the batch's order.
    pub fn tap(&mut self, layer: usize) -> Result<Option<&mut [f32]>> {
        self.outputs()?;
        let tapped = &self.options.tapped_layers;
        let width = self.model.hparams.n_embd;
        if let Some(table) = &self.draft_links.device_tables[DeviceTable::Taps as usize]
            && tapped.contains(&layer)
        {
            let column = tapped.iter().filter(|&&other| other < layer).count() * width;
            for (entry, row) in self.outputs.tap_rows_mut(layer, width).chunks_exact_mut(width).enumerate() {
                table.read(4 * (entry * table.shape()[0] + column), row)?;
            }
        }
        Ok(self.outputs.tap(layer))
    }

    /// Which entries' last hidden states are kept for a draft.
    pub fn set_kept_states(&mut self, kept_states: Option<KeptStates>) -> Result<()> {
        let changed = std::mem::replace(&mut self.options.drafting.kept_states, kept_states) != kept_states;
        if changed { self.set_device_table(DeviceTable::States, None) } else { Ok(()) }
    }

    /// Whether the states of all entries stay on the device, where a spare row follows for each sequence.
    /// Returns whether it is as asked.
    pub fn keep_states_on_device(&mut self, wanted: bool) -> Result<bool> {
        let possible = self.options.drafting.kept_states == Some(KeptStates::All);
        let shape = [self.traits().n_embd_out, self.sizes.n_batch + self.sizes.n_seq_max];
        self.set_device_table(DeviceTable::States, (wanted && possible).then_some(shape))?;
        Ok(possible || !wanted)
    }

    /// The device table of hidden states, and where some rows lie in it: their first byte, and their number of values.
    pub fn states_on_device(&mut self, first: i64, count: i64) -> Result<(&Stored, usize, usize)> {
        self.finish_work()?;
        let table = self.draft_links.device_tables[DeviceTable::States as usize]
            .as_ref()
            .context("no states stay on the device")?;
        let [width, rows, ..] = table.shape();
        ensure!(first >= 0 && count >= 0 && count <= rows as i64 - first, "there are {rows} rows of states");
        Ok((table, 4 * width * first as usize, width * count as usize))
    }

    /// Chooses among several MTP (NextN) layers.
    pub fn set_mtp_layer(&mut self, index: usize) -> Result<()> {
        ensure!(index < self.model.hparams.n_layer_nextn.max(1), "there is no such layer for multi-token prediction");
        if std::mem::replace(&mut self.options.drafting.mtp_layer, index) != index {
            self.loaded = None;
        }
        Ok(())
    }

    /// The hidden state that was kept, for a draft, of an entry of the last batch.
    pub fn state(&mut self, index: i32) -> Result<Option<*mut f32>> {
        let has_all_tokens = self.options.drafting.kept_states == Some(KeptStates::All);
        self.outputs()?.state(index, has_all_tokens)
    }
}
