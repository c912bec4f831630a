//! The linker flags for shared libraries, on Linux and macOS.

use std::env::consts::DLL_SUFFIX;
use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use crate::Result;
use crate::tools::{cxx, make, target};

pub const IS_MACOS: bool = cfg!(target_os = "macos");

/// The name that `-lNAME` finds.
pub fn plain_name(name: &str) -> String {
    format!("lib{name}{DLL_SUFFIX}")
}

/// The soname, which programs record.
pub fn versioned_name(name: &str) -> String {
    if IS_MACOS { format!("lib{name}.1.dylib") } else { format!("lib{name}.so.1") }
}

/// The link of a shared library, which finds those that it needs in its own folder.
pub struct Linker {
    name: String,
    command: Command,
    inputs: Vec<PathBuf>,
}

impl Linker {
    pub fn new(name: &str) -> Self {
        Self::with_soname(name, &versioned_name(name), "")
    }

    /// On Linux, `to_libraries` leads from the library's folder to those that it needs.
    pub fn with_soname(name: &str, soname: &str, to_libraries: &str) -> Self {
        let mut command = cxx();
        if IS_MACOS {
            command.args(["-dynamiclib", "-Wl,-rpath,@loader_path,-compatibility_version,1,-current_version,1"]);
            command.arg(format!("-Wl,-install_name,@rpath/{soname}")).arg("-L").arg(target("dist/lib"));
        } else {
            command.arg("-shared").arg(format!("-Wl,--enable-new-dtags,-rpath,$ORIGIN{to_libraries},-soname,{soname}"));
        }
        Self { name: name.into(), command, inputs: Vec::new() }
    }

    /// `-Wl` would split a path at its commas.
    fn flag_with_path(&mut self, flag: &str, path: &Path) {
        self.command.args(["-Xlinker", flag, "-Xlinker"]).arg(path);
    }

    /// Hides the symbols that match none of the patterns.
    pub fn exporting(mut self, patterns: &[&str]) -> Result<Self> {
        let flag = if IS_MACOS { "-exported_symbols_list" } else { "--version-script" };
        let text = if IS_MACOS {
            format!("_{}\n", patterns.join("\n_"))
        } else {
            format!("{{ global: {}; local: *; }};\n", patterns.join("; "))
        };
        let list = target(format!("exports/{}", self.name));
        if fs::read_to_string(&list).ok().as_ref() != Some(&text) {
            fs::create_dir_all(target("exports"))?;
            fs::write(&list, text)?;
        }
        self.flag_with_path(flag, &list);
        self.inputs.push(list);
        Ok(self)
    }

    /// Adds what the exports need of some objects and of a Rust archive.
    pub fn with_objects(mut self, objects: &[PathBuf], archive: PathBuf) -> Self {
        self.command.args(objects);
        if IS_MACOS {
            self.command.arg("-Wl,-dead_strip,-S");
            self.flag_with_path("-force_load", &archive);
        } else {
            // Threads and thread-local destructors outlive `dlclose`, so the code must stay mapped. macOS never unloads
            // a library that has thread-local variables.
            self.command.arg("-Wl,--gc-sections,--strip-debug,-Bsymbolic-functions,-z,nodelete,-z,noexecstack");
            self.command.arg("-Wl,--whole-archive").arg(&archive).arg("-Wl,--no-whole-archive");
            // Rust's standard library needs these.
            self.command.args(["-Wl,--as-needed", "-lpthread", "-ldl", "-lm", "-lrt"]);
        }
        self.inputs.extend(objects.iter().cloned().chain([archive]));
        self
    }

    /// Makes an undefined symbol an error, as it always is on macOS.
    pub fn no_undefined(mut self) -> Self {
        if !IS_MACOS {
            self.command.arg("-Wl,--no-undefined");
        }
        self
    }

    pub fn depending_on(mut self, library: &Path) -> Self {
        if IS_MACOS {
            self.command.arg(library);
        } else {
            self.command.arg("-Wl,--no-as-needed").arg(library).arg("-Wl,--as-needed");
        }
        self
    }

    pub fn with_flags(mut self, flags: &[&str]) -> Self {
        self.command.args(flags);
        self
    }

    /// Makes a library with no code. Loading it loads `library`, if there is one, and finds that one's symbols.
    pub fn forwarding_to(mut self, library: Option<&Path>) -> Self {
        match library {
            Some(library) if IS_MACOS => self.flag_with_path("-reexport_library", library),
            Some(library) => self = self.depending_on(library),
            None => {}
        }
        if !IS_MACOS {
            self.command.arg("-nostdlib");
        }
        self.command.args(["-x", "c", "/dev/null"]);
        self
    }

    pub fn make(mut self, output: &Path) -> Result {
        make(output, &self.inputs, &mut self.command)
    }
}
