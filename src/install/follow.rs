//! Applies installs, updates, removals, settings and permission changes to a running host.
//!
//! Each action runs in a task of its own, so that a slow reload delays no later change.

use std::collections::{BTreeMap, BTreeSet};
use std::fmt;
use std::sync::Arc;
use std::time::Duration;

use futures_util::StreamExt;
use futures_util::stream::{BoxStream, SelectAll};
use tokio::task::JoinSet;
use tokio::time::Instant;

use super::monitor::StoreMonitor;
use crate::error::{Error, Result};
use crate::host::{Host, Load, Plugin};
use crate::json::Object;
use crate::store::Store;
use crate::store::record::Record;

/// How often failed guards are loaded again, and replaced versions that were still leased are deleted.
const RETRY_INTERVAL: Duration = Duration::from_secs(5);
/// Bounds the rate of scans, and so of loads of a plugin whose failing start-up writes its own settings.
const MIN_SCAN_INTERVAL: Duration = Duration::from_millis(50);

/// With `Some`, the server offers every enabled plugin, and this prepares the load of a new one.
/// With `None`, only the loaded plugins are followed.
pub(crate) type Selector = Option<Arc<dyn Fn(Load) -> Result<Load> + Send + Sync>>;

/// What a [`StoreWatcher`] did to the plugin with this name.
#[derive(Debug)]
pub(crate) enum StoreChange {
    Loaded(String),
    Reloaded(String),
    Unloaded(String),
    /// The version that was running, if any, still is.
    Failed(String, Error),
}

impl fmt::Display for StoreChange {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loaded(name) => write!(f, "loaded {name}"),
            Self::Reloaded(name) => write!(f, "reloaded {name}"),
            Self::Unloaded(name) => write!(f, "unloaded {name}"),
            Self::Failed(name, error) => write!(f, "cannot apply the store's changes to {name}: {error}"),
        }
    }
}

/// The result of a task for one plugin.
enum Completion {
    /// Whether it was reloaded.
    Applied(Result<bool>),
    Unloaded(Result<()>),
    /// Whether no replaced version remains.
    Collected(bool),
}

/// The inputs of an enabled plugin's load. A load that failed is repeated only when they change.
#[derive(PartialEq)]
struct Revision {
    record: Option<Record>,
    /// `None` until they have been read.
    settings: Option<Object>,
}

impl Revision {
    fn read(store: &Store, name: &str, settings: Option<Object>) -> Self {
        Self { record: Record::read(&store.plugin(name).record()).ok().map(Record::into_decisions), settings }
    }

    fn differs_from(&self, earlier: &Self) -> bool {
        self.record != earlier.record || earlier.settings.is_some() && self.settings != earlier.settings
    }
}

/// Keeps a host's plugins consistent with its store.
pub(crate) struct StoreWatcher {
    host: Host,
    selector: Selector,
    monitor: StoreMonitor,
    /// Plugins that stay loaded when they are disabled.
    named: Vec<String>,
    /// The server's first loads, with which a guard that failed is loaded again.
    initial_loads: Vec<Load>,
    /// The inputs of each of `initial_loads` when it was last started, by its index.
    initial_revisions: BTreeMap<usize, Revision>,
    /// Each plugin that was seen to be installed, even if it no longer is.
    installed: BTreeSet<String>,
    /// Each plugin that was selected because it is enabled. `None` if it no longer is.
    selected: BTreeMap<String, Option<Revision>>,
    /// The plugins that the latest change has been applied to. `None` before the first change.
    checked: Option<BTreeSet<String>>,
    /// The plugins that this watcher is loading or unloading.
    busy: BTreeSet<String>,
    /// The last load error that was reported for each plugin.
    reported_errors: BTreeMap<String, String>,
    /// The plugins whose replaced versions could not be deleted yet.
    uncollected: BTreeSet<String>,
    needs_scan: bool,
    needs_guard_retry: bool,
    next_scan: Instant,
    next_retry: Instant,
    tasks: JoinSet<(String, Completion)>,
    loads: SelectAll<BoxStream<'static, (String, Result<Plugin>)>>,
    changes: Vec<StoreChange>,
}

impl StoreWatcher {
    /// Follows the changes from now on, so create it before selecting the first loads. With a
    /// `selector`, the caller loads the plugins that are enabled now.
    pub fn new(host: &Host, selector: Selector) -> Self {
        let (store, now) = (host.store(), Instant::now());
        let monitor = StoreMonitor::new(store);
        let enabled = if selector.is_some() { store.list_enabled().unwrap_or_default() } else { Vec::new() };
        let selected = enabled.iter().map(|name| (name.clone(), Some(Revision::read(store, name, None)))).collect();
        Self {
            host: host.clone(),
            selector,
            monitor,
            named: Vec::new(),
            initial_loads: Vec::new(),
            initial_revisions: BTreeMap::new(),
            installed: BTreeSet::from_iter(enabled),
            selected,
            checked: None,
            busy: BTreeSet::new(),
            reported_errors: BTreeMap::new(),
            uncollected: BTreeSet::new(),
            needs_scan: true,
            needs_guard_retry: false,
            next_scan: now,
            next_retry: now + RETRY_INTERVAL,
            tasks: JoinSet::new(),
            loads: SelectAll::new(),
            changes: Vec::new(),
        }
    }

    /// Keeps the plugins in `names` loaded when they are disabled. Without a selector, all are kept.
    pub fn with_named(mut self, names: &[String]) -> Self {
        self.named = names.to_vec();
        self
    }

    /// Retries a failed guard with its load from `loads`. Without one, only the selector can retry it.
    pub fn with_initial_loads(mut self, loads: Vec<Load>) -> Self {
        self.initial_loads = loads;
        self
    }

    /// Applies changes until there is something to report. It is cancel safe.
    pub async fn next(&mut self) -> Vec<StoreChange> {
        while self.changes.is_empty() {
            if self.monitor.take_change() {
                (self.checked, self.needs_scan, self.needs_guard_retry) = (Some(BTreeSet::new()), true, true);
            }
            self.check_loaded_plugins();
            if self.needs_scan && Instant::now() >= self.next_scan {
                self.scan_store().await;
                self.retry_named_servers().await;
                let should_retry = std::mem::take(&mut self.needs_guard_retry);
                self.check_failed_guards(should_retry);
                (self.needs_scan, self.next_scan) = (false, Instant::now() + MIN_SCAN_INTERVAL);
            }
            if Instant::now() >= self.next_retry {
                self.next_retry = Instant::now() + RETRY_INTERVAL;
                self.check_failed_guards(true);
                for name in std::mem::take(&mut self.uncollected) {
                    self.start_collection(name);
                }
            }
            if self.changes.is_empty() {
                self.wait_for_event().await;
            }
        }
        std::mem::take(&mut self.changes)
    }

    async fn wait_for_event(&mut self) {
        let host = self.host.clone();
        tokio::select! {
            () = self.monitor.wait() => {}
            () = tokio::time::sleep_until(self.next_scan), if self.needs_scan => {}
            // A load that began before a change may have read the earlier record.
            true = host.wait_for_load(), if self.checked.is_some() => {}
            Some(Ok((name, completion))) = self.tasks.join_next() => self.complete_task(name, completion),
            Some((name, result)) = self.loads.next() => self.complete_load(name, result),
        }
    }

    /// Unloads or refreshes each loaded plugin that has not seen the latest change.
    fn check_loaded_plugins(&mut self) {
        let Some(mut checked) = self.checked.take() else { return };
        for plugin in self.host.plugins() {
            let name = plugin.name().to_owned();
            if !checked.insert(name.clone()) {
                continue;
            }
            if plugin.key() == name && self.is_withdrawn(&name) {
                self.start_unload(name);
            } else {
                self.tasks.spawn(async move { (name, Completion::Applied(plugin.apply_store_changes().await)) });
            }
        }
        self.checked = Some(checked);
    }

    /// Whether the installed plugin `name` was removed, or was disabled and is loaded only because it was enabled.
    fn is_withdrawn(&self, name: &str) -> bool {
        let store = self.host.store();
        let is_selected = self.selected.contains_key(name) && !self.named.iter().any(|named| named == name);
        matches!(store.is_installed(name), Ok(false)) || is_selected && !store.is_enabled(name)
    }

    /// Loads the enabled plugins that are new, or whose load failed with other inputs.
    async fn scan_store(&mut self) {
        let host = self.host.clone();
        // The next change repeats the scan.
        let Ok(mut enabled) = host.store().installed() else { return };
        self.installed.extend(enabled.clone());
        enabled.retain(|name| self.selector.is_some() && host.store().is_enabled(name));
        let mut revisions = BTreeMap::new();
        for name in enabled {
            let settings = host.storage().config.load(&name).await.ok();
            let revision = Revision::read(host.store(), &name, settings);
            revisions.insert(name, revision);
        }

        let mut loads = Vec::new();
        for (name, revision) in &mut self.selected {
            if !revisions.contains_key(name) {
                *revision = None;
            }
        }
        // A busy plugin keeps its revision, and is scanned again when its task completes.
        revisions.retain(|name, _| !self.busy.contains(name));
        for (name, revision) in revisions {
            let earlier = self.selected.get(&name).and_then(Option::as_ref);
            if earlier.is_none_or(|earlier| revision.differs_from(earlier))
                && host.plugin(&name).is_err()
                && let Some(load) = self.select_load(&name)
            {
                self.busy.insert(name.clone());
                loads.push(load);
            }
            self.selected.insert(name, Some(revision));
        }
        if !loads.is_empty() {
            self.loads.push(host.start_loading(loads).boxed());
        }
    }

    /// Loads again each MCP server that the operator named and that failed to start, if its grants or settings changed.
    async fn retry_named_servers(&mut self) {
        let host = self.host.clone();
        let loads = if self.selector.is_none() { self.initial_loads.clone() } else { Vec::new() };
        for (index, load) in loads.into_iter().enumerate() {
            let Some(located) = load.locate().ok().filter(|located| load.is_mcp_server(located)) else { continue };
            let (name, settings) = (located.package.name(), host.storage().config.load(&located.key).await.ok());
            if self.busy.contains(&name) {
                continue;
            }
            let revision = Revision::read(host.store(), &located.key, settings);
            let has_changed = self.initial_revisions.get(&index).is_some_and(|earlier| revision.differs_from(earlier));
            self.initial_revisions.insert(index, revision);
            if has_changed && host.plugin(&name).is_err() {
                self.busy.insert(name.clone());
                self.loads.push(host.start_loading(vec![load]).map(move |(_, result)| (name.clone(), result)).boxed());
            }
        }
    }

    fn select_load(&mut self, name: &str) -> Option<Load> {
        let selected = self.selector.as_ref()?(self.host.load(name));
        selected.map_err(|error| self.report_load_error(name.to_owned(), error)).ok()
    }

    /// Unloads each failed guard that was withdrawn. With `should_retry`, loads the others again.
    fn check_failed_guards(&mut self, should_retry: bool) {
        for (name, error) in self.host.failed_guards() {
            if self.busy.contains(&name) {
                continue;
            }
            // Whoever loaded it has reported this error.
            self.reported_errors.entry(name.clone()).or_insert_with(|| error.to_string());
            let initial_load = self.find_initial_load(&name);
            // A guard that was loaded from a path is unaffected by an installed plugin of the same name.
            let is_from_store = self.installed.contains(&name)
                && initial_load.as_ref().is_none_or(|load| load.path().as_os_str() == name.as_str());
            if is_from_store && self.is_withdrawn(&name) {
                self.start_unload(name);
            } else if should_retry
                && let Some(load) = initial_load.or_else(|| is_from_store.then(|| self.select_load(&name)).flatten())
            {
                self.busy.insert(name.clone());
                let results = self.host.start_loading(vec![load]);
                self.loads.push(results.map(move |(_, result)| (name.clone(), result)).boxed());
            }
        }
    }

    fn find_initial_load(&self, name: &str) -> Option<Load> {
        let expanded = self.initial_loads.iter().cloned().flat_map(Load::expand);
        expanded.filter_map(|(_, load)| load.ok()).find(|load| {
            load.path().as_os_str() == name || load.locate().is_ok_and(|located| located.package.name() == name)
        })
    }

    fn start_unload(&mut self, name: String) {
        if self.busy.insert(name.clone()) {
            let host = self.host.clone();
            self.tasks.spawn(async move {
                let result = host.unload(&name).await;
                (name, Completion::Unloaded(result))
            });
        }
    }

    fn start_collection(&mut self, name: String) {
        let store = self.host.store().clone();
        self.tasks.spawn_blocking(move || {
            let is_complete = match store.try_lock_installs() {
                Ok(Some(lock)) => lock.collect_garbage(&store.plugin(&name)).unwrap_or(true),
                Ok(None) => false,
                // A retry cannot help, and the next install deletes the files.
                Err(_) => true,
            };
            (name, Completion::Collected(is_complete))
        });
    }

    fn complete_task(&mut self, name: String, completion: Completion) {
        match completion {
            Completion::Applied(Ok(false)) | Completion::Collected(true) => {}
            Completion::Collected(false) => drop(self.uncollected.insert(name)),
            Completion::Applied(Err(error)) => self.changes.push(StoreChange::Failed(name, error)),
            Completion::Applied(Ok(true)) => {
                if self.host.plugin(&name).is_ok_and(|plugin| plugin.key() == name) {
                    self.start_collection(name.clone());
                }
                self.changes.push(StoreChange::Reloaded(name));
            }
            Completion::Unloaded(result) => {
                self.release(&name);
                self.selected.remove(&name);
                self.reported_errors.remove(&name);
                self.start_collection(name.clone());
                self.changes.extend(result.err().map(|error| StoreChange::Failed(name.clone(), error)));
                self.changes.push(StoreChange::Unloaded(name));
            }
        }
    }

    fn complete_load(&mut self, name: String, result: Result<Plugin>) {
        self.release(&name);
        match result {
            Ok(_) => {
                self.reported_errors.remove(&name);
                self.changes.push(StoreChange::Loaded(name));
            }
            Err(error) => self.report_load_error(name, error),
        }
    }

    /// Marks `name` for another check, since the store may have changed while it was busy.
    fn release(&mut self, name: &str) {
        self.busy.remove(name);
        if let Some(checked) = &mut self.checked {
            checked.remove(name);
        }
        self.needs_scan = true;
    }

    /// Reports `error` unless it repeats the last one, as that of a failed guard does at each retry.
    fn report_load_error(&mut self, name: String, error: Error) {
        if self.reported_errors.insert(name.clone(), error.to_string()) != Some(error.to_string()) {
            self.changes.push(StoreChange::Failed(name, error));
        }
    }
}
