//! Random calls, cancellations, reloads and faults, through the real pipeline on the paused clock.
//!
//! Set `SIMULATION_SEED` to run with another seed.

use std::collections::BTreeMap;
use std::sync::{Arc, Weak};
use std::time::Duration;

use fastrand::Rng;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep};
use tokio_util::sync::CancellationToken;

use super::Pipeline;
use super::tests::{TestHost, TestPlugin, create_wrapper_response};
use crate::error::{Error, ErrorCode, Result};
use crate::host::supervisor::fake::{FakeLauncher, Lifecycle, ONE_HOUR, Response, Workload};
use crate::limits::Limits;

const DEFAULT_SEED: u64 = 12;
const TOOL_COUNT: usize = 3;
const GUARD_COUNT: usize = 2;
const WRAPPER_NAME: &str = "wrapper";
const MAX_CALL_TIMEOUT: Duration = Duration::from_secs(30);
/// Tokio rounds each timer up to this.
const TIMER_RESOLUTION: Duration = Duration::from_millis(1);

/// What the plugins and the caller have seen of one call. Its index is in its input.
#[derive(Debug, Default)]
struct CallRecord {
    /// By guard, the call id that it has allowed.
    allowed_ids: [Option<String>; GUARD_COUNT],
    executed_id: Option<String>,
    /// By guard, the call id whose successful result it has reviewed.
    reviewed_ids: [Option<String>; GUARD_COUNT],
    is_denied: bool,
    is_redacted: bool,
    end_count: usize,
}

/// The state that the driver, the callers and the fake plugins share.
struct Model {
    rng: Rng,
    has_faults: bool,
    calls: Vec<CallRecord>,
    event_counts: BTreeMap<String, usize>,
    /// Collected, because a panic in a background task would not fail the test.
    violations: Vec<String>,
}

type SharedModel = Arc<Mutex<Model>>;

impl Model {
    fn count_event(&mut self, name: impl Into<String>) {
        *self.event_counts.entry(name.into()).or_default() += 1;
    }

    fn check_invariant(&mut self, index: usize, holds: bool, violation: &str) {
        if !holds {
            self.violations.push(format!("call {index} {violation}: {:?}", self.calls[index]));
        }
    }

    /// True once in `period` times on average, while faults are enabled.
    fn choose_fault(&mut self, period: u32) -> bool {
        self.has_faults && self.rng.u32(..period) == 0
    }

    fn choose_duration(&mut self, max_ms: u64) -> Duration {
        Duration::from_millis(self.rng.u64(0..=max_ms))
    }

    /// One request in `hang_period` never finishes.
    fn choose_workload(&mut self, max_latency_ms: u64, hang_period: u32) -> Workload {
        let latency = if self.choose_fault(hang_period) { ONE_HOUR } else { self.choose_duration(max_latency_ms) };
        Workload { ignores_cancellation: self.rng.bool(), ..Workload::from_latency(latency) }
    }

    /// `result` is `None` if the caller cancelled.
    fn record_end(&mut self, index: usize, result: Option<Result<Value>>, elapsed: Duration, timeout: Duration) {
        self.calls[index].end_count += 1;
        if elapsed > timeout + TIMER_RESOLUTION {
            self.check_invariant(index, false, &format!("took {elapsed:?} with a timeout of {timeout:?}"));
        }
        let call = &self.calls[index];
        match result {
            None => self.count_event("outcome:cancelled_by_caller"),
            Some(Ok(value)) => {
                let is_reviewed =
                    call.executed_id.is_some() && call.reviewed_ids.iter().all(|id| *id == call.executed_id);
                let is_redacted = call.is_redacted;
                let expected = if is_redacted { json!("redacted") } else { json!(index) };
                self.check_invariant(index, is_reviewed, "succeeded without every review");
                self.check_invariant(index, value == expected, "returned the wrong value");
                self.count_event(if is_redacted { "outcome:redacted" } else { "outcome:ok" });
            }
            Some(Err(error)) => {
                let is_expected = self.has_faults || (call.is_denied && error.code == ErrorCode::Vetoed);
                let is_retry_safe = error.retry_after_ms.is_none() || call.executed_id.is_none();
                if !is_expected {
                    self.check_invariant(index, false, &format!("failed with no fault injected ({error})"));
                }
                self.check_invariant(index, is_retry_safe, "ran and was reported as retryable");
                self.count_event(format!("outcome:{}", error.code));
            }
        }
    }
}

/// The index and the id of a call, from a tool's request or a hook's payload.
fn parse_call(call: &Value) -> (usize, Option<String>) {
    (call["input"]["index"].as_u64().unwrap() as usize, call["id"].as_str().map(str::to_owned))
}

fn serve_tool(shared: &SharedModel, body: &Value) -> Response {
    let (index, id) = parse_call(body);
    let mut model = shared.lock();
    let is_allowed = id.is_some() && model.calls[index].allowed_ids.iter().all(|allowed| *allowed == id);
    let is_first = model.calls[index].executed_id.is_none();
    model.check_invariant(index, is_allowed, "reached its tool before every gate allowed it");
    model.check_invariant(index, is_first, "reached its tool twice");
    model.calls[index].executed_id = id;
    let result = if model.choose_fault(50) {
        Err(Error::new(ErrorCode::PluginError, "the tool threw"))
    } else {
        Ok(json!({ "value": index }))
    };
    Response::new(model.choose_workload(30, 300), result)
}

/// A verdict or a review is recorded only when its reply is delivered.
fn serve_guard(shared: &SharedModel, guard_index: usize, body: &Value) -> Response {
    let (index, id) = parse_call(&body["payload"]);
    let (is_gate, is_ok) = (body["event"] == "tool:gate", body["payload"]["outcome"]["ok"] == true);
    let mut model = shared.lock();
    let workload = model.choose_workload(3, 5000);
    if model.choose_fault(200) {
        return Response::new(workload, Err(Error::new(ErrorCode::PluginError, "the guard threw")));
    }
    let intervenes = model.rng.u32(..20) == 0;
    let reply = match (is_gate, intervenes) {
        (true, true) => json!({ "kind": "deny" }),
        (true, false) => json!({ "kind": "allow" }),
        (false, true) if is_ok => json!({ "ok": true, "value": "redacted" }),
        (false, _) => Value::Null,
    };
    let shared = Arc::clone(shared);
    let on_reply = move || {
        let mut model = shared.lock();
        let call = &mut model.calls[index];
        if is_gate && intervenes {
            call.is_denied = true;
        } else if is_gate {
            call.allowed_ids[guard_index] = id;
        } else if is_ok {
            call.reviewed_ids[guard_index] = id;
            call.is_redacted |= intervenes;
        }
    };
    Response { on_reply: Some(Box::new(on_reply)), ..Response::new(workload, Ok(reply)) }
}

fn serve_wrapper(shared: &SharedModel, pipeline: &Weak<Pipeline>, body: &Value) -> Response {
    let workload = shared.lock().choose_workload(1, 5000);
    create_wrapper_response(pipeline, WRAPPER_NAME, body["payload"]["id"].as_str().unwrap(), workload)
}

struct Simulation {
    seed: u64,
    rng: Rng,
    model: SharedModel,
    host: TestHost,
    /// The tools, then the guards, then the wrapper.
    plugins: Vec<TestPlugin>,
    /// By call index.
    cancellations: Vec<CancellationToken>,
    tasks: JoinSet<()>,
}

impl Simulation {
    fn new(has_faults: bool, limits: Limits) -> Self {
        let seed = std::env::var("SIMULATION_SEED").map_or(DEFAULT_SEED, |seed| seed.parse::<u64>().unwrap());
        // The test harness shows this if the test fails.
        println!("SIMULATION_SEED={seed}");
        let mut rng = Rng::with_seed(seed);
        let model = Arc::new(Mutex::new(Model {
            rng: rng.fork(),
            has_faults,
            calls: Vec::new(),
            event_counts: BTreeMap::new(),
            violations: Vec::new(),
        }));
        let (host, mut plugins) = (TestHost::new(limits), Vec::new());
        for index in 0..TOOL_COUNT {
            let shared = Arc::clone(&model);
            let launcher = FakeLauncher::new(move |_, body| serve_tool(&shared, body));
            plugins.push(host.add_plugin(&format!("tool-{index}"), &[], launcher));
        }
        for index in 0..GUARD_COUNT {
            let shared = Arc::clone(&model);
            let launcher = FakeLauncher::new(move |_, body| serve_guard(&shared, index, body));
            plugins.push(host.add_plugin(&format!("guard-{index}"), &["tool:gate", "tool:review"], launcher));
        }
        let (shared, pipeline) = (Arc::clone(&model), Arc::downgrade(&host.pipeline));
        let launcher = FakeLauncher::new(move |_, body| serve_wrapper(&shared, &pipeline, body));
        plugins.push(host.add_plugin(WRAPPER_NAME, &["tool:wrap"], launcher));
        Self { seed, rng, model, host, plugins, cancellations: Vec::new(), tasks: JoinSet::new() }
    }

    fn start_call(&mut self, tool_index: usize, timeout: Duration) {
        let (index, cancellation) = (self.cancellations.len(), CancellationToken::new());
        self.cancellations.push(cancellation.clone());
        self.model.lock().calls.push(CallRecord::default());
        let call = self.host.call_tool(&self.plugins[tool_index], json!({ "index": index }), timeout);
        let model = Arc::clone(&self.model);
        self.tasks.spawn(async move {
            let start = Instant::now();
            let result = cancellation.run_until_cancelled(call).await;
            model.lock().record_end(index, result, start.elapsed(), timeout);
        });
    }

    fn start_reload(&mut self, plugin: &TestPlugin) {
        let (reload, model) = (self.host.reload_plugin(plugin), Arc::clone(&self.model));
        self.tasks.spawn(async move {
            let event = if reload.await.is_ok() { "reload:ok" } else { "reload:failed" };
            model.lock().count_event(event);
        });
    }

    fn choose_lifecycle(&self) -> Lifecycle {
        let mut model = self.model.lock();
        let max_latency_ms = if model.choose_fault(10) { 1500 } else { 40 };
        Lifecycle {
            spawn_latency: model.choose_duration(max_latency_ms),
            activation_latency: model.choose_duration(max_latency_ms),
            fails_to_spawn: model.choose_fault(10),
            fails_to_activate: model.choose_fault(10),
            ..Lifecycle::default()
        }
    }

    /// Gives the name of the step, or `None` if it had nothing to act on.
    async fn run_step(&mut self, has_faults: bool) -> Option<String> {
        let plugin_index = self.rng.usize(..self.plugins.len());
        let (plugin, role) =
            (self.plugins[plugin_index].clone(), if plugin_index < TOOL_COUNT { "tool" } else { "guard" });
        match self.rng.u32(..1000) {
            0..3 if has_faults => {
                self.rng.choice(plugin.launcher.list_live_runtimes())?.crash();
                Some(format!("step:crash_{role}"))
            }
            3..5 if has_faults => {
                let is_permanent = self.rng.u32(..4) == 0;
                let duration = if is_permanent { ONE_HOUR } else { Duration::from_millis(self.rng.u64(1..1000)) };
                self.rng.choice(plugin.launcher.list_live_runtimes())?.stall(duration);
                Some(format!("step:stall_{role}"))
            }
            5..9 => {
                self.start_reload(&plugin);
                Some(format!("step:reload_{role}"))
            }
            9..20 => {
                plugin.launcher.set_lifecycle(self.choose_lifecycle());
                Some("step:change_lifecycle".to_owned())
            }
            20..120 => {
                let age = self.rng.usize(..16);
                self.cancellations.iter().rev().nth(age)?.cancel();
                Some("step:cancel".to_owned())
            }
            120..520 => {
                let timeout = match self.rng.u32(..10) {
                    _ if !has_faults => MAX_CALL_TIMEOUT,
                    0 => Duration::from_millis(self.rng.u64(0..50)),
                    _ => Duration::from_millis(self.rng.u64(50..3000)),
                };
                self.start_call(plugin_index % TOOL_COUNT, timeout);
                Some("step:call".to_owned())
            }
            _ => {
                sleep(Duration::from_millis(self.rng.u64(0..16))).await;
                Some("step:advance_time".to_owned())
            }
        }
    }

    fn assert_no_violation(&mut self) {
        while let Some(result) = self.tasks.try_join_next() {
            result.unwrap();
        }
        let first_violation = self.model.lock().violations.first().cloned();
        assert_eq!(first_violation, None, "seed {}", self.seed);
    }

    async fn wait_for_tasks(&mut self) {
        sleep(4 * MAX_CALL_TIMEOUT).await;
        self.assert_no_violation();
        assert!(self.tasks.is_empty(), "seed {}: {} calls or reloads never ended", self.seed, self.tasks.len());
    }

    /// Runs `step_count` steps. Then every plugin must recover, stop, and leave nothing behind.
    async fn run(mut self, step_count: usize, expected_events: &[&str]) {
        let (seed, has_faults, mut finished_count) = (self.seed, self.model.lock().has_faults, 0);
        while finished_count < step_count {
            if let Some(step) = self.run_step(has_faults).await {
                self.model.lock().count_event(step);
                finished_count += 1;
            }
            self.assert_no_violation();
        }
        self.wait_for_tasks().await;
        let event_counts = self.model.lock().event_counts.clone();
        println!("{event_counts:#?}");
        for event in expected_events {
            assert!(event_counts.contains_key(*event), "seed {seed}: {event} never occurred");
        }
        assert!(event_counts["outcome:ok"] * 10 >= event_counts["step:call"], "seed {seed}: under 10% succeeded");

        // Without faults, any failure other than a denial is a violation.
        self.model.lock().has_faults = false;
        for plugin in &self.plugins {
            plugin.launcher.set_lifecycle(Lifecycle::default());
            plugin.launcher.list_live_runtimes().iter().for_each(|runtime| runtime.stall(Duration::ZERO));
        }
        for index in 0..10 * TOOL_COUNT {
            self.start_call(index % TOOL_COUNT, MAX_CALL_TIMEOUT);
        }
        self.wait_for_tasks().await;

        let wrong_index = self.model.lock().calls.iter().position(|call| call.end_count != 1);
        assert_eq!(wrong_index, None, "seed {seed}: a call did not end exactly once");
        assert_eq!(self.host.pipeline.count_continuations(), 0, "seed {seed}");
        for TestPlugin { entry, launcher } in &self.plugins {
            let context = format!("seed {seed}, plugin {}", entry.name);
            assert!(!entry.supervisor.is_stopped(), "{context}: the supervisor's task ended");
            assert_eq!(launcher.list_live_runtimes().len(), 1, "{context}");
            assert_eq!(entry.supervisor.get_restart_count() > 0, has_faults, "{context}");
            entry.supervisor.stop(true, None).await.unwrap();
            assert!(launcher.list_live_runtimes().is_empty(), "{context}: a runtime outlived the stop");
            for runtime in launcher.list_runtimes() {
                assert_eq!(runtime.get_statistics().inactive_request_count, 0, "{context}");
            }
        }
    }
}

const COMMON_EVENTS: [&str; 11] = [
    "step:call",
    "step:cancel",
    "step:advance_time",
    "step:change_lifecycle",
    "step:reload_tool",
    "step:reload_guard",
    "reload:ok",
    "outcome:ok",
    "outcome:redacted",
    "outcome:vetoed",
    "outcome:cancelled_by_caller",
];

const FAULT_EVENTS: [&str; 10] = [
    "step:crash_tool",
    "step:crash_guard",
    "step:stall_tool",
    "step:stall_guard",
    "reload:failed",
    "outcome:timeout",
    "outcome:crashed",
    "outcome:load_failed",
    "outcome:plugin_error",
    "outcome:unavailable",
];

#[tokio::test(start_paused = true)]
async fn every_call_ends_once_by_its_deadline_and_skips_no_guard() {
    let limits = Limits { hook_timeout: Duration::from_secs(1), calls_in_flight: 4, ..Limits::default() };
    Simulation::new(true, limits).run(100_000, &[&COMMON_EVENTS[..], &FAULT_EVENTS[..]].concat()).await;
}

#[tokio::test(start_paused = true)]
async fn cancellations_and_reloads_fail_no_other_call() {
    Simulation::new(false, Limits::default()).run(20_000, &COMMON_EVENTS).await;
}
