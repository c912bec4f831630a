//! A temporary file in the folder of its target. It is deleted unless it is renamed to the target.

use std::fs::{self, File, OpenOptions};
use std::io;
use std::path::Path;

use tempfile::{Builder, TempPath};

/// The mode of a draft until it has the old file's owner and permissions.
const PRIVATE: u32 = 0o600;
/// The mode that `fopen` asks for. The umask or the folder's default ACL narrows it.
const SHARED: u32 = 0o666;

pub struct Draft {
    file: File,
    /// `None` while it has no name (`O_TMPFILE`), so that a process that is killed leaves nothing behind.
    name: Option<TempPath>,
}

fn random_name() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(".llama-").suffix(".part");
    builder
}

fn folder_of(target: &Path) -> io::Result<&Path> {
    target.parent().ok_or_else(|| io::ErrorKind::IsADirectory.into())
}

impl Draft {
    pub fn for_new_file(target: &Path) -> io::Result<Self> {
        Self::create(folder_of(target)?, SHARED)
    }

    /// `None` unless a draft can replace `old` and change nothing but its contents.
    pub fn to_replace(old: &File, target: &Path) -> Option<Self> {
        if has_other_names(old).ok()? {
            return None;
        }
        let draft = Self::create(target.parent()?, PRIVATE).ok()?;
        copy_attributes(old, &draft.file).ok()?;
        Some(draft)
    }

    #[cfg_attr(not(unix), expect(unused_variables))]
    fn create(folder: &Path, mode: u32) -> io::Result<Self> {
        let mut options = OpenOptions::new();
        options.read(true).write(true);
        #[cfg(unix)]
        std::os::unix::fs::OpenOptionsExt::mode(&mut options, mode);
        #[cfg(target_os = "linux")]
        if let Some(file) = unnamed::create(folder, &options) {
            return Ok(Self { file, name: None });
        }
        let (file, name) = random_name().make_in(folder, |path| options.create_new(true).open(path))?.into_parts();
        Ok(Self { file, name: Some(name) })
    }

    pub fn file(&self) -> &File {
        &self.file
    }

    pub fn rename_to(&mut self, target: &Path) -> io::Result<()> {
        #[cfg(target_os = "linux")]
        if self.name.is_none() {
            let link = random_name().make_in(folder_of(target)?, |path| unnamed::link(&self.file, path))?;
            self.name = Some(link.into_temp_path());
        }
        let name = self.name.as_mut().expect("a draft is unnamed only on Linux");
        fs::rename(&name, target)?;
        name.disable_cleanup(true);
        Ok(())
    }
}

#[cfg(target_os = "linux")]
mod unnamed {
    use std::os::fd::AsRawFd;
    use std::os::unix::fs::OpenOptionsExt;

    use rustix::fs::{AtFlags, CWD, linkat};

    use super::*;

    fn descriptor_path(file: &File) -> String {
        format!("/proc/self/fd/{}", file.as_raw_fd())
    }

    /// `None` if the file system lacks `O_TMPFILE`, or there is no `/proc` to name one through.
    pub fn create(folder: &Path, options: &OpenOptions) -> Option<File> {
        let file = options.clone().custom_flags(libc::O_TMPFILE).open(folder).ok()?;
        fs::exists(descriptor_path(&file)).ok()?.then_some(file)
    }

    pub fn link(file: &File, path: &Path) -> io::Result<()> {
        Ok(linkat(CWD, descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
    }
}

/// Whether it has hard links, or is bind-mounted from elsewhere.
#[cfg(unix)]
fn has_other_names(file: &File) -> io::Result<bool> {
    #[cfg(target_os = "linux")]
    {
        use rustix::fs::{AtFlags, StatxAttributes, StatxFlags, statx};
        let status = statx(file, "", AtFlags::EMPTY_PATH, StatxFlags::empty());
        if status.is_ok_and(|status| status.stx_attributes.contains(StatxAttributes::MOUNT_ROOT)) {
            return Ok(true);
        }
    }
    Ok(std::os::unix::fs::MetadataExt::nlink(&file.metadata()?) != 1)
}

/// The owner, the group, the mode, and the extended attributes, which hold ACLs and security labels.
#[cfg(unix)]
fn copy_attributes(from: &File, to: &File) -> io::Result<()> {
    use std::os::unix::fs::{MetadataExt, fchown};

    use xattr::FileExt;

    let wanted = from.metadata()?;
    let present = to.metadata()?;
    if (wanted.uid(), wanted.gid()) != (present.uid(), present.gid()) {
        fchown(to, Some(wanted.uid()), Some(wanted.gid()))?;
    }
    // A file system without extended attributes refuses to list them.
    for name in from.list_xattr().into_iter().chain(to.list_xattr()).flatten() {
        match from.get_xattr(&name)? {
            value if value == to.get_xattr(&name)? => {}
            Some(value) => to.set_xattr(&name, &value)?,
            None => to.remove_xattr(&name)?,
        }
    }
    to.set_permissions(wanted.permissions())
}

#[cfg(not(unix))]
fn has_other_names(_: &File) -> io::Result<bool> {
    Ok(false)
}

#[cfg(not(unix))]
fn copy_attributes(from: &File, to: &File) -> io::Result<()> {
    to.set_permissions(from.metadata()?.permissions())
}
