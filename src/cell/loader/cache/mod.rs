//! One plugin's cache of resolutions, sources and V8 code.
//!
//! A record is found by its kind and name, and is used only if its version, a hash of what it was
//! made from, is the current one. A missing, stale or damaged record is made again.

mod archive;
mod files;

use std::borrow::Cow;
use std::hash::{Hash, Hasher};

use parking_lot::Mutex;
use twox_hash::XxHash64;

use self::files::MappedFile;
pub(in crate::cell) use self::files::SealedFile;
use crate::embedded;
use crate::protocol::VERSION;
use crate::protocol::spec::Spec;

/// Increase this when a record's meaning or format changes, including the output of `compile`.
const FORMAT_VERSION: u32 = 2;

#[derive(Clone, Copy)]
pub(super) enum Kind {
    ImportResolution,
    RequireResolution,
    /// A module's outline, with its code if that is small.
    Outline,
    /// A module's code, where its outline has none.
    Compiled,
    /// A file as it is.
    Text,
    /// V8's code for an ES module.
    ModuleCode,
    /// V8's code for a CommonJS module, or for one of Deno's scripts.
    FunctionCode,
    /// Says that the code of a set of modules has been saved again after a run.
    RefinementMark,
}

pub(super) struct Cache {
    /// `None` once the plugin's code may run, or if the file could not be opened.
    sealed: Mutex<Option<SealedFile>>,
    mapped: MappedFile,
}

/// A hash that is the same in every run of this program.
pub(super) fn compute_hash(value: impl Hash) -> u64 {
    let mut hasher = XxHash64::with_seed(0);
    value.hash(&mut hasher);
    hasher.finish()
}

/// Differs between programs, and between the versions of an installed plugin.
fn compute_build_id(spec: &Spec) -> u64 {
    compute_hash((FORMAT_VERSION, VERSION, embedded::HASH, embedded::SNAPSHOT.heap.len(), &spec.root))
}

fn compute_key(kind: Kind, name: &str) -> u64 {
    XxHash64::oneshot(kind as u64, name.as_bytes())
}

/// Opens the [`SealedFile`] of `spec`. Call it before the cell is confined.
pub(in crate::cell) fn open_sealed_file(spec: &Spec) -> Option<SealedFile> {
    SealedFile::open(&crate::store::get_sealed_cache_path(&spec.cache), compute_build_id(spec)).ok()
}

impl Cache {
    pub fn new(spec: &Spec, sealed: Option<SealedFile>) -> Self {
        Self { sealed: Mutex::new(sealed), mapped: MappedFile::new(spec.cache.join("modules"), compute_build_id(spec)) }
    }

    /// Reads a record. Until `is_sealed`, it reads only the file that the plugin cannot write.
    pub fn get(&self, is_sealed: bool, kind: Kind, name: &str, version: u64) -> Option<Cow<'static, [u8]>> {
        match is_sealed {
            true => self.mapped.get(compute_key(kind, name), version).map(Cow::Borrowed),
            false => self.sealed.lock().as_ref()?.get(compute_key(kind, name), version).map(Cow::Owned),
        }
    }

    /// Adds a record for later cells to [`get`](Self::get) with the same `is_sealed`.
    pub fn put(&self, is_sealed: bool, kind: Kind, name: &str, version: u64, value: &[u8]) {
        if is_sealed {
            self.mapped.put(compute_key(kind, name), version, value);
        } else if let Some(file) = self.sealed.lock().as_mut() {
            file.put(compute_key(kind, name), version, value);
        }
    }

    /// Writes and closes the [`SealedFile`].
    pub fn seal(&self) {
        if let Some(file) = self.sealed.lock().take() {
            let _ = file.close();
        }
    }

    /// Whether the plugin is large enough to have records in the mapped file.
    pub fn is_mapped_file_in_use(&self) -> bool {
        self.mapped.is_in_use()
    }

    pub fn flush(&self) {
        self.mapped.flush();
    }

    /// Removes the mapped file's pages from the resident set. V8 reads few of them again.
    pub fn release_pages(&self) {
        self.mapped.release_pages();
    }
}
