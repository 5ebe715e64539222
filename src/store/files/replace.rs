//! Atomic, durable replacement of a file's contents.

use std::fs::{self, File, OpenOptions};
use std::io::{self, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;
use tempfile::{Builder, NamedTempFile};

use super::{create_private_dir, get_descriptor_path, inherit_owner, sync_directory};
use crate::error::{AtPath, Result};
use crate::grants::directories::resolve_real_path;

const TEMP_PREFIX: &str = ".new-";
/// The number of random characters after [`TEMP_PREFIX`].
const TEMP_RANDOM_LENGTH: usize = 6;

/// Replaces the file at `path` atomically and durably, with mode 0600. It keeps its owner, and a symlink to it stays.
pub(crate) fn replace(path: &Path, contents: &[u8]) -> Result<()> {
    let target = resolve_real_path(path);
    let directory = target.parent().unwrap_or(&target);
    let exists = target.exists();
    // Listing the directory for each new file would make filling it quadratic.
    if exists {
        remove_leftovers(&target);
    } else {
        create_private_dir(directory)?;
    }
    let owner_source = if exists { target.as_path() } else { directory };
    let write = |mut file: &File| -> io::Result<()> {
        // The lock tells `remove_leftovers` that the writer is alive. A file system may not support it.
        let _ = file.try_lock();
        inherit_owner(file, Some(owner_source));
        file.write_all(contents)?;
        file.sync_all()
    };
    let temp_file = write_then_link(directory, write).or_else(|_| create_then_write(directory, write)).at(path)?;
    temp_file.persist(&target).at(path)?;
    sync_directory(directory).at(path)
}

/// The file has no name until it is complete, so a kill while it is written leaves no copy.
fn write_then_link(directory: &Path, write: impl Fn(&File) -> io::Result<()>) -> io::Result<NamedTempFile> {
    let file = OpenOptions::new().write(true).custom_flags(libc::O_TMPFILE).mode(0o600).open(directory)?;
    write(&file)?;
    let source = get_descriptor_path(&file);
    let link = create_builder().make_in(directory, |name| {
        linkat(AT_FDCWD, source.as_path(), AT_FDCWD, name, AtFlags::AT_SYMLINK_FOLLOW).map_err(io::Error::from)
    })?;
    Ok(NamedTempFile::from_parts(file, link.into_temp_path()))
}

/// For file systems without `O_TMPFILE` or hard links.
fn create_then_write(directory: &Path, write: impl Fn(&File) -> io::Result<()>) -> io::Result<NamedTempFile> {
    let file = create_builder().tempfile_in(directory)?;
    write(file.as_file())?;
    Ok(file)
}

fn create_builder() -> Builder<'static, 'static> {
    let mut builder = Builder::new();
    builder.prefix(TEMP_PREFIX).rand_bytes(TEMP_RANDOM_LENGTH);
    builder
}

/// Removes the temporary files that killed calls of [`replace`] left beside `path`. Failure is ignored.
pub(crate) fn remove_leftovers(path: &Path) {
    let target = resolve_real_path(path);
    let Some(Ok(entries)) = target.parent().map(fs::read_dir) else { return };
    for entry in entries.flatten() {
        let name = entry.file_name();
        let suffix = name.as_encoded_bytes().strip_prefix(TEMP_PREFIX.as_bytes());
        // An empty file discloses nothing, and its writer may be about to lock it.
        if suffix.is_some_and(|suffix| suffix.len() == TEMP_RANDOM_LENGTH)
            && entry.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() > 0)
            && File::open(entry.path()).is_ok_and(|file| file.try_lock_shared().is_ok())
        {
            let _ = fs::remove_file(entry.path());
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn replace_removes_leftovers_but_not_files_in_use() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        for name in ["target", ".new-killed", ".new-active", ".new-unrelated"] {
            fs::write(path(name), "old").unwrap();
        }
        std::os::unix::fs::symlink("target", path("link")).unwrap();
        let active = File::open(path(".new-active")).unwrap();
        active.lock().unwrap();
        replace(&path("link"), b"new").unwrap();
        let mut names: Vec<_> = fs::read_dir(root.path()).unwrap().map(|entry| entry.unwrap().file_name()).collect();
        names.sort();
        assert_eq!(names, [".new-active", ".new-unrelated", "link", "target"]);
        assert_eq!(fs::read_to_string(path("target")).unwrap(), "new");
    }
}
