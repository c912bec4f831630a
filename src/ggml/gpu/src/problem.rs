//! The work that a driver may have kernels of its own for. A problem holds views and no tensors, so the tuner can pose
//! it again on other memory.

use std::fmt::Write;

use ggml_abi::ggml_prec;
use ggml_ops::{FlashAttnExt, GatedDeltaNet, Rope};

use crate::View;
use crate::lower::Output;

/// On a device with driver kernels, a token's results are the same bits in any batch of up to this many.
pub const MAX_DECODE_TOKENS: usize = 32;
/// A mul_mat may have a row for each of a token's residual streams. Up to this many, that does not make it prefill.
const MAX_ROWS_PER_TOKEN: usize = 8;
/// Larger batches are tuned as one of this size.
pub(crate) const MAX_TUNED_TOKENS: usize = 512;

#[derive(Clone)]
pub enum Problem {
    MulMat(MulMats),
    /// Its mask is F16, has rows without gaps, and is the same for all heads.
    FlashAttn {
        op: FlashAttnExt<View>,
        result: View,
    },
    GatedDeltaNet {
        op: GatedDeltaNet<View>,
        result: View,
    },
}

/// One to three `MUL_MAT` or `MUL_MAT_ID` of the same activations, with what is fused before and after them.
#[derive(Clone)]
pub struct MulMats {
    /// F32, in rows that have no gaps, start on 16 bytes and are a multiple of 32 long.
    pub activations: View,
    pub norm: Option<RmsNorm>,
    /// For `MUL_MAT_ID`.
    pub ids: Option<View>,
    /// The lowest precision that the activations may be rounded to.
    pub src_prec: ggml_prec,
    pub matrices: Vec<Matrix>,
}

/// An RMS norm of the activations.
#[derive(Clone, Copy)]
pub struct RmsNorm {
    pub eps: f32,
    /// One contiguous row of F32 factors, which starts on 16 bytes.
    pub weight: Option<View>,
}

/// Its results pass through the epilogue, then RoPE, and then go to the KV cache or else to `output.view`.
#[derive(Clone)]
pub struct Matrix {
    /// Contiguous, and starting on 16 bytes. Only experts have a third dimension.
    pub weights: View,
    /// Weights of the same layout, whose results are the epilogue's `gate_value`.
    pub gate: Option<View>,
    /// Whether the weights are a model's, and so have their values before the graph runs.
    pub is_resident: bool,
    pub output: Output,
    /// Only the shape of its `a` has a meaning. The matrices of a problem differ in nothing else but their heads' count.
    pub rope: Option<Rope<View>>,
    pub cache: Option<CacheWrite>,
}

/// `SET_ROWS` into a matrix that is not quantized.
#[derive(Clone, Copy)]
pub struct CacheWrite {
    pub table: View,
    /// The row of each token.
    pub rows: View,
}

impl Matrix {
    fn is_plain(&self) -> bool {
        self.gate.is_none() && !self.output.has_epilogue() && self.rope.is_none() && self.cache.is_none()
    }
}

impl MulMats {
    /// The length of the rows that are multiplied.
    pub fn row_len(&self) -> usize {
        self.activations.ne[0]
    }

    pub fn rope(&self) -> Option<Rope<View>> {
        self.matrices.iter().find_map(|matrix| matrix.rope)
    }

    /// The rows of each result: one for each token, or for each expert that a token uses.
    pub fn n_columns(&self) -> usize {
        self.matrices[0].output.view.n_rows()
    }

    pub fn n_tokens(&self) -> usize {
        self.ids.map_or(self.n_columns(), |ids| ids.ne[1])
    }

    /// Whether it is one node.
    pub(crate) fn is_plain(&self) -> bool {
        self.norm.is_none() && matches!(&self.matrices[..], [matrix] if matrix.is_plain())
    }

    /// One matrix with nothing fused to it, for one token.
    pub(crate) fn of_token(&self, matrix: &Matrix, token: usize) -> Self {
        let of_token = |view: View| match self.ids {
            Some(_) => view.part([0, 0, token, 0], [view.ne[0], view.ne[1], 1, 1]),
            None => {
                let [i1, i2, i3] = view.row_index(token);
                view.part([0, i1, i2, i3], [view.ne[0], 1, 1, 1])
            }
        };
        let output = Output::plain(of_token(matrix.output.view));
        Self {
            activations: of_token(self.activations),
            norm: None,
            ids: self.ids.map(|ids| ids.part([0, token, 0, 0], [ids.ne[0], 1, 1, 1])),
            src_prec: self.src_prec,
            matrices: vec![Matrix { gate: None, output, rope: None, cache: None, ..*matrix }],
        }
    }

    fn title(&self) -> String {
        let mut title = String::from(if self.norm.is_some() { "rms_norm + " } else { "" });
        match self.ids {
            Some(ids) => _ = write!(title, "mul_mat_id, {} of {} experts", ids.ne[0], self.matrices[0].weights.ne[2]),
            None => title += "mul_mat",
        }
        for matrix in &self.matrices {
            let View { layout, .. } = matrix.weights;
            let _ = write!(title, ", {:?} {}x{}", layout.ty, layout.ne[0], layout.ne[1]);
            let fused = [
                (matrix.gate.is_some(), " + gate"),
                (matrix.output.has_epilogue(), " + epilogue"),
                (matrix.rope.is_some(), " + RoPE"),
                (matrix.cache.is_some(), " + set_rows"),
            ];
            title.extend(fused.into_iter().filter_map(|(is_fused, name)| is_fused.then_some(name)));
        }
        title
    }

    /// What the kernels depend on, and the title leaves out.
    fn details(&self) -> String {
        let has_norm_weight = self.norm.map(|norm| norm.weight.is_some());
        let experts = self.ids.map(|ids| (ids.ty, self.activations.ne[1]));
        let mut details = format!("{has_norm_weight:?} {experts:?} {:?}", self.src_prec);
        for Matrix { output, rope, cache, .. } in &self.matrices {
            let rope = rope.map(|op| (op.a.ne[0], op.params, op.freq_factors.is_some()));
            let cache = cache.map(|cache| (cache.table.ty, cache.rows.ty));
            let _ = write!(details, " {} {rope:?} {cache:?}", output.signature());
        }
        details
    }
}

impl Problem {
    pub fn n_tokens(&self) -> usize {
        match self {
            Self::MulMat(problem) => problem.n_tokens(),
            Self::FlashAttn { op, .. } => op.q.ne[1] * op.q.ne[3],
            Self::GatedDeltaNet { op, .. } => op.v.ne[2],
        }
    }

    pub fn is_decode(&self) -> bool {
        match self {
            // Nothing tells which of the dimensions counts the tokens.
            Self::MulMat(problem) if problem.ids.is_none() => {
                problem.activations.ne[1..].iter().all(|&len| len <= MAX_DECODE_TOKENS)
                    && problem.n_columns() <= MAX_DECODE_TOKENS * MAX_ROWS_PER_TOKEN
            }
            _ => self.n_tokens() <= MAX_DECODE_TOKENS,
        }
    }

    /// The largest of the batches that are tuned together with this one. A driver may choose its kernels by this, but
    /// not by the batch itself or by the length of the KV cache: it would then run kernels that were never checked.
    pub fn batch_class(&self) -> usize {
        let most_tokens = if self.is_decode() { MAX_DECODE_TOKENS } else { MAX_TUNED_TOKENS };
        match (self, self.n_tokens()) {
            (Self::MulMat(_), 1) => 1,
            (Self::MulMat(_), n_tokens) => n_tokens.next_power_of_two().clamp(8, most_tokens),
            (_, n_tokens) => n_tokens.next_power_of_two().clamp(MAX_DECODE_TOKENS, most_tokens),
        }
    }

    /// For people.
    pub(crate) fn title(&self) -> String {
        let work = match self {
            Self::MulMat(problem) => problem.title(),
            Self::FlashAttn { op: FlashAttnExt { q, k, v, .. }, .. } => format!(
                "flash_attn, {} heads on {}, K {:?} {}, V {:?} {}",
                q.ne[2], k.ne[2], k.ty, k.ne[0], v.ty, v.ne[0]
            ),
            Self::GatedDeltaNet { op, .. } => format!("gated_delta_net, {} heads of {}", op.v.ne[1], op.v.ne[0]),
        };
        match self.batch_class() {
            1 => format!("{work}; 1 token"),
            MAX_TUNED_TOKENS => format!("{work}; over {} tokens", MAX_TUNED_TOKENS / 2),
            n_tokens => format!("{work}; up to {n_tokens} tokens"),
        }
    }

    /// Problems with one key share their verdict.
    pub(crate) fn key(&self) -> String {
        let details = match self {
            Self::MulMat(problem) => problem.details(),
            Self::FlashAttn { op, .. } => {
                let features = [op.mask.is_some(), op.max_bias > 0.0, op.logit_softcap != 0.0];
                format!("{:?} {:?} {features:?}", op.q.ty, op.sinks.map(|sinks| sinks.ty))
            }
            Self::GatedDeltaNet { op, .. } => format!("{:?}", [op.q.ne[1], op.k.ne[1], op.gate.ne[0], op.n_snapshots]),
        };
        format!("{}; {details}", self.title())
    }
}
