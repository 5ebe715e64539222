//! One loaded version of a plugin: its files, its settings and what it offers. It outlives its cells.

use std::collections::{BTreeMap, BTreeSet};
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, AtomicU64};
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use parking_lot::Mutex;

use super::options::{LoadOptions, Source};
use super::permissions::PluginPermissions;
use crate::dialect::Package;
use crate::grants::{Permission, Service};
use crate::host::runtime::cell::Cell;
use crate::host::runtime::environment::HostEnvironment;
use crate::host::runtime::mcp::ClientState;
use crate::host::telemetry::{EventSink, GrantTarget, PluginLogger};
use crate::json::Object;
use crate::limits::Limits;
use crate::protocol::Dialect;
use crate::protocol::catalog::{Catalog, Declaration};
use crate::storage::settings::{find_secrets, type_value};
use crate::store::temp::TempLease;
use crate::store::{Located, PluginDir};

/// The stored settings as an instance last read or wrote them.
#[derive(Default)]
pub(crate) struct KnownSettings {
    pub values: Object,
    /// What the plugin writes as it starts. Two hosts would reload each other without end over these.
    pub startup_keys: BTreeSet<String>,
}

pub(crate) struct PluginInstance {
    pub source: Source,
    pub located: Located,
    pub dir: PluginDir,
    pub options: LoadOptions,
    pub limits: Limits,
    pub logger: Arc<PluginLogger>,
    pub permissions: PluginPermissions,
    /// The id of the load that first brought the plugin, which orders it among the others.
    pub load_id: u64,
    declaration: ArcSwap<Declaration>,
    pub catalog: ArcSwap<Catalog>,
    /// The number of the cell whose catalog that is. What the others report is ignored.
    pub catalog_owner: AtomicU64,
    /// Whether any of its cells has shown a guard's hook, even one that failed to start.
    pub has_shown_guard: AtomicBool,
    /// The local modules that it was found to import.
    pub files: Mutex<Vec<PathBuf>>,
    pub known_settings: tokio::sync::Mutex<KnownSettings>,
    pub mcp_state: Arc<Mutex<ClientState>>,
    cells: Mutex<Vec<Weak<Cell>>>,
    temp_lease: Mutex<Option<TempLease>>,
}

impl PluginInstance {
    pub fn new(
        (source, dir, located): (Source, PluginDir, Located),
        (options, default_limits): (LoadOptions, &Limits),
        load_id: u64,
        sink: Arc<EventSink>,
        environment: Arc<HostEnvironment>,
    ) -> Self {
        let mut limits = options.limits.clone().unwrap_or_else(|| default_limits.clone());
        limits.nesting = limits.nesting.min(Limits::MAX_NESTING);
        let logger = Arc::new(PluginLogger::new(&located.package.name(), sink, &dir, limits.log_rate));
        if located.package.is_mcp_server() {
            let (plugin, directories) = (source.format_argument(&located), environment.directories.clone());
            let _ = logger.grant_target.set(GrantTarget { plugin, directories });
        }
        // An install's first start, and a description, leave no trace in the record.
        let record_path = (located.candidate.is_none() && !options.describe_only).then(|| dir.record());
        Self {
            permissions: PluginPermissions::new(options.clone(), record_path, Arc::clone(&logger), environment),
            source,
            located,
            dir,
            options,
            limits,
            logger,
            load_id,
            declaration: ArcSwap::default(),
            catalog: ArcSwap::default(),
            catalog_owner: AtomicU64::new(0),
            has_shown_guard: AtomicBool::new(false),
            files: Mutex::default(),
            known_settings: tokio::sync::Mutex::default(),
            mcp_state: Arc::default(),
            cells: Mutex::default(),
            temp_lease: Mutex::default(),
        }
    }

    pub fn get_name(&self) -> Arc<str> {
        self.logger.get_name()
    }

    pub fn get_package(&self) -> &Package {
        &self.located.package
    }

    pub fn is_mcp_server(&self) -> bool {
        self.get_package().is_mcp_server()
    }

    pub fn get_catalog(&self) -> Arc<Catalog> {
        self.catalog.load_full()
    }

    pub fn get_declaration(&self) -> Arc<Declaration> {
        self.declaration.load_full()
    }

    /// Adopts what the code declares, except for its permissions.
    pub fn set_declaration(&self, declaration: Declaration) {
        // A manifest file or an installed name outranks the code. A package.json does so only where it shows the dialect.
        let manifest = &self.get_package().manifest;
        let is_named = self.located.key == *self.get_name()
            || manifest.name.is_some() && (manifest.raw.is_some() || manifest.dialect.is_some());
        if let Some(name) = declaration.name.as_deref().filter(|name| !name.is_empty() && !is_named) {
            self.logger.set_name(name.into());
        }
        self.declaration.store(Arc::new(declaration));
    }

    pub fn get_version(&self) -> String {
        let declared = || self.get_declaration().version.clone();
        self.get_package().manifest.version.clone().or_else(declared).unwrap_or_else(|| "0.0.0".to_owned())
    }

    pub fn get_summary(&self) -> String {
        let declared = || self.get_declaration().description.clone();
        self.get_package().manifest.description.clone().or_else(declared).unwrap_or_default()
    }

    pub fn get_dialect(&self) -> Dialect {
        self.get_declaration().dialect.unwrap_or(Dialect::Cortex)
    }

    pub fn get_dependencies(&self) -> BTreeMap<String, String> {
        let mut all = self.get_declaration().dependencies.clone().unwrap_or_default();
        all.extend(self.get_package().manifest.dependencies.clone());
        all
    }

    pub fn has_service(&self, service: Service) -> bool {
        self.permissions.get().effective.has(service)
    }

    pub fn sees_all_plugins(&self) -> bool {
        self.has_service(Service::Tools) || self.has_service(Service::Calls)
    }

    /// Whether its cell mirrors anything about other plugins.
    pub fn mirrors_peers(&self) -> bool {
        self.sees_all_plugins() || self.has_service(Service::Llm) || !self.get_dependencies().is_empty()
    }

    /// A declared dependency needs no grant, as long as it has no permission that the caller lacks.
    pub fn may_call_without_grant(&self, callee: &Self) -> bool {
        let (ours, theirs) = (self.permissions.get(), callee.permissions.get());
        let has_no_more = || theirs.effective.allow.iter().all(|rule: &Permission| ours.effective.allows(rule));
        self.located.key == callee.located.key
            || self.get_dependencies().contains_key(&*callee.get_name()) && has_no_more()
    }

    /// The defaults, under the `stored` settings, under the operator's for this run. Their secrets are masked from now on.
    pub fn merge_settings(&self, stored: Object) -> Object {
        let manifest = &self.get_package().manifest;
        let mut values = self.get_declaration().settings.clone().unwrap_or_default();
        values.extend(manifest.defaults.clone());
        values.extend(stored);
        for (key, value) in &self.options.settings {
            match (values.get_mut(key), type_value(&manifest.settings, key, value)) {
                (Some(serde_json::Value::Object(stored)), serde_json::Value::Object(given)) => stored.extend(given),
                (_, value) => drop(values.insert(key.clone(), value)),
            }
        }
        self.logger.masker.add(find_secrets(&values, &manifest.settings));
        values
    }

    /// Keeps the temp directory from being emptied until [`Self::release_temp_directory`].
    pub fn acquire_temp_directory(&self) {
        self.temp_lease.lock().get_or_insert_with(|| TempLease::acquire(&self.dir));
    }

    pub fn release_temp_directory(&self) {
        self.temp_lease.lock().take();
    }

    pub fn add_cell(&self, cell: &Arc<Cell>) {
        let mut cells = self.cells.lock();
        cells.retain(|cell| cell.strong_count() > 0);
        cells.push(Arc::downgrade(cell));
    }

    /// Its cells that are starting, ready or draining.
    pub fn list_cells(&self) -> Vec<Arc<Cell>> {
        self.cells.lock().iter().filter_map(Weak::upgrade).collect()
    }
}
