//! A running request that notifies its client and asks it for input.
//!
//! From 2026-07-28 a client cannot be sent requests. It gets an `input_required` result instead, and repeats its
//! request with the responses. Meanwhile the exchange is suspended, and its call keeps running.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use rmcp::model::{
    InputRequiredResult, InputResponses, LoggingLevel, ProgressNotificationParam, ProgressToken, ServerNotification,
};
use rmcp::service::RequestContext;
use rmcp::{ErrorData, RoleServer};
use tokio::sync::{broadcast, mpsc};
use tokio_util::sync::CancellationToken;
use tokio_util::task::AbortOnDropHandle;
use uuid::Uuid;

use super::caller::InputRequest;
use super::notifications;
use super::router::ClientRouter;
use crate::error::Result;
use crate::host::Event as HostEvent;
use crate::protocol::output::{Progress, RawOutput};
use crate::serve::budget::Reservation;
use crate::serve::call_stream::{Backlog, create_overflow_error, measure_json, measure_result};

/// MCP's progress must increase with each notification, and a chunk of text has no progress value.
const MIN_PROGRESS_STEP: f64 = 1.0 / 1024.0;
const MAX_SUSPENDED_EXCHANGES: usize = 256;
/// How long a client has to repeat a request with the input that it was asked for.
const INPUT_TIMEOUT: Duration = Duration::from_secs(600);
/// The input requests that one result may contain.
const MAX_INPUT_REQUESTS: usize = 16;

enum Event {
    Progress(Progress),
    Notification(Box<ServerNotification>),
    Done(Result<RawOutput>),
}

/// The sending half of an exchange's queue, whose size counts against the client's backlog.
#[derive(Clone)]
pub(super) struct EventSender {
    sender: mpsc::UnboundedSender<(Event, Reservation)>,
    backlog: Backlog,
    overflowed: CancellationToken,
}

impl EventSender {
    /// Cancels the call if `progress` does not fit into the backlog.
    pub fn send_progress(&self, progress: Progress) {
        let size = size_of::<Event>() + measure_json(&progress);
        match self.backlog.progress.try_reserve(size).filter(|_| !self.overflowed.is_cancelled()) {
            Some(reservation) => drop(self.sender.send((Event::Progress(progress), reservation))),
            None => self.overflowed.cancel(),
        }
    }

    /// Discards `notification` if it does not fit into the backlog.
    pub fn send_notification(&self, notification: ServerNotification) {
        let size = size_of::<ServerNotification>() + measure_json(&notification);
        if let Some(reservation) = self.backlog.progress.try_reserve(size) {
            drop(self.sender.send((Event::Notification(Box::new(notification)), reservation)));
        }
    }
}

/// What a request of 2026-07-28 carries when it is repeated.
#[derive(Default)]
pub(super) struct Resumption {
    pub state: Option<String>,
    pub responses: Option<InputResponses>,
}

pub(super) enum Outcome<T> {
    Done(T),
    InputRequired(InputRequiredResult),
}

/// The records of one plugin, for a request that has a log level.
pub(super) struct LogSource {
    pub plugin: String,
    pub events: broadcast::Receiver<HostEvent>,
    pub level: LoggingLevel,
}

/// Dropping it cancels its call.
pub(super) struct Exchange {
    /// The method and the name or URI. A repeated request must have the same.
    subject: String,
    events: mpsc::UnboundedReceiver<(Event, Reservation)>,
    input_requests: mpsc::Receiver<InputRequest>,
    /// The requests that the client was sent and has not answered, by their keys.
    unanswered: Vec<(String, InputRequest)>,
    input_count: usize,
    min_progress: f64,
    pub logs: Option<LogSource>,
    _task: AbortOnDropHandle<()>,
}

impl Exchange {
    /// Runs the future that `create_work` returns in a task of its own.
    pub fn start<F: Future<Output = Result<RawOutput>> + Send + 'static>(
        subject: String,
        backlog: &Backlog,
        create_work: impl FnOnce(EventSender, mpsc::Sender<InputRequest>) -> F,
    ) -> Self {
        let ((sender, events), (input_sender, input_requests)) =
            (mpsc::unbounded_channel(), mpsc::channel(MAX_INPUT_REQUESTS));
        let sender = EventSender { sender, backlog: backlog.clone(), overflowed: CancellationToken::new() };
        let work = create_work(sender.clone(), input_sender);
        let task = tokio::spawn(async move {
            let result = match sender.overflowed.run_until_cancelled(work).await {
                Some(result) if !sender.overflowed.is_cancelled() => sender.backlog.limit_result(result),
                _ => Err(create_overflow_error()),
            };
            let reservation = sender.backlog.total.reserve(measure_result(&result));
            drop(sender.sender.send((Event::Done(result), reservation)));
        });
        let _task = AbortOnDropHandle::new(task);
        Self {
            subject,
            events,
            input_requests,
            unanswered: Vec::new(),
            input_count: 0,
            min_progress: 0.0,
            logs: None,
            _task,
        }
    }

    /// Sends notifications to the client of `context` until the work ends or needs input.
    pub async fn run(
        mut self,
        router: &ClientRouter,
        context: &RequestContext<RoleServer>,
    ) -> Result<Outcome<Result<RawOutput>>, ErrorData> {
        let token = context.meta.get_progress_token();
        while self.unanswered.is_empty() {
            tokio::select! {
                biased;
                Some(notification) = receive_log(&mut self.logs) => drop(context.peer.send_notification(notification).await),
                event = self.events.recv() => match event {
                    Some((Event::Done(result), _)) => return Ok(Outcome::Done(result)),
                    Some((Event::Notification(notification), _reservation)) => {
                        let _ = context.peer.send_notification(*notification).await;
                    }
                    Some((Event::Progress(progress), _reservation)) => {
                        if let Some(params) = token.clone().and_then(|token| convert_progress(progress, token, self.min_progress)) {
                            self.min_progress = params.progress + MIN_PROGRESS_STEP;
                            let _ = context.peer.notify_progress(params).await;
                        }
                    }
                    None => return Err(ErrorData::internal_error("the call's task was aborted", None)),
                },
                Some(request) = self.input_requests.recv() => self.add_input_request(request),
                Some(request) = router.receive_input_request(), if router.is_exclusive => self.add_input_request(request),
            }
        }
        while self.unanswered.len() < MAX_INPUT_REQUESTS
            && let Ok(request) = self.input_requests.try_recv()
        {
            self.add_input_request(request);
        }
        let requests = self.unanswered.iter().map(|(key, input)| (key.clone(), input.request.clone())).collect();
        let state = router.suspended.insert(self)?;
        Ok(Outcome::InputRequired(InputRequiredResult::new(Some(requests), Some(state))))
    }

    fn add_input_request(&mut self, request: InputRequest) {
        if !request.responder.is_closed() {
            self.input_count += 1;
            self.unanswered.push((format!("input-{}", self.input_count), request));
        }
    }

    fn deliver_responses(&mut self, mut responses: InputResponses) {
        for (key, input) in std::mem::take(&mut self.unanswered) {
            match responses.remove(&key) {
                Some(response) => drop(input.responder.send(response)),
                None if input.responder.is_closed() => {}
                None => self.unanswered.push((key, input)),
            }
        }
    }
}

async fn receive_log(source: &mut Option<LogSource>) -> Option<ServerNotification> {
    let source = source.as_mut()?;
    loop {
        match source.events.recv().await {
            Ok(HostEvent::Log(record)) if record.plugin == source.plugin => {
                if let Some(notification) = notifications::convert_log(record, source.level) {
                    return Some(notification);
                }
            }
            Err(broadcast::error::RecvError::Closed) => return None,
            _ => {}
        }
    }
}

/// Returns `None` for a UI update that has no text.
fn convert_progress(progress: Progress, token: ProgressToken, min_progress: f64) -> Option<ProgressNotificationParam> {
    let (progress, total, message) = match progress {
        Progress::Progress { progress, total, message } => (progress.max(min_progress), total, message),
        Progress::Chunk { text } => (min_progress, None, Some(text)),
        Progress::Ui { data, .. } => (min_progress, None, Some(data["text"].as_str()?.to_owned())),
    };
    let mut params = ProgressNotificationParam::new(token, progress);
    (params.total, params.message) = (total, message);
    Some(params)
}

/// The exchanges that wait for input, by their random `requestState`, each with the task that expires it.
#[derive(Default)]
pub(super) struct SuspendedExchanges(Mutex<HashMap<String, (Exchange, AbortOnDropHandle<()>)>>);

impl SuspendedExchanges {
    fn insert(self: &Arc<Self>, exchange: Exchange) -> Result<String, ErrorData> {
        let mut exchanges = self.0.lock();
        if exchanges.len() >= MAX_SUSPENDED_EXCHANGES {
            let message = format!("the call was cancelled: {MAX_SUSPENDED_EXCHANGES} others are waiting for input");
            return Err(ErrorData::internal_error(message, None));
        }
        let state = Uuid::new_v4().to_string();
        let (table, key) = (Arc::downgrade(self), state.clone());
        let expiry = tokio::spawn(async move {
            tokio::time::sleep(INPUT_TIMEOUT).await;
            drop(table.upgrade().and_then(|table| table.0.lock().remove(&key)));
        });
        exchanges.insert(state.clone(), (exchange, AbortOnDropHandle::new(expiry)));
        Ok(state)
    }

    /// Returns the exchange that `resumption` continues, with its responses delivered, or `None` for a new request.
    pub fn resume(&self, subject: &str, resumption: Resumption) -> Result<Option<Exchange>, ErrorData> {
        let Some(state) = resumption.state else { return Ok(None) };
        let mut exchanges = self.0.lock();
        let is_known = exchanges.get(&state).is_some_and(|(exchange, _)| exchange.subject == subject);
        let (mut exchange, _) = is_known.then(|| exchanges.remove(&state)).flatten().ok_or_else(|| {
            ErrorData::invalid_params("requestState has expired, or belongs to another request", None)
        })?;
        exchange.deliver_responses(resumption.responses.unwrap_or_default());
        Ok(Some(exchange))
    }
}
