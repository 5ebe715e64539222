//! Allternit's WebSocket, on any path: `execute` messages in, and their results out as they come.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use axum::body::Bytes;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::extract::{FromRequestParts, Request, State};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use futures_util::stream::{self, BoxStream, SelectAll};
use futures_util::{FutureExt, StreamExt};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio::time::{Sleep, sleep};

use super::allternit::{Job, JobResult};
use super::client_stream::ReadCounter;
use super::response::HttpError;
use super::routes::Scope;
use super::upload::{SMALL_INPUT_SIZE, reserve_input};
use super::{App, IO_TIMEOUT, guard};
use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::protocol::output::Progress;
use crate::serve::budget::{ByteBudget, Reservation};
use crate::serve::call_stream::{Backlog, CallEvent, CallStream};
use crate::serve::client_json::{Envelope, repair_surrogates};

/// With this many of its calls running, a client's further messages are left unread.
const MAX_RUNNING_CALLS: usize = 256;
const READ_BUFFER_SIZE: usize = 8 << 10;

pub(super) async fn intercept_upgrade(State(app): State<Arc<App>>, request: Request, next: Next) -> Response {
    if guard::is_upgrade(&request) {
        accept_upgrade(app, request).await.into_response()
    } else {
        next.run(request).await
    }
}

async fn accept_upgrade(app: Arc<App>, request: Request) -> Result<Response, HttpError> {
    let (mut parts, _) = request.into_parts();
    let scope = Scope::from_request_parts(&mut parts, &app).await?;
    let upgrade = WebSocketUpgrade::from_request_parts(&mut parts, &app).await;
    let upgrade = upgrade.map_err(|rejection| HttpError::new(rejection.status(), rejection.body_text()))?;
    let read_counter = parts.extensions.remove::<ReadCounter>().unwrap_or_default();
    let (limit, tracker_token) = (app.options.max_body, app.websockets.token());
    let upgrade = upgrade.max_message_size(limit).max_frame_size(limit).read_buffer_size(READ_BUFFER_SIZE);
    Ok(upgrade.on_upgrade(move |socket| async move {
        let meter = InputMeter { read_counter, uploads: Arc::clone(&app.uploads), partial_message: None };
        let (execution_id, backlog) = (uuid::Uuid::new_v4().to_string(), Backlog::new(Some(&app.unsent)));
        serve_socket(socket, meter, Arc::new(Session { scope, execution_id, backlog })).await;
        drop(tracker_token);
    }))
}

/// Ends when the client disconnects, which cancels its calls, or when the server drains and they are done.
async fn serve_socket(mut socket: WebSocket, mut meter: InputMeter, session: Arc<Session>) {
    let (mut running, closing) = (SelectAll::<BoxStream<'static, String>>::new(), &session.scope.app.closing);
    let close_frame = loop {
        let can_receive = running.len() < MAX_RUNNING_CALLS && !closing.is_cancelled();
        let receive = std::future::poll_fn(|context| meter.poll_message(&mut socket, context));
        tokio::select! {
            message = receive, if can_receive => match message {
                Ok(Some(message @ (Message::Text(_) | Message::Binary(_)))) => {
                    running.push(Arc::clone(&session).handle_message(message.into_data()).await);
                }
                Ok(Some(_)) => {}
                Ok(None) => return,
                Err(close_frame) => break close_frame,
            },
            reply = running.next(), if !running.is_empty() => {
                if let Some(reply) = reply && socket.send(Message::text(reply)).await.is_err() {
                    return;
                }
            }
            () = closing.cancelled(), if running.is_empty() => {
                break create_close_frame(close_code::AWAY, "the server is stopping");
            }
        }
    };
    drop(running);
    let _ = socket.send(Message::Close(Some(close_frame))).await;
}

/// The protocol allows 123 bytes of `reason`.
fn create_close_frame(code: u16, reason: &str) -> CloseFrame {
    CloseFrame { code, reason: reason[..reason.floor_char_boundary(123)].into() }
}

/// Applies the total and the timeout of request bodies to a message that is still arriving.
struct InputMeter {
    read_counter: ReadCounter,
    uploads: Arc<ByteBudget>,
    partial_message: Option<(Reservation, Pin<Box<Sleep>>)>,
}

impl InputMeter {
    fn poll_message(
        &mut self,
        socket: &mut WebSocket,
        context: &mut Context<'_>,
    ) -> Poll<Result<Option<Message>, CloseFrame>> {
        if let Poll::Ready(message) = socket.poll_next_unpin(context) {
            // A control frame between the fragments of a large message does not end that message.
            if self.partial_message.is_none() || matches!(message, Some(Ok(Message::Text(_) | Message::Binary(_)))) {
                self.read_counter.reset();
                self.partial_message = None;
            }
            let close = |cause: axum::Error| create_close_frame(close_code::POLICY, &cause.to_string());
            return Poll::Ready(message.transpose().map_err(close));
        }
        let size = self.read_counter.get();
        if size <= SMALL_INPUT_SIZE {
            return Poll::Pending;
        }
        let (reservation, timer) =
            self.partial_message.get_or_insert_with(|| (self.uploads.reserve(0), Box::pin(sleep(IO_TIMEOUT))));
        if self.uploads.is_full() {
            let reason =
                format!("the server is at its limit of {} of request bodies", format_size(self.uploads.limit()));
            return Poll::Ready(Err(create_close_frame(close_code::AGAIN, &reason)));
        }
        reservation.resize(size);
        timer.poll_unpin(context).map(|()| {
            let reason = format!("the message did not arrive within the limit of {} seconds", IO_TIMEOUT.as_secs());
            Err(create_close_frame(close_code::POLICY, &reason))
        })
    }
}

struct Session {
    scope: Scope,
    execution_id: String,
    backlog: Backlog,
}

impl Session {
    /// Returns the replies to `message`, each with the message's `id` if it has one.
    async fn handle_message(self: Arc<Self>, message: Bytes) -> BoxStream<'static, String> {
        let message = repair_surrogates(message);
        let (reservation, parsed) = match reserve_input(&self.scope.app, &message).await {
            Ok(reservation) => (Some(reservation), serde_json::from_slice::<Value>(&message).map_err(reject_message)),
            Err(error) => (None, Err(error)),
        };
        let id = parsed.as_ref().map_or_else(|_| Envelope::scan(&message).id, |message| message.get("id").cloned());
        let Some(job) = parsed.and_then(parse_job).transpose() else { return stream::empty().boxed() };
        let events = Arc::clone(&self).start_job(job).flatten_stream();
        let replies = events.map(move |event| {
            // The input counts against the total until the stream ends.
            let _reservation = &reservation;
            self.encode_reply(event, id.as_ref())
        });
        replies.boxed()
    }

    async fn start_job(self: Arc<Self>, job: Result<Job>) -> BoxStream<'static, CallEvent> {
        let is_streamed = job.as_ref().is_ok_and(Job::is_streamed);
        let call = match job {
            Ok(job) => self.scope.prepare_call(job).await,
            Err(error) => Err(error),
        };
        match call {
            Ok(call) => CallStream::start(call, is_streamed, &self.backlog).boxed(),
            Err(error) => stream::iter([CallEvent::Done(Err(error))]).boxed(),
        }
    }

    fn encode_reply(&self, event: CallEvent, id: Option<&Value>) -> String {
        let body = match event {
            CallEvent::Progress(progress) => ReplyBody::Progress(progress),
            CallEvent::Done(result) => match JobResult::from_call(result) {
                Ok(result) => ReplyBody::Result { result: Box::new(result) },
                Err(error) => ReplyBody::Error {
                    error: error.to_string(),
                    code: error.code,
                    retry_after_ms: error.retry_after_ms,
                },
            },
        };
        serde_json::to_string(&Reply { body, id, execution_id: &self.execution_id }).unwrap_or_default()
    }
}

/// Returns `None` for a message whose `type` is not `execute`.
fn parse_job(message: Value) -> Result<Option<Job>> {
    match message["type"].as_str() {
        Some("execute") => Job::deserialize(message).map(Some).map_err(reject_message),
        Some(_) => Ok(None),
        None => Err(reject_message("it must be an object with a `type`")),
    }
}

fn reject_message(cause: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidInput, format!("the message is malformed: {cause}"))
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct Reply<'a> {
    #[serde(flatten)]
    body: ReplyBody,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a Value>,
    execution_id: &'a str,
}

#[derive(Serialize)]
#[serde(tag = "type", rename_all = "snake_case", rename_all_fields = "camelCase")]
enum ReplyBody {
    Result {
        result: Box<JobResult>,
    },
    Error {
        error: String,
        code: ErrorCode,
        #[serde(skip_serializing_if = "Option::is_none")]
        retry_after_ms: Option<u64>,
    },
    #[serde(untagged)]
    Progress(Progress),
}
