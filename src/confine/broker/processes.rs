//! Counts a cell's subprocesses, and on older kernels confines their signals.

use std::io;
use std::sync::atomic::{AtomicUsize, Ordering};

use nix::errno::Errno;
use nix::sys::signal::{Signal, kill};
use nix::unistd::{Pid, getpgid};

use super::caller::Caller;
use crate::confine::process_tree;

/// The subprocesses of one cell: every descendant of its reaper but the cell itself.
pub(super) struct Subprocesses {
    pub cell: Pid,
    /// The cell's parent, which adopts its orphans.
    reaper: Pid,
    has_reaper: bool,
    limit: usize,
    /// The last count, plus the forks since.
    upper_bound: AtomicUsize,
}

impl Subprocesses {
    /// `limit` is `None` for a cell that may run no program. Its parent is the template, and it has no subprocesses.
    pub fn new(cell: Pid, limit: Option<usize>) -> io::Result<Self> {
        let reaper = process_tree::get_parent(cell).ok_or(Errno::ESRCH)?;
        Ok(Self {
            cell,
            reaper,
            has_reaper: limit.is_some(),
            limit: limit.unwrap_or(0),
            upper_bound: AtomicUsize::new(0),
        })
    }

    /// Lists the subprocesses, with those that have exited and are not yet reaped.
    pub fn list(&self) -> Vec<Pid> {
        // Once the cell is gone, the reaper's id may be another process's.
        if !self.has_reaper || process_tree::get_parent(self.cell) != Some(self.reaper) {
            return Vec::new();
        }
        process_tree::list_descendants(self.reaper).into_iter().filter(|pid| *pid != self.cell).collect()
    }

    pub fn contains(&self, pid: Pid) -> bool {
        self.has_reaper && pid != self.cell && process_tree::is_descendant(pid, self.reaper)
    }

    /// Counts one more subprocess, unless the limit is reached. Only the broker's main thread calls it.
    pub fn try_reserve(&self) -> bool {
        let mut count = self.upper_bound.load(Ordering::Relaxed);
        if count >= self.limit {
            count = self.list().len();
        }
        self.upper_bound.store(count + 1, Ordering::Relaxed);
        count < self.limit
    }

    pub fn kill_all(&self) {
        // A process may fork between the listing and the signal, so list until nothing is new.
        let mut killed = Vec::new();
        for _ in 0..self.limit {
            let remaining: Vec<Pid> = self.list().into_iter().filter(|pid| !killed.contains(pid)).collect();
            if remaining.is_empty() {
                return;
            }
            for pid in remaining {
                let _ = kill(pid, Signal::SIGKILL);
                killed.push(pid);
            }
        }
    }

    pub fn kill_cell(&self) {
        if process_tree::get_parent(self.cell) == Some(self.reaper) {
            let _ = kill(self.cell, Signal::SIGKILL);
        }
    }

    /// Checks that `target`, the first argument of `kill`, means only the cell or its subprocesses.
    ///
    /// The cell leads a session, and a process group lies within one session. So a group that has
    /// one of these processes has no others.
    pub fn check_signal_target(&self, target: i32) -> nix::Result<()> {
        let is_own = match target {
            0 => true,
            -1 => return Err(Errno::EPERM),
            1.. => process_tree::is_descendant(Pid::from_raw(target), self.reaper),
            _ => {
                let group = Pid::from_raw(target.saturating_neg());
                group == self.cell || self.list().into_iter().any(|pid| getpgid(Some(pid)) == Ok(group))
            }
        };
        // Without a signal, `kill` only tells whether the target exists.
        if is_own { Ok(()) } else { kill(Pid::from_raw(target), None).and(Err(Errno::EPERM)) }
    }
}

/// Adds `SA_RESTART` to the kernel `sigaction` at `action`.
///
/// A signal interrupts a brokered call until the broker has received it. Shells such as dash handle
/// `SIGCHLD` without `SA_RESTART`, and do not expect `fork` or `open` to fail with `EINTR`.
pub(super) fn add_restart_flag(caller: &Caller, action: u64) -> nix::Result<()> {
    let [handler, flags] = caller.read_words(action)?;
    if [libc::SIG_DFL, libc::SIG_IGN].contains(&(handler as usize)) {
        return Ok(());
    }
    caller.write_bytes(action + 8, &(flags | libc::SA_RESTART as u64).to_ne_bytes())
}
