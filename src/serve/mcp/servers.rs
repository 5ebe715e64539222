//! The MCP servers among a host's plugins: how they introduce themselves, and requests that are forwarded to them.

use std::sync::Arc;

use rmcp::ErrorData;
use rmcp::model::{Implementation, RequestMetaObject, ServerCapabilities, ServerConfig};
use serde::Deserialize;
use serde_json::{Map, Value};

use super::to_protocol_error;
use crate::host::{Host, Plugin};
use crate::serve::directory::ToolTable;

/// The prefix of the `_meta` keys that describe one connection, and so are not forwarded.
const CONNECTION_KEY_PREFIX: &str = "io.modelcontextprotocol/";
const CONNECTION_KEYS: [&str; 4] = ["protocolVersion", "clientInfo", "clientCapabilities", "logLevel"];

/// The first segments of the methods that MCP defines.
const STANDARD_NAMESPACES: [&str; 11] = [
    "completion",
    "initialize",
    "logging",
    "ping",
    "prompts",
    "resources",
    "server",
    "skills",
    "subscriptions",
    "tasks",
    "tools",
];

/// Whether `method` is outside MCP. Any other that has no handler is malformed or not offered, and is not forwarded.
pub(super) fn is_extension_method(method: &str) -> bool {
    !method.split('/').next().is_some_and(|namespace| STANDARD_NAMESPACES.contains(&namespace))
}

/// Removes tasks, whose results would bypass the guards, and skills from `capabilities`.
pub(super) fn remove_unsupported_capabilities(mut capabilities: Value) -> Value {
    if let Some(members) = capabilities.as_object_mut() {
        members.shift_remove("tasks");
    }
    if let Some(extensions) = capabilities.get_mut("extensions").and_then(Value::as_object_mut) {
        extensions.retain(|name, _| !matches!(name.strip_prefix(CONNECTION_KEY_PREFIX), Some("tasks" | "skills")));
    }
    capabilities
}

/// Returns the sole server's own identity, or else plugcell's with every server's instructions.
pub(super) fn build_server_config(table: Option<&ToolTable>) -> ServerConfig {
    let capabilities = ServerCapabilities::builder()
        .enable_logging()
        .enable_completions()
        .enable_prompts()
        .enable_prompts_list_changed()
        .enable_resources()
        .enable_resources_list_changed()
        .enable_resources_subscribe()
        .enable_tools()
        .enable_tool_list_changed()
        .build();
    let mut config =
        ServerConfig::new(capabilities).with_server_info(Implementation::new("plugcell", env!("CARGO_PKG_VERSION")));
    let Some(table) = table else { return config };
    if let Some((_, catalog)) = table.get_sole_server() {
        let capabilities = remove_unsupported_capabilities(catalog.capabilities.clone());
        config.capabilities = serde_json::from_value(capabilities).unwrap_or(config.capabilities);
        config.server_info = Implementation::deserialize(&catalog.server_info).unwrap_or(config.server_info);
        config.instructions.clone_from(&catalog.instructions);
        return config;
    }
    let sections = table.servers.iter().filter_map(|(name, catalog)| {
        let instructions = catalog.instructions.as_deref().filter(|text| !text.trim().is_empty())?;
        Some(format!("# {name}\n\n{}", instructions.trim()))
    });
    config.instructions = Some(sections.collect::<Vec<_>>().join("\n\n")).filter(|text| !text.is_empty());
    config
}

/// Returns the loaded servers that declare `capability`.
pub(super) fn list_capable_servers(host: &Host, capability: &str) -> Vec<Plugin> {
    let is_capable = |plugin: &Plugin| {
        plugin.catalog().mcp.as_ref().is_some_and(|catalog| catalog.capabilities.get(capability).is_some())
    };
    host.plugins().into_iter().filter(is_capable).collect()
}

/// Returns the members of a request's `meta` that are meant for the server.
pub(super) fn select_forwarded_meta(meta: &RequestMetaObject) -> Map<String, Value> {
    let is_forwarded = |key: &str| {
        key != "progressToken"
            && !key.strip_prefix(CONNECTION_KEY_PREFIX).is_some_and(|name| CONNECTION_KEYS.contains(&name))
    };
    meta.iter().filter(|(key, _)| is_forwarded(key)).map(|(key, value)| (key.clone(), value.clone())).collect()
}

/// A request for one server.
#[derive(Clone)]
pub(super) struct Forward {
    pub plugin: Plugin,
    pub method: Arc<str>,
    pub params: Value,
}

impl Forward {
    pub fn new(host: &Host, plugin: &str, method: &str, params: Value) -> Result<Self, ErrorData> {
        Ok(Self { plugin: host.plugin(plugin).map_err(to_protocol_error)?, method: method.into(), params })
    }
}

/// Who answers a request.
pub(super) enum Route<T> {
    /// plugcell, with this result.
    Local(T),
    Server(Forward),
}
