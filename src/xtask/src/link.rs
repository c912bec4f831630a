//! The final link of the shared libraries.
//!
//! A cdylib would hide the symbols of the C++ shims, and could not depend on another cdylib. So cargo builds static
//! libraries, and the C++ compiler links them.

use std::fs;
use std::path::{Path, PathBuf};

use crate::Result;
use crate::linker::{Linker, plain_name, versioned_name};
use crate::tools::{cc, cxx, files, make, root, run, symlink, target};

/// The other names of libggml.
pub const GGML_ALIASES: [&str; 3] = ["ggml-base", "ggml-cpu", "ggml-rpc"];

/// `_Z` and a digit start the C++ functions of the global namespace. Rust's mangled names start with `_ZN`.
const GGML_EXPORTS: [&str; 7] =
    ["ggml_*", "gguf_*", "quantize_*", "dequantize_*", "iq2xs_*", "iq3xs_*", "_Z[0-9][0-9]gguf_*"];
const LLAMA_EXPORTS: [&str; 6] =
    ["llama_*", "guanaco_version", "guanaco_model_describe", "guanaco_model_usage", "_Z[0-9]*llama_*", "_Z[0-9]*llm_*"];
const TRANSLATOR_EXPORTS: [&str; 7] = [
    "llama_*",
    "ggml_*",
    "_Z[0-9]*llama_*",
    "_Z[0-9]*llm_*",
    "_Z[0-9]*unicode_*",
    "_ZNK*16memory_breakdownEv",
    "__cxa_call_terminate",
];

pub fn path(name: &str) -> PathBuf {
    target("dist/lib").join(versioned_name(name))
}

/// Compiles the C++ files in a crate's `shim` folder.
pub fn compile_shim(name: &str) -> Result<Vec<PathBuf>> {
    compile_folder(name, &root().join(format!("src/{name}/capi/shim")))
}

fn compile_folder(name: &str, shim: &Path) -> Result<Vec<PathBuf>> {
    let include = root().join("include");
    let headers = [files(&include, &["h"])?, files(shim, &["h"])?].concat();
    let compile = |source: PathBuf| {
        let object = target(format!("shim/{name}-{}.o", source.file_stem().unwrap_or_default().display()));
        let mut compiler = cxx();
        compiler.args(["-c", "-std=c++17", "-O2", "-fPIC", "-Wall", "-I"]).arg(&include).arg(&source);
        make(&object, &[headers.as_slice(), &[source]].concat(), &mut compiler).map(|()| object)
    };
    files(shim, &["cpp"])?.into_iter().map(compile).collect()
}

/// Links libggml or libllama from the crate in `src/NAME/capi` and its shim.
pub fn library(name: &str) -> Result {
    let linker = Linker::new(name).with_objects(&compile_shim(name)?, target(format!("release/lib{name}_capi.a")));
    let linker = match name {
        "ggml" => linker.exporting(&GGML_EXPORTS)?.no_undefined(),
        _ => linker.exporting(&LLAMA_EXPORTS)?.depending_on(&path("ggml")),
    };
    linker.make(&path(name))?;
    add_link(&plain_name(name), &versioned_name(name))
}

/// Links the translating library. The folder `guanaco` beside it gets a forwarder to it under each name that earlier
/// releases gave their libraries, for a process that has no hook.
pub fn translator() -> Result {
    let name = "guanaco_translate";
    let file = target("dist/lib").join(plain_name(name));
    let objects = compile_folder(name, &root().join("src/translate/shim"))?;
    let mut linker = Linker::with_soname(name, &plain_name(name), "")
        .with_objects(&objects, target(format!("release/lib{name}.a")))
        .exporting(&TRANSLATOR_EXPORTS)?;
    for library in ["llama", "ggml"] {
        // It needs each by its path too. If the app's library has our soname, that name leads back to this library.
        let by_path = target("shim").join(versioned_name(library));
        let soname = format!("$ORIGIN/{}", versioned_name(library));
        Linker::with_soname(library, &soname, "").forwarding_to(None).make(&by_path)?;
        linker = linker.depending_on(&by_path).depending_on(&path(library));
    }
    linker.no_undefined().make(&file)?;
    for library in ["llama", "ggml", "ggml-base", "ggml-cpu"] {
        for soname in [plain_name(library), format!("{}.0", plain_name(library))] {
            let forwarder = target("dist/lib/guanaco").join(&soname);
            Linker::with_soname(library, &soname, "/..").forwarding_to(Some(&file)).make(&forwarder)?;
        }
    }
    Ok(())
}

/// Links a plug-in from the crate `ggml-NAME`. libggml finds it by its plain name, and programs by the other.
pub fn plugin(name: &str) -> Result {
    plugin_into(&target("dist/lib"), name, &[])?;
    let library = format!("ggml-{name}");
    add_link(&versioned_name(&library), &plain_name(&library))
}

/// The same in any folder, with some objects besides.
pub fn plugin_into(folder: &Path, name: &str, objects: &[PathBuf]) -> Result<PathBuf> {
    let library = format!("ggml-{name}");
    let file = folder.join(plain_name(&library));
    Linker::new(&library)
        .exporting(&["ggml_backend_*"])?
        .with_objects(objects, target(format!("release/libggml_{name}.a")))
        // In llama.cpp's own layout it is libggml-base that exports the logging functions.
        .depending_on(&path("ggml-base"))
        .with_flags(if name == "metal" { &["-framework", "Metal", "-framework", "Foundation", "-lobjc"] } else { &[] })
        .make(&file)?;
    Ok(file)
}

/// Another name for libggml. It is an empty library that depends on it, as `ldconfig` would not index a link.
pub fn ggml_alias(name: &str) -> Result {
    Linker::new(name).forwarding_to(Some(&path("ggml"))).make(&path(name))?;
    add_link(&plain_name(name), &versioned_name("ggml"))
}

/// Stands in for a link to a library in the same folder: opening it opens that one, and finds its symbols.
pub fn forwarder(library: &Path, output: &Path) -> Result {
    let mut linker = cxx();
    linker.args(["-shared", "-Wl,--enable-new-dtags,-rpath,$ORIGIN,--no-as-needed"]).arg(library);
    run(linker.args(["-nostdlib", "-x", "c", "/dev/null", "-o"]).arg(output))
}

/// Lets libllama be linked without building libggml, for use with another libggml.
pub fn ggml_placeholder() -> Result {
    if path("ggml").exists() { Ok(()) } else { Linker::new("ggml").forwarding_to(None).make(&path("ggml")) }
}

fn add_link(name: &str, file: &str) -> Result {
    let link = target("dist/lib").join(name);
    if fs::symlink_metadata(&link).is_err() {
        symlink(file.as_ref(), &link)?;
    }
    Ok(())
}

/// Builds a C or C++ program against what is in `target/dist`, as a user would, and returns its path.
pub fn program(source: &Path) -> Result<PathBuf> {
    let include = target("dist/include");
    let lib = target("dist/lib");
    let name = source.strip_prefix(root())?.to_string_lossy().replace(['.', '/'], "-");
    let (mut compiler, standard) = if source.extension().is_some_and(|extension| extension == "c") {
        (cc(), "-std=gnu11")
    } else {
        (cxx(), "-std=c++17")
    };
    compiler.args([standard, "-O1", "-Wall", "-pthread", "-I"]).arg(&include).arg(source).arg("-L").arg(&lib);
    if source.parent().is_some_and(|folder| folder.ends_with("capi-tests/cuda")) {
        compiler.arg("-lggml-cuda");
    }
    compiler.args(["-lllama", "-lggml", "-lm", "-ldl", "-Xlinker", "-rpath", "-Xlinker"]).arg(&lib);
    let folder = source.parent().unwrap_or(root());
    let mut inputs = [files(&include, &["h"])?, files(folder, &["h"])?, vec![source.to_owned()]].concat();
    for entry in fs::read_dir(root().join("capi-tests"))? {
        inputs.extend(files(&entry?.path(), &["h", "inc"])?);
    }
    inputs.extend(files(&folder.join("support"), &["h"])?);
    let output = target("programs").join(name);
    make(&output, &inputs, &mut compiler)?;
    Ok(output)
}
