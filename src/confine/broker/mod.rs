//! The syscall broker: host threads that decide the system calls that Landlock cannot express.
//!
//! A brokered cell's seccomp filter suspends those calls and notifies the broker. The broker copies
//! the arguments out of the caller, pins the files and sockets that they name, checks the copies
//! against the grants, and performs the call itself, so another thread of the caller cannot change
//! an argument after the check. It lets the kernel continue a call only where Landlock still decides
//! it, where the checked arguments are registers, or where the cell's Rust code has checked it.

mod caller;
mod cgroup;
mod child;
mod events;
mod file_policy;
mod files;
mod listener;
mod memory;
mod messages;
mod metadata;
mod names;
mod net_policy;
mod paths;
mod processes;
mod procfs;
mod protected;
mod sockets;
mod sys;
pub(super) mod syscall;

use std::os::fd::{AsFd, OwnedFd};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::{fs, io, thread};

use arc_swap::ArcSwap;
use nix::errno::Errno;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sched::{CloneFlags, unshare};
use nix::sys::eventfd::{EfdFlags, EventFd};
use nix::sys::stat::{Mode, umask};
use nix::unistd::Pid;

use self::caller::Caller;
use self::events::EventSender;
use self::file_policy::LandlockCoverage;
use self::listener::Listener;
use self::memory::MemoryMonitor;
use self::names::NameCache;
use self::processes::Subprocesses;
use self::sockets::BoundSockets;
use self::syscall::Syscall;
use super::raw;
use crate::grants::kernel::KernelRules;
use crate::grants::{Grants, Permission};
use crate::limits::Limits;

/// How many of one cell's calls may block in the broker at once. A further one fails with `EAGAIN`.
const MAX_BLOCKING_CALLS: usize = 128;
const THREAD_STACK_SIZE: usize = 512 << 10;

/// What the broker knows about its cell.
pub(crate) struct BrokerConfig {
    /// The process that runs the plugin's JavaScript.
    pub cell_pid: i32,
    /// The grants that `rules` were made from.
    pub grants: Grants,
    pub rules: KernelRules,
    /// The Landlock version that confines the cell.
    pub abi: i32,
    pub limits: Limits,
    /// The plugin's temp directory, which receives the cell's `/dev/shm` files.
    pub temp_directory: PathBuf,
    /// The host's proxy variables.
    pub proxy: Vec<(String, String)>,
    /// The spec of a script that `process.execPath` runs, as JSON, if the cell may start one.
    pub child_spec: Option<String>,
    /// Whether to report allowed accesses as well as denials.
    pub audit: bool,
}

/// What the broker reports to the host.
#[derive(Debug, Eq, PartialEq)]
pub(crate) enum BrokerEvent {
    /// An access for the audit trail.
    Access { permission: Permission, allowed: bool },
    /// A fork failed because `limits.subprocesses` processes exist.
    SubprocessLimit,
    /// The cell and its subprocesses together exceed `limits.memory`. The host must kill the cell.
    MemoryLimit,
}

/// The handle of one cell's broker. Dropping it ends the broker's threads.
pub(crate) struct SyscallBroker(Arc<Broker>);

impl SyscallBroker {
    /// Starts a thread that answers the notifications on `listener`, the cell's seccomp listener.
    ///
    /// `on_event` runs outside any async runtime, and the call that caused the event waits for it.
    pub fn start(
        listener: OwnedFd,
        config: BrokerConfig,
        on_event: Box<dyn Fn(BrokerEvent) + Send + Sync>,
    ) -> io::Result<Self> {
        let cell = Pid::from_raw(config.cell_pid);
        let broker = Arc::new(Broker {
            listener: Arc::new(Listener::new(listener)),
            stop_event: EventFd::from_flags(EfdFlags::EFD_CLOEXEC)?,
            grants: ArcSwap::from_pointee(config.grants.clone()),
            landlock: LandlockCoverage::new(&config.rules),
            subprocesses: Subprocesses::new(cell, config.rules.subprocesses.then_some(config.limits.subprocesses))?,
            names: NameCache::default(),
            bound_sockets: BoundSockets::default(),
            can_copy_descriptors: sys::copy_descriptor(cell, libc::STDIN_FILENO).is_ok(),
            shm_directory: config.temp_directory.join(format!("shm-{cell}")),
            blocking_call_count: AtomicUsize::new(0),
            events: EventSender::start(on_event)?,
            config,
        });
        let handle = Self(Arc::clone(&broker));
        spawn_thread(move || broker.run())?;
        Ok(handle)
    }

    /// Replaces the grants with narrower ones. If a file or run grant shrank, this also kills the
    /// running subprocesses, whose Landlock rules and open files cannot be narrowed.
    pub fn narrow_grants(&self, grants: Grants) {
        let grants = Arc::new(grants);
        let previous = self.0.grants.swap(Arc::clone(&grants));
        let mut changes = previous.allow.difference(&grants.allow).chain(grants.deny.difference(&previous.deny));
        let is_kernel_enforced = |rule: &Permission| rule.path().is_some() || matches!(rule, Permission::Run(_));
        if self.0.config.rules.subprocesses && changes.any(is_kernel_enforced) {
            self.0.subprocesses.kill_all();
        }
    }
}

impl Drop for SyscallBroker {
    fn drop(&mut self) {
        self.0.listener.close();
        let _ = self.0.stop_event.write(1);
    }
}

/// The part of a call that may block, and so runs on a thread of its own.
type BlockingTask = Box<dyn FnOnce(&Broker, &Caller) -> nix::Result<Reply> + Send>;

/// How a call ends, unless it fails.
enum Reply {
    /// The kernel runs the call as the caller made it.
    Continue,
    /// The broker has performed the call, which returns this value.
    Value(i64),
    /// The call returns a new descriptor for this open file.
    Descriptor { file: OwnedFd, close_on_exec: bool },
    /// The task gives the reply.
    Deferred(BlockingTask),
}

impl Reply {
    const SUCCESS: Self = Self::Value(0);

    fn defer(task: impl FnOnce(&Broker, &Caller) -> nix::Result<Self> + Send + 'static) -> Self {
        Self::Deferred(Box::new(task))
    }
}

/// The state that the threads of one cell's broker share.
struct Broker {
    config: BrokerConfig,
    events: EventSender,
    listener: Arc<Listener>,
    stop_event: EventFd,
    /// `config.grants`, less what has been revoked since.
    grants: ArcSwap<Grants>,
    landlock: LandlockCoverage,
    subprocesses: Subprocesses,
    names: NameCache,
    bound_sockets: BoundSockets,
    /// Whether `pidfd_getfd` works. Docker's default seccomp profile refuses it.
    can_copy_descriptors: bool,
    /// What the cell sees as `/dev/shm`.
    shm_directory: PathBuf,
    blocking_call_count: AtomicUsize,
}

impl Broker {
    fn run(self: Arc<Self>) {
        let mut memory = MemoryMonitor::new(&self.config);
        if let Err(error) = self.serve(&mut memory) {
            tracing::error!("the syscall broker of process {} failed: {error}", self.config.cell_pid);
            // No brokered call of the cell could return any more.
            self.subprocesses.kill_cell();
        }
        let _ = fs::remove_dir_all(&self.shm_directory);
    }

    /// Answers notifications until the handle is dropped or the cell's last process has exited.
    fn serve(self: &Arc<Self>, memory: &mut MemoryMonitor) -> io::Result<()> {
        // Capabilities belong to a thread, and the threads that it starts inherit them.
        raw::drop_capabilities()?;
        // Modes are masked with the caller's umask. Where `unshare` is refused, the host's applies too.
        if unshare(CloneFlags::CLONE_FS).is_ok() {
            umask(Mode::empty());
        }
        loop {
            let descriptors = [self.listener.as_fd(), self.stop_event.as_fd()];
            let mut ready = descriptors.map(|descriptor| PollFd::new(descriptor, PollFlags::POLLIN));
            match poll(&mut ready, PollTimeout::from(memory.get_timeout_ms())) {
                Ok(_) | Err(Errno::EINTR) => {}
                Err(errno) => return Err(errno.into()),
            }
            let [listener_events, stop_events] = ready.map(|polled| polled.revents().unwrap_or(PollFlags::empty()));
            if !stop_events.is_empty() || listener_events.contains(PollFlags::POLLHUP) {
                return Ok(());
            }
            if listener_events.contains(PollFlags::POLLIN)
                && let Some(notification) = self.listener.receive()?
            {
                match Caller::open(&self.listener, &notification) {
                    Ok(caller) => {
                        let syscall = Syscall::decode(notification.data.nr.into(), notification.data.args);
                        let result = syscall.and_then(|syscall| self.handle_syscall(&caller, syscall, memory));
                        self.send_reply(caller, result);
                    }
                    Err(errno) => self.listener.send_error(notification.id, errno),
                }
            }
            if memory.is_limit_exceeded(&self.subprocesses) {
                self.events.send(BrokerEvent::MemoryLimit);
            }
        }
    }

    fn handle_syscall(&self, caller: &Caller, syscall: Syscall, memory: &mut MemoryMonitor) -> nix::Result<Reply> {
        match syscall {
            Syscall::File(call) => self.handle_file_call(caller, call),
            Syscall::ChangeMetadata(target, change) => self.change_metadata(caller, target, change),
            Syscall::AddWatch { inotify, path, mask } => self.add_watch(caller, inotify, path, mask),
            Syscall::Socket(socket, call) => self.handle_socket_call(caller, socket, call),
            Syscall::CreateInternetSocket => {
                self.report_subprocess_access(caller, Permission::Net(None), false);
                Err(Errno::EACCES)
            }
            Syscall::Fork if self.subprocesses.try_reserve() => {
                memory.start_sampling();
                Ok(Reply::Continue)
            }
            Syscall::Fork => {
                self.events.send(BrokerEvent::SubprocessLimit);
                Err(Errno::EAGAIN)
            }
            Syscall::Signal { target } => self.subprocesses.check_signal_target(target).map(|()| Reply::Continue),
            Syscall::SetChildHandler { action } => {
                // With an invalid `action`, the kernel gives the error.
                let _ = processes::add_restart_flag(caller, action);
                Ok(Reply::Continue)
            }
        }
    }

    fn send_reply(self: &Arc<Self>, caller: Caller, result: nix::Result<Reply>) {
        match result {
            Ok(Reply::Continue) => self.listener.send_continue(caller.id),
            Ok(Reply::Value(value)) => self.listener.send_value(caller.id, value),
            Ok(Reply::Descriptor { file, close_on_exec }) => {
                self.listener.send_descriptor(caller.id, file.as_fd(), close_on_exec);
            }
            Ok(Reply::Deferred(task)) => self.spawn_blocking_task(caller, task),
            Err(errno) => self.listener.send_error(caller.id, errno),
        }
    }

    fn spawn_blocking_task(self: &Arc<Self>, caller: Caller, task: BlockingTask) {
        let (id, broker) = (caller.id, Arc::clone(self));
        let run_task = move || {
            let result = task(&broker, &caller);
            broker.blocking_call_count.fetch_sub(1, Ordering::Relaxed);
            broker.send_reply(caller, result);
        };
        let is_at_limit = self.blocking_call_count.fetch_add(1, Ordering::Relaxed) >= MAX_BLOCKING_CALLS;
        if is_at_limit || spawn_thread(run_task).is_err() {
            self.blocking_call_count.fetch_sub(1, Ordering::Relaxed);
            self.listener.send_error(id, Errno::EAGAIN);
        }
    }

    /// Whether `caller` is a thread of the cell's own process, whose Rust code checks and reports its
    /// accesses. An addon's thread looks the same, so in a cell that may load addons this is false for every caller.
    fn is_cell(&self, caller: &Caller) -> bool {
        !self.config.rules.native && caller.get_pid().is_ok_and(|pid| pid.as_raw() == self.config.cell_pid)
    }

    fn report_access(&self, permission: Permission, allowed: bool) {
        if !allowed || self.config.audit {
            self.events.send(BrokerEvent::Access { permission, allowed });
        }
    }

    fn report_subprocess_access(&self, caller: &Caller, permission: Permission, allowed: bool) {
        if (!allowed || self.config.audit) && !self.is_cell(caller) {
            self.report_access(permission, allowed);
        }
    }
}

fn spawn_thread(body: impl FnOnce() + Send + 'static) -> io::Result<()> {
    thread::Builder::new().name("syscall-broker".to_owned()).stack_size(THREAD_STACK_SIZE).spawn(body).map(drop)
}

fn to_errno(error: io::Error) -> Errno {
    error.raw_os_error().map_or(Errno::EIO, Errno::from_raw)
}
