//! What passes between a model and the smaller one that drafts tokens for it.
//!
//! The target hands over its last hidden states, or the inputs of some of its layers. They go through the host, or stay
//! on a [`DeviceTable`] on the device, whose rows the draft's tokens then name.

use ggml_client::{Stored, Tensor, Type};

use crate::{GraphBuilder, InputKind};

/// The tokens whose last hidden states are kept for a draft.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeptStates {
    Outputs,
    All,
}

/// What a context has been told of drafting.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Drafting {
    pub kept_states: Option<KeptStates>,
    /// Which of the MTP layers is run.
    pub mtp_layer: usize,
    /// How many tokens a recurrent state can be rolled back by.
    pub n_rs_seq: usize,
}

/// What the tokens of a ubatch bring from an earlier stage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Carried {
    Nothing,
    Values,
    Rows,
}

/// A table on the device, with a row for each token of the last batch.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DeviceTable {
    /// The tapped layers' inputs, one after another.
    Taps,
    States,
}

/// What a draft may borrow from its target.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TargetTensor {
    TokenEmbd,
    Output,
    OutputScale,
    DeviceTable,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DraftVariant {
    DFlash,
    DFlash2,
    DSpark,
    LiLiCorr,
}

/// What a network needs of a target. Most need nothing.
#[derive(Clone, Debug, Default)]
pub struct Draft {
    pub target_layers: Vec<i32>,
    /// The width of those layers' inputs together, which is that of the embeddings that are encoded.
    pub feature_width: Option<usize>,
    /// The width of the state that a token may carry.
    pub state_width: Option<usize>,
    /// Any of these decodes features too.
    pub variant: Option<DraftVariant>,
    /// The candidates that a selector keeps for each position.
    pub selector_top_k: usize,
    pub borrows_weights: bool,
    /// It attends to the target's KV cache: `KvLayerId(0)` is the last full-attention layer there, and 1 the last SWA
    /// layer.
    pub borrows_kv_cache: bool,
}

impl<'g> GraphBuilder<'g> {
    /// A matrix of the target's, which must have at least so many rows.
    pub fn target_tensor(&self, what: TargetTensor, [width, rows]: [usize; 2]) -> Tensor<'g> {
        match self.host.target_tensor(what).map(|stored| self.graph.import(stored)) {
            Some(matrix) if matrix.dim(0) == width && matrix.dim(1) >= rows => matrix,
            Some(matrix) => {
                self.graph.fail(format!("the draft needs [{width}, {rows}], and its target has {matrix:?}"))
            }
            // Only a graph that is never run has no target.
            None => self.graph.input(Type::F32, [width, rows]),
        }
    }

    fn named_rows(&self, width: usize) -> Tensor<'g> {
        self.target_tensor(TargetTensor::DeviceTable, [width, 1])
            .get_rows(self.per_token("inp_rows", |token| token.row.unwrap_or(0) as i32))
    }

    /// The state that each token carries, or zeros.
    pub fn states(&self) -> Tensor<'g> {
        let shape = [self.traits.draft.state_width.unwrap_or(1), self.n_tokens()];
        match self.key.carried {
            Carried::Nothing => self.graph.filled(shape, 0.0),
            Carried::Values => self.input("inp_h", shape, |source, out| out.copy_from_slice(&source.ubatch.states)),
            Carried::Rows => self.named_rows(shape[0]),
        }
    }

    /// The target's features, which a draft takes as embeddings. A ubatch of tokens, as in a warm-up, has zeros.
    pub fn features(&self) -> Tensor<'g> {
        let shape = [self.traits.draft.feature_width.unwrap_or(1), self.n_tokens()];
        match (self.key.input_kind, self.key.carried) {
            (InputKind::Tokens, _) => self.graph.filled(shape, 0.0),
            (_, Carried::Rows) => self.named_rows(shape[0]),
            _ => self.input("inp_features", shape, |source, out| out.copy_from_slice(&source.ubatch.embd)),
        }
    }

    /// Whether rows must be kept for tokens that are not outputs, until the states have been handed over.
    pub fn hands_over_all(&self) -> bool {
        self.options.drafting.kept_states == Some(KeptStates::All)
    }

    fn store_in_table(&self, table: &Stored, column: usize, x: Tensor<'g>) {
        let rows = self.per_token("inp_batch_index", |token| token.index as i64);
        self.graph.import(table).narrow(0, column, x.dim(0)).set_rows(x, rows).emit();
    }

    /// Gives the caller a network's states, if they are wanted.
    pub fn hand_over(&self, x: Tensor<'g>) {
        let rows = match (self.options.drafting.kept_states, self.host.device_table(DeviceTable::States)) {
            (None, _) => return,
            (Some(KeptStates::All), Some(table)) => return self.store_in_table(table, 0, x),
            (Some(KeptStates::Outputs), _) if self.outputs_selected() => x.contiguous(),
            (Some(KeptStates::Outputs), _) => x.get_rows(self.output_ids()),
            (Some(KeptStates::All), None) => {
                x.get_rows(self.input("inp_batch_order", [self.n_tokens()], |source, out| {
                    let first = source.ubatch.first_index();
                    for (token, at) in source.ubatch.tokens.iter().zip(0..) {
                        out[token.index - first] = at;
                    }
                }))
            }
        };
        self.states.set(Some(rows.output()));
    }

    /// Keeps a layer's input for the caller, if that is wanted. Of several residual streams, it is their mean.
    pub(crate) fn tap(&self, layer: usize, x: Tensor<'g>) {
        let tapped = &self.options.tapped_layers;
        if !tapped.contains(&layer) {
            return;
        }
        let x = self.traits.n_residual_streams.map_or(x, |streams| crate::blocks::stream_mean(x, streams));
        match self.host.device_table(DeviceTable::Taps) {
            Some(table) => {
                self.store_in_table(table, tapped.iter().filter(|&&other| other < layer).count() * x.dim(0), x)
            }
            None => self.taps.borrow_mut().push((layer, x.output())),
        }
    }
}
