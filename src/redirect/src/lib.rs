//! Which of a program's libraries ours can replace, and the `LD_AUDIT` hook that makes the dynamic loader load ours.

#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod audit;
#[cfg(all(target_os = "linux", target_env = "gnu"))]
mod search;

use std::fs::File;
use std::io;
use std::path::Path;

use memmap2::Mmap;

/// This crate's shared library, which lies beside libllama.
pub const HOOK: &str = "libguanaco_redirect.so";

/// The libraries that we replace.
pub const SONAMES: [&str; 5] =
    ["libllama.so.1", "libggml.so.1", "libggml-base.so.1", "libggml-cpu.so.1", "libggml-rpc.so.1"];

/// What a library is to us.
#[derive(Debug, PartialEq, Eq)]
pub enum Role {
    /// It is replaced by our library of this soname.
    Replaced(&'static str),
    /// It is one of llama.cpp's, from a release with other struct layouts. The name shows that.
    OtherRelease(String),
    Unrelated,
}

/// The soname of ours that starts like `name`, and the version that follows `.so` in `name`.
fn split_soname(name: &str) -> Option<(&'static str, &str)> {
    SONAMES.into_iter().find_map(|soname| {
        let version = name.strip_prefix(soname.strip_suffix(".1")?)?;
        (version.is_empty() || version.starts_with('.')).then_some((soname, version))
    })
}

impl Role {
    /// `file` is where the library is, if that is known: its real name has the whole version.
    pub fn of(soname: &str, file: Option<&Path>) -> Self {
        let Some((ours, _)) = split_soname(soname) else { return Self::Unrelated };
        if soname != ours {
            return Self::OtherRelease(soname.into());
        }
        let real_name = file.and_then(|file| Some(file.canonicalize().ok()?.file_name()?.to_str()?.to_owned()));
        let is_later = |name: &String| {
            split_soname(name).is_some_and(|(_, version)| version.split('.').nth(2).is_some_and(|minor| minor != "0"))
        };
        real_name.filter(is_later).map_or(Self::Replaced(ours), Self::OtherRelease)
    }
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
    fn only_the_sonames_of_one_release_are_replaced() {
        assert_eq!(Role::of("libggml-base.so.1", None), Role::Replaced("libggml-base.so.1"));
        for other in ["libllama.so.0", "libllama.so", "libggml.so.10", "libggml-cpu.so.2"] {
            assert_eq!(Role::of(other, None), Role::OtherRelease(other.into()));
        }
        for unrelated in ["libllama-common.so.1", "libggml-cuda.so.1", "libggml-cpu-haswell.so", "libllama.sources"] {
            assert_eq!(Role::of(unrelated, None), Role::Unrelated);
        }
    }
}
