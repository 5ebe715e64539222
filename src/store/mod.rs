//! The store on disk: its layout, and what comes into it from elsewhere.

pub(crate) mod archive;
pub(crate) mod files;
pub(crate) mod installed;
pub(crate) mod record;
mod recover;
pub(crate) mod remote;
pub(crate) mod swap;
pub(crate) mod temp;
mod version;
pub(crate) mod workspace;

use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};

use self::record::Record;
pub(crate) use self::version::VersionDir;
use crate::dialect::Package;
use crate::digest::to_hex;
use crate::error::{Error, ErrorCode, Result};

/// The directory that contains config, memory and every plugin's own data: `~/.cortex` by default.
#[derive(Clone, Debug)]
pub(crate) struct Store {
    root: PathBuf,
}

/// The part of a plugin's compile cache that it cannot write: a file beside `cache_directory`.
pub(crate) fn get_sealed_cache_path(cache_directory: &Path) -> PathBuf {
    cache_directory.with_extension("sealed")
}

/// One plugin's directory in the store.
#[derive(Clone, Debug)]
pub(crate) struct PluginDir(PathBuf);

/// A plugin's files, and the key of its config, state and directory.
#[derive(Clone, Debug)]
pub(crate) struct Located {
    pub key: String,
    pub package: Package,
    pub version: VersionDir,
    /// The uncommitted record of an install's first start. The host uses it instead of
    /// `plugcell.json`, and writes nothing to that file.
    pub candidate: Option<Record>,
    /// The install source that it was downloaded from, if it runs without being installed.
    pub origin: Option<String>,
}

impl Store {
    /// `root` must be a real path.
    pub fn new(root: PathBuf) -> Self {
        Self { root }
    }

    pub fn root(&self) -> &Path {
        &self.root
    }

    pub fn config_file(&self) -> PathBuf {
        self.root.join("config.json")
    }

    pub fn memory_file(&self) -> PathBuf {
        self.root.join("data/memory.sqlite")
    }

    pub fn plugins(&self) -> PathBuf {
        self.root.join("data/plugins")
    }

    /// Whatever the key is, the directory is directly inside the store's, and is no other key's.
    pub fn plugin(&self, key: &str) -> PluginDir {
        let mut name = String::with_capacity(key.len());
        for (i, byte) in key.bytes().enumerate() {
            match byte {
                b'.' if i > 0 => name.push('.'),
                b'-' | b'_' | b'@' | b'+' => name.push(byte.into()),
                _ if byte.is_ascii_alphanumeric() => name.push(byte.into()),
                // Not `%`: Node's resolver refuses a path that has `%2F` in it.
                _ => name.push_str(&format!("={byte:02X}")),
            }
        }
        PluginDir(self.plugins().join(name))
    }

    /// Finds the plugin that a path or an installed name stands for. A bare name that is both
    /// means the installed one, so that a directory cannot stand in for it unnoticed.
    pub fn locate(&self, source: &Path) -> Result<Located> {
        let name = source.to_str().filter(|name| !name.is_empty() && !name.starts_with(['.', '/']));
        if let Some(name) = name
            && self.is_installed(name)?
        {
            return self.open_installed(name);
        }
        if name.is_some() && !source.exists() {
            let message = format!("\"{}\" is neither a path nor an installed plugin", source.display());
            return Err(Error::new(ErrorCode::NotFound, message).with_help("`plugcell list` shows what is installed"));
        }
        Ok(Located::by_path(self, Package::open(source)?))
    }
}

impl Located {
    /// A plugin that is not installed. Its downloaded modules are in the directory of `key`.
    pub fn new(store: &Store, key: String, package: Package) -> Self {
        Self { version: VersionDir::unversioned(&store.plugin(&key)), key, package, candidate: None, origin: None }
    }

    /// Keys a plugin by its name and its path, so that it cannot take another's secrets by taking its name.
    pub fn by_path(store: &Store, package: Package) -> Self {
        let hash = Sha256::new()
            .chain_update(package.entry.as_os_str().as_encoded_bytes())
            .chain_update(package.row.as_deref().unwrap_or_default())
            .finalize();
        let name: String = package.name().chars().take(48).collect();
        Self::new(store, format!("{name}+{}", to_hex(&hash[..8])), package)
    }
}

impl PluginDir {
    /// `root` must be an entry of [`Store::plugins`].
    pub fn at(root: PathBuf) -> Self {
        Self(root)
    }

    pub fn root(&self) -> &Path {
        &self.0
    }

    /// A symlink to the current version's code, or code that was installed in place.
    pub fn code(&self) -> PathBuf {
        self.0.join(version::CODE)
    }

    /// The plugin's to read and write.
    pub fn data(&self) -> PathBuf {
        self.0.join("data")
    }

    /// The plugin's to read and write.
    pub fn temp(&self) -> PathBuf {
        self.0.join("tmp")
    }

    /// Compiled modules. The cell's loader writes here, and the plugin's code may not.
    pub fn cache(&self) -> PathBuf {
        self.0.join("cache")
    }

    /// The code of a source that is run without being installed.
    pub fn downloads(&self) -> PathBuf {
        self.0.join("source")
    }

    pub fn state(&self) -> PathBuf {
        self.0.join("state.json")
    }

    pub fn record(&self) -> PathBuf {
        self.0.join("plugcell.json")
    }

    pub fn description(&self) -> PathBuf {
        self.0.join("description.json")
    }

    pub fn audit(&self) -> PathBuf {
        self.0.join("audit.jsonl")
    }
}
