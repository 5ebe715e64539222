//! The default state backend: a snapshot and a journal in the plugin's directory, which processes can share.

use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;

use super::index::StateIndex;
use super::journal::{Cursor, JournalDescriptor, LockedJournal, StatePaths};
use super::{StateBackend, StateChanges, StateSession, StateWrite};
use crate::error::{Error, Result};
use crate::store::Store;
use crate::store::files::{self, FileIdentity, LOCK_TIMEOUT, LockMode};

/// While the plugin runs, the journal is compacted when it exceeds both this size and the snapshot's.
const MIN_COMPACTION_SIZE: u64 = 1 << 20;
/// Compaction on close is optional, so it must not delay a shutdown.
const CLOSE_TIMEOUT: Duration = Duration::from_secs(1);

pub(crate) struct FileState {
    store: Store,
}

impl FileState {
    pub fn new(store: Store) -> Self {
        Self { store }
    }
}

impl StateBackend for FileState {
    fn open(&self, plugin_key: &str, max_size: usize) -> Arc<dyn StateSession> {
        let snapshot = self.store.plugin(plugin_key).state();
        let journal = snapshot.with_extension("journal");
        let paths = Arc::new(StatePaths { store_root: self.store.root().to_owned(), snapshot, journal });
        let freshness = Arc::new(Mutex::new(Freshness::Stale));
        let worker = Worker {
            paths: Arc::clone(&paths),
            freshness: Arc::clone(&freshness),
            index: StateIndex::new(max_size),
            descriptor: None,
            cursor: None,
            compaction_threshold: MIN_COMPACTION_SIZE,
        };
        Arc::new(FileSession { paths, freshness, worker: Arc::new(tokio::sync::Mutex::new(worker)) })
    }
}

/// What `is_stale` needs to know, apart from the worker so that it never waits for a commit.
enum Freshness {
    /// There are changes to deliver, or the files have not been read.
    Stale,
    /// All changes are delivered, and the session holds the exclusive lock, so nobody else can write.
    Writing,
    /// All changes up to this cursor are delivered.
    DeliveredTo(Cursor),
}

struct FileSession {
    paths: Arc<StatePaths>,
    freshness: Arc<Mutex<Freshness>>,
    worker: Arc<tokio::sync::Mutex<Worker>>,
}

impl FileSession {
    /// Waits at most `timeout` for the session's previous operation.
    async fn lock_worker(&self, timeout: Duration) -> Result<tokio::sync::OwnedMutexGuard<Worker>> {
        tokio::time::timeout(timeout, Arc::clone(&self.worker).lock_owned()).await.map_err(|_| {
            Error::storage(&self.paths.journal, format!("timed out after {timeout:?} waiting for an earlier operation"))
        })
    }
}

#[async_trait]
impl StateSession for FileSession {
    fn is_stale(&self) -> bool {
        match &*self.freshness.lock() {
            Freshness::Stale => true,
            Freshness::Writing => false,
            Freshness::DeliveredTo(cursor) => !cursor.is_current(&self.paths),
        }
    }

    async fn read_changes(&self) -> Result<StateChanges> {
        let mut worker = self.lock_worker(LOCK_TIMEOUT).await?;
        if !worker.check_current() {
            // The changes stay in the index until this future resumes, so cancelling it loses none.
            worker = files::run_blocking(move || worker.read_files().map(|()| worker)).await?;
        }
        let changes = worker.index.take_changes();
        worker.publish_freshness();
        Ok(changes)
    }

    async fn write(&self, writes: Vec<StateWrite>) -> Vec<Result<()>> {
        let write_count = writes.len();
        let results = match self.lock_worker(LOCK_TIMEOUT).await {
            Ok(mut worker) => files::run_blocking(move || worker.commit(&writes)).await,
            Err(error) => Err(error),
        };
        results.unwrap_or_else(|error| vec![Err(error); write_count])
    }

    async fn close(&self) {
        let Ok(mut worker) = self.lock_worker(CLOSE_TIMEOUT).await else { return };
        if worker.cursor.as_ref().is_some_and(|cursor| cursor.get_journal_size() > 0)
            && let Err(error) = files::run_blocking(move || worker.compact()).await
        {
            log_compaction_failure(&error);
        }
    }
}

/// The part of a session that performs blocking I/O.
struct Worker {
    paths: Arc<StatePaths>,
    freshness: Arc<Mutex<Freshness>>,
    index: StateIndex,
    descriptor: Option<JournalDescriptor>,
    /// How far `index` reflects the files. `None` until they have been read.
    cursor: Option<Cursor>,
    /// Doubles after a failed compaction, so that on a full disk not every write repeats it.
    compaction_threshold: u64,
}

impl Worker {
    /// Whether the index is up to date, as far as `stat` can tell. A plugin with no state files needs nothing more.
    fn check_current(&mut self) -> bool {
        if self.cursor.is_none() && matches!(FileIdentity::read(&self.paths.snapshot), Ok(None)) {
            self.cursor = Some(Cursor::default()).filter(|empty| empty.is_current(&self.paths));
            if self.cursor.is_some() {
                self.index.apply_changes([]);
            }
            return self.cursor.is_some();
        }
        self.cursor.as_ref().is_some_and(|cursor| cursor.is_current(&self.paths))
    }

    fn read_files(&mut self) -> Result<()> {
        let journal = LockedJournal::acquire(&self.paths, &mut self.descriptor, LockMode::Shared, LOCK_TIMEOUT)?;
        self.cursor = Some(journal.read_changes(self.cursor.as_ref(), &mut self.index)?);
        self.publish_freshness();
        Ok(())
    }

    /// Fails as a whole only if the files cannot be locked or read.
    fn commit(&mut self, writes: &[StateWrite]) -> Result<Vec<Result<()>>> {
        let paths = Arc::clone(&self.paths);
        let mut journal = LockedJournal::acquire(&paths, &mut self.descriptor, LockMode::Exclusive, LOCK_TIMEOUT)?;
        let mut cursor = journal.read_changes(self.cursor.as_ref(), &mut self.index)?;
        *self.freshness.lock() = if self.index.has_changes() { Freshness::Stale } else { Freshness::Writing };

        let mut results = self.index.check_writes(writes);
        let accepted: Vec<&StateWrite> =
            writes.iter().zip(&results).filter_map(|(write, result)| result.is_ok().then_some(write)).collect();
        if !accepted.is_empty() {
            match journal.append(&mut cursor, &accepted) {
                Ok(()) => {
                    accepted.iter().for_each(|write| self.index.record_write(write));
                    self.compact_if_large(&mut journal, &mut cursor);
                }
                Err(error) => {
                    results.iter_mut().filter(|result| result.is_ok()).for_each(|result| *result = Err(error.clone()));
                }
            }
        }
        self.cursor = Some(cursor);
        // Before `journal` is unlocked, since `Freshness::Writing` is true only until then.
        self.publish_freshness();
        Ok(results)
    }

    fn compact_if_large(&mut self, journal: &mut LockedJournal<'_>, cursor: &mut Cursor) {
        if cursor.get_journal_size() <= self.compaction_threshold.max(cursor.get_snapshot_size()) {
            return;
        }
        self.compaction_threshold = cursor.get_journal_size() * 2;
        if let Ok(Some(compacted)) = journal.compact().inspect_err(log_compaction_failure) {
            *cursor = compacted;
            self.compaction_threshold = MIN_COMPACTION_SIZE;
        }
    }

    /// Leaves `cursor` as it is, because the compacted lines may include some that the index lacks.
    fn compact(&mut self) -> Result<()> {
        // Locking would recreate the directory of a plugin that has been purged.
        if self.paths.journal.exists() {
            LockedJournal::acquire(&self.paths, &mut self.descriptor, LockMode::Exclusive, CLOSE_TIMEOUT)?.compact()?;
        }
        Ok(())
    }

    fn publish_freshness(&self) {
        let cursor = self.cursor.clone().filter(|_| !self.index.has_changes());
        *self.freshness.lock() = cursor.map_or(Freshness::Stale, Freshness::DeliveredTo);
    }
}

fn log_compaction_failure(error: &Error) {
    tracing::debug!("the state journal was not compacted: {error}");
}
