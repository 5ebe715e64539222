//! Who answers an MCP server's requests.

use std::collections::BTreeSet;
use std::sync::Arc;

use async_trait::async_trait;
use parking_lot::RwLock;
use serde_json::{Value, json};

use crate::json::Object;
use crate::protocol::mcp::McpError;

/// The client's side of MCP, for the servers that a host runs: roots, sampling, elicitation and notifications.
///
/// A server's request or log message goes to the client of its newest running [`Call`](crate::Call), provided that its
/// running calls belong to one session. All else goes to [the host's](crate::Host::set_mcp_client).
#[async_trait]
pub trait McpClient: Send + Sync + 'static {
    /// The capabilities that servers are told of. Only those of the host's client are read.
    fn get_capabilities(&self) -> Value {
        json!({})
    }

    /// Answers the request `method` of the server `plugin`. The future is dropped if the server cancels it.
    async fn handle_request(&self, plugin: &str, method: &str, params: Value) -> Result<Value, McpError>;

    /// Receives a notification other than progress, a cancellation or a list change. It must not block.
    fn handle_notification(&self, _plugin: &str, _method: &str, _params: Value) {}
}

/// The host's client, which can be replaced while servers run.
#[derive(Default)]
pub(crate) struct ClientSlot(RwLock<Option<Arc<dyn McpClient>>>);

impl ClientSlot {
    pub fn get(&self) -> Option<Arc<dyn McpClient>> {
        self.0.read().clone()
    }

    pub fn set(&self, client: Arc<dyn McpClient>) {
        *self.0.write() = Some(client);
    }

    pub fn get_capabilities(&self) -> Value {
        self.get().map(|client| client.get_capabilities()).filter(Value::is_object).unwrap_or_else(|| json!({}))
    }
}

/// What the caller of one request chose, besides its parameters.
#[derive(Clone, Default)]
pub(crate) struct McpContext {
    pub client: Option<Arc<dyn McpClient>>,
    pub session: Option<String>,
    /// The request's `_meta`.
    pub meta: Object,
}

/// What clients have asked of a server, and each of its later processes is asked again.
#[derive(Clone, Default)]
pub(crate) struct ClientState {
    pub log_level: Option<Value>,
    /// The URIs of resources.
    pub subscriptions: BTreeSet<String>,
}
