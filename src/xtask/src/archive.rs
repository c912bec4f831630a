//! The static libraries.
//!
//! Cargo's archives expose Rust's standard library, which would clash with that of any other Rust code in a program.
//! So each becomes one object, in which only what the shared library exports stays global.

use std::fs;
use std::path::PathBuf;

use crate::tools::{cxx, make, output, run, target, tool};
use crate::{Result, link};

/// Makes `libNAME.a` once `libNAME.so.1` is linked, and returns its path.
pub fn build(name: &str) -> Result<PathBuf> {
    let file = |extension| target(format!("static/lib{name}.{extension}"));
    let rust = target(format!("release/lib{name}_capi.a"));
    let shim = link::compile_shim(name)?;
    let symbols =
        output(tool("NM", "nm").args(["--dynamic", "--defined-only", "--format=posix"]).arg(link::path(name)))?;
    let exports = || symbols.lines().filter_map(|line| line.split(' ').next());

    let mut linker = cxx();
    // A section in a COMDAT group could be dropped for a program's own copy, which local symbols cannot reach.
    linker.args(["-r", "-nostdlib", "-Wl,--gc-sections,--strip-debug,--force-group-allocation"]);
    linker.args(exports().map(|symbol| format!("-Wl,--undefined={symbol}"))).args(&shim).arg(&rust);
    make(&file("whole.o"), &[shim, vec![rust]].concat(), &mut linker)?;

    fs::write(file("exports"), exports().flat_map(|symbol| [symbol, "\n"]).collect::<String>())?;
    let mut objcopy = tool("OBJCOPY", "objcopy");
    objcopy.args(["--remove-section=.llvmbc", "--remove-section=.llvmcmd", "--keep-global-symbols"]);
    run(objcopy.args([file("exports"), file("whole.o"), file("o")]))?;
    run(tool("AR", "ar").arg("rcsD").args([file("a"), file("o")]))?;
    Ok(file("a"))
}
