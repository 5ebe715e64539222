//! Where every plugin's records and events go.

use tokio::sync::broadcast;

use super::events::Event;
use crate::protocol::log::{Level, Log, LogRecord};

/// How many events a slow subscriber may fall behind before it loses some.
const EVENT_BACKLOG: usize = 1024;
/// Bytes of a log record that an event keeps, since a subscriber that stalls retains the whole backlog.
const MAX_EVENT_RECORD: usize = 32 << 10;

/// The embedder's log, and the subscribers to the host's events.
pub(crate) struct EventSink {
    log: Box<dyn Log>,
    events: broadcast::Sender<Event>,
}

impl EventSink {
    pub fn new(log: Box<dyn Log>) -> Self {
        Self { log, events: broadcast::Sender::new(EVENT_BACKLOG) }
    }

    pub fn subscribe(&self) -> broadcast::Receiver<Event> {
        self.events.subscribe()
    }

    /// Calls `create_event` only if there is a subscriber.
    pub fn publish(&self, create_event: impl FnOnce() -> Event) {
        if self.events.receiver_count() > 0 {
            let _ = self.events.send(create_event());
        }
    }

    pub(super) fn write_log(&self, mut record: LogRecord) {
        self.log.write(&record);
        self.publish(|| {
            record.fields.take_if(|fields| fields.to_string().len() > MAX_EVENT_RECORD);
            if record.message.len() > MAX_EVENT_RECORD {
                record.message =
                    format!("{}…", &record.message[..record.message.floor_char_boundary(MAX_EVENT_RECORD)]);
            }
            Event::Log(record)
        });
    }
}

/// The default log.
pub(crate) struct TracingLog;

impl Log for TracingLog {
    fn write(&self, LogRecord { plugin, level, message, fields }: &LogRecord) {
        let fields = fields.as_ref().map(tracing::field::display);
        match level {
            Level::Debug => tracing::debug!(target: "plugcell", plugin, fields, "{message}"),
            Level::Info | Level::Output => tracing::info!(target: "plugcell", plugin, fields, "{message}"),
            Level::Warn => tracing::warn!(target: "plugcell", plugin, fields, "{message}"),
            Level::Error => tracing::error!(target: "plugcell", plugin, fields, "{message}"),
        }
    }
}
