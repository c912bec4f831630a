//! The final link of the shared libraries.
//!
//! A cdylib would hide the symbols of the C++ shims, and could not depend on another cdylib. So cargo builds static
//! libraries, and the C++ compiler links them.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;
use crate::tools::{cc, cxx, files, make, root, run, symlink, target};

/// What Rust's standard library needs of the system.
const SYSTEM_LIBRARIES: [&str; 4] = ["-lpthread", "-ldl", "-lm", "-lrt"];

/// The other names of libggml.
pub const GGML_ALIASES: [&str; 3] = ["ggml-base", "ggml-cpu", "ggml-rpc"];

pub fn path(name: &str) -> PathBuf {
    target(format!("dist/lib/lib{name}.so.1"))
}

fn linker(name: &str) -> Command {
    let mut linker = cxx();
    linker.args(["-shared", "-Wl,--enable-new-dtags,-rpath,$ORIGIN"]).arg(format!("-Wl,-soname,lib{name}.so.1"));
    linker
}

fn depend_on_ggml(linker: &mut Command) {
    linker.arg("-Wl,--no-as-needed").arg(path("ggml"));
}

/// Compiles the C++ files in a crate's `shim` folder.
pub fn compile_shim(name: &str) -> Result<Vec<PathBuf>> {
    let shim = &root().join(format!("src/{name}/capi/shim"));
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

/// Links `libNAME.so.1` from the crate in `src/NAME/capi` and its shim. `src/xtask/NAME.map` lists the exports.
pub fn library(name: &str) -> Result {
    let archive = target(format!("release/lib{name}_capi.a"));
    let exports = root().join(format!("src/xtask/{name}.map"));
    let shim = compile_shim(name)?;

    let mut linker = linker(name);
    linker.args(["-Xlinker", "--version-script", "-Xlinker"]).arg(&exports);
    // Threads and thread-local destructors outlive `dlclose`, so the code must stay mapped.
    linker.arg("-Wl,--gc-sections,--strip-debug,-Bsymbolic-functions,-z,nodelete,-z,noexecstack");
    linker.args(&shim).arg("-Wl,--whole-archive").arg(&archive).arg("-Wl,--no-whole-archive");
    if name == "ggml" {
        linker.arg("-Wl,--no-undefined");
    } else {
        depend_on_ggml(&mut linker);
    }
    linker.arg("-Wl,--as-needed").args(SYSTEM_LIBRARIES);
    make(&path(name), &[shim, vec![archive, exports]].concat(), &mut linker)?;
    development_link(name, name)
}

/// Links `libggml-NAME.so` from the crate `ggml-NAME`. libggml finds it by that name, and programs by its soname.
pub fn plugin(name: &str) -> Result {
    let file = plugin_into(&target("dist/lib"), name, &[])?;
    let soname = path(&format!("ggml-{name}"));
    if !soname.is_symlink() {
        symlink(file.file_name().unwrap_or_default().as_ref(), &soname)?;
    }
    Ok(())
}

/// The same in any folder, with some objects besides.
pub fn plugin_into(folder: &Path, name: &str, objects: &[PathBuf]) -> Result<PathBuf> {
    let (archive, exports) = (target(format!("release/libggml_{name}.a")), root().join("src/xtask/plugin.map"));
    let mut linker = linker(&format!("ggml-{name}"));
    linker.args(["-Xlinker", "--version-script", "-Xlinker"]).arg(&exports);
    linker.arg("-Wl,--gc-sections,--strip-debug,-Bsymbolic-functions,-z,nodelete,-z,noexecstack");
    linker.arg("-Wl,--whole-archive").arg(&archive).arg("-Wl,--no-whole-archive").args(objects);
    // In llama.cpp's own layout it is this library that has the log.
    linker.arg("-Wl,--no-as-needed").arg(path("ggml-base")).arg("-Wl,--as-needed").args(SYSTEM_LIBRARIES);
    let file = folder.join(format!("libggml-{name}.so"));
    make(&file, &[&[archive, exports], objects].concat(), &mut linker).map(|()| file)
}

fn empty_library(name: &str, mut linker: Command) -> Result {
    make(&path(name), &[], linker.args(["-nostdlib", "-x", "c", "/dev/null"]))
}

/// Another name for libggml. It is an empty library that depends on it, as `ldconfig` would not index a link.
pub fn ggml_alias(name: &str) -> Result {
    let mut linker = linker(name);
    depend_on_ggml(&mut linker);
    empty_library(name, linker)?;
    development_link(name, "ggml")
}

/// Stands in for a link to a library in the same folder: opening it opens that one, and finds its symbols.
pub fn forwarder(library: &Path, output: &Path) -> Result {
    let mut linker = cxx();
    linker.args(["-shared", "-Wl,--enable-new-dtags,-rpath,$ORIGIN,--no-as-needed"]).arg(library);
    run(linker.args(["-nostdlib", "-x", "c", "/dev/null", "-o"]).arg(output))
}

/// Lets libllama be linked without building libggml, for use with another libggml.
pub fn ggml_placeholder() -> Result {
    if path("ggml").exists() { Ok(()) } else { empty_library("ggml", linker("ggml")) }
}

/// The name that `-lNAME` finds.
fn development_link(name: &str, library: &str) -> Result {
    let link = target(format!("dist/lib/lib{name}.so"));
    if fs::symlink_metadata(&link).is_err() {
        symlink(format!("lib{library}.so.1").as_ref(), &link)?;
    }
    Ok(())
}

/// Builds a C or C++ program against what is in `target/dist`, as a user would, and returns its path.
pub fn program(source: &Path) -> Result<PathBuf> {
    let (include, lib) = (target("dist/include"), target("dist/lib"));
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
