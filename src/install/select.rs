//! Resolves paths, installed names and install sources to loads, with the installed plugins that they need.

use std::collections::BTreeSet;

use super::fetch::Source;
use crate::error::Result;
use crate::grants::Permissions;
use crate::host::{Host, Load, LoadOptions};
use crate::json::Object;
use crate::store::remote::Remote;
use crate::store::{Located, Store};

/// The loads for a set of plugins, with dependencies and companions first.
pub(crate) struct Selection {
    pub loads: Vec<Load>,
    /// The labels that [`Host::load_all`] gives the companions and the dependencies.
    pub companions: Vec<String>,
}

/// Finds a path, an installed name, or an install source, which it downloads once.
pub(crate) async fn locate_plugin(store: &Store, plugin: &str) -> Result<Located> {
    match Source::parse(plugin)? {
        source if source.is_path() => store.locate(plugin.as_ref()),
        source => source.locate(store, &Remote::default()).await,
    }
}

/// The options for a plugin that the operator did not name, which gets none of their grants and settings.
pub(crate) fn derive_dependency_options(options: &LoadOptions) -> LoadOptions {
    LoadOptions { allow: Permissions::new(), settings: Object::new(), dialect: None, export: None, ..options.clone() }
}

/// Selects the companions in `with`, and `sources`, or if that is empty every enabled plugin.
pub(crate) async fn select_plugins(
    host: &Host,
    options: &LoadOptions,
    with: &[String],
    sources: &[String],
) -> Result<Selection> {
    let store = host.store();
    let mut plugins = [with, sources].concat();
    if sources.is_empty() {
        plugins.extend(store.list_enabled()?.into_iter().filter(|name| !with.contains(name)));
    }

    let (mut named, mut companions) = (Vec::new(), Vec::new());
    let (mut present, mut required) = (BTreeSet::new(), Vec::new());
    for (index, plugin) in plugins.into_iter().enumerate() {
        let (load, label, located) = match Source::parse(&plugin)? {
            // The load reports what is wrong with a path, without stopping the others.
            source if source.is_path() => (host.load(&plugin), plugin.clone(), store.locate(plugin.as_ref()).ok()),
            source => {
                let located = source.locate(store, host.remote()).await?;
                // Without its credentials, the source would name another plugin's key.
                let origin = Some(source.to_string()).filter(|shown| shown == source.text());
                let located = Located { origin, ..located };
                (host.load_located(located.clone()), located.package.entry.display().to_string(), Some(located))
            }
        };
        if let Some(Located { key, package, .. }) = located {
            present.insert(package.name());
            let installation = (key == plugin).then(|| store.installation(&key).ok()).flatten();
            required.extend(installation.map_or(package.manifest.dependencies, |known| known.dependencies).into_keys());
        }
        companions.extend((index < with.len()).then_some(label));
        named.push(load.with_options(options.clone()));
    }
    let dependencies = select_dependencies(store, required, present)?;
    let load_dependency = |name: &String| host.load(name).with_options(derive_dependency_options(options));
    let loads = dependencies.iter().map(load_dependency).chain(named).collect();
    companions.extend(dependencies);
    Ok(Selection { loads, companions })
}

/// The enabled plugins in `required` and those that they need in turn, except those in `present`.
pub(super) fn select_dependencies(
    store: &Store,
    mut required: Vec<String>,
    mut present: BTreeSet<String>,
) -> Result<Vec<String>> {
    let mut selected = Vec::new();
    while let Some(name) = required.pop() {
        if present.insert(name.clone()) && store.is_installed(&name)? && store.is_enabled(&name) {
            required.extend(store.installation(&name).into_iter().flat_map(|known| known.dependencies.into_keys()));
            selected.push(name);
        }
    }
    Ok(selected)
}
