//! What the embedder can learn about a loaded plugin.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::sync::Arc;

use serde::Serialize;

use crate::grants::Permissions;
use crate::manifest::{Panel, Setting};
use crate::protocol::Dialect;
use crate::protocol::catalog::Catalog;

/// All that is known of a loaded plugin. As JSON it is what `plugcell inspect --json` prints.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Description {
    /// Its name.
    pub name: String,
    /// Its version, or `0.0.0`.
    pub version: String,
    /// What it is for.
    pub description: String,
    /// Its ecosystem.
    pub dialect: Dialect,
    /// What it offers.
    #[serde(flatten)]
    pub catalog: Arc<Catalog>,
    /// What it asks for.
    pub permissions: Permissions,
    /// What it has, besides its own directories.
    pub granted: Permissions,
    /// What it asks for and needs the operator's consent to have.
    pub withheld: Permissions,
    /// Other plugins that it needs, each with a semver range.
    pub dependencies: BTreeMap<String, String>,
    /// The settings that it describes.
    pub settings: Vec<Setting>,
    /// The pages that it adds to the console.
    pub panels: Vec<Panel>,
    /// Its entry file.
    pub entry: PathBuf,
    /// Its directory, unless it is a lone file.
    pub folder: Option<PathBuf>,
}

/// A plugin's process and counters.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Status {
    /// Whether it has a cell. Without one, the next call starts one.
    pub running: bool,
    /// Its cell's process.
    pub pid: Option<i32>,
    /// Calls of its tools and commands so far.
    pub calls: u64,
    /// How many of those failed.
    pub failures: u64,
    /// How often its cell has been started again.
    pub restarts: u64,
}
