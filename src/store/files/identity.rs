//! Detects with one `stat` that a file has changed.

use std::fs::Metadata;
use std::io::{self, ErrorKind};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statx};
use rustix::io::Errno;

/// The coarsest timestamp resolution among supported file systems, plus one clock tick.
const TIMESTAMP_RESOLUTION: Duration = Duration::from_millis(2100);

/// A file's inode, size and change time. Two writes within one clock tick can leave all three the same.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) struct FileIdentity {
    /// The device and inode numbers.
    pub inode: (u64, u64),
    pub size: u64,
    /// The ctime, since the epoch. Unlike the mtime, no program can set it.
    changed_at: Duration,
}

impl FileIdentity {
    /// The identity of the file at `path`, or `None` if there is no such file.
    pub fn read(path: &Path) -> io::Result<Option<Self>> {
        match path.metadata() {
            Ok(metadata) => Ok(Some(metadata.into())),
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            Err(cause) => Err(cause),
        }
    }

    /// As [`Self::read`], without the change time. Once that has been read, the kernel gives the next write a new one,
    /// and writing the inode makes its `fdatasync` half as slow again.
    pub fn read_without_time(path: &Path) -> io::Result<Option<Self>> {
        match statx(CWD, path, AtFlags::empty(), StatxFlags::INO | StatxFlags::SIZE) {
            Ok(status) => {
                let inode = (makedev(status.stx_dev_major, status.stx_dev_minor), status.stx_ino);
                Ok(Some(Self { inode, size: status.stx_size, changed_at: Duration::ZERO }))
            }
            Err(Errno::NOENT) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    /// Whether the last change is old enough that any write from now on results in another identity.
    pub fn is_stable(&self) -> bool {
        SystemTime::UNIX_EPOCH.elapsed().is_ok_and(|now| now.saturating_sub(self.changed_at) > TIMESTAMP_RESOLUTION)
    }
}

impl From<Metadata> for FileIdentity {
    fn from(metadata: Metadata) -> Self {
        let seconds = metadata.ctime().try_into().unwrap_or_default();
        let nanoseconds = metadata.ctime_nsec().try_into().unwrap_or_default();
        let changed_at = Duration::new(seconds, nanoseconds);
        Self { inode: (metadata.dev(), metadata.ino()), size: metadata.len(), changed_at }
    }
}
