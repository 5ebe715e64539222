//! The host's MCP client: it routes what servers send outside a call to the connected clients.

use std::sync::{Arc, Weak};
use std::time::Duration;

use async_trait::async_trait;
use parking_lot::Mutex;
use rmcp::model::{ClientCapabilities, LoggingLevel, ProtocolVersion};
use serde_json::{Value, json};
use tokio::sync::{SetOnce, broadcast, mpsc};
use tokio::time::timeout;

use super::caller::{InputRequest, send_input_request, send_request};
use super::exchange::SuspendedExchanges;
use super::servers::remove_unsupported_capabilities;
use super::session::Session;
use super::subscriptions::ServerSubscriptions;
use crate::serve::call_stream::measure_json;
use crate::{McpClient, McpError};

/// How long a server's request waits for the client to finish its handshake.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);
/// A receiver that falls this many notifications behind loses the oldest.
const MAX_QUEUED_NOTIFICATIONS: usize = 256;
/// Bytes of JSON above which a notification is not broadcast.
const MAX_NOTIFICATION_SIZE: usize = 64 << 10;
const MAX_QUEUED_INPUT_REQUESTS: usize = 16;

/// A notification from the server `plugin`.
pub(super) struct ServerMessage {
    pub plugin: String,
    pub method: String,
    pub params: Value,
}

/// What the first request of the client on standard input declares.
pub(super) struct ClientProfile {
    pub capabilities: ClientCapabilities,
    pub revision: ProtocolVersion,
    pub has_handshake: bool,
}

/// The state that all clients of one transport share.
pub(super) struct ClientRouter {
    /// Whether there is only ever one client, as on standard input.
    pub is_exclusive: bool,
    /// Set only if `is_exclusive`.
    pub profile: Mutex<Option<Arc<ClientProfile>>>,
    pub has_profile: SetOnce<()>,
    sessions: Mutex<Vec<Weak<Session>>>,
    pub notifications: broadcast::Sender<Arc<ServerMessage>>,
    /// Requests for an exclusive client without a handshake, which can be asked only in a response.
    input_sender: mpsc::Sender<InputRequest>,
    input_receiver: tokio::sync::Mutex<mpsc::Receiver<InputRequest>>,
    /// The servers that asked for roots before any client could answer.
    pub servers_without_roots: Mutex<Vec<String>>,
    pub subscriptions: Arc<ServerSubscriptions>,
    pub suspended: Arc<SuspendedExchanges>,
}

impl ClientRouter {
    pub fn new(is_exclusive: bool) -> Arc<Self> {
        let (input_sender, input_receiver) = mpsc::channel(MAX_QUEUED_INPUT_REQUESTS);
        Arc::new(Self {
            is_exclusive,
            profile: Mutex::default(),
            has_profile: SetOnce::new(),
            sessions: Mutex::default(),
            notifications: broadcast::channel(MAX_QUEUED_NOTIFICATIONS).0,
            input_sender,
            input_receiver: input_receiver.into(),
            servers_without_roots: Mutex::default(),
            subscriptions: Arc::default(),
            suspended: Arc::default(),
        })
    }

    pub fn set_profile(&self, profile: ClientProfile) {
        *self.profile.lock() = Some(Arc::new(profile));
        let _ = self.has_profile.set(());
    }

    pub fn get_profile(&self) -> Option<Arc<ClientProfile>> {
        self.profile.lock().clone()
    }

    pub fn add_session(&self, session: &Arc<Session>) {
        let mut sessions = self.sessions.lock();
        sessions.retain(|known| known.strong_count() > 0 && known.as_ptr() != Arc::as_ptr(session));
        sessions.push(Arc::downgrade(session));
    }

    fn list_sessions(&self) -> Vec<Arc<Session>> {
        self.sessions.lock().iter().filter_map(Weak::upgrade).collect()
    }

    /// Returns the most verbose log level that any session has set.
    pub fn get_lowest_level(&self) -> Option<LoggingLevel> {
        self.list_sessions().iter().filter_map(|session| *session.level.lock()).min_by_key(|level| *level as u8)
    }

    /// Waits for a request that a server sent outside a call. This method is cancel safe.
    pub async fn receive_input_request(&self) -> Option<InputRequest> {
        self.input_receiver.lock().await.recv().await
    }

    async fn route_request(&self, method: &str, params: Value) -> Option<Result<Value, McpError>> {
        if let Some(profile) = self.get_profile().filter(|profile| !profile.has_handshake) {
            return Some(send_input_request(&self.input_sender, &profile.capabilities, method, params).await);
        }
        // Any other request may contain the data of a client that has no session.
        if !self.is_exclusive && method != "roots/list" {
            return None;
        }
        let [session] = <[_; 1]>::try_from(self.list_sessions()).ok()?;
        let peer = timeout(HANDSHAKE_TIMEOUT, session.peer.wait()).await.ok()?.clone();
        drop(session);
        Some(send_request(&peer, None, method, params).await)
    }
}

#[async_trait]
impl McpClient for ClientRouter {
    fn get_capabilities(&self) -> Value {
        if !self.is_exclusive {
            // Any client may connect. One that lacks a capability fails the requests that need it.
            return json!({
                "roots": { "listChanged": true },
                "sampling": { "tools": {} },
                "elicitation": { "form": {}, "url": {} },
            });
        }
        let declared = self.get_profile().map_or_else(|| json!({}), |profile| json!(profile.capabilities));
        remove_unsupported_capabilities(declared)
    }

    async fn handle_request(&self, plugin: &str, method: &str, params: Value) -> Result<Value, McpError> {
        if let Some(result) = self.route_request(method, params).await {
            return result;
        }
        let mut servers = self.servers_without_roots.lock();
        if method == "roots/list" && !servers.iter().any(|name| name == plugin) {
            servers.push(plugin.to_owned());
        }
        let message = format!("cannot send {method}: it cannot be attributed to one connected client");
        Err(McpError::new(McpError::METHOD_NOT_FOUND, message))
    }

    fn handle_notification(&self, plugin: &str, method: &str, params: Value) {
        let message = ServerMessage { plugin: plugin.to_owned(), method: method.to_owned(), params };
        match self.get_profile().filter(|profile| profile.has_handshake) {
            Some(_) => self.list_sessions().iter().for_each(|session| session.write_notification(&message)),
            None if measure_json(&message.params) > MAX_NOTIFICATION_SIZE => {}
            None => drop(self.notifications.send(Arc::new(message))),
        }
    }
}
