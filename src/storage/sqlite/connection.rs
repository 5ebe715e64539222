//! Opens the database: for writing if the store allows it, and otherwise read-only.

use std::fs::File;
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant, SystemTime};

use nix::errno::Errno;
use nix::unistd::{AccessFlags, access};
use parking_lot::Mutex;
use rusqlite::{Connection, OpenFlags};
use url::Url;

use super::schema::{self, FORMAT};
use crate::error::{AtPath, Error, Result};
use crate::store::files;

/// The longest wait for any one lock.
const LOCK_TIMEOUT: Duration = Duration::from_secs(10);
const LOCK_POLL_INTERVAL: Duration = Duration::from_millis(5);

/// The size and modification time of the database file and of its write-ahead log, where they exist.
type FileVersions = [Option<(u64, SystemTime)>; 2];

struct OpenConnection {
    connection: Connection,
    /// Set if the connection is read-only. It may then miss changes, so it is reopened when the files differ.
    file_versions: Option<FileVersions>,
}

/// One database file, with a connection that is opened on first use.
pub(super) struct Database {
    path: PathBuf,
    cached: Mutex<Option<OpenConnection>>,
}

impl Database {
    pub(super) fn new(path: PathBuf) -> Self {
        Self { path, cached: Mutex::new(None) }
    }

    /// Runs `operation` with exclusive use of the connection. This blocks the thread.
    pub(super) fn run_operation<T>(&self, operation: impl FnOnce(&Connection) -> rusqlite::Result<T>) -> Result<T> {
        let path = self.path.as_path();
        let mut cached = self.cached.try_lock_for(LOCK_TIMEOUT).ok_or_else(|| create_timeout_error(path))?;
        let is_current =
            |open: &OpenConnection| open.file_versions.is_none_or(|versions| versions == read_file_versions(path));
        let open = match cached.take().filter(is_current) {
            Some(open) => open,
            None if is_writable(path) => OpenConnection { connection: open_writable(path)?, file_versions: None },
            None => OpenConnection { file_versions: Some(read_file_versions(path)), connection: open_read_only(path)? },
        };
        operation(&cached.insert(open).connection).at(path)
    }
}

fn create_timeout_error(path: &Path) -> Error {
    Error::storage(path, format!("the database is still locked after {} s", LOCK_TIMEOUT.as_secs()))
}

fn append_suffix(path: &Path, suffix: &str) -> PathBuf {
    let mut name = path.as_os_str().to_owned();
    name.push(suffix);
    name.into()
}

fn read_file_versions(path: &Path) -> FileVersions {
    ["", "-wal"].map(|suffix| {
        let metadata = append_suffix(path, suffix).metadata().ok()?;
        Some((metadata.len(), metadata.modified().ok()?))
    })
}

/// Whether the file at `path` can be written or created, and its log created beside it.
fn is_writable(path: &Path) -> bool {
    let is_denied = |path: &Path| matches!(access(path, AccessFlags::W_OK), Err(Errno::EACCES | Errno::EROFS));
    !is_denied(path) && !path.ancestors().skip(1).find(|directory| directory.exists()).is_some_and(is_denied)
}

fn acquire_lock_file(path: &Path) -> Result<File> {
    let deadline = Instant::now() + LOCK_TIMEOUT;
    while Instant::now() < deadline {
        if let Some(lock) = files::try_lock(path)? {
            return Ok(lock);
        }
        std::thread::sleep(LOCK_POLL_INTERVAL);
    }
    Err(create_timeout_error(path))
}

fn read_supported_format(connection: &Connection, path: &Path) -> Result<u32> {
    match schema::read_format(connection).at(path)? {
        format @ 0..=FORMAT => Ok(format),
        format => Err(Error::storage(path, format!("its format {format} needs a newer plugcell"))),
    }
}

fn open_writable(path: &Path) -> Result<Connection> {
    // SQLite ignores the busy timeout while it first enters WAL mode.
    let lock = acquire_lock_file(path)?;
    if !path.exists() {
        files::open_private(path)?;
    }
    let connection = Connection::open(path).at(path)?;
    connection.busy_timeout(LOCK_TIMEOUT).at(path)?;
    connection.execute_batch("PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;").at(path)?;
    drop(lock);
    if read_supported_format(&connection, path)? < FORMAT {
        schema::migrate(&connection).at(path)?;
    }
    Ok(connection)
}

/// Opens the database without creating or changing any file. One that is missing or has no tables reads as empty.
fn open_read_only(path: &Path) -> Result<Connection> {
    let existing = path.try_exists().at(path)?.then(|| connect_read_only(path)).transpose()?;
    let format = existing.as_ref().map_or(Ok(0), |connection| read_supported_format(connection, path))?;
    let connection = match existing.filter(|_| format > 0) {
        Some(connection) => connection,
        None => Connection::open_in_memory().at(path)?,
    };
    match format {
        0 => schema::migrate(&connection).at(path)?,
        FORMAT => {}
        _ => schema::create_temporary_index(&connection).at(path)?,
    }
    connection.pragma_update(None, "query_only", true).at(path)?;
    Ok(connection)
}

/// SQLite cannot create the log (`-wal`) or its index (`-shm`) here, so the options depend on which of them exist.
fn connect_read_only(path: &Path) -> Result<Connection> {
    let (options, locking_mode) = match ["-wal", "-shm"].map(|suffix| append_suffix(path, suffix).exists()) {
        [true, true] => ("mode=ro", "NORMAL"),
        // Exclusive mode builds the log's index in memory. A read-only file cannot be locked exclusively.
        [true, false] => ("mode=ro&vfs=unix-none", "EXCLUSIVE"),
        [false, _] => ("immutable=1", "NORMAL"),
    };
    let uri = Url::from_file_path(std::path::absolute(path).at(path)?)
        .map_err(|()| Error::storage(path, "the path cannot be converted to a file URI"))?;
    let flags = OpenFlags::SQLITE_OPEN_READ_ONLY | OpenFlags::SQLITE_OPEN_URI | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(format!("{uri}?{options}"), flags).at(path)?;
    connection.busy_timeout(LOCK_TIMEOUT).at(path)?;
    connection.execute_batch(&format!("PRAGMA locking_mode = {locking_mode}")).at(path)?;
    Ok(connection)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::storage::memory::{MemoryEntry, MemoryQuery};
    use crate::storage::sqlite::put_entry;
    use crate::storage::sqlite::query::find_entries;

    const FORMAT_1: &str = include_str!("../../../fixtures/memory/format-1.sql");

    fn search_ids(connection: &Connection, text: &str) -> Vec<String> {
        let query = MemoryQuery { text: Some(text.to_owned()), ..MemoryQuery::default() };
        find_entries(connection, &query).unwrap().into_iter().map(|entry| entry.id).collect()
    }

    #[test]
    fn commits_are_synced() {
        let directory = tempfile::tempdir().unwrap();
        let connection = open_writable(&directory.path().join("memory.sqlite")).unwrap();
        let level: u32 = connection.pragma_query_value(None, "synchronous", |row| row.get(0)).unwrap();
        assert_eq!(level, 2, "2 is FULL");
    }

    #[test]
    fn a_failed_migration_leaves_format_1_intact() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("memory.sqlite");
        let original = Connection::open(&path).unwrap();
        original.execute_batch(FORMAT_1).unwrap();
        let fail_updates = "CREATE TRIGGER fail BEFORE UPDATE ON entries BEGIN SELECT raise(ABORT, 'injected'); END";
        original.execute_batch(fail_updates).unwrap();
        assert!(open_writable(&path).unwrap_err().message.contains("injected"));
        assert_eq!(schema::read_format(&original).unwrap(), 1);
        assert_eq!(search_ids(&original, "deploy"), ["english"]);

        original.execute_batch("DROP TRIGGER fail").unwrap();
        assert_eq!(search_ids(&open_writable(&path).unwrap(), "北京"), ["chinese"]);
    }

    #[test]
    fn a_read_only_connection_reads_either_format_with_any_set_of_log_files() {
        for is_migrated in [false, true] {
            for suffixes in [&[""][..], &["", "-wal"][..], &["", "-wal", "-shm"][..]] {
                let directory = tempfile::tempdir().unwrap();
                let (source, copy) = (directory.path().join("source"), directory.path().join("a copy?"));
                let writer = Connection::open(&source).unwrap();
                writer.execute_batch(FORMAT_1).unwrap();
                if is_migrated {
                    schema::migrate(&writer).unwrap();
                }
                // While the writer is open, its commits are only in the log.
                let _writer = (suffixes.len() > 1).then_some(writer);
                for suffix in suffixes {
                    std::fs::copy(append_suffix(&source, suffix), append_suffix(&copy, suffix)).unwrap();
                }
                let reader = open_read_only(&copy).unwrap();
                assert_eq!(search_ids(&reader, "北京"), ["chinese"], "{suffixes:?}");
                assert_eq!(search_ids(&reader, "deploy"), ["english"], "{suffixes:?}");
                assert!(put_entry(&reader, MemoryEntry::default()).is_err());
                assert!(!copy.with_added_extension("lock").exists());
            }
        }
    }

    #[test]
    fn a_missing_read_only_database_is_empty_and_rejects_writes() {
        let directory = tempfile::tempdir().unwrap();
        let reader = open_read_only(&directory.path().join("missing")).unwrap();
        assert!(search_ids(&reader, "anything").is_empty());
        assert!(put_entry(&reader, MemoryEntry::default()).is_err());
    }
}
