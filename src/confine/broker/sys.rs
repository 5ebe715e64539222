//! The broker's system calls that have no safe wrapper, or none that takes raw bytes.

use std::ffi::CStr;
use std::os::fd::{AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::path::Path;

use nix::NixPath;
use nix::errno::Errno;
use nix::unistd::Pid;

/// Duplicates descriptor `number` of process `pid` into this process.
pub(super) fn copy_descriptor(pid: Pid, number: RawFd) -> nix::Result<OwnedFd> {
    // SAFETY: neither call reads memory, and each result is a new descriptor that nothing else owns.
    unsafe {
        let process = Errno::result(libc::syscall(libc::SYS_pidfd_open, pid.as_raw(), 0))?;
        let process = OwnedFd::from_raw_fd(process as RawFd);
        let copy = Errno::result(libc::syscall(libc::SYS_pidfd_getfd, process.as_raw_fd(), number, 0))?;
        Ok(OwnedFd::from_raw_fd(copy as RawFd))
    }
}

/// Whether two processes are known to share one address space, as they do during `vfork`.
pub(super) fn shares_address_space(first: Pid, second: Pid) -> bool {
    const KCMP_VM: i32 = 1;
    // SAFETY: this comparison reads no memory.
    unsafe { libc::syscall(libc::SYS_kcmp, first.as_raw(), second.as_raw(), KCMP_VM, 0_usize, 0_usize) == 0 }
}

/// Connects `socket` to `address`, the bytes of a `sockaddr`.
pub(super) fn connect(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel reads at most the length given.
    Errno::result(unsafe { libc::connect(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

/// Binds `socket` to `address`, the bytes of a `sockaddr`.
pub(super) fn bind(socket: BorrowedFd, address: &[u8]) -> nix::Result<()> {
    // SAFETY: the kernel reads at most the length given.
    Errno::result(unsafe { libc::bind(socket.as_raw_fd(), address.as_ptr().cast(), address.len() as u32) }).map(drop)
}

/// Listens on `socket`. The kernel clamps `backlog`.
pub(super) fn listen(socket: BorrowedFd, backlog: i32) -> nix::Result<()> {
    // SAFETY: it reads no memory.
    Errno::result(unsafe { libc::listen(socket.as_raw_fd(), backlog) }).map(drop)
}

/// Sends `data` with the control messages in `control`, to `address` or, if that is empty, to the peer.
pub(super) fn send_message(
    socket: BorrowedFd,
    address: &[u8],
    data: &[u8],
    control: &[u8],
    flags: i32,
) -> nix::Result<usize> {
    let to_pointer = |bytes: &[u8]| -> *mut libc::c_void {
        if bytes.is_empty() { std::ptr::null_mut() } else { bytes.as_ptr().cast_mut().cast() }
    };
    let mut vector = libc::iovec { iov_base: to_pointer(data), iov_len: data.len() };
    // SAFETY: an all-zero header is valid, and the kernel only reads the buffers, within their lengths.
    unsafe {
        let mut header: libc::msghdr = std::mem::zeroed();
        (header.msg_name, header.msg_namelen) = (to_pointer(address), address.len() as u32);
        (header.msg_iov, header.msg_iovlen) = (&raw mut vector, 1);
        (header.msg_control, header.msg_controllen) = (to_pointer(control), control.len() as _);
        Errno::result(libc::sendmsg(socket.as_raw_fd(), &raw const header, flags)).map(|length| length as usize)
    }
}

pub(super) fn set_xattr(path: &Path, name: &CStr, value: &[u8], flags: i32) -> nix::Result<()> {
    // SAFETY: both strings are terminated, and the kernel reads at most the length given of `value`.
    let set = |path: &CStr| unsafe {
        libc::setxattr(path.as_ptr(), name.as_ptr(), value.as_ptr().cast(), value.len(), flags)
    };
    Errno::result(path.with_nix_path(set)?).map(drop)
}

pub(super) fn remove_xattr(path: &Path, name: &CStr) -> nix::Result<()> {
    // SAFETY: both strings are terminated.
    Errno::result(path.with_nix_path(|path| unsafe { libc::removexattr(path.as_ptr(), name.as_ptr()) })?).map(drop)
}

pub(super) fn has_xattr(path: &Path, name: &CStr) -> bool {
    // SAFETY: both strings are terminated, and with a size of 0 the call writes nothing.
    let get_size = |path: &CStr| unsafe { libc::getxattr(path.as_ptr(), name.as_ptr(), std::ptr::null_mut(), 0) };
    path.with_nix_path(get_size).is_ok_and(|size| size >= 0)
}

/// Adds a watch on `path` to the instance `inotify`, and returns the watch descriptor.
pub(super) fn add_watch(inotify: BorrowedFd, path: &Path, mask: u32) -> nix::Result<i32> {
    // SAFETY: the string is terminated.
    let add = |path: &CStr| unsafe { libc::inotify_add_watch(inotify.as_raw_fd(), path.as_ptr(), mask) };
    Errno::result(path.with_nix_path(add)?)
}
