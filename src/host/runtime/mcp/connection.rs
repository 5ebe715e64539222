//! rmcp's client for one server process: the handshake, and requests in both directions.

use std::io;
use std::sync::{Arc, OnceLock};

use indexmap::IndexMap;
use parking_lot::Mutex;
use rmcp::model::{
    CancelledNotification, ClientConfig, ClientNotification, ClientRequest, ClientResult, CustomNotification,
    CustomRequest, CustomResult, ErrorData, Implementation, ProtocolVersion, RequestId, ServerNotification,
    ServerRequest, ServerResult,
};
use rmcp::service::{
    NotificationContext, Peer, PeerRequestOptions, RequestContext, RoleClient, Service, ServiceError, serve_directly,
};
use serde::{Deserialize, Serialize};
use serde_json::value::{RawValue, to_raw_value};
use serde_json::{Value, json};
use tokio::net::unix::pipe;
use tokio::runtime::Handle;

use super::client::{ClientState, McpContext};
use super::pipes::{Outbox, PipeTransport, parse_bounded};
use super::router::Router;
use crate::error::{Error, ErrorCode, Result};
use crate::host::runtime::cell::Cell;
use crate::host::runtime::template::StdioPipes;
use crate::host::runtime::{GRACE_PERIOD, PluginRuntime};
use crate::json::Object;
use crate::protocol::VERSION;
use crate::protocol::mcp::{McpCatalog, McpError};

const CLIENT_NAME: &str = "plugcell";
/// The prefix of the `_meta` members that replace the handshake from revision 2026-07-28 on.
const META_PREFIX: &str = "io.modelcontextprotocol/";
/// How often a server may answer one request by asking for input.
const MAX_INPUT_ROUNDS: usize = 16;

/// The members of a request's parameters, each as JSON text.
pub(super) type Params = IndexMap<String, Box<RawValue>>;

pub(super) fn create_params(value: &Value) -> Params {
    value.as_object().into_iter().flatten().map(|(key, member)| (key.clone(), to_json_text(member))).collect()
}

fn to_json_text(value: &impl Serialize) -> Box<RawValue> {
    to_raw_value(value).expect("it is JSON")
}

/// Answers the server's requests. The transport has already routed its notifications.
struct RequestHandler(Arc<Router>);

impl Service<RoleClient> for RequestHandler {
    async fn handle_request(
        &self,
        request: ServerRequest,
        context: RequestContext<RoleClient>,
    ) -> Result<ClientResult, ErrorData> {
        let ServerRequest::CustomRequest(CustomRequest { method, params, .. }) = request else {
            return Err(ErrorData::internal_error("the transport passes only custom requests", None));
        };
        match context.ct.run_until_cancelled(self.0.answer_request(None, &method, params.unwrap_or_default())).await {
            Some(Ok(result)) => Ok(ClientResult::CustomResult(CustomResult(result))),
            Some(Err(McpError { code, message, data })) => {
                Err(ErrorData::new(rmcp::model::ErrorCode(code as i32), message, data))
            }
            None => Err(ErrorData::internal_error("the request was cancelled", None)),
        }
    }

    async fn handle_notification(
        &self,
        _: ServerNotification,
        _: NotificationContext<RoleClient>,
    ) -> Result<(), ErrorData> {
        Ok(())
    }

    fn get_info(&self) -> ClientConfig {
        ClientConfig::new(Default::default(), Implementation::new(CLIENT_NAME, VERSION))
    }
}

/// A request without its response yet. Dropped so, it tells the server that it is cancelled.
struct Outstanding<'a> {
    connection: &'a Connection,
    id: Option<RequestId>,
}

impl Drop for Outstanding<'_> {
    fn drop(&mut self) {
        if let Some(params) = self.id.take().and_then(|id| serde_json::from_value(json!({ "requestId": id })).ok()) {
            self.connection.post(ClientNotification::CancelledNotification(CancelledNotification::new(params)));
        }
    }
}

/// The members of a result by which a stateless server asks for input, and to be sent the request again.
#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct InputRequest {
    result_type: String,
    #[serde(default)]
    input_requests: Object,
    request_state: Option<Value>,
}

pub(super) struct Connection {
    peer: Peer<RoleClient>,
    outbox: Arc<Outbox>,
    cell: Arc<Cell>,
    pub router: Arc<Router>,
    pub client_state: Arc<Mutex<ClientState>>,
    /// What each request's `_meta` contains, if the server's revision has no handshake.
    stateless_meta: OnceLock<Object>,
    pub executor: Handle,
}

impl Connection {
    pub fn open(
        cell: Arc<Cell>,
        StdioPipes { stdin, stdout }: StdioPipes,
        router: Arc<Router>,
        client_state: Arc<Mutex<ClientState>>,
    ) -> io::Result<Self> {
        let outbox = Arc::new(Outbox::start(pipe::Sender::from_owned_fd(stdin)?, cell.limits.message_size));
        let stdout = pipe::Receiver::from_owned_fd(stdout)?;
        let transport = PipeTransport::new(stdout, Arc::clone(&outbox), Arc::clone(&router), Arc::clone(&cell));
        let service = serve_directly(RequestHandler(Arc::clone(&router)), transport, None);
        let (peer, watched, name) = (service.peer().clone(), Arc::clone(&cell), router.logger.get_name());
        tokio::spawn(async move {
            // The pipe can still contain the last responses of a process that has ended.
            let end_of_output = async {
                watched.wait().await;
                tokio::time::sleep(GRACE_PERIOD).await;
            };
            tokio::select! {
                _ = service.waiting() => {}
                () = end_of_output => {}
            }
            if tokio::time::timeout(GRACE_PERIOD * 2, watched.wait()).await.is_err() {
                watched.stop(Error::new(ErrorCode::Crashed, format!("plugin \"{name}\" closed its standard output")));
            }
        });
        let (stateless_meta, executor) = (OnceLock::new(), Handle::current());
        Ok(Self { peer, outbox, cell, router, client_state, stateless_meta, executor })
    }

    pub fn is_stateless(&self) -> bool {
        self.stateless_meta.get().is_some()
    }

    /// Returns a catalog with empty lists. Nearly every server has `initialize`, so that is tried first.
    pub async fn shake_hands(&self, capabilities: Value) -> Result<McpCatalog> {
        let client_info = json!({ "name": CLIENT_NAME, "version": VERSION });
        let params = json!({
            "protocolVersion": ProtocolVersion::V_2025_11_25,
            "capabilities": capabilities,
            "clientInfo": client_info,
        });
        let refusal = match self.request_value("initialize", &params).await {
            Ok(result) => {
                if capabilities.get("roots").is_some() {
                    self.router.roots.enable();
                }
                self.send_notification(create_notification("notifications/initialized", Value::Null)).await;
                return Ok(describe_server(&result["protocolVersion"], &result["serverInfo"], &result));
            }
            Err(error) if McpError::from_error(&error).is_some() => error,
            Err(error) => return Err(error),
        };
        let version = json!(ProtocolVersion::V_2026_07_28);
        let members =
            [("protocolVersion", version.clone()), ("clientInfo", client_info), ("clientCapabilities", capabilities)];
        let _ = self
            .stateless_meta
            .set(members.into_iter().map(|(key, value)| (format!("{META_PREFIX}{key}"), value)).collect());
        let result = self.request_value("server/discover", &Value::Null).await.map_err(|_| refusal)?;
        let server_info = result.get("serverInfo").unwrap_or(&result["_meta"][format!("{META_PREFIX}serverInfo")]);
        Ok(describe_server(&version, server_info, &result))
    }

    /// Sends a request of the host's own, and parses its result.
    pub async fn request_value(&self, method: &str, params: &Value) -> Result<Value> {
        let json = self.request(method, create_params(params), &McpContext::default()).await?;
        parse_bounded(&json).map_err(|cause| create_malformed_error(method, cause))
    }

    /// Returns the result as JSON text. Dropping the future cancels the request.
    pub async fn request(&self, method: &str, mut params: Params, context: &McpContext) -> Result<String> {
        let mut meta = context.meta.clone();
        if let Some(stateless_meta) = self.stateless_meta.get() {
            meta.extend(stateless_meta.clone());
            meta.extend(
                self.client_state.lock().log_level.clone().map(|level| (format!("{META_PREFIX}logLevel"), level)),
            );
        }
        if !meta.is_empty() {
            params.insert("_meta".to_owned(), to_json_text(&meta));
        }
        for _ in 0..MAX_INPUT_ROUNDS {
            let json = self.exchange(method, &params).await?;
            let input = self.is_stateless().then(|| parse_bounded::<InputRequest>(&json).ok()).flatten();
            let Some(input) = input.filter(|input| input.result_type == "input_required") else { return Ok(json) };
            let mut responses = Object::new();
            for (key, request) in input.input_requests {
                let (method, params) = (request["method"].as_str().unwrap_or_default(), request.get("params").cloned());
                let answer = self.router.answer_request(context.client.clone(), method, params.unwrap_or(json!({})));
                responses.insert(key, answer.await?);
            }
            params.insert("inputResponses".to_owned(), to_json_text(&responses));
            params.shift_remove("requestState");
            params.extend(input.request_state.map(|state| ("requestState".to_owned(), to_json_text(&state))));
        }
        let message = format!("the server asked for input more than {MAX_INPUT_ROUNDS} times in one {method}");
        Err(Error::new(ErrorCode::LimitExceeded, message))
    }

    async fn exchange(&self, method: &str, params: &Params) -> Result<String> {
        // JSON text from a caller may span lines, and a line break in it is never inside a string.
        let mut json = serde_json::to_string(params).expect("it is JSON");
        if memchr::memchr2(b'\n', b'\r', json.as_bytes()).is_some() {
            json = json.replace(['\n', '\r'], " ");
        }
        let request = ClientRequest::CustomRequest(CustomRequest::new(method, Some(Value::String(json))));
        let response = match self.peer.send_cancellable_request(request, PeerRequestOptions::no_options()).await {
            Ok(handle) => {
                // The protocol forbids cancelling the handshake.
                let id = (method != "initialize").then(|| handle.id.clone());
                let mut outstanding = Outstanding { connection: self, id };
                let response = handle.await_response().await;
                outstanding.id = None;
                response
            }
            Err(error) => Err(error),
        };
        // A denial that preceded the response is on the cell's socket, which may not have been read yet.
        self.cell.channel.read_available();
        match response {
            Ok(ServerResult::CustomResult(CustomResult(Value::String(json)))) => Ok(json),
            Ok(_) => Err(create_malformed_error(method, "it is not JSON text")),
            Err(ServiceError::McpError(ErrorData { code, message, data, .. })) => {
                Err(McpError { code: code.0.into(), message: message.into_owned(), data }.into())
            }
            Err(ServiceError::TransportSend(cause)) if self.cell.is_alive() => {
                let message = format!("cannot write to plugin \"{}\": {}", self.router.logger.get_name(), cause.error);
                Err(Error::new(ErrorCode::Unavailable, message))
            }
            Err(_) => Err(self.cell.wait().await),
        }
    }

    async fn send_notification(&self, notification: ClientNotification) {
        let _ = self.peer.send_notification(notification).await;
    }

    /// Sends a notification without waiting.
    pub fn post(&self, notification: ClientNotification) {
        let peer = self.peer.clone();
        self.executor.spawn(async move { peer.send_notification(notification).await });
    }

    pub fn close_stdin(&self) {
        self.outbox.close();
    }
}

pub(super) fn create_notification(method: &str, params: Value) -> ClientNotification {
    ClientNotification::CustomNotification(CustomNotification::new(method, Some(params).filter(Value::is_object)))
}

pub(super) fn create_malformed_error(method: &str, cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::PluginError, format!("the server's result of {method} cannot be read: {cause}"))
}

fn describe_server(version: &Value, server_info: &Value, result: &Value) -> McpCatalog {
    McpCatalog {
        protocol_version: version.as_str().unwrap_or_default().to_owned(),
        server_info: server_info.clone(),
        capabilities: Some(&result["capabilities"]).filter(|value| value.is_object()).cloned().unwrap_or(json!({})),
        instructions: result["instructions"].as_str().map(str::to_owned),
        ..McpCatalog::default()
    }
}
