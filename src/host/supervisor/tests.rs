use std::sync::Arc;
use std::time::Duration;

use serde::Deserialize;
use serde_json::Value;
use tokio::task::JoinHandle;
use tokio::time::{Instant, sleep};

use super::fake::{FakeLauncher, Lifecycle, ONE_HOUR, Response, Workload, assert_elapsed};
use super::{Deadline, Request, Supervisor};
use crate::error::{ErrorCode, Result};
use crate::host::runtime::{CancelReason, GRACE_PERIOD, PluginRuntime, decode_small_reply};
use crate::transport::body::Plain;

const SECOND: Duration = Duration::from_secs(1);
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(30);
const IGNORES_CANCELLATION: Workload =
    Workload { cpu_time: Duration::ZERO, latency: ONE_HOUR, ignores_cancellation: true };

/// Its runtimes run the workload in a request's body, and reply with `version`.
fn create_launcher(version: &'static str) -> Arc<FakeLauncher> {
    FakeLauncher::new(move |_, body| Response::new(Workload::deserialize(body).unwrap(), Ok(Value::from(version))))
}

struct Fixture {
    supervisor: Arc<Supervisor>,
    launcher: Arc<FakeLauncher>,
}

impl Fixture {
    /// A plugin of version `v1`, which the first call starts.
    fn new(max_calls: usize) -> Self {
        let launcher = create_launcher("v1");
        let supervisor = Supervisor::new(Arc::from("fake"), launcher.clone(), None, max_calls);
        Self { supervisor: Arc::new(supervisor), launcher }
    }

    async fn start() -> Self {
        let fixture = Self::new(256);
        fixture.call().await.unwrap();
        fixture
    }

    /// The task gives the version that replied. Aborting it cancels the call.
    fn spawn_call(&self, workload: Workload, timeout: Duration) -> JoinHandle<Result<String>> {
        let (supervisor, deadline) = (Arc::clone(&self.supervisor), Deadline::after(timeout));
        tokio::spawn(async move {
            let body = Box::new(Plain(workload));
            let request = Request {
                method: "call",
                body,
                activity: &"the call",
                deadline,
                timeout,
                on_progress: None,
                mcp: None,
            };
            let reply = supervisor.call(request).await;
            reply.and_then(|frame| decode_small_reply::<String>("fake", &frame))
        })
    }

    /// Returns once the call has reached the runtime.
    async fn begin_call(&self, latency: Duration) -> JoinHandle<Result<String>> {
        let call = self.spawn_call(Workload::from_latency(latency), DEFAULT_TIMEOUT);
        sleep(Duration::from_millis(1)).await;
        call
    }

    async fn call(&self) -> Result<String> {
        self.spawn_call(Workload::default(), DEFAULT_TIMEOUT).await.unwrap()
    }

    /// Reloads during 100 overlapping calls, which must all succeed. Gives the versions that replied, in order.
    async fn reload_under_load(&self, launcher: Arc<FakeLauncher>) -> (Result<()>, Vec<String>) {
        let reload = async {
            sleep(Duration::from_millis(205)).await;
            self.supervisor.replace(launcher).await
        };
        let load = async {
            let (mut calls, mut versions) = (Vec::new(), Vec::new());
            for _ in 0..100 {
                calls.push(self.spawn_call(Workload::from_latency(Duration::from_millis(50)), DEFAULT_TIMEOUT));
                sleep(Duration::from_millis(10)).await;
            }
            for call in calls {
                versions.push(call.await.unwrap().unwrap());
            }
            versions.dedup();
            versions
        };
        tokio::join!(reload, load)
    }

    /// Offers 200 calls a second to a plugin that can finish 100 calls of `workload` a second.
    async fn assert_goodput_under_overload(&self, workload: Workload) {
        const DURATION: Duration = Duration::from_secs(20);
        const CAPACITY: usize = 2000;
        let (end, mut calls) = (Instant::now() + DURATION, Vec::new());
        while Instant::now() < end {
            let (start, call) = (Instant::now(), self.spawn_call(workload, SECOND));
            calls.push(tokio::spawn(async move { (start, call.await.unwrap(), Instant::now()) }));
            sleep(Duration::from_millis(5)).await;
        }
        let (mut success_count, mut shed_count) = (0, 0);
        for call in calls {
            match call.await.unwrap() {
                (_, Ok(_), finish) => success_count += usize::from(finish <= end),
                (start, Err(error), finish) => {
                    assert_eq!(error.code, ErrorCode::Unavailable, "{error}");
                    assert!(error.retry_after_ms.is_some(), "{error:?}");
                    assert!(finish - start <= SECOND / 10, "a call was shed after {:?}", finish - start);
                    shed_count += 1;
                }
            }
        }
        assert!(success_count >= CAPACITY * 9 / 10, "{success_count} calls succeeded, of a capacity of {CAPACITY}");
        assert!(shed_count >= CAPACITY * 9 / 10, "only {shed_count} calls were shed");
        assert_eq!(self.supervisor.get_restart_count(), 0);
    }
}

#[tokio::test(start_paused = true)]
async fn cancelling_a_call_fails_no_other_and_keeps_the_process() {
    for ignores_cancellation in [false, true] {
        let fixture = Fixture::start().await;
        let workload = Workload { ignores_cancellation, ..Workload::from_latency(5 * SECOND) };
        let cancelled = fixture.spawn_call(workload, DEFAULT_TIMEOUT);
        let running = fixture.begin_call(2 * SECOND).await;
        cancelled.abort();
        assert!(cancelled.await.unwrap_err().is_cancelled());

        let start = Instant::now();
        fixture.call().await.unwrap();
        assert_elapsed(start, Duration::ZERO);
        running.await.unwrap().unwrap();
        sleep(2 * DEFAULT_TIMEOUT).await;
        let runtime = fixture.launcher.get_runtime(0);
        assert!(runtime.is_alive());
        assert_eq!(runtime.get_statistics().cancel_reasons, [CancelReason::Cancelled]);
    }
}

#[tokio::test(start_paused = true)]
async fn cancelled_call_that_runs_past_its_timeout_replaces_the_process() {
    let fixture = Fixture::start().await;
    let cancelled = fixture.spawn_call(IGNORES_CANCELLATION, 10 * SECOND);
    sleep(SECOND).await;
    cancelled.abort();
    sleep(9 * SECOND).await;
    assert!(fixture.launcher.get_runtime(0).is_alive());
    sleep(2 * GRACE_PERIOD).await;
    assert!(!fixture.launcher.get_runtime(0).is_alive());
    fixture.call().await.unwrap();
}

#[tokio::test(start_paused = true)]
async fn timed_out_call_that_heeds_cancellation_keeps_the_process() {
    let (fixture, start) = (Fixture::start().await, Instant::now());
    let error = fixture.spawn_call(Workload::from_latency(ONE_HOUR), SECOND).await.unwrap().unwrap_err();
    assert_eq!(error.code, ErrorCode::Timeout);
    assert_elapsed(start, SECOND);
    sleep(DEFAULT_TIMEOUT).await;
    let runtime = fixture.launcher.get_runtime(0);
    assert!(runtime.is_alive());
    assert_eq!(runtime.get_statistics().cancel_reasons, [CancelReason::Timeout]);
}

#[tokio::test(start_paused = true)]
async fn overdue_call_replaces_the_process_after_other_calls_drain() {
    let fixture = Fixture::start().await;
    let running = fixture.begin_call(5 * SECOND).await;
    let error = fixture.spawn_call(IGNORES_CANCELLATION, SECOND).await.unwrap().unwrap_err();
    assert_eq!(error.code, ErrorCode::Timeout);

    fixture.call().await.unwrap();
    let (old, new) = (fixture.launcher.get_runtime(0), fixture.launcher.get_runtime(1));
    assert_eq!(new.get_statistics().request_count, 1);
    assert!(old.is_alive() && !running.is_finished());

    running.await.unwrap().unwrap();
    sleep(Duration::from_millis(1)).await;
    assert!(!old.is_alive() && new.is_alive());
    assert_eq!((old.get_statistics().deactivation_count, fixture.supervisor.get_restart_count()), (0, 1));
}

#[tokio::test(start_paused = true)]
async fn unresponsive_process_is_killed_without_draining() {
    let (fixture, start) = (Fixture::start().await, Instant::now());
    fixture.launcher.get_runtime(0).stall(ONE_HOUR);
    let (overdue, blocked) =
        (fixture.spawn_call(Workload::default(), SECOND), fixture.spawn_call(Workload::default(), DEFAULT_TIMEOUT));
    assert_eq!(overdue.await.unwrap().unwrap_err().code, ErrorCode::Timeout);
    let waiting = fixture.spawn_call(Workload::default(), DEFAULT_TIMEOUT);
    assert_eq!(blocked.await.unwrap().unwrap_err().code, ErrorCode::Crashed);
    waiting.await.unwrap().unwrap();
    assert_elapsed(start, SECOND + GRACE_PERIOD);
    assert!(!fixture.launcher.get_runtime(0).is_alive());
}

#[tokio::test(start_paused = true)]
async fn crash_fails_running_calls_and_the_next_call_restarts() {
    let fixture = Fixture::start().await;
    let running = fixture.begin_call(SECOND).await;
    fixture.launcher.get_runtime(0).crash();
    assert_eq!(running.await.unwrap().unwrap_err().code, ErrorCode::Crashed);
    sleep(SECOND).await;
    assert_eq!(fixture.launcher.list_runtimes().len(), 1);
    fixture.call().await.unwrap();
    assert_eq!(fixture.supervisor.get_restart_count(), 1);
}

#[tokio::test(start_paused = true)]
async fn call_ends_by_its_deadline_while_a_crashed_process_stores_its_writes() {
    let fixture = Fixture::new(256);
    fixture.launcher.set_lifecycle(Lifecycle { exit_latency: ONE_HOUR, ..Lifecycle::default() });
    let (start, running) = (Instant::now(), fixture.begin_call(SECOND).await);
    fixture.launcher.get_runtime(0).crash();
    running.await.unwrap().unwrap_err();
    assert!(start.elapsed() <= DEFAULT_TIMEOUT + Duration::from_millis(5), "it took {:?}", start.elapsed());
}

/// Monitoring such a request would poll its finished receiver, which panics.
#[tokio::test(start_paused = true)]
async fn call_that_has_seen_a_crash_is_not_cancelled_in_the_runtime() {
    let fixture = Fixture::new(256);
    fixture.launcher.set_lifecycle(Lifecycle { exit_latency: 10 * SECOND, ..Lifecycle::default() });
    let running = fixture.begin_call(SECOND).await;
    fixture.launcher.get_runtime(0).crash();
    sleep(SECOND).await;
    running.abort();
    sleep(SECOND).await;
    assert!(fixture.launcher.get_runtime(0).get_statistics().cancel_reasons.is_empty());
}

#[tokio::test(start_paused = true)]
async fn slow_start_counts_against_the_deadline_and_continues() {
    let (fixture, start) = (Fixture::new(256), Instant::now());
    let lifecycle = Lifecycle { spawn_latency: 2 * SECOND, activation_latency: 3 * SECOND, ..Lifecycle::default() };
    fixture.launcher.set_lifecycle(lifecycle);
    assert_eq!(fixture.spawn_call(Workload::default(), SECOND).await.unwrap().unwrap_err().code, ErrorCode::Timeout);
    assert_elapsed(start, SECOND);
    fixture.call().await.unwrap();
    assert_elapsed(start, 5 * SECOND);
    assert_eq!(fixture.launcher.get_runtime(0).get_statistics().request_count, 1);
}

#[tokio::test(start_paused = true)]
async fn backoff_doubles_up_to_its_limit_and_resets_after_a_reply() {
    let fixture = Fixture::new(256);
    fixture.launcher.set_lifecycle(Lifecycle { fails_to_activate: true, ..Lifecycle::default() });
    for expected_ms in [0, 0, 50, 100, 200, 400, 800, 1600, 3200, 5000, 5000] {
        let start = Instant::now();
        assert_eq!(fixture.call().await.unwrap_err().code, ErrorCode::LoadFailed);
        assert_elapsed(start, Duration::from_millis(expected_ms));
    }
    assert!(fixture.launcher.list_live_runtimes().is_empty());

    fixture.launcher.set_lifecycle(Lifecycle::default());
    fixture.call().await.unwrap();
    fixture.launcher.list_live_runtimes()[0].crash();
    let start = Instant::now();
    fixture.call().await.unwrap();
    assert_elapsed(start, Duration::ZERO);
}

#[tokio::test(start_paused = true)]
async fn reload_fails_no_call() {
    let (fixture, launcher) = (Fixture::start().await, create_launcher("v2"));
    launcher.set_lifecycle(Lifecycle { activation_latency: SECOND / 10, ..Lifecycle::default() });
    let (result, versions) = fixture.reload_under_load(launcher).await;
    result.unwrap();
    assert_eq!(versions, ["v1", "v2"]);
    let old = fixture.launcher.get_runtime(0);
    assert!(!old.is_alive());
    assert_eq!((old.get_statistics().deactivation_count, old.get_statistics().inactive_request_count), (1, 0));
    assert_eq!(fixture.supervisor.get_restart_count(), 0);
}

#[tokio::test(start_paused = true)]
async fn failed_reload_keeps_the_old_process_and_fails_no_call() {
    for (fails_to_spawn, running_latency) in [(true, Duration::ZERO), (false, Duration::ZERO), (false, 2 * SECOND)] {
        let (fixture, launcher) = (Fixture::start().await, create_launcher("v2"));
        launcher.set_lifecycle(Lifecycle { fails_to_spawn, fails_to_activate: true, ..Lifecycle::default() });
        let running = fixture.begin_call(running_latency).await;
        let (result, versions) = fixture.reload_under_load(Arc::clone(&launcher)).await;
        assert_eq!(result.unwrap_err().code, ErrorCode::LoadFailed);
        assert_eq!(versions, ["v1"]);
        running.await.unwrap().unwrap();
        assert!(launcher.list_live_runtimes().is_empty());
        assert_eq!(fixture.launcher.list_runtimes().len(), 1);
        assert_eq!(fixture.launcher.get_runtime(0).get_statistics().inactive_request_count, 0);
    }
}

#[tokio::test(start_paused = true)]
async fn reload_overlaps_a_long_call() {
    let fixture = Fixture::start().await;
    let (running, start) = (fixture.begin_call(10 * SECOND).await, Instant::now());
    fixture.supervisor.replace(create_launcher("v2")).await.unwrap();
    assert_eq!(fixture.call().await.unwrap(), "v2");
    assert_elapsed(start, Duration::from_millis(300));
    assert_eq!(running.await.unwrap().unwrap(), "v1");
    sleep(Duration::from_millis(1)).await;
    let old = fixture.launcher.get_runtime(0);
    assert_eq!((old.is_alive(), old.get_statistics().deactivation_count), (false, 1));
}

#[tokio::test(start_paused = true)]
async fn stop_waits_for_running_calls_only_with_drain() {
    for (drain, duration, error_code) in [(true, 2 * SECOND, None), (false, Duration::ZERO, Some(ErrorCode::Cancelled))]
    {
        let fixture = Fixture::start().await;
        let (start, running) = (Instant::now(), fixture.begin_call(2 * SECOND).await);
        fixture.supervisor.stop(drain, None).await.unwrap();
        assert_elapsed(start, duration);
        assert_eq!(running.await.unwrap().err().map(|error| error.code), error_code);
        let runtime = fixture.launcher.get_runtime(0);
        assert_eq!((runtime.is_alive(), runtime.get_statistics().deactivation_count), (false, 1));
        assert!(fixture.supervisor.is_stopped());
        assert_eq!(fixture.call().await.unwrap_err().code, ErrorCode::NotFound);
        fixture.supervisor.stop(drain, None).await.unwrap();
    }
}

#[tokio::test(start_paused = true)]
async fn stop_interrupts_a_start() {
    let (fixture, start) = (Fixture::new(256), Instant::now());
    fixture.launcher.set_lifecycle(Lifecycle { activation_latency: ONE_HOUR, ..Lifecycle::default() });
    let waiting = fixture.begin_call(Duration::ZERO).await;
    fixture.supervisor.stop(true, None).await.unwrap();
    assert_eq!(waiting.await.unwrap().unwrap_err().code, ErrorCode::NotFound);
    assert_elapsed(start, Duration::ZERO);
    assert!(!fixture.launcher.get_runtime(0).is_alive());
}

#[tokio::test(start_paused = true)]
async fn dropping_the_supervisor_ends_the_process() {
    let Fixture { supervisor, launcher } = Fixture::start().await;
    drop(supervisor);
    sleep(Duration::from_millis(1)).await;
    assert!(launcher.list_live_runtimes().is_empty());
}

#[tokio::test(start_paused = true)]
async fn overloaded_call_slots_shed_early_and_keep_goodput() {
    Fixture::new(10).assert_goodput_under_overload(Workload::from_latency(Duration::from_millis(100))).await;
}

#[tokio::test(start_paused = true)]
async fn overloaded_thread_sheds_early_and_keeps_goodput() {
    let workload = Workload { cpu_time: Duration::from_millis(10), ..Workload::default() };
    Fixture::new(256).assert_goodput_under_overload(workload).await;
}
