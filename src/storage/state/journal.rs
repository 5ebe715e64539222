//! Reads, appends to and compacts one plugin's state files.
//!
//! A `flock` on the journal guards both files: shared to read, exclusive to write. Compaction replaces the snapshot
//! and then truncates the journal. Replaying a line twice changes nothing, so a kill between any two steps is safe.

use std::fs::{self, File, OpenOptions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::StateWrite;
use super::format::{self, HEADER};
use super::index::StateIndex;
use crate::error::{AtPath, Error, Result};
use crate::store::files::{self, FileIdentity, LockMode};

/// The journal grows in zero-filled steps of this size. Overwriting allocated blocks lets `fdatasync` skip the file
/// system's metadata commit, which is what makes a commit as fast as one of SQLite's.
const ALLOCATION_SIZE: u64 = 16 << 10;

pub(super) struct StatePaths {
    pub store_root: PathBuf,
    pub snapshot: PathBuf,
    pub journal: PathBuf,
}

/// How much of which files a session has read.
#[derive(Clone, Default)]
pub(super) struct Cursor {
    file: Option<Arc<File>>,
    snapshot: Option<FileIdentity>,
    journal: Option<FileIdentity>,
    /// The end of the journal's last complete line.
    offset: u64,
    is_torn: bool,
}

impl Cursor {
    /// Whether nobody has written since the cursor was advanced. Takes no lock, and errs towards `false`.
    pub fn is_current(&self, paths: &StatePaths) -> bool {
        // A compaction can leave the journal's size as it was, but always changes the snapshot's identity.
        let is_uncompacted = || FileIdentity::read(&paths.snapshot).is_ok_and(|snapshot| snapshot == self.snapshot);
        FileIdentity::read_without_time(&paths.journal).is_ok_and(|journal| journal == self.journal)
            && (self.journal.is_none() || !self.is_torn && self.is_at_end() && is_uncompacted())
    }

    /// A write into preallocated space keeps the journal's size.
    fn is_at_end(&self) -> bool {
        let mut next = [0];
        let file = self.file.as_ref().filter(|_| self.offset < get_size(self.journal));
        file.is_none_or(|file| file.read_at(&mut next, self.offset).is_ok()) && next == [0]
    }

    /// Bytes of the journal's lines, which compaction would release.
    pub fn get_journal_size(&self) -> u64 {
        self.offset.saturating_sub(HEADER.len() as u64)
    }

    pub fn get_snapshot_size(&self) -> u64 {
        get_size(self.snapshot)
    }
}

fn get_size(file: Option<FileIdentity>) -> u64 {
    file.map_or(0, |file| file.size)
}

/// The state files, locked until this is dropped.
pub(super) struct LockedJournal<'a> {
    paths: &'a StatePaths,
    /// `None` if there is no journal, which only a shared lock allows.
    file: Option<Arc<File>>,
    identity: Option<FileIdentity>,
}

impl<'a> LockedJournal<'a> {
    /// Locks the journal within `timeout`. `descriptor` caches the open file between calls.
    /// An exclusive lock creates a missing journal, and a shared lock needs no write access.
    pub fn acquire(
        paths: &'a StatePaths,
        descriptor: &mut Option<JournalDescriptor>,
        mode: LockMode,
        timeout: Duration,
    ) -> Result<Self> {
        let (path, start) = (paths.journal.as_path(), Instant::now());
        loop {
            let opened = match descriptor.take().filter(|cached| cached.is_writable || mode == LockMode::Shared) {
                Some(cached) => cached,
                None if mode == LockMode::Shared && !path.try_exists().at(path)? => {
                    return Ok(Self { paths, file: None, identity: None });
                }
                None => JournalDescriptor::open(paths, mode)?,
            };
            files::wait_for_lock(&opened.file, path, mode, timeout)?;
            let mut locked = Self { paths, file: Some(Arc::clone(&opened.file)), identity: None };
            locked.identity = FileIdentity::read_without_time(path).at(path)?;
            // Otherwise the journal was removed or replaced since it was opened, and its lock guards nothing.
            if locked.identity.is_some_and(|identity| identity.inode == opened.inode) {
                *descriptor = Some(opened);
                return Ok(locked);
            }
            if start.elapsed() > timeout {
                return Err(Error::storage(path, format!("the file kept being replaced for {timeout:?}")));
            }
        }
    }

    /// Applies to `index` what was written after `previous`, or with `None` everything. Returns the new cursor.
    pub fn read_changes(&self, previous: Option<&Cursor>, index: &mut StateIndex) -> Result<Cursor> {
        let snapshot = FileIdentity::read(&self.paths.snapshot).at(&self.paths.snapshot)?;
        let get_inode = |journal: Option<FileIdentity>| journal.map(|journal| journal.inode);
        // A compaction always changes the snapshot's identity.
        let previous = previous.filter(|cursor| {
            cursor.snapshot == snapshot
                && get_inode(cursor.journal) == get_inode(self.identity)
                && cursor.offset <= get_size(self.identity)
        });
        let offset = previous.map_or(0, |cursor| cursor.offset);
        let mut cursor = Cursor { file: self.file.clone(), snapshot, journal: self.identity, offset, is_torn: false };
        if previous.is_some_and(|previous| previous.journal == self.identity && !previous.is_torn) && cursor.is_at_end()
        {
            return Ok(cursor);
        }
        let bytes = self.read_journal(offset)?;
        let tail = format::parse_journal(&bytes, offset, &self.paths.journal)?;
        if previous.is_some() {
            index.apply_changes(tail.entries);
        } else {
            let snapshot = self.read_snapshot()?;
            index.apply_snapshot(format::replay_journal(snapshot.as_deref(), tail.entries, &self.paths.snapshot)?);
        }
        cursor.offset += tail.length;
        cursor.is_torn = tail.is_torn;
        Ok(cursor)
    }

    /// Stores `writes` durably at `cursor`, which must be current, and advances it. On failure none is stored.
    pub fn append(&mut self, cursor: &mut Cursor, writes: &[&StateWrite]) -> Result<()> {
        let mut lines = if cursor.offset == 0 { HEADER.to_vec() } else { Vec::new() };
        for write in writes {
            format::encode_line(write, &mut lines);
        }
        match self.write_and_sync(cursor, &lines) {
            Ok(identity) => {
                self.identity = identity;
                cursor.journal = self.identity;
                cursor.offset += lines.len() as u64;
                cursor.is_torn = false;
                Ok(())
            }
            Err(cause) => {
                // Complete lines may have been written, which no reader may see.
                let _ = self.truncate(cursor.offset);
                Err(cause).at(&self.paths.journal)
            }
        }
    }

    fn write_and_sync(&self, cursor: &Cursor, lines: &[u8]) -> io::Result<Option<FileIdentity>> {
        let file = self.get_file()?;
        if cursor.is_torn {
            self.truncate(cursor.offset)?;
        }
        file.write_all_at(lines, cursor.offset)?;
        let end = cursor.offset + lines.len() as u64;
        if end > get_size(self.identity) {
            // Preallocation is an optimization, so a nearly full disk must not fail the write.
            let _ = file.write_at(&vec![0; (end.next_multiple_of(ALLOCATION_SIZE) - end) as usize], end);
        }
        file.sync_data()?;
        if cursor.offset == 0 {
            // The journal is new, and so may be any directory from the store's root down to it.
            let directories = self.paths.journal.ancestors().skip(1);
            directories
                .take_while(|directory| directory.starts_with(&self.paths.store_root))
                .try_for_each(files::sync_directory)?;
        }
        FileIdentity::read_without_time(&self.paths.journal)
    }

    /// Merges the journal's lines into the snapshot. Returns the cursor at the end of the result, or `None` if there
    /// were no lines.
    pub fn compact(&mut self) -> Result<Option<Cursor>> {
        let StatePaths { snapshot: snapshot_path, journal: journal_path, .. } = self.paths;
        let bytes = self.read_journal(0)?;
        let entries = format::parse_journal(&bytes, 0, journal_path)?.entries;
        if entries.is_empty() {
            return Ok(None);
        }
        let snapshot = self.read_snapshot()?;
        let values = format::replay_journal(snapshot.as_deref(), entries, snapshot_path)?;
        files::replace(snapshot_path, &format::encode_snapshot(&values))?;
        let offset = HEADER.len() as u64;
        self.truncate(offset).at(journal_path)?;
        self.identity = FileIdentity::read_without_time(journal_path).at(journal_path)?;
        let snapshot = FileIdentity::read(snapshot_path).at(snapshot_path)?;
        Ok(Some(Cursor { file: self.file.clone(), snapshot, journal: self.identity, offset, is_torn: false }))
    }

    /// The sync keeps a power failure from restoring the discarded bytes.
    fn truncate(&self, length: u64) -> io::Result<()> {
        let file = self.get_file()?;
        file.set_len(length)?;
        file.sync_data()
    }

    fn get_file(&self) -> io::Result<&File> {
        self.file.as_deref().ok_or_else(|| ErrorKind::NotFound.into())
    }

    fn read_journal(&self, offset: u64) -> Result<Vec<u8>> {
        let mut bytes = vec![0; (get_size(self.identity) - offset) as usize];
        if let Some(file) = &self.file {
            file.read_exact_at(&mut bytes, offset).at(&self.paths.journal)?;
        }
        Ok(bytes)
    }

    fn read_snapshot(&self) -> Result<Option<Vec<u8>>> {
        match fs::read(&self.paths.snapshot) {
            Err(cause) if cause.kind() == ErrorKind::NotFound => Ok(None),
            result => result.map(Some).at(&self.paths.snapshot),
        }
    }
}

impl Drop for LockedJournal<'_> {
    fn drop(&mut self) {
        if let Some(file) = &self.file {
            // Unlocking an open descriptor cannot fail.
            let _ = file.unlock();
        }
    }
}

/// The open journal.
pub(super) struct JournalDescriptor {
    file: Arc<File>,
    inode: (u64, u64),
    is_writable: bool,
}

impl JournalDescriptor {
    fn open(paths: &StatePaths, mode: LockMode) -> Result<Self> {
        let path = paths.journal.as_path();
        let file = match mode {
            LockMode::Shared => File::open(path).at(path)?,
            LockMode::Exclusive => files::open_or_create(path, OpenOptions::new().read(true).write(true))?,
        };
        let inode = FileIdentity::from(file.metadata().at(path)?).inode;
        Ok(Self { file: Arc::new(file), inode, is_writable: mode == LockMode::Exclusive })
    }
}
