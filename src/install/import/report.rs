//! The result of an import. It contains no argument or variable of a server.

use std::fmt;
use std::path::PathBuf;

use serde::Serialize;
use serde_json::Value;

use crate::error::Error;
use crate::grants::Permissions;

/// What an import did with one file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImportedFile {
    /// The file's absolute path.
    pub path: PathBuf,
    /// Its server entries, in order.
    pub entries: Vec<ImportedEntry>,
    /// The entries that replace the imported ones: one for each scope in the file.
    pub replacements: Vec<Replacement>,
    /// The copy of its earlier contents, if it was edited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub backup: Option<PathBuf>,
    /// Why it could not be read or edited.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub error: Option<Error>,
}

impl ImportedFile {
    /// Whether the file or one of its entries failed. An entry that plugcell does not run is no failure.
    pub fn has_failure(&self) -> bool {
        self.error.is_some() || self.entries.iter().any(|entry| matches!(entry.status, EntryStatus::Failed { .. }))
    }
}

/// One server entry of a file.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ImportedEntry {
    /// Its key in the file.
    pub key: String,
    /// What was done.
    #[serde(flatten)]
    pub status: EntryStatus,
}

/// What an import did with an entry.
#[derive(Clone, Debug, Serialize)]
#[serde(tag = "status", rename_all = "lowercase")]
#[non_exhaustive]
pub enum EntryStatus {
    /// The server is installed and starts.
    Imported {
        /// Its installed name.
        name: String,
        /// Its source, without credentials.
        source: String,
        /// The grants that were derived from the entry.
        grants: Permissions,
        /// Whether this import changed the store.
        changed: bool,
    },
    /// plugcell does not run this kind of entry, which stays in the file.
    Skipped {
        /// Why.
        reason: String,
    },
    /// It is invalid, lacks consent, or could not be installed or started. It stays in the file.
    Failed {
        /// Why.
        error: Error,
    },
}

impl fmt::Display for ImportedEntry {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let key = &self.key;
        match &self.status {
            EntryStatus::Imported { name, source, changed, .. } => {
                write!(f, "{} \"{key}\" from {source}", if *changed { "Imported" } else { "Already imported" })?;
                if name == key { Ok(()) } else { write!(f, " as \"{name}\"") }
            }
            EntryStatus::Skipped { reason } => write!(f, "Left \"{key}\": {reason}"),
            EntryStatus::Failed { error } => write!(f, "Left \"{key}\": {error}"),
        }
    }
}

/// The entry that runs the imported servers of one scope.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct Replacement {
    /// The keys that lead to the entry in the file, such as `mcpServers` and `plugcell`.
    pub keys: Vec<String>,
    /// The entry, in the client's format.
    pub entry: Value,
    /// The keys of the entries that it replaces.
    pub replaces: Vec<String>,
}
