//! Catalogs kept from earlier loads, so that listing a plugin's tools needs no cell.

use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;

use serde::{Deserialize, Serialize};
use serde_json::json;
use sha2::{Digest, Sha256};

use super::launcher::apply_declaration;
use super::registry::PluginInstance;
use crate::digest::to_hex;
use crate::error::Result;
use crate::protocol::VERSION;
use crate::protocol::catalog::{Catalog, Declaration};
use crate::store::PluginDir;

#[derive(Deserialize, Serialize)]
pub(super) struct CachedCatalog {
    /// A hash of all that the catalog was seen to depend on.
    fingerprint: String,
    files: Vec<PathBuf>,
    declared: Arc<Declaration>,
    catalog: Arc<Catalog>,
}

/// A value that changes whenever one of `files` does.
pub(super) fn stamp_files(files: &[PathBuf]) -> serde_json::Value {
    let stamp =
        |path: &PathBuf| path.metadata().map(|file| (file.ino(), file.len(), file.ctime(), file.ctime_nsec())).ok();
    json!(files.iter().map(stamp).collect::<Vec<_>>())
}

async fn compute_fingerprint(instance: &PluginInstance, files: &[PathBuf]) -> String {
    let settings = instance.merge_settings(instance.known_settings.lock().await.values.clone());
    let package = instance.get_package();
    let inputs = json!([
        VERSION,
        package.entry.to_string_lossy(),
        stamp_files(files),
        package.manifest.raw,
        package.manifest.extra,
        instance.permissions.get().effective,
        settings,
        instance.options.dialect,
        instance.options.export,
    ]);
    to_hex(&Sha256::digest(inputs.to_string()))
}

impl CachedCatalog {
    /// If the file is missing or torn, the plugin is loaded instead.
    pub fn read(dir: &PluginDir) -> Option<Self> {
        serde_json::from_slice(&std::fs::read(dir.description()).ok()?).ok()
    }

    pub async fn write(instance: &PluginInstance) {
        let (files, catalog) = (instance.files.lock().clone(), instance.get_catalog());
        // A plugin with no tools is loaded for what it does by itself.
        if !catalog.hooks.is_empty() || catalog.tools.is_empty() || instance.is_mcp_server() {
            return;
        }
        let cached = Self {
            fingerprint: compute_fingerprint(instance, &files).await,
            files,
            declared: instance.get_declaration(),
            catalog,
        };
        let _ = serde_json::to_vec(&cached).map(|json| std::fs::write(instance.dir.description(), json));
    }

    /// Gives `instance` this catalog, and says whether that is still current. If not, the instance is of no more use.
    pub async fn restore(self, instance: &PluginInstance) -> Result<bool> {
        apply_declaration(instance, Arc::unwrap_or_clone(self.declared)).await?;
        // A guard that registers late has no hook in its catalog yet.
        let is_current = instance.permissions.get_observed().guard_hooks.is_empty()
            && compute_fingerprint(instance, &self.files).await == self.fingerprint;
        instance.catalog.store(self.catalog);
        *instance.files.lock() = self.files;
        Ok(is_current)
    }
}
