//! What the store remembers of the operator's decisions about one plugin.

use std::collections::BTreeSet;
use std::fs::File;
use std::path::Path;
use std::time::SystemTime;

use serde::{Deserialize, Serialize};

use super::files;
use super::installed::Installation;
use crate::error::{AtPath, Error, Result};
use crate::grants::Permissions;
use crate::json::{Object, read_object};

const FORMAT: u32 = 1;

/// The contents of a plugin's `plugcell.json`.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Record {
    format: u32,
    /// Whether the servers load it when no plugin is named.
    pub enabled: bool,
    /// Its requests that the operator agreed to. Only the sensitive ones need to be here.
    pub accepted: Permissions,
    /// What the operator granted beyond its requests.
    pub granted: Permissions,
    /// What the operator took away.
    pub denied: Permissions,
    /// Origins that the plugin itself wrote into its settings, which therefore grant nothing.
    pub written_origins: BTreeSet<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub installation: Option<Installation>,
    /// The name of the directory in `versions/` that is installed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(super) current_version: Option<String>,
    /// Whether the code in `esm/` itself was replaced or removed, and only awaits deletion.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub(super) in_place_retired: bool,
    #[serde(skip_serializing_if = "Observed::is_empty")]
    pub observed: Observed,
    /// Keys that this version does not know.
    #[serde(flatten)]
    rest: Object,
}

/// What hosts have seen of a plugin in earlier runs. Like the plugin's state, only a purge clears it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Observed {
    /// Whether it has run with network access.
    pub had_network: bool,
    /// Whether it has run with read access to the workspace or the agent's memory.
    pub had_private_data: bool,
    /// The hooks through which it has guarded other plugins' calls.
    pub guard_hooks: BTreeSet<String>,
    /// How long after its start-up it registered those hooks.
    pub guard_delay_ms: u64,
}

impl Observed {
    fn is_empty(&self) -> bool {
        *self == Self::default()
    }
}

impl Default for Record {
    fn default() -> Self {
        Self {
            format: FORMAT,
            enabled: true,
            accepted: Permissions::new(),
            granted: Permissions::new(),
            denied: Permissions::new(),
            written_origins: BTreeSet::new(),
            installation: None,
            current_version: None,
            in_place_retired: false,
            observed: Observed::default(),
            rest: Object::new(),
        }
    }
}

impl Record {
    pub fn read(path: &Path) -> Result<Self> {
        let Some(object) = read_object(path)? else { return Ok(Self::default()) };
        let record: Self = serde_json::from_value(object.into()).at(path)?;
        if record.format > FORMAT {
            return Err(Error::storage(path, format!("its format {} needs a newer plugcell", record.format)));
        }
        Ok(record)
    }

    /// Changes the record under a lock, so that two processes lose nothing. If an operator's
    /// decision changed, running servers are notified.
    pub fn update(path: &Path, change: impl FnOnce(&mut Self)) -> Result<()> {
        let _lock = files::lock(path)?;
        let previous = Self::read(path)?;
        let mut record = previous.clone();
        change(&mut record);
        files::replace(path, &serde_json::to_vec_pretty(&record).at(path)?)?;
        match path.ancestors().nth(2) {
            Some(plugins) if record.into_decisions() != previous.into_decisions() => notify_watchers(plugins),
            _ => Ok(()),
        }
    }

    /// The record without what hosts observed: only the parts that the operator controls.
    pub fn into_decisions(self) -> Self {
        Self { observed: Observed::default(), ..self }
    }
}

/// Sets the mtime of `data/plugins`, so that a server needs one watch for any number of plugins.
fn notify_watchers(plugins: &Path) -> Result<()> {
    let touched = File::open(plugins).and_then(|directory| directory.set_modified(SystemTime::now()));
    touched.at(plugins).map_err(|error| error.context("the change is stored, but running servers were not notified"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_changed_decision_notifies_watchers() {
        let plugins = tempfile::tempdir().unwrap();
        let path = plugins.path().join("p/plugcell.json");
        Record::update(&path, |_| {}).unwrap();
        assert!(!std::fs::read_to_string(&path).unwrap().contains("observed"));
        File::open(plugins.path()).unwrap().set_modified(SystemTime::UNIX_EPOCH).unwrap();
        let is_touched = || plugins.path().metadata().unwrap().modified().unwrap() != SystemTime::UNIX_EPOCH;

        Record::update(&path, |record| record.observed.had_network = true).unwrap();
        assert!(!is_touched());
        Record::update(&path, |record| record.enabled = false).unwrap();
        assert!(is_touched() && Record::read(&path).unwrap().observed.had_network);
    }
}
