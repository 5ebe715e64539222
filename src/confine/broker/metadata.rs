//! Changes of mode, owner, times and extended attributes, and inotify watches. Landlock checks none
//! of these, so the broker performs each one that the grants allow, and refuses the rest.

use std::fs::{self, Permissions};
use std::os::fd::{AsFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{FileTypeExt, PermissionsExt, chown};
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::AT_FDCWD;
use nix::sys::stat::{UtimensatFlags, utimensat};
use nix::sys::time::TimeSpec;

use super::caller::Caller;
use super::file_policy::Decision;
use super::paths::PinnedFile;
use super::syscall::{Buffer, MetadataChange, PathArgument, Target};
use super::{Broker, Reply, sys, to_errno};
use crate::grants::kernel::FileAccess;

/// `XATTR_SIZE_MAX`.
const MAX_XATTR_SIZE: usize = 64 << 10;

impl Broker {
    pub(super) fn change_metadata(
        &self,
        caller: &Caller,
        target: Target,
        change: MetadataChange,
    ) -> nix::Result<Reply> {
        let file = match target {
            Target::Descriptor(..0) => return Err(Errno::EBADF),
            Target::Descriptor(number) => PinnedFile::new(caller.pin_descriptor(number)?)?,
            Target::Path(path, flags) => {
                self.read_path(caller, path, flags)?.pin_file(flags & libc::AT_SYMLINK_NOFOLLOW == 0)?
            }
        };
        let is_allowed = is_anonymous(&file.path)
            || match self.decide_access(caller, FileAccess::Write, &file.path, &file.path)? {
                Decision::Covered | Decision::Uncovered => true,
                // Every cell may write to `/dev/null`, and none may change it.
                Decision::Implicit => !file.metadata.file_type().is_char_device(),
                Decision::Denied => false,
            };
        if !is_allowed {
            return Err(Errno::EACCES);
        }
        apply_change(caller, &file.get_magic_link(), change).map(|()| Reply::SUCCESS)
    }

    pub(super) fn add_watch(
        &self,
        caller: &Caller,
        inotify: RawFd,
        path: PathArgument,
        mask: u32,
    ) -> nix::Result<Reply> {
        let file = self.read_path(caller, path, 0)?.pin_file(mask & libc::IN_DONT_FOLLOW == 0)?;
        if self.decide_access(caller, FileAccess::Read, &file.path, &file.path)? == Decision::Denied {
            return Err(Errno::EACCES);
        }
        if !self.can_copy_descriptors {
            return Ok(Reply::Continue);
        }
        let inotify = caller.copy_descriptor(inotify)?;
        let watch = sys::add_watch(inotify.as_fd(), &file.get_magic_link(), mask & !libc::IN_DONT_FOLLOW)?;
        Ok(Reply::Value(watch.into()))
    }
}

/// Whether `path` is the kernel's name for a file that is in no directory.
fn is_anonymous(path: &Path) -> bool {
    ["pipe:", "socket:", "/memfd:"].iter().any(|prefix| path.as_os_str().as_bytes().starts_with(prefix.as_bytes()))
}

fn apply_change(caller: &Caller, path: &Path, change: MetadataChange) -> nix::Result<()> {
    use MetadataChange::{MicrosecondTimes, NanosecondTimes, SecondTimes};
    let to_time = |seconds: u64, nanoseconds: u64| TimeSpec::new(seconds as i64, nanoseconds as i64);
    let set_times = |accessed: TimeSpec, modified: TimeSpec| {
        utimensat(AT_FDCWD, path, &accessed, &modified, UtimensatFlags::FollowSymlink)
    };
    match change {
        MetadataChange::Mode(mode) => fs::set_permissions(path, Permissions::from_mode(mode)).map_err(to_errno),
        // An id of -1 passes through, and leaves that id unchanged.
        MetadataChange::Owner { user, group } => chown(path, Some(user), Some(group)).map_err(to_errno),
        NanosecondTimes(0) | MicrosecondTimes(0) | SecondTimes(0) => {
            set_times(TimeSpec::UTIME_NOW, TimeSpec::UTIME_NOW)
        }
        NanosecondTimes(address) => {
            let [accessed, accessed_nanoseconds, modified, modified_nanoseconds] = caller.read_words(address)?;
            set_times(to_time(accessed, accessed_nanoseconds), to_time(modified, modified_nanoseconds))
        }
        MicrosecondTimes(address) => {
            let [accessed, accessed_microseconds, modified, modified_microseconds] = caller.read_words(address)?;
            if accessed_microseconds.max(modified_microseconds) >= 1_000_000 {
                return Err(Errno::EINVAL);
            }
            set_times(to_time(accessed, accessed_microseconds * 1000), to_time(modified, modified_microseconds * 1000))
        }
        SecondTimes(address) => {
            let [accessed, modified] = caller.read_words(address)?;
            set_times(to_time(accessed, 0), to_time(modified, 0))
        }
        MetadataChange::SetXattr { name, value, flags } => set_xattr(caller, path, name, value, flags),
        MetadataChange::SetXattrIndirect { name, arguments } => {
            let [address, length_and_flags] = caller.read_words(arguments)?;
            let value = Buffer { address, length: length_and_flags as u32 as usize };
            set_xattr(caller, path, name, value, (length_and_flags >> 32) as i32)
        }
        MetadataChange::RemoveXattr { name } => sys::remove_xattr(path, &caller.read_string(name)?),
    }
}

fn set_xattr(caller: &Caller, path: &Path, name: u64, value: Buffer, flags: i32) -> nix::Result<()> {
    if value.length > MAX_XATTR_SIZE {
        return Err(Errno::E2BIG);
    }
    sys::set_xattr(path, &caller.read_string(name)?, &caller.read_bytes(value.address, value.length)?, flags)
}
