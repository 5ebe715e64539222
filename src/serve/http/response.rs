//! The mapping from errors to HTTP statuses, and the JSON bodies that every route shares.

use axum::body::{Body, Bytes};
use axum::extract::{FromRequest, Request, State};
use axum::http::{HeaderValue, Method, StatusCode, header};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio_util::sync::CancellationToken;

use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::protocol::output::{CallReport, RawOutput};

/// A failed request: `{success: false, error: {code, message, retryable, retryAfterMs?, details?}}`.
#[derive(Clone)]
pub(super) struct HttpError {
    status: StatusCode,
    retry_after_ms: Option<u64>,
    pub error: Box<Value>,
}

impl HttpError {
    /// Creates an error of the HTTP layer, whose code is the name of `status`.
    pub fn new(status: StatusCode, message: impl std::fmt::Display) -> Self {
        let code = status.canonical_reason().unwrap_or_default().to_uppercase().replace(' ', "_");
        let error = json!({ "code": code, "message": message.to_string(), "retryable": false });
        Self { status, retry_after_ms: None, error: Box::new(error) }
    }

    pub fn body_too_large(limit: usize) -> Self {
        let message = format!("the body is larger than {}; see --max-body", format_size(limit));
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, message)
    }

    pub fn with_help(mut self, help: &str) -> Self {
        self.error["details"] = json!({ "help": help });
        self
    }
}

impl From<Error> for HttpError {
    fn from(failure: Error) -> Self {
        let code = match failure.code {
            ErrorCode::PluginError => "EXECUTION_ERROR".to_owned(),
            code => code.to_string().to_uppercase(),
        };
        let retryable = matches!(failure.code, ErrorCode::Timeout | ErrorCode::Crashed | ErrorCode::Unavailable);
        let mut error = json!({ "code": code, "message": failure.message, "retryable": retryable });
        if let Some(delay_ms) = failure.retry_after_ms {
            error["retryAfterMs"] = delay_ms.into();
        }
        let error =
            Self { status: get_status(&failure), retry_after_ms: failure.retry_after_ms, error: Box::new(error) };
        failure.help.as_deref().into_iter().fold(error, Self::with_help)
    }
}

impl IntoResponse for HttpError {
    fn into_response(self) -> Response {
        let body = create_json_response(&json!({ "success": false, "error": self.error }));
        apply_retry_after((self.status, body).into_response(), self.retry_after_ms)
    }
}

/// Returns the status for `error`. A failure that the plugin reported is its result, and so a 200.
fn get_status(error: &Error) -> StatusCode {
    match error.code {
        ErrorCode::PluginError if error.value.is_some() => StatusCode::OK,
        ErrorCode::InvalidInput => StatusCode::BAD_REQUEST,
        ErrorCode::PermissionDenied | ErrorCode::Vetoed => StatusCode::FORBIDDEN,
        ErrorCode::NotFound => StatusCode::NOT_FOUND,
        ErrorCode::LimitExceeded => StatusCode::UNPROCESSABLE_ENTITY,
        ErrorCode::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
        ErrorCode::Timeout => StatusCode::GATEWAY_TIMEOUT,
        _ => StatusCode::INTERNAL_SERVER_ERROR,
    }
}

/// If there is a delay, gives `response` the status 503 and `Retry-After` in whole seconds.
pub(in crate::serve) fn apply_retry_after(mut response: Response, delay_ms: Option<u64>) -> Response {
    if let Some(delay_ms) = delay_ms {
        *response.status_mut() = StatusCode::SERVICE_UNAVAILABLE;
        response.headers_mut().insert(header::RETRY_AFTER, HeaderValue::from(delay_ms.div_ceil(1000).max(1)));
    }
    response
}

/// Serializes `body` into a `Vec`, which unlike the buffer of `axum::Json` can grow without a copy.
pub(super) fn create_json_response(body: &impl Serialize) -> Response {
    match serde_json::to_vec(body) {
        Ok(json) => ([(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], json).into_response(),
        Err(cause) => (StatusCode::INTERNAL_SERVER_ERROR, cause.to_string()).into_response(),
    }
}

/// Responds with what `plugcell call --json` prints for `result`.
pub(in crate::serve) fn create_call_response(result: Result<RawOutput>) -> Response {
    let error = result.as_ref().err();
    let (status, delay_ms) = (error.map_or(StatusCode::OK, get_status), error.and_then(|error| error.retry_after_ms));
    apply_retry_after((status, create_json_response(&CallReport(result))).into_response(), delay_ms)
}

/// A JSON body, whatever its `Content-Type`. An empty one is `{}`.
pub(super) struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Send + Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = HttpError;

    async fn from_request(request: Request, state: &S) -> Result<Self, HttpError> {
        let bytes = Bytes::from_request(request, state).await;
        let bytes = bytes.map_err(|rejection| HttpError::new(rejection.status(), rejection.body_text()))?;
        let json: &[u8] = if bytes.trim_ascii().is_empty() { b"{}" } else { &bytes };
        serde_json::from_slice(json).map(Self).map_err(|cause| {
            let problem = if cause.is_data() { "has the wrong shape" } else { "is not JSON" };
            HttpError::new(StatusCode::BAD_REQUEST, format!("the body {problem}: {cause}"))
        })
    }
}

/// Ends the event stream of a GET request at shutdown. It has no end of its own, and would delay the drain.
pub(super) async fn end_event_streams(
    State(closing): State<CancellationToken>,
    request: Request,
    next: Next,
) -> Response {
    let is_get = request.method() == Method::GET;
    let response = next.run(request).await;
    let content_type = response.headers().get(header::CONTENT_TYPE);
    if is_get && content_type.is_some_and(|value| value.as_bytes().starts_with(b"text/event-stream")) {
        return response.map(|body| Body::from_stream(body.into_data_stream().take_until(closing.cancelled_owned())));
    }
    response
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn overload_is_a_503_with_retry_after_rounded_up() {
        for (delay_ms, expected) in [(1, "1"), (1000, "1"), (1001, "2")] {
            let error =
                Error::new(ErrorCode::Unavailable, "overloaded").with_retry_after(Duration::from_millis(delay_ms));
            for response in [HttpError::from(error.clone()).into_response(), create_call_response(Err(error))] {
                assert_eq!(response.status(), StatusCode::SERVICE_UNAVAILABLE);
                assert_eq!(response.headers()[header::RETRY_AFTER], expected);
            }
        }
    }
}
