//! JSON-RPC messages, one a line. Unlike rmcp's own transport, it says what is wrong with a bad one.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use rmcp::model::{
    CallToolRequest, ClientJsonRpcMessage, ClientNotification, ClientRequest, GetExtensions, GetMeta,
    InitializeRequestParams, JsonRpcNotification, JsonRpcRequest, RequestId, ServerJsonRpcMessage,
};
use rmcp::transport::Transport;
use rmcp::{ErrorData, RoleServer};
use serde::Deserialize;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

use super::batch::{Batch, split_batch};
use super::direct::DirectCalls;
use super::handler::Handler;
use super::revisions::is_early_revision;
use super::router::ClientProfile;
use super::to_protocol_error;
use super::verbatim::unwrap_message;
use crate::limits::format_size;
use crate::serve::budget::Reservation;
use crate::serve::client_json::Envelope;
use crate::serve::lines::{Line, LineReader, LineWriter, RequestLimiter};
use crate::serve::stdio::Input;

pub(super) struct LineTransport {
    pub reader: LineReader<Input>,
    pub writer: Arc<LineWriter>,
    pub limiter: RequestLimiter,
    pub direct_calls: Arc<DirectCalls>,
    /// Cancelled when the input ends.
    pub closing: CancellationToken,
    pub handler: Arc<Handler>,
    /// The messages of a batch that rmcp has not received yet.
    pub queued_messages: VecDeque<Box<ClientJsonRpcMessage>>,
    pub batches: Vec<Batch>,
}

enum Parsed {
    Message(Box<ClientJsonRpcMessage>),
    /// The error response to send.
    Rejected(Box<ServerJsonRpcMessage>),
    /// A malformed notification, a batch, or a call that [`DirectCalls`] has started.
    Ignored,
}

impl Parsed {
    fn reject(error: ErrorData, id: Option<RequestId>) -> Self {
        Self::Rejected(Box::new(ServerJsonRpcMessage::error(error, id)))
    }
}

impl LineTransport {
    fn handle_line(&mut self, line: &[u8]) -> Parsed {
        if line.trim_ascii_start().starts_with(b"[")
            && self.accepts_batches()
            && let Some(messages) = split_batch(line)
        {
            return messages.map_or_else(|error| Parsed::reject(error, None), |messages| self.start_batch(&messages));
        }
        let admission = match self.limiter.admit(line) {
            Ok(reservation) => match self.direct_calls.try_start(line, reservation) {
                Ok(()) => return Parsed::Ignored,
                Err(reservation) => Ok(reservation),
            },
            Err(error) => Err(error),
        };
        Self::admit_message(parse_message(line), admission)
    }

    fn accepts_batches(&self) -> bool {
        self.handler.router.get_profile().is_some_and(|client| is_early_revision(&client.revision))
    }

    fn start_batch(&mut self, messages: &[&RawValue]) -> Parsed {
        let mut batch = Batch::default();
        for json in messages.iter().map(|message| message.get().as_bytes()) {
            match Self::admit_message(parse_message(json), self.limiter.admit(json)) {
                Parsed::Message(message) => {
                    if let ClientJsonRpcMessage::Request(request) = &*message {
                        batch.unanswered.insert(request.id.clone());
                    }
                    self.queued_messages.push_back(message);
                }
                Parsed::Rejected(response) => batch.add_response(encode_message(&response), &self.writer),
                Parsed::Ignored => {}
            }
        }
        if !batch.write_if_complete(&self.writer) {
            self.batches.push(batch);
        }
        Parsed::Ignored
    }

    /// Ends the request `id` of a batch, with `response` unless it was cancelled. Returns false if it is in no batch.
    fn finish_batch_request(&mut self, id: &RequestId, response: Option<&ServerJsonRpcMessage>) -> bool {
        let Some(index) = self.batches.iter_mut().position(|batch| batch.unanswered.remove(id)) else { return false };
        if let Some(response) = response {
            self.batches[index].add_response(encode_message(response), &self.writer);
        }
        if self.batches[index].write_if_complete(&self.writer) {
            self.batches.swap_remove(index);
        }
        true
    }

    /// Notes what `message` says of the client or cancels, and returns it.
    fn inspect_message(&mut self, message: ClientJsonRpcMessage) -> ClientJsonRpcMessage {
        if let Some(id) = get_cancelled_id(&message) {
            self.direct_calls.cancel(id);
            self.finish_batch_request(id, None);
        }
        // A client may try `server/discover`, and then make the handshake after all.
        let router = &self.handler.router;
        if let ClientJsonRpcMessage::Request(JsonRpcRequest { request, .. }) = &message {
            if let ClientRequest::InitializeRequest(initialize) = request {
                let InitializeRequestParams { capabilities, protocol_version: revision, .. } =
                    initialize.params.clone();
                router.set_profile(ClientProfile { capabilities, revision, has_handshake: true });
            } else if !router.has_profile.initialized()
                && let (Some(capabilities), Some(revision)) =
                    (request.get_meta().client_capabilities(), request.get_meta().protocol_version())
            {
                router.set_profile(ClientProfile { capabilities, revision, has_handshake: false });
            }
        }
        message
    }

    fn admit_message(mut parsed: Parsed, admission: crate::Result<Reservation>) -> Parsed {
        if let Parsed::Message(message) = &mut parsed
            && let ClientJsonRpcMessage::Request(JsonRpcRequest { id, request, .. }) = &mut **message
        {
            match admission {
                // rmcp moves extensions into the request's context, which the handler drops when it returns.
                Ok(reservation) => drop(request.extensions_mut().insert(Arc::new(reservation))),
                Err(error) => return Parsed::reject(to_protocol_error(error), Some(id.clone())),
            }
        }
        parsed
    }
}

fn encode_message(message: &ServerJsonRpcMessage) -> Vec<u8> {
    let json = serde_json::to_vec(message).unwrap_or_default();
    unwrap_message(&json).unwrap_or(json)
}

fn parse_message(line: &[u8]) -> Parsed {
    // Nearly every message is a call, and the general parser tries each other method first.
    if let Ok(JsonRpcRequest { id, request, .. }) = serde_json::from_slice::<JsonRpcRequest<CallToolRequest>>(line) {
        return Parsed::Message(Box::new(ClientJsonRpcMessage::request(ClientRequest::CallToolRequest(request), id)));
    }
    if let Ok(message) = serde_json::from_slice::<Box<ClientJsonRpcMessage>>(line) {
        return check_handshake(&message).unwrap_or(Parsed::Message(message));
    }
    let value: Value = match serde_json::from_slice(line) {
        Ok(value) => value,
        Err(cause) => return Parsed::Rejected(Box::new(create_parse_error(line, &cause))),
    };
    let id = RequestId::deserialize(&value["id"]).ok();
    let cause = match (&value["method"], value.get("id")) {
        _ if !value.is_object() => "a message must be one JSON object",
        _ if value["jsonrpc"] != "2.0" => "`jsonrpc` must be \"2.0\"",
        (Value::String(_), None) => return Parsed::Ignored,
        (Value::String(_), _) if id.is_none() => "`id` must be a string or an integer",
        (Value::String(_), _) => "`params` and its `_meta` must be objects",
        _ => "`method` must be a string",
    };
    Parsed::reject(ErrorData::invalid_request(cause, None), id)
}

/// rmcp would take it for a request of 2026-07-28, and complain of its `_meta`.
fn check_handshake(message: &ClientJsonRpcMessage) -> Option<Parsed> {
    let ClientJsonRpcMessage::Request(JsonRpcRequest { id, request: ClientRequest::CustomRequest(request), .. }) =
        message
    else {
        return None;
    };
    let params = (request.method == "initialize").then(|| request.params.clone().unwrap_or_default())?;
    let cause = InitializeRequestParams::deserialize(params).err()?;
    Some(Parsed::reject(
        ErrorData::invalid_params(format!("invalid parameters for initialize: {cause}"), None),
        Some(id.clone()),
    ))
}

fn get_cancelled_id(message: &ClientJsonRpcMessage) -> Option<&RequestId> {
    let ClientJsonRpcMessage::Notification(JsonRpcNotification { notification, .. }) = message else { return None };
    let ClientNotification::CancelledNotification(cancelled) = notification else { return None };
    cancelled.params.request_id.as_ref()
}

/// Returns the id of a message that cannot be parsed whole.
pub(super) fn find_request_id(json: &[u8]) -> Option<RequestId> {
    RequestId::deserialize(Envelope::scan(json).id?).ok()
}

/// Creates the response to `json`, which is malformed or nested too deeply.
pub(super) fn create_parse_error(json: &[u8], cause: &serde_json::Error) -> ServerJsonRpcMessage {
    let error = ErrorData::parse_error(format!("the message is not JSON: {cause}"), None);
    ServerJsonRpcMessage::error(error, find_request_id(json))
}

/// rmcp drops the transport without reading to the end of the input if the handshake fails.
impl Drop for LineTransport {
    fn drop(&mut self) {
        self.closing.cancel();
    }
}

impl Transport<RoleServer> for LineTransport {
    type Error = io::Error;

    fn send(&mut self, message: ServerJsonRpcMessage) -> impl Future<Output = io::Result<()>> + Send + 'static {
        let writer = Arc::clone(&self.writer);
        let id = match &message {
            ServerJsonRpcMessage::Response(response) => Some(&response.id),
            ServerJsonRpcMessage::Error(error) => error.id.as_ref(),
            _ => None,
        };
        let is_batched = id.is_some_and(|id| self.finish_batch_request(id, Some(&message)));
        async move {
            if matches!(message, ServerJsonRpcMessage::Notification(_)) {
                writer.queued.wait_for_capacity().await;
            }
            if !is_batched {
                writer.send_json(encode_message(&message));
            }
            Ok(())
        }
    }

    async fn receive(&mut self) -> Option<ClientJsonRpcMessage> {
        loop {
            if let Some(message) = self.queued_messages.pop_front() {
                return Some(self.inspect_message(*message));
            }
            self.writer.backlog.total.wait_for_capacity().await;
            let parsed = match self.reader.read_line().await {
                Some(Line::Complete(line)) => self.handle_line(&line),
                Some(Line::Truncated(start)) => {
                    let limit = format_size(self.reader.max_length());
                    let cause = format!("the message is larger than {limit}; see --max-message");
                    Parsed::reject(ErrorData::invalid_request(cause, None), find_request_id(&start))
                }
                None => {
                    self.closing.cancel();
                    return None;
                }
            };
            match parsed {
                Parsed::Message(message) => return Some(self.inspect_message(*message)),
                Parsed::Rejected(response) => self.writer.send(&response),
                Parsed::Ignored => {}
            }
        }
    }

    /// The writer stays open for the calls that [`DirectCalls`] is still running.
    async fn close(&mut self) -> io::Result<()> {
        Ok(())
    }
}
