//! Resolves a caller's paths to descriptors, so that a check and its operation concern one file.

use std::ffi::{OsStr, OsString};
use std::fs::{self, File, Metadata};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use nix::errno::Errno;
use nix::fcntl::{AT_FDCWD, OFlag, OpenHow, ResolveFlag, openat2, readlinkat};
use nix::sys::statfs::{PROC_SUPER_MAGIC, fstatfs};

use super::caller::Caller;
use super::to_errno;

/// The kernel's limit on the symbolic links in one lookup.
const MAX_SYMLINKS: usize = 40;
/// The directories in which a process finds its own descriptors.
const DESCRIPTOR_DIRECTORIES: [&str; 3] = ["/proc/self/fd", "/proc/thread-self/fd", "/dev/fd"];

/// A file held by an `O_PATH` descriptor.
pub(super) struct PinnedFile {
    descriptor: File,
    /// Its real path, or the last one that it had. A pipe or socket has a name such as `pipe:[7]`.
    pub path: PathBuf,
    pub metadata: Metadata,
}

impl PinnedFile {
    /// Fails with `EACCES` in `/proc`, where the host has other rights, and another `self`, than the caller.
    pub fn new(descriptor: OwnedFd) -> nix::Result<Self> {
        if fstatfs(&descriptor)?.filesystem_type() == PROC_SUPER_MAGIC {
            return Err(Errno::EACCES);
        }
        let descriptor = File::from(descriptor);
        let metadata = descriptor.metadata().map_err(to_errno)?;
        let mut path = fs::read_link(get_magic_link(descriptor.as_fd())).map_err(to_errno)?;
        let is_same_file = |other: Metadata| (other.dev(), other.ino()) == (metadata.dev(), metadata.ino());
        if let Some(original) = path.as_os_str().as_bytes().strip_suffix(b" (deleted)")
            && !path.symlink_metadata().is_ok_and(is_same_file)
        {
            path = PathBuf::from(OsStr::from_bytes(original));
        }
        Ok(Self { descriptor, path, metadata })
    }

    /// A path by which the host reaches exactly this file, even if it is a symbolic link.
    pub fn get_magic_link(&self) -> PathBuf {
        get_magic_link(self.descriptor.as_fd())
    }
}

impl AsFd for PinnedFile {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}

/// A name in a pinned directory. It need not exist.
pub(super) struct DirectoryEntry {
    pub parent: PinnedFile,
    /// One component, with the trailing slashes that the caller wrote.
    pub name: OsString,
    /// The real path of `parent`, joined to `name`.
    pub path: PathBuf,
}

impl DirectoryEntry {
    /// Pins the parent of `path`, which is relative to `base`. Fails with `EINVAL` if `path` ends in no name.
    pub fn open(base: BorrowedFd, path: &Path) -> nix::Result<Self> {
        let bytes = path.as_os_str().as_bytes();
        let name_end = bytes.iter().rposition(|byte| *byte != b'/').map_or(0, |index| index + 1);
        let name_start = bytes[..name_end].iter().rposition(|byte| *byte == b'/').map_or(0, |index| index + 1);
        let bare_name = OsStr::from_bytes(&bytes[name_start..name_end]);
        if bare_name.is_empty() || bare_name == "." || bare_name == ".." {
            return Err(Errno::EINVAL);
        }
        let directory = Path::new(OsStr::from_bytes(&bytes[..name_start])).join(".");
        let parent = pin_file(base, &directory, OFlag::O_DIRECTORY)?;
        Ok(Self { path: parent.path.join(bare_name), name: OsStr::from_bytes(&bytes[name_start..]).to_owned(), parent })
    }

    pub fn exists(&self) -> bool {
        self.path.symlink_metadata().is_ok()
    }

    /// The entry at the end of the chain of symbolic links that starts here.
    pub fn follow_symlinks(mut self) -> nix::Result<Self> {
        for _ in 0..MAX_SYMLINKS {
            let Ok(target) = readlinkat(&self.parent, self.name.as_os_str()) else { return Ok(self) };
            self = Self::open(self.parent.as_fd(), Path::new(&target))?;
        }
        Err(Errno::ELOOP)
    }
}

/// A copy of a caller's path, with the directory that it is relative to.
pub(super) struct CallerPath {
    /// `None` for an absolute path.
    base: Option<OwnedFd>,
    /// Empty if the path names `base` itself.
    path: PathBuf,
    /// Whether the caller wrote another path, so that the kernel must not continue the call.
    pub is_redirected: bool,
}

impl CallerPath {
    /// `path` as `caller` means it, relative to its descriptor `directory`.
    pub fn new(caller: &Caller, directory: RawFd, path: &Path) -> nix::Result<Self> {
        let (base, path) = match split_descriptor_path(path) {
            Some((number, rest)) => (Some(number), rest),
            None => (path.is_relative().then_some(directory), path),
        };
        let base = base.map(|number| caller.pin_descriptor(number)).transpose()?;
        Ok(Self { base, path: path.to_owned(), is_redirected: false })
    }

    /// The absolute `path`, in place of one that the caller wrote.
    pub fn redirect_to(path: PathBuf) -> Self {
        Self { base: None, path, is_redirected: true }
    }

    pub fn pin_file(&self, follows_symlink: bool) -> nix::Result<PinnedFile> {
        match &self.base {
            Some(base) if self.path.as_os_str().is_empty() => PinnedFile::new(base.try_clone().map_err(to_errno)?),
            _ if follows_symlink => pin_file(self.get_base(), &self.path, OFlag::empty()),
            _ => pin_file(self.get_base(), &self.path, OFlag::O_NOFOLLOW),
        }
    }

    pub fn pin_entry(&self) -> nix::Result<DirectoryEntry> {
        DirectoryEntry::open(self.get_base(), &self.path)
    }

    /// The path as the caller wrote it, if that is absolute.
    pub fn as_absolute(&self) -> Option<&Path> {
        self.base.is_none().then_some(self.path.as_path())
    }

    /// The path joined to its directory's, with no link resolved.
    pub fn to_absolute(&self) -> nix::Result<PathBuf> {
        let Some(base) = &self.base else { return Ok(self.path.clone()) };
        Ok(fs::read_link(get_magic_link(base.as_fd())).map_err(to_errno)?.join(&self.path))
    }

    fn get_base(&self) -> BorrowedFd<'_> {
        match &self.base {
            Some(base) => base.as_fd(),
            None => AT_FDCWD,
        }
    }
}

fn get_magic_link(descriptor: BorrowedFd) -> PathBuf {
    format!("/proc/thread-self/fd/{}", descriptor.as_raw_fd()).into()
}

/// Follows no magic link, since `/proc/self/fd/3` would be the host's descriptor.
fn pin_file(base: BorrowedFd, path: &Path, flags: OFlag) -> nix::Result<PinnedFile> {
    let how =
        OpenHow::new().flags(flags | OFlag::O_PATH | OFlag::O_CLOEXEC).resolve(ResolveFlag::RESOLVE_NO_MAGICLINKS);
    PinnedFile::new(openat2(base, path, how)?)
}

/// Splits `/proc/self/fd/3/rest` into the descriptor and the rest.
fn split_descriptor_path(path: &Path) -> Option<(RawFd, &Path)> {
    if let Ok(rest) = path.strip_prefix("/proc/self/cwd") {
        return Some((libc::AT_FDCWD, rest));
    }
    let mut components = DESCRIPTOR_DIRECTORIES.iter().find_map(|prefix| path.strip_prefix(prefix).ok())?.components();
    let number: u16 = components.next()?.as_os_str().to_str()?.parse().ok()?;
    Some((number.into(), components.as_path()))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    fn create_directory() -> (tempfile::TempDir, PathBuf) {
        let directory = tempfile::tempdir().unwrap();
        let real_path = directory.path().canonicalize().unwrap();
        (directory, real_path)
    }

    #[test]
    fn an_entry_has_the_real_path_of_its_parent() {
        let (_directory, root) = create_directory();
        fs::create_dir(root.join("real")).unwrap();
        symlink("real", root.join("alias")).unwrap();
        symlink("alias/missing", root.join("dangling")).unwrap();
        let entry = DirectoryEntry::open(AT_FDCWD, &root.join("alias/new//")).unwrap();
        assert_eq!((entry.path, entry.name), (root.join("real/new"), OsString::from("new//")));
        let entry = DirectoryEntry::open(AT_FDCWD, &root.join("dangling")).unwrap();
        assert_eq!(entry.follow_symlinks().unwrap().path, root.join("real/missing"));
        for path in ["real/..", "real/.", "/"] {
            assert_eq!(DirectoryEntry::open(AT_FDCWD, &root.join(path)).err(), Some(Errno::EINVAL), "{path}");
        }
    }

    #[test]
    fn a_deleted_file_keeps_its_path() {
        let (_directory, root) = create_directory();
        let file = File::create(root.join(".env")).unwrap();
        fs::remove_file(root.join(".env")).unwrap();
        assert_eq!(PinnedFile::new(file.into()).unwrap().path, root.join(".env"));
    }

    #[test]
    fn the_hosts_proc_files_are_never_pinned() {
        let (_directory, root) = create_directory();
        let file = File::create(root.join("open")).unwrap();
        symlink(get_magic_link(file.as_fd()), root.join("link")).unwrap();
        assert_eq!(pin_file(AT_FDCWD, &root.join("link"), OFlag::empty()).err(), Some(Errno::ELOOP));
        assert_eq!(pin_file(AT_FDCWD, Path::new("/proc/self/status"), OFlag::empty()).err(), Some(Errno::EACCES));
    }

    #[test]
    fn descriptor_paths_are_split() {
        assert_eq!(split_descriptor_path(Path::new("/proc/self/fd/3")), Some((3, Path::new(""))));
        assert_eq!(split_descriptor_path(Path::new("/dev/fd/12/a/b")), Some((12, Path::new("a/b"))));
        assert_eq!(split_descriptor_path(Path::new("/proc/self/fd/-100")), None);
    }
}
