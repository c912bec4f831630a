//! `cargo xtask dist`: what ships, in `target/dist/{lib,include,bin}`.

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
    Command,
    Vulkan,
    Cuda,
    /// It is built for tests, and never laid out.
    Emulator,
}

impl Part {
    pub const ALL: [Self; 6] = [Self::Ggml, Self::Llama, Self::Redirect, Self::Command, Self::Vulkan, Self::Cuda];

    fn package(self) -> &'static str {
        match self {
            Self::Ggml => "ggml-capi",
            Self::Llama => "llama-capi",
            Self::Redirect => "guanaco-redirect",
            Self::Command => "guanaco",
            Self::Vulkan => "ggml-vulkan",
            Self::Cuda => "ggml-cuda",
            Self::Emulator => "ggml-emulator",
        }
    }

    fn lay_out(self) -> Result {
        match self {
            Self::Ggml => {
                link::library("ggml")?;
                link::GGML_ALIASES.into_iter().try_for_each(link::ggml_alias)
            }
            Self::Llama => {
                link::ggml_placeholder()?;
                link::library("llama")
            }
            Self::Vulkan => link::plugin("vulkan"),
            Self::Cuda => link::plugin("cuda"),
            Self::Emulator => Ok(()),
            Self::Redirect => install(&target("release/libguanaco_redirect.so"), &target("dist/lib")),
            Self::Command => install(&target("release/guanaco"), &target("dist/bin")),
        }
    }
}

pub fn build(parts: &[Part]) -> Result {
    if !cfg!(target_os = "linux") {
        return Err("the libraries can be linked only on Linux so far".into());
    }
    run(cargo().args(["build", "--release"]).args(parts.iter().flat_map(|part| ["--package", part.package()])))?;
    for (source, folder) in COPIED {
        for file in files(&root().join(source), &["h", "cmake", "pc"])? {
            install(&file, &target("dist").join(folder))?;
        }
    }
    parts.iter().try_for_each(|part| part.lay_out())
}
