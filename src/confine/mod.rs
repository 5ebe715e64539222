//! Forking, the kernel's confinement of a cell, and the syscall broker. All of the crate's `unsafe` code is here.

mod bpf;
pub(crate) mod broker;
pub(crate) mod fatal;
mod landlock;
pub(crate) mod locale;
pub(crate) mod mapping;
pub(crate) mod pages;
mod process_tree;
pub(crate) mod raw;
pub(crate) mod reaper;
mod seccomp;
pub(crate) mod shared;
pub(crate) mod sqlite;

use std::io;
use std::os::fd::OwnedFd;

use nix::sys::resource::{Resource, setrlimit};

pub(crate) use self::landlock::{detect_abi as landlock_abi, restrict};
pub(crate) use self::seccomp::install_common as install_common_filter;
use crate::grants::Preset;
use crate::limits::Limits;
use crate::protocol::spec::{Confinement, Spec};

/// Descriptors that a cell may have open.
const MAX_DESCRIPTORS: u64 = 4096;

/// How far the machine's count of processes and threads may grow before a cell can add none.
const MAX_ADDITIONAL_TASKS: u64 = 4096;

/// How far a cell may raise its soft `RLIMIT_DATA` for its Workers' code ranges, which are mostly not resident.
const WORKER_CODE_RANGES_SIZE: u64 = 4 << 30;

/// What each of Chromium's processes may map without using it. They inherit `RLIMIT_DATA`, and hang when they reach it.
const BROWSER_MAPPINGS_SIZE: usize = 8 << 30;

/// Confines this process, which must have one thread, and all that it will start.
///
/// With `audit`, the broker also sees what subprocesses read. If the rules need the broker,
/// `send_listener` must pass the seccomp listener to the host.
pub(crate) fn enter(
    confinement: &Confinement,
    limits: &Limits,
    audit: bool,
    send_listener: impl FnOnce(OwnedFd) -> io::Result<()> + Send,
) -> io::Result<()> {
    // A hard limit that is lower already stays.
    let _ = setrlimit(Resource::RLIMIT_NOFILE, MAX_DESCRIPTORS, MAX_DESCRIPTORS);
    if confinement.rules.runs_native_code() {
        // The broker counts processes, and this bounds their threads. The kernel counts by user, and exempts root.
        let tasks = std::fs::read_to_string("/proc/loadavg")
            .ok()
            .and_then(|text| text.split(['/', ' ']).nth(4)?.parse::<u64>().ok());
        let ceiling = tasks.map_or(u64::MAX, |tasks| tasks + MAX_ADDITIONAL_TASKS + limits.subprocesses as u64);
        let _ = setrlimit(Resource::RLIMIT_NPROC, ceiling, ceiling);
    }
    raw::drop_capabilities()?;
    restrict(confinement)?;
    seccomp::install(confinement, audit, send_listener)
}

/// Sets the ceiling that applies even within one call, to the heap, buffers and WebAssembly together.
/// `data_size` is what the process has before it loads a plugin.
pub(crate) fn limit_memory(data_size: usize, spec: &Spec) -> io::Result<()> {
    let has_browser = spec.grants.has_preset(Preset::BROWSER);
    let reserved_size = data_size + if has_browser { BROWSER_MAPPINGS_SIZE } else { 0 };
    let ceiling = reserved_size.saturating_add(get_memory_ceiling(spec.limits.memory)) as u64;
    Ok(setrlimit(Resource::RLIMIT_DATA, ceiling, ceiling.saturating_add(WORKER_CODE_RANGES_SIZE))?)
}

/// `limit`, plus what V8 needs beyond its live data: a young generation, and garbage.
fn get_memory_ceiling(limit: usize) -> usize {
    limit.saturating_add(limit / 2 + (96 << 20))
}
