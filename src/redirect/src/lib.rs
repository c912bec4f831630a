//! Which of a program's libraries are llama.cpp's, and the `LD_AUDIT` hook that makes the dynamic loader load ours.
#![cfg(target_os = "linux")]

#[cfg(target_env = "gnu")]
mod audit;
#[cfg(target_env = "gnu")]
mod search;
#[cfg(target_env = "gnu")]
mod verdict;

use std::fs::File;
use std::io;
use std::path::Path;

use goblin::elf::Elf;
use memmap2::Mmap;

/// This crate's shared library, which lies beside libllama.
pub const HOOK: &str = "libguanaco_redirect.so";

/// What stands in for every library of another release. It lies beside libllama too.
pub const TRANSLATOR: &str = "libguanaco_translate.so";

/// If this variable is set, a process that would keep its own libraries ends instead.
pub const STRICT_VARIABLE: &str = "GUANACO_STRICT";

pub const LIBLLAMA: &str = "libllama.so.1";
pub const LIBGGML: &str = "libggml.so.1";

/// Our libraries.
pub const SONAMES: [&str; 5] = [LIBLLAMA, LIBGGML, "libggml-base.so.1", "libggml-cpu.so.1", "libggml-rpc.so.1"];

/// What a library is in llama.cpp.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Role<'a> {
    /// One that our library of this soname stands for.
    Core(&'static str),
    /// The backend `NAME` of `libggml-NAME.so`.
    Backend(&'a str),
    Unrelated,
}

impl<'a> Role<'a> {
    /// Packages add versions, as in `libllama.v0.9.0.so`, and hashes, as in `libggml-base-319ad4fb.so.0.13.1`.
    pub fn of(name: &'a str) -> Self {
        let Some((stem, _)) = name.split_once('.') else { return Self::Unrelated };
        let is_hash = |text: &str| text.len() == 8 && text.bytes().all(|byte| byte.is_ascii_hexdigit());
        let stem = match stem.rsplit_once('-') {
            Some((plain, hash)) if is_hash(hash) => plain,
            _ => stem,
        };
        if !name.split('.').any(|part| part == "so") {
            return Self::Unrelated;
        }
        match SONAMES.into_iter().find(|soname| soname.strip_suffix(".so.1") == Some(stem)) {
            Some(soname) => Self::Core(soname),
            None => stem.strip_prefix("libggml-").map_or(Self::Unrelated, Self::Backend),
        }
    }
}

/// Whether a library is of llama.cpp 1.0, so that it need not be probed. `file` is where it is, if that is known.
pub fn is_current(soname: &str, file: Option<&Path>) -> bool {
    // Every earlier release has these.
    const REMOVED: [&str; 2] = ["llama_load_model_from_file", "ggml_add1"];
    let Some(file) = file else { return SONAMES.contains(&soname) };
    // The real name has the whole version.
    let real_path = file.canonicalize().unwrap_or_default();
    let real_name = real_path.file_name().unwrap_or_default().to_string_lossy();
    let is_later = real_name.split(".so.1.").nth(1).is_some_and(|rest| rest.split('.').next() != Some("0"));
    let is_earlier = map(file)
        .is_ok_and(|bytes| Elf::parse(&bytes).is_ok_and(|elf| REMOVED.iter().any(|name| ggml_os::exports(&elf, name))));
    SONAMES.contains(&soname) && !is_later && !is_earlier
}

/// Whether a file has a ggml of its own. Every build, stripped or not, contains the text of `GGML_ASSERT`'s message.
pub fn has_static_ggml(bytes: &[u8]) -> bool {
    let needs_ggml = |elf: Elf| elf.libraries.iter().any(|name| Role::of(name) != Role::Unrelated);
    memchr::memmem::find(bytes, b"GGML_ASSERT(").is_some() && Elf::parse(bytes).is_ok_and(|elf| !needs_ggml(elf))
}

/// Maps a program or a library into memory, to be parsed.
pub fn map(path: &Path) -> io::Result<Mmap> {
    if !path.metadata()?.is_file() {
        return Err(io::Error::other("it is not a regular file"));
    }
    // SAFETY: the loader maps these files too, so they are replaced and never changed in place.
    unsafe { Mmap::map(&File::open(path)?) }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_library_is_known_whatever_its_package_adds_to_the_name() {
        for name in ["libllama.so", "libllama.so.0", "libllama.so.1.2.0", "libllama.v0.9.0.so"] {
            assert_eq!(Role::of(name), Role::Core(LIBLLAMA));
        }
        assert_eq!(Role::of("libggml-684d824a.so.0.13.1"), Role::Core(LIBGGML));
        assert_eq!(Role::of("libggml-base-319ad4fb.so.0.13.1"), Role::Core("libggml-base.so.1"));
        assert_eq!(Role::of("libggml-cuda.so.1"), Role::Backend("cuda"));
        assert_eq!(Role::of("libggml-cpu-haswell.so"), Role::Backend("cpu-haswell"));
        for unrelated in ["libllama-common.so.1", "libllama.sources", "libllama.a", "libllama"] {
            assert_eq!(Role::of(unrelated), Role::Unrelated);
        }
    }

    #[test]
    fn only_our_own_sonames_need_no_probe() {
        assert!(is_current("libggml-base.so.1", None));
        assert!(!["libllama.so.0", "libllama.so", "libggml.so.10"].iter().any(|name| is_current(name, None)));
    }
}
