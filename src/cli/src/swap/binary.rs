//! An ELF file's dependencies, imports and exports.

use std::collections::{BTreeSet, HashMap};
use std::env;
use std::ffi::OsString;
use std::path::{self, Path, PathBuf};
use std::process::Command;

use anyhow::{Context, Result, ensure};
use goblin::elf::Elf;
use goblin::elf::header::ELFMAG;
use goblin::elf::section_header::SHN_UNDEF;
use goblin::elf::sym::STB_WEAK;

pub struct Binary {
    pub machine: u16,
    pub soname: Option<String>,
    pub needed: Vec<String>,
    /// Without the weak ones, which may be missing.
    pub imports: BTreeSet<String>,
    pub exports: BTreeSet<String>,
}

impl Binary {
    /// `None` for a file that is not ELF, such as a script.
    pub fn read(path: &Path) -> Result<Option<Self>> {
        let file = guanaco_redirect::map(path).with_context(|| format!("cannot read {}", path.display()))?;
        if !file.starts_with(ELFMAG) {
            return Ok(None);
        }
        let elf = Elf::parse(&file).with_context(|| format!("{} is damaged", path.display()))?;
        let symbols = |defined: bool| {
            let chosen = elf.dynsyms.iter().filter(|symbol| (symbol.st_shndx != SHN_UNDEF as usize) == defined);
            let required = chosen.filter(|symbol| defined || symbol.st_bind() != STB_WEAK);
            required.filter_map(|symbol| elf.dynstrtab.get_at(symbol.st_name)).map(String::from).collect()
        };
        Ok(Some(Self {
            machine: elf.header.e_machine,
            soname: elf.soname.map(String::from),
            needed: elf.libraries.iter().copied().map(String::from).collect(),
            imports: symbols(false),
            exports: symbols(true),
        }))
    }

    pub fn read_library(path: &Path) -> Result<Self> {
        Self::read(path)?.with_context(|| format!("{} is not a library", path.display()))
    }
}

/// `LD_LIBRARY_PATH`, after one more folder.
pub fn library_path_with(folder: &Path) -> Result<OsString> {
    let others = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
    let others = others.iter().flat_map(env::split_paths).filter_map(|other| path::absolute(other).ok());
    Ok(env::join_paths([folder.to_owned()].into_iter().chain(others))?)
}

/// Where the loader finds each library that a file needs, directly or not. It loads them, and runs none of their code.
/// It looks in `folder` too.
pub fn resolve_libraries(path: &Path, folder: Option<&Path>) -> Result<HashMap<String, PathBuf>> {
    let mut ldd = Command::new("ldd");
    if let Some(folder) = folder {
        ldd.env("LD_LIBRARY_PATH", library_path_with(folder)?);
    }
    let listing = ldd.arg(path).env("LC_ALL", "C").env_remove("LD_AUDIT").output().context("cannot run ldd")?;
    let text = String::from_utf8_lossy(&listing.stdout);
    let stderr = String::from_utf8_lossy(&listing.stderr);
    ensure!(listing.status.success(), "the loader refuses {}: {}{}", path.display(), stderr.trim(), text.trim());
    let entry = |line: &str| {
        let (found, _address) = line.trim_start().rsplit_once(" (0x")?;
        Some(match found.split_once(" => ") {
            Some((name, path)) => (name.to_owned(), path.into()),
            None => (Path::new(found).file_name()?.to_str()?.to_owned(), found.into()),
        })
    };
    Ok(text.lines().filter_map(entry).collect())
}
