//! The text of a kernel.

use std::fmt::Write;

macro_rules! files {
    ($($name:literal)+) => { [$(($name, include_str!(concat!("../../../../kernels/shared/", $name)))),+] };
}

const FILES: &[(&str, &str)] = &files! {
    "attention.h" "blocks.h" "each_element.h" "encode.h" "floats.h" "math.h" "operand.h" "reduce.h" "result.h" "rows.h"
    "tensor.h" "formats/k.h" "formats/lattices.h" "formats/legacy.h" "formats/low_bit.h" "formats/tables.h"
    "tiles/bytes.h" "tiles/floats.h" "tiles/fragments.h" "tiles/halves.h"
    "attention_few.c" "attention_merge.c" "attention_tiles.c" "copy.c" "group_by_expert.c" "norm.c" "rearrange.c"
    "resample.c" "rope.c" "route.c" "scan.c" "set_rows.c" "soft_max.c" "solve.c" "sort.c" "sparse.c" "streams.c"
    "sums.c" "tile_product.c" "tokens.c" "vector_product.c" "windows.c"
};

/// Changes with any of the shared files.
pub(crate) fn fingerprint() -> u64 {
    FILES.iter().fold(0, |seed, (_, text)| xxhash_rust::xxh3::xxh3_64_with_seed(text.as_bytes(), seed))
}

/// A file of `kernels/shared`, with the macros that fix its types, sizes and parameters.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Source {
    pub file: &'static str,
    pub threads: usize,
    pub(crate) definitions: String,
}

impl Source {
    /// The definitions, the prelude and the kernel, with shared files in place of the lines that include them.
    pub fn text(&self, prelude: &str) -> String {
        let (mut text, mut included) = (self.definitions.clone(), Vec::new());
        expand(prelude, &mut text, &mut included);
        expand(&format!("#include \"{}\"", self.file), &mut text, &mut included);
        text
    }
}

/// Conditions are not evaluated here, so every copy of a file is guarded. Only the first outside any condition is
/// known to count, and makes later ones needless.
fn expand(source: &str, text: &mut String, included: &mut Vec<usize>) {
    let mut before_conditions = Vec::new();
    for line in source.lines() {
        let name = line.strip_prefix("#include \"").and_then(|rest| rest.strip_suffix('"'));
        if let Some(index) = name.and_then(|name| FILES.iter().position(|file| file.0 == name)) {
            if !included.contains(&index) {
                included.push(index);
                let _ = writeln!(text, "#ifndef INCLUDED_{index}\n#define INCLUDED_{index}");
                expand(FILES[index].1, text, included);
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
