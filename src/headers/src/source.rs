//! Preparing Rust for cbindgen, which knows nothing of the types that stand for C's pointers.

use std::fs;
use std::path::Path;
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::Result;

/// In a pattern, the type inside any of the wrappers that leave a pointer's layout as it is.
const WRAPPED: &str = r"\b(?:Arg<@>|Option<Owned<@>>|Option<Box<@>>|Option<@>|Owned<@>|Box<@>|@\b)";

/// Rust's handles, and the pointers that they are in C.
const HANDLES: [(&str, &str); 10] = [
    ("Tensor", "*mut ggml_tensor"),
    ("Graph", "*mut ggml_cgraph"),
    ("Context", "*mut ggml_context"),
    ("Text", "*const c_char"),
    ("Backend", "ggml_backend_t"),
    ("BufferType", "ggml_backend_buffer_type_t"),
    ("Buffer", "ggml_backend_buffer_t"),
    ("Device", "ggml_backend_dev_t"),
    ("Registration", "ggml_backend_reg_t"),
    ("Event", "ggml_backend_event_t"),
];

/// Rust's objects, and the names that C has for any pointer to them.
const OBJECTS: [(&str, &str); 5] = [
    ("Allocator", "ggml_gallocr_t"),
    ("Scheduler", "ggml_backend_sched_t"),
    ("Dataset", "ggml_opt_dataset_t"),
    ("Trainer(?:<'static>)?", "ggml_opt_context_t"),
    ("Outcome", "ggml_opt_result_t"),
];

/// Applied in order to each signature of an exported function.
static SIGNATURE_RULES: LazyLock<Vec<(Regex, String)>> = LazyLock::new(|| {
    let read_only = HANDLES.iter().filter_map(|(rust, c)| Some((rust, c.strip_prefix("*mut ")?)));
    let read_only = read_only.map(|(rust, c)| (format!("Const(?:Arg|Option)<{rust}>"), format!("*const {c}")));
    let handles = HANDLES.map(|(rust, c)| (WRAPPED.replace('@', rust), c.to_owned()));
    let objects = OBJECTS.map(|(rust, c)| (WRAPPED.replace('@', &format!("(?:&(?:mut )?)?{rust}")), c.to_owned()));
    let others = [
        (r"\bFile\b", "gguf_context"),
        (r"\bObject\b", "ggml_object"),
        (r"\bArg<([^<>]+)>", "$1"),
        (r"\bOut<([^<>]+)>", "*mut $1"),
        (r"Option<&mut \[(\w+); \d+\]>", "*mut $1"),
        // A parameter that Rust ignores.
        (r"\b_type:", "r#type:"),
        (r"\b_(\w+):", "$1:"),
    ];
    let rules =
        read_only.chain(handles).chain(objects).chain(others.map(|(from, to)| (from.to_owned(), to.to_owned())));
    rules.map(|(from, to)| (regex(&from), to)).collect()
});

pub fn regex(pattern: &str) -> Regex {
    Regex::new(pattern).expect("the patterns are constants")
}

/// One file, and the names of the C interface that it defines.
pub struct Source {
    /// The first line of the module's description.
    pub title: String,
    pub code: String,
    /// The constants too.
    pub types: Vec<String>,
    pub functions: Vec<String>,
}

impl Source {
    fn new(text: &str) -> Self {
        let text = &text.replace("#[export]", "#[unsafe(no_mangle)]");
        let names = |pattern: &str| regex(pattern).captures_iter(text).map(|found| found[1].to_owned()).collect();
        let signatures = regex(r#"(?m)^pub (?:unsafe )?extern "C(?:-unwind)?" fn [^{]+"#);
        let code = signatures.replace_all(text, |found: &regex_lite::Captures| {
            SIGNATURE_RULES
                .iter()
                .fold(found[0].to_owned(), |text, (from, to)| from.replace_all(&text, to).into_owned())
        });
        let code = regex(r"\bCEnum<(\w+)>").replace_all(&code, "$1");
        let code = code.replace("Handle<llama_memory_i>", "llama_memory_t");
        let code = regex(r"\bHandle<(llama_\w+)>").replace_all(&code, "*mut $1");
        // Each file is given on its own, and associated constants are no part of the interface.
        let code = regex(r"(?m)^(?:(?:#\[|///).*\n)*(?:pub(?:\(\w+\))? )?mod \w+;$").replace_all(&code, "");
        let code = regex(r"(?m)^( +)pub const ([A-Z])").replace_all(&code, "${1}const $2");
        Self {
            title: text.lines().next().and_then(|line| line.strip_prefix("//! ")).unwrap_or_default().to_owned(),
            code: code.into_owned(),
            types: names(r"(?m)^pub (?:struct|enum|union|type|const) ((?i:ggml|gguf|llama|rpc)_\w+)[ :(;]"),
            functions: names(
                r#"#\[unsafe\(no_mangle\)\]\n(?:#.*\n)*pub (?:unsafe )?extern "C(?:-unwind)?" fn ((?:ggml|gguf|guanaco|llama)_\w+)"#,
            ),
        }
    }
}

/// Reads a file, or all Rust files below a folder in order of their names, but for the modules that cbindgen is told to
/// ignore.
pub fn read_all(path: &Path, sources: &mut Vec<Source>) -> Result<()> {
    if path.is_dir() {
        let mut entries = fs::read_dir(path)?.map(|entry| Ok(entry?.path())).collect::<Result<Vec<_>>>()?;
        entries.sort();
        let root = fs::read_to_string(path.join("lib.rs")).unwrap_or_default();
        let is_ignored = |module: &str| root.contains(&format!("/// cbindgen:ignore\nmod {module};"));
        entries.retain(|entry| !entry.file_stem().and_then(|stem| stem.to_str()).is_some_and(is_ignored));
        return entries.iter().try_for_each(|entry| read_all(entry, sources));
    }
    if path.extension().is_some_and(|extension| extension == "rs") {
        sources.push(Source::new(&fs::read_to_string(path)?));
    }
    Ok(())
}
