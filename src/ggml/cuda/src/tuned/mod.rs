//! The kernels of `kernels/cuda/tuned`, for compute capability 8.0 and later, and their variants.

mod decode;
mod dequantized;
mod flash_attn;
mod gated_delta_net;
mod matrices;
mod prefill;

use ggml_abi::ggml_prec;
use ggml_gpu::driver::{DriverKernels, Limits};
use ggml_gpu::lower::Lowering;
use ggml_gpu::problem::Problem;
use ggml_gpu::{Call, KernelFile, LaunchAttributes};

use crate::cublas_lt::LazyCublasLt;

macro_rules! files {
    ($($name:literal)+) => {
        [$(KernelFile { name: $name, text: include_str!(concat!("../../../../../kernels/cuda/tuned/", $name)) }),+]
    };
}

const FILES: &[KernelFile] = &files! {
    "activations.h" "delta_chunks.h" "matrices.h" "warp.h" "weights.h"
    "activations.cu" "delta_scan.cu" "delta_tables.cu" "dequantize.cu" "finish_sums.cu" "flash_attn.cu"
    "mul_mat_decode.cu" "mul_mat_prefill.cu"
};

/// The mark is for the tests, which hold these kernels to spilling no register.
fn call(file: &'static str) -> Call {
    Call::of_driver(FILES, file).flag("IS_TUNED")
}

/// For a kernel that reads little through the L1 cache, which would otherwise take room from its groups.
fn with_shared_memory(call: Call, dynamic_shared_bytes: usize) -> Call {
    call.attributes(LaunchAttributes { dynamic_shared_bytes, shared_carveout_percent: Some(100) })
}

/// A way to compute one problem.
struct Variant<'a> {
    name: String,
    lower: Box<Lower<'a>>,
}

type Lower<'a> = dyn Fn(&mut Lowering) -> Option<()> + 'a;

impl<'a> Variant<'a> {
    fn new(name: String, lower: impl Fn(&mut Lowering) -> Option<()> + 'a) -> Self {
        Self { name, lower: Box::new(lower) }
    }
}

pub struct TunedKernels {
    pub l2_cache_bytes: usize,
    pub cublas_lt: &'static LazyCublasLt,
}

impl TunedKernels {
    fn variants_of<'a>(&self, problem: &'a Problem, limits: &Limits, is_invariant: bool) -> Vec<Variant<'a>> {
        let batch_class = problem.batch_class();
        match problem {
            // All of them round the activations to f16.
            Problem::MulMat(mul_mats) if matches!(mul_mats.src_prec, ggml_prec::F32 | ggml_prec::BF16) => Vec::new(),
            Problem::MulMat(mul_mats) if problem.is_decode() || is_invariant => {
                decode::variants(mul_mats, batch_class, limits)
            }
            Problem::MulMat(mul_mats) => {
                let mut variants = prefill::variants(mul_mats, batch_class, limits);
                if let Some(variant) = dequantized::variant(mul_mats).filter(|_| self.cublas_lt.get().is_some()) {
                    // Decoding all the weights first pays only in large batches.
                    variants.insert(if batch_class > 256 { variants.len().min(1) } else { variants.len() }, variant);
                }
                variants
            }
            &Problem::FlashAttn { op, result } => flash_attn::variants(op, result, problem.is_decode(), limits),
            Problem::GatedDeltaNet { .. } if problem.is_decode() => Vec::new(),
            &Problem::GatedDeltaNet { op, result } => gated_delta_net::variants(op, result),
        }
    }
}

impl DriverKernels for TunedKernels {
    fn files(&self) -> &'static [KernelFile] {
        FILES
    }

    fn cache_bytes(&self) -> usize {
        self.l2_cache_bytes
    }

    fn variants(&self, problem: &Problem, limits: &Limits, is_invariant: bool) -> Vec<String> {
        self.variants_of(problem, limits, is_invariant).into_iter().map(|variant| variant.name).collect()
    }

    fn lower(&self, lowering: &mut Lowering, problem: &Problem, name: &str) -> Option<()> {
        let variants = self.variants_of(problem, lowering.limits, lowering.is_invariant);
        (variants.iter().find(|variant| variant.name == name)?.lower)(lowering)
    }
}
