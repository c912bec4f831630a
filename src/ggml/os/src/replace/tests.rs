use std::fs::Permissions;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};

use tempfile::{TempDir, tempdir};

use super::*;

fn save(path: &Path, contents: &[u8]) -> io::Result<()> {
    replace_file(path, |out| out.write_all(contents))
}

fn fail_to_save(path: &Path) {
    let failed = replace_file(path, |out| -> io::Result<()> {
        out.write_all(&[7; 100_000])?;
        Err(io::ErrorKind::StorageFull.into())
    });
    assert_eq!(failed.unwrap_err().kind(), io::ErrorKind::StorageFull);
}

fn folder_with_old_file() -> (TempDir, PathBuf) {
    let folder = tempdir().unwrap();
    let path = folder.path().join("state");
    save(&path, b"old").unwrap();
    (folder, path)
}

fn n_entries(folder: &TempDir) -> usize {
    fs::read_dir(folder).unwrap().count()
}

#[test]
fn a_failure_leaves_the_old_file_and_nothing_else() {
    let (folder, path) = folder_with_old_file();
    fail_to_save(&path);
    fail_to_save(&folder.path().join("new"));
    assert_eq!(fs::read(&path).unwrap(), b"old");
    assert_eq!(n_entries(&folder), 1);
}

#[test]
fn hard_links_stay_one_file() {
    let (folder, path) = folder_with_old_file();
    let other = folder.path().join("other");
    fs::hard_link(&path, &other).unwrap();
    fail_to_save(&path);
    assert_eq!(fs::read(&other).unwrap(), b"old");
    let long: Vec<u8> = (0..3_000_000u32).map(|at| (at % 251) as u8).collect();
    for contents in [&long[..], b"short", b"", b"again"] {
        save(&path, contents).unwrap();
        assert!(fs::read(&other).unwrap() == contents);
    }
}

#[test]
fn a_mapped_file_is_replaced_but_never_changed_in_place() {
    let (folder, path) = folder_with_old_file();
    let mapped = File::open(&path).unwrap();
    let guard = MappedFileGuard::new(&mapped).unwrap();
    let other = folder.path().join("other");
    fs::hard_link(&path, &other).unwrap();
    assert_eq!(save(&path, b"new").unwrap_err().kind(), io::ErrorKind::ResourceBusy);

    fs::remove_file(other).unwrap();
    save(&path, b"new").unwrap();
    assert_eq!(io::read_to_string(mapped).unwrap(), "old");
    drop(guard);
}

#[test]
fn symbolic_links_are_followed_to_a_file_that_is_not_there_yet() {
    let folder = tempdir().unwrap();
    let at = |name| folder.path().join(name);
    fs::create_dir(at("inner")).unwrap();
    symlink("inner/second", at("first")).unwrap();
    symlink("../state", at("inner/second")).unwrap();
    for contents in [b"old", b"new"] {
        save(&at("first"), contents).unwrap();
        assert_eq!(fs::read(at("state")).unwrap(), contents);
        assert!(at("first").is_symlink() && at("inner/second").is_symlink());
    }
    symlink("loop", at("loop")).unwrap();
    assert!(save(&at("loop"), b"").is_err() && at("loop").is_symlink());
}

#[test]
fn a_descriptor_gets_the_contents() {
    let (_folder, path) = folder_with_old_file();
    for mut file in [File::options().read(true).write(true).open(path).unwrap(), tempfile::tempfile().unwrap()] {
        save(format!("/dev/fd/{}", file.as_raw_fd()).as_ref(), b"contents").unwrap();
        file.rewind().unwrap();
        assert_eq!(io::read_to_string(file).unwrap(), "contents");
    }
    let (reader, writer) = io::pipe().unwrap();
    save(format!("/dev/fd/{}", writer.as_raw_fd()).as_ref(), b"contents").unwrap();
    drop(writer);
    assert_eq!(io::read_to_string(reader).unwrap(), "contents");
}

#[test]
fn the_mode_is_kept_and_no_draft_is_more_open() {
    let (folder, path) = folder_with_old_file();
    let mode = |path: &Path| fs::metadata(path).unwrap().mode() & 0o7777;
    let by_std = folder.path().join("plain");
    fs::write(&by_std, b"").unwrap();
    assert_eq!(mode(&path), mode(&by_std));
    fs::remove_file(by_std).unwrap();

    fs::set_permissions(&path, Permissions::from_mode(0o640)).unwrap();
    let check_drafts = |_: &mut dyn Write| {
        for entry in fs::read_dir(&folder)? {
            assert_eq!(mode(&entry?.path()) & !0o640, 0);
        }
        io::Result::Ok(())
    };
    replace_file(&path, check_drafts).unwrap();
    assert_eq!(mode(&path), 0o640);
}
