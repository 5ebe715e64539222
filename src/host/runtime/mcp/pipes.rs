//! rmcp's transport over a server's standard input and output. All that arrives on it is untrusted.
//!
//! rmcp's own would parse each message into its model, which drops unknown members and rewrites numbers. Here the
//! parameters of a request to the server, and its result, pass through rmcp as a string of JSON text.

use std::io;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use rmcp::model::{
    CancelledNotification, ClientRequest, CustomRequest, CustomResult, ErrorData, JsonRpcMessage, JsonRpcRequest,
    RequestId, ServerNotification, ServerRequest, ServerResult,
};
use rmcp::service::{RoleClient, RxJsonRpcMessage, TxJsonRpcMessage};
use rmcp::transport::Transport;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use serde_json::value::RawValue;
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio::sync::{Semaphore, mpsc};

use super::roots::ROOTS_METHOD;
use super::router::Router;
use crate::error::{Error, ErrorCode};
use crate::host::runtime::PluginRuntime;
use crate::host::runtime::cell::Cell;
use crate::json::replace_lone_surrogates;
use crate::limits::format_size;
use crate::protocol::log::Level;
use crate::transport::body::check_value_count;

/// A server may leave this many of the largest messages unread, or send that much progress in one call.
pub(super) const FLOOD_FACTOR: usize = 4;
/// How many of a server's requests are answered at once. Together they have at most the size of one message.
const MAX_RUNNING_REQUESTS: usize = 64;
const READ_BUFFER_SIZE: usize = 64 << 10;
/// Bytes that are logged of a line that is not a message.
const MAX_LOGGED_LINE: usize = 1 << 20;

/// The writing end of a server's standard input.
pub(super) struct Outbox {
    /// `None` closes the pipe.
    lines: mpsc::UnboundedSender<Option<String>>,
    unsent_size: Arc<AtomicUsize>,
    max_unsent_size: usize,
}

impl Outbox {
    pub fn start(mut stdin: pipe::Sender, message_size: usize) -> Self {
        let (lines, mut queue) = mpsc::unbounded_channel::<Option<String>>();
        let unsent_size = Arc::<AtomicUsize>::default();
        let remaining_size = Arc::clone(&unsent_size);
        tokio::spawn(async move {
            while let Some(Some(line)) = queue.recv().await {
                // A server that has gone is noticed by reading, after its last messages.
                let _ = stdin.write_all(line.as_bytes()).await;
                remaining_size.fetch_sub(line.len(), Relaxed);
            }
        });
        Self { lines, unsent_size, max_unsent_size: message_size.saturating_mul(FLOOD_FACTOR) }
    }

    fn push_line(&self, mut line: String) -> io::Result<()> {
        if self.unsent_size.load(Relaxed) > self.max_unsent_size {
            return Err(io::Error::other(format!("it has not read the last {}", format_size(self.max_unsent_size))));
        }
        line.push('\n');
        self.unsent_size.fetch_add(line.len(), Relaxed);
        self.lines.send(Some(line)).map_err(|_| io::ErrorKind::BrokenPipe.into())
    }

    /// Closes the pipe after the lines that are queued.
    pub fn close(&self) {
        let _ = self.lines.send(None);
    }
}

#[derive(Deserialize)]
struct Envelope<'a> {
    jsonrpc: String,
    id: Option<RequestId>,
    method: Option<String>,
    #[serde(borrow)]
    params: Option<&'a RawValue>,
    #[serde(borrow)]
    result: Option<&'a RawValue>,
    #[serde(borrow)]
    error: Option<&'a RawValue>,
}

pub(super) fn parse_bounded<T: DeserializeOwned>(json: &str) -> serde_json::Result<T> {
    check_value_count(json.as_bytes()).and_then(|()| serde_json::from_str(json))
}

pub(super) struct PipeTransport {
    stdout: BufReader<pipe::Receiver>,
    /// The part of the next line that has been read.
    line: Vec<u8>,
    outbox: Arc<Outbox>,
    router: Arc<Router>,
    cell: Arc<Cell>,
    message_size: usize,
    request_slots: Arc<Semaphore>,
}

impl PipeTransport {
    pub fn new(stdout: pipe::Receiver, outbox: Arc<Outbox>, router: Arc<Router>, cell: Arc<Cell>) -> Self {
        Self {
            stdout: BufReader::with_capacity(READ_BUFFER_SIZE, stdout),
            line: Vec::new(),
            outbox,
            router,
            message_size: cell.limits.message_size,
            cell,
            request_slots: Arc::new(Semaphore::new(MAX_RUNNING_REQUESTS)),
        }
    }

    /// Cancelling this loses no bytes. Returns `None` at the end of the stream, or once the server has been stopped.
    async fn read_line(&mut self) -> Option<Vec<u8>> {
        loop {
            let available = self.stdout.fill_buf().await.ok().filter(|bytes| !bytes.is_empty())?;
            let end = memchr::memchr(b'\n', available);
            let length = end.unwrap_or(available.len());
            if self.line.len() + length > self.message_size {
                let (name, limit) = (self.router.logger.get_name(), format_size(self.message_size));
                let message = format!("plugin \"{name}\" was stopped: it sent a message over the limit of {limit}");
                self.cell.stop(Error::new(ErrorCode::LimitExceeded, message).with_help("raise it with --max-message"));
                return None;
            }
            self.line.extend_from_slice(&available[..length]);
            self.stdout.consume(length + usize::from(end.is_some()));
            if end.is_some() {
                return Some(std::mem::take(&mut self.line));
            }
        }
    }

    /// Returns the message in `line` if it is rmcp's to handle.
    fn decode_line(&self, line: &[u8]) -> Option<RxJsonRpcMessage<RoleClient>> {
        let line = replace_lone_surrogates(line);
        let text = String::from_utf8_lossy(&line);
        let envelope = serde_json::from_str::<Envelope>(&text).ok().filter(|envelope| envelope.jsonrpc == "2.0");
        let Some(Envelope { id, method, params, result, error, .. }) = envelope else {
            let (logger, text) = (&self.router.logger, &text[..text.floor_char_boundary(MAX_LOGGED_LINE)]);
            if !text.trim().is_empty() && logger.admit_record(text.len()) {
                logger.write(Level::Output, text.to_owned(), None);
            }
            return None;
        };
        let Some(method) = method else {
            return Some(match error {
                Some(error) => JsonRpcMessage::error(parse_error(error), id),
                None => {
                    let json = Value::String(result.map_or("{}", RawValue::get).to_owned());
                    JsonRpcMessage::response(ServerResult::CustomResult(CustomResult(json)), id?)
                }
            });
        };
        let params = params.map_or("{}", RawValue::get);
        match id {
            Some(id) => self.admit_request(id, method, params),
            None if method == "notifications/cancelled" => {
                let cancelled = CancelledNotification::new(parse_bounded(params).ok()?);
                Some(JsonRpcMessage::notification(ServerNotification::CancelledNotification(cancelled)))
            }
            None => {
                self.router.route_notification(&method, parse_bounded(params).ok()?, text.len());
                None
            }
        }
    }

    fn admit_request(&self, id: RequestId, method: String, params: &str) -> Option<RxJsonRpcMessage<RoleClient>> {
        let slot_size = (self.message_size / MAX_RUNNING_REQUESTS).max(1);
        let slot_count = params.len().div_ceil(slot_size).clamp(1, MAX_RUNNING_REQUESTS);
        let permit = Arc::clone(&self.request_slots).try_acquire_many_owned(slot_count as u32).ok();
        match permit.and_then(|permit| Some((permit, parse_bounded::<Value>(params).ok()?))) {
            Some((permit, params)) => {
                let mut request = CustomRequest::new(method, Some(params));
                request.extensions.insert(Arc::new(permit));
                if request.method == ROOTS_METHOD {
                    request.extensions.insert(self.router.roots.track_request());
                }
                Some(JsonRpcMessage::request(ServerRequest::CustomRequest(request), id))
            }
            None => {
                let error = ErrorData::internal_error("too many or too large requests to the client", None);
                let _ = self.write_message(JsonRpcMessage::error(error, Some(id)));
                None
            }
        }
    }

    fn write_message(&self, message: TxJsonRpcMessage<RoleClient>) -> io::Result<()> {
        self.outbox.push_line(match message {
            JsonRpcMessage::Request(JsonRpcRequest {
                id,
                request: ClientRequest::CustomRequest(CustomRequest { method, params: Some(Value::String(params)), .. }),
                ..
            }) => {
                let (id, method) = (id.into_json_value(), Value::String(method));
                format!(r#"{{"jsonrpc":"2.0","id":{id},"method":{method},"params":{params}}}"#)
            }
            message => serde_json::to_string(&message)?,
        })
    }
}

fn parse_error(json: &RawValue) -> ErrorData {
    parse_bounded(json.get())
        .unwrap_or_else(|cause| ErrorData::internal_error(format!("the server's error cannot be read: {cause}"), None))
}

impl Transport<RoleClient> for PipeTransport {
    type Error = io::Error;

    fn send(&mut self, message: TxJsonRpcMessage<RoleClient>) -> impl Future<Output = io::Result<()>> + Send + 'static {
        std::future::ready(self.write_message(message))
    }

    async fn receive(&mut self) -> Option<RxJsonRpcMessage<RoleClient>> {
        loop {
            let line = self.read_line().await?;
            if let Some(message) = self.decode_line(&line) {
                return Some(message);
            }
        }
    }

    async fn close(&mut self) -> io::Result<()> {
        self.outbox.close();
        Ok(())
    }
}
