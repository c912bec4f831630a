//! How the releases of llama.cpp that packages ship differ from 1.0.0.
//!
//! A [`Release`] stands for every build with the same structs and functions, and is named after one of them. It has a row
//! only while a current package ships it. `guanaco` recognises the release of an app, and the translating library copies
//! structs between its layouts and those of 1.0.0.
#![forbid(unsafe_code)]

mod layout;
mod structs;

use std::fmt;

pub use layout::{Layout, MAX_SIZE, UNWRITTEN};
pub use structs::Struct;

/// In the order in which they came out.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Release {
    B6191,
    B7700,
    B8646,
    B9222,
    Python0_3_26,
    Python0_3_34,
    V0_1,
    V0_5,
    V0_7,
    V0_9,
    V1_0,
}

use Release::*;

pub struct Row {
    pub release: Release,
    pub name: &'static str,
    pub shipped_by: &'static str,
    /// Its `GGML_TYPE_COUNT`, which stands for no type in the quantize parameters.
    pub n_types: u32,
    /// An export that tells it from builds that have the same default parameters, and another interface.
    pub mark: Option<&'static str>,
}

const fn row(release: Release, name: &'static str, n_types: u32, shipped_by: &'static str) -> Row {
    Row { release, name, shipped_by, n_types, mark: None }
}

impl Row {
    const fn exporting(self, mark: &'static str) -> Self {
        Self { mark: Some(mark), ..self }
    }
}

pub const ROWS: [Row; 11] = [
    row(B6191, "b6191", 40, "conda-forge's llama-cpp-python 0.3.16"),
    // The builds between these two have `dry_run` in the padding of the quantize parameters, or other types behind their
    // pointers.
    row(B7700, "b7700", 40, "conda-forge's llama.cpp for CUDA").exporting("llama_set_adapter_lora"),
    row(B8646, "b8646", 41, "conda-forge's llama.cpp").exporting("_Z16llama_quant_freeP19quantize_state_impl"),
    row(B9222, "b9222", 42, "conda-forge's newest llama.cpp"),
    row(Python0_3_26, "llama-cpp-python-0.3.26", 42, "PyPI's llama-cpp-python 0.3.26"),
    row(Python0_3_34, "llama-cpp-python-0.3.34", 43, "PyPI's llama-cpp-python 0.3.28 to 0.3.34"),
    row(V0_1, "v0.1.0", 43, "PyPI's llama-cpp-python 0.3.35"),
    row(V0_5, "v0.5.0", 43, "PyPI's llama-cpp-python 0.3.36, and the crate llama-cpp-2 0.1.161"),
    row(V0_7, "v0.7.0", 43, "Debian sid"),
    row(V0_9, "v0.9.0", 44, "npm's node-llama-cpp 3.22.3").exporting("ggml_top_k_mask"),
    row(V1_0, "1.0.0", 44, "PyPI's llama-cpp-python 0.3.38"),
];

/// Functions that a caller from before some release cannot use, as their arguments or results have changed since. They
/// are not translated: libllama calls several of ggml's, and would get the translation too.
const CHANGED_FUNCTIONS: [(&str, Release); 12] = [
    ("ggml_backend_compare_graph_backend", B7700),
    ("ggml_backend_dev_get_props", B7700),
    ("ggml_get_unary_op", B7700),
    ("ggml_unary", B7700),
    ("ggml_unary_inplace", B7700),
    ("ggml_graph_compute", B8646),
    ("ggml_graph_plan", B8646),
    ("ggml_backend_meta_device", Python0_3_26),
    ("ggml_gated_delta_net", Python0_3_34),
    ("ggml_ssm_scan", V0_1),
    // Its result is compared with a constant, which is known only for v0.9.0.
    (ARCH_FROM_STRING, V0_9),
    // A backend of the app's own would read operators' numbers.
    ("ggml_backend_buffer_init", V1_0),
];

const ARCH_FROM_STRING: &str = "_Z20llm_arch_from_stringRKNSt7__cxx1112basic_stringIcSt11char_traitsIcESaIcEEE";

impl Release {
    pub const OLDEST: Self = B6191;
    /// That of Guanaco's own libraries.
    pub const CURRENT: Self = V1_0;

    pub fn row(self) -> &'static Row {
        &ROWS[self as usize]
    }

    pub fn from_name(name: &str) -> Option<Self> {
        ROWS.iter().find(|row| row.name == name).map(|row| row.release)
    }

    /// The release of a libllama, given what the [`Struct::source`] of each struct has written over bytes of
    /// [`UNWRITTEN`], and a test for an export. Sonames, versions and sizes do not tell releases apart.
    pub fn recognise(defaults: &[(Struct, Vec<u8>)], exports: impl Fn(&str) -> bool) -> Option<Self> {
        let has_layouts = |row: &&Row| defaults.iter().all(|(of, bytes)| of.layout(row.release).has_defaults(bytes));
        let has_mark = |row: &&Row| row.mark.is_none_or(&exports);
        ROWS.iter().rev().filter(has_layouts).find(has_mark).map(|row| row.release)
    }

    /// Whether a caller that was built for this release means something else by one of 1.0.0's functions.
    pub fn cannot_call(self, function: &str) -> bool {
        CHANGED_FUNCTIONS.iter().any(|&(name, since)| name == function && self < since)
    }
}

impl fmt::Display for Release {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(self.row().name)
    }
}
