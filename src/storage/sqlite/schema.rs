//! The database's tables, and their migration from earlier formats.
//!
//! Format 1 indexed `entries.text`. Format 2 adds `entries.terms`, which is indexed instead unless it is null.

use rusqlite::{Connection, Result, Transaction, TransactionBehavior, params};

use crate::storage::search::terms::build_index_terms;

/// The current format, which is stored as the `user_version`.
pub(super) const FORMAT: u32 = 2;

/// Creates or upgrades `entries`, and drops the full-text index of format 1.
const UPGRADE_ENTRIES: &str = "
    CREATE TABLE IF NOT EXISTS entries (
        n INTEGER PRIMARY KEY, id TEXT NOT NULL UNIQUE, type TEXT NOT NULL, text TEXT NOT NULL,
        importance REAL NOT NULL, tags TEXT NOT NULL, metadata TEXT NOT NULL, created_at TEXT NOT NULL);
    CREATE INDEX IF NOT EXISTS by_time ON entries (created_at, n, type);
    CREATE INDEX IF NOT EXISTS by_importance ON entries (importance, n, type);
    DROP TRIGGER IF EXISTS added;
    DROP TRIGGER IF EXISTS removed;
    DROP TRIGGER IF EXISTS changed;
    DROP TABLE IF EXISTS words;
    ALTER TABLE entries ADD COLUMN terms TEXT;";
/// Marks (`M*`) belong to their word, as the vowels of Thai and Devanagari must.
const INDEX_MODULE: &str =
    r#"fts5 (text, content = '', tokenize = "porter unicode61 remove_diacritics 2 categories 'L* N* M* Co'")"#;
const FILL_INDEX: &str = "
    INSERT INTO words (rowid, text) SELECT n, coalesce(terms, text) FROM entries;
    CREATE TRIGGER added AFTER INSERT ON entries BEGIN
        INSERT INTO words (rowid, text) VALUES (new.n, coalesce(new.terms, new.text)); END;
    CREATE TRIGGER removed AFTER DELETE ON entries BEGIN
        INSERT INTO words (words, rowid, text) VALUES ('delete', old.n, coalesce(old.terms, old.text)); END;
    CREATE TRIGGER changed AFTER UPDATE ON entries BEGIN
        INSERT INTO words (words, rowid, text) VALUES ('delete', old.n, coalesce(old.terms, old.text));
        INSERT INTO words (rowid, text) VALUES (new.n, coalesce(new.terms, new.text)); END;";

/// Returns the database's format, which is 0 if it has no tables yet.
pub(super) fn read_format(connection: &Connection) -> Result<u32> {
    connection.pragma_query_value(None, "user_version", |row| row.get(0))
}

/// Brings an empty database, or one of format 1, to [`FORMAT`] in one transaction.
pub(super) fn migrate(connection: &Connection) -> Result<()> {
    let transaction = Transaction::new_unchecked(connection, TransactionBehavior::Immediate)?;
    // Another process may have migrated it while this one waited for the write lock.
    if read_format(&transaction)? >= FORMAT {
        return Ok(());
    }
    transaction.execute_batch(UPGRADE_ENTRIES)?;
    for_each_entry(&transaction, "UPDATE entries SET terms = ?2 WHERE n = ?1 AND ?2 IS NOT NULL")?;
    transaction.execute_batch(&format!(
        "CREATE VIRTUAL TABLE words USING {INDEX_MODULE}; {FILL_INDEX} PRAGMA user_version = {FORMAT};"
    ))?;
    transaction.commit()
}

/// Makes a read-only database of format 1 searchable, with an index in memory that shadows the one in the file.
pub(super) fn create_temporary_index(connection: &Connection) -> Result<()> {
    connection.pragma_update(None, "temp_store", "MEMORY")?;
    let transaction = connection.unchecked_transaction()?;
    transaction.execute_batch(&format!("CREATE VIRTUAL TABLE temp.words USING {INDEX_MODULE}"))?;
    let sql = "INSERT INTO temp.words (rowid, text) VALUES (?1, coalesce(?2, (SELECT text FROM entries WHERE n = ?1)))";
    for_each_entry(&transaction, sql)?;
    transaction.commit()
}

/// Executes `sql` for each entry, with its row id as `?1` and its index terms as `?2`.
fn for_each_entry(connection: &Connection, sql: &str) -> Result<()> {
    let mut statement = connection.prepare(sql)?;
    let mut select = connection.prepare("SELECT n, text FROM entries ORDER BY n")?;
    let mut rows = select.query([])?;
    while let Some(row) = rows.next()? {
        let (row_id, text): (i64, String) = (row.get(0)?, row.get(1)?);
        statement.execute(params![row_id, build_index_terms(&text)])?;
    }
    Ok(())
}
