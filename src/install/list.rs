//! Describes the installed plugins without running them.

use std::collections::BTreeMap;

use serde::Serialize;

use super::fetch::without_credentials;
use crate::error::{Error, Result};
use crate::grants::Permissions;
use crate::protocol::Dialect;
use crate::store::Store;

/// An installed plugin. It has either `details` or an `error`.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstalledPlugin {
    /// The name that loads it.
    pub name: String,
    /// What the store knows of it.
    #[serde(flatten)]
    pub details: Option<InstalledDetails>,
    /// Why its record or its manifest cannot be read.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

/// What an install recorded, or what the manifest says of a plugin that another program installed.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct InstalledDetails {
    /// Its version, or `0.0.0`.
    pub version: String,
    /// What it is for.
    pub description: String,
    /// Its ecosystem, if that is known without running it.
    pub dialect: Option<Dialect>,
    /// Whether servers load it when no plugin is named.
    pub enabled: bool,
    /// Where it came from, without credentials. Empty if another program installed it.
    pub source: String,
    /// What it asks for.
    pub permissions: Permissions,
    /// Other plugins that it needs, each with a semver range.
    pub dependencies: BTreeMap<String, String>,
}

/// One damaged plugin does not hide the others.
pub(crate) fn list_installed(store: &Store) -> Result<Vec<InstalledPlugin>> {
    let describe = |name: String| match read_details(store, &name) {
        Ok(details) => InstalledPlugin { name, details: Some(details), error: None },
        Err(error) => InstalledPlugin { name, details: None, error: Some(error) },
    };
    Ok(store.installed()?.into_iter().map(describe).collect())
}

fn read_details(store: &Store, name: &str) -> Result<InstalledDetails> {
    let installation = store.installation(name)?;
    Ok(InstalledDetails {
        version: installation.version,
        description: installation.description,
        dialect: installation.dialect,
        enabled: store.is_enabled(name),
        source: without_credentials(&installation.source),
        permissions: installation.permissions,
        dependencies: installation.dependencies,
    })
}
