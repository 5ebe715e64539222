//! Keeps plugins in step with their files.
//!
//! ```no_run
//! # async fn example(host: plugcell::Host) -> plugcell::Result<()> {
//! use plugcell::serve::watch::Watcher;
//!
//! let (mut watcher, _loaded) = Watcher::load(&host, vec![host.load("plugins/weather")]).await?;
//! loop {
//!     for change in watcher.next().await {
//!         eprintln!("{change}");
//!     }
//! }
//! # }
//! ```

mod directories;

use std::collections::BTreeSet;
use std::fmt;
use std::path::{Path, PathBuf};

use futures_util::StreamExt;
use futures_util::stream::BoxStream;

pub use self::directories::DirectoryWatcher;
use super::loading::start_plugins;
use crate::dialect::Package;
use crate::dialect::list_watched_files;
use crate::error::{Error, Result};
use crate::host::LoadResult;
use crate::host::{Host, Load, Plugin};

const CODE_EXTENSIONS: [&str; 10] = ["ts", "tsx", "mts", "cts", "js", "jsx", "mjs", "cjs", "json", "wasm"];

/// Whether a plugin could import this file.
pub fn is_code(path: &Path) -> bool {
    path.extension().is_some_and(|extension| CODE_EXTENSIONS.iter().any(|known| extension == *known))
}

/// What a [`Watcher`] did about a change of files.
#[derive(Debug)]
#[non_exhaustive]
pub enum Change {
    /// A row was added to a list, or a plugin that had failed to load now does.
    Loaded(Plugin),
    /// A plugin was replaced with its new version.
    Reloaded(Plugin),
    /// The row of the plugin with this name was taken from its list.
    Unloaded(String),
    /// This source's files do not load. The version that was running, if any, still is.
    Failed(String, Error),
}

impl fmt::Display for Change {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Loaded(plugin) => write!(f, "loaded {}", plugin.name()),
            Self::Reloaded(plugin) => write!(f, "reloaded {}", plugin.name()),
            Self::Unloaded(name) => write!(f, "unloaded {name}"),
            Self::Failed(source, error) => write!(f, "cannot load {source}: {error}"),
        }
    }
}

/// One plugin, loaded or not.
struct Member {
    label: String,
    load: Load,
    /// Its files as they were last found.
    package: Option<Package>,
    plugin: Option<Plugin>,
    is_failing: bool,
    /// Whether its first load is still running.
    is_pending: bool,
    /// Whether its files changed during that load.
    is_stale: bool,
}

impl Member {
    fn new(label: String, load: Load) -> Self {
        let package = load.locate().ok().map(|located| located.package);
        Self { label, load, package, plugin: None, is_failing: false, is_pending: false, is_stale: false }
    }

    /// The directory that new files of its own would appear in.
    fn root(&self) -> PathBuf {
        self.package.as_ref().map_or_else(|| resolve_path(&self.load.path()), |package| package.root.clone())
    }

    fn files(&self) -> Vec<PathBuf> {
        let root = self.root();
        let manifests = list_watched_files().map(|name| root.join(name));
        let entry = self.package.iter().map(|package| package.entry.clone());
        self.plugin.iter().flat_map(Plugin::files).chain(entry).chain(manifests).collect()
    }

    /// What a plugin writes beside its code must not reload it, so other files count only while
    /// it is not known what the new version imports.
    fn is_affected(&self, paths: &BTreeSet<PathBuf>) -> bool {
        self.files().iter().any(|file| file.ancestors().any(|path| paths.contains(path)))
            || self.is_failing && has_new_code(&self.root(), paths)
    }

    /// Looks for its files again. Says whether its entry or its row's settings are different.
    fn relocate(&mut self) -> bool {
        let Ok(new) = self.load.locate().map(|located| located.package) else { return false };
        let same = |old: &Package| old.entry == new.entry && old.manifest.extra == new.manifest.extra;
        let is_same = self.package.as_ref().is_some_and(same);
        self.package = Some(new);
        !is_same
    }

    async fn refresh(&mut self) -> Change {
        let result = match &self.plugin {
            Some(plugin) => plugin.reload().await.map(|()| Change::Reloaded(plugin.clone())),
            None => self.load.clone().await.map(|plugin| Change::Loaded(self.plugin.insert(plugin).clone())),
        };
        self.is_failing = result.is_err();
        result.unwrap_or_else(|error| Change::Failed(self.label.clone(), error))
    }
}

fn resolve_path(path: &Path) -> PathBuf {
    path.canonicalize().or_else(|_| std::path::absolute(path)).unwrap_or_else(|_| path.to_owned())
}

fn has_new_code(root: &Path, paths: &BTreeSet<PathBuf>) -> bool {
    paths.iter().any(|path| path.starts_with(root) && (is_code(path) || path.is_dir()))
}

/// What the operator named: one plugin, or a list of them.
struct Source {
    load: Load,
    path: PathBuf,
    members: Vec<Member>,
    is_unreadable: bool,
}

impl Source {
    fn new(load: Load) -> Self {
        let rows = read_rows(&load);
        let is_unreadable = rows.is_err();
        let members = rows.into_iter().flatten().map(|(label, load)| Member::new(label, load)).collect();
        Self { path: resolve_path(&load.path()), load, members, is_unreadable }
    }

    fn directory(&self) -> &Path {
        self.path.parent().unwrap_or(&self.path)
    }

    fn watch(&self, directories: &mut DirectoryWatcher) -> Result<()> {
        let mut parents = BTreeSet::from([self.directory().to_owned()]);
        for member in &self.members {
            if member.is_failing {
                directories.add_tree(&member.root())?;
            }
            parents.extend(member.files().iter().filter_map(|file| file.parent()).map(Path::to_owned));
        }
        if self.is_unreadable {
            directories.add_tree(self.directory())?;
        }
        let is_dependency = |directory: &PathBuf| directory.iter().any(|name| name == "node_modules");
        parents
            .iter()
            .filter(|directory| !is_dependency(directory))
            .try_for_each(|directory| directories.add(directory))
    }

    async fn follow(&mut self, paths: &BTreeSet<PathBuf>, changes: &mut Vec<Change>) {
        let mut rewritten = paths.contains(&self.path) || self.is_unreadable && has_new_code(self.directory(), paths);
        if rewritten {
            self.follow_rows(changes).await;
            rewritten = !self.is_unreadable;
        }
        for member in &mut self.members {
            let is_affected = member.is_affected(paths);
            let has_moved = (is_affected || rewritten) && member.relocate();
            if is_affected || has_moved || rewritten && member.plugin.is_none() {
                member.is_stale = member.is_pending;
                if !member.is_pending {
                    changes.push(member.refresh().await);
                }
            }
        }
    }

    /// Unloads the members whose rows are gone, and makes members of the new rows.
    async fn follow_rows(&mut self, changes: &mut Vec<Change>) {
        let rows = read_rows(&self.load);
        self.is_unreadable = rows.is_err();
        let rows = match rows {
            Ok(rows) => rows,
            Err(error) => return changes.push(Change::Failed(self.load.path().display().to_string(), error)),
        };
        let mut former = std::mem::take(&mut self.members);
        for (label, load) in rows {
            let kept = former.iter().position(|member| member.label == label).map(|index| former.remove(index));
            self.members.push(kept.unwrap_or_else(|| Member::new(label, load)));
        }
        for plugin in former.into_iter().rev().filter_map(|member| member.plugin) {
            let (name, unloaded) = (plugin.name().to_owned(), plugin.unload().await);
            changes.extend(unloaded.err().map(|error| Change::Failed(name.clone(), error)));
            changes.push(Change::Unloaded(name));
        }
    }
}

fn read_rows(load: &Load) -> Result<Vec<(String, Load)>> {
    load.clone().expand().into_iter().map(|(label, load)| Ok((label, load?))).collect()
}

/// Reloads plugins when their files change, and follows the rows of a `cordis.yml`.
pub struct Watcher {
    directories: DirectoryWatcher,
    sources: Vec<Source>,
    store: PathBuf,
    pending_loads: BoxStream<'static, LoadResult>,
}

impl Watcher {
    /// Loads plugins as [`Host::load_all`] does, and watches them, those that failed too. It does
    /// not wait for a load that stalls: [`Watcher::next`] reports that one when it ends.
    pub async fn load(host: &Host, loads: Vec<Load>) -> Result<(Self, Vec<(String, Result<Plugin>)>)> {
        let (sources, store) = (loads.iter().cloned().map(Source::new).collect(), host.store().root().to_owned());
        let pending_loads = futures_util::stream::empty().boxed();
        let mut watcher = Self { directories: DirectoryWatcher::new()?, sources, store, pending_loads };
        watcher.sources.iter_mut().flat_map(|source| &mut source.members).for_each(|member| member.is_pending = true);
        // Before as well as after, so that a change during the load is not missed.
        watcher.watch()?;
        let (loaded, pending_loads) = start_plugins(host, loads).await;
        watcher.pending_loads = pending_loads;
        for (label, result) in &loaded {
            watcher.record_first_load(label, result);
        }
        watcher.watch()?;
        Ok((watcher, loaded))
    }

    /// Stores `result` in the pending member with this `label`, and returns that member.
    fn record_first_load(&mut self, label: &str, result: &Result<Plugin>) -> Option<&mut Member> {
        let mut members = self.sources.iter_mut().flat_map(|source| &mut source.members);
        let member = members.find(|member| member.is_pending && member.label == label)?;
        (member.plugin, member.is_failing, member.is_pending) = (result.as_ref().ok().cloned(), result.is_err(), false);
        Some(member)
    }

    /// Handles a first load that ended after [`Watcher::load`] returned.
    async fn finish_pending_load(&mut self, (label, result): LoadResult) -> Vec<Change> {
        let change = match (self.record_first_load(&label, &result), result) {
            (Some(member), _) if member.is_stale => member.refresh().await,
            (Some(_), Ok(plugin)) => Change::Loaded(plugin),
            // Its row was removed from the list while it loaded.
            (None, Ok(plugin)) => match plugin.unload().await {
                Ok(()) => Change::Unloaded(plugin.name().to_owned()),
                Err(error) => Change::Failed(label.clone(), error),
            },
            (_, Err(error)) => Change::Failed(label.clone(), error),
        };
        std::iter::once(change).chain(self.watch().err().map(|error| Change::Failed(label, error))).collect()
    }

    fn watch(&mut self) -> Result<()> {
        self.sources.iter().try_for_each(|source| source.watch(&mut self.directories))
    }

    /// A load writes to the store, which may be below a watched directory, and that must not cause another.
    fn is_store_write(&self, path: &Path) -> bool {
        let mut roots = self.sources.iter().flat_map(|source| &source.members).map(Member::root);
        path.starts_with(&self.store) && !roots.any(|root| root.starts_with(&self.store) && path.starts_with(root))
    }

    /// Waits until files change that concern a plugin, acts on that, and says what it did.
    /// Dropping the future while it acts may leave a change undone.
    pub async fn next(&mut self) -> Vec<Change> {
        let mut changes = Vec::new();
        while changes.is_empty() {
            let mut paths = tokio::select! {
                paths = self.directories.changed() => paths,
                Some(result) = self.pending_loads.next() => return self.finish_pending_load(result).await,
            };
            paths.retain(|path| !self.is_store_write(path));
            for source in &mut self.sources {
                let before = changes.len();
                source.follow(&paths, &mut changes).await;
                if changes.len() > before
                    && let Err(error) = source.watch(&mut self.directories)
                {
                    changes.push(Change::Failed(source.path.display().to_string(), error));
                }
            }
        }
        changes
    }
}
