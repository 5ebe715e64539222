//! The directories that give a file permission its meaning.

use std::env;
use std::path::{Path, PathBuf};

use crate::error::{Error, ErrorCode, Result};

/// The workspace, the store, the user's home and the system's temp directory. All are real paths.
#[derive(Clone, Debug)]
pub(crate) struct BaseDirectories {
    /// What an unscoped or relative path resolves against. There may be none.
    pub workspace: Option<PathBuf>,
    pub store: PathBuf,
    pub home: Option<PathBuf>,
    pub temp: PathBuf,
}

impl BaseDirectories {
    /// Whether the store is the one that a command uses without `--home` and `$PLUGCELL_HOME`.
    pub fn has_default_store(&self) -> bool {
        self.home.as_ref().is_some_and(|home| resolve_real_path(&home.join(".cortex")) == self.store)
    }

    /// Whether the user's home or the store is `directory`, or lies in it.
    pub fn contains_home_or_store(&self, directory: &Path) -> bool {
        self.home.iter().chain([&self.store]).any(|private| private.starts_with(directory))
    }
}

/// `path` without links, `.` or `..`, whether or not its last components exist.
pub(crate) fn resolve_real_path(path: &Path) -> PathBuf {
    match (path.canonicalize(), path.parent(), path.file_name()) {
        (Ok(real), ..) => real,
        (Err(_), Some(parent), Some(name)) => resolve_real_path(parent).join(name),
        (Err(_), Some(parent), None) => resolve_real_path(parent).parent().map_or_else(|| "/".into(), Path::to_owned),
        (Err(_), None, _) => path.to_owned(),
    }
}

/// Applies the defaults to the operator's choice of `store` and `workspace`.
pub(crate) fn resolve_base_directories(store: Option<PathBuf>, workspace: Option<PathBuf>) -> Result<BaseDirectories> {
    let invalid = |message: String| Error::new(ErrorCode::InvalidInput, message);
    let resolve = |path: PathBuf| resolve_real_path(&std::path::absolute(&path).unwrap_or(path));
    let home = env::home_dir().map(resolve);
    let named = store.or_else(|| env::var_os("PLUGCELL_HOME").filter(|path| !path.is_empty()).map(PathBuf::from));
    let store = named.or_else(|| Some(home.as_ref()?.join(".cortex"))).map(resolve);
    let store = store.ok_or_else(|| invalid("there is no home directory for the store; pass --home DIR".to_owned()))?;
    let directories = BaseDirectories { workspace: None, store, home, temp: resolve(env::temp_dir()) };
    let workspace = match workspace {
        Some(named) => {
            let real = named.canonicalize().ok().filter(|real| real.is_dir());
            Some(real.ok_or_else(|| invalid(format!("the workspace {} is not a directory", named.display())))?)
        }
        None => env::current_dir().ok().filter(|current| !directories.contains_home_or_store(current)),
    };
    Ok(BaseDirectories { workspace, ..directories })
}
