//! JSON-RPC 2.0 messages, one to a line.

use std::fmt;

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::io::AsyncRead;

use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::serve::budget::Reservation;
use crate::serve::client_json::Envelope;
use crate::serve::lines::{Line, LineReader, RequestLimiter};

/// The codes that JSON-RPC defines, and one for every other failure.
#[derive(Clone, Copy)]
pub(super) enum RpcErrorCode {
    Parse = -32700,
    InvalidRequest = -32600,
    MethodNotFound = -32601,
    InvalidParams = -32602,
    Failed = -32000,
}

/// The `error` of a response. Its `data` is the error as every other transport shows it.
#[derive(Serialize)]
pub(super) struct RpcError {
    code: i32,
    message: String,
    data: Error,
}

impl RpcError {
    pub fn new(code: RpcErrorCode, error: Error) -> Self {
        Self { code: code as i32, message: error.to_string(), data: error }
    }
}

impl From<Error> for RpcError {
    fn from(error: Error) -> Self {
        Self::new(
            if error.code == ErrorCode::InvalidInput { RpcErrorCode::InvalidParams } else { RpcErrorCode::Failed },
            error,
        )
    }
}

pub(super) enum Incoming {
    /// Without an id it is a notification.
    Request {
        id: Option<Value>,
        method: String,
        params: Value,
        admission: Result<Reservation>,
    },
    Response {
        id: Value,
        result: Result<Value>,
    },
    /// The id is null unless it could be read.
    Malformed {
        id: Value,
        error: RpcError,
    },
}

/// Returns the next message from `reader`, or `None` at the end of the input. A request comes with
/// the decision of `limiter`.
pub(super) async fn read_message(
    reader: &mut LineReader<impl AsyncRead + Unpin>,
    limiter: &RequestLimiter,
) -> Option<Incoming> {
    Some(match reader.read_line().await? {
        Line::Complete(line) => parse_message(&line, limiter),
        Line::Truncated(start) => {
            let message = format!("the message is longer than {}", format_size(reader.max_length()));
            let error = Error::new(ErrorCode::LimitExceeded, message).with_help("raise the limit with --max-message");
            reject_unparsable(&start, RpcErrorCode::InvalidRequest, error)
        }
    })
}

fn create_input_error(message: impl fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}

fn parse_message(line: &[u8], limiter: &RequestLimiter) -> Incoming {
    let reject = |id: Option<Value>, cause: &str| {
        let error = create_input_error(cause)
            .with_help(r#"send {"jsonrpc": "2.0", "id": 1, "method": "...", "params": {...}}"#);
        Incoming::Malformed { id: id.unwrap_or_default(), error: RpcError::new(RpcErrorCode::InvalidRequest, error) }
    };
    let mut members = match serde_json::from_slice(line) {
        Ok(Value::Object(members)) => members,
        Ok(Value::Array(_)) => return reject(None, "batches are not supported: send each message on its own line"),
        Ok(_) => return reject(None, "a message must be a JSON object"),
        Err(cause) => {
            return reject_unparsable(
                line,
                RpcErrorCode::Parse,
                create_input_error(format!("the line is not valid JSON: {cause}")),
            );
        }
    };
    let id = members.swap_remove("id");
    if id.as_ref().is_some_and(|id| !is_id(id)) {
        return reject(None, "\"id\" must be a string or a number");
    }
    match (members.swap_remove("method"), members.swap_remove("result"), members.swap_remove("error"), id) {
        (Some(_), _, _, id) if members.get("jsonrpc").is_none_or(|version| version != "2.0") => {
            reject(id, "\"jsonrpc\" must be \"2.0\"")
        }
        (Some(Value::String(method)), _, _, id) => {
            let params = members.swap_remove("params").unwrap_or_default();
            Incoming::Request { id, method, params, admission: limiter.admit(line) }
        }
        (Some(_), _, _, id) => reject(id, "\"method\" must be a string"),
        (None, _, Some(error), Some(id)) if !error.is_null() => {
            Incoming::Response { id, result: Err(convert_client_error(&error)) }
        }
        (None, Some(result), _, Some(id)) => Incoming::Response { id, result: Ok(result) },
        (None, _, _, id) => reject(id, "the message has no \"method\", and is not a response"),
    }
}

fn is_id(id: &Value) -> bool {
    matches!(id, Value::String(_) | Value::Number(_) | Value::Null)
}

/// A client chooses the code that the plugin sees by sending `data` in the host's own shape.
fn convert_client_error(error: &Value) -> Error {
    Error::deserialize(&error["data"]).unwrap_or_else(|_| {
        Error::new(ErrorCode::Unavailable, error["message"].as_str().map_or_else(|| error.to_string(), str::to_owned))
    })
}

/// Attributes `error` to the request or response whose id `line` contains, so that its sender does not wait forever.
fn reject_unparsable(line: &[u8], code: RpcErrorCode, error: Error) -> Incoming {
    match Envelope::scan(line) {
        Envelope { id: Some(id), is_response: true } => {
            Incoming::Response { id, result: Err(error.context("the client's response")) }
        }
        Envelope { id, .. } => Incoming::Malformed { id: id.unwrap_or_default(), error: RpcError::new(code, error) },
    }
}
