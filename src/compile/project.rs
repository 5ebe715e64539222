//! What a plugin's `deno.json`, `tsconfig.json` and `package.json` say about its modules.

use std::path::{Path, PathBuf};

use import_map::ImportMap;
use serde_json::{Value, json};
use url::Url;

use crate::error::{Error, ErrorCode, Result};
use crate::json::{Object, items, read_object};
use crate::manifest::tsconfig::{merge_compiler_options, read_compiler_options};

/// The values of `target` for which `useDefineForClassFields` is false by default.
const TARGETS_WITHOUT_FIELDS: [&str; 10] =
    ["es3", "es5", "es6", "es2015", "es2016", "es2017", "es2018", "es2019", "es2020", "es2021"];

/// The compiler options that change what is emitted.
#[derive(Clone, Debug, Default, Hash)]
pub(crate) struct Syntax {
    pub legacy_decorators: bool,
    pub decorator_metadata: bool,
    /// The opposite of `useDefineForClassFields`.
    pub assigns_class_fields: bool,
    pub automatic_jsx: bool,
    pub jsx_import_source: Option<String>,
    pub jsx_factory: Option<String>,
    pub jsx_fragment_factory: Option<String>,
}

#[derive(Default)]
pub(crate) struct Project {
    pub syntax: Syntax,
    pub import_map: Option<ImportMap>,
    /// `paths`, each pattern with its targets.
    paths: Vec<(String, Vec<PathBuf>)>,
    base: Option<PathBuf>,
}

impl Project {
    /// `compiler_options` stands for the `tsconfig.json` in `root`, if that has been read already.
    pub fn read(root: &Path, compiler_options: Option<Object>) -> Result<Self> {
        let mut project = Self::default();
        let mut options = compiler_options.map_or_else(|| read_compiler_options(root), Ok)?;
        for path in ["deno.json", "deno.jsonc"].map(|name| root.join(name)) {
            let Some(mut config) = read_object(&path)? else { continue };
            merge_compiler_options(&mut options, &config, root, root);
            let mut map_path = path;
            if let Some(named) = config.get("importMap").and_then(Value::as_str) {
                map_path = root.join(named);
                config = read_object(&map_path)?.unwrap_or_default();
            }
            project.import_map = import_map(&map_path, config)?;
            break;
        }
        let text = |key: &str| options.get(key).and_then(Value::as_str).map(str::to_owned);
        let flag = |key: &str| options.get(key) == Some(&Value::Bool(true));
        let is_old_target = text("target").is_some_and(|name| TARGETS_WITHOUT_FIELDS.contains(&&*name.to_lowercase()));
        let defines_class_fields = options.get("useDefineForClassFields").and_then(Value::as_bool);
        project.base = text("baseUrl").map(PathBuf::from);
        for (pattern, targets) in options.get("paths").and_then(Value::as_object).into_iter().flatten() {
            let targets = items(Some(targets)).iter().filter_map(Value::as_str).map(PathBuf::from);
            project.paths.push((pattern.clone(), targets.collect()));
        }
        // An exact pattern wins, and then the longest prefix.
        project.paths.sort_by_key(|(pattern, _)| std::cmp::Reverse(pattern.find('*').unwrap_or(usize::MAX)));
        project.syntax = Syntax {
            assigns_class_fields: !defines_class_fields.unwrap_or(!is_old_target),
            legacy_decorators: flag("experimentalDecorators"),
            decorator_metadata: flag("emitDecoratorMetadata"),
            automatic_jsx: text("jsx").is_some_and(|mode| mode.starts_with("react-jsx") || mode == "precompile"),
            jsx_import_source: text("jsxImportSource"),
            jsx_factory: text("jsxFactory"),
            jsx_fragment_factory: text("jsxFragmentFactory"),
        };
        Ok(project)
    }

    /// Whether an import map, `paths` or `baseUrl` can change what a specifier means.
    pub fn has_aliases(&self) -> bool {
        self.import_map.is_some() || !self.paths.is_empty() || self.base.is_some()
    }

    /// The paths that `paths` and `baseUrl` offer for a bare specifier, the best first.
    pub fn candidates(&self, specifier: &str) -> Vec<PathBuf> {
        let matched = self.paths.iter().find_map(|(pattern, targets)| match pattern.split_once('*') {
            Some((prefix, suffix)) => Some((specifier.strip_prefix(prefix)?.strip_suffix(suffix)?, targets)),
            None => (pattern == specifier).then_some(("", targets)),
        });
        let mapped = matched
            .into_iter()
            .flat_map(|(star, targets)| targets.iter().map(move |to| to.to_string_lossy().replace('*', star).into()));
        mapped.chain(self.base.iter().map(|base| base.join(specifier))).collect()
    }
}

fn import_map(path: &Path, mut config: Object) -> Result<Option<ImportMap>> {
    let (imports, scopes) = (config.remove("imports"), config.remove("scopes"));
    if imports.is_none() && scopes.is_none() {
        return Ok(None);
    }
    let map = json!({ "imports": imports.unwrap_or_else(|| json!({})), "scopes": scopes.unwrap_or_else(|| json!({})) });
    let malformed =
        |cause: &dyn std::fmt::Display| Error::new(ErrorCode::LoadFailed, format!("{}: {cause}", path.display()));
    let base = Url::from_file_path(path).map_err(|()| malformed(&"not an absolute path"))?;
    let options = import_map::ImportMapOptions { expand_imports: true, ..Default::default() };
    let parsed = import_map::parse_from_value_with_options(base, map, options).map_err(|cause| malformed(&cause))?;
    Ok(Some(parsed.import_map))
}

/// The `npm:` specifier for a bare one whose package the plugin's `package.json` lists.
pub(super) fn find_listed_dependency(root: &Path, specifier: &str) -> Option<String> {
    let (name, subpath) = split_package(specifier);
    let package = read_object(&root.join("package.json")).ok()??;
    let lists = ["dependencies", "optionalDependencies", "peerDependencies"];
    let range = lists.iter().find_map(|list| package.get(*list)?.get(name)?.as_str())?.trim();
    match range.split_once(':') {
        Some(("npm" | "jsr", _)) => Some(format!("{range}{subpath}")),
        None if !range.contains('/') => {
            Some(format!("npm:{name}@{}{subpath}", if range.is_empty() { "*" } else { range }))
        }
        _ => None,
    }
}

/// A bare specifier's package, with any version, and the rest from its slash on.
pub(crate) fn split_package(specifier: &str) -> (&str, &str) {
    let end =
        specifier.match_indices('/').nth(specifier.starts_with('@').into()).map_or(specifier.len(), |(end, _)| end);
    specifier.split_at(end)
}
