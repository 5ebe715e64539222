//! The versions and hashes that npm's own lock files pin.
//!
//! Their URLs are ignored: a package always comes from the registry that is configured for its name.

use std::collections::HashMap;
use std::path::Path;
use std::sync::Arc;

use deno_semver::Version;
use serde_json::Value;

use super::request::Request;
use crate::json::{Object, read_object};

pub(super) const SHRINKWRAP_FILE: &str = "npm-shrinkwrap.json";
/// In npm's order of precedence.
pub(crate) const NPM_LOCK_FILES: [&str; 2] = [SHRINKWRAP_FILE, "package-lock.json"];

#[derive(Clone)]
pub(super) struct Pin {
    name: String,
    pub version: Version,
    pub integrity: Option<String>,
}

/// A lock file, as the package at one path of its tree sees it.
#[derive(Clone, Default)]
pub(super) struct Pins {
    /// By a path such as `/node_modules/a/node_modules/b`.
    entries: Arc<HashMap<String, Pin>>,
    /// Empty for the root.
    path: String,
}

impl Pins {
    /// Reads the first of `file_names` in `directory`. As in npm, nothing is pinned without a valid one.
    pub fn read(directory: &Path, file_names: &[&str]) -> Self {
        let mut entries = HashMap::new();
        let lock = file_names.iter().find_map(|name| read_object(&directory.join(name)).ok()?).unwrap_or_default();
        match lock.get("packages").and_then(Value::as_object) {
            Some(packages) => {
                packages.iter().for_each(|(path, entry)| insert_entry(&mut entries, format!("/{path}"), entry));
            }
            None => insert_nested_entries(&mut entries, "", &lock),
        }
        Self { entries: Arc::new(entries), path: String::new() }
    }

    /// Returns the path and the entry that Node's resolution finds for `alias`.
    fn find_entry(&self, alias: &str) -> Option<(&String, &Pin)> {
        let mut directory = self.path.as_str();
        loop {
            if let Some(found) = self.entries.get_key_value(&format!("{directory}/node_modules/{alias}")) {
                return Some(found);
            }
            directory = directory.rsplit_once("/node_modules/")?.0;
        }
    }

    /// Returns the pin of the dependency `alias`, unless `request` no longer accepts it.
    pub fn find_pin(&self, alias: &str, request: &Request) -> Option<&Pin> {
        let (_, pin) = self.find_entry(alias)?;
        (pin.name == request.name && (request.range.tag().is_some() || request.accepts(&pin.version))).then_some(pin)
    }

    /// Returns the pins as the dependency `alias` sees them.
    pub fn enter_package(&self, alias: &str) -> Self {
        let path = self.find_entry(alias).map(|(path, _)| path.clone()).unwrap_or_default();
        Self { entries: Arc::clone(&self.entries), path }
    }
}

/// Skips an entry that is not a version in a registry, such as a link.
fn insert_entry(entries: &mut HashMap<String, Pin>, path: String, entry: &Value) {
    let (Some((_, alias)), Some(version)) = (path.rsplit_once("/node_modules/"), entry["version"].as_str()) else {
        return;
    };
    // Format 1 spells an alias as `npm:name@version`.
    let aliased = version.strip_prefix("npm:").and_then(|id| id.rsplit_once('@'));
    let (name, version) = aliased.unwrap_or((entry["name"].as_str().unwrap_or(alias), version));
    if let Ok(version) = Version::parse_from_npm(version) {
        let pin = Pin { name: name.to_owned(), version, integrity: entry["integrity"].as_str().map(str::to_owned) };
        entries.insert(path, pin);
    }
}

/// Reads format 1, which nests each package's `dependencies` in its entry.
fn insert_nested_entries(entries: &mut HashMap<String, Pin>, parent_path: &str, parent: &Object) {
    for (alias, entry) in parent.get("dependencies").and_then(Value::as_object).into_iter().flatten() {
        let path = format!("{parent_path}/node_modules/{alias}");
        if let Some(fields) = entry.as_object() {
            insert_nested_entries(entries, &path, fields);
        }
        insert_entry(entries, path, entry);
    }
}
