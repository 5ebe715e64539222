//! The default memory: SQLite with full-text search.

mod connection;
mod query;
mod schema;

use std::path::PathBuf;
use std::sync::Arc;

use async_trait::async_trait;
use rusqlite::{Connection, Transaction, TransactionBehavior, params};
use serde_json::json;

use self::connection::Database;
use super::memory::{Memory, MemoryEntry, MemoryQuery};
use super::search::terms::{build_index_terms, check_query_length};
use crate::error::Result;
use crate::store::files;

/// Memory in one SQLite file, which is opened on first use and which processes can share.
///
/// A search finds entries with any of the query's words, in any inflection, and ranks them by BM25. A write is synced
/// to disk before it is acknowledged. A file that cannot be written can still be listed and searched.
#[derive(Clone)]
pub struct SqliteMemory(Arc<Database>);

impl SqliteMemory {
    /// Uses the file at `path`, and creates it if it does not exist.
    pub fn new(path: impl Into<PathBuf>) -> Self {
        Self(Arc::new(Database::new(path.into())))
    }

    async fn run_operation<T: Send + 'static>(
        &self,
        operation: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let database = Arc::clone(&self.0);
        files::run_blocking(move || database.run_operation(operation)).await
    }
}

fn put_entry(connection: &Connection, mut entry: MemoryEntry) -> rusqlite::Result<MemoryEntry> {
    if entry.id.is_empty() {
        entry.id = uuid::Uuid::new_v4().to_string();
    }
    if entry.created_at.is_empty() {
        entry.created_at = crate::time::format_now();
    }
    let sql = "INSERT INTO entries (id, type, text, importance, tags, metadata, created_at, terms)
        VALUES (?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8) ON CONFLICT (id) DO UPDATE
        SET type = ?2, text = ?3, importance = ?4, tags = ?5, metadata = ?6, created_at = ?7, terms = ?8";
    let MemoryEntry { id, kind, text, importance, tags, metadata, created_at, .. } = &entry;
    let (tags, metadata, terms) = (json!(tags).to_string(), json!(metadata).to_string(), build_index_terms(text));
    connection.prepare_cached(sql)?.execute(params![id, kind, text, importance, tags, metadata, created_at, terms])?;
    Ok(entry)
}

#[async_trait]
impl Memory for SqliteMemory {
    async fn find(&self, query: MemoryQuery) -> Result<Vec<MemoryEntry>> {
        self.run_operation(move |connection| match check_query_length(query.text.as_deref().unwrap_or_default()) {
            Ok(()) => query::find_entries(connection, &query).map(Ok),
            Err(error) => Ok(Err(error)),
        })
        .await?
    }

    async fn get(&self, id: &str) -> Result<Option<MemoryEntry>> {
        let id = id.to_owned();
        self.run_operation(move |connection| query::get_entry(connection, &id)).await
    }

    async fn put(&self, entry: MemoryEntry) -> Result<MemoryEntry> {
        self.run_operation(move |connection| put_entry(connection, entry)).await
    }

    async fn put_all(&self, entries: Vec<MemoryEntry>) -> Result<Vec<MemoryEntry>> {
        self.run_operation(move |connection| {
            let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
            let stored =
                entries.into_iter().map(|entry| put_entry(&transaction, entry)).collect::<rusqlite::Result<_>>()?;
            transaction.commit().map(|()| stored)
        })
        .await
    }

    async fn delete(&self, id: &str) -> Result<bool> {
        let id = id.to_owned();
        self.run_operation(move |connection| Ok(connection.execute("DELETE FROM entries WHERE id = ?", [id])? > 0))
            .await
    }
}
