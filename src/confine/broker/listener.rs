//! The seccomp listener: the descriptor on which a cell's suspended calls arrive and are answered.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::sync::atomic::{AtomicBool, Ordering};

use nix::errno::Errno;

/// `SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP` (Linux 6.6): switch between caller and broker on one CPU.
const SYNC_WAKE_UP: libc::c_ulong = 1;

pub(super) struct Listener {
    descriptor: OwnedFd,
    is_closed: AtomicBool,
}

impl Listener {
    pub fn new(descriptor: OwnedFd) -> Self {
        // SAFETY: this request takes its flags by value. An older kernel refuses it, and is only slower.
        unsafe { libc::ioctl(descriptor.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
        Self { descriptor, is_closed: AtomicBool::new(false) }
    }

    /// Makes every notification count as no longer pending, which ends the tasks that wait for one.
    pub fn close(&self) {
        self.is_closed.store(true, Ordering::Relaxed);
    }

    /// The next notification, or `None` if its caller was interrupted first.
    pub fn receive(&self) -> nix::Result<Option<libc::seccomp_notif>> {
        // SAFETY: the structure is all integers, the kernel requires it zeroed, and the request writes one.
        let result = unsafe {
            let mut notification: libc::seccomp_notif = std::mem::zeroed();
            self.send_request(libc::SECCOMP_IOCTL_NOTIF_RECV, &mut notification).map(|_| notification)
        };
        match result {
            Err(Errno::EINTR | Errno::ENOENT) => Ok(None),
            result => result.map(Some),
        }
    }

    /// Whether the caller of notification `id` still waits, so that its thread id has not been reused.
    pub fn is_pending(&self, mut id: u64) -> bool {
        // SAFETY: the request reads one `u64`.
        let is_valid = unsafe { self.send_request(libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut id) }.is_ok();
        is_valid && !self.is_closed.load(Ordering::Relaxed)
    }

    pub fn send_continue(&self, id: u64) {
        let flags = libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32;
        self.send_response(libc::seccomp_notif_resp { id, val: 0, error: 0, flags });
    }

    pub fn send_value(&self, id: u64, value: i64) {
        self.send_response(libc::seccomp_notif_resp { id, val: value, error: 0, flags: 0 });
    }

    pub fn send_error(&self, id: u64, errno: Errno) {
        self.send_response(libc::seccomp_notif_resp { id, val: 0, error: -(errno as i32), flags: 0 });
    }

    /// Installs a copy of `file` in the caller, and returns its number from the call.
    pub fn send_descriptor(&self, id: u64, file: BorrowedFd, close_on_exec: bool) {
        let add_descriptor = |flags: u32| {
            let newfd_flags = if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
            let mut request =
                libc::seccomp_notif_addfd { id, flags, srcfd: file.as_raw_fd() as u32, newfd: 0, newfd_flags };
            // SAFETY: the request reads one `seccomp_notif_addfd`.
            unsafe { self.send_request(libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request) }
        };
        let result = match add_descriptor(libc::SECCOMP_ADDFD_FLAG_SEND as u32) {
            // Linux 5.13 needs two steps.
            Err(Errno::EINVAL) => add_descriptor(0).map(|number| self.send_value(id, number.into())),
            result => result.map(drop),
        };
        if let Err(errno) = result {
            self.send_error(id, errno);
        }
    }

    /// Sends `response`. That fails only if the caller no longer waits.
    fn send_response(&self, mut response: libc::seccomp_notif_resp) {
        // SAFETY: the request reads one `seccomp_notif_resp`.
        let _ = unsafe { self.send_request(libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response) };
    }

    /// Makes an `ioctl`, again if a signal to the host interrupts any but the blocking one.
    ///
    /// # Safety
    ///
    /// `T` must be the type that `request` reads or writes.
    unsafe fn send_request<T>(&self, request: libc::Ioctl, argument: &mut T) -> nix::Result<i32> {
        loop {
            // SAFETY: the caller guarantees the type of `argument`.
            let result = unsafe { libc::ioctl(self.descriptor.as_raw_fd(), request, std::ptr::from_mut(argument)) };
            match Errno::result(result) {
                Err(Errno::EINTR) if request != libc::SECCOMP_IOCTL_NOTIF_RECV => {}
                result => return result,
            }
        }
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.descriptor.as_fd()
    }
}
