//! Finds test files, and the plugin that each belongs to.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use walkdir::{DirEntry, WalkDir};

use crate::dialect::Package;
use crate::error::{AtPath, Error, ErrorCode, Result};
use crate::json::{items, read_object};
use crate::manifest::Manifest;

const EXTENSIONS: [&str; 8] = ["ts", "tsx", "mts", "cts", "js", "jsx", "mjs", "cjs"];
const SKIPPED_FOLDERS: [&str; 2] = ["node_modules", "vendor"];
/// An `index.ts` in one of these is not the entry of a plugin of its own.
const INNER_DIRECTORIES: [&str; 5] = ["src", "lib", "test", "tests", "__tests__"];
const ROOT_FILES: [&str; 5] = ["manifest.json", "cortex.json", "package.json", "deno.json", "deno.jsonc"];

/// The test files of one plugin.
#[derive(Clone)]
pub(crate) struct Suite {
    pub package: Package,
    /// False for tests in a directory that has no entry file, where `package` only stands for the directory.
    pub has_plugin: bool,
    pub files: Vec<PathBuf>,
}

/// Deno's rule: `test.ts`, `*_test.ts`, `*.test.ts`, and any script under `__tests__`.
pub(crate) fn is_test(path: &Path) -> bool {
    let stem = path.file_stem().unwrap_or_default().to_string_lossy();
    let is_named = stem == "test" || stem.ends_with("_test") || stem.ends_with(".test");
    let is_script = path.extension().is_some_and(|found| EXTENSIONS.iter().any(|known| found == *known));
    is_script && !stem.ends_with(".d") && (is_named || path.iter().any(|directory| directory == "__tests__"))
}

/// Whether a pattern names a path or a directory above it. `*` is any part of a name, and `**` any directories.
fn names(pattern: &[&str], path: &[&str]) -> bool {
    let fits = |pattern: &str, name: &str| {
        let mut pieces = pattern.split('*');
        let (rest, last) = (name.strip_prefix(pieces.next().unwrap_or_default()), pieces.next_back());
        let rest = rest.and_then(|rest| pieces.try_fold(rest, |rest, piece| Some(rest.split_once(piece)?.1)));
        rest.is_some_and(|rest| last.map_or(rest.is_empty(), |last| rest.ends_with(last)))
    };
    match (pattern, path) {
        ([], _) => true,
        (["**", rest @ ..], _) => (0..=path.len()).any(|skipped| names(rest, &path[skipped..])),
        ([first, rest @ ..], [name, deeper @ ..]) => fits(first, name) && names(rest, deeper),
        (_, []) => false,
    }
}

/// Drops the files that the plugin's `deno.json` leaves out, except those that the author named.
fn apply_deno_json(suite: &mut Suite, named: &BTreeSet<PathBuf>) -> Result<()> {
    let root = &suite.package.root;
    let Some(config) = read_object(&root.join("deno.json"))?.or(read_object(&root.join("deno.jsonc"))?) else {
        return Ok(());
    };
    let of_tests = |key| items(config.get("test").and_then(|test| test.get(key)));
    let (include, exclude) = (of_tests("include"), [items(config.get("exclude")), of_tests("exclude")].concat());
    suite.files.retain(|file| {
        let relative = file.strip_prefix(root).unwrap_or(file).to_string_lossy();
        let path: Vec<&str> = relative.split('/').collect();
        let is_in = |patterns: &[serde_json::Value]| {
            patterns.iter().filter_map(|pattern| pattern.as_str()).any(|pattern| {
                names(&pattern.split('/').filter(|part| !matches!(*part, "" | ".")).collect::<Vec<_>>(), &path)
            })
        };
        named.contains(file) || (include.is_empty() || is_in(include)) && !is_in(&exclude)
    });
    Ok(())
}

/// The plugin around a test file, or else the lone file that the test is named after.
fn plugin_of(file: &Path) -> Result<Option<Package>> {
    let (home, temp) = (std::env::home_dir(), std::env::temp_dir());
    let is_own =
        |directory: &&Path| directory.parent().is_some() && *directory != temp && home.as_deref() != Some(*directory);
    for directory in file.ancestors().skip(1).take_while(is_own) {
        let is_root = ROOT_FILES.iter().any(|name| directory.join(name).is_file());
        if is_root || !INNER_DIRECTORIES.iter().any(|name| directory.ends_with(name)) {
            match Package::open(directory) {
                Ok(package) => return Ok(Some(package)),
                Err(error) if ROOT_FILES[..2].iter().any(|name| directory.join(name).is_file()) => return Err(error),
                Err(_) if is_root || directory.join(".git").exists() => break,
                Err(_) => {}
            }
        }
    }
    let name = file.file_name().unwrap_or_default().to_string_lossy().replace(".test.", ".").replace("_test.", ".");
    let beside = file.with_file_name(name);
    Ok(Package::open(&beside).ok().filter(|_| beside != file))
}

fn scripts_under(directory: &Path) -> impl Iterator<Item = Result<PathBuf>> {
    let is_searched = |entry: &DirEntry| {
        let name = entry.file_name().to_string_lossy();
        entry.depth() == 0 || !name.starts_with('.') && !SKIPPED_FOLDERS.contains(&&*name)
    };
    let entries = WalkDir::new(directory).into_iter().filter_entry(is_searched);
    let found = entries.filter(|entry| entry.as_ref().map_or(true, |e| e.file_type().is_file() && is_test(e.path())));
    found.map(move |entry| entry.map(DirEntry::into_path).at(directory))
}

/// The tests in these directories and files. A plugin's entry stands for its directory.
pub(crate) fn discover(paths: &[PathBuf]) -> Result<Vec<Suite>> {
    let mut found = BTreeMap::new();
    let mut named = BTreeSet::new();
    for given in paths {
        let missing = |cause| Error::new(ErrorCode::NotFound, format!("cannot open {}: {cause}", given.display()));
        let mut path = given.canonicalize().map_err(missing)?;
        let is_entry = |plugin: &Package| plugin.entry == path && !plugin.lone;
        if path.is_file()
            && !is_test(&path)
            && let Some(plugin) = plugin_of(&path)?.filter(is_entry)
        {
            path = plugin.root;
        }
        if path.is_file() {
            found.insert(path.clone(), path.parent().unwrap_or(&path).to_owned());
            named.insert(path);
        } else {
            for file in scripts_under(&path) {
                found.insert(file?, path.clone());
            }
        }
    }

    let mut suites = BTreeMap::<PathBuf, Suite>::new();
    for (file, searched) in found {
        let plugin = plugin_of(&file)?;
        let has_plugin = plugin.is_some();
        let directory = || Package {
            entry: searched.clone(),
            root: searched,
            lone: false,
            manifest: Manifest::default(),
            row: None,
        };
        let package = plugin.unwrap_or_else(directory);
        suites
            .entry(package.entry.clone())
            .or_insert(Suite { package, has_plugin, files: Vec::new() })
            .files
            .push(file);
    }
    suites.values_mut().try_for_each(|suite| apply_deno_json(suite, &named))?;
    Ok(suites.into_values().filter(|suite| !suite.files.is_empty()).collect())
}
