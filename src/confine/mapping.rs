//! A read-only mapping of a file that lasts as long as the process.

use std::fs::File;
use std::io;
use std::num::NonZeroUsize;

use nix::sys::mman::{MapFlags, ProtFlags, mmap};

/// The mapped bytes. Pages that are not read take no memory, and the others are shared with the page cache.
#[derive(Clone, Copy)]
pub(crate) struct FileMapping(&'static [u8]);

impl FileMapping {
    /// Maps the first `length` bytes of `file`. Only a cell may call this, for a file that plugcell
    /// appends to or replaces by rename, and never overwrites.
    pub fn create(file: &File, length: usize) -> io::Result<Self> {
        let size = NonZeroUsize::new(length).ok_or(io::ErrorKind::UnexpectedEof)?;
        // SAFETY: the mapping is new and is never removed. A plugin whose subprocess overwrites or
        // truncates the file can corrupt or end only its own cells, which the kernel still confines.
        unsafe {
            let start = mmap(None, size, ProtFlags::PROT_READ, MapFlags::MAP_PRIVATE, file, 0)?;
            Ok(Self(std::slice::from_raw_parts(start.as_ptr().cast(), length)))
        }
    }

    pub fn as_bytes(self) -> &'static [u8] {
        self.0
    }

    /// Removes the pages from this process's resident set. The next read maps them again.
    pub fn release_pages(self) {
        // SAFETY: no page of a read-only mapping has been written, so their contents do not change.
        unsafe { libc::madvise(self.0.as_ptr().cast_mut().cast(), self.0.len(), libc::MADV_DONTNEED) };
    }
}
