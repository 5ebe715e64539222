//! The supervisor's requests to a server, each from its body to the frame of its reply.

use std::collections::HashMap;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use serde::Serialize;
use serde_json::value::RawValue;
use serde_json::{Value, json};
use tokio::sync::oneshot;
use tokio::time::Instant;
use tokio_util::task::AbortOnDropHandle;

use super::client::McpContext;
use super::connection::{Connection, Params, create_malformed_error, create_params};
use super::lists::ListReader;
use super::pipes::{FLOOD_FACTOR, parse_bounded};
use crate::error::{Error, ErrorCode, Result};
use crate::host::runtime::{OnProgress, PendingReply};
use crate::limits::format_size;
use crate::protocol::mcp::{CALL_METHOD, ResultView};
use crate::protocol::output::{RawOutput, create_null};
use crate::transport::body::{self, Body};
use crate::transport::frame::{Frame, Kind};

struct Usage {
    last_id: u32,
    /// Dropping a sender cancels its request.
    running: HashMap<u32, Option<oneshot::Sender<()>>>,
    idle_since: Instant,
}

pub(super) struct Requests {
    connection: Arc<Connection>,
    lists: Arc<ListReader>,
    message_size: usize,
    usage: Mutex<Usage>,
    /// The open `subscriptions/listen` request to a stateless server.
    listener: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Requests {
    pub fn new(connection: Arc<Connection>, lists: Arc<ListReader>, message_size: usize) -> Self {
        let usage = Mutex::new(Usage { last_id: 0, running: HashMap::new(), idle_since: Instant::now() });
        Self { connection, lists, message_size, usage, listener: Mutex::default() }
    }

    pub fn mark_started(&self) {
        self.usage.lock().idle_since = Instant::now();
    }

    /// Whether there has been a request, and since when none has been running.
    pub fn get_usage(&self) -> (bool, Instant) {
        let usage = self.usage.lock();
        (usage.last_id > 0, if usage.running.is_empty() { usage.idle_since } else { Instant::now() })
    }

    pub fn start(
        self: &Arc<Self>,
        method: &str,
        body: &dyn Body,
        on_progress: Option<OnProgress>,
        mut context: McpContext,
    ) -> Result<PendingReply> {
        let params = self.parse_params(body)?;
        let ((reply, receiver), (cancellation, cancelled)) = (oneshot::channel(), oneshot::channel());
        let id = {
            let mut usage = self.usage.lock();
            let id = usage.last_id.checked_add(1).unwrap_or(1);
            usage.last_id = id;
            usage.running.insert(id, Some(cancellation));
            id
        };
        context.meta.shift_remove("progressToken");
        context.meta.extend(on_progress.is_some().then(|| ("progressToken".to_owned(), id.into())));
        self.connection.router.add_call(id, &context, on_progress, self.message_size.saturating_mul(FLOOD_FACTOR));
        let (requests, method) = (Arc::clone(self), method.to_owned());
        self.connection.executor.spawn(async move {
            let result = tokio::select! {
                biased;
                _ = cancelled => None,
                result = requests.send(&method, params, &context) => Some(result),
            };
            requests.connection.router.remove_call(id);
            let result = match result {
                Some(result) => result,
                None => Err(requests.confirm_cancellation().await),
            };
            let mut usage = requests.usage.lock();
            usage.running.remove(&id);
            usage.idle_since = Instant::now();
            drop(usage);
            let _ = reply.send(match result {
                Ok(output) => create_frame(Kind::Reply, &output),
                Err(error) => create_frame(Kind::Failure, &error),
            });
        });
        Ok(PendingReply { id, receiver })
    }

    pub fn cancel(&self, id: u32) {
        if let Some(cancellation) = self.usage.lock().running.get_mut(&id) {
            cancellation.take();
        }
    }

    fn parse_params(&self, body: &dyn Body) -> Result<Params> {
        let (mut json, mut texts) = (Vec::new(), Vec::new());
        body.write(&mut json, &mut texts);
        let texts = texts.into_iter().map(|text| Bytes::copy_from_slice(text.as_bytes())).collect();
        let frame = Frame { kind: Kind::Request, id: 0, method: Bytes::new(), json: json.into(), texts };
        if frame.size() > self.message_size {
            let (size, limit) = (format_size(frame.size()), format_size(self.message_size));
            let message = format!("the input is {size}, over the limit of {limit}");
            return Err(Error::new(ErrorCode::LimitExceeded, message).with_help("raise it with --max-message"));
        }
        let params = body::to_json_text(&frame).and_then(|json| serde_json::from_slice::<Option<Params>>(&json));
        let mut params = params
            .map_err(|cause| Error::new(ErrorCode::InvalidInput, format!("the parameters are not an object: {cause}")))?
            .unwrap_or_default();
        if let Some(arguments) = params.get_mut("arguments").filter(|arguments| arguments.get() == "null") {
            *arguments = RawValue::from_string("{}".to_owned()).expect("it is JSON");
        }
        Ok(params)
    }

    /// A server does not answer a cancelled request. Any answer to a ping shows that the request has not blocked it.
    async fn confirm_cancellation(&self) -> Error {
        // The notification of the cancellation is sent by a task, which goes first.
        tokio::task::yield_now().await;
        let _ = self.connection.request_value("ping", &Value::Null).await;
        Error::new(ErrorCode::Cancelled, "the request was cancelled")
    }

    async fn send(&self, method: &str, params: Params, context: &McpContext) -> Result<RawOutput> {
        self.connection.router.roots.wait_for_roots(&self.connection).await;
        let get_text = |key: &str| params.get(key).and_then(|json| serde_json::from_str::<String>(json.get()).ok());
        let state_change = match method {
            "resources/subscribe" | "resources/unsubscribe" => get_text("uri"),
            "logging/setLevel" => get_text("level"),
            _ => None,
        };
        let json = match state_change.is_some() && self.connection.is_stateless() {
            true => "{}".to_owned(),
            false => self.connection.request(method, params, context).await?,
        };
        if let Some(argument) = state_change {
            self.record_client_state(method, argument);
        }
        self.lists.wait_for_changes().await;
        if method == CALL_METHOD {
            return convert_tool_result(json);
        }
        let value = RawValue::from_string(json).map_err(|cause| create_malformed_error(method, cause))?;
        Ok(RawOutput { value, text: None, content: Vec::new() })
    }

    fn record_client_state(&self, method: &str, argument: String) {
        let mut state = self.connection.client_state.lock();
        match method {
            "resources/subscribe" => drop(state.subscriptions.insert(argument)),
            "resources/unsubscribe" => drop(state.subscriptions.remove(&argument)),
            _ => return state.log_level = Some(argument.into()),
        }
        drop(state);
        if self.connection.is_stateless() {
            self.listen_for_changes();
        }
    }

    /// Asks a stateless server for the notifications that others send unasked, and ends the previous such request.
    pub fn listen_for_changes(&self) {
        let connection = Arc::clone(&self.connection);
        let params = create_params(&json!({ "notifications": {
            "toolsListChanged": true,
            "promptsListChanged": true,
            "resourcesListChanged": true,
            "resourceSubscriptions": connection.client_state.lock().subscriptions,
        } }));
        let task = self.connection.executor.spawn(async move {
            let _ = connection.request("subscriptions/listen", params, &McpContext::default()).await;
        });
        *self.listener.lock() = Some(AbortOnDropHandle::new(task));
    }
}

fn convert_tool_result(json: String) -> Result<RawOutput> {
    let malformed = |cause| create_malformed_error(CALL_METHOD, cause);
    let ResultView { text, content, is_error } = ResultView::parse(&json).map_err(malformed)?;
    if is_error {
        return Err(Error::new(ErrorCode::PluginError, text).with_value(parse_bounded(&json).map_err(malformed)?));
    }
    Ok(RawOutput { value: RawValue::from_string(json).map_err(malformed)?, text: Some(text), content })
}

fn create_frame(kind: Kind, body: &impl Serialize) -> Frame {
    let json = serde_json::to_vec(body).expect("it is JSON").into();
    Frame { kind, id: 0, method: Bytes::new(), json, texts: Vec::new() }
}

pub(super) fn create_immediate_reply() -> PendingReply {
    let (reply, receiver) = oneshot::channel();
    let _ = reply.send(create_frame(Kind::Reply, &create_null()));
    PendingReply { id: 0, receiver }
}
