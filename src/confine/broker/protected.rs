//! Applies the list of protected files to a cell with the `native` grant, whose addons bypass its Rust checks.

use std::path::Path;

use nix::errno::Errno;
use walkdir::WalkDir;

use super::caller::Caller;
use super::{Broker, to_errno};
use crate::grants::Permission;

impl Broker {
    /// Whether `caller` is a thread of a cell that may load addons. Subprocesses are exempt, as in any cell.
    pub(super) fn is_native_caller(&self, caller: &Caller) -> bool {
        let is_subprocess = || caller.get_pid().is_ok_and(|pid| pid.as_raw() != self.config.cell_pid);
        self.config.rules.native && !(self.config.rules.subprocesses && is_subprocess())
    }

    /// Whether `path` is in the plugin's own directories.
    pub(super) fn is_own_path(&self, path: &Path) -> bool {
        self.config.temp_directory.parent().is_some_and(|directory| path.starts_with(directory))
    }

    /// Fails with `EACCES` if the real `path` is protected, or with `is_symlink`, if a path beneath it would be.
    pub(super) fn check_unprotected(&self, path: &Path, is_symlink: bool) -> nix::Result<()> {
        let grants = self.grants.load();
        if self.is_own_path(path) || !(grants.is_protected(path) || is_symlink && grants.has_protected_children(path)) {
            return Ok(());
        }
        self.report_access(Permission::Write(Some(path.to_owned())), false);
        Err(Errno::EACCES)
    }

    /// Fails with `EACCES` if giving `source` the name `destination` would move or produce a protected file.
    pub(super) fn check_unprotected_move(&self, source: &Path, destination: &Path) -> nix::Result<()> {
        if self.is_own_path(source) && self.is_own_path(destination) {
            return Ok(());
        }
        self.check_unprotected(destination, source.is_symlink())?;
        if !source.symlink_metadata().is_ok_and(|metadata| metadata.is_dir()) {
            return Ok(());
        }
        for entry in WalkDir::new(source).min_depth(1) {
            let entry = entry.map_err(|error| to_errno(error.into()))?;
            self.check_unprotected(entry.path(), false)?;
            self.check_unprotected(&destination.join(entry.relative_path()), entry.path_is_symlink())?;
        }
        Ok(())
    }
}
