//! The source of a kernel.

use std::fmt::Write;
use std::hash::{Hash, Hasher};

/// A kernel's file, or a header.
#[derive(Debug, PartialEq, Eq)]
pub struct KernelFile {
    pub name: &'static str,
    pub text: &'static str,
}

/// The text is left out, since each launch of a graph looks up its pipeline.
impl Hash for KernelFile {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

macro_rules! files {
    ($($name:literal)+) => {
        [$(KernelFile { name: $name, text: include_str!(concat!("../../../../kernels/shared/", $name)) }),+]
    };
}

const SHARED_FILES: &[KernelFile] = &files! {
    "dequantize.h" "each_element.h" "epilogue.h" "flash_attn.h" "floats.h" "formats/i_quants.h" "formats/k_quants.h"
    "formats/legacy.h" "formats/low_bit.h" "formats/tables.h" "math.h" "mul_mm/f16.h" "mul_mm/f32.h"
    "mul_mm/fragments.h" "mul_mm/int8.h" "operand.h" "quantize.h" "reduce.h" "rope.h" "rows.h" "tensor.h"
    "argsort.c" "conv.c" "convert_activations.c" "cpy.c" "dsv4_hc.c" "flash_attn_combine.c" "flash_attn_mma.c"
    "flash_attn_vec.c" "group_by_expert.c" "lightning_indexer.c" "mul_mat_vec.c" "mul_mm.c" "norm.c" "rearrange.c"
    "rope.c" "set_rows.c" "soft_max.c" "solve_tri.c" "ssm_conv.c" "ssm_scan.c" "sum_rows.c" "top_k_mask.c"
    "topk_moe.c" "upscale.c"
};

/// Changes with any of the shared files, or of a driver's.
pub(crate) fn fingerprint(driver_files: &[KernelFile]) -> u64 {
    let files = SHARED_FILES.iter().chain(driver_files);
    files.fold(0, |seed, file| xxhash_rust::xxh3::xxh3_64_with_seed(file.text.as_bytes(), seed))
}

/// What a driver sets on its own kernels. The shared kernels have the default.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub struct LaunchAttributes {
    /// For each group. The kernel has it as `DYNAMIC_SHARED_BYTES`.
    pub dynamic_shared_bytes: usize,
    /// A hint: how much of the memory that a core divides between L1 cache and shared memory should be the latter.
    pub shared_carveout_percent: Option<u8>,
}

/// A kernel's file, with the macros that fix its types, sizes and parameters. Each is compiled to one pipeline.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub file: &'static str,
    pub threads: usize,
    pub attributes: LaunchAttributes,
    /// Names are looked up here first, and then in `kernels/shared`.
    pub(crate) driver_files: &'static [KernelFile],
    pub(crate) definitions: String,
}

impl Source {
    /// The definitions, the prelude and the kernel, with known files in place of the lines that include them.
    pub fn text(&self, prelude: &str) -> String {
        let files: Vec<_> = self.driver_files.iter().chain(SHARED_FILES).collect();
        let mut text = self.definitions.clone();
        let mut included = Vec::new();
        expand(prelude, &files, &mut text, &mut included);
        expand(&format!("#include \"{}\"", self.file), &files, &mut text, &mut included);
        text
    }
}

/// Conditions are not evaluated here, so every copy of a file is guarded. Only the first outside any condition is
/// known to count, and makes later ones needless.
fn expand(source: &str, files: &[&KernelFile], text: &mut String, included: &mut Vec<usize>) {
    let mut before_conditions = Vec::new();
    for line in source.lines() {
        let name = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"'));
        if let Some(index) = name.and_then(|name| files.iter().position(|file| file.name == name)) {
            if !included.contains(&index) {
                included.push(index);
                let _ = writeln!(text, "#ifndef INCLUDED_{index}\n#define INCLUDED_{index}");
                expand(files[index].text, files, text, included);
                text.push_str("#endif\n");
            }
            continue;
        }
        if line.starts_with("#if") {
            before_conditions.push(included.len());
        } else if line.starts_with("#el") {
            included.truncate(before_conditions.last().copied().unwrap_or(usize::MAX));
        } else if line.starts_with("#endif") {
            included.truncate(before_conditions.pop().unwrap_or(usize::MAX));
        }
        text.extend([line, "\n"]);
    }
}
