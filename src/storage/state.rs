//! Plugins' state: a map from keys to JSON values.
//!
//! Each cell mirrors its plugin's state, and has one [`StateSession`] that stores the cell's writes and reports
//! everyone else's. Values pass through the host as JSON text, and are never parsed into trees.

mod adapter;
mod file;
mod format;
mod index;
mod journal;
#[cfg(test)]
mod tests;

use std::sync::Arc;

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

pub(crate) use self::adapter::adapt_state;
pub(super) use self::file::FileState;
use crate::error::Result;

/// Keeps each plugin's state. `plugin` is its key, as for [`Config`](super::Config). The writes
/// of one plugin arrive one at a time, in order.
#[async_trait]
pub trait State: Send + Sync + 'static {
    /// All of a plugin's state.
    async fn load(&self, plugin: &str) -> Result<Map<String, Value>>;

    /// Stores one value, or with `None` removes it. Once this returns, the write must survive a kill.
    async fn set(&self, plugin: &str, key: &str, value: Option<Value>) -> Result<()>;

    /// Called when the plugin has stopped.
    async fn close(&self, _plugin: &str) -> Result<()> {
        Ok(())
    }
}

/// Where the state of all plugins is stored.
pub(crate) trait StateBackend: Send + Sync + 'static {
    /// Creates the session of one cell, without I/O. `max_size` limits the bytes of all keys and values together.
    fn open(&self, plugin_key: &str, max_size: usize) -> Arc<dyn StateSession>;
}

/// One cell's access to its plugin's state.
#[async_trait]
pub(crate) trait StateSession: Send + Sync + 'static {
    /// Whether [`read_changes`](Self::read_changes) may return anything. Waits for no lock, so it suits every call.
    fn is_stale(&self) -> bool;

    /// Returns the whole state the first time, and from then on what others have changed. Each change is returned
    /// once, so the caller must forward every result to the cell, in order.
    async fn read_changes(&self) -> Result<StateChanges>;

    /// Stores `writes` in order, as one group commit. Returns one result for each; `Ok` means that it is durable.
    async fn write(&self, writes: Vec<StateWrite>) -> Vec<Result<()>>;

    /// Compacts the stored state. A failure loses nothing, and is not reported.
    async fn close(&self);
}

/// What a cell's mirror must apply to be up to date.
#[derive(Clone, Debug, Default, Serialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StateChanges {
    /// Increases whenever the session finds changes by others. It has no meaning outside that session.
    pub revision: u64,
    /// Each changed key with its value's JSON text, or `None` if it was removed.
    pub entries: Vec<(String, Option<String>)>,
    /// The [`sequence`](StateWrite::sequence) of the cell's last write that the session has processed. `entries` are
    /// newer than that write, even if they reach the cell before its reply does.
    pub last_sequence: u64,
}

impl StateChanges {
    pub fn is_empty(&self) -> bool {
        self.entries.is_empty()
    }
}

/// The parameters of a cell's `state.write` request.
#[derive(Clone, Debug, Default, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(crate) struct StateWrite {
    pub key: String,
    /// The value's JSON text, or `None` to remove `key`.
    pub json: Option<String>,
    /// If the value may derive from a read of `key`, the mirror's revision. The write is refused if someone else has
    /// changed `key` since. `None` overwrites unconditionally.
    pub base_revision: Option<u64>,
    /// Numbers the cell's writes in increasing order.
    #[serde(default)]
    pub sequence: u64,
}
