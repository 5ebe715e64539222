//! What starting an MCP server takes besides a cell: its arguments, its environment, and its cached catalog.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};

use super::broker::HostServices;
use super::catalog_cache::stamp_files;
use super::registry::PluginInstance;
use super::runtime::cell::Cell;
use super::runtime::mcp::{McpServer, ServerConfig};
use crate::dialect::mcp::ServerSettings;
use crate::digest::to_hex;
use crate::error::Result;
use crate::grants::Permission;
use crate::protocol::catalog::{Catalog, Declaration};
use crate::protocol::mcp::McpCatalog;
use crate::protocol::spec::Spec;
use crate::protocol::{Dialect, VERSION};
use crate::store::files;

/// A lazily loaded server that was started only to be listed is stopped after this long without a request.
const UNUSED_TIMEOUT: Duration = Duration::from_secs(10);
/// How many catalogs of one server are kept, for different arguments, grants and clients.
const MAX_CACHED_CATALOGS: usize = 16;

pub(super) async fn read_server_settings(instance: &PluginInstance) -> Result<ServerSettings> {
    let stored = instance.known_settings.lock().await.values.clone();
    ServerSettings::parse(&instance.merge_settings(stored), instance.get_package())
}

pub(super) fn create_declaration() -> Declaration {
    Declaration { dialect: Some(Dialect::Mcp), ..Declaration::default() }
}

/// Gives the cell the server's entry, its variables and its private home.
pub(super) fn adapt_spec(instance: &PluginInstance, settings: &ServerSettings, spec: &mut Spec) -> Result<()> {
    spec.entry.clone_from(&settings.entry);
    spec.is_main = true;
    let mut variables = settings.variables.clone();
    let has_real_home = spec.grants.allow.contains(&Permission::Env(Some("HOME".to_owned())));
    if !has_real_home && variables.iter().all(|(name, _)| name != "HOME") {
        let home = instance.dir.data().join("home");
        if !home.is_dir() && !files::is_read_only(&home) {
            files::create_private_dir(&home)?;
        }
        variables.push(("HOME".to_owned(), home.display().to_string()));
    }
    spec.environment.retain(|(name, _)| variables.iter().all(|(replacement, _)| replacement != name));
    spec.environment.extend(variables);
    Ok(())
}

#[derive(Deserialize, Serialize)]
struct CachedListing {
    files: Vec<PathBuf>,
    stamps: Value,
    catalog: McpCatalog,
}

/// The file of the catalog for this version, these settings, variables and grants, and a client with `capabilities`.
async fn get_cache_path(instance: &PluginInstance, capabilities: &Value) -> PathBuf {
    let settings = instance.merge_settings(instance.known_settings.lock().await.values.clone());
    let (package, permissions) = (instance.get_package(), Arc::clone(&instance.permissions.get()));
    // `_` and `SHLVL` are the shell's, and differ between otherwise equal runs.
    let mut variables: Vec<_> = std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
        .filter(|(name, _)| !matches!(name.as_str(), "_" | "SHLVL"))
        .filter(|(name, _)| permissions.effective.allows(&Permission::Env(Some(name.clone()))))
        .collect();
    variables.sort();
    let mut inputs = json!([
        VERSION,
        package.entry.to_string_lossy(),
        package.manifest.version,
        settings,
        variables,
        permissions.effective,
        capabilities,
    ]);
    inputs.sort_all_objects();
    let name = format!("{}.json", to_hex(&Sha256::digest(inputs.to_string())[..16]));
    instance.dir.root().join("catalogs").join(name)
}

/// Gives `instance` the catalog of an earlier start, if there is one and its files are unchanged.
pub(super) async fn restore_catalog(services: &HostServices, instance: &PluginInstance) -> bool {
    let path = get_cache_path(instance, &services.mcp_client.get_capabilities()).await;
    let cached = std::fs::read(path).ok().and_then(|json| serde_json::from_slice::<CachedListing>(&json).ok());
    let Some(cached) = cached.filter(|cached| stamp_files(&cached.files) == cached.stamps) else { return false };
    instance.set_declaration(create_declaration());
    instance.catalog.store(Arc::new(Catalog::from_mcp(cached.catalog)));
    *instance.files.lock() = cached.files;
    true
}

/// A cache that cannot be written only costs the next load a start. A torn file is not parsed.
fn write_catalog(path: &Path, files: Vec<PathBuf>, catalog: McpCatalog) {
    let Some(directory) = path.parent() else { return };
    let Ok(json) = serde_json::to_vec(&CachedListing { stamps: stamp_files(&files), files, catalog }) else { return };
    if std::fs::read(path).is_ok_and(|stored| stored == json) || files::create_private_dir(directory).is_err() {
        return;
    }
    let _ = std::fs::write(path, json);
    let entries = std::fs::read_dir(directory).into_iter().flatten().flatten();
    let mut catalogs: Vec<_> =
        entries.filter_map(|entry| Some((entry.metadata().ok()?.modified().ok()?, entry.path()))).collect();
    catalogs.sort();
    for (_, oldest) in catalogs.iter().rev().skip(MAX_CACHED_CATALOGS) {
        let _ = std::fs::remove_file(oldest);
    }
}

pub(super) async fn create_server(
    services: &Arc<HostServices>,
    instance: &Arc<PluginInstance>,
    cell: Arc<Cell>,
) -> Result<McpServer> {
    let capabilities = services.mcp_client.get_capabilities();
    let cache_path = get_cache_path(instance, &capabilities).await;
    let (owner, registry) = (Arc::downgrade(instance), Arc::downgrade(&services.registry));
    let on_catalog = move |catalog: McpCatalog, is_initial: bool| {
        let (Some(instance), Some(registry)) = (owner.upgrade(), registry.upgrade()) else { return };
        if is_initial && !instance.options.describe_only {
            let files = instance.files.lock().clone();
            write_catalog(&cache_path, files, catalog.clone());
        }
        if instance.get_catalog().mcp.as_deref() != Some(&catalog) {
            instance.catalog.store(Arc::new(Catalog::from_mcp(catalog)));
            registry.publish_change(&instance.get_name());
        }
    };
    let (idle_timeout, is_lazy) = (instance.options.idle_timeout, instance.options.lazy);
    let config = ServerConfig {
        logger: Arc::clone(&instance.logger),
        host_client: Arc::clone(&services.mcp_client),
        capabilities,
        client_state: Arc::clone(&instance.mcp_state),
        known_catalog: instance.get_catalog().mcp.clone(),
        on_catalog: Box::new(on_catalog),
        unused_timeout: idle_timeout.into_iter().chain(is_lazy.then_some(UNUSED_TIMEOUT)).min(),
        idle_timeout,
    };
    McpServer::new(cell, config)
}
