//! The template: a process with one thread and a warm isolate, which forks cells and reaps them.
//!
//! It never runs plugin code, an async op or a timer, and never draws a random number: whatever
//! state those left behind, every cell would share.

use std::collections::HashMap;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};

use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::{SigSet, Signal, kill};
use nix::sys::signalfd::{SfdFlags, SignalFd};
use nix::sys::wait::waitpid;
use nix::unistd::{Pid, dup2_stdin, setsid};

use super::isolate::{Isolate, Threads};
use super::start;
use crate::confine::{self, pages, raw, reaper};
use crate::protocol::Exit;
use crate::transport::control::{self, CellId, Order, Report};

/// Enough for V8 to have compiled the common path of a load, and to have learnt its objects' shapes.
const WARM_UP_COUNT: usize = 4;

/// Takes the socket that came as standard input, and leaves nothing to read in its place.
pub(super) fn take_stdin() -> io::Result<OwnedFd> {
    let socket = io::stdin().as_fd().try_clone_to_owned()?;
    dup2_stdin(File::open("/dev/null")?)?;
    Ok(socket)
}

/// The running cells. For one that may run programs, the process here is its reaper.
#[derive(Default)]
struct Cells {
    ids: HashMap<Pid, CellId>,
    pids: HashMap<CellId, Pid>,
}

impl Cells {
    /// Kills cell `id`. What it started becomes this process's to kill, in [`Self::reap`].
    fn kill(&self, id: CellId) {
        if let Some(pid) = self.pids.get(&id) {
            let _ = kill(*pid, Signal::SIGKILL);
        }
    }

    /// Reaps the children that have ended, and kills the orphans that they left.
    fn reap(&mut self, host: &OwnedFd) -> io::Result<()> {
        let mut reports = Vec::new();
        while let Some((pid, exit)) = raw::find_zombie() {
            let _ = waitpid(pid, None);
            if let Some(id) = self.ids.remove(&pid) {
                self.pids.remove(&id);
                reports.push(Report::Ended { id, exit });
            }
        }
        // The end of each orphan starts another batch, which kills that orphan's own children.
        reaper::kill_children(|child| !self.ids.contains_key(&child));
        reports.iter().try_for_each(|report| control::send(host.as_fd(), report, &[]))
    }
}

/// However the template ends, its cells and their subprocesses end first.
impl Drop for Cells {
    fn drop(&mut self) {
        reaper::kill_descendants();
    }
}

/// Readies this process's memory for forking, and gives the size of its data.
fn prepare_for_fork() -> io::Result<usize> {
    pages::share_with_forks()?;
    if std::fs::read_dir("/proc/self/task")?.count() != 1 {
        return Err(io::Error::other("a thread started before plugcell::init(), which must come first in main"));
    }
    pages::fill_holes();
    pages::data_size(&File::open("/proc/self/statm")?)
}

fn warm_up(isolate: &mut Isolate, confined: bool) -> io::Result<()> {
    let runtime = tokio::runtime::Builder::new_current_thread().build()?;
    (0..WARM_UP_COUNT).try_for_each(|_| runtime.block_on(isolate.warm_up()))?;
    if confined {
        // If the kernel refuses, each cell tries for itself, and has a caller to tell.
        let _ = confine::install_common_filter();
    }
    Ok(())
}

pub(super) fn main() -> io::Result<()> {
    raw::close_inherited();
    let host = take_stdin()?;
    // Apart from the host's terminal and process group, so that it outlives the host to clean up.
    setsid()?;
    prctl::set_child_subreaper(true)?;
    prctl::set_name(c"plugcell")?;
    raw::reset_signals()?;
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    getrlimit(Resource::RLIMIT_NOFILE).and_then(|(_, hard)| setrlimit(Resource::RLIMIT_NOFILE, hard, hard))?;
    let watched = SigSet::from_iter([Signal::SIGCHLD, Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP]);
    watched.thread_block()?;
    let signals = SignalFd::with_flags(&watched, SfdFlags::SFD_CLOEXEC | SfdFlags::SFD_NONBLOCK)?;

    pages::keep_heap_together();
    // Never dropped: the host should not wait while V8 takes it apart.
    let isolate = Box::leak(Box::new(Isolate::start(Threads::None)?));
    // `None` while modules have been evaluated since the last fork.
    let mut data_size = Some(prepare_for_fork()?);
    let (template, mut cells) = (Pid::this(), Cells::default());
    loop {
        let mut ready = [host.as_fd(), signals.as_fd()].map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
        poll(&mut ready, PollTimeout::NONE)
            .or_else(|error| if error == nix::Error::EINTR { Ok(0) } else { Err(error) })?;
        let [has_order, has_signal] = ready.map(|descriptor| descriptor.any() == Some(true));
        if has_signal && let Some(signal) = signals.read_signal()? {
            if signal.ssi_signo != Signal::SIGCHLD as u32 {
                return Ok(());
            }
            cells.reap(&host)?;
        }
        if !has_order {
            continue;
        }
        let Ok((order, descriptors)) = control::receive(host.as_fd()) else { return Ok(()) };
        match order {
            Order::Kill { id } => cells.kill(id),
            Order::WarmUp { confined } => {
                warm_up(isolate, confined)?;
                data_size = data_size.map(|_| prepare_for_fork()).transpose()?;
            }
            Order::Preload { module } => {
                // A module that fails here would fail in each cell too, where there is a caller to tell.
                let _ = isolate.preload(&module);
                data_size = None;
            }
            Order::Fork { id, threaded } => {
                let data_size = match data_size {
                    Some(size) => size,
                    None => {
                        isolate.collect();
                        *data_size.insert(prepare_for_fork()?)
                    }
                };
                let report = match raw::fork() {
                    Ok(None) => {
                        // Dropping `cells` would end the others.
                        std::mem::forget(cells);
                        drop((host, signals));
                        super::finish(start::forked(isolate, template, descriptors, threaded, data_size));
                    }
                    Ok(Some(pid)) => {
                        cells.ids.insert(pid, id);
                        cells.pids.insert(id, pid);
                        Report::Started { id, pid: pid.as_raw() }
                    }
                    Err(error) => Report::Ended { id, exit: Exit::Lost(format!("cannot fork: {error}")) },
                };
                control::send(host.as_fd(), &report, &[])?;
            }
        }
    }
}
