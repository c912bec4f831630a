//! `cargo xtask dist`: what ships, in `target/dist/{lib,include,bin}`.

use crate::linker::IS_MACOS;
use crate::tools::{cargo, files, install, root, run, target};
use crate::{Result, link};

/// The folders that ship as they are, and where to.
const COPIED: [(&str, &str); 4] = [
    ("include", "include"),
    ("cmake/ggml", "lib/cmake/ggml"),
    ("cmake/llama", "lib/cmake/llama"),
    ("cmake/pkgconfig", "lib/pkgconfig"),
];

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Ggml,
    Llama,
    Redirect,
    Translate,
    Command,
    Vulkan,
    Cuda,
    Metal,
    /// It is built for tests, and never shipped.
    Emulator,
}

impl Part {
    /// The parts that ship on this system.
    pub const ALL: &[Self] = if IS_MACOS {
        &[Self::Ggml, Self::Llama, Self::Command, Self::Metal]
    } else {
        &[Self::Ggml, Self::Llama, Self::Translate, Self::Redirect, Self::Command, Self::Vulkan, Self::Cuda]
    };

    fn package(self) -> &'static str {
        match self {
            Self::Ggml => "ggml-capi",
            Self::Llama => "llama-capi",
            Self::Redirect => "guanaco-redirect",
            Self::Translate => "guanaco-translate",
            Self::Command => "guanaco",
            Self::Vulkan => "ggml-vulkan",
            Self::Cuda => "ggml-cuda",
            Self::Metal => "ggml-metal",
            Self::Emulator => "ggml-emulator",
        }
    }

    fn build_into_dist(self) -> Result {
        match self {
            Self::Ggml => {
                link::library("ggml")?;
                link::GGML_ALIASES.into_iter().try_for_each(link::ggml_alias)
            }
            Self::Llama => {
                link::ggml_placeholder()?;
                link::library("llama")
            }
            Self::Translate => link::translator(),
            Self::Vulkan => link::plugin("vulkan"),
            Self::Cuda => link::plugin("cuda"),
            Self::Metal => link::plugin("metal"),
            Self::Emulator => Ok(()),
            Self::Redirect => install(&target("release/libguanaco_redirect.so"), &target("dist/lib")),
            Self::Command => install(&target("release/guanaco"), &target("dist/bin")),
        }
    }
}

pub fn build(parts: &[Part]) -> Result {
    if !cfg!(target_os = "linux") && !IS_MACOS {
        return Err("the libraries can be linked only on Linux and macOS".into());
    }
    if let Some(part) = parts.iter().find(|part| !Part::ALL.contains(part) && **part != Part::Emulator) {
        return Err(format!("{} is not for this system", part.package()).into());
    }
    run(cargo().args(["build", "--release"]).args(parts.iter().flat_map(|part| ["--package", part.package()])))?;
    // The CMake and pkg-config files name Linux's libraries.
    for (source, folder) in COPIED.into_iter().filter(|(source, _)| !(IS_MACOS && source.starts_with("cmake"))) {
        for file in files(&root().join(source), &["h", "cmake", "pc"])? {
            install(&file, &target("dist").join(folder))?;
        }
    }
    parts.iter().try_for_each(|part| part.build_into_dist())
}
