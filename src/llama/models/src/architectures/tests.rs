//! The registry, and the layout of this folder.

use std::collections::HashSet;
use std::fs;
use std::path::{Path, PathBuf};

/// The names in the rows that are made by `constructor`, in order. They are read from the table's text, since the
/// table itself points to the builders, which would need libggml linked into this test.
fn names(constructor: &str) -> Vec<&'static str> {
    let rows = include_str!("table.rs").lines().filter(|line| line.trim_start().starts_with(constructor));
    rows.map(|row| row.split('"').nth(1).unwrap()).collect()
}

fn children(folder: &Path) -> impl Iterator<Item = PathBuf> + use<> {
    fs::read_dir(folder).unwrap().map(|child| child.unwrap().path())
}

/// Every `FAMILY/NAME.rs`.
fn family_files() -> Vec<PathBuf> {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src/architectures");
    children(&root).filter(|path| path.is_dir()).flat_map(|family| children(&family)).collect()
}

fn leaves_its_family(line: &str) -> bool {
    let line = line.replace("architectures::prelude::*", "");
    line.contains("architectures::") || line.contains("super::super") || line.contains("super::{super")
}

#[test]
fn ordinals_are_those_of_llm_arch() {
    let names = names("Row::");
    let ordinal = |name| names.iter().position(|&known| known == name);
    assert_eq!(["clip", "llama", "gpt2", "domynedge"].map(ordinal), [0, 1, 7, 179].map(Some));
    assert_eq!(names.iter().collect::<HashSet<_>>().len(), names.len(), "a name is listed twice");
}

#[test]
fn no_family_imports_another() {
    assert!(leaves_its_family("use crate::architectures::llama::llama::build;"));
    assert!(leaves_its_family("super::super::llama::llama::build(model)"));
    let files = family_files();
    assert!(!files.is_empty());
    for path in files {
        for line in fs::read_to_string(&path).unwrap().lines() {
            assert!(!leaves_its_family(line), "{}: `{line}` needs something that belongs in blocks/", path.display());
        }
    }
}

#[test]
fn every_architecture_is_found_by_its_name_or_its_family() {
    let files = family_files();
    let parts = files.iter().flat_map(|path| [path.file_stem(), path.parent().and_then(Path::file_name)]).flatten();
    let parts: Vec<&str> = parts.map(|part| part.to_str().unwrap()).collect();
    for name in names("Row::new(") {
        assert!(parts.iter().any(|part| name.contains(part)), "no file or folder is named for '{name}'");
    }
}
