//! The host's end of one cell: its process, its channel, and why it ended.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::{Arc, OnceLock, Weak};
use std::time::Duration;

use async_trait::async_trait;
use nix::sys::signal::Signal;
use parking_lot::Mutex;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::io::unix::AsyncFd;
use tokio::sync::SetOnce;
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;

use super::channel::{Channel, ChannelError};
use super::output::OutputReader;
use super::template::{Process, ProcessHandle, StdioPipes};
use super::{
    CancelReason, OnProgress, PendingReply, PluginRuntime, add_timeout, create_timeout_error, decode_small_reply,
};
use crate::confine::broker::{BrokerConfig, BrokerEvent, SyscallBroker};
use crate::confine::raw;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::{Grants, Permission, Permissions};
use crate::host::telemetry::{Event, PluginLogger};
use crate::limits::{Limits, format_size};
use crate::protocol::Exit;
use crate::protocol::spec::Spec;
use crate::transport::body::{Body, Plain};
use crate::transport::frame::{Frame, Kind};

/// What the host does for one cell.
#[async_trait]
pub(crate) trait CellHandler: Send + Sync + 'static {
    /// Called as each notice is read, so that notices are in order with replies.
    fn handle_notice(&self, frame: &Frame) -> Result<(), ChannelError>;

    fn record_access(&self, access: Permission, allowed: bool);

    /// Serves the cell's requests until `exited` is cancelled and its last writes are stored.
    async fn serve_requests(self: Arc<Self>, cell: Arc<Cell>, exited: &CancellationToken);

    async fn activate(&self, cell: &Cell) -> Result<()>;

    /// From now on, what the cell says of its catalog is ignored, so that its hooks stay until they are replaced.
    fn freeze_catalog(&self);

    /// Waits until the writes that the cell has sent so far are stored.
    async fn wait_for_writes(&self, cell: &Cell);

    fn is_stale(&self) -> bool;

    async fn refresh(&self, cell: Arc<Cell>) -> Result<()>;
}

pub(crate) struct Cell {
    this: Weak<Self>,
    pub channel: Channel,
    handler: Arc<dyn CellHandler>,
    logger: Arc<PluginLogger>,
    pub limits: Limits,
    process: ProcessHandle,
    stdio: Mutex<Option<StdioPipes>>,
    /// The last lines that it printed, once it has ended.
    last_output: OnceLock<String>,
    /// What it has besides the operator's grants: its own directories, and those on `PATH`.
    implicit_permissions: Permissions,
    /// With the id of the process that runs the JavaScript, which is then a child of the one that was forked.
    syscall_broker: Mutex<Option<(i32, SyscallBroker)>>,
    /// Why the host stopped it, if the host did.
    stop_cause: OnceLock<Error>,
    /// Set once it has ended, and its last writes and output have been handled.
    exit_cause: SetOnce<Error>,
    /// The time that downloads took before the plugin's code ran, which is added to the timeout of loading.
    pub download_time: tokio::sync::Mutex<Duration>,
}

impl Cell {
    /// Sends `spec` to a process of the template's, which becomes the plugin's cell.
    pub fn start(
        process: Process,
        (spec, implicit_permissions): (Spec, Permissions),
        temp_directory: std::path::PathBuf,
        logger: Arc<PluginLogger>,
        handler: Arc<dyn CellHandler>,
    ) -> io::Result<Arc<Self>> {
        let Process { transport, output, stdio, handle } = process;
        let notice_handler = Arc::clone(&handler);
        let cell = Arc::new_cyclic(|this| Self {
            this: this.clone(),
            channel: Channel::new(
                transport,
                spec.limits.message_size,
                Box::new(move |frame| notice_handler.handle_notice(frame)),
            ),
            handler,
            logger,
            limits: spec.limits.clone(),
            process: handle,
            stdio: Mutex::new(stdio),
            last_output: OnceLock::new(),
            implicit_permissions,
            syscall_broker: Mutex::default(),
            stop_cause: OnceLock::new(),
            exit_cause: SetOnce::new(),
            download_time: tokio::sync::Mutex::default(),
        });
        cell.channel.send_spec(&serde_json::to_string(&spec)?);
        let child_spec = spec.to_child_json();
        let Spec { kernel, grants, limits, proxy, audit, .. } = spec;
        let broker_config = kernel.filter(|kernel| kernel.rules.needs_broker()).map(|kernel| BrokerConfig {
            cell_pid: 0,
            grants,
            rules: kernel.rules,
            abi: kernel.abi,
            limits,
            temp_directory,
            proxy,
            child_spec,
            audit,
        });
        if broker_config.is_some() {
            cell.channel.expect_listener();
        }
        tokio::spawn(Arc::clone(&cell).run(raw::register_owned_descriptor(output)?, broker_config));
        Ok(cell)
    }

    async fn run(self: Arc<Self>, output: AsyncFd<OwnedFd>, broker_config: Option<BrokerConfig>) {
        let (mut output, exited) = (OutputReader::new(output, &self.logger), CancellationToken::new());
        let pump = async {
            if let Some(config) = broker_config {
                self.start_syscall_broker(config).await;
            }
            self.channel.pump().await
        };
        let watch = async {
            tokio::select! {
                failure = pump => if let ChannelError::Violation(what) = failure {
                    self.stop(self.create_error(ErrorCode::Crashed, format_args!("was stopped: it sent {what}")));
                },
                () = output.forward() => {}
                // A subprocess can keep the socket open after the cell has ended.
                _ = self.process.wait() => self.read_replies(),
            }
            exited.cancel();
        };
        tokio::join!(watch, Arc::clone(&self.handler).serve_requests(Arc::clone(&self), &exited));

        let cause = match self.stop_cause.get() {
            Some(cause) => cause.clone(),
            None => {
                // The process that reports the exit may be the parent of the one that closed the socket.
                let _ = tokio::time::timeout(super::GRACE_PERIOD, self.process.wait()).await;
                self.process.kill();
                let exit = self.process.wait().await;
                output.drain();
                self.explain_exit(exit, output.get_fatal_line())
            }
        };
        output.drain();
        let _ = self.last_output.set(output.take_tail());
        self.syscall_broker.lock().take();
        let _ = self.exit_cause.set(cause.clone());
        self.channel.close();
        if cause.code != ErrorCode::Cancelled {
            self.logger.sink.publish(|| Event::Crashed { plugin: self.logger.get_name().to_string(), error: cause });
        }
    }

    async fn start_syscall_broker(self: &Arc<Self>, config: BrokerConfig) {
        // A cell that cannot confine itself exits, and its output says why.
        let Ok((cell_pid, listener)) = self.channel.receive_listener().await else { return };
        let cell = Arc::downgrade(self);
        let on_event = Box::new(move |event| Self::handle_broker_event(&cell, event));
        match SyscallBroker::start(listener, BrokerConfig { cell_pid, ..config }, on_event) {
            Ok(broker) => *self.syscall_broker.lock() = Some((cell_pid, broker)),
            Err(cause) => {
                self.stop(self.create_error(ErrorCode::Unavailable, format_args!("cannot be confined: {cause}")))
            }
        }
    }

    fn handle_broker_event(cell: &Weak<Self>, event: BrokerEvent) {
        let Some(cell) = cell.upgrade() else { return };
        match event {
            BrokerEvent::Access { permission, allowed } => cell.handler.record_access(permission, allowed),
            BrokerEvent::SubprocessLimit => cell.logger.warn_within_rate(format!(
                "a subprocess did not start: {} are running, which is the limit; raise it with --max-subprocesses",
                cell.limits.subprocesses
            )),
            BrokerEvent::MemoryLimit => cell.stop(cell.explain_exit(&Exit::OutOfMemory, "")),
        }
    }

    fn create_error(&self, code: ErrorCode, predicate: impl std::fmt::Display) -> Error {
        Error::new(code, format!("plugin \"{}\" {predicate}", self.logger.get_name()))
    }

    fn explain_exit(&self, exit: &Exit, fatal_line: &str) -> Error {
        // V8 ends the process with one of these when a single object cannot grow any more.
        let too_large = ["invalid size error", "invalid table size", "memory allocation of"];
        match exit {
            Exit::Signal(_) if too_large.iter().any(|text| fatal_line.contains(text)) => {
                self.explain_exit(&Exit::OutOfMemory, "")
            }
            Exit::OutOfMemory => {
                let limit = format_size(self.limits.memory);
                self.create_error(ErrorCode::OutOfMemory, format_args!("ran out of memory: its limit is {limit}"))
                    .with_help("raise it with --max-memory")
            }
            Exit::Code(code) => self.create_error(ErrorCode::Crashed, format_args!("exited with code {code}")),
            Exit::Signal(number) => {
                let signal = Signal::try_from(*number).map_or("a signal", Signal::as_str);
                self.create_error(ErrorCode::Crashed, format_args!("was ended by {signal}"))
            }
            Exit::Lost(cause) => self.create_error(ErrorCode::Crashed, format_args!("lost its cell: {cause}")),
        }
    }

    /// Ends the cell on purpose.
    pub fn unload(&self) {
        self.stop(self.create_error(ErrorCode::Cancelled, "was unloaded"));
    }

    /// Makes the cell's own exit count as an unload, and not as a crash.
    pub fn expect_exit(&self) {
        let _ = self.stop_cause.set(self.create_error(ErrorCode::Cancelled, "was unloaded"));
    }

    pub fn take_stdio(&self) -> Option<StdioPipes> {
        self.stdio.lock().take()
    }

    pub fn get_last_output(&self) -> Option<&str> {
        self.last_output.get().map(|output| output.trim_matches('\n')).filter(|output| !output.is_empty())
    }

    pub fn send_notice(&self, method: &str, body: &dyn Body) {
        self.channel.send(Kind::Notice, 0, method, body);
    }

    /// Replaces the grants that the cell and its syscall broker check. The kernel's rules stay as they are.
    pub fn narrow_grants(&self, mut grants: Grants) {
        grants.allow.extend(self.implicit_permissions.iter().cloned());
        self.send_notice("grants", &Plain(&grants));
        self.syscall_broker.lock().iter().for_each(|(_, broker)| broker.narrow_grants(grants.clone()));
    }

    /// Runs a step of the plugin's lifecycle within its load timeout. `activity` names it in that error.
    pub async fn run_step<T: DeserializeOwned>(&self, method: &str, body: impl Body, activity: &str) -> Result<T> {
        // State has a limit of its own, and comes whole with activation.
        let mut pending = self.channel.enqueue(method, &body, None, false)?;
        drop(body);
        let (start, timeout, mut extension) = (Instant::now(), self.limits.load_timeout, Duration::ZERO);
        loop {
            if let Some(frame) = pending.wait(self, start, add_timeout(start, timeout) + extension).await? {
                let result = decode_small_reply(&self.logger.get_name(), &frame);
                return result.map_err(|error| self.logger.masker.mask_error(error));
            }
            let download_time = std::mem::take(&mut *self.download_time.lock().await);
            if download_time.is_zero() || method != "load" {
                let error = create_timeout_error(&self.logger.get_name(), &activity, timeout);
                return Err(error.with_help("allow more time with --load-timeout"));
            }
            extension += download_time;
        }
    }
}

#[async_trait]
impl PluginRuntime for Cell {
    async fn activate(&self) -> Result<()> {
        self.handler.activate(self).await
    }

    async fn deactivate(&self) {
        self.handler.freeze_catalog();
        if self.is_alive()
            && let Err(error) = self.run_step::<Value>("deactivate", &Value::Null, "cleaning up").await
        {
            self.logger.warn(format!("its clean-up failed: {error}"));
        }
        let _ = tokio::time::timeout(self.limits.load_timeout, self.handler.wait_for_writes(self)).await;
    }

    fn enqueue(&self, method: &str, body: &dyn Body, on_progress: Option<OnProgress>) -> Result<PendingReply> {
        self.channel.enqueue(method, body, on_progress, true)
    }

    fn flush(&self, pending: &mut PendingReply, is_batched: bool) -> Option<Frame> {
        self.channel.flush_and_poll(pending, is_batched)
    }

    fn record_latency(&self, elapsed: Duration) {
        self.channel.spin.learn(elapsed);
    }

    fn read_replies(&self) {
        self.channel.read_available();
    }

    fn cancel(&self, id: u32, reason: CancelReason) {
        let reason = if reason == CancelReason::Timeout { "timeout" } else { "cancelled" };
        self.channel.send(Kind::Cancel, id, "", &reason);
    }

    fn stop(&self, cause: Error) {
        let _ = self.stop_cause.set(cause);
        self.process.kill();
        self.channel.fail(ChannelError::Closed);
    }

    async fn wait(&self) -> Error {
        self.exit_cause.wait().await.clone()
    }

    fn is_alive(&self) -> bool {
        self.stop_cause.get().is_none() && !self.process.has_exited() && !self.exit_cause.initialized()
    }

    fn get_pid(&self) -> Option<i32> {
        let forked_pid = self.process.get_pid()?;
        Some(self.syscall_broker.lock().as_ref().map_or(forked_pid, |(pid, _)| *pid))
    }

    fn has_begun_request(&self, id: u32) -> bool {
        self.channel.has_begun_request(id)
    }

    fn get_busy_time(&self) -> Duration {
        self.channel.get_busy_time()
    }

    fn is_stale(&self) -> bool {
        self.handler.is_stale()
    }

    async fn refresh(&self) -> Result<()> {
        self.handler.refresh(self.this.upgrade().expect("it is borrowed from an Arc")).await
    }
}

/// A cell that no supervisor owns yet. It ends if this is dropped.
pub(crate) struct CellGuard(Option<Arc<Cell>>);

impl CellGuard {
    pub fn new(cell: Arc<Cell>) -> Self {
        Self(Some(cell))
    }

    pub fn release(mut self) -> Arc<Cell> {
        self.0.take().expect("present until it is released")
    }

    /// Ends the cell and waits for that, so that what it printed comes before whatever follows.
    pub async fn discard(self) {
        self.unload();
        self.wait().await;
    }
}

impl std::ops::Deref for CellGuard {
    type Target = Arc<Cell>;

    fn deref(&self) -> &Arc<Cell> {
        self.0.as_ref().expect("present until it is released")
    }
}

impl Drop for CellGuard {
    fn drop(&mut self) {
        self.0.iter().for_each(|cell| cell.unload());
    }
}
