//! Which plugins are installed, and what the store knows of each without running it.

use std::collections::BTreeMap;
use std::path::PathBuf;
use std::{fs, io};

use serde::{Deserialize, Serialize};

use super::record::Record;
use super::{Located, PluginDir, Store, VersionDir};
use crate::dialect::Package;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::protocol::Dialect;

/// What installing a plugin found out. It outlives the plugin's removal, to say whose the kept data is.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Installation {
    /// As `plugcell install` takes it.
    pub source: String,
    /// The project's `.npmrc` that the operator installed it with.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub npmrc: Option<PathBuf>,
    /// A hash of its files.
    pub digest: String,
    /// Relative to its code directory.
    pub entry: PathBuf,
    pub version: String,
    pub description: String,
    pub dialect: Option<Dialect>,
    /// The value of `--dialect`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub settled_dialect: Option<Dialect>,
    /// The value of `--export`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub export: Option<String>,
    /// The value of `--name`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub alias: Option<String>,
    /// The file and the keys of the client's entry that `plugcell import` installed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub imported_from: Option<String>,
    pub permissions: Permissions,
    pub dependencies: BTreeMap<String, String>,
    pub hooks: Vec<String>,
}

impl Store {
    /// Every plugin directory with its key, in the order of the keys.
    pub(super) fn list_directories(&self) -> Result<Vec<(String, PluginDir)>> {
        let entries = match fs::read_dir(self.plugins()) {
            Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(Vec::new()),
            entries => entries.at(&self.plugins())?,
        };
        let keys = entries.flatten().filter_map(|entry| unescape(entry.file_name().to_str()?));
        let mut directories: Vec<_> = keys.map(|key| (key.clone(), self.plugin(&key))).collect();
        directories.sort_by(|a, b| a.0.cmp(&b.0));
        Ok(directories)
    }

    pub fn is_installed(&self, name: &str) -> Result<bool> {
        let dir = self.plugin(name);
        self.recover(&dir)?;
        if check_name(name).is_err() {
            return Ok(false);
        }
        Ok(match Record::read(&dir.record()) {
            Ok(record) => dir.find_current_version(&record).is_some(),
            // It counts as installed, so that the damage is reported.
            Err(_) => dir.code().is_dir(),
        })
    }

    /// The names of the installed plugins, in order.
    pub fn installed(&self) -> Result<Vec<String>> {
        let names = self.list_directories()?.into_iter().map(|(name, _)| Ok(self.is_installed(&name)?.then_some(name)));
        names.filter_map(Result::transpose).collect()
    }

    /// Whether an installed plugin is enabled. One whose record is damaged is, so that its load reports the damage.
    pub fn is_enabled(&self, name: &str) -> bool {
        Record::read(&self.plugin(name).record()).map_or(true, |record| record.enabled)
    }

    /// The names of the installed plugins that are enabled, in order.
    pub fn list_enabled(&self) -> Result<Vec<String>> {
        Ok(self.installed()?.into_iter().filter(|name| self.is_enabled(name)).collect())
    }

    /// The record of a plugin that must be installed.
    pub fn record_of(&self, name: &str) -> Result<Record> {
        if !self.is_installed(name)? {
            return Err(Error::unknown("the store", "plugin", name, self.installed()?.iter().map(String::as_str)));
        }
        Record::read(&self.plugin(name).record())
    }

    /// What is known of an installed plugin. Of one that another program put there, its manifest tells.
    pub fn installation(&self, name: &str) -> Result<Installation> {
        if let Some(installation) = self.record_of(name)?.installation {
            return Ok(installation);
        }
        let manifest = self.open_installed(name)?.package.manifest;
        Ok(Installation {
            version: manifest.version.unwrap_or_else(|| "0.0.0".to_owned()),
            description: manifest.description.unwrap_or_default(),
            dialect: manifest.dialect,
            permissions: manifest.permissions,
            dependencies: manifest.dependencies,
            ..Installation::default()
        })
    }

    /// The installed plugins that need one, each with its range.
    pub fn dependents(&self, name: &str) -> Result<Vec<(String, String)>> {
        let range = |other: &str| self.installation(other).ok()?.dependencies.remove(name);
        Ok(self.installed()?.into_iter().filter_map(|other| range(&other).map(|range| (other, range))).collect())
    }

    pub(super) fn open_installed(&self, name: &str) -> Result<Located> {
        let (record, version) = self.plugin(name).lease_current_version()?;
        let removed = || Error::new(ErrorCode::NotFound, format!("plugin \"{name}\" is no longer installed"));
        open_version(name, version.ok_or_else(removed)?, &record)
    }
}

/// Opens the files of `version` as `record` describes them.
pub(super) fn open_version(name: &str, version: VersionDir, record: &Record) -> Result<Located> {
    let code = version.code();
    let mut package = match &record.installation {
        Some(Installation { entry, dialect, settled_dialect, export, .. }) => {
            let mut package = Package::open_directory(&code, Some(&code.join(entry)))?;
            // Whether it is an MCP server was decided when it was installed.
            if package.is_mcp_server() || *dialect == Some(crate::protocol::Dialect::Mcp) {
                package.manifest.dialect = *dialect;
            }
            package.manifest.dialect = settled_dialect.or(package.manifest.dialect);
            package.manifest.export.clone_from(export);
            package
        }
        None => Package::open(&code)?,
    };
    package.manifest.name = Some(name.to_owned());
    Ok(Located { key: name.to_owned(), package, version, candidate: None, origin: None })
}

/// A name must not read as a path, a flag or a source, nor be the key of a plugin that is run from a path.
pub(crate) fn check_name(name: &str) -> Result<()> {
    let is_forbidden = |c: char| c.is_control() || matches!(c, '+' | ':');
    if name.is_empty() || name.len() > 80 || name.starts_with(['.', '/', '-']) || name.contains(is_forbidden) {
        let error = Error::new(ErrorCode::InvalidInput, format!("{name:.100?} cannot be an installed plugin's name"));
        return Err(error.with_help("a name has 1 to 80 bytes, contains no + or :, and starts with none of . / -"));
    }
    Ok(())
}

/// The key that [`Store::plugin`] made a directory's name from.
fn unescape(directory: &str) -> Option<String> {
    let mut parts = directory.split('=');
    let mut key = parts.next()?.as_bytes().to_vec();
    for part in parts {
        let (hex, rest) = part.split_at_checked(2)?;
        key.push(u8::from_str_radix(hex, 16).ok()?);
        key.extend(rest.bytes());
    }
    String::from_utf8(key).ok()
}
