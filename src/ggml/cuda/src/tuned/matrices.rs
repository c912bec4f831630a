//! What the variants of mul_mat share: the operands of `activations.h`, `matrices.h` and `weights.h`.

use ggml_abi::ggml_type;
use ggml_gpu::lower::{Lowering, with_rope_parameters};
use ggml_gpu::problem::{Matrix, MulMats};
use ggml_gpu::{Call, View};

/// How a type's rows pass through shared memory.
#[derive(Clone, Copy)]
pub struct Format {
    /// The weights of a row that are copied at a time.
    pub span: usize,
    /// The bytes that a span has there: with room to start on 16 bytes, and so that eight rows spread over the banks.
    pitch: usize,
}

impl Format {
    /// `None` for a type that `weights.h` does not decode.
    pub fn of(ty: ggml_type) -> Option<Self> {
        use ggml_type::*;
        match ty {
            Q4_K | Q4_0 | IQ4_XS | MXFP4 => Some(Self { span: 256, pitch: 160 }),
            Q5_K => Some(Self { span: 256, pitch: 176 }),
            Q6_K => Some(Self { span: 256, pitch: 224 }),
            Q8_0 => Some(Self { span: 128, pitch: 160 }),
            F16 | BF16 => Some(Self { span: 64, pitch: 192 }),
            _ => None,
        }
    }

    /// A span of each row of some fragments.
    pub fn slot_bytes(self, n_fragments: usize) -> usize {
        16 * n_fragments * self.pitch
    }
}

/// `None` unless the kernels can find the rows that RoPE rotates together.
pub fn check_rope(problem: &MulMats) -> Option<()> {
    problem.rope().is_none_or(|op| op.params.offset == 0 && op.a.ne[0].is_multiple_of(2)).then_some(())
}

/// `None` unless `weights.h` can take the problem.
pub fn formats(problem: &MulMats) -> Option<Vec<Format>> {
    check_rope(problem)?;
    problem.matrices.iter().map(|matrix| Format::of(matrix.weights.ty)).collect()
}

/// As `count_pairs` in `matrices.h`.
pub fn n_pairs(matrix: &Matrix) -> usize {
    let n_rows = matrix.weights.ne[1];
    if matrix.gate.is_some() { n_rows } else { n_rows.div_ceil(16) * 8 }
}

/// For `activations.h`.
pub fn with_source(lowering: &Lowering, mut call: Call, problem: &MulMats) -> Call {
    if let Some(norm) = problem.norm {
        call = call.constant("NORM_THREADS", lowering.threads_for_row(problem.row_len())).float("eps", norm.eps);
        if let Some(weight) = norm.weight {
            call = call.reads_rows("NORM_WEIGHT", weight);
        }
    }
    call.reads_rows("SOURCE", problem.activations)
}

/// The activations in f16, and the factor of each row.
#[derive(Clone, Copy)]
pub struct Converted {
    pub activations: View,
    pub factors: View,
}

impl Converted {
    /// There is room for whole tiles of so many rows. Those past the last hold anything.
    pub fn new(lowering: &mut Lowering, problem: &MulMats, tile: usize) -> Option<Self> {
        let n_rows = problem.activations.n_rows();
        let activations = lowering.scratch(ggml_type::F16, [problem.row_len(), n_rows.next_multiple_of(tile), 1, 1]);
        let factors = lowering.scratch(ggml_type::F32, [n_rows, 1, 1, 1]);
        let call = with_source(lowering, super::call("activations.cu"), problem)
            .constant("LENGTH", problem.row_len())
            .writes("ACTIVATIONS", activations)
            .writes("FACTORS", factors)
            .groups(n_rows, 256)
            .only_if(activations.n_elements() < 1 << 31);
        lowering.push(call)?;
        Some(Self { activations, factors })
    }

    pub fn attach(self, call: Call) -> Call {
        call.reads("ACTIVATIONS", self.activations).reads("FACTORS", self.factors)
    }
}

/// For `matrices.h`. `parts` says how many parts of the work each matrix has.
pub fn with_matrices(mut call: Call, problem: &MulMats, parts: &[usize]) -> Call {
    for (index, (matrix, &n_parts)) in problem.matrices.iter().zip(parts).enumerate() {
        let name = |name: &str| format!("M{index}_{name}");
        call = matrix
            .output
            .attach_epilogue(call, &name(""))
            .reads(&name("WEIGHTS"), matrix.weights)
            .reads(&name("GATES"), matrix.gate.unwrap_or(matrix.weights))
            .writes(&name("RESULT"), matrix.cache.map_or(matrix.output.view, |cache| cache.table))
            .define(&name("IS_GATED"), matrix.gate.is_some())
            .define(&name("ROTATES"), matrix.rope.is_some())
            .define(&name("WRITES_CACHE"), matrix.cache.is_some())
            .uint(&name("parts"), n_parts);
        call = match matrix.cache {
            Some(cache) => call.reads_indices(&name("CACHE_ROWS"), cache.rows),
            None => call.may_read(&name("CACHE_ROWS"), None, ggml_type::I64),
        };
    }
    if let Some(op) = problem.rope() {
        call = with_rope_parameters(call, op).constant("ROPE_HEAD_DIM", op.a.ne[0]);
    }
    if problem.ids.is_some() {
        call = call.flag("HAS_EXPERTS").uint("rows_per_token", problem.activations.ne[1]);
    }
    let [_, ne1, ne2, ne3] = problem.matrices[0].output.view.ne;
    call.define("N_MATRICES", problem.matrices.len())
        .uvec4("COLUMNS", [1, ne1, ne2, ne3])
        .uint("n_parts", parts.iter().sum())
}

/// For `weights.h`.
pub fn with_formats(mut call: Call, problem: &MulMats, n_fragments: usize) -> Option<Call> {
    for (index, (matrix, format)) in problem.matrices.iter().zip(formats(problem)?).enumerate() {
        let name = |name: &str| format!("M{index}_{name}");
        let ty = matrix.weights.ty;
        let span_bytes = ty.row_bytes(format.span);
        call = call
            .define(&name("TYPE"), format_args!("{ty:?}"))
            .constant(&name("SPAN"), format.span)
            .constant(&name("SPAN_BYTES"), span_bytes)
            .constant(&name("PITCH"), format.pitch)
            .constant(&name("ALIGNMENT"), 1 << (span_bytes | matrix.weights.row_bytes() | 16).trailing_zeros());
    }
    Some(call.constant("LENGTH", problem.row_len()).constant("FRAGMENTS", n_fragments))
}
