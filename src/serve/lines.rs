//! Newline-delimited JSON over a byte stream, with bounded memory in both directions.

use std::sync::Arc;

use parking_lot::Mutex;
use serde::Serialize;
use tokio::io::{AsyncBufReadExt, AsyncRead, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::sync::Notify;
use tokio_util::sync::CancellationToken;

use super::budget::{ByteBudget, Reservation, create_overload_error};
use super::call_stream::Backlog;
use super::client_json::{estimate_parsed_size, repair_surrogates};
use crate::error::Result;
use crate::limits::format_size;

const BUFFER_SIZE: usize = 64 << 10;
/// Producers of notifications wait while this many bytes are queued.
const HIGH_WATER_MARK: usize = 1 << 20;
/// Notifications whose producers cannot wait are discarded while this many bytes are queued.
const MAX_QUEUED_NOTIFICATIONS_SIZE: usize = 64 << 20;
const MAX_RUNNING_REQUESTS: usize = 4096;
/// Bytes that the inputs of one client's running requests may occupy together.
const MAX_RUNNING_SIZE: usize = 256 << 20;

/// One line of input that is not blank.
pub(super) enum Line {
    /// The line, with unpaired surrogate escapes replaced.
    Complete(Vec<u8>),
    /// The start of a line that exceeds the limit. The rest was discarded.
    Truncated(Vec<u8>),
}

pub(super) struct LineReader<R> {
    input: BufReader<R>,
    max_length: usize,
    partial_line: Vec<u8>,
    is_truncated: bool,
}

impl<R: AsyncRead + Unpin> LineReader<R> {
    pub fn new(input: R, max_length: usize) -> Self {
        let input = BufReader::with_capacity(BUFFER_SIZE, input);
        Self { input, max_length, partial_line: Vec::new(), is_truncated: false }
    }

    pub fn max_length(&self) -> usize {
        self.max_length
    }

    /// Returns the next line, or `None` at the end of the input. This method is cancel safe.
    pub async fn read_line(&mut self) -> Option<Line> {
        loop {
            let available = self.input.fill_buf().await.unwrap_or_default();
            let (is_at_end, newline_index) = (available.is_empty(), memchr::memchr(b'\n', available));
            let length = newline_index.unwrap_or(available.len());
            let capacity = self.max_length - self.partial_line.len();
            self.is_truncated |= length > capacity;
            self.partial_line.extend_from_slice(&available[..length.min(capacity)]);
            self.input.consume(length + usize::from(newline_index.is_some()));
            if newline_index.is_none() && !is_at_end {
                continue;
            }
            let line = std::mem::take(&mut self.partial_line);
            if std::mem::take(&mut self.is_truncated) {
                return Some(Line::Truncated(line));
            }
            if !line.trim_ascii().is_empty() {
                return Some(Line::Complete(repair_surrogates(line)));
            }
            if is_at_end {
                return None;
            }
        }
    }
}

/// Limits the number and total size of one client's running requests. Excess requests are rejected
/// and not left unread, because a cancellation or a response that a running request needs may follow them.
pub(super) struct RequestLimiter(Arc<ByteBudget>);

impl Default for RequestLimiter {
    fn default() -> Self {
        Self(ByteBudget::new(MAX_RUNNING_SIZE, None))
    }
}

impl RequestLimiter {
    /// Counts the request in `line` as running until the reservation is dropped.
    pub fn admit(&self, line: &[u8]) -> Result<Reservation> {
        let size = estimate_parsed_size(line).max(MAX_RUNNING_SIZE / MAX_RUNNING_REQUESTS);
        self.0.try_reserve(size).ok_or_else(|| {
            create_overload_error(format!(
                "the client is at its limit of {MAX_RUNNING_REQUESTS} running requests or {} of their input",
                format_size(MAX_RUNNING_SIZE)
            ))
        })
    }
}

/// The queue of lines for one client. Sending never blocks. The queue is bounded because the reader
/// pauses while [`LineWriter::backlog`] is full, and notifications wait for [`LineWriter::queued`].
pub(super) struct LineWriter {
    lines: Mutex<Vec<(Vec<u8>, Reservation)>>,
    has_lines: Notify,
    /// The bytes of the lines that are not yet written.
    pub queued: Arc<ByteBudget>,
    /// Those bytes, and the output of the client's calls that is not yet serialized.
    pub backlog: Backlog,
    /// Cancel it to end [`LineWriter::write_to`] once the queue is empty.
    pub closed: CancellationToken,
}

impl Default for LineWriter {
    fn default() -> Self {
        let backlog = Backlog::new(None);
        Self {
            lines: Mutex::default(),
            has_lines: Notify::new(),
            queued: ByteBudget::new(HIGH_WATER_MARK, Some(&backlog.total)),
            backlog,
            closed: CancellationToken::new(),
        }
    }
}

impl LineWriter {
    pub fn send(&self, message: &impl Serialize) {
        self.send_line(encode_line(message));
    }

    /// Sends `json`, which must not contain a newline.
    pub fn send_json(&self, mut json: Vec<u8>) {
        json.push(b'\n');
        self.send_line(json);
    }

    /// Whether a notification whose producer cannot wait should be sent, or else discarded.
    pub fn has_notification_capacity(&self) -> bool {
        self.queued.used() < MAX_QUEUED_NOTIFICATIONS_SIZE
    }

    fn send_line(&self, line: Vec<u8>) {
        let reservation = self.queued.reserve(line.len() + size_of::<(Vec<u8>, Reservation)>());
        self.lines.lock().push((line, reservation));
        self.has_lines.notify_one();
    }

    /// Writes lines to `output` until the writer is closed. If a write fails, this calls `on_error`
    /// and discards all further lines, so that nothing waits for the queue.
    pub async fn write_to(&self, output: impl AsyncWrite + Unpin, on_error: impl FnOnce()) {
        if self.write_until_closed(BufWriter::with_capacity(BUFFER_SIZE, output)).await.is_err() {
            on_error();
            let _ = self.write_until_closed(tokio::io::sink()).await;
        }
    }

    async fn write_until_closed(&self, mut output: impl AsyncWrite + Unpin) -> std::io::Result<()> {
        loop {
            let was_closed = self.closed.is_cancelled();
            let lines = std::mem::take(&mut *self.lines.lock());
            for (line, _reservation) in lines {
                output.write_all(&line).await?;
            }
            output.flush().await?;
            if was_closed {
                return Ok(());
            }
            self.closed.run_until_cancelled(self.has_lines.notified()).await;
        }
    }
}

/// Returns the JSON text of `message` and a newline.
pub(super) fn encode_line(message: &impl Serialize) -> Vec<u8> {
    // Only a map with non-string keys fails to serialize, and no message contains one.
    let mut line = serde_json::to_vec(message).unwrap_or_default();
    line.push(b'\n');
    line
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn blank_lines_are_skipped_and_long_lines_truncated() {
        let mut reader = LineReader::new(&b"1234\n \r\n\n12345\nlast"[..], 4);
        assert!(matches!(reader.read_line().await, Some(Line::Complete(line)) if line == b"1234"));
        assert!(matches!(reader.read_line().await, Some(Line::Truncated(line)) if line == b"1234"));
        assert!(matches!(reader.read_line().await, Some(Line::Complete(line)) if line == b"last"));
        assert!(reader.read_line().await.is_none());
    }

    #[test]
    fn a_request_over_the_limit_is_rejected_until_another_ends() {
        let limiter = RequestLimiter::default();
        let mut running: Vec<_> = (0..MAX_RUNNING_REQUESTS).map(|_| limiter.admit(b"{}").unwrap()).collect();
        assert!(limiter.admit(b"{}").is_err_and(|error| error.retry_after_ms.is_some()));
        running.pop();
        assert!(limiter.admit(b"{}").is_ok());
    }
}
