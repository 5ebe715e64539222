//! Selects the files of a plugin's directory that `install` copies and `pack` archives.
//!
//! A file is selected if the author's rules include it, or if the plugin needs it to load. A file that
//! conventionally contains secrets is selected only if it is imported as a module.

mod imports;
mod rules;

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use deno_ast::MediaType;
use serde_json::Value;
use walkdir::WalkDir;

pub(super) use self::imports::find_dependencies;
use self::imports::{Imports, is_in_node_modules};
use crate::dialect::{MANIFEST_FILES, Package};
use crate::error::{AtPath, Result};
use crate::json::{items, read_object};
use crate::store::remote::npmrc;
use crate::store::remote::pins::NPM_LOCK_FILES;

/// The files beside a module that determine how its imports resolve.
pub(super) const RESOLUTION_FILES: [&str; 4] = ["deno.json", "deno.jsonc", "tsconfig.json", "package.json"];
/// JSON pointers to the paths by which one of [`RESOLUTION_FILES`] refers to other files.
const FILE_REFERENCES: [&str; 3] = ["/extends", "/importMap", "/dsh/bundle/patch"];
const SECRET_FILES: [&str; 4] = [".env", ".envrc", ".netrc", ".git-credentials"];
/// Lists a plugin's variables without their values.
pub(crate) const ENV_EXAMPLE: &str = ".env.example";

/// Whether a selection has the packages in `node_modules` that the plugin imports or lists.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum NodeModules {
    Include,
    Exclude,
}

/// Returns the absolute paths of the selected files and links of `package`. None is in the directory `store`.
pub(crate) fn select_files(package: &Package, store: &Path, node_modules: NodeModules) -> Result<BTreeSet<PathBuf>> {
    let root = &package.root;
    let panels: Vec<PathBuf> = package.manifest.panels.iter().map(|panel| root.join(&panel.html_path)).collect();
    let Imports { modules, packages } = Imports::find(package, node_modules);

    let mut paths = rules::list_included_files(package, &panels, store)?;
    let required = panels.into_iter().chain(find_config_files(root, &modules));
    paths.extend(required.filter(|path| path.is_file()).flat_map(resolve_link));
    for directory in packages.iter().filter(|directory| is_in_node_modules(directory, root)) {
        let entries = WalkDir::new(directory).follow_root_links(false).into_iter();
        for entry in entries.filter_entry(|entry| !is_always_excluded(entry.path())) {
            let entry = entry.at(directory)?;
            if !entry.file_type().is_dir() {
                paths.insert(entry.into_path());
            }
        }
    }
    paths.retain(|path| path.starts_with(root) && !is_always_excluded(path));
    let is_module = |path: &Path| MediaType::from_path(path) != MediaType::Unknown;
    paths.extend(modules.into_iter().filter(|path| !is_always_excluded(path) || is_module(path)));

    // A link must not bring in the contents of a file that was left out.
    let is_selected = |target: &PathBuf| !target.starts_with(root) || target.is_dir() || paths.contains(target);
    let is_kept = |path: &&PathBuf| {
        !path.is_symlink()
            || path.ends_with(npmrc::FILE_NAME)
            || path.canonicalize().ok().as_ref().is_some_and(is_selected)
    };
    Ok(paths.iter().filter(is_kept).cloned().collect())
}

/// Returns the files that the lone file of `package` imports, directly or not, without running it.
pub(crate) fn find_imported_files(package: &Package) -> Vec<PathBuf> {
    let unbounded = Package { root: "/".into(), ..package.clone() };
    Imports::find(&unbounded, NodeModules::Include).modules.into_iter().collect()
}

/// Returns the contents that replace those of the selected file `path` in a copy, if it may contain credentials.
pub(crate) fn read_redacted(path: &Path) -> Result<Option<String>> {
    if !path.ends_with(npmrc::FILE_NAME) || !path.is_file() {
        return Ok(None);
    }
    Ok(Some(npmrc::remove_credentials(&String::from_utf8_lossy(&fs::read(path).at(path)?))))
}

/// Whether the name of `path` is `.git`, or that of a file of secrets.
fn is_always_excluded(path: &Path) -> bool {
    let name = path.file_name().unwrap_or_default().to_string_lossy();
    name == ".git" || SECRET_FILES.contains(&&*name) || name.starts_with(".env.") && name != ENV_EXAMPLE
}

/// Returns the path of a file without `..`, and its target if it is a link. An `.npmrc` is copied without its target.
fn resolve_link(path: PathBuf) -> impl Iterator<Item = PathBuf> {
    let normalized = path.parent().zip(path.file_name());
    let normalized = normalized.and_then(|(parent, name)| Some(parent.canonicalize().ok()?.join(name)));
    let target = path.canonicalize().ok().filter(|_| !path.ends_with(npmrc::FILE_NAME));
    normalized.into_iter().chain(target)
}

/// Returns the manifest, npm's files, the files in `root` that affect how `modules` resolve, and their references.
fn find_config_files(root: &Path, modules: &BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    let directories: BTreeSet<&Path> = modules.iter().flat_map(|module| module.ancestors().skip(1)).collect();
    let mut queue: Vec<PathBuf> =
        directories.into_iter().flat_map(|directory| RESOLUTION_FILES.map(|name| directory.join(name))).collect();
    let mut files = BTreeSet::new();
    while let Some(path) = queue.pop() {
        if !path.starts_with(root) || !path.is_file() || !files.insert(path.clone()) {
            continue;
        }
        let config = Value::Object(read_object(&path).ok().flatten().unwrap_or_default());
        let references = FILE_REFERENCES.iter().flat_map(|pointer| items(config.pointer(pointer)));
        for reference in references.filter_map(Value::as_str).map(|reference| path.with_file_name(reference)) {
            let candidates = [reference.with_added_extension("json"), reference];
            queue.extend(candidates.into_iter().flat_map(resolve_link));
        }
    }
    files
        .extend(MANIFEST_FILES.into_iter().chain(NPM_LOCK_FILES).chain([npmrc::FILE_NAME]).map(|name| root.join(name)));
    files
}
