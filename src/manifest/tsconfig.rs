//! The options in a `tsconfig.json` and the files that it extends that change resolution or emitted code.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::error::Result;
use crate::json::{Object, items, read_object};

const MAX_EXTENDS_DEPTH: usize = 8;
/// Bounds the work for a file whose `extends` lists fan out.
const MAX_BASE_COUNT: usize = 32;
const MAX_FILE_SIZE: u64 = 1 << 20;
/// Stands for the directory of the `tsconfig.json` at the start of the chain.
const CONFIG_DIRECTORY: &str = "${configDir}";
/// The options that are used as they are written.
const SCALAR_OPTIONS: [&str; 8] = [
    "emitDecoratorMetadata",
    "experimentalDecorators",
    "jsx",
    "jsxFactory",
    "jsxFragmentFactory",
    "jsxImportSource",
    "target",
    "useDefineForClassFields",
];

/// The merged options of the plugin in `root`. `baseUrl` and the targets of `paths` are absolute.
/// A base that is missing, unreadable or malformed is skipped.
pub(crate) fn read_compiler_options(root: &Path) -> Result<Object> {
    let mut reader = Reader { root, options: Object::new(), remaining_bases: MAX_BASE_COUNT };
    reader.read_file(&root.join("tsconfig.json"), 0)?;
    Ok(reader.options)
}

/// Adds the `compilerOptions` of `config`, a file in `directory`, to the `options` of the plugin in `root`.
pub(crate) fn merge_compiler_options(options: &mut Object, config: &Object, directory: &Path, root: &Path) {
    let Some(given) = config.get("compilerOptions").and_then(Value::as_object) else { return };
    let resolve = |base: &Path, path: &str| {
        let absolute = match path.strip_prefix(CONFIG_DIRECTORY) {
            Some(rest) => root.join(rest.trim_start_matches('/')),
            None => base.join(path),
        };
        Value::from(absolute.to_string_lossy())
    };
    if let Some(base) = given.get("baseUrl").and_then(Value::as_str) {
        options.insert("baseUrl".to_owned(), resolve(directory, base));
    }
    if let Some(paths) = given.get("paths").and_then(Value::as_object) {
        let base = options.get("baseUrl").and_then(Value::as_str).map_or_else(|| directory.to_owned(), PathBuf::from);
        let resolve_targets = |targets: &Value| -> Value {
            items(Some(targets)).iter().filter_map(Value::as_str).map(|target| resolve(&base, target)).collect()
        };
        let paths = paths.iter().map(|(pattern, targets)| (pattern.clone(), resolve_targets(targets))).collect();
        options.insert("paths".to_owned(), Value::Object(paths));
    }
    options.extend(SCALAR_OPTIONS.iter().filter_map(|name| Some(((*name).to_owned(), given.get(*name)?.clone()))));
}

struct Reader<'a> {
    root: &'a Path,
    options: Object,
    remaining_bases: usize,
}

impl Reader<'_> {
    fn read_file(&mut self, path: &Path, depth: usize) -> Result<()> {
        let Some(directory) = path.parent().filter(|_| is_config_file(path)) else { return Ok(()) };
        let Some(config) = read_object(path)? else { return Ok(()) };
        for specifier in items(config.get("extends")).iter().filter_map(Value::as_str) {
            if depth == MAX_EXTENDS_DEPTH || self.remaining_bases == 0 {
                break;
            }
            self.remaining_bases -= 1;
            if let Some(base) = find_base(directory, specifier) {
                let _ = self.read_file(&base, depth + 1);
            }
        }
        merge_compiler_options(&mut self.options, &config, directory, self.root);
        Ok(())
    }
}

/// The host reads these files, so a pipe, a device or a huge file must not block it.
fn is_config_file(path: &Path) -> bool {
    path.metadata().is_ok_and(|metadata| metadata.is_file() && metadata.len() <= MAX_FILE_SIZE)
}

/// The file that `extends` names in a file in `directory`: a path, a package, or a file in a package.
fn find_base(directory: &Path, specifier: &str) -> Option<PathBuf> {
    let find_json = |path: PathBuf| {
        let is_json = path.extension().is_some_and(|extension| extension == "json" || extension == "jsonc");
        Some(if is_json { path } else { path.with_added_extension("json") }).filter(|path| is_config_file(path))
    };
    let find_in_package = |ancestor: &Path| {
        let path = ancestor.join("node_modules").join(specifier);
        find_json(path.clone()).or_else(|| {
            let package = Some(path.join("package.json")).filter(|file| is_config_file(file));
            let package = package.and_then(|file| read_object(&file).ok()?).unwrap_or_default();
            find_json(path.join(package.get("tsconfig").and_then(Value::as_str).unwrap_or("tsconfig.json")))
        })
    };
    match specifier.starts_with(['.', '/']) {
        true => find_json(directory.join(specifier)),
        false => directory.ancestors().find_map(find_in_package),
    }
    .and_then(|path| path.canonicalize().ok())
}
