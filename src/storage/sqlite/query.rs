//! Lists and searches entries.

use rusqlite::{Connection, OptionalExtension, Result, Row, ToSql, named_params, params};
use serde_json::json;

use crate::storage::memory::{MemoryEntry, MemoryOrder, MemoryQuery};
use crate::storage::search::find_best;
use crate::storage::search::terms::build_query_phrases;

const COLUMNS: &str = "id, type, entries.text, importance, tags, metadata, created_at";
const FILTER: &str = "(:types = '[]' OR type IN (SELECT value FROM json_each(:types)))
    AND (:tags = '[]' OR EXISTS (SELECT 1 FROM json_each(tags) WHERE value IN (SELECT value FROM json_each(:tags))))";
/// The entries that match `:text`, and also `:rare` unless it is null. The unary plus makes SQLite read the index once.
const RANKED: &str = "-bm25(words) AS score FROM words CROSS JOIN entries ON n = words.rowid WHERE words MATCH :text
    AND (:rare IS NULL OR +words.rowid IN (SELECT rowid FROM words WHERE words MATCH :rare))";

fn read_entry(row: &Row) -> Result<MemoryEntry> {
    Ok(MemoryEntry {
        id: row.get(0)?,
        kind: row.get(1)?,
        text: row.get(2)?,
        importance: row.get(3)?,
        tags: serde_json::from_str(row.get_ref(4)?.as_str()?).unwrap_or_default(),
        metadata: serde_json::from_str(row.get_ref(5)?.as_str()?).unwrap_or_default(),
        created_at: row.get(6)?,
        score: row.get(7)?,
    })
}

pub(super) fn get_entry(connection: &Connection, id: &str) -> Result<Option<MemoryEntry>> {
    let sql = format!("SELECT {COLUMNS}, NULL FROM entries WHERE id = ?");
    connection.prepare_cached(&sql)?.query_row([id], read_entry).optional()
}

pub(super) fn find_entries(connection: &Connection, query: &MemoryQuery) -> Result<Vec<MemoryEntry>> {
    // All statements of one query read the same snapshot.
    let _transaction = connection.unchecked_transaction()?;
    let page = Page { connection, query, limit: query.limit, offset: query.offset };
    let text = query.text.as_deref().unwrap_or_default().trim();
    if text.is_empty() {
        return page.list_entries();
    }
    let phrases = build_query_phrases(text);
    if phrases.is_empty() { page.search_substring(text) } else { page.search_phrases(&phrases) }
}

/// A range of the entries that pass the filters of `query`.
#[derive(Clone, Copy)]
struct Page<'a> {
    connection: &'a Connection,
    query: &'a MemoryQuery,
    limit: u32,
    offset: u32,
}

impl Page<'_> {
    /// `source` is the SQL from the score column to the first condition, and `parameters` are its named parameters.
    fn select_entries(self, source: &str, order: &str, parameters: &[(&str, &dyn ToSql)]) -> Result<Vec<MemoryEntry>> {
        let (types, tags) = (json!(self.query.types).to_string(), json!(self.query.tags).to_string());
        let common = named_params! { ":types": types, ":tags": tags, ":limit": self.limit, ":offset": self.offset };
        let all_parameters = [common, parameters].concat();
        let sql = format!("SELECT {COLUMNS}, {source} AND {FILTER} ORDER BY {order} LIMIT :limit OFFSET :offset");
        self.connection.prepare_cached(&sql)?.query_map(all_parameters.as_slice(), read_entry)?.collect()
    }

    fn get_sort_column(self) -> &'static str {
        match self.query.order {
            MemoryOrder::Recent => "created_at",
            MemoryOrder::Important => "importance",
        }
    }

    fn format_order(self) -> String {
        format!("{} DESC, n DESC", self.get_sort_column())
    }

    /// Returns the row id of the query's anchor, unless that entry was deleted or has moved.
    fn find_anchor_row(self) -> Result<Option<i64>> {
        let Some(anchor) = &self.query.anchor else { return Ok(None) };
        self.connection
            .prepare_cached("SELECT n FROM entries WHERE id = ? AND created_at = ? AND importance = ?")?
            .query_row(params![anchor.id, anchor.created_at, anchor.importance], |row| row.get(0))
            .optional()
    }

    fn list_entries(self) -> Result<Vec<MemoryEntry>> {
        let (column, order) = (self.get_sort_column(), self.format_order());
        let Some(anchor_row) = self.find_anchor_row()? else {
            return self.select_entries("NULL FROM entries WHERE 1", &order, &[]);
        };
        let seek = |condition: &str, limit: u32| {
            let source = format!("NULL FROM entries WHERE {condition}");
            Self { limit, offset: 0, ..self }.select_entries(&source, &order, named_params! { ":anchor": anchor_row })
        };
        // For one row-value comparison, SQLite would seek by `column` alone and then scan all of its ties.
        let key = format!("(SELECT {column} FROM entries WHERE n = :anchor)");
        let mut entries = seek(&format!("{column} = {key} AND n <= :anchor"), self.limit)?;
        let remaining_count = self.limit - entries.len() as u32;
        entries.extend(seek(&format!("{column} < {key}"), remaining_count)?);
        Ok(entries)
    }

    /// Serves a `text` that has no words, such as an emoji.
    fn search_substring(self, text: &str) -> Result<Vec<MemoryEntry>> {
        self.select_entries(
            "1.0 FROM entries WHERE instr(text, :text)",
            &self.format_order(),
            named_params! { ":text": text },
        )
    }

    /// BM25 has no fixed scale, so each score is divided by that of the best match, on whichever page that is.
    fn search_phrases(self, phrases: &[String]) -> Result<Vec<MemoryEntry>> {
        let mut entries = self.rank_entries(phrases)?;
        let get_first_score = |entries: &[MemoryEntry]| entries.first().and_then(|entry| entry.score);
        let best_score = match self.offset {
            0 => get_first_score(&entries),
            _ => get_first_score(&Self { limit: 1, offset: 0, ..self }.rank_entries(phrases)?),
        };
        for entry in &mut entries {
            entry.score = entry.score.map(|score| score / best_score.unwrap_or(score));
        }
        Ok(entries)
    }

    fn rank_entries(self, phrases: &[String]) -> Result<Vec<MemoryEntry>> {
        let expression = phrases.join(" OR ");
        find_best(self.connection, phrases, self.limit.saturating_add(self.offset), |rare| {
            let parameters = named_params! { ":text": expression, ":rare": rare };
            let entries = self.select_entries(RANKED, "score DESC, n", parameters)?;
            let is_full = entries.len() == self.limit as usize;
            let last_score = entries.last().filter(|_| is_full).and_then(|entry| entry.score);
            Ok((entries, last_score))
        })
    }
}
