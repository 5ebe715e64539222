//! One page of memory that the host and a cell both map. `src/transport/stream.rs` defines its protocol.

use std::io;
use std::num::NonZeroUsize;
use std::os::fd::OwnedFd;
use std::ptr::NonNull;
use std::sync::atomic::{AtomicU8, AtomicU32, AtomicU64};

use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::mman::{MapFlags, ProtFlags, mmap, munmap};

/// One side's half of the page. Atomics alone, so that whatever the other process writes is a valid value.
#[repr(C, align(64))]
pub(crate) struct SharedBuffer {
    pub state: AtomicU64,
    /// The nanoseconds that this side has spent working, as it reports them.
    pub busy_nanos: AtomicU64,
    /// The id of the last request that this side has begun to serve.
    pub last_request_id: AtomicU32,
    /// Set after a frame was sent on the socket instead.
    pub has_socket_data: AtomicU32,
    pub bytes: [AtomicU8; 2024],
}

type SharedBuffers = [SharedBuffer; 2];
const SIZE: NonZeroUsize = NonZeroUsize::new(size_of::<SharedBuffers>()).expect("the buffers have a size");

pub(crate) struct SharedPage(NonNull<SharedBuffers>);

// SAFETY: it is only ever a shared reference to atomics.
unsafe impl Send for SharedPage {}
// SAFETY: likewise.
unsafe impl Sync for SharedPage {}

impl SharedPage {
    /// A page of zeroes, and the descriptor by which another process opens it.
    pub fn create() -> io::Result<(Self, OwnedFd)> {
        let memory = memfd_create(c"plugcell", MFdFlags::MFD_CLOEXEC | MFdFlags::MFD_ALLOW_SEALING)?;
        nix::unistd::ftruncate(&memory, SIZE.get() as libc::off_t)?;
        // If a cell could shorten it, the host's next access would be fatal.
        fcntl(&memory, FcntlArg::F_ADD_SEALS(SealFlag::F_SEAL_SHRINK | SealFlag::F_SEAL_GROW))?;
        Ok((Self::open(&memory)?, memory))
    }

    pub fn open(memory: &OwnedFd) -> io::Result<Self> {
        let access = ProtFlags::PROT_READ | ProtFlags::PROT_WRITE;
        // SAFETY: a new mapping touches no existing memory.
        Ok(Self(unsafe { mmap(None, SIZE, access, MapFlags::MAP_SHARED, memory, 0) }?.cast()))
    }
}

impl std::ops::Deref for SharedPage {
    type Target = SharedBuffers;

    fn deref(&self) -> &SharedBuffers {
        // SAFETY: the mapping is aligned, large enough, and lasts as long as `self`.
        unsafe { self.0.as_ref() }
    }
}

impl Drop for SharedPage {
    fn drop(&mut self) {
        // SAFETY: no reference into the mapping outlives `self`.
        let _ = unsafe { munmap(self.0.cast(), SIZE.get()) };
    }
}
