//! Undoes what a killed install left in a plugin's directory.

use std::path::PathBuf;

use super::record::Record;
use super::swap::move_if_exists;
use super::version::{CODE, LOCK_FILE, MODULES};
use super::{PluginDir, Store, files};
use crate::error::Result;

/// What release 0.1.0 moved to `previous/` during an install, in that order.
const SWAPPED_PARTS: [&str; 4] = [CODE, MODULES, LOCK_FILE, "plugcell.json"];
/// In `previous/`: all the old parts are there, so any in the plugin's directory are new.
const COMPLETE_MARKER: &str = "whole";
/// In `previous/`: the plugin had no directory before.
const FRESH_MARKER: &str = "fresh";

impl PluginDir {
    /// Exists from when an install creates the plugin's directory until that install ends.
    pub(super) fn first_install_marker(&self) -> PathBuf {
        self.0.join("first-install")
    }

    fn previous(&self) -> PathBuf {
        self.0.join("previous")
    }

    /// Requires the install lock. It may be killed and run again at any point.
    pub(super) fn undo_unfinished_install(&self) -> Result<()> {
        if self.previous().is_dir() {
            self.restore_previous()?;
        }
        let marker = self.first_install_marker();
        if !marker.exists() {
            return Ok(());
        }
        let is_committed = Record::read(&self.record())?.installation.is_some();
        files::remove(if is_committed { &marker } else { &self.0 })
    }

    fn restore_previous(&self) -> Result<()> {
        let previous = self.previous();
        if previous.join(COMPLETE_MARKER).exists() {
            SWAPPED_PARTS.iter().try_for_each(|part| files::remove(&self.0.join(part)))?;
            files::remove(&previous.join(COMPLETE_MARKER))?;
        }
        SWAPPED_PARTS.iter().rev().try_for_each(|part| move_if_exists(&previous.join(part), &self.0.join(part)))?;
        files::remove(if previous.join(FRESH_MARKER).exists() { &self.0 } else { &previous })
    }
}

impl Store {
    /// Undoes an unfinished install of a plugin, unless that install is still running.
    pub(super) fn recover(&self, dir: &PluginDir) -> Result<()> {
        if (dir.previous().is_dir() || dir.first_install_marker().exists())
            && let Some(_lock) = self.try_lock_installs()?
        {
            dir.undo_unfinished_install()?;
        }
        Ok(())
    }
}
