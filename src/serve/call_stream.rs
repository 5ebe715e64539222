//! A running call as a bounded stream: its progress, and then its result.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use futures_util::Stream;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;

use super::budget::{ByteBudget, Reservation};
use crate::error::{Error, ErrorCode, Result};
use crate::host::Call;
use crate::limits::format_size;
use crate::protocol::output::Progress;
use crate::protocol::output::RawOutput;

/// Bytes of progress that may be queued for one client. A plugin cannot be made to wait for a client.
const MAX_UNSENT_PROGRESS: usize = 64 << 20;
/// Bytes of all output that may be queued for one client.
const MAX_UNSENT_OUTPUT: usize = 256 << 20;
/// Results up to this size are never discarded. The limit on running requests bounds their total.
const SMALL_RESULT_SIZE: usize = 16 << 10;
/// How long a streamed HTTP response delays its status line in case the call is rejected.
const ADMISSION_TIMEOUT: Duration = Duration::from_millis(25);

pub(super) enum CallEvent {
    Progress(Progress),
    Done(Result<RawOutput>),
}

/// The output that one client has not read yet. Clones share their counters.
#[derive(Clone)]
pub(super) struct Backlog {
    pub total: Arc<ByteBudget>,
    pub progress: Arc<ByteBudget>,
}

impl Backlog {
    /// Creates a backlog that also counts against `server_total`.
    pub fn new(server_total: Option<&Arc<ByteBudget>>) -> Self {
        let total = ByteBudget::new(MAX_UNSENT_OUTPUT, server_total);
        Self { progress: ByteBudget::new(MAX_UNSENT_PROGRESS, Some(&total)), total }
    }

    /// Replaces a large `result` with an error if the backlog is full.
    pub fn limit_result(&self, result: Result<RawOutput>) -> Result<RawOutput> {
        if self.total.is_full() && measure_result(&result) > SMALL_RESULT_SIZE {
            let message = format!(
                "the call ran, but its result was discarded: the client has more than {} of unread output",
                format_size(MAX_UNSENT_OUTPUT)
            );
            return Err(Error::new(ErrorCode::LimitExceeded, message));
        }
        result
    }
}

/// The events of one call. The call runs in its own task, so it finishes or times out whether or
/// not the stream is polled. Dropping the stream cancels the call.
pub(super) struct CallStream {
    events: mpsc::UnboundedReceiver<(CallEvent, Reservation)>,
    peeked: Option<(CallEvent, Reservation)>,
    is_done: bool,
    _task: AbortOnDropHandle<()>,
}

impl CallStream {
    /// Starts `call`. Its progress is included if `reports_progress` is true. The call is cancelled
    /// and fails if its progress does not fit into `backlog`.
    pub fn start(mut call: Call, reports_progress: bool, backlog: &Backlog) -> Self {
        let (sender, events) = mpsc::unbounded_channel();
        let overflowed = CancellationToken::new();
        if reports_progress {
            let (sender, budget, overflowed) = (sender.clone(), Arc::clone(&backlog.progress), overflowed.clone());
            call = call.on_progress(move |progress| {
                let size = size_of::<CallEvent>() + measure_json(&progress);
                match budget.try_reserve(size).filter(|_| !overflowed.is_cancelled()) {
                    Some(reservation) => drop(sender.send((CallEvent::Progress(progress), reservation))),
                    None => overflowed.cancel(),
                }
            });
        }
        let backlog = backlog.clone();
        let task = tokio::spawn(async move {
            let result = match overflowed.run_until_cancelled(call.into_raw()).await {
                Some(result) if !overflowed.is_cancelled() => backlog.limit_result(result),
                _ => Err(create_overflow_error()),
            };
            let reservation = backlog.total.reserve(measure_result(&result));
            drop(sender.send((CallEvent::Done(result), reservation)));
        });
        Self { events, peeked: None, is_done: false, _task: AbortOnDropHandle::new(task) }
    }

    /// Fails if the host rejects the call at once because of overload. Call it before the first poll.
    pub async fn check_admission(&mut self) -> Result<()> {
        self.peeked = tokio::time::timeout(ADMISSION_TIMEOUT, self.events.recv()).await.ok().flatten();
        match &self.peeked {
            Some((CallEvent::Done(Err(error)), _)) if error.retry_after_ms.is_some() => Err(error.clone()),
            _ => Ok(()),
        }
    }

    /// Returns the next event. The last one is always [`CallEvent::Done`].
    pub async fn next_event(&mut self) -> CallEvent {
        std::future::poll_fn(|context| self.poll_event(context)).await
    }

    fn poll_event(&mut self, context: &mut Context<'_>) -> Poll<CallEvent> {
        let queued = match self.peeked.take() {
            Some(peeked) => Some(peeked),
            None => std::task::ready!(self.events.poll_recv(context)),
        };
        let aborted = || CallEvent::Done(Err(Error::new(ErrorCode::Cancelled, "the call's task was aborted")));
        let event = queued.map_or_else(aborted, |(event, _)| event);
        self.is_done = matches!(event, CallEvent::Done(_));
        Poll::Ready(event)
    }
}

impl Stream for CallStream {
    type Item = CallEvent;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<CallEvent>> {
        if self.is_done { Poll::Ready(None) } else { self.poll_event(context).map(Some) }
    }
}

pub(super) fn create_overflow_error() -> Error {
    let limit = format_size(MAX_UNSENT_PROGRESS);
    let message = format!("the call was cancelled: the client has more than {limit} of unread progress");
    Error::new(ErrorCode::LimitExceeded, message)
}

/// Returns the approximate size of `result` in bytes.
pub(super) fn measure_result(result: &Result<RawOutput>) -> usize {
    match result {
        Ok(output) => {
            output.value.get().len() + output.text.as_ref().map_or(0, String::len) + measure_json(&output.content)
        }
        Err(error) => measure_json(error),
    }
}

/// Returns the length of the JSON text of `value`, without allocating it.
pub(super) fn measure_json(value: &impl serde::Serialize) -> usize {
    struct ByteCounter(usize);

    impl std::io::Write for ByteCounter {
        fn write(&mut self, bytes: &[u8]) -> std::io::Result<usize> {
            self.0 += bytes.len();
            Ok(bytes.len())
        }

        fn flush(&mut self) -> std::io::Result<()> {
            Ok(())
        }
    }

    let mut counter = ByteCounter(0);
    serde_json::to_writer(&mut counter, value).map_or(0, |()| counter.0)
}
