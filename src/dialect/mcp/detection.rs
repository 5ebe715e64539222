//! Tells an MCP server from a plugin of another dialect without running it, and chooses the file to run.

use std::fs::File;
use std::io::Read;
use std::path::{Path, PathBuf};

use serde_json::Value;

use crate::json::{Object, items};

/// Bytes of a source file that are searched.
const MAX_SOURCE_SIZE: u64 = 16 << 20;
const DEPENDENCY_SECTIONS: [&str; 3] = ["dependencies", "devDependencies", "peerDependencies"];
/// Prefixes of the package names of the other dialects' SDKs.
const PLUGIN_SDKS: [&str; 8] =
    ["@allternit/", "@clarkos/", "clarkos", "@cortex/", "@deepseek-ai/", "@cordisjs/", "cordis", "@timps-ai/"];
/// Names that only code which serves MCP on its own standard streams has.
const SERVER_MARKERS: [&str; 4] = ["StdioServerTransport", "serveStdio", "new FastMCP", "new MCPServer"];
/// The exports from which `js/dialects/detect.ts` can recognize a plugin.
const PLUGIN_EXPORTS: [&str; 15] = [
    "default",
    "plugin",
    "apply",
    "tools",
    "capabilities",
    "onLoad",
    "manifest",
    "providers",
    "middlewarePre",
    "middlewarePost",
    "preMiddleware",
    "postMiddleware",
    "actions",
    "onTick",
    "execute",
];

/// Whether `raw` describes an MCP bundle. Such a file has the name of a plugin's manifest, and none of its meaning.
pub(in crate::dialect) fn is_bundle_manifest(raw: &Object) -> bool {
    raw.get("server").is_some_and(Value::is_object)
        && ["manifest_version", "dxt_version"].iter().any(|key| raw.contains_key(*key))
}

/// Each of the package's bins whose file exists, with its real path.
pub(super) fn list_bins(root: &Path, package_json: &Object) -> Vec<(String, PathBuf)> {
    let bins: Vec<(&str, &str)> = match package_json.get("bin") {
        Some(Value::String(path)) => vec![(get_unscoped_name(package_json), path)],
        Some(Value::Object(bins)) => bins.iter().filter_map(|(name, path)| Some((&**name, path.as_str()?))).collect(),
        _ => Vec::new(),
    };
    let resolve =
        |path: &str| root.join(path).canonicalize().ok().filter(|file| file.is_file() && file.starts_with(root));
    bins.into_iter().filter_map(|(name, path)| Some((name.to_owned(), resolve(path)?))).collect()
}

fn get_unscoped_name(package_json: &Object) -> &str {
    package_json.get("name").and_then(Value::as_str).and_then(|name| name.rsplit('/').next()).unwrap_or_default()
}

fn mentions_mcp(name: &str) -> bool {
    let name = name.to_ascii_lowercase();
    name.split(|c: char| !c.is_ascii_alphanumeric()).any(|word| word.ends_with("mcp") || word == "modelcontextprotocol")
}

/// The bin that is named as the package is, or else the first that mentions MCP, or else the first.
fn choose_bin<'a>(bins: &'a [(String, PathBuf)], package_json: &Object) -> Option<&'a Path> {
    let named = bins.iter().find(|(name, _)| name == get_unscoped_name(package_json));
    named.or_else(|| bins.iter().find(|(name, _)| mentions_mcp(name))).or(bins.first()).map(|(_, file)| &**file)
}

fn read_source(path: &Path) -> String {
    let mut bytes = Vec::new();
    let _ = File::open(path).and_then(|file| file.take(MAX_SOURCE_SIZE).read_to_end(&mut bytes));
    String::from_utf8(bytes).unwrap_or_else(|error| String::from_utf8_lossy(error.as_bytes()).into_owned())
}

fn contains(source: &str, text: &str) -> bool {
    memchr::memmem::find(source.as_bytes(), text.as_bytes()).is_some()
}

fn has_server_code(source: &str) -> bool {
    let reads_stdin = || ["process.stdin", "Deno.stdin"].iter().any(|stream| contains(source, stream));
    SERVER_MARKERS.iter().any(|marker| contains(source, marker)) || contains(source, "tools/list") && reads_stdin()
}

fn split_identifiers(text: &str) -> impl Iterator<Item = &str> {
    text.split(|c: char| !c.is_alphanumeric() && c != '_' && c != '$').filter(|word| !word.is_empty())
}

/// Whether `source` has an export that a plugin could have, or imports a plugin SDK.
fn has_plugin_code(source: &str) -> bool {
    let is_plugin_name = |name: &str| PLUGIN_EXPORTS.contains(&name) || name.ends_with("Plugin");
    let is_plugin_export = |index: usize| {
        let (before, rest) = (&source[..index], &source[index + "export".len()..]);
        let statement = rest[..rest.floor_char_boundary(4096)].trim_start();
        if before.ends_with("module.") {
            // In a bundle, each CommonJS dependency has such an assignment, indented in its wrapper.
            let is_top_level = before.len() == "module.".len() || before.ends_with("\nmodule.");
            return is_top_level && split_identifiers(statement).take(64).any(is_plugin_name);
        }
        if !(before.is_empty() || before.ends_with(['\n', ';', '}'])) {
            return false;
        }
        match (statement.strip_prefix('{'), rest.strip_prefix("s.")) {
            (Some(list), _) => split_identifiers(list.split('}').next().unwrap_or_default()).any(is_plugin_name),
            (_, Some(member)) => split_identifiers(member).take(1).any(is_plugin_name),
            _ => split_identifiers(statement)
                .find(|word| !["async", "function", "const", "let", "var", "class"].contains(word))
                .is_some_and(is_plugin_name),
        }
    };
    memchr::memmem::find_iter(source.as_bytes(), "export").any(is_plugin_export)
        || PLUGIN_SDKS
            .iter()
            .any(|sdk| ["from \"", "from '"].iter().any(|start| contains(source, &format!("{start}{sdk}"))))
}

pub(in crate::dialect) fn is_server_script(path: &Path) -> bool {
    let source = read_source(path);
    has_server_code(&source) && !has_plugin_code(&source)
}

/// Returns whether a package without a manifest is an MCP server, and the bin to run if it is loaded as one.
/// `entry` is the file that it has as a plugin of another dialect, and `is_named` says that the operator named that.
pub(in crate::dialect) fn detect_in_package(
    root: &Path,
    package_json: &Object,
    entry: Option<&Path>,
    is_named: bool,
) -> (bool, Option<PathBuf>) {
    let bins = list_bins(root, package_json);
    let bin = match is_named {
        true => entry.filter(|entry| bins.iter().any(|(_, file)| file == entry)),
        false => choose_bin(&bins, package_json),
    };
    let list_dependencies = || {
        let sections = DEPENDENCY_SECTIONS.iter().filter_map(|key| package_json.get(*key)?.as_object());
        sections.flat_map(|section| section.keys().map(String::as_str))
    };
    let is_about_mcp = || {
        let names =
            items(package_json.get("keywords")).iter().chain(package_json.get("name")).filter_map(Value::as_str);
        names.chain(list_dependencies()).chain(bins.iter().map(|(name, _)| name.as_str())).any(mentions_mcp)
    };
    let is_server = match (entry, bin) {
        (None, bin) => bin.is_some(),
        _ if list_dependencies().any(|name| PLUGIN_SDKS.iter().any(|sdk| name.starts_with(sdk))) => false,
        // The registry of MCP servers requires this member.
        (Some(_), Some(_)) if package_json.contains_key("mcpName") => true,
        (Some(entry), Some(bin)) => {
            (is_about_mcp() || has_server_code(&read_source(bin))) && {
                let source = read_source(entry);
                !has_plugin_code(&source) || entry == bin && has_server_code(&source)
            }
        }
        (Some(entry), None) => {
            let source = read_source(entry);
            (has_server_code(&source) || is_about_mcp() && !contains(&source, "export")) && !has_plugin_code(&source)
        }
    };
    (is_server, bin.map(Path::to_owned))
}
