//! The client that made a request, as the receiver of roots, sampling and elicitation requests.

use std::sync::Arc;

use async_trait::async_trait;
use rmcp::model::{
    CancelledNotification, CancelledNotificationParam, ClientCapabilities, CustomRequest, ErrorCode, LoggingLevel,
    RequestId, ServerNotification, ServerRequest,
};
use rmcp::service::{OriginatingRequestId, PeerRequestOptions};
use rmcp::{ErrorData, Peer, RoleServer, ServiceError};
use serde_json::{Value, json};
use tokio::sync::{mpsc, oneshot};

use super::exchange::EventSender;
use super::session::{LOG_METHOD, Session, create_notification, is_logged};
use crate::{McpClient, McpError};

const INVALID_PARAMS: i64 = ErrorCode::INVALID_PARAMS.0 as i64;
const INTERNAL_ERROR: i64 = ErrorCode::INTERNAL_ERROR.0 as i64;

/// A request that reaches a client of 2026-07-28 in an `input_required` result.
pub(super) struct InputRequest {
    pub request: rmcp::model::InputRequest,
    pub responder: oneshot::Sender<Value>,
}

/// How a client receives requests and log messages.
pub(super) enum Channel {
    /// Before 2026-07-28: at any time, and over HTTP on the stream of `request_id`.
    Session { session: Arc<Session>, peer: Peer<RoleServer>, request_id: Option<RequestId> },
    /// From 2026-07-28: requests in a result, and logs only if the request has a `log_level`.
    Results { sender: mpsc::Sender<InputRequest>, log_level: Option<LoggingLevel> },
}

pub(super) struct Caller {
    pub capabilities: ClientCapabilities,
    pub channel: Channel,
    /// The queue of the request's notifications. `None` for direct calls, which leave them to the router.
    pub events: Option<EventSender>,
}

/// Whether a client with `capabilities` can show a form.
pub(super) fn supports_forms(capabilities: &ClientCapabilities) -> bool {
    capabilities.elicitation.as_ref().is_some_and(|elicitation| elicitation.supports_form())
}

impl Caller {
    /// Whether the client declared form elicitation.
    pub fn can_elicit(&self) -> bool {
        supports_forms(&self.capabilities)
    }

    /// Sends `elicitation/create` with `params`, and returns the client's result.
    pub async fn elicit(&self, params: Value) -> Result<Value, ErrorData> {
        self.request("elicitation/create", params).await.map_err(super::convert_server_error)
    }

    async fn request(&self, method: &str, params: Value) -> Result<Value, McpError> {
        match &self.channel {
            Channel::Session { peer, request_id, .. } => send_request(peer, request_id.clone(), method, params).await,
            Channel::Results { sender, .. } => send_input_request(sender, &self.capabilities, method, params).await,
        }
    }
}

#[async_trait]
impl McpClient for Caller {
    async fn handle_request(&self, _plugin: &str, method: &str, params: Value) -> Result<Value, McpError> {
        self.request(method, params).await
    }

    fn handle_notification(&self, _plugin: &str, method: &str, params: Value) {
        let is_forwarded = match &self.channel {
            _ if method != LOG_METHOD => true,
            Channel::Session { session, .. } => session.level.lock().is_none_or(|level| is_logged(&params, level)),
            Channel::Results { log_level, .. } => log_level.is_some_and(|level| is_logged(&params, level)),
        };
        if let Some(events) = self.events.as_ref().filter(|_| is_forwarded) {
            events.send_notification(create_notification(method, params));
        }
    }
}

/// Fails if the request needs a capability that is not in `capabilities`.
fn check_capability(capabilities: &ClientCapabilities, method: &str, params: &Value) -> Result<(), McpError> {
    let is_declared = match method {
        "roots/list" => capabilities.roots.is_some(),
        "sampling/createMessage" => capabilities
            .sampling
            .as_ref()
            .is_some_and(|sampling| sampling.tools.is_some() || params.get("tools").is_none()),
        "elicitation/create" if params["mode"] == "url" => {
            capabilities.elicitation.as_ref().is_some_and(|elicitation| elicitation.supports_url())
        }
        "elicitation/create" => supports_forms(capabilities),
        _ => true,
    };
    let message = || format!("the client did not declare the capability for {method}");
    if is_declared { Ok(()) } else { Err(McpError::new(McpError::METHOD_NOT_FOUND, message())) }
}

/// Tells the client that a request is cancelled, unless it was answered before this is dropped.
struct CancellationGuard(Option<(Peer<RoleServer>, RequestId)>);

impl Drop for CancellationGuard {
    fn drop(&mut self) {
        let (Some((peer, id)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current()) else { return };
        if let Ok(params) = serde_json::from_value::<CancelledNotificationParam>(json!({ "requestId": id })) {
            let notification = ServerNotification::CancelledNotification(CancelledNotification::new(params));
            runtime.spawn(async move { drop(peer.send_notification(notification).await) });
        }
    }
}

/// Sends a request to a client that has made the handshake. Dropping the future cancels the request.
pub(super) async fn send_request(
    peer: &Peer<RoleServer>,
    originating_id: Option<RequestId>,
    method: &str,
    mut params: Value,
) -> Result<Value, McpError> {
    peer.peer_info().map_or(Ok(()), |client| check_capability(&client.capabilities, method, &params))?;
    // rmcp writes `_meta` itself, with a progress token of its own.
    let mut options = PeerRequestOptions::no_options();
    if let Some(Value::Object(meta)) = params.as_object_mut().and_then(|members| members.shift_remove("_meta")) {
        options = options.with_meta(meta.into());
    }
    let mut request = CustomRequest::new(method, Some(params).filter(Value::is_object));
    if let Some(id) = originating_id {
        request.extensions.insert(OriginatingRequestId(id));
    }
    let convert_error = |error| match error {
        ServiceError::McpError(ErrorData { code, message, data, .. }) => {
            McpError { code: code.0.into(), message: message.into_owned(), data }
        }
        cause => McpError::new(INTERNAL_ERROR, format!("the client did not answer {method}: {cause}")),
    };
    let request = ServerRequest::CustomRequest(request);
    let handle = peer.send_cancellable_request(request, options).await.map_err(convert_error)?;
    let mut guard = CancellationGuard(Some((peer.clone(), handle.id.clone())));
    let result = handle.await_response().await;
    guard.0 = None;
    result.map(|result| json!(result)).map_err(convert_error)
}

/// Queues a request for the next `input_required` result, and waits until the client retries with its response.
pub(super) async fn send_input_request(
    sender: &mpsc::Sender<InputRequest>,
    capabilities: &ClientCapabilities,
    method: &str,
    params: Value,
) -> Result<Value, McpError> {
    check_capability(capabilities, method, &params)?;
    let params = if params.is_object() { params } else { json!({}) };
    let request = serde_json::from_value(json!({ "method": method, "params": params })).map_err(|_| {
        McpError::new(INVALID_PARAMS, format!("{method} is not a valid input request of MCP 2026-07-28"))
    })?;
    let (responder, response) = oneshot::channel();
    let _ = sender.send(InputRequest { request, responder }).await;
    response.await.map_err(|_| McpError::new(INTERNAL_ERROR, format!("the client did not answer {method}")))
}
