//! The files of one version of a plugin, and the leases that keep them on disk.
//!
//! An installed version is `versions/<id>/{esm,modules,lock.jsonl}`, and the plugin's record names
//! the current one. The same three parts may instead be *in place*, directly in the plugin's
//! directory, where release 0.1.0 and other programs put them.
//!
//! A lease is a shared `flock` on a version's code directory, which needs no write access.

use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::PluginDir;
use super::record::Record;
use crate::error::Result;

pub(super) const CODE: &str = "esm";
pub(super) const MODULES: &str = "modules";
/// In a version's directory, a link to its hoisted packages, which its code finds by Node's resolution.
pub(super) const NODE_MODULES: &str = "node_modules";
pub(super) const LOCK_FILE: &str = "lock.jsonl";
pub(super) const VERSIONS: &str = "versions";

/// One version's directory. An installed version is not deleted while any clone of this exists.
#[derive(Clone, Debug)]
pub(crate) struct VersionDir {
    root: PathBuf,
    is_installed: bool,
    _lease: Option<Arc<File>>,
}

impl VersionDir {
    /// The modules of a plugin that is not installed, which are directly in `dir`.
    pub fn unversioned(dir: &PluginDir) -> Self {
        Self { root: dir.root().to_owned(), is_installed: false, _lease: None }
    }

    /// A version that awaits its commit. It needs no lease: its installer has the install lock.
    pub(super) fn uncommitted(root: PathBuf) -> Self {
        Self { root, is_installed: true, _lease: None }
    }

    /// Identifies the version: no other one has the same.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// Whether an install made it, and has therefore locked every module that its code imports.
    pub fn is_installed(&self) -> bool {
        self.is_installed
    }

    /// An installed plugin's files.
    pub fn code(&self) -> PathBuf {
        self.root.join(CODE)
    }

    /// Downloaded modules. The host writes here, and the plugin may read.
    pub fn modules(&self) -> PathBuf {
        self.root.join(MODULES)
    }

    /// The link to the hoisted packages in `modules`, if the code is below this directory and lists any.
    pub fn node_modules(&self) -> PathBuf {
        self.root.join(NODE_MODULES)
    }

    /// Lists the downloads in `modules`, each with its hash.
    pub fn lock_file(&self) -> PathBuf {
        self.root.join(LOCK_FILE)
    }
}

impl PartialEq for VersionDir {
    fn eq(&self, other: &Self) -> bool {
        self.root == other.root
    }
}

impl PluginDir {
    pub(super) fn versions(&self) -> PathBuf {
        self.0.join(VERSIONS)
    }

    /// Whether `esm` is a directory, and not the store's own symlink into `versions/`.
    pub(super) fn has_code_in_place(&self) -> bool {
        !fs::read_link(self.code()).is_ok_and(|target| target.starts_with(VERSIONS)) && self.code().is_dir()
    }

    /// The root of the version that is installed according to `record`.
    pub(super) fn find_current_version(&self, record: &Record) -> Option<PathBuf> {
        if !record.in_place_retired && self.has_code_in_place() {
            return Some(self.0.clone());
        }
        record.current_version.as_ref().map(|id| self.versions().join(id))
    }

    /// Reads the record, and leases the version that it names.
    pub(super) fn lease_current_version(&self) -> Result<(Record, Option<VersionDir>)> {
        let mut record = Record::read(&self.record())?;
        while let Some(root) = self.find_current_version(&record) {
            let lease = File::open(root.join(CODE)).ok().filter(|code| code.try_lock_shared().is_ok());
            // Only a replaced version is deleted, so one that is still current was leased in time.
            record = Record::read(&self.record())?;
            if self.find_current_version(&record).as_ref() == Some(&root) {
                let version =
                    VersionDir { root, is_installed: record.installation.is_some(), _lease: lease.map(Arc::new) };
                return Ok((record, Some(version)));
            }
        }
        Ok((record, None))
    }
}

/// Whether any process has a lease on the version at `root`. A replaced version gets no new lease,
/// so for it a result of `false` is final.
pub(super) fn is_leased(root: &Path) -> bool {
    File::open(root.join(CODE)).is_ok_and(|code| matches!(code.try_lock(), Err(fs::TryLockError::WouldBlock)))
}
