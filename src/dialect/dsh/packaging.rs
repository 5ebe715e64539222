//! DeepSeek Harness's packaging: a package's bundle patch, and a `cordis.yml` that lists plugins.

use std::collections::BTreeSet;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use url::Url;

use super::create_load_error;
use super::rows::{Layer, Row};
use crate::dialect::package::{Package, find_entry, find_export};
use crate::error::{Error, Result};
use crate::json::{Object, read_object};
use crate::manifest::Manifest;
use crate::protocol::Dialect;

/// Fills in what a `package.json` says of a dsh plugin, if it is one.
pub(super) fn read_package(root: &Path, package_json: &Object, manifest: &mut Manifest) -> Result<()> {
    let peers = package_json.get("peerDependencies").and_then(Value::as_object);
    let is_dsh =
        package_json.contains_key("dsh") || peers.is_some_and(|peers| peers.contains_key("@deepseek-ai/cordis"));
    if !is_dsh || *manifest.dialect.get_or_insert(Dialect::Dsh) != Dialect::Dsh {
        return Ok(());
    }
    let Some(patch) = package_json.get("dsh").and_then(|dsh| dsh["bundle"]["patch"].as_str()) else { return Ok(()) };
    let path = root.join(patch).canonicalize().ok().filter(|path| path.starts_with(root) && path.is_file());
    let path = path.ok_or_else(|| {
        let package_json = root.join("package.json");
        create_load_error(format!(
            "{}: dsh.bundle.patch names \"{patch}\", which is not a file of the package",
            package_json.display()
        ))
    })?;

    let Layer { rows, warnings } = Layer::read_patch(&path)?;
    let rows = rows.iter().map(|row| {
        if package_json.get("name").is_some_and(|name| *name == row.name) {
            return Ok(row.for_cell(None));
        }
        let url = match resolve_module(&row.name, path.parent().unwrap_or(root))? {
            Some(file) => Url::from_file_path(file).map(String::from).unwrap_or_default(),
            None if is_path(&row.name) => return Err(create_not_found_error(row, &path)),
            None => format_npm_specifier(&row.name, package_json),
        };
        Ok(row.for_cell(Some(url)))
    });
    manifest.extra = json!({ "rows": rows.collect::<Result<Vec<_>>>()?, "warnings": warnings });
    Ok(())
}

/// The plugins that a `cordis.yml` lists, in order, or `None` if `path` is not such a file.
/// Each has a `row` that no other has, and a name.
pub(super) fn read_list(path: &Path) -> Result<Option<Vec<Package>>> {
    if !path.extension().is_some_and(|extension| extension == "yml" || extension == "yaml") || !path.is_file() {
        return Ok(None);
    }
    let path = path.canonicalize().map_err(|error| create_load_error(format!("{}: {error}", path.display())))?;
    let Layer { rows, mut warnings } = Layer::read_list(&path)?;
    let mut names = BTreeSet::new();
    let mut packages = Vec::new();
    for row in rows {
        let entry = resolve_module(&row.name, path.parent().unwrap_or(&path))?
            .ok_or_else(|| create_not_found_error(&row, &path))?;
        let mut package = Package::open(&entry)?;
        let name = row.id.clone().unwrap_or_else(|| get_default_name(&row, &package));
        if !names.insert(name.clone()) {
            let error = create_load_error(format!("{}: two rows are both named \"{name}\"", path.display()));
            return Err(error.with_help("give each an `id` of its own"));
        }
        package.row = Some(format!("{}#{name}", path.display()));
        package.manifest.name = Some(name);
        package.manifest.dialect = Some(Dialect::Dsh);
        // A row names one module, so the package's own bundle patch does not apply.
        package.manifest.extra = json!({ "rows": [row.for_cell(None)], "warnings": std::mem::take(&mut warnings) });
        packages.push(package);
    }
    Ok(Some(packages))
}

/// Several files of one package may each be a row, so a file goes by its own name.
fn get_default_name(row: &Row, package: &Package) -> String {
    let stem = package.entry.file_stem().filter(|stem| is_path(&row.name) && *stem != "index" && *stem != "mod");
    stem.map_or_else(|| package.name(), |stem| stem.to_string_lossy().into_owned())
}

fn create_not_found_error(row: &Row, file: &Path) -> Error {
    let error = create_load_error(format!("{}: the module \"{}\" was not found", file.display(), row.name));
    if is_path(&row.name) {
        error.with_help("a path is relative to that file")
    } else {
        error.with_help(format!("run `npm install {}` beside that file, or name a path", split_package(&row.name).0))
    }
}

fn is_path(specifier: &str) -> bool {
    specifier.starts_with(['.', '/']) || specifier.starts_with("file:")
}

/// `@scope/name/sub` is the package `@scope/name` and the subpath `/sub`.
fn split_package(specifier: &str) -> (&str, &str) {
    let slash = specifier.match_indices('/').nth(usize::from(specifier.starts_with('@')));
    specifier.split_at(slash.map_or(specifier.len(), |(index, _)| index))
}

/// A package that a checkout has not installed, at the version that it asks for.
fn format_npm_specifier(specifier: &str, package_json: &Object) -> String {
    let (name, subpath) = split_package(specifier);
    let range = ["dependencies", "peerDependencies"].iter().find_map(|list| package_json.get(*list)?[name].as_str());
    format!("npm:{name}@{}{subpath}", range.unwrap_or("*"))
}

/// The file that a row's module specifier means, seen from `directory`.
fn resolve_module(specifier: &str, directory: &Path) -> Result<Option<PathBuf>> {
    if is_path(specifier) {
        let path = Url::parse(specifier).ok().and_then(|url| url.to_file_path().ok());
        return find_module(&path.unwrap_or_else(|| directory.join(specifier)));
    }
    let (name, subpath) = split_package(specifier);
    let candidates = directory
        .ancestors()
        .flat_map(|above| [(above.to_owned(), false), (above.join("node_modules").join(name), true)]);
    for (root, is_installed) in candidates {
        let Some(package_json) = read_object(&root.join("package.json"))? else { continue };
        if !is_installed && package_json.get("name").is_none_or(|own| own != name) {
            continue;
        }
        let Some(inner) = subpath.strip_prefix('/') else { return Ok(find_entry(&root, &package_json)) };
        let named = package_json.get("exports").and_then(|exports| find_export(exports.get(format!(".{subpath}"))?));
        // A checkout that was never built has only the source.
        for path in [root.join(named.unwrap_or(inner)), root.join("src").join(inner)] {
            if let Some(file) = find_module(&path)? {
                return Ok(Some(file));
            }
        }
        break;
    }
    Ok(None)
}

fn find_module(path: &Path) -> Result<Option<PathBuf>> {
    if path.is_dir() {
        return Ok(find_entry(path, &read_object(&path.join("package.json"))?.unwrap_or_default()));
    }
    let spellings = [path.to_owned(), path.with_extension("ts"), path.with_extension("js")];
    Ok(spellings.iter().find(|path| path.is_file()).and_then(|path| path.canonicalize().ok()))
}
