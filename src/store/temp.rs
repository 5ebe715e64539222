//! Empties a plugin's temp directory whenever no process is running the plugin.

use std::fs::File;
use std::path::Path;
use std::time::Duration;

use nix::fcntl::AT_FDCWD;

use super::PluginDir;
use super::files::{self, LockMode};

/// How long `acquire` waits for another process to finish emptying the directory.
const CLEANUP_TIMEOUT: Duration = Duration::from_secs(2);

/// A shared lock on a plugin's temp directory. The first holder empties it of what a killed process left, and the
/// last holder empties it on drop. Both block for as long as that takes. Failures are ignored.
#[derive(Debug)]
pub(crate) struct TempLease {
    directory: Option<File>,
}

impl TempLease {
    pub fn acquire(plugin_directory: &PluginDir) -> Self {
        let path = plugin_directory.temp();
        let directory = open_temp_directory(&path).inspect(|directory| {
            empty_if_unused(directory);
            let _ = files::wait_for_lock(directory, &path, LockMode::Shared, CLEANUP_TIMEOUT);
        });
        Self { directory }
    }
}

impl Drop for TempLease {
    fn drop(&mut self) {
        if let Some(directory) = &self.directory {
            empty_if_unused(directory);
        }
    }
}

fn open_temp_directory(path: &Path) -> Option<File> {
    // This also undoes a `chmod` of the directory by the plugin.
    if files::open_writable_directory(AT_FDCWD, path).is_err() {
        files::create_private_dir(path).ok()?;
    }
    File::open(path).ok()
}

/// Empties `directory` if nobody else has locked it, and leaves it unlocked.
fn empty_if_unused(directory: &File) {
    // Unlocking first means that, of two concurrent last holders, at least one gets the exclusive lock.
    if directory.unlock().is_ok() && directory.try_lock().is_ok() {
        let _ = files::empty_directory(directory);
        let _ = directory.unlock();
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;
    use crate::store::Store;

    #[test]
    fn only_the_first_and_the_last_holder_empty_the_directory() {
        let root = tempfile::tempdir().unwrap();
        let plugin_directory = Store::new(root.path().to_owned()).plugin("p");
        let path = plugin_directory.temp().join("nested");
        fs::create_dir_all(&path).unwrap();
        let first = TempLease::acquire(&plugin_directory);
        assert!(!path.exists());

        fs::create_dir(&path).unwrap();
        let second = TempLease::acquire(&plugin_directory);
        drop(first);
        assert!(path.exists());
        drop(second);
        assert!(!path.exists() && plugin_directory.temp().is_dir());
    }
}
