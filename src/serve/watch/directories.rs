//! Debounced notifications of changes in a set of directories.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};
use std::time::Duration;

use notify::{RecommendedWatcher, RecursiveMode, Watcher as _};
use tokio::sync::mpsc;
use tokio::time::{Instant, timeout_at};

use crate::error::{Error, ErrorCode, Result};

/// An editor saves in several steps, and a build writes several files.
const DEBOUNCE_INTERVAL: Duration = Duration::from_millis(50);
/// A file that never stops changing must not delay the changes of others.
const MAX_DEBOUNCE_TIME: Duration = Duration::from_secs(1);
/// How much of one tree is looked through for directories to watch.
const MAX_TREE_ENTRIES: usize = 20_000;
const SKIPPED_DIRECTORIES: [&str; 2] = ["node_modules", "target"];

/// Tells which paths changed in some directories. Directories are watched, and not files, because editors
/// replace a file when they save it.
pub struct DirectoryWatcher {
    watcher: RecommendedWatcher,
    changes: mpsc::UnboundedReceiver<PathBuf>,
    /// The paths of the current burst.
    received: BTreeSet<PathBuf>,
}

impl DirectoryWatcher {
    /// Watches nothing yet.
    pub fn new() -> Result<Self> {
        let (sender, changes) = mpsc::unbounded_channel();
        let watcher = notify::recommended_watcher(move |event: notify::Result<notify::Event>| {
            let written = event.into_iter().filter(|event| !event.kind.is_access());
            written.flat_map(|event| event.paths).for_each(|path| drop(sender.send(path)));
        });
        Ok(Self { watcher: watcher.map_err(create_watch_error)?, changes, received: BTreeSet::new() })
    }

    /// Watches one directory, or if that is gone the nearest above it. Adding one again is harmless,
    /// and is needed once it has been replaced.
    pub fn add(&mut self, directory: &Path) -> Result<()> {
        let Some(directory) = directory.ancestors().find(|directory| directory.is_dir()) else { return Ok(()) };
        match self.watcher.watch(directory, RecursiveMode::NonRecursive) {
            Err(error) if matches!(error.kind, notify::ErrorKind::MaxFilesWatch) => Err(create_watch_error(error)),
            // A directory that has just gone, or that cannot be read, contains nothing that could load.
            _ => Ok(()),
        }
    }

    /// Watches a directory and those now below it, except hidden ones, `node_modules` and `target`.
    pub fn add_tree(&mut self, root: &Path) -> Result<()> {
        let is_own = |entry: &walkdir::DirEntry| {
            let name = entry.file_name().to_string_lossy();
            entry.depth() == 0 || !name.starts_with('.') && !SKIPPED_DIRECTORIES.contains(&&*name)
        };
        let entries = walkdir::WalkDir::new(root).into_iter().filter_entry(is_own).take(MAX_TREE_ENTRIES).flatten();
        self.add(root)?;
        entries.filter(|entry| entry.file_type().is_dir()).try_for_each(|entry| self.add(entry.path()))
    }

    /// Waits for a burst of changes to end, and returns their paths. This method is cancel safe.
    pub async fn changed(&mut self) -> BTreeSet<PathBuf> {
        if self.received.is_empty() {
            self.received.extend(self.changes.recv().await);
        }
        let deadline = Instant::now() + MAX_DEBOUNCE_TIME;
        while let Ok(Some(path)) =
            timeout_at(deadline.min(Instant::now() + DEBOUNCE_INTERVAL), self.changes.recv()).await
        {
            self.received.insert(path);
        }
        std::mem::take(&mut self.received)
    }
}

fn create_watch_error(cause: notify::Error) -> Error {
    Error::new(ErrorCode::Unavailable, format!("cannot watch files: {cause}"))
        .with_help("raise fs.inotify.max_user_watches and fs.inotify.max_user_instances with sysctl")
}
