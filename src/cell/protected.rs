//! Enforces the list of protected files (`crate::grants::protected`) on a plugin's own code.
//!
//! Deno's permission lists cannot express a name at any depth, so each way to write has its own check:
//!
//! - `Deno.*` and `node:fs`: in `fs.rs`.
//! - `node:wasi`, and every other operation that follows links: in the descriptor parser of `guard.rs`.
//! - `node:sqlite`: in SQLite's `open` system call, by `fs::open_for_sqlite`.
//! - A Unix socket needs a grant of its own, which names its path.

use std::io;
use std::path::{Path, PathBuf};

use walkdir::WalkDir;

use super::Cell;
use crate::grants::Permission;
use crate::grants::directories::resolve_real_path;
use crate::grants::protected::list_dependent_children;

/// The kernel's limit on the links in one path lookup.
const MAX_LINK_COUNT: usize = 40;

/// Returns the file that a write to `path` would change or create. Unlike [`resolve_real_path`], it
/// follows a link whose target does not exist.
pub(super) fn resolve_write_target(path: &Path) -> PathBuf {
    let follow_link = |link: &PathBuf| Some(resolve_real_path(&link.parent()?.join(link.read_link().ok()?)));
    let chain = std::iter::successors(Some(resolve_real_path(path)), follow_link);
    chain.take(MAX_LINK_COUNT + 1).last().unwrap_or_else(|| path.to_owned())
}

impl Cell {
    /// Whether `path` is in the plugin's data or temp directory. No other write grant can lie in the store.
    fn is_exempt(&self, path: &Path) -> bool {
        path.starts_with(&self.spec.store) || self.spec.temp_alias.as_ref().is_some_and(|alias| path.starts_with(alias))
    }

    /// Whether any write grant could cover a protected file.
    pub(super) fn needs_protection(&self) -> bool {
        self.grants
            .load()
            .allow
            .iter()
            .any(|rule| matches!(rule, Permission::Write(Some(root)) if !self.is_exempt(root)))
    }

    /// Whether the absolute `path`, as it is written, is protected from this plugin.
    pub(super) fn is_protected(&self, path: &Path) -> bool {
        !self.is_exempt(path) && self.grants.load().is_protected(path)
    }

    /// Returns `path` if it is protected, or else the file that a write to it would reach, if that is.
    pub(super) fn find_protected_target(&self, path: &Path) -> Option<PathBuf> {
        [path.to_owned(), resolve_write_target(path)].into_iter().find(|candidate| self.is_protected(candidate))
    }

    /// Returns a protected path under `directory`, if its name can lead to one, as `.vscode` does.
    pub(super) fn find_protected_child(&self, directory: &Path) -> Option<PathBuf> {
        list_dependent_children(directory).into_iter().find(|child| self.is_protected(child))
    }

    /// Returns the first entry of `directory` that is protected when it is placed under one of `roots`.
    /// Fails if part of `directory` cannot be listed, since that part could contain such an entry.
    pub(super) fn find_protected_in_tree(&self, directory: &Path, roots: &[PathBuf]) -> io::Result<Option<PathBuf>> {
        if roots.iter().all(|root| self.is_exempt(root)) {
            return Ok(None);
        }
        for entry in WalkDir::new(directory).min_depth(1) {
            let entry = entry?;
            let mut candidates = roots.iter().map(|root| root.join(entry.relative_path()));
            if let Some(protected) = candidates.find(|candidate| self.is_protected(candidate)) {
                return Ok(Some(protected));
            }
        }
        Ok(None)
    }
}
