//! A running plugin as its supervisor sees it, and the implementation that runs one in a cell.

pub(crate) mod cell;
pub(crate) mod channel;
pub(crate) mod environment;
mod links;
pub(crate) mod mcp;
mod output;
pub(crate) mod pool;
pub(crate) mod template;

use std::sync::Arc;
use std::task::Poll;
use std::time::Duration;

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use tokio::runtime::{Handle, RuntimeFlavor};
use tokio::sync::oneshot;
use tokio::time::Instant;

use crate::error::{Error, ErrorCode, Result};
use crate::protocol::output::Progress;
use crate::transport::body::{self, Body};
use crate::transport::frame::{Frame, Kind};

/// How long a cancelled request has to settle, and an unresponsive runtime to respond.
pub(crate) const GRACE_PERIOD: Duration = Duration::from_millis(500);
/// A timer that fires this late shows that the host was suspended or starved.
const MAX_TIMER_DELAY: Duration = Duration::from_millis(100);

pub(crate) type OnProgress = Arc<dyn Fn(Progress) + Send + Sync>;

/// A request that has been sent.
pub(crate) struct PendingReply {
    pub id: u32,
    /// Fails once the runtime has ended.
    pub receiver: oneshot::Receiver<Frame>,
}

#[derive(Clone, Copy, Debug, Eq, PartialEq)]
pub(crate) enum CancelReason {
    Cancelled,
    Timeout,
}

/// One process that runs one version of a plugin.
#[async_trait]
pub(crate) trait PluginRuntime: Send + Sync + 'static {
    /// Runs the plugin's start-up. It may run again after [`deactivate`](Self::deactivate).
    async fn activate(&self) -> Result<()>;

    /// Runs the plugin's clean-up, and waits until its writes are stored. A failure is only logged.
    async fn deactivate(&self);

    /// Queues a request, which [`flush`](Self::flush) sends.
    fn enqueue(&self, method: &str, body: &dyn Body, on_progress: Option<OnProgress>) -> Result<PendingReply>;

    /// As [`enqueue`](Self::enqueue), for the MCP request `method`.
    fn enqueue_mcp(
        &self,
        method: &str,
        _params: &dyn Body,
        _on_progress: Option<OnProgress>,
        _context: mcp::McpContext,
    ) -> Result<PendingReply> {
        Err(Error::new(ErrorCode::Unavailable, format!("the plugin is not an MCP server, so it cannot take {method}")))
    }

    fn notify_mcp(&self, _method: &str, _params: serde_json::Value) {}

    /// When it is to be stopped, unless it gets a request before.
    fn get_idle_deadline(&self) -> Option<Instant> {
        None
    }

    /// Sends the queued requests, and gives the reply to `pending` if it comes at once.
    /// `is_batched` says that every caller on this thread has queued its request.
    fn flush(&self, pending: &mut PendingReply, is_batched: bool) -> Option<Frame>;

    /// Tells the runtime how long a reply took that [`flush`](Self::flush) did not give.
    fn record_latency(&self, _elapsed: Duration) {}

    /// Delivers the replies that have arrived and have not been read yet.
    fn read_replies(&self) {}

    /// Asks the plugin to give up a request. It still replies.
    fn cancel(&self, id: u32, reason: CancelReason);

    /// Ends the process and its subprocesses. Pending requests fail with `cause`.
    fn stop(&self, cause: Error);

    /// Waits until the process has ended and its writes are stored, and gives the cause.
    async fn wait(&self) -> Error;

    fn is_alive(&self) -> bool;

    fn get_pid(&self) -> Option<i32>;

    /// Whether the plugin's code has been given the request `id`, and so may be blocked by it.
    fn has_begun_request(&self, _id: u32) -> bool {
        true
    }

    /// The total time for which the plugin's code has occupied its one thread.
    fn get_busy_time(&self) -> Duration;

    /// Whether another process has changed the plugin's state since the runtime last read it.
    fn is_stale(&self) -> bool {
        false
    }

    /// Gives the runtime those changes.
    async fn refresh(&self) -> Result<()> {
        Ok(())
    }
}

impl PendingReply {
    /// The reply, if it has come. `try_recv` alone would spend a closed receiver, and awaiting that panics.
    pub fn try_take(&mut self) -> Option<Frame> {
        if self.receiver.is_empty() { None } else { self.receiver.try_recv().ok() }
    }

    /// Sends the request, and waits for its reply. Gives `None` at `deadline`, unless the reply has been sent by then.
    pub async fn wait(
        &mut self,
        runtime: &dyn PluginRuntime,
        start: Instant,
        deadline: Instant,
    ) -> Result<Option<Frame>> {
        let is_batched = Handle::current().runtime_flavor() == RuntimeFlavor::CurrentThread;
        if is_batched {
            yield_to_ready_tasks().await;
        }
        if let Some(frame) = runtime.flush(self, is_batched) {
            // A caller that never has to wait would never let the runtime's other tasks run.
            tokio::task::consume_budget().await;
            return Ok(Some(frame));
        }
        let mut reply = tokio::time::timeout_at(deadline, &mut self.receiver).await;
        if reply.is_err() {
            runtime.read_replies();
            // The rest of a long reply has been waiting for the host to read its start.
            let extension = if deadline.elapsed() > MAX_TIMER_DELAY { GRACE_PERIOD } else { Duration::ZERO };
            reply = match self.try_take() {
                Some(frame) => Ok(Ok(frame)),
                None if extension.is_zero() => reply,
                None => tokio::time::timeout(extension, &mut self.receiver).await,
            };
        }
        match reply {
            Ok(Ok(frame)) => {
                runtime.record_latency(start.elapsed());
                Ok(Some(frame))
            }
            // The cause is known once its writes are stored.
            Ok(Err(_)) => Err(tokio::time::timeout_at(deadline, runtime.wait())
                .await
                .unwrap_or_else(|_| Error::new(ErrorCode::Crashed, "the plugin's process ended during the call"))),
            Err(_) => Ok(None),
        }
    }
}

/// Polling blocks a runtime of one thread, so tasks that are ready add their own requests first.
/// `yield_now` would also poll for I/O, which takes longer than a small call.
async fn yield_to_ready_tasks() {
    let mut has_yielded = false;
    std::future::poll_fn(|cx| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        cx.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}

/// The instant `timeout` after `start`, or one that never comes.
pub(crate) fn add_timeout(start: Instant, timeout: Duration) -> Instant {
    const THIRTY_YEARS: Duration = Duration::from_secs(30 * 365 * 24 * 60 * 60);
    start + timeout.min(THIRTY_YEARS)
}

pub(crate) fn create_timeout_error(plugin: &str, activity: &dyn std::fmt::Display, timeout: Duration) -> Error {
    let timeout = humantime::format_duration(timeout);
    Error::new(ErrorCode::Timeout, format!("plugin \"{plugin}\" did not finish {activity} within {timeout}"))
}

/// The body of a reply as `decode` reads it, or the error that `frame` carries.
pub(crate) fn decode_reply<T>(
    plugin: &str,
    frame: &Frame,
    decode: impl FnOnce(&Frame) -> serde_json::Result<T>,
) -> Result<T> {
    let malformed = |cause| {
        Error::new(ErrorCode::PluginError, format!("plugin \"{plugin}\" gave an answer that cannot be read: {cause}"))
    };
    match frame.kind {
        Kind::Reply => decode(frame).map_err(malformed),
        _ => Err(body::decode_bounded(frame).unwrap_or_else(malformed)),
    }
}

/// As [`decode_reply`], for a reply that is not a call's result.
pub(crate) fn decode_small_reply<T: DeserializeOwned>(plugin: &str, frame: &Frame) -> Result<T> {
    decode_reply(plugin, frame, body::decode_bounded)
}
