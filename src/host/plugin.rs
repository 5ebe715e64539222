//! The embedder's handle on a loaded plugin.

use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde_json::{Map, Value};

use super::Host;
use super::call::{Call, Work};
use super::description::{Description, Status};
use super::pipeline::Input;
use super::registry::PluginEntry;
use super::runtime::{PluginRuntime, create_timeout_error, decode_small_reply};
use super::supervisor::{Deadline, FinalStep};
use crate::error::Result;
use crate::protocol::catalog::Catalog;
use crate::storage::settings::mask_settings;

/// A loaded plugin. Clones are handles on the same one. It stays loaded until it is unloaded, or
/// until every handle on it and on its host is gone.
#[derive(Clone)]
pub struct Plugin {
    pub(super) host: Host,
    pub(super) entry: Arc<PluginEntry>,
}

impl Plugin {
    /// Its name, which no other plugin of its host has.
    pub fn name(&self) -> &str {
        &self.entry.name
    }

    /// The key of its settings, state and directory in the store.
    pub(crate) fn key(&self) -> String {
        self.entry.get_instance().located.key.clone()
    }

    /// Calls a tool. The [`Call`] runs when it is awaited, and is cancelled when it is dropped.
    pub fn call(&self, tool: impl Into<String>, input: impl Into<Value>) -> Call {
        Call::new(self.host.clone(), tool.into(), Work::Tool(Arc::clone(&self.entry), Ok(input.into().into())))
    }

    /// Calls a tool with JSON text, such as a model's arguments. The host parses it only if a schema,
    /// a policy or a hook has to see it.
    pub fn call_json(&self, tool: impl Into<String>, json: impl Into<String>) -> Call {
        Call::new(self.host.clone(), tool.into(), Work::Tool(Arc::clone(&self.entry), Input::from_text(json.into())))
    }

    /// Runs a command with the arguments after its name, which are parsed as the command declares.
    pub fn run(&self, command: impl Into<String>, arguments: impl IntoIterator<Item: Into<String>>) -> Call {
        let argv = arguments.into_iter().map(Into::into).collect();
        Call::new(self.host.clone(), command.into(), Work::Command(Arc::clone(&self.entry), argv))
    }

    /// What it offers now.
    pub fn catalog(&self) -> Arc<Catalog> {
        self.entry.get_instance().get_catalog()
    }

    /// All that is known of it.
    pub fn describe(&self) -> Description {
        let instance = self.entry.get_instance();
        let (permissions, package) = (instance.permissions.get(), instance.get_package());
        Description {
            name: self.name().to_owned(),
            version: instance.get_version(),
            description: instance.get_summary(),
            dialect: instance.get_dialect(),
            catalog: instance.get_catalog(),
            permissions: permissions.requested.clone(),
            granted: permissions.resolution.grants.allow.clone(),
            withheld: permissions.resolution.withheld.clone(),
            dependencies: instance.get_dependencies(),
            settings: package.manifest.settings.clone(),
            panels: package.manifest.panels.clone(),
            entry: package.entry.clone(),
            folder: (!package.lone).then(|| package.root.clone()),
        }
    }

    /// Its manifest file as it was written, if it has one.
    pub fn manifest(&self) -> Option<Value> {
        self.entry.get_instance().get_package().manifest.raw.clone().map(Value::Object)
    }

    /// The local modules that it imports, its entry among them.
    pub fn files(&self) -> Vec<PathBuf> {
        self.entry.get_instance().files.lock().clone()
    }

    /// Its process and its counters.
    pub fn status(&self) -> Status {
        let runtime = self.entry.supervisor.get_runtime();
        Status {
            running: runtime.is_some(),
            pid: runtime.and_then(|runtime| runtime.get_pid()),
            calls: self.entry.call_count.load(Relaxed),
            failures: self.entry.failure_count.load(Relaxed),
            restarts: self.entry.supervisor.get_restart_count(),
        }
    }

    /// Its settings, with each secret masked as `***`.
    pub async fn settings(&self) -> Result<Map<String, Value>> {
        let instance = self.entry.get_instance();
        let values = instance.merge_settings(self.load_stored_settings(&instance).await?);
        Ok(mask_settings(values, &instance.get_package().manifest.settings))
    }

    /// Lets its running calls finish, runs its clean-up, stores its unawaited writes, and ends its cell.
    pub async fn unload(&self) -> Result<()> {
        self.stop(true, None).await
    }

    /// Unloads it, with its uninstall hook as the last thing that it runs.
    pub(crate) async fn unload_to_uninstall(&self) -> Result<()> {
        let (name, timeout) = (Arc::clone(&self.entry.name), self.entry.get_instance().limits.load_timeout);
        let uninstall: FinalStep = Box::new(move |runtime| {
            Box::pin(async move { run_lifecycle_hook(&*runtime, &name, "uninstall", timeout).await })
        });
        self.stop(true, Some(uninstall)).await
    }

    pub(super) async fn stop(&self, drain: bool, final_step: Option<FinalStep>) -> Result<()> {
        self.host.services.registry.remove(&self.entry);
        let result = self.entry.supervisor.stop(drain, final_step).await;
        self.entry.get_instance().release_temp_directory();
        result
    }

    /// Runs its hook for a step of the store: `enable` or `disable`.
    pub(crate) async fn lifecycle(&self, step: &str) -> Result<()> {
        let timeout = self.entry.get_instance().limits.load_timeout;
        run_lifecycle_hook(
            &*self.entry.supervisor.start_runtime(Deadline::after(timeout)).await?,
            self.name(),
            step,
            timeout,
        )
        .await
    }
}

async fn run_lifecycle_hook(runtime: &dyn PluginRuntime, plugin: &str, step: &str, timeout: Duration) -> Result<()> {
    let deadline = Deadline::after(timeout);
    let reply = runtime.enqueue("lifecycle", &step, None)?.wait(runtime, deadline.start, deadline.instant).await?;
    let frame = reply.ok_or_else(|| create_timeout_error(plugin, &format_args!("its {step} hook"), timeout))?;
    decode_small_reply::<Value>(plugin, &frame).map(drop)
}

impl std::fmt::Debug for Plugin {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Plugin").field(&self.name()).finish()
    }
}
