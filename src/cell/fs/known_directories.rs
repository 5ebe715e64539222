//! `stat` for the directories that a cell may not read, but knows to exist: those on the way to its grants, its
//! working directory and its home, and those that it may write. Config searches and `mkdir -p` ask for these.

use std::io;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};

use serde_json::{Value, json};

use super::links::lock_shared;
use crate::cell::protected::resolve_write_target;
use crate::cell::{CELL, Cell};
use crate::grants::Permission;

/// Returns `path` as an absolute path without `..`, as Deno does before each operation.
fn normalize_path(path: &Path) -> Option<PathBuf> {
    let mut normalized = PathBuf::new();
    for component in std::path::absolute(path).ok()?.components() {
        match component {
            Component::ParentDir => _ = normalized.pop(),
            other => normalized.push(other),
        }
    }
    Some(normalized)
}

impl Cell {
    fn is_known_path(&self, path: &Path) -> bool {
        let grants = self.grants.load();
        let home = self.spec.environment.iter().find(|(name, _)| name == "HOME").map(|(_, home)| Path::new(home));
        let mut known_paths =
            grants.allow.iter().filter_map(Permission::path).chain([self.spec.working_dir.as_path()]).chain(home);
        let may_write = |path: PathBuf| grants.allows(&Permission::Write(Some(path)));
        known_paths.any(|known_path| known_path.starts_with(path))
            || may_write(path.to_owned()) && may_write(resolve_write_target(path))
    }
}

/// Implements `System::stat_known_directory`. The result omits the size, the times and the link count, since
/// those reveal a directory's entries.
pub(in crate::cell) fn stat_known_directory(path: &Path) -> io::Result<Option<Value>> {
    let Some((cell, path)) = CELL.get().zip(normalize_path(path)) else { return Ok(None) };
    if cell.grants.load().allows_read(&path) {
        return Ok(None);
    }
    let _lock = lock_shared();
    if !cell.is_known_path(&path) {
        return Ok(None);
    }
    let metadata = match path.metadata() {
        Ok(metadata) if metadata.is_dir() => metadata,
        Err(error) if error.kind() == io::ErrorKind::NotFound && !path.is_symlink() => return Err(error),
        _ => return Ok(None),
    };
    Ok(Some(json!({
        "realPath": path.canonicalize()?.to_string_lossy(),
        "dev": metadata.dev() as f64,
        "ino": metadata.ino() as f64,
        "mode": metadata.mode(),
        "uid": metadata.uid(),
        "gid": metadata.gid(),
    })))
}
