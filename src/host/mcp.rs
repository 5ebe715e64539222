//! The parts of the public API that only MCP servers have.

use std::sync::Arc;

use serde_json::Value;

use super::call::{Call, Work};
use super::{Host, McpClient, Plugin};

impl Host {
    /// Sets who answers MCP servers' requests outside calls, and receives their notifications. A server is told the
    /// client's capabilities as it starts, and may list other tools for them, so call this before loading one.
    pub fn set_mcp_client(&self, client: Arc<dyn McpClient>) {
        self.services.mcp_client.set(client);
    }
}

impl Plugin {
    /// Sends an MCP server the request `method`, such as `resources/read` or `prompts/get`. The output's value is its
    /// result. No hook sees it, so `tools/call` is refused: use [`Plugin::call`].
    ///
    /// Subscriptions and the logging level are restored when the server restarts. Setting the level does not start it.
    pub fn request_mcp(&self, method: impl Into<String>, params: Value) -> Call {
        Call::new(self.host.clone(), method.into(), Work::McpRequest(Arc::clone(&self.entry), params))
    }

    /// Sends an MCP server the notification `method`, if it is running.
    pub fn notify_mcp(&self, method: &str, params: Value) {
        if let Some(runtime) = self.entry.supervisor.get_runtime() {
            runtime.notify_mcp(method, params);
        }
    }
}
