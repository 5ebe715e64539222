//! From a plugin's files to a cell in which its code has been evaluated.

use std::path::Path;
use std::sync::{Arc, Weak};

use arc_swap::ArcSwap;
use async_trait::async_trait;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::Value;
use url::Url;

use super::broker::{CellBroker, HostServices, limit_storage_time};
use super::mcp_launcher;
use super::registry::{LoadOptions, PluginInstance, Source};
use super::runtime::PluginRuntime;
use super::runtime::cell::{Cell, CellGuard};
use super::runtime::environment::SpecInputs;
use super::supervisor::Launcher;
use crate::dialect::get_descriptor;
use crate::error::{Error, ErrorCode, Result};
use crate::json::Object;
use crate::manifest::permissions::from_declaration;
use crate::protocol::Dialect;
use crate::protocol::catalog::Declaration;
use crate::secrets::find_in_variable;
use crate::store::Located;
use crate::store::record::Record;
use crate::store::remote::Importer;
use crate::transport::body::Plain;

/// What the host tells a cell's JavaScript about the plugin that it is to load.
#[derive(Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
pub(crate) struct Setup<'a> {
    /// The `file:` URL of the entry module.
    entry: String,
    /// The name from a manifest file, or else from the path.
    name: String,
    /// The operator's choice of dialect, or the one that the manifest file shows.
    dialect: Option<Dialect>,
    /// The operator's choice of export.
    export: Option<&'a str>,
    /// The manifest file as it was written, if there is one.
    manifest: Option<&'a Object>,
    /// What the dialect's manifest reader adds for its adapter, such as dsh's rows.
    extra: &'a Value,
    plugin_dir: String,
    data_dir: String,
    /// The working directory: the workspace, or the data directory where there is none.
    workspace: String,
    /// The value of `process.execPath`.
    node: Option<String>,
    max_depth: usize,
}

pub(super) fn read_record(services: &HostServices, located: &Located) -> Result<Record> {
    located.candidate.clone().map_or_else(|| Record::read(&services.resources.store.plugin(&located.key).record()), Ok)
}

/// An instance with the grants that follow from its files alone.
pub(super) async fn create_instance(
    services: &HostServices,
    (source, options): (&Source, &LoadOptions),
    mut located: Located,
    load_id: u64,
) -> Result<Arc<PluginInstance>> {
    let (package, mut options) = (&mut located.package, options.clone());
    if package.is_mcp_server() || options.dialect == Some(Dialect::Mcp) {
        package.override_dialect(options.dialect);
    }
    // Only a running server can be described. If it asks for nothing, all that it has is the operator's own grants.
    options.describe_only &= !(package.is_mcp_server() && package.manifest.permissions.is_empty());
    let (resources, record) = (&services.resources, read_record(services, &located)?);
    let instance = Arc::new(PluginInstance::new(
        (source.clone(), resources.store.plugin(&located.key), located),
        (options, &services.pipeline.limits),
        load_id,
        Arc::clone(&services.registry.sink),
        Arc::clone(&resources.environment),
    ));
    let settings =
        limit_storage_time(instance.limits.load_timeout, resources.storage.config.load(&instance.located.key))
            .await??;
    instance.permissions.apply_record(record, &settings)?;
    // An error of evaluation can already quote a secret.
    instance.merge_settings(settings.clone());
    instance.known_settings.lock().await.values = settings;
    let requests = instance.permissions.add_requests(&instance.get_package().manifest.permissions)?;
    instance.permissions.ask_consent(requests).await?;
    let resolved = Arc::clone(&instance.permissions.get());
    let importer = Importer {
        name: &instance.get_name(),
        version: &instance.located.version,
        package: instance.get_package(),
        grants: &resolved.resolution.grants,
        running: false,
        on_denial: &|access| instance.permissions.record_access(access, false),
    };
    resources.remote.prefetch_dependencies(importer).await;
    Ok(instance)
}

/// Adopts what the code declares, and gets consent where that is needed.
pub(super) async fn apply_declaration(instance: &PluginInstance, declaration: Declaration) -> Result<()> {
    let declared = from_declaration(declaration.permissions.as_ref())?;
    let implied = declaration.dialect.map(|dialect| get_descriptor(dialect).implied_permissions()).unwrap_or_default();
    instance.set_declaration(declaration);
    let requests = instance.permissions.add_requests(&declared)?;
    // The plugin did not ask for these, so nobody is asked either. A denial says how to allow one.
    instance.permissions.add_requests(&implied)?;
    instance.permissions.ask_consent(requests).await
}

/// Starts a cell, and evaluates the plugin's code in it.
pub(super) async fn spawn_cell(
    services: &Arc<HostServices>,
    instance: &Arc<PluginInstance>,
    is_installing: bool,
) -> Result<(CellGuard, Declaration)> {
    let no_cell = |cause| Error::new(ErrorCode::Unavailable, format!("cannot start a cell: {cause}"));
    let (environment, package) = (&services.resources.environment, instance.get_package());
    let (pool, threaded) = (&services.resources.pool, instance.options.threaded);
    let server_settings = match instance.is_mcp_server() {
        true => Some(mcp_launcher::read_server_settings(instance).await?),
        false => None,
    };
    let process = if server_settings.is_some() { pool.fork_with_stdio(threaded) } else { pool.take_process(threaded) };
    let process = process.map_err(no_cell)?;
    let resolved = Arc::clone(&instance.permissions.get());
    let (mut spec, implicit_permissions) = environment.build_spec(SpecInputs {
        name: instance.get_name().to_string(),
        located: &instance.located,
        dir: &instance.dir,
        grants: resolved.effective.clone(),
        withheld: resolved.resolution.withheld_rules.clone(),
        limits: instance.limits.clone(),
    })?;
    if let Some(settings) = &server_settings {
        mcp_launcher::adapt_spec(instance, settings, &mut spec)?;
    }
    let server_extra = server_settings.map(|settings| serde_json::json!({ "args": settings.arguments }));
    instance.acquire_temp_directory();
    instance.logger.masker.add(spec.environment.iter().flat_map(|(name, value)| find_in_variable(name, value)));
    let to_text = |path: &Path| path.to_string_lossy().into_owned();
    let setup = Setup {
        entry: Url::from_file_path(&spec.entry).map(String::from).unwrap_or_default(),
        name: package.name(),
        dialect: instance.options.dialect.or(package.manifest.dialect),
        export: instance.options.export.as_deref().or(package.manifest.export.as_deref()),
        manifest: package.manifest.raw.as_ref(),
        extra: server_extra.as_ref().unwrap_or(&package.manifest.extra),
        plugin_dir: to_text(&package.root),
        data_dir: to_text(&instance.dir.data()),
        workspace: to_text(&spec.working_dir),
        node: spec.node.as_deref().map(to_text),
        max_depth: instance.limits.nesting,
    };
    let broker = Arc::new(CellBroker::new(services, Arc::clone(instance), is_installing));
    let cell =
        Cell::start(process, (spec, implicit_permissions), instance.dir.temp(), Arc::clone(&instance.logger), broker);
    let cell = CellGuard::new(cell.map_err(no_cell)?);
    instance.add_cell(&cell);
    let start = tokio::time::Instant::now();
    match cell.run_step("load", Plain(setup), "loading").await {
        Ok(_) if instance.is_mcp_server() => Ok((cell, mcp_launcher::create_declaration())),
        Ok(declaration) => Ok((cell, declaration)),
        Err(error) => {
            cell.discard().await;
            Err(instance.logger.add_remedy(error, start))
        }
    }
}

/// Evaluates a plugin with what its files ask for, and again only if its code asks for something else.
pub(super) async fn evaluate(
    services: &Arc<HostServices>,
    instance: &Arc<PluginInstance>,
    is_installing: bool,
) -> Result<CellGuard> {
    let (permissions, before) = (&instance.permissions, Arc::clone(&instance.permissions.get()));
    permissions.record_exposure(false).await?;
    let (cell, declaration) = match spawn_cell(services, instance, is_installing).await {
        Ok(evaluated) => evaluated,
        Err(error) => return permissions.record_exposure(true).await.and(Err(explain_early_denial(instance, error))),
    };
    apply_declaration(instance, declaration).await?;
    permissions.record_exposure(true).await?;
    let after = Arc::clone(&permissions.get());
    if !before.differs_in_cell(&after) {
        if before.resolution.withheld_rules != after.resolution.withheld_rules {
            cell.send_notice("withheld", &Plain(&after.resolution.withheld_rules));
        }
        return Ok(cell);
    }
    cell.discard().await;
    Ok(spawn_cell(services, instance, is_installing).await?.0)
}

fn explain_early_denial(instance: &PluginInstance, error: Error) -> Error {
    let hint = match error.code {
        _ if instance.is_mcp_server() => return error,
        ErrorCode::PermissionDenied if instance.options.describe_only => {
            "a plugin that is only being described has neither the network nor your files, whatever is granted"
        }
        ErrorCode::PermissionDenied if instance.get_package().manifest.raw.is_none() => {
            "permissions declared in code apply only once it has loaded: I/O during load needs a manifest.json or flags"
        }
        _ => return error,
    };
    let help = error.help.iter().map(String::as_str).chain([hint]).collect::<Vec<_>>().join("\n");
    error.with_help(help)
}

/// The runtime that runs `instance` in `cell`, which has been evaluated.
pub(super) async fn create_runtime(
    services: &Arc<HostServices>,
    instance: &Arc<PluginInstance>,
    cell: &Arc<Cell>,
) -> Result<Arc<dyn PluginRuntime>> {
    let cell = Arc::clone(cell);
    if instance.is_mcp_server() {
        return Ok(Arc::new(mcp_launcher::create_server(services, instance, cell).await?));
    }
    Ok(cell)
}

/// Starts the cells of one instance.
pub(super) struct CellLauncher {
    pub services: Weak<HostServices>,
    pub instance: Arc<PluginInstance>,
    /// The plugin's current instance, which this one becomes when it has started.
    pub current: Arc<ArcSwap<PluginInstance>>,
    /// A cell that has been evaluated already, to be used first.
    pub evaluated: Mutex<Option<CellGuard>>,
}

#[async_trait]
impl Launcher for CellLauncher {
    async fn spawn(&self) -> Result<Arc<dyn PluginRuntime>> {
        let evaluated = self.evaluated.lock().take();
        let services =
            self.services.upgrade().ok_or_else(|| Error::new(ErrorCode::Cancelled, "the host has stopped"))?;
        let cell = match evaluated {
            Some(cell) => cell,
            None => {
                self.instance.permissions.record_exposure(true).await?;
                spawn_cell(&services, &self.instance, false).await?.0
            }
        };
        let runtime = create_runtime(&services, &self.instance, &cell).await?;
        cell.release();
        Ok(runtime)
    }

    fn publish(&self) {
        self.current.store(Arc::clone(&self.instance));
        self.services.upgrade().inspect(|services| services.registry.publish_change(&self.instance.get_name()));
    }
}
