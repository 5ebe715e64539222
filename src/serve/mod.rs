//! Serves a [`Host`](crate::Host) to agents in any language. Each transport is a thin layer over it.

mod budget;
mod call_stream;
mod client_json;
mod directory;
pub mod http;
mod input;
mod lines;
mod loading;
pub mod mcp;
mod names;
pub mod rpc;
pub(crate) mod stdio;
mod ui;
pub mod watch;

pub use self::directory::Directory;
use crate::host::Plugin;

/// Returns the manifest file of `plugin`, or its description if it has no manifest file.
fn get_manifest(plugin: &Plugin) -> serde_json::Value {
    plugin.manifest().unwrap_or_else(|| {
        let mut description = serde_json::json!(plugin.describe());
        description["id"] = plugin.name().into();
        description
    })
}
