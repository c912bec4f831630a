//! `cargo xtask dist`: what ships, in `target/dist/{lib,include,bin}`.

use crate::tools::{cargo, files, install, root, run, target};
use crate::{Result, link};

#[derive(Clone, Copy, PartialEq)]
pub enum Part {
    Ggml,
    Llama,
    Command,
    Vulkan,
}

impl Part {
    pub const ALL: [Self; 4] = [Self::Ggml, Self::Llama, Self::Command, Self::Vulkan];

    fn package(self) -> &'static str {
        match self {
            Self::Ggml => "ggml-capi",
            Self::Llama => "llama-capi",
            Self::Command => "guanaco",
            Self::Vulkan => "ggml-vulkan",
        }
    }

    fn lay_out(self) -> Result {
        match self {
            Self::Ggml => {
                link::library("ggml")?;
                ["ggml-base", "ggml-cpu", "ggml-rpc"].into_iter().try_for_each(link::ggml_alias)
            }
            Self::Llama => {
                link::ggml_placeholder()?;
                link::library("llama")
            }
            Self::Vulkan => link::plugin("vulkan"),
            Self::Command => install(&target("release/guanaco"), &target("dist/bin")),
        }
    }
}

pub fn build(parts: &[Part]) -> Result {
    if !cfg!(target_os = "linux") {
        return Err("the libraries can be linked only on Linux so far".into());
    }
    run(cargo().args(["build", "--release"]).args(parts.iter().flat_map(|part| ["--package", part.package()])))?;
    for header in files(&root().join("include"), &["h"])? {
        install(&header, &target("dist/include"))?;
    }
    parts.iter().try_for_each(|part| part.lay_out())
}
