//! The layout of memory that makes a fork cheap. A cell pays for each page table that it inherits,
//! and for each page that it first reads or writes. All of this is advice: where the kernel
//! declines, cells are slower and no less right.

use std::fs::File;
use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;

use libc::{
    MAP_ANONYMOUS, MAP_FIXED, MAP_FIXED_NOREPLACE, MAP_NORESERVE, MAP_PRIVATE, PROT_EXEC, PROT_NONE, PROT_READ,
};
use nix::errno::Errno;
use nix::sys::resource::{UsageWho, getrusage};

const HUGE_PAGE: usize = 2 << 20;
const MADV_COLLAPSE: i32 = 25;
/// Where V8 asks for each piece of its heap, at random.
const V8_HINTS: std::ops::Range<usize> = 1 << 34..1 << 46;

/// Takes the addresses that V8 would scatter its heap over, at three page tables a piece, so that
/// the kernel puts the pieces side by side. The reservation has no memory behind it.
pub(crate) fn keep_heap_together() {
    let flags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE | MAP_FIXED_NOREPLACE;
    // SAFETY: with these flags no existing mapping is replaced.
    unsafe { libc::mmap(V8_HINTS.start as *mut _, V8_HINTS.len(), PROT_NONE, flags, -1, 0) };
}

/// Has the kernel cache this program's code in huge pages, each of which a process then maps with
/// one fault and no page table. It takes a quarter of a second, unless an earlier run has done it.
pub(crate) fn cache_program_in_huge_pages() -> io::Result<()> {
    unsafe extern "C" {
        static __executable_start: u8;
        static etext: u8;
    }
    let program = File::open(crate::protocol::OWN_PROGRAM)?;
    let length = (&raw const etext).addr() - (&raw const __executable_start).addr();
    let faults = || getrusage(UsageWho::RUSAGE_THREAD).map_or(0, |usage| usage.minor_page_faults());
    let unbacked = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
    // SAFETY: the window is new, and only mappings within it are replaced and removed.
    unsafe {
        let room = Errno::result(libc::mmap(std::ptr::null_mut(), 2 * HUGE_PAGE, PROT_NONE, unbacked, -1, 0))?;
        let window = room.map_addr(|start| start.next_multiple_of(HUGE_PAGE));
        // A page at a time, because the process cannot exit in the middle of a call.
        for offset in (0..length).step_by(HUGE_PAGE) {
            let (access, flags) = (PROT_READ | PROT_EXEC, MAP_PRIVATE | MAP_FIXED);
            libc::mmap(window, HUGE_PAGE, access, flags, program.as_raw_fd(), offset as libc::off_t);
            let before = faults();
            libc::madvise(window, HUGE_PAGE, libc::MADV_POPULATE_READ);
            // Asking disturbs every core, even for a page that is huge already.
            if faults() > before + 1 && libc::madvise(window, HUGE_PAGE, MADV_COLLAPSE) != 0 {
                break;
            }
        }
        libc::munmap(room, 2 * HUGE_PAGE);
    }
    Ok(())
}

/// V8 marks its pages as not to be inherited. This undoes that.
pub(crate) fn share_with_forks() -> io::Result<()> {
    for line in std::fs::read_to_string("/proc/self/maps")?.lines() {
        let mut bounds = line.split(['-', ' ']).map(|hex| usize::from_str_radix(hex, 16));
        if let (Some(Ok(start)), Some(Ok(end))) = (bounds.next(), bounds.next()) {
            // SAFETY: this advice changes no memory. It fails, harmlessly, on the kernel's own pages.
            unsafe { libc::madvise(start as *mut _, end - start, libc::MADV_DOFORK) };
        }
    }
    Ok(())
}

/// Takes the allocator's scattered free blocks for good. A cell that used them would copy a page for each.
pub(crate) fn fill_holes() {
    // SAFETY: it only allocates, and frees what it has just allocated.
    #[cfg(target_env = "gnu")]
    unsafe {
        for size in [16 << 10, 1100, 24] {
            let libc::mallinfo { fordblks: free, keepcost: at_the_top, .. } = libc::mallinfo();
            let top = libc::sbrk(0).addr() - at_the_top as usize;
            let mut blocks = (0..free as usize / size).map(|_| std::hint::black_box(libc::malloc(size)));
            libc::free(blocks.find(|block| block.addr() >= top).unwrap_or_default());
        }
    }
}

/// Gives freed memory back to the system.
pub(crate) fn trim_heap() {
    // SAFETY: it has no preconditions.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0);
    }
}

/// The bytes that count against `RLIMIT_DATA`, from an open `/proc/self/statm`.
pub(crate) fn data_size(statm: &File) -> io::Result<usize> {
    read_statm_field(statm, 5)
}

/// The resident set size in bytes, from an open `/proc/self/statm`.
pub(crate) fn read_resident_size(statm: &File) -> io::Result<usize> {
    read_statm_field(statm, 1)
}

fn read_statm_field(statm: &File, index: usize) -> io::Result<usize> {
    let mut buffer = [0; 128];
    let length = statm.read_at(&mut buffer, 0)?;
    let pages =
        String::from_utf8_lossy(&buffer[..length]).split(' ').nth(index).and_then(|pages| pages.parse::<usize>().ok());
    // SAFETY: it has no preconditions.
    Ok(pages.ok_or(io::ErrorKind::InvalidData)? * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as usize)
}
