//! The files that the program carries: `js/`, compiled, and the npm packages that it pins.

use plugcell_runtime_snapshot::Snapshot;

#[allow(clippy::all, reason = "generated")]
mod tables {
    include!(concat!(env!("OUT_DIR"), "/embedded.rs"));
}

pub(crate) use self::tables::HASH;

const BASE_URL: &str = "plugcell:///";

pub(crate) static SNAPSHOT: Snapshot = Snapshot {
    heap: include_bytes!(concat!(env!("OUT_DIR"), "/snapshot.bin")),
    scripts: tables::DENO_SCRIPTS,
    modules: tables::DENO_MODULES,
};

fn find(table: &[(&str, &'static str)], key: &str) -> Option<&'static str> {
    table.binary_search_by_key(&key, |(key, _)| key).ok().map(|index| table[index].1)
}

/// A file by its path under `js/`.
pub(crate) fn get(path: &str) -> Option<&'static str> {
    find(tables::FILES, path)
}

pub(crate) fn path_of(url: &str) -> Option<&str> {
    url.strip_prefix(BASE_URL)
}

pub(crate) fn url_of(path: &str) -> String {
    format!("{BASE_URL}{path}")
}

/// The file that stands for a package name, whatever a plugin has installed.
pub(crate) fn named(name: &str) -> Option<&'static str> {
    find(tables::NAMES, name)
}

/// The file that stands for a package name where a plugin has no such package.
pub(crate) fn fallback(name: &str) -> Option<&'static str> {
    find(tables::FALLBACKS, name)
}

/// A package name that stands for one of the program's modules.
#[cfg(feature = "cli")]
pub(crate) fn name_of(url: &str) -> Option<&'static str> {
    let path = path_of(url)?;
    tables::NAMES.iter().chain(tables::FALLBACKS).find(|(_, file)| *file == path).map(|(name, _)| *name)
}

/// The file that stands for a path, without its extension, that does not exist.
pub(crate) fn for_missing(path: &std::path::Path) -> Option<&'static str> {
    tables::MISSING_PATHS.iter().find(|(suffix, _)| path.ends_with(suffix)).map(|(_, file)| *file)
}

/// Whether the template may evaluate the module at `url` before it forks. Such a module reads no
/// environment variable, starts no timer and draws no random number as it loads.
pub(crate) fn is_warmable(url: &str) -> bool {
    let is_excluded = |path: &str| path.contains("test") || path.starts_with("ui/") || path.ends_with(".json");
    url == "node:crypto" || path_of(url).is_some_and(|path| get(path).is_some() && !is_excluded(path))
}
