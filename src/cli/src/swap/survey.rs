//! Whether a program, and the libraries that it keeps, would still load if ours replaced llama.cpp's.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use anyhow::{Result, bail};
use guanaco_redirect::{Role, SONAMES};

use super::binary::{Binary, resolve_libraries};

/// How many missing imports are named.
const MAX_LISTED: usize = 20;

#[derive(Default)]
pub struct Survey {
    pub replaced: BTreeSet<&'static str>,
    /// The imports that our libraries would resolve.
    pub n_imports: usize,
    /// The `NAME` of each `libggml-NAME.so` that the app links and keeps.
    pub linked_backends: BTreeSet<String>,
    obstacles: Vec<String>,
}

/// A program and its libraries, grouped by whether we replace them.
#[derive(Default)]
struct Libraries {
    kept: Vec<Binary>,
    dropped: Vec<Binary>,
    other_release: Vec<String>,
}

impl Survey {
    /// Our libraries are in `folder`.
    pub fn of(path: &Path, folder: &Path) -> Result<Self> {
        let mut survey = Self::default();
        let Some(program) = Binary::read(path)? else { return Ok(survey) };
        let ours = SONAMES.iter().map(|name| Binary::read_library(&folder.join(name))).collect::<Result<Vec<_>>>()?;
        if program.machine != ours[0].machine {
            survey.obstacles.push("it is built for another kind of processor".into());
            return Ok(survey);
        }
        if path.metadata()?.permissions().mode() & 0o6000 != 0 {
            survey
                .obstacles
                .push("it is set-user-ID or set-group-ID, so the loader lets nobody change its libraries".into());
        }

        let libraries = survey.classify_libraries(path, program)?;
        if !libraries.other_release.is_empty() {
            survey.obstacles.push(format!(
                "it is built for another release of llama.cpp ({}), whose structs have other layouts. Guanaco has the \
                 interface of 1.0.0 (libllama.so.1): build the program against that",
                libraries.other_release.join(", ")
            ));
        } else if !survey.replaced.is_empty() {
            survey.compare_symbols(&libraries, &ours);
        } else if has_own_ggml(path)? {
            survey.obstacles.push("llama.cpp is linked into it statically, so there is no library to replace".into());
        }
        Ok(survey)
    }

    pub fn refuse_if_unfit(&self, name: &Path) -> Result<()> {
        if !self.obstacles.is_empty() {
            bail!("{} cannot run on Guanaco: {}", name.display(), self.obstacles.join("; "));
        }
        Ok(())
    }

    /// Walks the `DT_NEEDED` entries from `program`. From a replaced library, it follows only those of `libggml*`.
    fn classify_libraries(&mut self, path: &Path, program: Binary) -> Result<Libraries> {
        let paths = if program.needed.is_empty() { Default::default() } else { resolve_libraries(path)? };
        let mut libraries = Libraries::default();
        let mut pending = vec![(program.soname.unwrap_or_default(), Some(path.to_owned()))];
        let mut seen = HashSet::new();
        while let Some((name, file)) = pending.pop() {
            let binary = file.as_deref().map(Binary::read_library).transpose()?;
            match (Role::of(&name, file.as_deref()), binary) {
                (Role::Replaced(soname), binary) => {
                    self.replaced.insert(soname);
                    // It leads to the backends that are linked into libggml, which our libggml will load.
                    let needed = binary.iter().flat_map(|binary| &binary.needed);
                    for name in needed.filter(|name| name.starts_with("libggml")) {
                        if let Some(file) = paths.get(name)
                            && seen.insert(name.clone())
                        {
                            pending.push((name.clone(), Some(file.clone())));
                        }
                    }
                    libraries.dropped.extend(binary);
                }
                (Role::OtherRelease(name), _) => libraries.other_release.push(name),
                (Role::Unrelated, None) => {
                    self.obstacles.push(format!("it needs {name}, which the loader cannot find"))
                }
                (Role::Unrelated, Some(binary)) => {
                    let family = name.strip_prefix("libggml-").and_then(|rest| Some(rest.split_once(".so")?.0));
                    if binary.needed.iter().all(|name| paths.contains_key(name)) {
                        self.linked_backends.extend(family.map(String::from));
                    }
                    // A library that was linked without a soname is needed by its path.
                    let names = binary.needed.iter().filter_map(|name| Path::new(name).file_name()?.to_str());
                    // A backend that lacks a library, such as its driver, is only left out.
                    for name in names.filter(|&name| family.is_none() || paths.contains_key(name)) {
                        if seen.insert(name.to_owned()) {
                            pending.push((name.to_owned(), paths.get(name).cloned()));
                        }
                    }
                    libraries.kept.push(binary);
                }
            }
        }
        Ok(libraries)
    }

    fn compare_symbols(&mut self, libraries: &Libraries, ours: &[Binary]) {
        let any_has = |binaries: &[Binary], name: &String| binaries.iter().any(|binary| binary.exports.contains(name));
        // The program's copies of llama.cpp's libraries may be missing. Then only the name identifies an import.
        let is_theirs = |name: &&String| {
            any_has(&libraries.dropped, name) || ["llama_", "ggml_", "gguf_"].iter().any(|word| name.contains(word))
        };
        let imports: BTreeSet<_> = libraries.kept.iter().flat_map(|binary| &binary.imports).collect();
        let (resolved, others): (Vec<_>, Vec<_>) = imports.into_iter().partition(|name| any_has(ours, name));
        self.n_imports = resolved.len();
        let missing = others.into_iter().filter(is_theirs).filter(|name| !any_has(&libraries.kept, name));
        let missing: Vec<&str> = missing.map(String::as_str).collect();
        if !missing.is_empty() {
            let (listed, rest) = missing.split_at(missing.len().min(MAX_LISTED));
            let rest = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
            self.obstacles.push(format!("it imports what Guanaco does not have: {}{rest}", listed.join(", ")));
        }
    }
}

/// Every build of ggml, stripped or not, contains the text of `GGML_ASSERT`'s message.
fn has_own_ggml(path: &Path) -> Result<bool> {
    Ok(memchr::memmem::find(&guanaco_redirect::map(path)?, b"GGML_ASSERT(").is_some())
}
