//! Finds the local modules and packages that a plugin imports, without running it.

use std::collections::BTreeSet;
use std::fs;
use std::path::{Path, PathBuf};

use deno_ast::MediaType;
use serde_json::Value;
use url::Url;
use walkdir::WalkDir;

use super::NodeModules;
use crate::compile::package_json::create_reader;
use crate::compile::project::split_package;
use crate::compile::resolve::Resolver;
use crate::compile::transpile::compile;
use crate::dialect::Package;
use crate::json::{Object, read_object, strip_bom};
use crate::store::remote::request::check_name;

/// Absolute paths inside the plugin's directory.
#[derive(Default)]
pub(super) struct Imports {
    /// The real path of each file that is imported, or located with `require.resolve`.
    pub modules: BTreeSet<PathBuf>,
    /// The directory of each package that is imported or listed, and each link to one.
    pub packages: BTreeSet<PathBuf>,
}

impl Imports {
    /// Skips the modules that cannot be resolved or compiled: loading the plugin reports those.
    pub fn find(package: &Package, node_modules: NodeModules) -> Self {
        let (root, mut imports) = (&package.root, Self::default());
        let resolver = Resolver::new(root.clone(), create_reader(|_| true), |_| true);
        let is_followed = |path: &PathBuf| {
            path.starts_with(root) && (node_modules == NodeModules::Include || !is_in_node_modules(path, root))
        };
        let mut modules = vec![package.entry.clone()];
        collect_file_urls(&package.manifest.extra, &mut modules);
        let package_json = read_object(&root.join("package.json")).ok().flatten().unwrap_or_default();
        let mut packages: Vec<PathBuf> =
            list_dependencies(&package_json).filter_map(|name| find_package(root, name)).collect();

        while let Some(module) = modules.pop() {
            let Ok(url) = Url::from_file_path(&module) else { continue };
            if !is_followed(&module) || !module.is_file() || !imports.modules.insert(module.clone()) {
                continue;
            }
            for specifier in read_specifiers(&resolver, &module, &url).unwrap_or_default() {
                // A package can offer `require` another file than `import`.
                let targets = [resolver.resolve(&specifier, &url).ok(), resolver.resolve_required(&specifier, &url)];
                modules.extend(targets.iter().flatten().filter_map(convert_to_real_path));
                packages.extend(find_package(&module, split_package(&specifier).0));
            }
        }
        while let Some(directory) = packages.pop() {
            if is_followed(&directory) && imports.packages.insert(directory.clone()) {
                match directory.is_symlink() {
                    true => packages.extend(directory.canonicalize().ok()),
                    false => packages.extend(find_dependencies(&directory)),
                }
            }
        }
        imports
    }
}

/// Whether `path` is in a `node_modules` below `root`.
pub(super) fn is_in_node_modules(path: &Path, root: &Path) -> bool {
    path.strip_prefix(root).is_ok_and(|relative| relative.iter().any(|name| name == "node_modules"))
}

/// Returns the packages that the package in `directory`, or one nested in it, lists and finds in a `node_modules`.
pub(in crate::install::fetch) fn find_dependencies(directory: &Path) -> Vec<PathBuf> {
    let files = WalkDir::new(directory).into_iter().flatten().filter(|entry| entry.file_name() == "package.json");
    let mut names = BTreeSet::new();
    for package_json in files.filter_map(|file| read_object(file.path()).ok().flatten()) {
        names.extend(list_dependencies(&package_json).map(str::to_owned));
    }
    names.iter().filter_map(|name| find_package(directory, name)).collect()
}

fn list_dependencies(package_json: &Object) -> impl Iterator<Item = &str> {
    let lists = ["dependencies", "peerDependencies", "optionalDependencies"].map(|list| package_json.get(list));
    lists.into_iter().flatten().filter_map(Value::as_object).flat_map(|list| list.keys().map(String::as_str))
}

/// Returns the directory of the package `name` in the nearest `node_modules` at or above `referrer`.
fn find_package(referrer: &Path, name: &str) -> Option<PathBuf> {
    check_name(name).ok()?;
    referrer.ancestors().map(|directory| directory.join("node_modules").join(name)).find(|path| path.is_dir())
}

fn convert_to_real_path(url: &Url) -> Option<PathBuf> {
    if url.scheme() == "file" { url.to_file_path().ok()?.canonicalize().ok() } else { None }
}

/// Adds the files that `value` names by URL. A dialect lists the modules that it loads besides the entry that way.
fn collect_file_urls(value: &Value, files: &mut Vec<PathBuf>) {
    match value {
        Value::String(text) => files.extend(Url::parse(text).ok().as_ref().and_then(convert_to_real_path)),
        Value::Array(items) => items.iter().for_each(|item| collect_file_urls(item, files)),
        Value::Object(fields) => fields.values().for_each(|field| collect_file_urls(field, files)),
        _ => {}
    }
}

/// Returns what the module `file` imports or locates, or `None` if it is not a valid script.
fn read_specifiers(resolver: &Resolver, file: &Path, url: &Url) -> Option<Vec<String>> {
    let media_type = match MediaType::from_path(file) {
        MediaType::Unknown if file.extension().is_none() => MediaType::JavaScript,
        MediaType::Unknown | MediaType::Json | MediaType::Wasm => return None,
        media_type => media_type,
    };
    let bytes = fs::read(file).ok()?;
    let source = String::from_utf8_lossy(&bytes);
    let outline = compile(url, strip_bom(&source), media_type, &resolver.project().ok()?.syntax).ok()?.outline;
    Some(outline.imports.into_iter().map(|import| import.specifier).chain(outline.located).collect())
}
