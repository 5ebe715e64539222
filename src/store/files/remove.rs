//! Removes directory trees that a plugin wrote.
//!
//! Such a tree can have read-only directories, any depth, and symlinks that appear during the removal. So every step
//! is relative to a descriptor, none follows a symlink, and neither the stack nor the descriptors grow with the depth.

use std::ffi::CString;
use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind};
use std::os::fd::AsFd;
use std::os::unix::fs::PermissionsExt;
use std::path::Path;

use nix::NixPath;
use nix::dir::Dir;
use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, openat};
use nix::sys::stat::Mode;
use nix::unistd::{UnlinkatFlags, unlinkat};

use super::{FileIdentity, get_descriptor_path};
use crate::error::{AtPath, Result};

/// Removes the file, symlink or directory tree at `path`, if there is one.
pub(crate) fn remove(path: &Path) -> Result<()> {
    let result = match path.symlink_metadata() {
        Ok(metadata) if metadata.is_dir() => open_writable_directory(AT_FDCWD, path)
            .and_then(|directory| empty_directory(&directory))
            .and_then(|()| fs::remove_dir(path)),
        Ok(_) => fs::remove_file(path),
        Err(cause) if matches!(cause.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Ok(()),
        Err(cause) => Err(cause),
    };
    result.at(path)
}

/// A directory whose subdirectory `child_name` is being emptied.
struct Ancestor {
    inode: (u64, u64),
    child_name: CString,
    remaining: Vec<CString>,
}

/// Removes everything inside the directory `root`.
pub(crate) fn empty_directory(root: &File) -> io::Result<()> {
    let get_inode = |directory: &File| directory.metadata().map(|metadata| FileIdentity::from(metadata).inode);
    let mut remaining = unlink_files(root)?;
    let mut directory = root.try_clone()?;
    let mut ancestors = Vec::new();
    loop {
        if let Some(child_name) = remaining.pop() {
            let child = match open_writable_directory(&directory, child_name.as_c_str()) {
                Err(cause) if cause.kind() == ErrorKind::NotFound => continue,
                opened => opened?,
            };
            ancestors.push(Ancestor { inode: get_inode(&directory)?, child_name, remaining });
            remaining = unlink_files(&child)?;
            directory = child;
        } else if let Some(parent) = ancestors.pop() {
            directory = open_directory(&directory, c"..")?;
            if get_inode(&directory)? != parent.inode {
                return Err(io::Error::other("a directory was moved during its removal"));
            }
            unlinkat(&directory, parent.child_name.as_c_str(), UnlinkatFlags::RemoveDir)?;
            remaining = parent.remaining;
        } else {
            return Ok(());
        }
    }
}

/// Unlinks the entries of `directory` other than subdirectories, and returns the names of those.
fn unlink_files(directory: &File) -> io::Result<Vec<CString>> {
    let mut listing = Dir::openat(directory, c".", OFlag::O_DIRECTORY | OFlag::O_CLOEXEC, Mode::empty())?;
    let mut subdirectories = Vec::new();
    for entry in listing.iter() {
        let entry = entry?;
        let name = entry.file_name();
        if name == c"." || name == c".." {
            continue;
        }
        match unlinkat(directory, name, UnlinkatFlags::NoRemoveDir) {
            Ok(()) | Err(Errno::ENOENT) => {}
            Err(Errno::EISDIR) => subdirectories.push(name.to_owned()),
            Err(cause) => return Err(cause.into()),
        }
    }
    Ok(subdirectories)
}

/// Opens the directory `name` in `parent` with `O_PATH`, and restores its owner's permissions if any is missing.
pub(crate) fn open_writable_directory(parent: impl AsFd, name: &(impl NixPath + ?Sized)) -> io::Result<File> {
    let directory = open_directory(parent, name)?;
    if directory.metadata()?.permissions().mode() & 0o700 != 0o700 {
        fs::set_permissions(get_descriptor_path(&directory), Permissions::from_mode(0o700))?;
    }
    Ok(directory)
}

fn open_directory(parent: impl AsFd, name: &(impl NixPath + ?Sized)) -> io::Result<File> {
    let flags = OFlag::O_PATH | OFlag::O_DIRECTORY | OFlag::O_NOFOLLOW | OFlag::O_CLOEXEC;
    Ok(openat(parent, name, flags, Mode::empty())?.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn remove_handles_read_only_directories_and_follows_no_symlink() {
        let root = tempfile::tempdir().unwrap();
        let path = |name: &str| root.path().join(name);
        for name in ["tree/a/b", "tree/c", "outside"] {
            fs::create_dir_all(path(name)).unwrap();
            fs::write(path(name).join("file"), "contents").unwrap();
        }
        std::os::unix::fs::symlink(path("outside"), path("tree/a/link")).unwrap();
        for (name, mode) in [("tree/a/b", 0o000), ("tree/a", 0o555), ("tree", 0o500), ("outside", 0o755)] {
            fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
        }
        remove(&path("tree")).unwrap();
        assert!(!path("tree").exists() && path("outside/file").exists());
        remove(&path("tree")).unwrap();
    }

    #[test]
    fn remove_handles_a_tree_deeper_than_the_path_limit() {
        let root = tempfile::tempdir().unwrap();
        let mut directory = File::open(root.path()).unwrap();
        for _ in 0..3000 {
            nix::sys::stat::mkdirat(&directory, "nested", Mode::S_IRWXU).unwrap();
            directory = open_directory(&directory, "nested").unwrap();
        }
        remove(&root.path().join("nested")).unwrap();
        assert!(!root.path().join("nested").exists());
    }
}
