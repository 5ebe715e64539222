//! JSON-RPC batches, which revisions before 2025-06-18 have.

use std::collections::HashSet;
use std::sync::Arc;

use rmcp::ErrorData;
use rmcp::model::RequestId;
use serde_json::value::RawValue;

use crate::serve::budget::Reservation;
use crate::serve::lines::LineWriter;

const MAX_BATCH_LENGTH: usize = 1000;

/// Returns the messages of the batch in `json`, or `None` if `json` is not an array.
pub(super) fn split_batch(json: &[u8]) -> Option<Result<Vec<&RawValue>, ErrorData>> {
    let messages: Vec<&RawValue> = serde_json::from_slice(json).ok()?;
    let message = || format!("a batch must have 1 to {MAX_BATCH_LENGTH} messages, each one JSON object");
    let is_valid = (1..=MAX_BATCH_LENGTH).contains(&messages.len());
    Some(if is_valid { Ok(messages) } else { Err(ErrorData::invalid_request(message(), None)) })
}

/// The responses to one batch, which are written together.
#[derive(Default)]
pub(super) struct Batch {
    pub unanswered: HashSet<RequestId>,
    responses: Vec<(Vec<u8>, Reservation)>,
}

impl Batch {
    pub fn add_response(&mut self, response: Vec<u8>, writer: &Arc<LineWriter>) {
        let reservation = writer.backlog.total.reserve(response.len());
        self.responses.push((response, reservation));
    }

    /// Writes the responses and returns true if no request is unanswered. A batch of notifications gets no response.
    pub fn write_if_complete(&self, writer: &LineWriter) -> bool {
        if self.unanswered.is_empty() && !self.responses.is_empty() {
            let responses: Vec<&[u8]> = self.responses.iter().map(|(response, _)| response.as_slice()).collect();
            writer.send_json([b"[".as_slice(), &responses.join(&b','), b"]"].concat());
        }
        self.unanswered.is_empty()
    }
}
