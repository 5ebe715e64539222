//! What an npm package's `package.json` says that it needs.

use std::collections::BTreeMap;

use deno_npm::NpmSystemInfo;
use serde_json::Value;

use super::request::{Request, check_name, is_built_in};
use crate::error::Error;
use crate::json::items;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum DependencyKind {
    Required,
    /// Left out if it cannot be installed, or if it is for another platform.
    Optional,
    /// Left out if it cannot be installed. It is the version that the package's dependents use, if they use one.
    Peer,
    /// Used only if something else depends on it.
    OptionalPeer,
}

#[derive(Clone)]
pub(super) struct Dependency {
    /// The name by which the package imports it.
    pub alias: String,
    pub request: Request,
    pub kind: DependencyKind,
}

/// Returns the dependencies in `package_json` that are not built in and whose alias `is_present` rejects, sorted by
/// alias, and an error for each required one that is not from a registry.
/// `find_override` returns the range that replaces the listed range of an alias.
pub(super) fn parse_dependencies(
    package_json: &Value,
    is_present: impl Fn(&str) -> bool,
    find_override: impl Fn(&str, &str) -> Option<String>,
) -> (Vec<Dependency>, Vec<Error>) {
    let lists = [
        ("peerDependencies", DependencyKind::Peer),
        ("dependencies", DependencyKind::Required),
        ("optionalDependencies", DependencyKind::Optional),
    ];
    let mut listed = BTreeMap::new();
    for (list, kind) in lists {
        let entries = package_json[list].as_object().into_iter().flatten();
        listed.extend(entries.map(|(alias, range)| (alias.as_str(), (range.as_str().unwrap_or_default(), kind))));
    }
    listed.retain(|alias, _| !is_built_in(alias) && !is_present(alias));

    let (mut dependencies, mut errors) = (Vec::new(), Vec::new());
    for (alias, (range, mut kind)) in listed {
        if kind == DependencyKind::Peer && package_json["peerDependenciesMeta"][alias]["optional"] == true {
            kind = DependencyKind::OptionalPeer;
        }
        let replacement = find_override(alias, range);
        let range = replacement.as_deref().unwrap_or(range).trim();
        match check_name(alias).and_then(|()| Request::from_dependency(alias, range)) {
            Ok(request) => dependencies.push(Dependency { alias: alias.to_owned(), request, kind }),
            Err(error) if kind == DependencyKind::Required => errors.push(error),
            Err(_) => {}
        }
    }
    (dependencies, errors)
}

/// Whether the tarball of the package with `package_json` contains its dependency `alias`.
pub(super) fn is_bundled(package_json: &Value, alias: &str) -> bool {
    match package_json.get("bundleDependencies").or_else(|| package_json.get("bundledDependencies")) {
        Some(Value::Bool(is_all)) => *is_all && package_json["dependencies"].get(alias).is_some(),
        Some(Value::Object(names)) => names.contains_key(alias),
        names => items(names).iter().any(|name| name == alias),
    }
}

/// Whether the `os`, `cpu` and `libc` lists of `package_json` allow this machine.
pub(super) fn supports_platform(package_json: &Value) -> bool {
    let system = NpmSystemInfo::default();
    let libc = if cfg!(target_env = "musl") { "musl" } else { "glibc" };
    [("os", system.os.as_str()), ("cpu", system.cpu.as_str()), ("libc", libc)].into_iter().all(|(list, current)| {
        let names = items(package_json.get(list)).iter().filter_map(Value::as_str);
        let (denied, allowed): (Vec<&str>, Vec<&str>) = names.partition(|name| name.starts_with('!'));
        let is_allowed = allowed.is_empty() || allowed.contains(&current) || allowed == ["any"];
        is_allowed && !denied.iter().any(|name| name[1..] == *current)
    })
}
