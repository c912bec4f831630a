//! `cargo xtask install` and `package`: copies of all that is in `target/dist`. The copies are relocatable.

use std::env::consts::{ARCH, OS};
use std::fs;
use std::path::{Path, PathBuf};

use crate::dist::{self, Part};
use crate::tools::{empty_folder, root, run, symlink, target, tool};
use crate::{Result, archive, link};

/// Every file and link below a folder.
fn entries(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut found = Vec::new();
    for entry in fs::read_dir(folder)? {
        let entry = entry?;
        found.extend(if entry.file_type()?.is_dir() { entries(&entry.path())? } else { vec![entry.path()] });
    }
    Ok(found)
}

/// Lets `write` make a file that then takes the place of `path`, so that running programs keep the old one.
fn replace(path: &Path, write: impl FnOnce(&Path) -> Result) -> Result {
    let draft = path.with_added_extension("part");
    let attempt = || -> Result {
        fs::create_dir_all(path.parent().ok_or("it has no folder")?)?;
        write(&draft)?;
        Ok(fs::rename(&draft, path)?)
    };
    let outcome = attempt();
    if outcome.is_err() {
        let _ = fs::remove_file(&draft);
    }
    outcome.map_err(|error| format!("cannot write {}: {error}", path.display()).into())
}

fn copy(from: &Path, to: &Path) -> Result {
    replace(to, |draft| Ok(fs::copy(from, draft).map(drop)?))
}

/// Builds and copies `target/dist`. `place_link` is given each link in it, and the path to make in its stead.
fn copy_dist(prefix: &Path, place_link: impl Fn(&Path, &Path) -> Result) -> Result {
    if !cfg!(target_os = "linux") {
        return Err("installing needs Linux. On macOS, use what `cargo xtask dist` builds in target/dist".into());
    }
    // Ours are files. llama.cpp's are links to files that we would leave behind, for `ldconfig` to prefer.
    let foreign =
        ["lib/libllama.so.1", "lib/libggml.so.1"].map(|name| prefix.join(name)).into_iter().find(|it| it.is_symlink());
    if let Some(library) = foreign {
        return Err(format!("{} belongs to llama.cpp: remove that, or choose another prefix", library.display()).into());
    }
    dist::build(Part::ALL)?;
    for from in entries(&target("dist"))? {
        let to = prefix.join(from.strip_prefix(target("dist"))?);
        if from.is_symlink() { place_link(&from, &to) } else { copy(&from, &to) }?;
    }
    Ok(())
}

pub fn everything(prefix: &Path) -> Result {
    copy_dist(prefix, |link, to| replace(to, |draft| Ok(symlink(&fs::read_link(link)?, draft)?)))?;
    for name in ["ggml", "llama"] {
        copy(&archive::build(name)?, &prefix.join(format!("lib/lib{name}.a")))?;
    }
    for name in link::GGML_ALIASES {
        replace(&prefix.join(format!("lib/lib{name}.a")), |draft| Ok(symlink("libggml.a".as_ref(), draft)?))?;
    }
    copy(&root().join("LICENSE"), &prefix.join("share/licenses/guanaco/LICENSE"))?;
    println!("installed Guanaco in {}", prefix.display());
    Ok(())
}

/// A wheel cannot hold symlinks, and a copy in the place of one would be loaded as a second library.
pub fn for_wheel(prefix: &Path) -> Result {
    // A link that is a plug-in's soname gets no forwarder, which would depend on itself.
    let is_plain = |link: &Path| link.extension().is_some_and(|extension| extension == "so");
    copy_dist(
        prefix,
        |link, to| if is_plain(link) { replace(to, |draft| link::forwarder(link, draft)) } else { Ok(()) },
    )?;
    // These say `-lllama`, and the linker takes no symbols through a forwarder. CMake's files name the real libraries.
    for name in ["ggml", "llama"] {
        fs::remove_file(prefix.join(format!("lib/pkgconfig/{name}.pc")))?;
    }
    Ok(())
}

pub fn package() -> Result {
    let name = format!("guanaco-{}-{ARCH}-{OS}", env!("CARGO_PKG_VERSION"));
    let folder = target("package").join(&name);
    let archive = target(format!("package/{name}.tar.gz"));
    empty_folder(&folder)?;
    everything(&folder)?;
    let mut tar = tool("TAR", "tar");
    run(tar.args(["--owner=0", "--group=0", "-czf"]).arg(&archive).arg("-C").arg(target("package")).arg(&name))?;
    fs::remove_dir_all(folder)?;
    println!("{}", archive.display());
    Ok(())
}
