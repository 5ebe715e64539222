//! The host's messages to the client: responses, notifications and requests.

use std::collections::HashMap;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::Mutex;
use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;

use super::message::RpcError;
use crate::error::{Error, ErrorCode, Result};
use crate::limits::format_size;
use crate::protocol::output::Progress;
use crate::serve::budget::create_overload_error;
use crate::serve::lines::LineWriter;

/// A message from the client about one of the host's requests.
pub(super) enum ClientReply {
    Progress(Progress),
    Done(Result<Value>),
}

#[derive(Serialize)]
struct Outgoing<T> {
    jsonrpc: &'static str,
    #[serde(flatten)]
    members: T,
}

#[derive(Serialize)]
#[serde(untagged)]
enum Members<'a, T> {
    Request { id: u64, method: &'a str, params: T },
    Notification { method: &'a str, params: T },
    Success { id: &'a Value, result: T },
    Failure { id: &'a Value, error: T },
}

#[derive(Default)]
pub(super) struct Peer {
    pub writer: LineWriter,
    last_id: AtomicU64,
    pending_requests: Mutex<HashMap<u64, mpsc::UnboundedSender<ClientReply>>>,
    /// Cancelled when the client will send no more responses.
    pub disconnected: CancellationToken,
}

impl Peer {
    fn send(&self, members: Members<'_, impl Serialize>) {
        self.writer.send(&Outgoing { jsonrpc: "2.0", members });
    }

    /// Responds to the request `id`, unless that is a notification and has none.
    pub fn respond(&self, id: Option<&Value>, result: Result<impl Serialize>) {
        match (id, result) {
            (Some(id), Ok(result)) => self.send(Members::Success { id, result }),
            (id, Err(error)) => self.reject(id, RpcError::from(error)),
            (None, Ok(_)) => {}
        }
    }

    pub fn reject(&self, id: Option<&Value>, error: RpcError) {
        if let Some(id) = id {
            self.send(Members::Failure { id, error });
        }
    }

    pub fn notify(&self, method: &str, params: &impl Serialize) {
        self.send(Members::Notification { method, params });
    }

    /// Sends a request to the client. Dropping the future tells the client to cancel.
    pub async fn request<T: DeserializeOwned>(&self, method: &str, params: Value) -> Result<T> {
        self.request_with_progress(method, params, |_| {}).await
    }

    pub async fn request_with_progress<T: DeserializeOwned>(
        &self,
        method: &str,
        params: Value,
        mut on_progress: impl FnMut(Progress),
    ) -> Result<T> {
        let backlog = &self.writer.backlog.total;
        if backlog.is_full() {
            let limit = format_size(backlog.limit());
            return Err(create_overload_error(format!("the client has more than {limit} of unread output")));
        }
        let id = self.last_id.fetch_add(1, Ordering::Relaxed) + 1;
        let (sender, mut answers) = mpsc::unbounded_channel();
        self.pending_requests.lock().insert(id, sender);
        let _pending = PendingRequest { peer: self, id };
        self.send(Members::Request { id, method, params });
        let unavailable = |message: String| Error::new(ErrorCode::Unavailable, message);
        loop {
            let answer = tokio::select! {
                biased;
                answer = answers.recv() => answer,
                () = self.disconnected.cancelled() => None,
            };
            match answer {
                Some(ClientReply::Progress(progress)) => on_progress(progress),
                Some(ClientReply::Done(result)) => {
                    let malformed = |cause| unavailable(format!("the client's answer to \"{method}\": {cause}"));
                    return serde_json::from_value(result?).map_err(malformed);
                }
                None => return Err(unavailable(format!("the client left without answering \"{method}\""))),
            }
        }
    }

    /// Passes a reply to the request that waits for it. One that was cancelled no longer does.
    pub fn deliver(&self, id: &Value, answer: ClientReply) {
        let (Some(id), mut pending_requests) = (id.as_u64(), self.pending_requests.lock()) else { return };
        let waiter = if matches!(answer, ClientReply::Done(_)) {
            pending_requests.remove(&id)
        } else {
            pending_requests.get(&id).cloned()
        };
        if let Some(waiter) = waiter {
            let _ = waiter.send(answer);
        }
    }
}

struct PendingRequest<'a> {
    peer: &'a Peer,
    id: u64,
}

impl Drop for PendingRequest<'_> {
    fn drop(&mut self) {
        let was_unanswered = self.peer.pending_requests.lock().remove(&self.id).is_some();
        if was_unanswered {
            self.peer.notify("cancel", &json!({ "id": self.id }));
        }
    }
}
