//! The loaded plugins: their order, their current versions, and who listens to what.

pub(crate) mod dependencies;
mod hooks;
mod host_tools;
mod instance;
mod options;
pub(crate) mod pending;
mod permissions;
pub(crate) mod surroundings;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use arc_swap::ArcSwap;
use parking_lot::{Mutex, RwLock};

pub(crate) use self::hooks::{HookIndex, get_required_service};
pub(crate) use self::host_tools::HOST_NAME;
use self::host_tools::HostTools;
pub(crate) use self::instance::PluginInstance;
pub(crate) use self::options::{Consent, LoadOptions, Source};
use self::pending::PendingLoads;
use super::runtime::PluginRuntime;
use super::supervisor::Supervisor;
use super::telemetry::{Event, EventSink};
use crate::error::{Error, ErrorCode, Result};
use crate::llm::Llm;
use crate::transport::body::Plain;

/// A loaded plugin, through all its versions and processes.
pub(crate) struct PluginEntry {
    pub name: Arc<str>,
    /// Replaced by the supervisor, when a new version has started.
    pub instance: Arc<ArcSwap<PluginInstance>>,
    pub supervisor: Supervisor,
    pub call_count: AtomicU64,
    pub failure_count: AtomicU64,
    /// Set before the host stops it as part of a shutdown.
    pub is_shutting_down: AtomicBool,
    /// Its starting process, once for each tool call that the start-up is waiting for.
    pub startup_callers: Mutex<Vec<Arc<dyn PluginRuntime>>>,
    /// Held from reading a new version until it has replaced the old, which its timeouts bound.
    pub reloading: tokio::sync::Mutex<()>,
}

impl PluginEntry {
    pub fn new(instance: Arc<ArcSwap<PluginInstance>>, supervisor: Supervisor) -> Self {
        let (name, (call_count, failure_count, startup_callers, reloading)) =
            (instance.load().get_name(), Default::default());
        Self {
            name,
            instance,
            supervisor,
            call_count,
            failure_count,
            is_shutting_down: false.into(),
            startup_callers,
            reloading,
        }
    }

    pub fn get_instance(&self) -> Arc<PluginInstance> {
        self.instance.load_full()
    }
}

#[derive(Default)]
struct Entries {
    /// In load order, each with the load id that it is ordered by.
    ordered: Vec<(u64, Arc<PluginEntry>)>,
    by_name: HashMap<Arc<str>, Arc<PluginEntry>>,
    /// Those that listen, provide, or mirror others. Most plugins do not, and cost the rest nothing.
    interacting: Vec<Arc<PluginEntry>>,
}

pub(crate) struct Registry {
    entries: RwLock<Entries>,
    hooks: ArcSwap<HookIndex>,
    revision: AtomicU64,
    pub loads: PendingLoads,
    pub host_tools: HostTools,
    pub sink: Arc<EventSink>,
    /// The embedder's language model, which comes before any provider.
    pub llm: Option<Arc<dyn Llm>>,
}

impl Registry {
    pub fn new(sink: Arc<EventSink>, llm: Option<Arc<dyn Llm>>) -> Self {
        let (entries, hooks, revision, loads, host_tools) = Default::default();
        Self { entries, hooks, revision, loads, host_tools, sink, llm }
    }

    pub fn get_hooks(&self) -> Arc<HookIndex> {
        self.hooks.load_full()
    }

    pub fn has_tool_hooks(&self) -> bool {
        self.hooks.load().has_tool_hooks
    }

    /// Changes whenever a plugin or a catalog does.
    pub fn get_revision(&self) -> u64 {
        self.revision.load(Ordering::Acquire)
    }

    pub fn list_entries(&self) -> Vec<Arc<PluginEntry>> {
        self.entries.read().ordered.iter().map(|(_, entry)| Arc::clone(entry)).collect()
    }

    pub fn find_entry(&self, name: &str) -> Option<Arc<PluginEntry>> {
        self.entries.read().by_name.get(name).cloned()
    }

    pub fn get_entry(&self, name: &str) -> Result<Arc<PluginEntry>> {
        let entries = self.entries.read();
        let unknown =
            || Error::unknown("this host", "plugin", name, entries.ordered.iter().map(|(_, entry)| &*entry.name));
        entries.by_name.get(name).cloned().ok_or_else(unknown)
    }

    pub fn check_name(&self, name: &str) -> Result<()> {
        self.entries.read().check_name(name)
    }

    pub fn check_dependencies(&self, instance: &PluginInstance) -> Result<()> {
        instance.get_dependencies().iter().try_for_each(|(name, range)| {
            let version = self.find_entry(name).map(|entry| entry.get_instance().get_version());
            dependencies::check_dependency(&instance.get_name(), name, range, version)
        })
    }

    pub fn add(&self, entry: &Arc<PluginEntry>) -> Result<()> {
        let mut entries = self.entries.write();
        entries.check_name(&entry.name)?;
        entries.by_name.insert(Arc::clone(&entry.name), Arc::clone(entry));
        entries.insert(entry.get_instance().load_id, Arc::clone(entry));
        drop(entries);
        self.publish_change(&entry.name);
        Ok(())
    }

    pub fn remove(&self, entry: &Arc<PluginEntry>) {
        let mut entries = self.entries.write();
        if let Some(index) = entries.ordered.iter().rposition(|(_, other)| Arc::ptr_eq(other, entry)) {
            entries.ordered.remove(index);
            entries.by_name.remove(&entry.name);
            drop(entries);
            self.publish_change(&entry.name);
        }
    }

    /// Brings the hook index, the other cells' mirrors and the embedder up to date with the plugin `name`.
    pub fn publish_change(&self, name: &str) {
        let mut entries = self.entries.write();
        if entries.by_name.get(name).is_some_and(is_interacting)
            || entries.interacting.iter().any(|entry| *entry.name == *name)
        {
            entries.interacting =
                entries.ordered.iter().map(|(_, entry)| entry).filter(|entry| is_interacting(entry)).cloned().collect();
            self.hooks.store(Arc::new(HookIndex::new(&entries.interacting)));
        }
        let interacting = entries.interacting.clone();
        drop(entries);
        self.revision.fetch_add(1, Ordering::Release);
        for instance in interacting.iter().map(|entry| entry.get_instance()).filter(|instance| instance.mirrors_peers())
        {
            self.send_surroundings(&instance);
        }
        self.sink.publish(|| Event::Changed { plugin: name.to_owned() });
    }

    pub fn send_surroundings(&self, instance: &PluginInstance) {
        for cell in instance.list_cells() {
            cell.send_notice("surroundings", &Plain(self.describe_surroundings(instance)));
        }
    }
}

fn is_interacting(entry: &Arc<PluginEntry>) -> bool {
    let instance = entry.get_instance();
    let catalog = instance.get_catalog();
    !catalog.hooks.is_empty() || !catalog.providers.is_empty() || instance.mirrors_peers()
}

impl Entries {
    fn check_name(&self, name: &str) -> Result<()> {
        if name == HOST_NAME || self.by_name.contains_key(name) {
            return Err(Error::new(
                ErrorCode::LoadFailed,
                format!("the name \"{name}\" is taken in this host already"),
            ));
        }
        Ok(())
    }

    /// Inserts `entry` by the order in which loads began, and moves its dependencies before it.
    fn insert(&mut self, load_id: u64, entry: Arc<PluginEntry>) {
        for name in entry.get_instance().get_dependencies().keys() {
            if let Some(index) = self.ordered.iter().position(|(id, other)| *id > load_id && *other.name == **name) {
                let (_, dependency) = self.ordered.remove(index);
                self.insert(load_id, dependency);
            }
        }
        let index = self.ordered.partition_point(|(id, _)| *id <= load_id);
        self.ordered.insert(index, (load_id, entry));
    }
}
