//! Each plugin's manifest and README, as `plugin://<name>/manifest` and `plugin://<name>/readme`, and
//! the resources of MCP servers.
//!
//! A server's resource keeps its URI. `plugin://<name>/resource/<uri>` addresses it too, and is what is listed if
//! another server has the same URI.

use std::collections::HashMap;
use std::io::Read;
use std::path::PathBuf;

use rmcp::ErrorData;
use rmcp::model::{ListResourceTemplatesResult, ListResourcesResult, ReadResourceResult, Resource, ResourceContents};
use serde_json::{Value, json};

use super::replace_member;
use super::verbatim::wrap_result;
use crate::McpCatalog;
use crate::host::{Host, Plugin};
use crate::serve::directory::ToolTable;
use crate::serve::names;

const JSON: &str = "application/json";
const MARKDOWN: &str = "text/markdown";
const README_FILES: [&str; 3] = ["README.md", "readme.md", "Readme.md"];
/// No more of a README is read than this.
const MAX_README: u64 = 4 << 20;

/// The addresses of a plugin's manifest and README.
pub(super) fn build_uris(plugin: &str) -> [String; 2] {
    ["manifest", "readme"].map(|part| format!("plugin://{}/{part}", names::encode_path_segment(plugin)))
}

fn find_owner(host: &Host, uri: &str) -> Option<Plugin> {
    let (encoded_name, _) = uri.strip_prefix("plugin://")?.split_once('/')?;
    let (name, _) = url::form_urlencoded::parse(encoded_name.as_bytes()).next()?;
    host.plugin(&name).ok().filter(|plugin| build_uris(plugin.name()).iter().any(|own| own == uri))
}

/// The host reads this file, so a link must not lead it out of the plugin's directory.
fn find_readme(plugin: &Plugin) -> Option<PathBuf> {
    let directory = plugin.describe().folder?;
    let mut found = README_FILES.iter().filter_map(|name| directory.join(name).canonicalize().ok());
    found.find(|path| path.starts_with(&directory) && path.is_file())
}

fn list_plugin_resources(host: &Host) -> Vec<Resource> {
    let describe = |plugin: Plugin| {
        let (name, [manifest_uri, readme_uri]) = (plugin.name(), build_uris(plugin.name()));
        let resource = |uri: String, noun: &str, kind: &str| {
            let description = format!("The {noun} of the plugin \"{name}\"");
            Resource::new(uri, format!("{name} {noun}")).with_description(description).with_mime_type(kind)
        };
        [
            Some(resource(manifest_uri, "manifest", JSON)),
            find_readme(&plugin).map(|_| resource(readme_uri, "README", MARKDOWN)),
        ]
    };
    host.plugins().into_iter().flat_map(describe).flatten().collect()
}

fn build_server_prefix(plugin: &str) -> String {
    format!("plugin://{}/resource/", names::encode_path_segment(plugin))
}

/// Returns the entries that `select` takes from each server's catalog. `key` is the member that has the URI.
fn collect_server_entries(table: &ToolTable, key: &str, select: fn(&McpCatalog) -> &Vec<Value>) -> Vec<Value> {
    let entries: Vec<_> = table
        .servers
        .iter()
        .flat_map(|(plugin, catalog)| select(catalog).iter().map(move |entry| (plugin, entry)))
        .map(|(plugin, entry)| (plugin, entry, entry[key].as_str().unwrap_or_default()))
        .collect();
    let mut counts: HashMap<&str, usize> = HashMap::new();
    entries.iter().for_each(|(_, _, uri)| *counts.entry(*uri).or_default() += 1);
    let publish = |&(plugin, entry, uri): &(&String, &Value, &str)| match table.get_sole_server().is_none()
        && (counts[uri] > 1 || uri.starts_with("plugin://"))
    {
        true => replace_member(entry, key, &format!("{}{uri}", build_server_prefix(plugin))),
        false => entry.clone(),
    };
    entries.iter().map(publish).collect()
}

pub(super) fn list_resources(host: &Host, table: &ToolTable) -> ListResourcesResult {
    let own = if table.get_sole_server().is_some() { Vec::new() } else { list_plugin_resources(host) };
    if table.servers.is_empty() {
        return ListResourcesResult::with_all_items(own);
    }
    let mut resources = collect_server_entries(table, "uri", |catalog| &catalog.resources);
    resources.extend(own.iter().map(|resource| json!(resource)));
    ListResourcesResult { meta: wrap_result(json!({ "resources": resources }).to_string()), ..Default::default() }
}

pub(super) fn list_templates(table: &ToolTable) -> ListResourceTemplatesResult {
    let templates = collect_server_entries(table, "uriTemplate", |catalog| &catalog.resource_templates);
    let meta = wrap_result(json!({ "resourceTemplates": templates }).to_string());
    ListResourceTemplatesResult { meta, ..Default::default() }
}

/// Returns the length of the literal text of `template` if `uri` has that text in order, from its first byte.
fn match_template(template: &str, uri: &str) -> Option<usize> {
    let mut literals = template.split('{').map(|part| part.split_once('}').map_or(part, |(_, literal)| literal));
    let prefix = literals.next()?;
    let start = (uri.strip_prefix(prefix)?, prefix.len());
    let matched =
        literals.try_fold(start, |(rest, length), literal| Some((rest.split_once(literal)?.1, length + literal.len())));
    matched.map(|(_, length)| length)
}

/// Ranks a server's claim to `uri`: listed, then by the longest template, then by its scheme, then by having resources.
fn rank_claim(catalog: &McpCatalog, uri: &str) -> Option<(u8, usize)> {
    let uris = catalog.resources.iter().filter_map(|resource| resource["uri"].as_str());
    let templates = catalog.resource_templates.iter().filter_map(|template| template["uriTemplate"].as_str());
    let mut known = uris.chain(templates.clone());
    if known.clone().any(|listed| listed == uri) {
        return Some((3, 0));
    }
    match templates.filter_map(|template| match_template(template, uri)).max() {
        Some(length) => Some((2, length)),
        None if known.any(|listed| listed.split(':').next() == uri.split(':').next()) => Some((1, 0)),
        None => catalog.capabilities.get("resources").map(|_| (0, 0)),
    }
}

/// Returns the server that has the resource or template `uri`, and its own URI for it. A URI to which several
/// servers have the same claim is sent to none.
pub(super) fn find_server(table: &ToolTable, uri: &str) -> Option<(String, String)> {
    if let Some((plugin, _)) = table.get_sole_server() {
        return Some((plugin.clone(), uri.to_owned()));
    }
    let mut servers = table.servers.iter();
    if uri.starts_with("plugin://") {
        return servers.find_map(|(plugin, _)| {
            Some((plugin.clone(), uri.strip_prefix(&build_server_prefix(plugin))?.to_owned()))
        });
    }
    let mut claims: Vec<_> =
        servers.filter_map(|(plugin, catalog)| Some((rank_claim(catalog, uri)?, plugin))).collect();
    claims.sort();
    let (rank, plugin) = claims.pop()?;
    claims.last().is_none_or(|(next_rank, _)| *next_rank < rank).then(|| (plugin.clone(), uri.to_owned()))
}

pub(super) fn read_resource(host: &Host, uri: &str) -> Result<ReadResourceResult, ErrorData> {
    let missing = || ErrorData::resource_not_found(format!("there is no resource {uri}"), Some(json!({ "uri": uri })));
    let plugin = find_owner(host, uri).ok_or_else(missing)?;
    let (text, kind) = if uri.ends_with("/manifest") {
        (format!("{:#}", crate::serve::get_manifest(&plugin)), JSON)
    } else {
        let (path, mut bytes) = (find_readme(&plugin).ok_or_else(missing)?, Vec::new());
        let read = std::fs::File::open(&path).and_then(|file| file.take(MAX_README).read_to_end(&mut bytes));
        read.map_err(|cause| ErrorData::internal_error(format!("{}: {cause}", path.display()), None))?;
        (String::from_utf8_lossy(&bytes).into_owned(), MARKDOWN)
    };
    Ok(ReadResourceResult::new(vec![ResourceContents::text(text, uri).with_mime_type(kind)]))
}
