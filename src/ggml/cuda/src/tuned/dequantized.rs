//! The variant of mul_mat that decodes the weights to f16 in scratch memory, and gives them to cuBLASLt.

use ggml_abi::ggml_type;
use ggml_gpu::lower::Lowering;
use ggml_gpu::problem::MulMats;
use ggml_gpu::{Call, View};

use super::matrices::{Converted, check_rope, n_pairs, with_matrices};
use super::{Variant, call};
use crate::cublas_lt;

const THREADS: usize = 256;
/// It bounds the scratch memory, which a program cannot plan for.
const MAX_WEIGHTS: usize = 1 << 26;
/// What NVIDIA recommends for Hopper. Earlier GPUs need less.
const WORKSPACE_BYTES: usize = 32 << 20;

pub fn variant(problem: &MulMats) -> Option<Variant<'_>> {
    check_rope(problem)?;
    let suits = |weights: View| weights.ty != ggml_type::F32 && weights.n_elements() <= MAX_WEIGHTS;
    let is_possible = problem.ids.is_none() && problem.matrices.iter().all(|matrix| suits(matrix.weights));
    is_possible.then(|| Variant::new(cublas_lt::CALL.into(), |lowering| lower(lowering, problem)))
}

/// What the products of one problem share.
struct Multiplication {
    activations: View,
    /// Room for any of the matrices in f16.
    decoded: View,
    workspace: View,
}

impl Multiplication {
    /// Pushes one product, and gives its sums.
    fn push(&self, lowering: &mut Lowering, mut weights: View) -> Option<View> {
        if weights.ty != ggml_type::F16 {
            let decoded = self.decoded.reshaped(weights.ne);
            let call = call("dequantize.cu").reads_rows("WEIGHTS", weights).writes("AS_F16", decoded);
            lowering.push(call.groups((weights.n_elements() / 8).div_ceil(THREADS), THREADS))?;
            weights = decoded;
        }
        let sums = lowering.scratch(ggml_type::F32, [weights.ne[1], self.activations.ne[1], 1, 1]);
        let call = Call::new(cublas_lt::CALL)
            .reads("WEIGHTS", weights)
            .reads("ACTIVATIONS", self.activations)
            .writes("SUMS", sums)
            .writes_raw("WORKSPACE", self.workspace);
        lowering.push(call.groups(1, THREADS))?;
        Some(sums)
    }
}

fn lower(lowering: &mut Lowering, problem: &MulMats) -> Option<()> {
    let converted = Converted::new(lowering, problem, 1)?;
    let to_decode = problem.matrices.iter().map(|matrix| matrix.weights).filter(|it| it.ty != ggml_type::F16);
    let most_weights = to_decode.map(|weights| weights.n_elements()).max().unwrap_or(0);
    let multiplication = Multiplication {
        activations: converted.activations,
        decoded: lowering.scratch(ggml_type::F16, [most_weights, 1, 1, 1]),
        workspace: lowering.scratch(ggml_type::I8, [WORKSPACE_BYTES, 1, 1, 1]),
    };
    let parts: Vec<_> = problem.matrices.iter().map(|matrix| n_pairs(matrix).div_ceil(THREADS)).collect();
    let mut finish = with_matrices(call("finish_sums.cu"), problem, &parts).reads("FACTORS", converted.factors);
    for (index, matrix) in problem.matrices.iter().enumerate() {
        let sums = multiplication.push(lowering, matrix.weights)?;
        let gate_sums = matrix.gate.map_or(Some(sums), |gate| multiplication.push(lowering, gate))?;
        finish = finish.reads(&format!("M{index}_SUMS"), sums).reads(&format!("M{index}_GATE_SUMS"), gate_sums);
    }
    lowering.push(finish.groups(parts.iter().sum::<usize>() * problem.n_columns(), THREADS))
}
