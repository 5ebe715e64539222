//! The brokered system calls: their numbers, and one decoded form for all variants of each.

use std::os::fd::RawFd;

use libc::{AT_EMPTY_PATH, AT_FDCWD, AT_SYMLINK_NOFOLLOW, c_long};
use nix::errno::Errno;

// The numbers that `libc` lacks on some architecture.
const SYS_RENAMEAT: c_long = if cfg!(target_arch = "x86_64") { 264 } else { 38 };
const SYS_SETXATTRAT: c_long = 463;
const SYS_REMOVEXATTRAT: c_long = 466;

/// Joins the numbers that every architecture has to those that only x86-64 has.
macro_rules! numbers {
    ($($common:expr),* ; $($legacy:ident),*) => {
        &[$($common,)* $(#[cfg(target_arch = "x86_64")] libc::$legacy,)*]
    };
}

/// The calls that open a path with flags, each with the index of the flags argument.
pub(in crate::confine) const OPEN_CALLS: &[(c_long, u32)] = &[
    (libc::SYS_openat, 2),
    #[cfg(target_arch = "x86_64")]
    (libc::SYS_open, 1),
];
/// The other calls that change files or directory entries by path.
pub(in crate::confine) const WRITE_CALLS: &[c_long] = numbers![
    libc::SYS_mkdirat, libc::SYS_mknodat, libc::SYS_unlinkat, libc::SYS_symlinkat, libc::SYS_linkat, SYS_RENAMEAT,
    libc::SYS_renameat2, libc::SYS_truncate;
    SYS_creat, SYS_mkdir, SYS_mknod, SYS_unlink, SYS_rmdir, SYS_symlink, SYS_link, SYS_rename
];
/// The calls that change or watch metadata, which Landlock does not check.
pub(in crate::confine) const METADATA_CALLS: &[c_long] = numbers![
    libc::SYS_fchmod, libc::SYS_fchmodat, libc::SYS_fchmodat2, libc::SYS_fchown, libc::SYS_fchownat,
    libc::SYS_utimensat, libc::SYS_setxattr, libc::SYS_lsetxattr, libc::SYS_fsetxattr, SYS_SETXATTRAT,
    libc::SYS_removexattr, libc::SYS_lremovexattr, libc::SYS_fremovexattr, SYS_REMOVEXATTRAT,
    libc::SYS_inotify_add_watch;
    SYS_chmod, SYS_chown, SYS_lchown, SYS_utime, SYS_utimes, SYS_futimesat
];
/// The calls besides `clone` that create a process.
pub(in crate::confine) const FORK_CALLS: &[c_long] = numbers![; SYS_fork, SYS_vfork];

/// A path in the caller's memory, and the directory descriptor that it is relative to.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct PathArgument {
    pub directory: RawFd,
    pub address: u64,
}

/// A buffer in the caller's memory.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) struct Buffer {
    pub address: u64,
    pub length: usize,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum FileCall {
    Open { path: PathArgument, flags: i32, mode: u32 },
    Truncate { path: PathArgument, length: i64 },
    MakeDirectory { path: PathArgument, mode: u32 },
    MakeNode { path: PathArgument, mode: u32 },
    Symlink { target: u64, path: PathArgument },
    Unlink { path: PathArgument, flags: i32 },
    Link { source: PathArgument, destination: PathArgument, flags: i32 },
    Rename { source: PathArgument, destination: PathArgument, flags: u32 },
}

/// The file whose metadata a call changes.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Target {
    /// A path, with its `AT_*` flags.
    Path(PathArgument, i32),
    Descriptor(RawFd),
}

/// A change of metadata. Each `u64` is an address in the caller's memory.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
#[cfg_attr(not(target_arch = "x86_64"), allow(dead_code, reason = "only x86-64 has `utime` and `utimes`"))]
pub(super) enum MetadataChange {
    Mode(u32),
    Owner {
        user: u32,
        group: u32,
    },
    /// Two `timespec`s, or null for the current time.
    NanosecondTimes(u64),
    /// Two `timeval`s, or null.
    MicrosecondTimes(u64),
    /// A `utimbuf`, or null.
    SecondTimes(u64),
    SetXattr {
        name: u64,
        value: Buffer,
        flags: i32,
    },
    /// `arguments` is a `struct xattr_args`.
    SetXattrIndirect {
        name: u64,
        arguments: u64,
    },
    RemoveXattr {
        name: u64,
    },
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum SocketCall {
    Connect { address: Buffer },
    Bind { address: Buffer },
    Listen { backlog: i32 },
    Send { messages: Messages, flags: i32 },
    ReceiveFrom,
}

/// What a call sends. Each `u64` is an address in the caller's memory.
#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Messages {
    /// `sendto`.
    Inline { data: Buffer, destination: Buffer },
    /// `sendmsg`.
    Single { header: u64 },
    /// `sendmmsg`.
    Multiple { headers: u64, count: u32 },
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(super) enum Syscall {
    File(FileCall),
    ChangeMetadata(Target, MetadataChange),
    AddWatch {
        inotify: RawFd,
        path: PathArgument,
        mask: u32,
    },
    Socket(RawFd, SocketCall),
    /// Notified only in a cell that has no grant for one.
    CreateInternetSocket,
    Fork,
    /// `target` is a process id, or a negated process group id.
    Signal {
        target: i32,
    },
    /// `action` is the address of the new `sigaction` for `SIGCHLD`.
    SetChildHandler {
        action: u64,
    },
}

impl Syscall {
    /// Decodes call `number`. One that the broker does not handle gives `ENOSYS`.
    pub fn decode(number: c_long, arguments: [u64; 6]) -> nix::Result<Self> {
        let arguments = Arguments(arguments);
        let process_call = || match number {
            _ if number == libc::SYS_clone || FORK_CALLS.contains(&number) => Some(Self::Fork),
            libc::SYS_kill | libc::SYS_tgkill => Some(Self::Signal { target: arguments.get_int(0) }),
            libc::SYS_rt_sigaction => Some(Self::SetChildHandler { action: arguments.0[1] }),
            libc::SYS_socket => Some(Self::CreateInternetSocket),
            libc::SYS_inotify_add_watch => Some(Self::AddWatch {
                inotify: arguments.get_int(0),
                path: arguments.get_path(1),
                mask: arguments.get_uint(2),
            }),
            _ => None,
        };
        decode_file_call(number, arguments)
            .map(Self::File)
            .or_else(|| {
                decode_metadata_call(number, arguments).map(|(file, change)| Self::ChangeMetadata(file, change))
            })
            .or_else(|| decode_socket_call(number, arguments).map(|call| Self::Socket(arguments.get_int(0), call)))
            .or_else(process_call)
            .ok_or(Errno::ENOSYS)
    }
}

/// The argument registers of a call. The kernel ignores the high half of an `int`, and so must this.
#[derive(Clone, Copy)]
struct Arguments([u64; 6]);

impl Arguments {
    fn get_int(self, index: usize) -> i32 {
        self.0[index] as i32
    }

    fn get_uint(self, index: usize) -> u32 {
        self.0[index] as u32
    }

    /// The path at `index`, relative to the working directory.
    fn get_path(self, index: usize) -> PathArgument {
        PathArgument { directory: AT_FDCWD, address: self.0[index] }
    }

    /// The directory descriptor at `index`, and the path after it.
    fn get_path_at(self, index: usize) -> PathArgument {
        PathArgument { directory: self.get_int(index), address: self.0[index + 1] }
    }

    /// The pointer at `index`, and the `size_t` after it.
    fn get_buffer(self, index: usize) -> Buffer {
        Buffer { address: self.0[index], length: self.0[index + 1] as usize }
    }

    /// The pointer at `index`, and the `socklen_t` after it.
    fn get_socket_address(self, index: usize) -> Buffer {
        Buffer { address: self.0[index], length: self.get_uint(index + 1) as usize }
    }
}

fn decode_file_call(number: c_long, arguments: Arguments) -> Option<FileCall> {
    use FileCall::{Link, MakeDirectory, MakeNode, Open, Rename, Symlink, Truncate, Unlink};
    let (int, uint) = (|index| arguments.get_int(index), |index| arguments.get_uint(index));
    let (path, path_at) = (|index| arguments.get_path(index), |index| arguments.get_path_at(index));
    Some(match number {
        libc::SYS_openat => Open { path: path_at(0), flags: int(2), mode: uint(3) },
        libc::SYS_truncate => Truncate { path: path(0), length: arguments.0[1] as i64 },
        libc::SYS_mkdirat => MakeDirectory { path: path_at(0), mode: uint(2) },
        libc::SYS_mknodat => MakeNode { path: path_at(0), mode: uint(2) },
        libc::SYS_symlinkat => Symlink { target: arguments.0[0], path: path_at(1) },
        libc::SYS_unlinkat => Unlink { path: path_at(0), flags: int(2) },
        libc::SYS_linkat => Link { source: path_at(0), destination: path_at(2), flags: int(4) },
        SYS_RENAMEAT => Rename { source: path_at(0), destination: path_at(2), flags: 0 },
        libc::SYS_renameat2 => Rename { source: path_at(0), destination: path_at(2), flags: uint(4) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_open => Open { path: path(0), flags: int(1), mode: uint(2) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_creat => Open { path: path(0), flags: libc::O_CREAT | libc::O_WRONLY | libc::O_TRUNC, mode: uint(1) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mkdir => MakeDirectory { path: path(0), mode: uint(1) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_mknod => MakeNode { path: path(0), mode: uint(1) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_symlink => Symlink { target: arguments.0[0], path: path(1) },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_unlink => Unlink { path: path(0), flags: 0 },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rmdir => Unlink { path: path(0), flags: libc::AT_REMOVEDIR },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_link => Link { source: path(0), destination: path(1), flags: 0 },
        #[cfg(target_arch = "x86_64")]
        libc::SYS_rename => Rename { source: path(0), destination: path(1), flags: 0 },
        _ => return None,
    })
}

fn decode_metadata_call(number: c_long, arguments: Arguments) -> Option<(Target, MetadataChange)> {
    use MetadataChange::{Mode, NanosecondTimes, Owner, RemoveXattr, SetXattr, SetXattrIndirect};
    let (words, int) = (arguments.0, |index| arguments.get_int(index));
    let (path, link) =
        (Target::Path(arguments.get_path(0), 0), Target::Path(arguments.get_path(0), AT_SYMLINK_NOFOLLOW));
    let (descriptor, path_at) = (Target::Descriptor(int(0)), |flags| Target::Path(arguments.get_path_at(0), flags));
    // The calls that set times take a null path to mean the descriptor itself.
    let nullable_path_at = |flags| if words[1] == 0 && int(0) != AT_FDCWD { descriptor } else { path_at(flags) };
    let xattr_path_at = if words[1] == 0 && int(2) & AT_EMPTY_PATH != 0 { descriptor } else { path_at(int(2)) };
    let mode = |index| Mode(arguments.get_uint(index));
    let owner = |index| Owner { user: arguments.get_uint(index), group: arguments.get_uint(index + 1) };
    let set_xattr = SetXattr { name: words[1], value: arguments.get_buffer(2), flags: int(4) };
    let remove_xattr = RemoveXattr { name: words[1] };
    Some(match number {
        libc::SYS_fchmod => (descriptor, mode(1)),
        libc::SYS_fchmodat => (path_at(0), mode(2)),
        libc::SYS_fchmodat2 => (path_at(int(3)), mode(2)),
        libc::SYS_fchown => (descriptor, owner(1)),
        libc::SYS_fchownat => (path_at(int(4)), owner(2)),
        libc::SYS_utimensat => (nullable_path_at(int(3)), NanosecondTimes(words[2])),
        libc::SYS_setxattr => (path, set_xattr),
        libc::SYS_lsetxattr => (link, set_xattr),
        libc::SYS_fsetxattr => (descriptor, set_xattr),
        SYS_SETXATTRAT => (xattr_path_at, SetXattrIndirect { name: words[3], arguments: words[4] }),
        libc::SYS_removexattr => (path, remove_xattr),
        libc::SYS_lremovexattr => (link, remove_xattr),
        libc::SYS_fremovexattr => (descriptor, remove_xattr),
        SYS_REMOVEXATTRAT => (xattr_path_at, RemoveXattr { name: words[3] }),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chmod => (path, mode(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_chown => (path, owner(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_lchown => (link, owner(1)),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utime => (path, MetadataChange::SecondTimes(words[1])),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_utimes => (path, MetadataChange::MicrosecondTimes(words[1])),
        #[cfg(target_arch = "x86_64")]
        libc::SYS_futimesat => (nullable_path_at(0), MetadataChange::MicrosecondTimes(words[2])),
        _ => return None,
    })
}

fn decode_socket_call(number: c_long, arguments: Arguments) -> Option<SocketCall> {
    let send = |messages, flags_index| SocketCall::Send { messages, flags: arguments.get_int(flags_index) };
    Some(match number {
        libc::SYS_connect => SocketCall::Connect { address: arguments.get_socket_address(1) },
        libc::SYS_bind => SocketCall::Bind { address: arguments.get_socket_address(1) },
        libc::SYS_listen => SocketCall::Listen { backlog: arguments.get_int(1) },
        libc::SYS_sendto => {
            send(Messages::Inline { data: arguments.get_buffer(1), destination: arguments.get_socket_address(4) }, 3)
        }
        libc::SYS_sendmsg => send(Messages::Single { header: arguments.0[1] }, 2),
        libc::SYS_sendmmsg => send(Messages::Multiple { headers: arguments.0[1], count: arguments.get_uint(2) }, 3),
        libc::SYS_recvfrom => SocketCall::ReceiveFrom,
        _ => return None,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_listed_call_is_decoded() {
        let open_calls = OPEN_CALLS.iter().map(|(number, _)| number);
        for number in open_calls.chain(WRITE_CALLS).chain(METADATA_CALLS).chain(FORK_CALLS) {
            assert!(Syscall::decode(*number, [1; 6]).is_ok(), "call {number}");
        }
        assert_eq!(Syscall::decode(libc::SYS_read, [0; 6]), Err(Errno::ENOSYS));
    }

    #[test]
    fn the_high_half_of_an_int_is_ignored() {
        let decoded = Syscall::decode(libc::SYS_kill, [0x7_FFFF_FFFF, 9, 0, 0, 0, 0]);
        assert_eq!(decoded, Ok(Syscall::Signal { target: -1 }));
    }

    #[test]
    fn utimensat_with_a_null_path_targets_the_descriptor() {
        let expected = Syscall::ChangeMetadata(Target::Descriptor(5), MetadataChange::NanosecondTimes(64));
        assert_eq!(Syscall::decode(libc::SYS_utimensat, [5, 0, 64, 0, 0, 0]), Ok(expected));
    }
}
