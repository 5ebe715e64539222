//! One process while it takes requests: who is using it, and what follows when one of them gives up.

use std::ops::Deref;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Relaxed, SeqCst};
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize};
use std::time::Duration;

use serde_json::Value;
use tokio::runtime::Handle;
use tokio::sync::Notify;
use tokio::time::{Instant, sleep, timeout, timeout_at};

use super::Request;
use crate::error::{Error, ErrorCode, Result};
use crate::host::runtime::{
    CancelReason, GRACE_PERIOD, PendingReply, PluginRuntime, add_timeout, create_timeout_error,
};
use crate::transport::frame::Frame;

/// How often a probe looks for other signs of life than its own reply.
const PROBE_INTERVAL: Duration = Duration::from_millis(5);

/// A runtime that ends when this is dropped.
pub(super) struct OwnedRuntime(pub Arc<dyn PluginRuntime>);

impl OwnedRuntime {
    pub fn new(runtime: Arc<dyn PluginRuntime>) -> Self {
        Self(runtime)
    }

    /// Ends it, and waits until its writes are stored.
    pub async fn finish(self) {
        let runtime = Arc::clone(&self.0);
        drop(self);
        runtime.wait().await;
    }
}

impl Drop for OwnedRuntime {
    fn drop(&mut self) {
        self.0.stop(Error::new(ErrorCode::Cancelled, "the plugin was unloaded"));
    }
}

pub(super) struct Worker {
    pub runtime: Arc<dyn PluginRuntime>,
    /// Requests whose callers still wait.
    lease_count: AtomicUsize,
    pub reply_count: AtomicU64,
    /// Abandoned requests that may have blocked the process. New requests wait while there is one.
    suspect_count: AtomicUsize,
    /// Set while the supervisor drains it.
    is_closed: AtomicBool,
    /// Set once an abandoned request has shown that the process must be replaced.
    is_faulty: AtomicBool,
    /// Notified when it becomes idle while closed, or faulty, or free of suspects.
    pub changed: Notify,
    executor: Handle,
}

impl Worker {
    pub fn new(runtime: Arc<dyn PluginRuntime>) -> Self {
        let (lease_count, reply_count, suspect_count, is_closed, is_faulty, changed) = Default::default();
        Self {
            runtime,
            lease_count,
            reply_count,
            suspect_count,
            is_closed,
            is_faulty,
            changed,
            executor: Handle::current(),
        }
    }

    pub fn lease(self: Arc<Self>) -> WorkerLease {
        self.lease_count.fetch_add(1, SeqCst);
        WorkerLease(self)
    }

    /// The lease is counted before the check, so that whoever closes the worker and then counts misses none.
    pub fn try_lease(self: Arc<Self>) -> Option<WorkerLease> {
        Some(self.lease()).filter(|lease| lease.is_available())
    }

    pub fn is_available(&self) -> bool {
        self.suspect_count.load(SeqCst) == 0
            && !self.is_closed.load(SeqCst)
            && !self.is_faulty()
            && self.runtime.is_alive()
    }

    pub fn is_faulty(&self) -> bool {
        self.is_faulty.load(SeqCst)
    }

    pub fn get_lease_count(&self) -> usize {
        self.lease_count.load(SeqCst)
    }

    pub fn set_closed(&self, is_closed: bool) {
        self.is_closed.store(is_closed, SeqCst);
    }

    /// Closes it, and waits until no caller is left and no abandoned request is undecided.
    pub async fn drain(&self) {
        self.set_closed(true);
        while self.get_lease_count() > 0 || self.suspect_count.load(SeqCst) > 0 {
            self.changed.notified().await;
        }
    }

    /// Waits until each abandoned request has settled, or has had the worker marked as faulty.
    pub async fn wait_for_suspects(&self) {
        while self.suspect_count.load(SeqCst) > 0 {
            self.changed.notified().await;
        }
    }

    /// Waits for any reply from the process, to a probe or to another request.
    async fn wait_for_response(&self) {
        let reply_count = self.reply_count.load(Relaxed);
        let mut probe = self.runtime.enqueue("ping", &Value::Null, None).ok();
        if probe.as_mut().is_some_and(|probe| self.runtime.flush(probe, false).is_some()) {
            return;
        }
        while self.reply_count.load(Relaxed) == reply_count && self.runtime.is_alive() {
            match &mut probe {
                Some(probe) => {
                    if timeout(PROBE_INTERVAL, &mut probe.receiver).await.is_ok() {
                        return;
                    }
                }
                None => sleep(PROBE_INTERVAL).await,
            }
        }
    }

    fn mark_faulty(&self) {
        self.is_faulty.store(true, SeqCst);
        self.changed.notify_one();
    }
}

/// The right to send one request to a worker.
pub(super) struct WorkerLease(Arc<Worker>);

impl Deref for WorkerLease {
    type Target = Arc<Worker>;

    fn deref(&self) -> &Arc<Worker> {
        &self.0
    }
}

impl Drop for WorkerLease {
    fn drop(&mut self) {
        if self.lease_count.fetch_sub(1, SeqCst) == 1 && self.is_closed.load(SeqCst) {
            self.changed.notify_one();
        }
    }
}

impl WorkerLease {
    /// Dropping the future cancels the request.
    pub async fn request(&self, plugin: &Arc<str>, request: Request<'_>) -> Result<Frame> {
        let Request { method, body, activity, deadline, timeout, on_progress, mcp } = request;
        let start = Instant::now();
        let pending = match mcp {
            Some(context) => self.runtime.enqueue_mcp(method, &*body, on_progress, context)?,
            None => self.runtime.enqueue(method, &*body, on_progress)?,
        };
        drop(body);
        let due = add_timeout(start, timeout);
        let mut outstanding =
            Outstanding { worker: self, plugin, pending: Some(pending), due, reason: CancelReason::Cancelled };
        let pending = outstanding.pending.as_mut().expect("it was just set");
        match pending.wait(&*self.runtime, start, due.min(deadline.instant)).await.transpose() {
            Some(reply) => {
                outstanding.pending = None;
                self.reply_count.fetch_add(reply.is_ok().into(), Relaxed);
                reply
            }
            None => {
                outstanding.reason = CancelReason::Timeout;
                Err(create_timeout_error(
                    plugin,
                    activity,
                    if due < deadline.instant { timeout } else { deadline.timeout },
                ))
            }
        }
    }
}

/// A request without its reply yet. Dropped so, it cancels the request.
struct Outstanding<'a> {
    worker: &'a Arc<Worker>,
    plugin: &'a Arc<str>,
    pending: Option<PendingReply>,
    /// When the plugin's own time for it ends.
    due: Instant,
    reason: CancelReason,
}

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        let is_unanswered = |pending: &PendingReply| pending.receiver.is_empty() && !pending.receiver.is_terminated();
        let Some(pending) = self.pending.take().filter(is_unanswered) else { return };
        self.worker.runtime.cancel(pending.id, self.reason);
        let is_overdue = self.reason == CancelReason::Timeout && self.due <= Instant::now() + GRACE_PERIOD;
        let abandoned = Abandoned { plugin: Arc::clone(self.plugin), pending, due: self.due, is_overdue };
        self.worker.executor.spawn(abandoned.monitor(Suspicion::new(self.worker)));
    }
}

/// Keeps new requests from a worker for as long as it lives.
struct Suspicion(Arc<Worker>);

impl Suspicion {
    fn new(worker: &Arc<Worker>) -> Self {
        worker.suspect_count.fetch_add(1, SeqCst);
        Self(Arc::clone(worker))
    }
}

impl Drop for Suspicion {
    fn drop(&mut self) {
        self.0.suspect_count.fetch_sub(1, SeqCst);
        self.0.changed.notify_one();
    }
}

/// A request that has been cancelled, and that the plugin may still be working on.
struct Abandoned {
    plugin: Arc<str>,
    pending: PendingReply,
    due: Instant,
    is_overdue: bool,
}

impl Abandoned {
    /// Until the request is due, it may go on: the process is only replaced if it stops responding.
    /// After that the process is replaced in any case, and killed if it does not respond.
    async fn monitor(mut self, suspicion: Suspicion) {
        let (worker, mut suspicion) = (Arc::clone(&suspicion.0), Some(suspicion));
        if !self.is_overdue {
            if timeout(GRACE_PERIOD, worker.wait_for_response()).await.is_err() {
                worker.mark_faulty();
            }
            suspicion = None;
            if timeout_at(self.due, &mut self.pending.receiver).await.is_ok() {
                return;
            }
        }
        let mut is_responsive = false;
        let probe = async {
            // A plugin that heeds its signal needs no probe.
            sleep(GRACE_PERIOD / 2).await;
            worker.wait_for_response().await;
            is_responsive = true;
            std::future::pending().await
        };
        tokio::select! {
            biased;
            _ = &mut self.pending.receiver => return,
            () = sleep(GRACE_PERIOD) => {}
            () = probe => {}
        }
        // A request that has not begun is waiting for another, which has its own deadline.
        if !is_responsive && worker.runtime.has_begun_request(self.pending.id) {
            worker.runtime.stop(create_overdue_error(&self.plugin));
        }
        worker.mark_faulty();
        drop(suspicion);
    }
}

pub(super) fn create_overdue_error(plugin: &str) -> Error {
    Error::new(
        ErrorCode::Crashed,
        format!("plugin \"{plugin}\" was stopped: a call ignored its deadline or cancellation"),
    )
}
