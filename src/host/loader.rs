//! Runs loads: each on its own, waiting only for the plugins that it needs.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use arc_swap::ArcSwap;
use parking_lot::Mutex;
use tokio::sync::Semaphore;

use super::broker::HostServices;
use super::catalog_cache::CachedCatalog;
use super::launcher::{CellLauncher, create_instance, create_runtime, evaluate, read_record};
use super::mcp_launcher;
use super::registry::pending::{FailedGuard, PendingLoad};
use super::registry::{Consent, LoadOptions, PluginEntry, PluginInstance, Source};
use super::runtime::PluginRuntime;
use super::runtime::cell::CellGuard;
use super::runtime::pool::PRELOAD_THRESHOLD;
use super::supervisor::Supervisor;
use crate::dialect::get_descriptor;
use crate::error::Result;
use crate::grants::{Permission, Service};
use crate::protocol::Dialect;
use crate::protocol::catalog::is_guard_hook;
use crate::store::Located;
use crate::store::record::Record;

/// How many plugins of a set are evaluated at once.
const PARALLEL_LOADS: usize = 16;
/// An evaluation that takes longer than this is probably waiting, and no longer counts against that.
const SLOW_EVALUATION: Duration = Duration::from_millis(500);

/// Limits how many plugins of a set are evaluated at once. The first few go ahead, so that the rest
/// find the libraries that they share in the template.
pub(super) struct EvaluationLimit {
    permits: Semaphore,
    finished_count: Mutex<usize>,
}

impl EvaluationLimit {
    pub fn new() -> Self {
        Self { permits: Semaphore::new(PRELOAD_THRESHOLD), finished_count: Mutex::new(0) }
    }

    async fn run<T>(&self, evaluation: impl Future<Output = T>) -> T {
        self.permits.acquire().await.expect("it is never closed").forget();
        let mut evaluation = Box::pin(evaluation);
        let result = tokio::time::timeout(SLOW_EVALUATION, &mut evaluation).await;
        let finished_count = {
            let mut count = self.finished_count.lock();
            *count += 1;
            *count
        };
        self.permits.add_permits(match finished_count {
            ..PRELOAD_THRESHOLD => 0,
            PRELOAD_THRESHOLD => PARALLEL_LOADS,
            _ => 1,
        });
        match result {
            Ok(result) => result,
            Err(_) => evaluation.await,
        }
    }
}

/// What is known, before its code runs, of whether a plugin guards other plugins' calls.
#[derive(Default)]
struct GuardEvidence {
    /// An earlier run, its install or its manifest shows so.
    is_known: bool,
    /// It could turn out to, and would have the grant with nobody asked.
    is_possible: bool,
    is_denied: bool,
}

impl GuardEvidence {
    fn gather(record: &Record, located: Option<&Located>, options: &LoadOptions) -> Self {
        let calls = Permission::from(Service::Calls);
        if record.denied.contains(&calls) || options.deny.contains(&calls) {
            return Self { is_denied: true, ..Self::default() };
        }
        let is_declared = match &record.installation {
            Some(installation) => installation.hooks.iter().any(|hook| is_guard_hook(hook)),
            None => located.is_some_and(|located| located.package.manifest.permissions.contains(&calls)),
        };
        let is_granted = matches!(options.consent, Consent::Accept)
            || [&options.allow, &record.granted, &record.accepted].iter().any(|set| set.contains(&calls));
        Self {
            is_known: is_declared || !record.observed.guard_hooks.is_empty(),
            is_possible: is_granted && record.installation.is_none(),
            is_denied: false,
        }
    }
}

/// One load, registered as pending from its creation until it is dropped.
pub(super) struct Loader {
    services: Arc<HostServices>,
    source: Source,
    options: LoadOptions,
    is_installing: bool,
    id: u64,
    /// Present for one of a set. Only then do calls wait for it, since nobody else waits before calling.
    limit: Option<Arc<EvaluationLimit>>,
    key: String,
    evidence: GuardEvidence,
    instance: Option<Arc<PluginInstance>>,
    failed_guard: Option<FailedGuard>,
}

impl Loader {
    pub fn new(
        services: Arc<HostServices>,
        (source, options): (Source, LoadOptions),
        is_installing: bool,
        limit: Option<Arc<EvaluationLimit>>,
    ) -> Self {
        let (key, is_in_set) = (source.get_path().display().to_string(), limit.is_some());
        let id = services.registry.loads.begin(PendingLoad {
            name: key.clone(),
            is_in_set,
            may_guard: is_in_set,
            ..PendingLoad::default()
        });
        Self {
            services,
            source,
            options,
            is_installing,
            id,
            limit,
            key,
            evidence: GuardEvidence::default(),
            instance: None,
            failed_guard: None,
        }
    }

    pub async fn run(mut self) -> Result<Arc<PluginEntry>> {
        let result = self.load().await;
        let (registry, instance) = (&self.services.registry, self.instance.as_ref());
        let name = instance.map_or_else(|| self.key.clone(), |instance| instance.get_name().to_string());
        let has_shown_guard = instance
            .is_some_and(|instance| instance.has_shown_guard.load(Relaxed) || instance.get_declaration().is_guard);
        let is_guard = self.evidence.is_known || has_shown_guard && !self.evidence.is_denied;
        let is_loaded = registry.find_entry(&name).is_some_and(|entry| entry.get_instance().located.key == self.key);
        match &result {
            Err(error) if is_guard && self.limit.is_some() && !is_loaded => {
                self.failed_guard = Some(FailedGuard { name, key: self.key.clone(), error: error.clone() });
            }
            Err(_) if !self.evidence.is_denied => {}
            _ => drop(registry.loads.remove_failed_guard(|guard| guard.key == self.key)),
        }
        result
    }

    async fn load(&mut self) -> Result<Arc<PluginEntry>> {
        let services = Arc::clone(&self.services);
        if !self.options.lazy && !self.options.threaded && self.limit.is_none() {
            services.resources.pool.prefork();
        }
        let located = self.locate()?;
        let cell = match self.limit.clone() {
            Some(limit) => limit.run(self.prepare(located)).await?,
            None => self.prepare(located).await?,
        };
        let instance = self.instance.clone().expect("it has been prepared");
        self.wait_for_prerequisites(&instance).await?;
        let runtime = match cell {
            Some(cell) => Some(activate(create_runtime(&services, &instance, &cell).await?, cell).await?),
            None => None,
        };
        if runtime.is_some() && self.options.lazy {
            CachedCatalog::write(&instance).await;
        }
        let entry = create_entry(&services, instance, runtime);
        services.registry.add(&entry)?;
        Ok(entry)
    }

    /// Finds the plugin's files, and says from its record whether calls must wait for it.
    fn locate(&mut self) -> Result<Located> {
        let (store, located) = (&self.services.resources.store, self.source.locate(&self.services.resources.store));
        // An installed guard whose files are damaged is still a guard.
        let record = match &located {
            Ok(located) => read_record(&self.services, located),
            Err(_) => Record::read(&store.plugin(&self.key).record()),
        };
        self.evidence = GuardEvidence::gather(&record.unwrap_or_default(), located.as_ref().ok(), &self.options);
        let located = located?;
        self.key.clone_from(&located.key);
        let may_guard = self.evidence.is_known || self.evidence.is_possible;
        self.services.registry.loads.update(self.id, |load| {
            (load.name, load.may_guard) = (located.package.name(), load.may_guard && may_guard)
        });
        Ok(located)
    }

    /// Sets `self.instance`. Gives its evaluated cell, unless its catalog was cached.
    async fn prepare(&mut self, located: Located) -> Result<Option<CellGuard>> {
        let (services, choices) = (&self.services, (&self.source, &self.options));
        let is_server = self.options.dialect.or(located.package.manifest.dialect) == Some(Dialect::Mcp);
        if let Some(cached) = (self.options.lazy && !is_server)
            .then(|| CachedCatalog::read(&services.resources.store.plugin(&located.key)))
            .flatten()
        {
            let instance = self.instance.insert(create_instance(services, choices, located.clone(), self.id).await?);
            if cached.restore(instance).await? {
                return Ok(None);
            }
        }
        let instance = self.instance.insert(create_instance(services, choices, located, self.id).await?);
        if self.options.lazy && is_server && mcp_launcher::restore_catalog(services, instance).await {
            return Ok(None);
        }
        evaluate(services, instance, self.is_installing).await.map(Some)
    }

    async fn wait_for_prerequisites(&self, instance: &PluginInstance) -> Result<()> {
        let (registry, name) = (&self.services.registry, instance.get_name());
        let dependencies: Vec<String> = instance.get_dependencies().into_keys().collect();
        let GuardEvidence { is_known, is_possible, is_denied } = self.evidence;
        let may_guard = is_known
            || instance.get_declaration().is_guard && !is_denied
            || is_possible && get_descriptor(instance.get_dialect()).registers_guards_dynamically;
        registry.loads.update(self.id, |load| {
            (load.name, load.dependencies, load.may_guard) =
                (name.to_string(), Some(dependencies.clone()), load.is_in_set && may_guard);
        });
        registry
            .loads
            .wait_for_dependencies(self.id, &dependencies, |name| registry.find_entry(name).is_some())
            .await?;
        // Its start-up may use the tools or the model of a plugin before it. Of two with one name, the first keeps it.
        let uses_others =
            self.limit.is_some() && (instance.has_service(Service::Tools) || instance.has_service(Service::Llm));
        registry.loads.wait_for_earlier(self.id, |earlier| uses_others || earlier.name == *name).await;
        registry.check_name(&name)?;
        registry.check_dependencies(instance)
    }
}

impl Drop for Loader {
    fn drop(&mut self) {
        self.services.registry.loads.finish(self.id, self.failed_guard.take());
    }
}

async fn activate(runtime: Arc<dyn PluginRuntime>, cell: CellGuard) -> Result<Arc<dyn PluginRuntime>> {
    match runtime.activate().await {
        Ok(()) => {
            cell.release();
            Ok(runtime)
        }
        Err(error) => {
            cell.discard().await;
            Err(error)
        }
    }
}

/// Puts `instance` under a supervisor, with its active `runtime` if it has one.
pub(super) fn create_entry(
    services: &Arc<HostServices>,
    instance: Arc<PluginInstance>,
    runtime: Option<Arc<dyn PluginRuntime>>,
) -> Arc<PluginEntry> {
    let (name, max_calls) = (instance.get_name(), instance.limits.calls_in_flight);
    let current = Arc::new(ArcSwap::new(Arc::clone(&instance)));
    let launcher = CellLauncher {
        services: Arc::downgrade(services),
        instance,
        current: Arc::clone(&current),
        evaluated: Mutex::default(),
    };
    Arc::new(PluginEntry::new(current, Supervisor::new(name, Arc::new(launcher), runtime, max_calls)))
}
