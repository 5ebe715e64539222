//! Keeps one plugin running: admission, deadlines, restarts, reloads and unloading.
//!
//! One task owns the plugin's [state](machine). While that is `Ready` it publishes a [`Worker`],
//! which callers use directly, with no lock and no other task in between.

mod admission;
#[cfg(test)]
pub(crate) mod fake;
mod machine;
#[cfg(test)]
mod tests;
mod worker;

use std::fmt::Display;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use arc_swap::ArcSwapOption;
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use tokio::sync::{mpsc, oneshot};
use tokio::time::{Instant, timeout_at};
use tokio_util::task::AbortOnDropHandle;

use self::admission::Admission;
use self::machine::{Command, Machine};
use self::worker::{OwnedRuntime, Worker, WorkerLease};
use super::runtime::mcp::McpContext;
use super::runtime::{OnProgress, PluginRuntime, add_timeout, create_timeout_error};
use crate::error::{Error, ErrorCode, Result};
use crate::transport::body::Body;
use crate::transport::frame::Frame;

/// Creates the processes of one version of a plugin.
#[async_trait]
pub(crate) trait Launcher: Send + Sync + 'static {
    /// Starts a process, and evaluates the plugin's code in it. The supervisor activates it.
    async fn spawn(&self) -> Result<Arc<dyn PluginRuntime>>;

    /// Called when a process has been activated, before any request reaches it.
    fn publish(&self);
}

/// When a call must have ended, whatever it is waiting for.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Deadline {
    pub start: Instant,
    pub instant: Instant,
    pub timeout: Duration,
}

impl Deadline {
    pub fn after(timeout: Duration) -> Self {
        let start = Instant::now();
        Self { start, instant: add_timeout(start, timeout), timeout }
    }
}

/// One request to a plugin.
pub(crate) struct Request<'a> {
    pub method: &'a str,
    /// Dropped once it is sent, while the plugin works.
    pub body: Box<dyn Body + 'a>,
    /// What the plugin does for it, to follow "did not finish".
    pub activity: &'a (dyn Display + Sync),
    /// The caller's.
    pub deadline: Deadline,
    /// How long the plugin may take once it has the request. Only exceeding this has its process replaced.
    pub timeout: Duration,
    pub on_progress: Option<OnProgress>,
    /// Present if `method` is one of MCP.
    pub mcp: Option<McpContext>,
}

/// The last thing that a plugin's process does, after its clean-up.
pub(crate) type FinalStep = Box<dyn FnOnce(Arc<dyn PluginRuntime>) -> BoxFuture<'static, Result<()>> + Send>;

/// What the task and the callers both see.
struct SharedState {
    name: Arc<str>,
    ready: ArcSwapOption<Worker>,
    restart_count: AtomicU64,
}

/// Dropping this ends the plugin's processes at once.
pub(crate) struct Supervisor {
    shared: Arc<SharedState>,
    admission: Admission,
    commands: mpsc::UnboundedSender<Command>,
    _task: AbortOnDropHandle<()>,
}

impl Supervisor {
    /// Supervises `runtime`, which is active already. Without one, the first request starts one.
    pub fn new(
        name: Arc<str>,
        launcher: Arc<dyn Launcher>,
        runtime: Option<Arc<dyn PluginRuntime>>,
        max_calls: usize,
    ) -> Self {
        let shared = Arc::new(SharedState { name, ready: ArcSwapOption::empty(), restart_count: AtomicU64::new(0) });
        let (commands, mailbox) = mpsc::unbounded_channel();
        let machine = Machine::new(Arc::clone(&shared), launcher, mailbox);
        let task = tokio::spawn(machine.run(runtime.map(OwnedRuntime::new)));
        Self { shared, admission: Admission::new(max_calls), commands, _task: AbortOnDropHandle::new(task) }
    }

    /// The process that takes requests now, if there is one.
    pub fn get_runtime(&self) -> Option<Arc<dyn PluginRuntime>> {
        self.shared.ready.load().as_ref().map(|worker| Arc::clone(&worker.runtime)).filter(|runtime| runtime.is_alive())
    }

    /// Whether `runtime` is the process that takes requests now.
    pub fn is_serving(&self, runtime: &Arc<dyn PluginRuntime>) -> bool {
        self.shared
            .ready
            .load()
            .as_ref()
            .is_some_and(|worker| Arc::ptr_eq(&worker.runtime, runtime) && worker.is_available())
    }

    pub fn get_restart_count(&self) -> u64 {
        self.shared.restart_count.load(Relaxed)
    }

    pub fn is_stopped(&self) -> bool {
        self.commands.is_closed()
    }

    /// Sends a call of a tool or a command, if the plugin has the capacity to finish it in time.
    pub async fn call(&self, request: Request<'_>) -> Result<Frame> {
        let permit = self.admission.admit(&self.shared.name, request.deadline).await?;
        if permit.start >= request.deadline.instant {
            let error = create_timeout_error(&self.shared.name, request.activity, request.deadline.timeout);
            return Err(error.context("the call did not run"));
        }
        let lease = self.acquire_worker(&request).await?;
        self.admission.check_saturation(&self.shared.name, &lease, request.deadline)?;
        let reply = lease.request(&self.shared.name, request).await;
        permit.release(reply.is_ok());
        reply
    }

    /// Sends a request that belongs to a call which has been admitted elsewhere, such as a hook.
    pub async fn request(&self, request: Request<'_>) -> Result<Frame> {
        self.acquire_worker(&request).await?.request(&self.shared.name, request).await
    }

    /// Sends a request to a process that is starting or draining, and that waits for the request itself.
    pub async fn request_from(&self, runtime: Arc<dyn PluginRuntime>, request: Request<'_>) -> Result<Frame> {
        Arc::new(Worker::new(runtime)).lease().request(&self.shared.name, request).await
    }

    /// The process that takes requests, started if there is none.
    pub async fn start_runtime(&self, deadline: Deadline) -> Result<Arc<dyn PluginRuntime>> {
        Ok(Arc::clone(&self.wait_for_worker(deadline, &"starting up").await?.runtime))
    }

    async fn acquire_worker(&self, request: &Request<'_>) -> Result<WorkerLease> {
        let lease = match self.shared.ready.load_full().and_then(Worker::try_lease) {
            Some(lease) => lease,
            None => Box::pin(self.wait_for_worker(request.deadline, request.activity)).await?,
        };
        if lease.runtime.is_stale() {
            let refreshed = Box::pin(timeout_at(request.deadline.instant, lease.runtime.refresh())).await;
            refreshed.map_err(|_| {
                create_timeout_error(&self.shared.name, &"reading its state", request.deadline.timeout)
            })??;
        }
        Ok(lease)
    }

    async fn wait_for_worker(&self, deadline: Deadline, activity: &(dyn Display + Sync)) -> Result<WorkerLease> {
        let lease = timeout_at(deadline.instant, self.send_command(Command::Acquire)).await;
        lease.map_err(|_| {
            create_timeout_error(&self.shared.name, activity, deadline.timeout).context("while it restarted")
        })?
    }

    /// Replaces the running version with the one that `launcher` starts, or keeps it if that fails.
    pub async fn replace(&self, launcher: Arc<dyn Launcher>) -> Result<()> {
        let runtime = OwnedRuntime::new(launcher.spawn().await?);
        self.send_command(|reply| {
            Command::Replace(machine::Replacement { launcher, runtime, may_overlap: true, reply })
        })
        .await
    }

    /// Runs the plugin's clean-up and ends its processes. With `drain`, running requests finish first.
    pub async fn stop(&self, drain: bool, final_step: Option<FinalStep>) -> Result<()> {
        match self.send_command(|reply| Command::Stop(machine::StopRequest { drain, final_step, reply })).await {
            Err(error) if error.code == ErrorCode::NotFound => Ok(()),
            result => result,
        }
    }

    async fn send_command<T>(&self, create: impl FnOnce(oneshot::Sender<Result<T>>) -> Command) -> Result<T> {
        let (reply, receiver) = oneshot::channel();
        let _ = self.commands.send(create(reply));
        let unloaded =
            |_| Error::new(ErrorCode::NotFound, format!("plugin \"{}\" has been unloaded", self.shared.name));
        receiver.await.map_err(unloaded)?
    }
}
