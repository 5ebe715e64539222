//! Tells a cell's running out of memory from its crashing, which look alike from outside.

use std::ffi::c_char;

use deno_core::v8;
use nix::errno::Errno;
use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal, sigaction};

use super::raw;

/// The exit code of a cell that ran out of memory.
pub(crate) const OUT_OF_MEMORY: i32 = 211;
/// If this much more cannot be had, a fatal signal is put down to memory.
const PROBE: usize = 4 << 20;

extern "C" fn on_heap_exhausted(_location: *const c_char, _details: &v8::OomDetails) {
    raw::exit(OUT_OF_MEMORY);
}

/// Rust's allocator, ICU and the collector each end the process with a signal when they get no memory.
extern "C" fn on_fatal_signal(signal: i32) {
    let allocation_failed = signal == libc::SIGABRT && Errno::last() == Errno::ENOMEM;
    let flags = libc::MAP_PRIVATE | libc::MAP_ANONYMOUS;
    // SAFETY: a new anonymous mapping touches no existing memory, and both calls are safe in a handler.
    unsafe {
        let probe = libc::mmap(std::ptr::null_mut(), PROBE, libc::PROT_READ | libc::PROT_WRITE, flags, -1, 0);
        if allocation_failed || probe == libc::MAP_FAILED {
            raw::exit(OUT_OF_MEMORY);
        }
        libc::raise(signal);
    }
}

/// Forks inherit these handlers.
pub(crate) fn watch_signals() -> nix::Result<()> {
    let flags = SaFlags::SA_RESETHAND | SaFlags::SA_NODEFER | SaFlags::SA_ONSTACK;
    let action = SigAction::new(SigHandler::Handler(on_fatal_signal), flags, SigSet::empty());
    [Signal::SIGABRT, Signal::SIGBUS, Signal::SIGILL, Signal::SIGSEGV, Signal::SIGTRAP].into_iter().try_for_each(
        |signal| {
            // SAFETY: the handler makes only calls that are safe in one.
            unsafe { sigaction(signal, &action) }.map(drop)
        },
    )
}

pub(crate) fn watch_heap(isolate: &mut v8::Isolate) {
    isolate.set_oom_error_handler(on_heap_exhausted);
}
