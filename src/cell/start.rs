//! How a process becomes a cell: it leaves the template, reads its spec, and confines itself.

use std::borrow::Cow;
use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::process::CommandExt;
use std::process::Command;

use arc_swap::ArcSwap;
use nix::sys::prctl;
use nix::sys::signal::{SigSet, Signal};
use nix::unistd::{Pid, dup2_stderr, dup2_stdin, dup2_stdout, setsid};

use super::events::Inbox;
use super::isolate::{Isolate, Threads};
use super::link::Link;
use super::loader::{Modules, SealedFile, open_sealed_file};
use super::{CELL, Cell, THREADED_FLAG, events, template};
use crate::confine::{self, pages, raw, reaper};
use crate::grants::kernel::FileAccess;
use crate::protocol::OWN_PROGRAM;
use crate::protocol::spec::Spec;
use crate::transport::control;
use crate::transport::stream::Transport;

/// Runs in a new fork of the template.
pub(super) fn forked(
    isolate: &'static mut Isolate,
    template: Pid,
    descriptors: Vec<OwnedFd>,
    threaded: bool,
    data_size: usize,
) -> io::Result<()> {
    let [channel, output] = <[OwnedFd; 2]>::try_from(descriptors)
        .map_err(|_| io::Error::other("the fork order lacks the channel or the output pipe"))?;
    setsid()?;
    prctl::set_pdeathsig(Signal::SIGKILL)?;
    if Pid::parent() != template {
        return Ok(());
    }
    SigSet::empty().thread_set_mask()?;
    dup2_stdout(&output)?;
    dup2_stderr(&output)?;
    drop(output);
    if threaded {
        return Err(Command::new(OWN_PROGRAM).arg0("plugcell").arg(THREADED_FLAG).stdin(channel).exec());
    }

    // All this is done before the spec comes, so a spare cell has already done it.
    let runtime = events::runtime()?;
    let _entered = runtime.enter();
    let (transport, mut inbox) = (accept_transport(&channel)?, Inbox::default());
    isolate.become_own()?;
    inbox.fill(&transport)?;
    if inbox.is_empty() {
        // Nobody is waiting, so this is the time to copy the pages that a load will write to.
        runtime.block_on(isolate.warm_up())?;
    }
    let spec = inbox.wait_for_spec(&transport)?;
    if spec.grants.may_run() {
        pages::share_with_forks()?;
        reaper::fork_under_reaper()?;
        isolate.become_own()?;
    }
    let cell = enter_cell(spec, transport, channel)?;
    confine::limit_memory(data_size, &cell.spec)?;
    isolate.adopt(cell)?;
    events::run(&runtime, isolate, cell, inbox)
}

/// Runs in a new copy of the program. V8's threads start after confinement, and so inherit it.
pub(super) fn threaded() -> io::Result<()> {
    let channel = template::take_stdin()?;
    let (transport, mut inbox) = (accept_transport(&channel)?, Inbox::default());
    let spec = inbox.wait_for_spec(&transport)?;
    if spec.grants.may_run() {
        reaper::fork_under_reaper()?;
    }
    let statm = File::open("/proc/self/statm")?;
    let cell = enter_cell(spec, transport, channel)?;
    let runtime = events::runtime()?;
    let _entered = runtime.enter();
    let isolate = Box::leak(Box::new(Isolate::start(Threads::Helpers)?));
    confine::limit_memory(pages::data_size(&statm)?, &cell.spec)?;
    drop(statm);
    isolate.become_own()?;
    isolate.adopt(cell)?;
    events::run(&runtime, isolate, cell, inbox)
}

/// Opens the channel, and puts the pipes that come with it, if any, on descriptors 0 and 1.
fn accept_transport(channel: &OwnedFd) -> io::Result<Transport> {
    let (transport, pipes) = Transport::accept_with_descriptors(channel.try_clone()?.into())?;
    if let [stdin, stdout] = &pipes[..] {
        dup2_stdin(stdin)?;
        dup2_stdout(stdout)?;
    }
    Ok(transport)
}

/// Confines this process as `spec` says. `channel` is a duplicate of the socket of `transport`.
fn enter_cell(spec: Spec, transport: Transport, channel: OwnedFd) -> io::Result<&'static Cell> {
    raw::set_environment(&spec.environment);
    super::system::open_memory_statistics();
    std::env::set_current_dir(&spec.working_dir)?;
    let sealed_cache = open_sealed_file(&spec);
    if let Some(confinement) = &spec.kernel {
        let mut confinement = Cow::Borrowed(confinement);
        if spec.lone {
            // Until the loader has found what the file imports, and narrows this to just that.
            confinement.to_mut().rules.files.insert((spec.root.clone(), FileAccess::Read));
        }
        let send_listener = |listener: OwnedFd| control::send(channel.as_fd(), &Pid::this().as_raw(), &[listener]);
        confine::enter(&confinement, &spec.limits, spec.audit, send_listener).map_err(|cause| {
            io::Error::other(format!("the kernel cannot confine this cell ({cause}); see --unconfined"))
        })?;
    }
    let link = Link::new(transport, spec.limits.message_size);
    Ok(install_cell(spec, link, sealed_cache))
}

/// Makes this process the cell of `spec`, for the rest of its life.
pub(super) fn install_cell(spec: Spec, link: Link, sealed_cache: Option<SealedFile>) -> &'static Cell {
    let (grants, withheld) = (ArcSwap::from_pointee(spec.grants.clone()), ArcSwap::from_pointee(spec.withheld.clone()));
    CELL.get_or_init(|| Cell { modules: Modules::new(&spec, sealed_cache), link, grants, withheld, spec })
}
