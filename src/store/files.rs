//! File operations that stay consistent under a kill, a power failure or a concurrent process.

mod identity;
mod lock;
mod remove;
mod replace;

use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown, lchown};
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, eaccess, geteuid};

pub(crate) use self::identity::FileIdentity;
pub(crate) use self::lock::{LOCK_TIMEOUT, LockMode, lock, lock_when_free, try_lock, wait_for_lock};
pub(crate) use self::remove::{empty_directory, open_writable_directory, remove};
pub(crate) use self::replace::{remove_leftovers, replace};
use crate::error::{AtPath, Error, ErrorCode, Result};

/// Creates `path` and its missing ancestors with mode 0700. Under root, each new directory gets its parent's owner.
pub(crate) fn create_private_dir(path: &Path) -> Result<()> {
    let missing: Vec<&Path> = path.ancestors().take_while(|ancestor| !ancestor.exists()).collect();
    DirBuilder::new().recursive(true).mode(0o700).create(path).at(path)?;
    for directory in missing.into_iter().rev() {
        if let Some(parent) = find_owner_to_inherit(directory.parent()) {
            // As in `inherit_owner`, a file system may refuse.
            let _ = lchown(directory, Some(parent.uid()), Some(parent.gid()));
        }
    }
    Ok(())
}

/// Opens `path` for reading and appending, as [`open_or_create`] does.
pub(crate) fn open_private(path: &Path) -> Result<File> {
    open_or_create(path, OpenOptions::new().read(true).append(true))
}

/// Opens `path` with `options`. A missing file is created with mode 0600, and under root gets its directory's owner.
pub(crate) fn open_or_create(path: &Path, options: &OpenOptions) -> Result<File> {
    match options.open(path) {
        Err(cause) if cause.kind() == ErrorKind::NotFound => {}
        opened => return opened.at(path),
    }
    path.parent().map(create_private_dir).transpose()?;
    match options.clone().create_new(true).mode(0o600).open(path) {
        Err(cause) if cause.kind() == ErrorKind::AlreadyExists => options.open(path).at(path),
        created => created.inspect(|file| inherit_owner(file, path.parent())).at(path),
    }
}

/// Under root, gives `file` the owner of `source`. Failure is ignored: some file systems have no owners to change.
fn inherit_owner(file: &File, source: Option<&Path>) {
    if let Some(source) = find_owner_to_inherit(source) {
        let _ = fchown(file, Some(source.uid()), Some(source.gid()));
    }
}

/// The metadata of `source`, if this process is root. No other user can give a file away.
fn find_owner_to_inherit(source: Option<&Path>) -> Option<Metadata> {
    source.filter(|_| geteuid().is_root())?.metadata().ok()
}

/// Whether this process cannot write `path`, or create it if it is missing.
pub(crate) fn is_read_only(path: &Path) -> bool {
    let result =
        path.ancestors().map(|path| eaccess(path, AccessFlags::W_OK)).find(|result| *result != Err(Errno::ENOENT));
    matches!(result, Some(Err(Errno::EACCES | Errno::EPERM | Errno::EROFS)))
}

/// Makes the entries of the directory `path` durable, where its file system supports that.
pub(crate) fn sync_directory(path: &Path) -> io::Result<()> {
    match File::open(path)?.sync_all() {
        Err(cause) if matches!(cause.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => Ok(()),
        result => result,
    }
}

/// Runs `work` on the blocking thread pool, so that it delays no task of the runtime.
pub(crate) async fn run_blocking<T: Send + 'static>(work: impl FnOnce() -> Result<T> + Send + 'static) -> Result<T> {
    tokio::task::spawn_blocking(work).await.map_err(|cause| Error::new(ErrorCode::Storage, cause))?
}

/// The path through which the kernel resolves to the open `file`, whatever its name is by now.
fn get_descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn files_that_root_creates_or_replaces_keep_the_users_ownership() {
        let root = tempfile::tempdir().unwrap();
        // Without privileges the directory stays ours, and the same assertions hold.
        let _ = lchown(root.path(), Some(42424), Some(42424));
        let expected = root.path().metadata().unwrap().uid();
        let path = |name: &str| root.path().join(name);
        open_private(&path("a/b/log")).unwrap();
        replace(&path("c/file"), b"first").unwrap();
        replace(&path("c/file"), b"second").unwrap();
        lock(&path("c/file")).unwrap();
        for name in ["a", "a/b", "a/b/log", "c", "c/file", "c/file.lock"] {
            let metadata = path(name).metadata().unwrap();
            assert_eq!((metadata.uid(), metadata.mode() & 0o077), (expected, 0), "{name}");
        }
    }
}
