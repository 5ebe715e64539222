//! The thread that made a suspended call: its memory, descriptors and status.

use std::cell::OnceCell;
use std::ffi::{CStr, CString};
use std::fs::File;
use std::io;
use std::os::fd::{OwnedFd, RawFd};
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use nix::errno::Errno;
use nix::fcntl::{OFlag, open, openat};
use nix::sys::stat::Mode;
use nix::unistd::Pid;

use super::listener::Listener;
use super::{sys, to_errno};
use crate::confine::process_tree::find_field;

/// How often, in milliseconds, a task that waits checks that its caller still does.
pub(super) const LIVENESS_INTERVAL_MS: u16 = 50;

pub(super) struct Caller {
    /// The id of the notification.
    pub id: u64,
    listener: Arc<Listener>,
    /// `/proc/<tid>`. It stays this thread's directory even if the id is reused.
    proc_directory: OwnedFd,
    memory: OnceCell<nix::Result<File>>,
    status: OnceCell<nix::Result<String>>,
}

impl Caller {
    pub fn open(listener: &Arc<Listener>, notification: &libc::seccomp_notif) -> nix::Result<Self> {
        let path = format!("/proc/{}", notification.pid);
        let caller = Self {
            id: notification.id,
            listener: Arc::clone(listener),
            proc_directory: open(path.as_str(), OFlag::O_PATH | OFlag::O_CLOEXEC, Mode::empty())?,
            memory: OnceCell::new(),
            status: OnceCell::new(),
        };
        caller.check_pending().map(|()| caller)
    }

    /// Fails with `EINTR` if the thread no longer waits for the reply.
    pub fn check_pending(&self) -> nix::Result<()> {
        if self.listener.is_pending(self.id) { Ok(()) } else { Err(Errno::EINTR) }
    }

    /// The id of the thread's process.
    pub fn get_pid(&self) -> nix::Result<Pid> {
        self.get_status_field("Tgid")?.parse().map(Pid::from_raw).map_err(|_| Errno::ESRCH)
    }

    /// Whether the thread is the only one of its process.
    pub fn is_single_threaded(&self) -> bool {
        self.get_status_field("Threads") == Ok("1")
    }

    /// `mode` without the bits of the thread's umask.
    pub fn apply_umask(&self, mode: u32) -> nix::Result<Mode> {
        let umask = u32::from_str_radix(self.get_status_field("Umask")?, 8).map_err(|_| Errno::ESRCH)?;
        Ok(Mode::from_bits_truncate(mode & !umask))
    }

    /// An `O_PATH` descriptor for the file of descriptor `number`, or for the working directory with `AT_FDCWD`.
    pub fn pin_descriptor(&self, number: RawFd) -> nix::Result<OwnedFd> {
        let link = if number == libc::AT_FDCWD { "cwd".to_owned() } else { format!("fd/{number}") };
        self.open_proc_file(&link, OFlag::O_PATH).map_err(|errno| match errno {
            Errno::ENOENT => Errno::EBADF,
            other => other,
        })
    }

    /// A duplicate of descriptor `number`, which shares its open file description.
    pub fn copy_descriptor(&self, number: RawFd) -> nix::Result<OwnedFd> {
        let copy = sys::copy_descriptor(self.get_pid()?, number)?;
        self.check_pending().map(|()| copy)
    }

    /// Copies `length` bytes at `address`. The caller of this function bounds `length`.
    pub fn read_bytes(&self, address: u64, length: usize) -> nix::Result<Vec<u8>> {
        let mut bytes = vec![0; length];
        self.get_memory()?.read_exact_at(&mut bytes, address).map_err(|_| Errno::EFAULT)?;
        Ok(bytes)
    }

    /// Copies a structure of `N` 64-bit words at `address`.
    pub fn read_words<const N: usize>(&self, address: u64) -> nix::Result<[u64; N]> {
        let bytes = self.read_bytes(address, N * 8)?;
        let (words, _) = bytes.as_chunks::<8>();
        Ok(std::array::from_fn(|index| u64::from_ne_bytes(words[index])))
    }

    /// Copies the string at `address`, which may have at most `PATH_MAX` bytes with its terminator.
    pub fn read_string(&self, address: u64) -> nix::Result<CString> {
        let mut buffer = [0; libc::PATH_MAX as usize];
        // The read is short where the mapping ends.
        let length = self.get_memory()?.read_at(&mut buffer, address).map_err(|_| Errno::EFAULT)?;
        let errno = if length == buffer.len() { Errno::ENAMETOOLONG } else { Errno::EFAULT };
        CStr::from_bytes_until_nul(&buffer[..length]).map(CStr::to_owned).map_err(|_| errno)
    }

    pub fn write_bytes(&self, address: u64, bytes: &[u8]) -> nix::Result<()> {
        self.get_memory()?.write_all_at(bytes, address).map_err(|_| Errno::EFAULT)
    }

    fn get_memory(&self) -> nix::Result<&File> {
        let memory = self.memory.get_or_init(|| self.open_proc_file("mem", OFlag::O_RDWR).map(File::from));
        memory.as_ref().map_err(|errno| *errno)
    }

    fn get_status_field(&self, name: &str) -> nix::Result<&str> {
        let status = self.status.get_or_init(|| {
            let (mut file, mut bytes) = (File::from(self.open_proc_file("status", OFlag::O_RDONLY)?), Vec::new());
            io::Read::read_to_end(&mut file, &mut bytes).map_err(to_errno)?;
            // The thread chooses its own name, which need not be UTF-8.
            Ok(String::from_utf8_lossy(&bytes).into_owned())
        });
        find_field(status.as_ref().map_err(|errno| *errno)?, name).ok_or(Errno::ESRCH)
    }

    fn open_proc_file(&self, name: &str, flags: OFlag) -> nix::Result<OwnedFd> {
        openat(&self.proc_directory, name, flags | OFlag::O_CLOEXEC, Mode::empty())
    }
}
