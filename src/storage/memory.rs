//! The agent's memory, as plugins see it.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use crate::error::{Error, ErrorCode, Result};

/// One thing that the agent remembers.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[serde(default)]
pub struct MemoryEntry {
    /// Unique. Storing an entry without one gives it one.
    pub id: String,
    /// `episodic`, `semantic`, or any other that a writer chose.
    #[serde(rename = "type")]
    pub kind: String,
    /// What is remembered.
    pub text: String,
    /// From 0 to 1.
    pub importance: f64,
    /// Labels to filter by.
    pub tags: Vec<String>,
    /// Whatever else the writer keeps with it.
    pub metadata: Map<String, Value>,
    /// RFC 3339 time. Storing an entry without one gives it the present.
    pub created_at: String,
    /// In search results: from 0 to 1, higher for a better match.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub score: Option<f64>,
}

impl Default for MemoryEntry {
    fn default() -> Self {
        Self {
            id: String::new(),
            kind: "semantic".to_owned(),
            text: String::new(),
            importance: 0.5,
            tags: Vec::new(),
            metadata: Map::new(),
            created_at: String::new(),
            score: None,
        }
    }
}

/// The order of entries that are not searched for.
#[derive(Clone, Copy, Debug, Default, Eq, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum MemoryOrder {
    /// The newest first.
    #[default]
    Recent,
    /// The most important first.
    Important,
}

/// Which entries to find.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default)]
pub struct MemoryQuery {
    /// Words to look for. With them, the best match comes first.
    pub text: Option<String>,
    /// Only entries of these types, unless it is empty.
    pub types: Vec<String>,
    /// Only entries with one of these tags, unless it is empty.
    pub tags: Vec<String>,
    /// The order where there is no text.
    pub order: MemoryOrder,
    /// How many at most. 6 by default.
    pub limit: u32,
    /// How many to skip.
    pub offset: u32,
    /// The `id`, `created_at` and `importance` of the entry that a scan last saw at `offset`.
    ///
    /// This is an optimization hint, which a backend may ignore and which is never serialized. If that entry still has
    /// those values, the backend may start the results with it instead of skipping `offset` entries.
    #[serde(skip_serializing)]
    #[cfg_attr(test, ts(skip))]
    pub anchor: Option<MemoryEntry>,
}

impl MemoryQuery {
    /// The most entries that a plugin gets at once. A query that would return more fails.
    pub const MAX_LIMIT: u32 = 10_000;
}

impl Default for MemoryQuery {
    fn default() -> Self {
        Self {
            text: None,
            types: Vec::new(),
            tags: Vec::new(),
            order: MemoryOrder::Recent,
            limit: 6,
            offset: 0,
            anchor: None,
        }
    }
}

/// The agent's memory. The default is [`SqliteMemory`](super::SqliteMemory) in the store.
#[async_trait]
pub trait Memory: Send + Sync + 'static {
    /// Searches or lists entries.
    async fn find(&self, query: MemoryQuery) -> Result<Vec<MemoryEntry>>;

    /// One entry by its id.
    async fn get(&self, id: &str) -> Result<Option<MemoryEntry>>;

    /// Stores an entry, in place of any with the same id, and gives it as stored.
    async fn put(&self, _entry: MemoryEntry) -> Result<MemoryEntry> {
        Err(create_read_only_error())
    }

    /// Stores several entries, and gives them as stored. A backend with transactions stores all or none.
    async fn put_all(&self, entries: Vec<MemoryEntry>) -> Result<Vec<MemoryEntry>> {
        let mut stored = Vec::with_capacity(entries.len());
        for entry in entries {
            stored.push(self.put(entry).await?);
        }
        Ok(stored)
    }

    /// Removes an entry, and says whether there was one.
    async fn delete(&self, _id: &str) -> Result<bool> {
        Err(create_read_only_error())
    }
}

fn create_read_only_error() -> Error {
    Error::new(ErrorCode::Unavailable, "this host's memory is read-only")
}
