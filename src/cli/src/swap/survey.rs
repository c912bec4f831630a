//! Whether a program, and the libraries that it keeps, would still work if ours replaced llama.cpp's.

use std::collections::{BTreeSet, HashSet};
use std::os::unix::fs::PermissionsExt;
use std::path::{self, Path, PathBuf};

use anyhow::{Result, bail};
use guanaco_redirect::{Role, SONAMES, TRANSLATOR, has_static_ggml, is_current, map};
use guanaco_releases::Release;

use super::binary::{Binary, resolve_libraries};
use super::probe::probe;

/// How many imports a message names.
const MAX_LISTED: usize = 20;

/// What stands in for an app's libraries.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub enum Swap {
    /// Ours, as they are.
    #[default]
    Direct,
    /// The translating library. An app that has libggml alone needs no particular release of it.
    Translated(Option<Release>),
}

#[derive(Default)]
pub struct Survey {
    pub swap: Swap,
    /// The names of the libraries that are replaced.
    pub replaced: BTreeSet<String>,
    /// The imports that our libraries would resolve.
    pub n_imports: usize,
    /// The `NAME` of each `libggml-NAME.so` that the app links and keeps.
    pub linked_backends: BTreeSet<String>,
    obstacles: Vec<String>,
}

/// A program and its libraries, grouped by what they are in llama.cpp.
#[derive(Default)]
struct Libraries {
    core: Vec<Binary>,
    backends: Vec<Binary>,
    others: Vec<Binary>,
    /// The files of those among `core` that may be of another release.
    to_probe: Vec<PathBuf>,
}

fn list(names: &[&str]) -> String {
    let (listed, rest) = names.split_at(names.len().min(MAX_LISTED));
    let rest = if rest.is_empty() { String::new() } else { format!(" and {} more", rest.len()) };
    format!("{}{rest}", listed.join(", "))
}

impl Survey {
    /// Our libraries are in `folder`. The app's are looked for in `app_libraries` too.
    pub fn of(path: &Path, folder: &Path, app_libraries: Option<&Path>) -> Result<Self> {
        let mut survey = Self::default();
        let Some(program) = Binary::read(path)? else { return Ok(survey) };
        let mut ours =
            SONAMES.iter().map(|name| Binary::read_library(&folder.join(name))).collect::<Result<Vec<_>>>()?;
        if program.machine != ours[0].machine {
            survey.obstacles.push("it is built for another kind of processor".into());
            return Ok(survey);
        }
        if path.metadata()?.permissions().mode() & 0o6000 != 0 {
            survey
                .obstacles
                .push("it is set-user-ID or set-group-ID, so the loader lets nobody change its libraries".into());
        }

        let mut libraries = survey.classify_libraries(path, program, app_libraries)?;
        if survey.replaced.is_empty() {
            if has_static_ggml(&map(path)?) {
                survey
                    .obstacles
                    .push("llama.cpp is linked into it statically, so there is no library to replace".into());
            }
            return Ok(survey);
        }
        if !libraries.to_probe.is_empty() && !survey.recognise_release(path, &libraries.to_probe)? {
            return Ok(survey);
        }
        if survey.swap == Swap::Direct {
            libraries.others.append(&mut libraries.backends);
        } else {
            libraries.core.append(&mut libraries.backends);
            survey.linked_backends.clear();
            ours.push(Binary::read_library(&folder.join(TRANSLATOR))?);
        }
        survey.compare_symbols(&libraries, &ours);
        Ok(survey)
    }

    pub fn refuse_if_unfit(&self, name: &Path) -> Result<()> {
        if !self.obstacles.is_empty() {
            bail!("{} cannot run on Guanaco: {}", name.display(), self.obstacles.join("; "));
        }
        Ok(())
    }

    /// Walks the `DT_NEEDED` entries from `program`. From a replaced library, it follows only those of `libggml*`.
    fn classify_libraries(&mut self, path: &Path, program: Binary, app_libraries: Option<&Path>) -> Result<Libraries> {
        let paths =
            if program.needed.is_empty() { Default::default() } else { resolve_libraries(path, app_libraries)? };
        let mut libraries = Libraries::default();
        let file_name = || path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let own_name = program.soname.or_else(|| program.exports.contains("llama_decode").then(file_name));
        let mut pending = vec![(own_name.unwrap_or_default(), Some(path.to_owned()))];
        let mut seen = HashSet::new();
        while let Some((name, file)) = pending.pop() {
            let role = Role::of(&name);
            let binary = file.as_deref().map(Binary::read_library).transpose()?;
            let is_current = matches!(role, Role::Core(_)) && is_current(&name, file.as_deref());
            if binary.is_none() && !is_current {
                self.obstacles.push(format!("it needs {name}, which the loader cannot find"));
                continue;
            }
            // A library that was linked without a soname is needed by its path.
            let needed = binary.iter().flat_map(|binary| &binary.needed);
            for needed in needed.filter_map(|name| Path::new(name).file_name()?.to_str()) {
                let is_followed = match role {
                    // It leads to the backends that are linked into libggml.
                    Role::Core(_) => needed.starts_with("libggml") && paths.contains_key(needed),
                    // A backend that lacks a library, such as its driver, is only left out.
                    Role::Backend(_) => paths.contains_key(needed),
                    Role::Unrelated => true,
                };
                if is_followed && seen.insert(needed.to_owned()) {
                    pending.push((needed.to_owned(), paths.get(needed).cloned()));
                }
            }
            match role {
                Role::Core(_) => {
                    self.replaced.insert(name.clone());
                    libraries.core.extend(binary);
                    if !is_current {
                        libraries.to_probe.extend(file.map(path::absolute).transpose()?);
                    }
                }
                Role::Backend(backend) => {
                    if binary.iter().flat_map(|binary| &binary.needed).all(|name| paths.contains_key(name)) {
                        self.linked_backends.insert(backend.into());
                    }
                    libraries.backends.extend(binary);
                }
                Role::Unrelated => libraries.others.extend(binary),
            }
        }
        Ok(libraries)
    }

    /// Chooses the swap for libraries that are not of 1.0. False if their release is unknown.
    fn recognise_release(&mut self, program: &Path, libraries: &[PathBuf]) -> Result<bool> {
        let program = path::absolute(program)?;
        let findings = match probe(libraries, program.parent().unwrap_or(&program)) {
            Ok(findings) => findings,
            Err(reason) => {
                let names: Vec<&str> = self.replaced.iter().map(String::as_str).collect();
                self.obstacles
                    .push(format!("it is built for another release of llama.cpp ({}): {reason}", list(&names)));
                return Ok(false);
            }
        };
        let has_our_structs = findings.release.is_none_or(|release| release == Release::CURRENT);
        let has_our_sonames = self.replaced.iter().all(|name| SONAMES.contains(&name.as_str()));
        if has_our_structs && has_our_sonames && findings.has_our_operators {
            return Ok(true);
        }
        self.swap = Swap::Translated(findings.release);
        if let Some(gpu) = findings.gpu {
            self.obstacles.push(format!(
                "it would lose its GPU ({gpu}), since a backend for another release of llama.cpp cannot be kept. Set \
                 GUANACO_GPU_BACKEND=guanaco to run it on Guanaco's own GPU backends"
            ));
        }
        // Other tools that watch a graph are stopped only when they make their context.
        if memchr::memmem::find(&map(&program)?, b"collect_imatrix").is_some() {
            self.obstacles.push("it reads the numbers of ggml's operators, which differ in its release".into());
        }
        Ok(true)
    }

    fn compare_symbols(&mut self, libraries: &Libraries, ours: &[Binary]) {
        let any_has = |binaries: &[Binary], name: &str| binaries.iter().any(|binary| binary.exports.contains(name));
        // The program's copies of llama.cpp's libraries may be missing. Then only the name identifies an import.
        let is_theirs = |name: &&str| {
            any_has(&libraries.core, name) || ["llama_", "ggml_", "gguf_"].iter().any(|word| name.contains(word))
        };
        let imports: BTreeSet<&str> =
            libraries.others.iter().flat_map(|binary| &binary.imports).map(String::as_str).collect();
        let (resolved, others): (Vec<_>, Vec<_>) = imports.into_iter().partition(|name| any_has(ours, name));
        self.n_imports = resolved.len();
        let missing: Vec<&str> =
            others.into_iter().filter(is_theirs).filter(|name| !any_has(&libraries.others, name)).collect();
        if !missing.is_empty() {
            self.obstacles.push(format!("it imports what Guanaco does not have: {}", list(&missing)));
        }
        if let Swap::Translated(release) = self.swap {
            let release = release.unwrap_or(Release::OLDEST);
            let changed: Vec<&str> = resolved.into_iter().filter(|name| release.cannot_call(name)).collect();
            if !changed.is_empty() {
                self.obstacles
                    .push(format!("it imports functions that have changed since its release: {}", list(&changed)));
            }
        }
    }
}
