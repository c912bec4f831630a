//! What a shared library needs and exports, read from its file without loading it.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::{env, io};

use goblin::elf::Elf;
use memmap2::Mmap;

pub struct Dependencies {
    /// The sonames of the libraries that it needs.
    pub needed: Vec<String>,
    /// Where the loader would look for those, and then the library's own folder.
    pub folders: Vec<PathBuf>,
}

impl Dependencies {
    pub fn read(library: &Path) -> io::Result<Self> {
        let file = map(library)?;
        let elf = Elf::parse(&file).map_err(io::Error::other)?;
        let origin = library.parent().unwrap_or(library);
        let expand = |entry: &str| match entry.strip_prefix("$ORIGIN").or(entry.strip_prefix("${ORIGIN}")) {
            Some(rest) => origin.join(rest.trim_start_matches('/')),
            None => entry.into(),
        };
        let listed = |lists: &[&str]| lists.iter().flat_map(|list| list.split(':')).map(expand).collect::<Vec<_>>();
        let variable = env::var_os("LD_LIBRARY_PATH").filter(|list| !list.is_empty());
        let from_variable = variable.iter().flat_map(env::split_paths).collect();
        Ok(Self {
            needed: elf.libraries.iter().map(|&name| name.to_owned()).collect(),
            folders: [listed(&elf.rpaths), from_variable, listed(&elf.runpaths), vec![origin.into()]].concat(),
        })
    }
}

/// Whether a library defines a symbol.
pub fn exports(elf: &Elf, name: &str) -> bool {
    elf.dynsyms.iter().any(|symbol| !symbol.is_import() && elf.dynstrtab.get_at(symbol.st_name) == Some(name))
}

pub fn file_exports(library: &Path, name: &str) -> io::Result<bool> {
    Ok(exports(&Elf::parse(&map(library)?).map_err(io::Error::other)?, name))
}

fn map(library: &Path) -> io::Result<Mmap> {
    // SAFETY: a library must not change while a program that uses it runs, as the loader assumes too.
    unsafe { Mmap::map(&File::open(library)?) }
}
