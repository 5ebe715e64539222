//! The real pipeline, registry and supervisors, with fake runtimes.

use std::sync::{Arc, Weak};
use std::time::Duration;

use arc_swap::ArcSwap;
use async_trait::async_trait;
use futures_util::future::BoxFuture;
use parking_lot::Mutex;
use serde_json::{Value, json};
use tempfile::TempDir;
use tokio::time::{Instant, sleep};

use super::{CallOptions, Input, Pipeline, Target};
use crate::dialect::Package;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::BaseDirectories;
use crate::grants::{Permission, Service};
use crate::host::registry::pending::{FailedGuard, PendingLoad};
use crate::host::registry::{LoadOptions, PluginEntry, PluginInstance, Registry, Source};
use crate::host::runtime::PluginRuntime;
use crate::host::runtime::environment::HostEnvironment;
use crate::host::supervisor::fake::{FakeLauncher, ONE_HOUR, Response, Workload, assert_elapsed};
use crate::host::supervisor::{Launcher, Supervisor};
use crate::host::telemetry::{EventSink, TracingLog};
use crate::json::Object;
use crate::limits::Limits;
use crate::manifest::Manifest;
use crate::protocol::catalog::{Catalog, Tool};
use crate::protocol::output::Output;
use crate::store::record::Record;
use crate::store::{Located, Store};

const SECOND: Duration = Duration::from_secs(1);

/// Publishes an instance as the launcher of cells does.
struct InstanceLauncher {
    inner: Arc<FakeLauncher>,
    instance: Arc<PluginInstance>,
    current: Arc<ArcSwap<PluginInstance>>,
    registry: Weak<Registry>,
}

#[async_trait]
impl Launcher for InstanceLauncher {
    async fn spawn(&self) -> Result<Arc<dyn PluginRuntime>> {
        self.inner.spawn().await
    }

    fn publish(&self) {
        self.current.store(Arc::clone(&self.instance));
        if let Some(registry) = self.registry.upgrade() {
            registry.publish_change(&self.instance.get_name());
        }
    }
}

#[derive(Clone)]
pub(super) struct TestPlugin {
    pub entry: Arc<PluginEntry>,
    pub launcher: Arc<FakeLauncher>,
}

pub(super) struct TestHost {
    pub pipeline: Arc<Pipeline>,
    environment: Arc<HostEnvironment>,
    directory: TempDir,
}

impl TestHost {
    pub fn new(limits: Limits) -> Self {
        let directory = tempfile::tempdir().unwrap();
        let (store, temp) = (directory.path().join("store"), directory.path().join("tmp"));
        let directories = BaseDirectories { workspace: None, store, home: None, temp };
        let registry = Arc::new(Registry::new(Arc::new(EventSink::new(Box::new(TracingLog))), None));
        let pipeline = Arc::new(Pipeline::new(registry, None, None, limits));
        Self { pipeline, environment: Arc::new(HostEnvironment::read(directories, None, false)), directory }
    }

    fn create_instance(
        &self,
        name: &str,
        options: LoadOptions,
        catalog: Arc<Catalog>,
        load_id: u64,
    ) -> Arc<PluginInstance> {
        let (store, root) = (Store::new(self.environment.directories.store.clone()), self.directory.path().join(name));
        let manifest = Manifest { name: Some(name.to_owned()), ..Manifest::default() };
        let package = Package { entry: root.join("mod.ts"), root: root.clone(), lone: false, manifest, row: None };
        let instance = PluginInstance::new(
            (Source::Named(root), store.plugin(name), Located::new(&store, name.to_owned(), package)),
            (options, &self.pipeline.limits),
            load_id,
            Arc::clone(&self.pipeline.registry.sink),
            Arc::clone(&self.environment),
        );
        instance.permissions.apply_record(Record::default(), &Object::default()).unwrap();
        instance.catalog.store(catalog);
        Arc::new(instance)
    }

    /// Adds a plugin with the tool `run`, which takes any object. With `hooks`, it has the `calls` grant.
    pub fn add_plugin(&self, name: &str, hooks: &[&str], launcher: Arc<FakeLauncher>) -> TestPlugin {
        let mut options = LoadOptions::default();
        if !hooks.is_empty() {
            options.allow.insert(Permission::from(Service::Calls));
        }
        self.add_plugin_with_options(name, hooks, launcher, options)
    }

    fn add_plugin_with_options(
        &self,
        name: &str,
        hooks: &[&str],
        launcher: Arc<FakeLauncher>,
        options: LoadOptions,
    ) -> TestPlugin {
        let registry = &self.pipeline.registry;
        let mut catalog = Catalog::from_tools(vec![Tool::new("run", "", json!({ "type": "object" }))]);
        catalog.hooks = hooks.iter().map(|hook| (*hook).to_owned()).collect();
        let instance = self.create_instance(name, options, Arc::new(catalog), registry.list_entries().len() as u64);
        let current = Arc::new(ArcSwap::new(Arc::clone(&instance)));
        let instance_launcher = Arc::new(InstanceLauncher {
            inner: Arc::clone(&launcher),
            instance,
            current: Arc::clone(&current),
            registry: Arc::downgrade(registry),
        });
        let supervisor =
            Supervisor::new(Arc::from(name), instance_launcher, None, self.pipeline.limits.calls_in_flight);
        let entry = Arc::new(PluginEntry::new(current, supervisor));
        registry.add(&entry).unwrap();
        TestPlugin { entry, launcher }
    }

    /// Replaces `plugin` with a new instance that has the same catalog.
    pub fn reload_plugin(&self, plugin: &TestPlugin) -> BoxFuture<'static, Result<()>> {
        let (entry, old) = (Arc::clone(&plugin.entry), plugin.entry.get_instance());
        let launcher: Arc<dyn Launcher> = Arc::new(InstanceLauncher {
            inner: Arc::clone(&plugin.launcher),
            instance: self.create_instance(&entry.name, old.options.clone(), old.get_catalog(), old.load_id),
            current: Arc::clone(&entry.instance),
            registry: Arc::downgrade(&self.pipeline.registry),
        });
        Box::pin(async move {
            let _reloading = entry.reloading.lock().await;
            entry.supervisor.replace(launcher).await
        })
    }

    /// Gives the value that the caller of `plugin`'s tool receives.
    pub fn call_tool(&self, plugin: &TestPlugin, input: Value, timeout: Duration) -> BoxFuture<'static, Result<Value>> {
        let (pipeline, target) = (Arc::clone(&self.pipeline), Target::Plugin(Arc::clone(&plugin.entry)));
        let options = CallOptions { timeout: Some(timeout), ..CallOptions::default() };
        Box::pin(async move {
            let output = pipeline.call_tool::<Output>(target, "run".to_owned(), Input::from(input), options).await;
            output.map(|output| output.value)
        })
    }

    /// Adds a tool that returns its input after `latency`.
    fn add_echo_tool(&self, latency: Duration) -> TestPlugin {
        let launcher = FakeLauncher::new(move |_, body| {
            Response::new(Workload::from_latency(latency), Ok(json!({ "value": body["input"] })))
        });
        self.add_plugin("echo", &[], launcher)
    }

    /// Adds a plugin whose `hook` gives `result` after `latency`.
    fn add_listener(&self, hook: &str, latency: Duration, result: Result<Value>) -> TestPlugin {
        let launcher = FakeLauncher::new(move |_, _| Response::new(Workload::from_latency(latency), result.clone()));
        self.add_plugin(&hook.replace(':', "-"), &[hook], launcher)
    }
}

impl TestPlugin {
    fn count_requests(&self) -> usize {
        self.launcher.list_runtimes().iter().map(|runtime| runtime.get_statistics().request_count).sum()
    }
}

/// The response of the wrapper `name` that continues the call `id` after `workload`, and returns its outcome.
pub(super) fn create_wrapper_response(pipeline: &Weak<Pipeline>, name: &str, id: &str, workload: Workload) -> Response {
    let (pipeline, name, id) = (pipeline.upgrade().unwrap(), Arc::<str>::from(name), id.to_owned());
    let result = async move {
        let outcome = pipeline.continue_call(name, id).await;
        outcome.map(|outcome| serde_json::to_value(&outcome).unwrap())
    };
    Response { workload, result: Box::pin(result), on_reply: None }
}

#[tokio::test(start_paused = true)]
async fn stages_run_in_order_and_plugins_in_load_order() {
    let (host, events) = (TestHost::new(Limits::default()), Arc::new(Mutex::new(Vec::<String>::new())));
    let all_hooks = ["tool:gate", "tool:before", "tool:wrap", "tool:review", "tool:after"];
    let plugins = [("a", &all_hooks[..]), ("b", &all_hooks[..]), ("tool", &all_hooks[..0])].map(|(name, hooks)| {
        let (pipeline, events) = (Arc::downgrade(&host.pipeline), Arc::clone(&events));
        let launcher = FakeLauncher::new(move |method, body| {
            let stage = body["event"].as_str().unwrap_or(method).trim_start_matches("tool:");
            events.lock().push(format!("{name}.{stage}"));
            let (id, workload) = (body["payload"]["id"].as_str().unwrap_or_default(), Workload::default());
            match stage {
                "wrap" => create_wrapper_response(&pipeline, name, id, workload),
                "call" => Response::new(workload, Ok(json!({ "value": 1 }))),
                _ => Response::new(workload, Ok(Value::Null)),
            }
        });
        host.add_plugin(name, hooks, launcher)
    });
    assert_eq!(host.call_tool(&plugins[2], json!({}), SECOND).await.unwrap(), json!(1));
    let expected = "a.gate b.gate a.before b.before a.wrap b.wrap tool.call a.review b.review a.after b.after";
    assert_eq!(events.lock().join(" "), expected);
    assert_eq!(host.pipeline.count_continuations(), 0);
}

#[tokio::test(start_paused = true)]
async fn tool_does_not_run_unless_its_gate_allows() {
    let allow = json!({ "kind": "allow" });
    for (latency, verdict, timeout, expected) in [
        (Duration::ZERO, Ok(json!({ "kind": "deny" })), SECOND, ErrorCode::Vetoed),
        (Duration::ZERO, Ok(json!({ "kind": "ask" })), SECOND, ErrorCode::Vetoed),
        (Duration::ZERO, Ok(json!({ "kind": "unknown" })), SECOND, ErrorCode::Vetoed),
        (Duration::ZERO, Err(Error::new(ErrorCode::NotFound, "the gate threw")), SECOND, ErrorCode::Vetoed),
        (Duration::ZERO, Ok(json!({ "kind": "allow", "input": 1 })), SECOND, ErrorCode::InvalidInput),
        (ONE_HOUR, Ok(allow.clone()), SECOND, ErrorCode::Timeout),
        (ONE_HOUR, Ok(allow), 30 * SECOND, ErrorCode::Vetoed),
    ] {
        let host = TestHost::new(Limits::default());
        let tool = host.add_echo_tool(Duration::ZERO);
        host.add_listener("tool:gate", latency, verdict.clone());
        let error = host.call_tool(&tool, json!({}), timeout).await.unwrap_err();
        assert_eq!((error.code, tool.count_requests()), (expected, 0), "{verdict:?}: {error}");
    }
}

#[tokio::test(start_paused = true)]
async fn tool_receives_the_input_that_a_gate_rewrote() {
    let host = TestHost::new(Limits::default());
    let tool = host.add_echo_tool(Duration::ZERO);
    host.add_listener("tool:gate", Duration::ZERO, Ok(json!({ "kind": "allow", "input": { "n": 2 } })));
    assert_eq!(host.call_tool(&tool, json!({ "n": 1 }), SECOND).await.unwrap(), json!({ "n": 2 }));
}

#[tokio::test(start_paused = true)]
async fn gate_without_the_calls_grant_sees_only_its_own_calls() {
    let host = TestHost::new(Limits::default());
    let tool = host.add_echo_tool(Duration::ZERO);
    let launcher = FakeLauncher::new(|_, _| Response::new(Workload::default(), Ok(json!({ "kind": "deny" }))));
    let guard = host.add_plugin_with_options("guard", &["tool:gate"], launcher, LoadOptions::default());
    host.call_tool(&tool, json!({}), SECOND).await.unwrap();
    assert_eq!(guard.count_requests(), 0);
    assert_eq!(host.call_tool(&guard, json!({}), SECOND).await.unwrap_err().code, ErrorCode::Vetoed);
}

#[tokio::test(start_paused = true)]
async fn result_is_withheld_if_its_review_fails() {
    let failure = Error::new(ErrorCode::PluginError, "the reviewer threw");
    for (latency, review) in [(Duration::ZERO, Err(failure)), (ONE_HOUR, Ok(Value::Null))] {
        let host = TestHost::new(Limits::default());
        let tool = host.add_echo_tool(Duration::ZERO);
        host.add_listener("tool:review", latency, review);
        let error = host.call_tool(&tool, json!({}), SECOND).await.unwrap_err();
        assert_eq!((error.code, tool.count_requests()), (ErrorCode::PluginError, 1), "{error}");
    }
}

#[tokio::test(start_paused = true)]
async fn one_deadline_covers_the_gate_and_the_tool() {
    let (host, start) = (TestHost::new(Limits::default()), Instant::now());
    let tool = host.add_echo_tool(2 * SECOND);
    host.add_listener("tool:gate", 2 * SECOND, Ok(Value::Null));
    assert_eq!(host.call_tool(&tool, json!({}), 3 * SECOND).await.unwrap_err().code, ErrorCode::Timeout);
    assert_elapsed(start, 3 * SECOND);
}

#[tokio::test(start_paused = true)]
async fn slow_observer_neither_fails_a_finished_call_nor_extends_its_deadline() {
    let (host, start) = (TestHost::new(Limits::default()), Instant::now());
    let tool = host.add_echo_tool(Duration::ZERO);
    host.add_listener("tool:after", ONE_HOUR, Ok(Value::Null));
    host.call_tool(&tool, json!({}), SECOND).await.unwrap();
    assert_elapsed(start, SECOND);
}

#[tokio::test(start_paused = true)]
async fn call_waits_for_a_loading_guard_and_is_vetoed_if_that_fails() {
    let host = TestHost::new(Limits::default());
    let (tool, loads) = (host.add_echo_tool(Duration::ZERO), &host.pipeline.registry.loads);
    let load_id = loads.begin(PendingLoad { is_in_set: true, may_guard: true, ..PendingLoad::default() });
    assert_eq!(host.call_tool(&tool, json!({}), SECOND).await.unwrap_err().code, ErrorCode::Timeout);

    let waiting = tokio::spawn(host.call_tool(&tool, json!({}), 30 * SECOND));
    sleep(SECOND).await;
    let error = Error::new(ErrorCode::LoadFailed, "the guard threw");
    loads.finish(load_id, Some(FailedGuard { name: "guard".to_owned(), key: "guard".to_owned(), error }));
    assert_eq!(waiting.await.unwrap().unwrap_err().code, ErrorCode::Vetoed);
    assert_eq!(tool.count_requests(), 0);
}
