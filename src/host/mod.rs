//! The trusted side. The files here are its public facade, over six layers that each use only those below:
//!
//! - [`broker`] serves cells' requests, each checked against its plugin's grants;
//! - [`pipeline`] takes a call through validation, the policy and the hooks;
//! - [`registry`] knows the loaded plugins, their permissions and their hooks;
//! - [`supervisor`] keeps one plugin running;
//! - [`runtime`] is one of its processes;
//! - [`telemetry`] has the logs, the audit trail and the events.

mod agent;
mod broker;
mod builder;
mod call;
mod catalog_cache;
#[cfg(feature = "cli")]
mod debug;
mod description;
#[cfg(feature = "serve")]
mod grant;
mod launcher;
mod load;
mod loader;
mod mcp;
mod mcp_launcher;
mod pipeline;
mod plugin;
mod registry;
mod reload;
mod runtime;
mod supervisor;
mod telemetry;
#[cfg(test)]
mod typescript;

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, Stream, StreamExt};
use parking_lot::Mutex;
use serde_json::Value;
use tokio::sync::broadcast;
use tokio_util::sync::CancellationToken;

pub use self::agent::{PromptSection, Skill};
pub use self::broker::Tick;
use self::broker::{HostServices, Resources};
pub use self::builder::HostBuilder;
pub use self::call::Call;
use self::call::Work;
pub use self::description::{Description, Status};
pub use self::load::Load;
use self::loader::EvaluationLimit;
use self::pipeline::Pipeline;
pub use self::pipeline::{Approval, Approver, Policy, ToolCall};
pub use self::plugin::Plugin;
pub(crate) use self::registry::dependencies::check_dependency;
pub(crate) use self::registry::{Consent, LoadOptions};
use self::registry::{HOST_NAME, Registry, Source};
pub use self::runtime::mcp::McpClient;
#[cfg(feature = "cli")]
pub(crate) use self::runtime::template::{discard_early_template, start_template_early};
pub use self::telemetry::{Audit, Event};
pub(crate) use self::telemetry::{
    derive_grants, find_grantable_parent, format_grant_command, is_probe, remove_covered,
};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::directories::BaseDirectories;
use crate::protocol::catalog::Tool;
use crate::storage::{Memory, Storage};
use crate::store::remote::Remote;
use crate::store::{Located, Store};

/// A load's source, and what came of it.
pub(crate) type LoadResult = (String, Result<Plugin>);

/// Runs plugins, each in a cell of its own. Clones are handles on the same host.
///
/// When the last handle on it and on its plugins is dropped, every cell ends at once.
/// [`Host::shutdown`] lets them clean up first.
#[derive(Clone)]
pub struct Host {
    services: Arc<HostServices>,
    /// Cancels the loads that run in tasks of their own.
    loading: Arc<Mutex<CancellationToken>>,
}

impl Host {
    /// Starts configuring a host.
    pub fn builder() -> HostBuilder {
        HostBuilder::default()
    }

    fn new(resources: Resources, pipeline: Pipeline) -> Self {
        Self { services: Arc::new(HostServices::new(resources, pipeline)), loading: Arc::default() }
    }

    /// A host with the same template, storage and services, and no plugins.
    pub(crate) fn create_sibling(&self) -> Self {
        let HostServices { resources, registry, pipeline, .. } = &*self.services;
        let registry = Arc::new(Registry::new(Arc::clone(&registry.sink), registry.llm.clone()));
        Self::new(
            Resources { remote: Arc::default(), ..resources.clone() },
            Pipeline::new(registry, pipeline.policy.clone(), pipeline.approver.clone(), pipeline.limits.clone()),
        )
    }

    /// Loads a plugin from a directory, an entry file or its installed name, or those that a
    /// `cordis.yml` lists. The [`Load`] takes grants and settings, and runs when it is awaited.
    pub fn load(&self, source: impl AsRef<Path>) -> Load {
        Load::new(self.clone(), Source::Named(source.as_ref().to_owned()))
    }

    /// Loads files that the store has found or staged, under a key of the caller's choosing.
    pub(crate) fn load_located(&self, located: Located) -> Load {
        Load::new(self.clone(), Source::Located(Box::new(located)))
    }

    /// Loads plugins side by side, each after those that it depends on. One that fails does not stop
    /// the rest. Gives each one's source and result, in load order.
    ///
    /// Calls wait for a guard among them. If one fails to load, the calls that it would have seen are
    /// refused, until it loads or is given up with [`Host::unload`].
    pub async fn load_all(&self, loads: impl IntoIterator<Item = Load>) -> Vec<(String, Result<Plugin>)> {
        let mut results: Vec<_> = self.spawn_loads(loads).collect::<FuturesUnordered<_>>().collect().await;
        // Failures stay where they were given, and the rest take the order that their dependencies made.
        results.sort_by_key(|(index, _)| *index);
        let (mut results, entries): (Vec<_>, _) =
            (results.into_iter().map(|(_, result)| result).collect(), self.services.registry.list_entries());
        let positions: HashMap<&str, usize> =
            entries.iter().enumerate().map(|(position, entry)| (&*entry.name, position)).collect();
        let mut loaded: Vec<_> = results.iter().filter(|(_, result)| result.is_ok()).cloned().collect();
        loaded.sort_by_key(|(_, plugin)| plugin.as_ref().ok().and_then(|plugin| positions.get(plugin.name()).copied()));
        results.iter_mut().filter(|(_, result)| result.is_ok()).zip(loaded).for_each(|(slot, result)| *slot = result);
        results
    }

    /// Begins `loads` as [`Host::load_all`] does, and gives each result as it comes. Dropping the stream stops no load.
    pub(crate) fn start_loading(&self, loads: Vec<Load>) -> impl Stream<Item = LoadResult> + Send + use<> {
        self.spawn_loads(loads).collect::<FuturesUnordered<_>>().map(|(_, result)| result)
    }

    /// Each future gives its load's index, label and result.
    fn spawn_loads(
        &self,
        loads: impl IntoIterator<Item = Load>,
    ) -> std::vec::IntoIter<BoxFuture<'static, (usize, LoadResult)>> {
        let (limit, cancelled) = (Arc::new(EvaluationLimit::new()), self.loading.lock().clone());
        // All are pending before any runs, so that none misses a dependency or a guard.
        let begun: Vec<_> = loads
            .into_iter()
            .flat_map(Load::expand)
            .map(|(label, load)| (label, load.map(|load| load.begin(Some(Arc::clone(&limit))))))
            .collect();
        let spawn = |(index, (label, load)): (usize, (String, Result<_>))| {
            let task = tokio::spawn(cancelled.clone().run_until_cancelled_owned(async move { load?.await }));
            let stopped = || Err(Error::new(ErrorCode::Cancelled, "the host stopped before the plugin had loaded"));
            async move { (index, (label, task.await.ok().flatten().unwrap_or_else(stopped))) }.boxed()
        };
        begun.into_iter().enumerate().map(spawn).collect::<Vec<_>>().into_iter()
    }

    /// Waits until no load is pending, or none has finished for a while.
    pub(crate) async fn wait_for_startup(&self) {
        self.services.registry.loads.wait_for_all().await;
    }

    /// Waits until one more pending load finishes. Says false at once if there is none.
    pub(crate) async fn wait_for_load(&self) -> bool {
        self.services.registry.loads.wait_for_next().await
    }

    /// Fails if a guard would see another loaded plugin's calls, but for the operator's consent.
    pub(crate) fn check_guard_consent(&self) -> Result<()> {
        let hooks = self.services.registry.get_hooks();
        self.services.registry.list_entries().iter().try_for_each(|entry| hooks.check_guard_consent(&entry.name))
    }

    /// The guards whose failure to load has calls refused, by name.
    pub(crate) fn failed_guards(&self) -> Vec<(String, Error)> {
        self.services.registry.loads.list_failed_guards()
    }

    /// Unloads the plugin `name`, or gives up on the guard of that name that failed to load.
    pub async fn unload(&self, name: &str) -> Result<()> {
        if self.services.registry.loads.remove_failed_guard(|guard| guard.name == name) {
            return Ok(());
        }
        self.plugin(name)?.unload().await
    }

    /// The loaded plugins, in load order.
    pub fn plugins(&self) -> Vec<Plugin> {
        self.services.registry.list_entries().into_iter().map(|entry| Plugin { host: self.clone(), entry }).collect()
    }

    /// One loaded plugin by its name.
    pub fn plugin(&self, name: &str) -> Result<Plugin> {
        self.services.registry.get_entry(name).map(|entry| Plugin { host: self.clone(), entry })
    }

    /// Changes whenever a plugin is loaded or unloaded, or changes what it offers.
    pub(crate) fn catalog_revision(&self) -> u64 {
        self.services.registry.get_revision()
    }

    /// Calls a tool of the named plugin, or with `host` one of the embedder's own.
    pub fn call(&self, plugin: &str, tool: impl Into<String>, input: impl Into<Value>) -> Call {
        Call::new(self.clone(), tool.into(), Work::NamedTool(plugin.to_owned(), input.into().into()))
    }

    /// Adds a tool of the embedder's own, or replaces the one of that name. It belongs to the
    /// plugin `host`: call it with [`Host::call`], so that plugins' gates and observers apply.
    pub fn add_tool<F>(&self, tool: Tool, handler: impl Fn(Value) -> F + Send + Sync + 'static)
    where
        F: Future<Output = Result<Value>> + Send + 'static,
    {
        self.services
            .registry
            .host_tools
            .set(&tool.name.clone(), Some((tool, Arc::new(move |input| Box::pin(handler(input))))));
        self.services.registry.publish_change(HOST_NAME);
    }

    /// Removes a tool of the embedder's own.
    pub fn remove_tool(&self, name: &str) {
        self.services.registry.host_tools.set(name, None);
        self.services.registry.publish_change(HOST_NAME);
    }

    /// Everything that happens from now on. A receiver that falls 1,024 events behind loses the oldest.
    pub fn events(&self) -> broadcast::Receiver<Event> {
        self.services.registry.sink.subscribe()
    }

    /// The memory that plugins see.
    pub fn memory(&self) -> &dyn Memory {
        &*self.storage().memory
    }

    /// The process that cells are forked from.
    pub fn template_pid(&self) -> Option<u32> {
        self.services.resources.pool.get_template_pid()
    }

    /// Cancels pending loads, and unloads every plugin, the last loaded first. Running calls are not waited for.
    pub async fn shutdown(&self) -> Result<()> {
        self.tick_every(None);
        std::mem::take(&mut *self.loading.lock()).cancel();
        let (plugins, mut result) = (self.plugins(), Ok(()));
        // A stopped guard stays registered until the rest have stopped, so that it refuses their calls.
        for Plugin { entry, .. } in plugins.iter().rev() {
            entry.is_shutting_down.store(true, Ordering::Relaxed);
            result = result.and(entry.supervisor.stop(false, None).await);
        }
        for plugin in plugins.iter().rev() {
            result = result.and(plugin.stop(false, None).await);
        }
        result
    }

    pub(crate) fn store(&self) -> &Store {
        &self.services.resources.store
    }

    pub(crate) fn storage(&self) -> &Storage {
        &self.services.resources.storage
    }

    pub(crate) fn remote(&self) -> &Remote {
        &self.services.resources.remote
    }

    pub(crate) fn directories(&self) -> &BaseDirectories {
        &self.services.resources.environment.directories
    }
}

impl std::fmt::Debug for Host {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("Host").field("plugins", &self.plugins()).finish_non_exhaustive()
    }
}
