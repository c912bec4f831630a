//! Generates `include/*.h`, or with `--check` compares them with what it would generate.
//!
//! cbindgen sees all sources at once, so that it knows every type. Its output is then dealt out to the headers by
//! where each name is defined, and put into their templates.
#![forbid(unsafe_code)]

mod output;
mod source;

use std::path::Path;
use std::{env, fs};

use output::Declarations;
use source::Source;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

/// Each header, with the files and folders below `src/` that define what it declares.
const HEADERS: [(&str, &[&str]); 11] = [
    ("ggml.h", &["ggml/abi/src/base", "ggml/capi/src/base"]),
    ("gguf.h", &["ggml/abi/src/gguf.rs", "ggml/capi/src/gguf"]),
    ("ggml-alloc.h", &["ggml/abi/src/alloc.rs", "ggml/capi/src/alloc.rs"]),
    ("ggml-backend.h", &["ggml/abi/src/backend.rs", "ggml/capi/src/backend"]),
    ("ggml-cpu.h", &["ggml/abi/src/cpu.rs", "ggml/capi/src/cpu"]),
    ("ggml-opt.h", &["ggml/abi/src/opt.rs", "ggml/capi/src/opt"]),
    ("ggml-rpc.h", &["ggml/abi/src/rpc.rs", "ggml/capi/src/rpc.rs"]),
    ("ggml-cuda.h", &["ggml/cuda/src/capi.rs"]),
    ("ggml-metal.h", &["ggml/metal/src/capi.rs"]),
    ("ggml-vulkan.h", &["ggml/vulkan/src/capi.rs"]),
    ("llama.h", &["llama/abi/src", "llama/capi/src"]),
];

struct Header {
    name: &'static str,
    template: String,
    sources: Vec<Source>,
}

fn run_cbindgen(headers: &[Header], scratch: &Path) -> Result<String> {
    let sources = || headers.iter().flat_map(|header| &header.sources);
    let modules = sources().enumerate().map(|(index, source)| format!("mod m{index} {{\n{}\n}}\n", source.code));
    // A template declares the structs whose fields C does not see.
    let opaque = headers.iter().flat_map(|header| header.template.lines());
    let opaque =
        opaque.filter_map(|line| Some(format!("pub struct {};\n", line.strip_prefix("struct ")?.strip_suffix(';')?)));
    fs::write(scratch, modules.chain(opaque).collect::<String>())?;

    let mut config = cbindgen::Config {
        language: cbindgen::Language::C,
        style: cbindgen::Style::Tag,
        documentation_style: cbindgen::DocumentationStyle::C99,
        usize_is_size_t: true,
        no_includes: true,
        line_length: 120,
        tab_width: 4,
        ..Default::default()
    };
    config.export.include = sources().flat_map(|source| source.types.clone()).collect();
    let mut output = Vec::new();
    cbindgen::Builder::new().with_config(config).with_src(scratch).generate()?.write(&mut output);
    fs::remove_file(scratch)?;
    Ok(String::from_utf8(output)?)
}

fn main() -> Result<()> {
    let here = Path::new(env!("CARGO_MANIFEST_DIR"));
    let only_check = env::args().any(|argument| argument == "--check");
    let mut headers = Vec::new();
    for (name, paths) in HEADERS {
        let mut sources = Vec::new();
        paths.iter().try_for_each(|path| source::read_all(&here.join("..").join(path), &mut sources))?;
        headers.push(Header { name, template: fs::read_to_string(here.join("templates").join(name))?, sources });
    }
    let declarations = Declarations::new(&run_cbindgen(&headers, &env::current_exe()?.with_extension("rs"))?);

    let mut stale = Vec::new();
    for Header { name, template, sources } in &headers {
        let (path, text) = (here.join("../../include").join(name), declarations.header(name, template, sources)?);
        if fs::read_to_string(&path).is_ok_and(|old| old == text) {
        } else if only_check {
            stale.push(*name);
        } else {
            fs::write(path, text)?;
        }
    }
    if stale.is_empty() {
        Ok(())
    } else {
        Err(format!("run `cargo xtask headers` to update {}", stale.join(", ")).into())
    }
}
