//! Reads each request's body before its route runs, within the limits on size, total size and time.

use std::sync::Arc;

use axum::body::{Body, Bytes, HttpBody};
use axum::extract::{Request, State};
use axum::http::{Method, StatusCode};
use axum::middleware::Next;
use axum::response::Response;
use futures_util::StreamExt;
use tokio::time::{Instant, timeout};

use super::response::HttpError;
use super::{App, IO_TIMEOUT, STALL_TIMEOUT};
use crate::error::Result;
use crate::limits::format_size;
use crate::serve::budget::{ByteBudget, Reservation, create_overload_error};
use crate::serve::client_json::{estimate_parsed_size, repair_surrogates};

/// Bytes that the inputs of all running requests may occupy together.
pub(super) const MAX_TOTAL_SIZE: usize = 256 << 20;
/// Inputs up to this size are accepted whatever the total. The limit on connections bounds theirs.
pub(super) const SMALL_INPUT_SIZE: usize = 64 << 10;

pub(super) async fn buffer_body(
    State(app): State<Arc<App>>,
    request: Request,
    next: Next,
) -> Result<Response, HttpError> {
    if request.method() == Method::POST {
        wait_for_capacity(&app.unsent, "responses that clients have not read").await?;
    }
    if request.body().is_end_stream() {
        return Ok(next.run(request).await);
    }
    let (parts, body) = request.into_parts();
    let mut reservation = app.uploads.reserve(0);
    let body = read_body(&app, body, &mut reservation).await?;
    drop(reservation);
    let _reservation = reserve_input(&app, &body).await?;
    Ok(next.run(Request::from_parts(parts, Body::from(repair_surrogates(Bytes::from(body))))).await)
}

/// Reserves the memory that `json` occupies once it is parsed.
pub(super) async fn reserve_input(app: &App, json: &[u8]) -> Result<Reservation> {
    let size = estimate_parsed_size(json);
    wait_for_upload_capacity(app, size).await?;
    Ok(app.uploads.reserve(size))
}

async fn read_body(app: &App, body: Body, reservation: &mut Reservation) -> Result<Vec<u8>, HttpError> {
    let (mut chunks, mut bytes, deadline) = (body.into_data_stream(), Vec::new(), Instant::now() + IO_TIMEOUT);
    while Instant::now() < deadline {
        match timeout(STALL_TIMEOUT, chunks.next()).await {
            Ok(None) => return Ok(bytes),
            Ok(Some(Err(cause))) => {
                return Err(HttpError::new(StatusCode::BAD_REQUEST, format!("cannot read the body: {cause}")));
            }
            Ok(Some(Ok(chunk))) => {
                let size = bytes.len() + chunk.len();
                if size > app.options.max_body {
                    return Err(HttpError::body_too_large(app.options.max_body));
                }
                wait_for_upload_capacity(app, size).await?;
                reservation.resize(size);
                bytes.extend_from_slice(&chunk);
            }
            Err(_) if app.closing.is_cancelled() => return Err(create_overload_error("the server is stopping").into()),
            Err(_) if app.uploads.is_full() && bytes.len() > SMALL_INPUT_SIZE => {
                let limit = format_size(app.uploads.limit());
                let message = format!("the body stalled while request bodies were at their limit of {limit} in total");
                return Err(HttpError::new(StatusCode::REQUEST_TIMEOUT, message));
            }
            Err(_) => {}
        }
    }
    let message = format!("the body did not arrive within the limit of {} seconds", IO_TIMEOUT.as_secs());
    Err(HttpError::new(StatusCode::REQUEST_TIMEOUT, message))
}

async fn wait_for_upload_capacity(app: &App, input_size: usize) -> Result<()> {
    if input_size <= SMALL_INPUT_SIZE { Ok(()) } else { wait_for_capacity(&app.uploads, "request bodies").await }
}

/// Waits long enough for stalled clients to be disconnected, and fails if `budget` is still full.
/// `contents` says what the budget counts.
async fn wait_for_capacity(budget: &ByteBudget, contents: &str) -> Result<()> {
    timeout(STALL_TIMEOUT * 3, budget.wait_for_capacity()).await.map_err(|_| {
        create_overload_error(format!("the server is at its limit of {} of {contents}", format_size(budget.limit())))
    })
}
