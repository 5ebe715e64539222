//! What a plugin's own `package.json` says about the packages that it needs.

use std::collections::{BTreeMap, BTreeSet, VecDeque};
use std::path::Path;

use serde_json::Value;

use super::dependencies::{Dependency, DependencyKind, parse_dependencies};
use super::lock::Entries;
use super::overrides::Overrides;
use super::pins::{NPM_LOCK_FILES, Pins, SHRINKWRAP_FILE};
use super::request::check_name;
use super::{Importer, PUBLISHED_MARKER};
use crate::error::Error;
use crate::json::read_object;

pub(super) struct Project {
    package_json: Value,
    /// Those that no `node_modules` of the plugin contains.
    pub dependencies: Vec<Dependency>,
    /// An error for each of those that is required and is not from a registry.
    pub errors: Vec<Error>,
    /// Whether the plugin's code is in the store, below the directory of its version.
    pub is_stored: bool,
    /// Whether it came from a registry. npm ignores the `overrides` and the `package-lock.json` of such a package.
    is_published: bool,
}

/// Returns the `package.json` in `directory`, or null if there is no valid one.
pub(super) fn read_package_json(directory: &Path) -> Value {
    read_object(&directory.join("package.json")).ok().flatten().map(Value::Object).unwrap_or_default()
}

impl Project {
    pub fn read(importer: &Importer<'_>) -> Self {
        let root = &importer.package.root;
        let (package_json, is_stored) = (read_package_json(root), root.starts_with(importer.version.root()));
        let is_present = |directory: &Path, alias: &str| {
            let mut searched = directory.ancestors().take_while(|directory| !is_stored || directory.starts_with(root));
            searched.any(|directory| directory.join("node_modules").join(alias).exists())
        };
        let (mut dependencies, errors) =
            parse_dependencies(&package_json, |alias| is_present(root, alias), |_, _| None);

        // A package that was copied from the plugin's workspace may need others from the registry.
        let (mut queue, mut visited) = (list_aliases(&package_json), BTreeSet::new());
        while is_stored && let Some(name) = queue.pop() {
            let directory = root.join("node_modules").join(&name);
            if check_name(&name).is_ok() && !directory.is_symlink() && visited.insert(name) {
                let copied = read_package_json(&directory);
                let is_known = |alias: &str| {
                    is_present(&directory, alias) || dependencies.iter().any(|known| known.alias == alias)
                };
                let (missing, _) = parse_dependencies(&copied, is_known, |_, _| None);
                dependencies.extend(missing.into_iter().filter(|missing| missing.kind == DependencyKind::Required));
                queue.extend(list_aliases(&copied));
            }
        }
        dependencies.retain(|dependency| dependency.kind != DependencyKind::OptionalPeer);
        let is_published = is_stored && root.with_file_name(PUBLISHED_MARKER).exists();
        Self { package_json, dependencies, errors, is_stored, is_published }
    }

    pub fn get_overrides(&self) -> Overrides<'_> {
        static NO_PACKAGE_JSON: Value = Value::Null;
        Overrides::new(if self.is_published { &NO_PACKAGE_JSON } else { &self.package_json })
    }

    /// Reads npm's lock file in `root`, the plugin's directory.
    pub fn read_pins(&self, root: &Path) -> Pins {
        if self.is_published { Pins::read(root, &[SHRINKWRAP_FILE]) } else { Pins::read(root, &NPM_LOCK_FILES) }
    }

    /// Returns the id of the package for each name at the top of a flat `node_modules`: the version that the plugin
    /// lists, or else the one that is nearest to the plugin in the graph of `locked`.
    pub fn select_hoisted(&self, locked: &Entries) -> BTreeMap<String, String> {
        let find_id = |dependency: &Dependency| locked.requests.get(&dependency.request.to_string());
        let listed = self.dependencies.iter().filter_map(|dependency| Some((&dependency.alias, find_id(dependency)?)));
        let imported = locked.requests.values().filter_map(|id| Some((&locked.packages.get(id)?.name, id)));
        let (mut hoisted, mut visited) = (BTreeMap::new(), BTreeSet::new());
        for mut queue in [listed.collect::<VecDeque<_>>(), imported.collect()] {
            while let Some((alias, id)) = queue.pop_front() {
                hoisted.entry(alias.clone()).or_insert_with(|| id.clone());
                if visited.insert(id) {
                    queue.extend(locked.packages.get(id).into_iter().flat_map(|release| &release.dependencies));
                }
            }
        }
        // Another version must not stand in for a listed one that could not be downloaded.
        for dependency in self.dependencies.iter().filter(|dependency| find_id(dependency).is_none()) {
            hoisted.remove(&dependency.alias);
        }
        hoisted
    }
}

fn list_aliases(package_json: &Value) -> Vec<String> {
    package_json["dependencies"].as_object().into_iter().flat_map(|list| list.keys().cloned()).collect()
}
