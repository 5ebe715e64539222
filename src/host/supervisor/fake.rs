//! A runtime and a launcher without processes, for tests on tokio's paused clock.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::sync::oneshot;
use tokio::time::{Instant, sleep_until};
use tokio_util::sync::CancellationToken;

use super::Launcher;
use crate::error::{Error, ErrorCode, Result};
use crate::host::runtime::{CancelReason, OnProgress, PendingReply, PluginRuntime};
use crate::transport::body::Body;
use crate::transport::frame::{Frame, Kind};

/// Longer than any timeout in a test.
pub(crate) const ONE_HOUR: Duration = Duration::from_secs(3600);

/// How a request uses a runtime.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub(crate) struct Workload {
    /// Time on the runtime's one thread, which requests get in order of arrival.
    pub cpu_time: Duration,
    /// Time after that, which overlaps with other requests.
    pub latency: Duration,
    pub ignores_cancellation: bool,
}

impl Workload {
    pub fn from_latency(latency: Duration) -> Self {
        Self { latency, ..Self::default() }
    }
}

/// What a runtime does for one request.
pub(crate) struct Response {
    pub workload: Workload,
    /// Polled once `workload` has finished.
    pub result: BoxFuture<'static, Result<Value>>,
    /// Called just before a successful reply is delivered, and in no other case.
    pub on_reply: Option<Box<dyn FnOnce() + Send>>,
}

impl Response {
    pub fn new(workload: Workload, result: Result<Value>) -> Self {
        Self { workload, result: Box::pin(std::future::ready(result)), on_reply: None }
    }
}

/// The plugin's code. It gets the method and the body of each request other than `ping`.
pub(crate) type Handler = Arc<dyn Fn(&str, &Value) -> Response + Send + Sync>;

/// How a runtime starts and ends.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Lifecycle {
    pub spawn_latency: Duration,
    pub activation_latency: Duration,
    /// The time from its end until its writes are stored.
    pub exit_latency: Duration,
    pub fails_to_spawn: bool,
    pub fails_to_activate: bool,
}

/// What a runtime has been asked to do.
#[derive(Clone, Debug, Default)]
pub(crate) struct Statistics {
    /// Without pings.
    pub request_count: usize,
    /// Those of them that arrived before activation or after deactivation.
    pub inactive_request_count: usize,
    pub deactivation_count: usize,
    pub cancel_reasons: Vec<CancelReason>,
}

struct RunningRequest {
    sender: oneshot::Sender<Frame>,
    /// `None` if it ignores cancellation.
    cancellation: Option<CancellationToken>,
}

struct RuntimeState {
    last_id: u32,
    requests: BTreeMap<u32, RunningRequest>,
    is_active: bool,
    stalled_until: Instant,
    busy_until: Instant,
    /// Includes the time until `busy_until`.
    scheduled_cpu_time: Duration,
    exit: Option<(Instant, Error)>,
    statistics: Statistics,
}

pub(crate) struct FakeRuntime {
    this: Weak<Self>,
    lifecycle: Lifecycle,
    handler: Handler,
    state: Mutex<RuntimeState>,
    ended: CancellationToken,
}

/// Unlike `sleep_until`, this does not yield if `instant` has been reached.
async fn wait_until(instant: Instant) {
    if instant > Instant::now() {
        sleep_until(instant).await;
    }
}

fn create_frame(id: u32, result: &Result<Value>) -> Frame {
    let (kind, json) = match result {
        Ok(value) => (Kind::Reply, serde_json::to_vec(value)),
        Err(error) => (Kind::Failure, serde_json::to_vec(error)),
    };
    Frame { kind, id, method: Bytes::new(), json: Bytes::from(json.unwrap()), texts: Vec::new() }
}

impl FakeRuntime {
    fn new(lifecycle: Lifecycle, handler: Handler) -> Arc<Self> {
        let state = Mutex::new(RuntimeState {
            last_id: 0,
            requests: BTreeMap::new(),
            is_active: false,
            stalled_until: Instant::now(),
            busy_until: Instant::now(),
            scheduled_cpu_time: Duration::ZERO,
            exit: None,
            statistics: Statistics::default(),
        });
        Arc::new_cyclic(|this| Self { this: this.clone(), lifecycle, handler, state, ended: CancellationToken::new() })
    }

    pub fn crash(&self) {
        self.stop(Error::new(ErrorCode::Crashed, "the fake runtime crashed"));
    }

    /// Withholds every reply for `duration`, including those to pings and to cancelled requests.
    pub fn stall(&self, duration: Duration) {
        self.state.lock().stalled_until = Instant::now() + duration;
    }

    pub fn get_statistics(&self) -> Statistics {
        self.state.lock().statistics.clone()
    }

    fn get_exit(&self) -> Option<(Instant, Error)> {
        self.state.lock().exit.clone()
    }

    fn check_alive(&self) -> Result<()> {
        self.get_exit().map_or(Ok(()), |(_, cause)| Err(cause))
    }

    fn get_stall_end(&self) -> Option<Instant> {
        Some(self.state.lock().stalled_until).filter(|end| *end > Instant::now())
    }

    async fn serve_request(&self, id: u32, response: Response, end: Instant, cancellation: CancellationToken) {
        let Response { result, on_reply, .. } = response;
        let result = tokio::select! {
            biased;
            () = cancellation.cancelled() => Err(Error::new(ErrorCode::Cancelled, "the request was cancelled")),
            result = async move {
                wait_until(end).await;
                result.await
            } => result,
        };
        while let Some(stall_end) = self.get_stall_end() {
            sleep_until(stall_end).await;
        }
        let Some(request) = self.state.lock().requests.remove(&id) else { return };
        if let Some(on_reply) = on_reply.filter(|_| result.is_ok()) {
            on_reply();
        }
        let _ = request.sender.send(create_frame(id, &result));
    }
}

#[async_trait]
impl PluginRuntime for FakeRuntime {
    async fn activate(&self) -> Result<()> {
        wait_until(Instant::now() + self.lifecycle.activation_latency).await;
        self.check_alive()?;
        if self.lifecycle.fails_to_activate {
            return Err(Error::new(ErrorCode::LoadFailed, "the fake runtime failed to activate"));
        }
        self.state.lock().is_active = true;
        Ok(())
    }

    async fn deactivate(&self) {
        let mut state = self.state.lock();
        state.is_active = false;
        state.statistics.deactivation_count += 1;
    }

    fn enqueue(&self, method: &str, body: &dyn Body, _on_progress: Option<OnProgress>) -> Result<PendingReply> {
        self.check_alive()?;
        let is_ping = method == "ping";
        let response = if is_ping {
            Response::new(Workload::default(), Ok(Value::Null))
        } else {
            let (mut json, mut texts) = (Vec::new(), Vec::new());
            body.write(&mut json, &mut texts);
            assert!(texts.is_empty(), "the fake runtime does not decode long strings");
            (self.handler)(method, &serde_json::from_slice::<Value>(&json).unwrap())
        };
        let Workload { cpu_time, latency, ignores_cancellation } = response.workload;
        let (sender, receiver) = oneshot::channel();
        let cancellation = CancellationToken::new();

        let mut guard = self.state.lock();
        let state = &mut *guard;
        state.statistics.request_count += usize::from(!is_ping);
        state.statistics.inactive_request_count += usize::from(!is_ping && !state.is_active);
        state.last_id += 1;
        state.busy_until = state.busy_until.max(Instant::now()) + cpu_time;
        state.scheduled_cpu_time += cpu_time;
        let (id, end) = (state.last_id, state.busy_until + latency);
        let request = RunningRequest { sender, cancellation: (!ignores_cancellation).then(|| cancellation.clone()) };
        state.requests.insert(id, request);
        drop(guard);

        let runtime = self.this.upgrade().unwrap();
        tokio::spawn(async move {
            runtime.ended.run_until_cancelled(runtime.serve_request(id, response, end, cancellation)).await;
        });
        Ok(PendingReply { id, receiver })
    }

    fn flush(&self, pending: &mut PendingReply, _is_batched: bool) -> Option<Frame> {
        pending.try_take()
    }

    fn cancel(&self, id: u32, reason: CancelReason) {
        let mut state = self.state.lock();
        state.statistics.cancel_reasons.push(reason);
        if let Some(cancellation) = state.requests.get(&id).and_then(|request| request.cancellation.as_ref()) {
            cancellation.cancel();
        }
    }

    fn stop(&self, cause: Error) {
        let mut state = self.state.lock();
        state.exit.get_or_insert((Instant::now(), cause));
        state.requests.clear();
        self.ended.cancel();
    }

    async fn wait(&self) -> Error {
        self.ended.cancelled().await;
        let (exit_time, cause) = self.get_exit().unwrap();
        wait_until(exit_time + self.lifecycle.exit_latency).await;
        cause
    }

    fn is_alive(&self) -> bool {
        !self.ended.is_cancelled()
    }

    fn get_pid(&self) -> Option<i32> {
        None
    }

    fn get_busy_time(&self) -> Duration {
        let state = self.state.lock();
        state.scheduled_cpu_time - state.busy_until.saturating_duration_since(Instant::now())
    }
}

pub(crate) struct FakeLauncher {
    handler: Handler,
    lifecycle: Mutex<Lifecycle>,
    runtimes: Mutex<Vec<Arc<FakeRuntime>>>,
}

impl FakeLauncher {
    pub fn new(handler: impl Fn(&str, &Value) -> Response + Send + Sync + 'static) -> Arc<Self> {
        Arc::new(Self { handler: Arc::new(handler), lifecycle: Mutex::default(), runtimes: Mutex::default() })
    }

    /// Applies to the runtimes that are spawned from now on.
    pub fn set_lifecycle(&self, lifecycle: Lifecycle) {
        *self.lifecycle.lock() = lifecycle;
    }

    /// Every runtime that it has spawned, oldest first.
    pub fn list_runtimes(&self) -> Vec<Arc<FakeRuntime>> {
        self.runtimes.lock().clone()
    }

    pub fn list_live_runtimes(&self) -> Vec<Arc<FakeRuntime>> {
        self.runtimes.lock().iter().filter(|runtime| runtime.is_alive()).cloned().collect()
    }

    pub fn get_runtime(&self, index: usize) -> Arc<FakeRuntime> {
        Arc::clone(&self.runtimes.lock()[index])
    }
}

#[async_trait]
impl Launcher for FakeLauncher {
    async fn spawn(&self) -> Result<Arc<dyn PluginRuntime>> {
        let lifecycle = *self.lifecycle.lock();
        wait_until(Instant::now() + lifecycle.spawn_latency).await;
        if lifecycle.fails_to_spawn {
            return Err(Error::new(ErrorCode::LoadFailed, "the fake runtime failed to spawn"));
        }
        let runtime = FakeRuntime::new(lifecycle, Arc::clone(&self.handler));
        self.runtimes.lock().push(Arc::clone(&runtime));
        let runtime: Arc<dyn PluginRuntime> = runtime;
        Ok(runtime)
    }

    fn publish(&self) {}
}

/// Asserts that `expected` has passed since `start`, within the rounding of a few timers.
#[track_caller]
pub(crate) fn assert_elapsed(start: Instant, expected: Duration) {
    let elapsed = start.elapsed();
    assert!(elapsed.abs_diff(expected) <= Duration::from_millis(5), "{elapsed:?} elapsed, expected {expected:?}");
}
