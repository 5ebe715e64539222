//! The parent of a cell that may run programs. It adopts the cell's orphans, so that every subprocess
//! stays its descendant whatever session it joins, and it kills them all when the cell ends.

use std::io;

use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, setsid};

use super::{fatal, process_tree, raw};
use crate::protocol::Exit;

/// Forks this process, which must have one thread, and returns in the child. The parent becomes the
/// reaper: it runs no plugin code, and exits with the child's code or signal.
pub(crate) fn fork_under_reaper() -> io::Result<()> {
    let (reaper, signals) = (Pid::this(), SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM]));
    signals.thread_block()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_pdeathsig(Signal::SIGTERM)?;
    if let Some(cell) = raw::fork()? {
        // The host sees the end of the cell's socket only when every copy of it is closed.
        raw::close_inherited();
        let exit = wait_for_cell(cell, &signals);
        kill_descendants();
        match exit {
            Exit::Code(code) => raw::exit(code),
            Exit::Signal(signal) => raw::exit_by_signal(signal),
            Exit::OutOfMemory => raw::exit(fatal::OUT_OF_MEMORY),
            Exit::Lost(_) => raw::exit(1),
        }
    }
    setsid()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if Pid::parent() != reaper {
        return Err(io::Error::other("the cell's reaper exited before the cell started"));
    }
    Ok(signals.thread_unblock()?)
}

/// Reaps orphans until `cell` exits or `SIGTERM` arrives.
fn wait_for_cell(cell: Pid, signals: &SigSet) -> Exit {
    while signals.wait() == Ok(Signal::SIGCHLD) {
        while let Some((pid, exit)) = raw::find_zombie() {
            let _ = waitpid(pid, None);
            if pid == cell {
                return exit;
            }
        }
    }
    Exit::Signal(libc::SIGTERM)
}

/// Kills each child of this process for which `is_target` is true, and returns those children.
/// A child's id cannot be reused until this process reaps it, so no other process is hit.
pub(crate) fn kill_children(is_target: impl Fn(Pid) -> bool) -> Vec<Pid> {
    let mut children = process_tree::list_children(Pid::this());
    children.retain(|child| is_target(*child));
    for child in &children {
        let _ = kill(*child, Signal::SIGKILL);
    }
    children
}

/// Kills and reaps every descendant of this subreaper, which adopts each generation as the last one dies.
pub(crate) fn kill_descendants() {
    loop {
        let children = kill_children(|_| true);
        if children.is_empty() {
            return;
        }
        for child in children {
            let _ = waitpid(child, None);
        }
    }
}
