//! A plugin's files, and the search for its entry.

use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::json::Object;
use crate::manifest::Manifest;
use crate::protocol::Dialect;

pub(crate) const MANIFEST_FILES: [&str; 2] = ["manifest.json", "cortex.json"];
/// How Node completes `main`.
const ENTRY_SUFFIXES: [&str; 3] = ["", ".js", "/index.js"];
const DEFAULT_ENTRIES: &str =
    "mod.ts mod.js mod.tsx index.ts index.js index.mjs index.cjs src/index.ts src/mod.ts src/index.js main.ts main.js";

/// A plugin's files. Paths are real.
#[derive(Clone, Debug)]
pub(crate) struct Package {
    pub root: PathBuf,
    pub entry: PathBuf,
    /// Whether the directory is not the plugin's own, so that it may read only what it imports.
    pub lone: bool,
    pub manifest: Manifest,
    /// Which row of a list of plugins this is, where it came from one.
    pub row: Option<String>,
}

impl Package {
    /// The manifest's name, or else one from the path.
    pub fn name(&self) -> String {
        let stem =
            self.entry.file_stem().filter(|stem| self.lone && !["mod", "index", "main"].iter().any(|s| stem == s));
        let from_path = || stem.or(self.root.file_name()).unwrap_or("plugin".as_ref()).to_string_lossy().into_owned();
        self.manifest.name.clone().unwrap_or_else(from_path)
    }

    pub fn is_mcp_server(&self) -> bool {
        self.manifest.dialect == Some(Dialect::Mcp)
    }

    /// Applies the operator's choice of `dialect`, if there is one. An MCP server's entry is its `bin`.
    pub fn override_dialect(&mut self, dialect: Option<Dialect>) {
        let was_server = self.is_mcp_server();
        self.manifest.dialect = dialect.or(self.manifest.dialect);
        if was_server != self.is_mcp_server()
            && let Some(alternate) = &mut self.manifest.alternate_entry
        {
            std::mem::swap(&mut self.entry, alternate);
        }
    }
}

/// The first file that a package's `exports` offers for import.
pub(super) fn find_export(exports: &Value) -> Option<&str> {
    match exports {
        Value::String(path) => Some(path),
        Value::Array(alternatives) => alternatives.iter().find_map(find_export),
        _ => [".", "node", "import", "default", "require"].iter().find_map(|key| find_export(exports.get(key)?)),
    }
}

/// What `package.json` names if that exists, as it does not in a checkout that was never built.
pub(super) fn find_entry(root: &Path, package_json: &Object) -> Option<PathBuf> {
    // Node ignores `module`, which is usually a build for bundlers, so it comes last.
    let named = ["exports", "main", "module"].iter().filter_map(|key| find_export(package_json.get(*key)?));
    let named = named.flat_map(|name| ENTRY_SUFFIXES.map(|suffix| format!("{name}{suffix}")));
    let mut candidates = named.chain(DEFAULT_ENTRIES.split(' ').map(str::to_owned)).map(|name| root.join(name));
    candidates.find(|path| path.is_file())?.canonicalize().ok()
}
