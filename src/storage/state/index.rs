//! What a session knows about the stored state, whatever the backend: enough to detect changes and conflicts and to
//! enforce the size limit, without the values.

use std::collections::HashMap;
use std::hash::BuildHasher;
use std::mem;
use std::time::Duration;

use indexmap::IndexMap;
use serde::de::IgnoredAny;

use super::{StateChanges, StateWrite};
use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;

/// Above this many keys, the revisions of changes that the cell has already received are discarded.
pub(super) const MAX_TRACKED_CHANGES: usize = 4096;

#[derive(Clone, Copy, Eq, PartialEq)]
struct Fingerprint {
    /// Bytes of the key and the value's JSON text.
    size: usize,
    hash: u64,
}

#[derive(Default)]
pub(super) struct StateIndex {
    max_size: usize,
    total_size: usize,
    fingerprints: HashMap<Box<str>, Fingerprint>,
    /// `None` until the first load, which is revision 0.
    revision: Option<u64>,
    /// The revision at which someone else changed each key, unless this session has overwritten it since.
    changed_at: HashMap<String, u64>,
    /// `changed_at` omits changes up to this revision, so any older base revision counts as a conflict.
    expired_revision: u64,
    delivered_revision: u64,
    undelivered: IndexMap<String, Option<String>>,
    last_sequence: u64,
}

impl StateIndex {
    pub fn new(max_size: usize) -> Self {
        Self { max_size, ..Self::default() }
    }

    /// Records how `values`, which is the whole stored state, differs from what was known.
    pub fn apply_snapshot(&mut self, values: IndexMap<String, &str>) {
        let removed = self.fingerprints.keys().filter(|key| !values.contains_key::<str>(key));
        let removals: Vec<(String, Option<&str>)> = removed.map(|key| (key.to_string(), None)).collect();
        self.apply_changes(removals.into_iter().chain(values.into_iter().map(|(key, json)| (key, Some(json)))));
    }

    /// Records writes by others, in order.
    pub fn apply_changes<'a>(&mut self, changes: impl IntoIterator<Item = (String, Option<&'a str>)>) {
        let revision = self.revision.map_or(0, |revision| revision + 1);
        self.revision = Some(revision);
        for (key, json) in changes {
            if self.update_fingerprint(&key, json) {
                if revision > 0 {
                    self.changed_at.insert(key.clone(), revision);
                }
                self.undelivered.insert(key, json.map(str::to_owned));
            }
        }
    }

    pub fn has_changes(&self) -> bool {
        !self.undelivered.is_empty()
    }

    /// Returns the changes that the cell has not received, and releases their values.
    pub fn take_changes(&mut self) -> StateChanges {
        let revision = self.revision.unwrap_or_default();
        if self.has_changes() {
            let previous = mem::replace(&mut self.delivered_revision, revision);
            if self.changed_at.len() > MAX_TRACKED_CHANGES {
                self.changed_at.retain(|_, changed_at| *changed_at > previous);
                self.expired_revision = previous;
            }
        }
        let entries = mem::take(&mut self.undelivered).into_iter().collect();
        StateChanges { revision, entries, last_sequence: self.last_sequence }
    }

    /// Decides for each of `writes` whether it may be stored, assuming that the accepted ones before it will be.
    pub fn check_writes(&mut self, writes: &[StateWrite]) -> Vec<Result<()>> {
        self.last_sequence = writes.last().map_or(self.last_sequence, |write| write.sequence);
        let mut accepted_sizes: HashMap<&str, usize> = HashMap::new();
        let mut total_size = self.total_size;
        let mut results = Vec::with_capacity(writes.len());
        for write in writes {
            let accepted_size = accepted_sizes.get(write.key.as_str()).copied();
            let old_size = accepted_size.unwrap_or_else(|| self.get_size(&write.key));
            let new_size = write.json.as_ref().map_or(0, |json| write.key.len() + json.len());
            let new_total = total_size - old_size + new_size;
            let result = if accepted_size.is_none() && self.has_conflict(write) {
                Err(create_conflict_error(&write.key))
            } else if new_size > old_size && new_total > self.max_size {
                Err(create_size_error(&write.key, self.max_size))
            } else {
                validate_json(write)
            };
            if result.is_ok() {
                accepted_sizes.insert(&write.key, new_size);
                total_size = new_total;
            }
            results.push(result);
        }
        results
    }

    /// Records that `write` has been stored. It supersedes every earlier change to its key.
    pub fn record_write(&mut self, write: &StateWrite) {
        self.update_fingerprint(&write.key, write.json.as_deref());
        self.changed_at.remove(&write.key);
        self.undelivered.swap_remove(&write.key);
    }

    fn get_size(&self, key: &str) -> usize {
        self.fingerprints.get(key).map_or(0, |fingerprint| fingerprint.size)
    }

    fn has_conflict(&self, write: &StateWrite) -> bool {
        let changed_at = self.changed_at.get(&write.key).copied().unwrap_or(self.expired_revision);
        write.base_revision.is_some_and(|base_revision| base_revision < changed_at)
    }

    /// Returns whether `json` differs from the known value of `key`.
    fn update_fingerprint(&mut self, key: &str, json: Option<&str>) -> bool {
        let hasher = self.fingerprints.hasher();
        let new = json.map(|json| Fingerprint { size: key.len() + json.len(), hash: hasher.hash_one(json) });
        let old = match new {
            Some(fingerprint) => self.fingerprints.insert(key.into(), fingerprint),
            None => self.fingerprints.remove(key),
        };
        self.total_size = self.total_size - old.map_or(0, |old| old.size) + new.map_or(0, |new| new.size);
        old != new
    }
}

/// The cell is untrusted, and its text goes into the journal verbatim. Skipping a value does not recurse.
fn validate_json(write: &StateWrite) -> Result<()> {
    match &write.json {
        Some(json) if json.contains(['\n', '\r']) || serde_json::from_str::<IgnoredAny>(json).is_err() => {
            let message = format!("the value of state key \"{:.100}\" is not one line of well-formed JSON", write.key);
            Err(Error::new(ErrorCode::InvalidInput, message))
        }
        _ => Ok(()),
    }
}

fn create_conflict_error(key: &str) -> Error {
    let message = format!("state key \"{key:.100}\" was changed by another process after it was read");
    Error::new(ErrorCode::Unavailable, message)
        .with_help("the write was not stored; read the key again and retry")
        .with_retry_after(Duration::ZERO)
}

fn create_size_error(key: &str, max_size: usize) -> Error {
    let limit = format_size(max_size);
    let message = format!("with key \"{key:.100}\", the plugin's state would be more than its limit of {limit}");
    Error::new(ErrorCode::LimitExceeded, message).with_help("raise it with --max-state")
}
