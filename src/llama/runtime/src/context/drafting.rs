//! A context's part in speculation, as a target or as a draft.
//!
//! A draft waits for its target's devices before it reads what they made, and for its own afterwards. The target never
//! takes a draft's turn, so neither can wait for the other forever.

use std::sync::Arc;

use anyhow::{Context as _, Result, ensure};
use ggml_client::{Backing, Storage, Stored, TensorSpec, Type};
use llama_models::{DeviceTable, Handover, Site, TargetTensor};

use super::{Context, ContextParams};
use crate::{Batch, Model};

/// Another context, which may be in use elsewhere.
pub trait Target: Send + Sync {
    /// Runs `work` once it is free.
    fn take_turn(&self, work: &mut dyn FnMut(&mut Context) -> Result<()>) -> Result<()>;
}

fn visit<T>(target: &dyn Target, work: impl FnOnce(&mut Context) -> Result<T>) -> Result<T> {
    let (mut work, mut result) = (Some(work), None);
    target.take_turn(&mut |context| work.take().map(|work| work(context)).transpose().map(|it| result = it))?;
    result.context("the target gave no turn")
}

#[derive(Default)]
pub(super) struct Links {
    /// Whether the context runs the blocks that predict further tokens.
    pub predicts: bool,
    /// The context whose weights, features or cache a draft model reads, and its model.
    target: Option<Arc<dyn Target>>,
    pub target_model: Option<Arc<Model>>,
    /// The context whose states the entries may name.
    state_source: Option<Arc<dyn Target>>,
    /// The other context's shelf, as it was when a batch last named its rows.
    borrowed: Option<Stored>,
    /// This context's own, by [`DeviceTable`].
    pub shelves: [Option<Stored>; 2],
    shelves_taps: bool,
}

impl Links {
    pub fn new(model: &Model, params: &ContextParams) -> Result<Self> {
        let (traits, name) = (&model.traits, &model.architecture_name);
        let has_predictor = model.body().is_ok_and(|body| body.network(true).traits.is_mtp);
        ensure!(params.is_mtp || !traits.is_mtp, "the file has only layers for multi-token prediction");
        ensure!(
            !params.is_mtp || has_predictor || traits.draft.borrows_kv_cache,
            "the model has no layers for multi-token prediction, or was loaded without load_mtp"
        );
        let needed = traits.draft.borrows_weights || traits.draft.borrows_kv_cache;
        ensure!(
            params.target.is_some() || !needed,
            "this {name} model needs its target's context as ctx_other (a tool that fits memory goes on without)"
        );
        let target = params.target.clone().filter(|_| needed || traits.draft.variant.is_some());
        let target_model = target.as_deref().map(|target| visit(target, |it| Ok(it.model.clone()))).transpose()?;
        let links = Self { predicts: params.is_mtp, target, target_model, ..Self::default() };
        let lends = [TargetTensor::TokenEmbd, TargetTensor::Output].into_iter().all(|what| links.lent(what).is_some());
        let has_values = links.target_model.iter().all(|it| it.real_body().is_ok()) || model.real_body().is_err();
        ensure!(!needed || lends && has_values, "the target has no plain token table and output matrix to lend");
        Ok(links)
    }

    pub fn lent(&self, what: TargetTensor) -> Option<&Stored> {
        let traits = || self.target_model.as_ref().map(|model| &model.traits);
        let weight = match what {
            TargetTensor::DeviceTable => return self.borrowed.as_ref(),
            TargetTensor::TokenEmbd => traits()?.token_embd,
            TargetTensor::Output => traits()?.output,
            TargetTensor::OutputScale => traits()?.output_scale,
        };
        // A draft would not undo a transform that is folded in.
        let weight = weight.filter(|weight| traits().is_some_and(|traits| !traits.folds.contains_key(weight)));
        Some(&self.target_model.as_ref()?.body().ok()?.weights[weight?.0])
    }
}

/// Gives a borrowed memory back, even if the work on it unwinds.
struct Loan<'a>(&'a mut Context, &'a mut Context);

impl Drop for Loan<'_> {
    fn drop(&mut self) {
        self.0.scheduler.synchronize();
        self.1.memory = self.0.memory.take();
    }
}

impl Context {
    /// Whether the context reads from the one that it was given as its target.
    pub fn has_target(&self) -> bool {
        self.links.target.is_some()
    }

    /// Whether its memory is the target's, which it never changes.
    pub fn borrows_memory(&self) -> bool {
        self.model.traits.draft.borrows_kv_cache
    }

    /// Runs `work`, with the target's memory in this context's hands if it attends to that.
    pub(super) fn with_memory<T>(&mut self, work: impl FnOnce(&mut Self) -> T) -> Result<T> {
        let Some(target) = self.links.target.clone().filter(|_| self.borrows_memory()) else { return Ok(work(self)) };
        visit(&*target, |target| {
            let fits = target.memory.as_ref().is_some_and(|memory| {
                memory.n_sequences() >= self.sizes.n_seq_max
                    && [false, true].iter().all(|&it| memory.last_slot(it).is_some())
            });
            ensure!(
                fits && target.model.traits.memory.swa == self.model.traits.memory.swa,
                "the target's cache is not the draft's kind"
            );
            target.apply_shifts()?;
            target.finish_work()?;
            (self.memory, self.options.flash_attention) = (target.memory.take(), target.options.flash_attention);
            Ok(work(Loan(self, target).0))
        })
    }

    /// The shelf whose rows this context's batches may name, once it has been filled.
    fn source_shelf(&self) -> Result<Stored> {
        let draft = &self.traits().draft;
        let (source, shelf, width) = match draft.variant {
            Some(_) => (&self.links.target, DeviceTable::Taps, draft.feature_width),
            None => (&self.links.state_source, DeviceTable::States, draft.state_width),
        };
        let shelf = visit(source.as_deref().context("the context has no source of rows")?, |source| {
            source.finish_work()?;
            source.links.shelves[shelf as usize].clone().context("the source keeps no rows on its device")
        })?;
        let device = shelf.storage().buffer_type().device();
        let mut devices = self.links.target_model.iter().chain([&self.model]).flat_map(|model| model.devices());
        ensure!(
            shelf.host_address().is_some() || devices.any(|&it| Some(it) == device),
            "the rows are on another device"
        );
        ensure!(Some(shelf.shape()[0]) == width, "the source's rows are of another length");
        Ok(shelf)
    }

    /// Whether entries can name the features that a target keeps on its device.
    pub fn takes_feature_rows(&self) -> bool {
        self.traits().draft.variant.is_some() && self.source_shelf().is_ok()
    }

    /// Returns whether entries can now name the source's states.
    pub fn set_state_source(&mut self, source: Option<Arc<dyn Target>>) -> Result<bool> {
        let drafts = |source: &dyn Target| visit(source, |it| Ok(it.links.predicts || it.has_target()));
        ensure!(source.as_deref().map(drafts).transpose()? != Some(true), "a draft cannot be a source of states");
        self.links.state_source = source.filter(|_| self.links.predicts);
        Ok(self.links.state_source.is_some() && self.source_shelf().is_ok())
    }

    /// Makes ready the rows that a batch names, and returns whether it names any.
    pub(super) fn borrow_rows(&mut self, batch: &Batch) -> Result<bool> {
        let Some(last) = batch.tokens().iter().filter_map(|entry| entry.row).max() else { return Ok(false) };
        let shelf = self.source_shelf()?;
        ensure!((last as usize) < shelf.shape()[1], "the source has no row {last}");
        let are_features = self.traits().draft.variant.is_some();
        ensure!(
            batch.tokens().iter().all(|entry| entry.token.is_none() || !are_features),
            "a token cannot have such a row"
        );
        if self.links.borrowed.as_ref().is_none_or(|known| known.as_ptr() != shelf.as_ptr()) {
            (self.links.borrowed, self.loaded) = (Some(shelf), None);
        }
        Ok(true)
    }

    fn set_shelf(&mut self, shelf: DeviceTable, shape: Option<[usize; 2]>) -> Result<()> {
        self.synchronize();
        (self.links.shelves[shelf as usize], self.loaded) = (None, None);
        let Some(shape) = shape else { return Ok(()) };
        let home = Backing::Zeroed(self.model.real_body()?.devices.home(Site::Output).buffer_type());
        self.links.shelves[shelf as usize] = Some(Storage::single(TensorSpec::new("shelf", Type::F32, shape), home)?);
        Ok(())
    }

    /// Whether to keep each entry's input to a layer. One past the last layer stands for that one's output.
    pub fn set_tap(&mut self, layer: usize, wanted: bool) -> Result<()> {
        ensure!(layer <= self.model.hparams.n_layer, "the model has no layer {layer}");
        self.options.tapped_layers.retain(|&tapped| tapped != layer);
        self.options.tapped_layers.extend(wanted.then_some(layer));
        self.keep_taps_on_device(self.links.shelves_taps)
    }

    /// Whether those inputs stay on the device.
    pub fn keep_taps_on_device(&mut self, wanted: bool) -> Result<()> {
        self.links.shelves_taps = wanted;
        let width = self.options.tapped_layers.len() * self.model.hparams.n_embd;
        self.set_shelf(DeviceTable::Taps, (wanted && width > 0).then_some([width, self.sizes.n_batch]))
    }

    /// Each entry's input to a layer, in the batch's order.
    pub fn tap(&mut self, layer: usize) -> Result<Option<&mut [f32]>> {
        self.outputs()?;
        let (tapped, width) = (&self.options.tapped_layers, self.model.hparams.n_embd);
        if let Some(shelf) = self.links.shelves[DeviceTable::Taps as usize].as_ref().filter(|_| tapped.contains(&layer))
        {
            let column = tapped.iter().filter(|&&other| other < layer).count() * width;
            for (entry, row) in self.outputs.room_for_tap(layer, width).chunks_exact_mut(width).enumerate() {
                shelf.read(4 * (entry * shelf.shape()[0] + column), row)?;
            }
        }
        Ok(self.outputs.tap(layer))
    }

    pub fn set_handover(&mut self, handover: Option<Handover>) -> Result<()> {
        let changed = std::mem::replace(&mut self.options.drafting.handover, handover) != handover;
        if changed { self.set_shelf(DeviceTable::States, None) } else { Ok(()) }
    }

    /// Whether the states of all entries stay on the device, where a spare row follows for each sequence.
    /// Returns whether it is as asked.
    pub fn keep_states_on_device(&mut self, wanted: bool) -> Result<bool> {
        let possible = self.options.drafting.handover == Some(Handover::All);
        let shape = [self.traits().n_embd_out, self.sizes.n_batch + self.sizes.n_seq_max];
        self.set_shelf(DeviceTable::States, (wanted && possible).then_some(shape)).map(|()| possible || !wanted)
    }

    /// The shelf of states, and where some rows lie in it: their first byte, and their number of values.
    pub fn states_on_device(&mut self, first: i64, count: i64) -> Result<(&Stored, usize, usize)> {
        self.finish_work()?;
        let shelf =
            self.links.shelves[DeviceTable::States as usize].as_ref().context("no states stay on the device")?;
        let [width, rows, ..] = shelf.shape();
        ensure!(first >= 0 && count >= 0 && count <= rows as i64 - first, "there are {rows} rows of states");
        Ok((shelf, 4 * width * first as usize, width * count as usize))
    }

    /// Chooses among several blocks that predict further tokens.
    pub fn set_mtp_layer(&mut self, index: usize) -> Result<()> {
        ensure!(index < self.model.hparams.n_layer_nextn.max(1), "there is no such layer for multi-token prediction");
        if std::mem::replace(&mut self.options.drafting.mtp_layer, index) != index {
            self.loaded = None;
        }
        Ok(())
    }

    /// The state that was handed over for an entry of the last batch.
    pub fn state(&mut self, index: i32) -> Result<Option<*mut f32>> {
        let of_all = self.options.drafting.handover == Some(Handover::All);
        self.outputs()?.state(index, of_all)
    }
}
