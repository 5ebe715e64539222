//! Streamable HTTP at `/mcp`: rmcp's service, with a limit on sessions and this server's statuses.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};
use std::time::{Duration, Instant};

use axum::body::{Body, Bytes};
use axum::extract::State;
use axum::http::header::{CONTENT_LENGTH, CONTENT_TYPE};
use axum::http::request::Parts;
use axum::http::{HeaderMap, Method, Request, StatusCode};
use axum::response::{IntoResponse, Response};
use axum::routing::any;
use axum::{Json, Router};
use futures_util::stream::{self, BoxStream};
use futures_util::{StreamExt, TryStreamExt};
use parking_lot::Mutex;
use rmcp::model::{ProtocolVersion, ServerJsonRpcMessage};
use rmcp::transport::streamable_http_server::session::local::LocalSessionManager;
use rmcp::transport::streamable_http_server::session::{SessionId, SessionManager};
use rmcp::transport::{StreamableHttpServerConfig, StreamableHttpService};
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::sync::SetOnce;
use tokio_util::sync::CancellationToken;

use super::batch::split_batch;
use super::handler::Handler;
use super::router::ClientRouter;
use super::session::Session;
use super::transport::{create_parse_error, find_request_id};
use super::verbatim::unwrap_message;
use crate::serve::Directory;
use crate::serve::budget::ByteBudget;
use crate::serve::call_stream::Backlog;
use crate::serve::http::response::apply_retry_after;

const EVENT_STREAM: &str = "text/event-stream";
const MAX_SESSIONS: usize = 1000;
/// A session with no request and no open stream for this long is closed.
const SESSION_IDLE_TIMEOUT: Duration = Duration::from_secs(300);
/// How long a finished request's messages are kept for a client that resumes its stream.
const RESUME_WINDOW: Duration = Duration::from_secs(5);

/// A request extension in which the handler records the `retry_after_ms` of a rejected call.
#[derive(Clone, Default)]
pub(super) struct RetryDelay(pub Arc<OnceLock<u64>>);

struct Endpoint {
    service: StreamableHttpService<Handler, LocalSessionManager>,
    sessions: Arc<LocalSessionManager>,
    /// The time of each session's latest request.
    last_used: Mutex<HashMap<SessionId, Instant>>,
}

/// Builds the route, for use behind the server's guard and body limits. `closing` ends
/// subscriptions, and `ended` ends everything else. Queued progress counts against `unsent`.
pub(in crate::serve) fn build_router(
    directory: Directory,
    unsent: Arc<ByteBudget>,
    closing: CancellationToken,
    ended: CancellationToken,
) -> Router {
    let router = ClientRouter::new(false);
    directory.host().set_mcp_client(Arc::<ClientRouter>::clone(&router));
    let directory = Arc::new(SetOnce::new_with(Some(directory)));
    let create_handler = move || {
        let backlog = Backlog::new(Some(&unsent));
        Ok(Handler::new(Arc::clone(&directory), Arc::clone(&router), Session::default(), backlog, closing.clone()))
    };
    let config = StreamableHttpServerConfig::default()
        .disable_allowed_hosts()
        .with_json_response(true)
        .with_max_request_body_bytes(usize::MAX)
        .with_cancellation_token(ended);
    let mut sessions = LocalSessionManager::default();
    sessions.session_config.keep_alive = Some(SESSION_IDLE_TIMEOUT);
    sessions.session_config.completed_cache_ttl = RESUME_WINDOW;
    let sessions = Arc::new(sessions);
    let service = StreamableHttpService::new(create_handler, Arc::clone(&sessions), config);
    let endpoint = Endpoint { service, sessions, last_used: Mutex::default() };
    Router::new().route("/mcp", any(handle_request)).with_state(Arc::new(endpoint))
}

async fn handle_request(State(endpoint): State<Arc<Endpoint>>, parts: Parts, body: Bytes) -> Response {
    // Clients send the revision in a header only from 2025-06-18, which has no batches.
    let revision = parts.headers.get("mcp-protocol-version");
    let accepts_batches =
        revision.is_none_or(|name| name.as_bytes() < ProtocolVersion::V_2025_06_18.as_str().as_bytes());
    if parts.method == Method::POST
        && accepts_batches
        && body.trim_ascii_start().starts_with(b"[")
        && let Some(messages) = split_batch(&body)
    {
        return match messages {
            Ok(messages) => handle_batch(&endpoint, &parts, messages).await,
            Err(error) => (StatusCode::BAD_REQUEST, Json(ServerJsonRpcMessage::error(error, None))).into_response(),
        };
    }
    handle_message(&endpoint, parts, body).await
}

/// Handles each of `messages` as a request of its own, and merges the responses into one event stream.
async fn handle_batch(endpoint: &Endpoint, parts: &Parts, messages: Vec<&RawValue>) -> Response {
    let mut streams: Vec<BoxStream<'static, Result<Bytes, axum::Error>>> = Vec::new();
    let has_session = get_session_id(&parts.headers).is_some();
    for (index, message) in messages.into_iter().enumerate() {
        let (mut parts, body) = (parts.clone(), Bytes::copy_from_slice(message.get().as_bytes()));
        parts.headers.remove(CONTENT_LENGTH);
        let response = handle_message(endpoint, parts, body.clone()).await;
        let status = response.status();
        if is_event_stream(response.headers()) {
            streams.push(response.into_body().into_data_stream().boxed());
        } else if index == 0 && (status == StatusCode::NOT_FOUND || !has_session) {
            // Without a session, every other message would fail in the same way.
            return response;
        } else if status != StatusCode::ACCEPTED {
            let text = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap_or_default();
            let json: Value = serde_json::from_slice(&text).unwrap_or_else(|_| {
                let error = rmcp::ErrorData::invalid_request(String::from_utf8_lossy(&text).into_owned(), None);
                serde_json::json!(ServerJsonRpcMessage::error(error, find_request_id(&body)))
            });
            streams.push(stream::iter([Ok(Bytes::from(format!("data: {json}\n\n")))]).boxed());
        }
    }
    if streams.is_empty() {
        return StatusCode::ACCEPTED.into_response();
    }
    ([(CONTENT_TYPE, EVENT_STREAM)], Body::from_stream(stream::select_all(streams))).into_response()
}

fn is_event_stream(headers: &HeaderMap) -> bool {
    headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(EVENT_STREAM.as_bytes()))
}

/// Substitutes the result that `event` carries. rmcp sends each event as one chunk with one `data` line.
fn unwrap_event(event: Bytes) -> Bytes {
    let unwrap = || {
        let start = memchr::memmem::find(&event, b"data:")? + "data:".len();
        let end = start + memchr::memchr(b'\n', &event[start..])?;
        Some([&event[..start], b" ".as_slice(), &unwrap_message(&event[start..end])?, &event[end..]].concat())
    };
    unwrap().map_or(event, Bytes::from)
}

/// Substitutes the results that the messages in `response` carry.
async fn unwrap_response(response: Response) -> Response {
    let (mut parts, body) = response.into_parts();
    parts.headers.remove(CONTENT_LENGTH);
    let body = if is_event_stream(&parts.headers) {
        Body::from_stream(body.into_data_stream().map_ok(unwrap_event))
    } else {
        let json = axum::body::to_bytes(body, usize::MAX).await.unwrap_or_default();
        Body::from(unwrap_message(&json).map_or(json, Bytes::from))
    };
    Response::from_parts(parts, body)
}

async fn handle_message(endpoint: &Endpoint, mut parts: Parts, body: Bytes) -> Response {
    let (method, session_id, retry_delay) =
        (parts.method.clone(), get_session_id(&parts.headers), RetryDelay::default());
    parts.extensions.insert(retry_delay.clone());
    let response = endpoint.service.handle(Request::from_parts(parts, Body::from(body.clone()))).await;
    let response = unwrap_response(response.map(Body::new)).await;

    if response.status().is_success() {
        match session_id.or_else(|| get_session_id(response.headers())) {
            Some(id) if method == Method::DELETE => drop(endpoint.last_used.lock().remove(&id)),
            Some(id) => endpoint.record_use(id),
            None => {}
        }
    } else if response.status() == StatusCode::BAD_REQUEST
        && method == Method::POST
        && let Err(cause) = serde_json::from_slice::<Value>(&body)
    {
        // rmcp's own parse error lacks the request's id.
        return (StatusCode::BAD_REQUEST, Json(create_parse_error(&body, &cause))).into_response();
    }
    apply_retry_after(response, retry_delay.0.get().copied())
}

fn get_session_id(headers: &HeaderMap) -> Option<SessionId> {
    headers.get("mcp-session-id")?.to_str().ok().map(SessionId::from)
}

impl Endpoint {
    /// Marks the session `id` as used now, and closes the least recently used one if there are too many.
    fn record_use(&self, id: SessionId) {
        let mut last_used = self.last_used.lock();
        last_used.insert(id, Instant::now());
        if last_used.len() > MAX_SESSIONS
            && let Some(oldest) = last_used.iter().min_by_key(|(_, time)| **time).map(|(id, _)| Arc::clone(id))
        {
            last_used.remove(&oldest);
            let sessions = Arc::clone(&self.sessions);
            tokio::spawn(async move { drop(sessions.close_session(&oldest).await) });
        }
    }
}
