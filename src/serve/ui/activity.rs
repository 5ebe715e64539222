//! The host's latest events, kept so that a page shows what happened before it was opened.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use serde_json::{Value, json};
use tokio::sync::broadcast::error::RecvError;
use tokio::sync::{broadcast, watch};

use crate::host::Event;
use crate::time::format_now;

const MAX_EVENTS: usize = 1000;
/// Of each message, and of the values that came with it.
const MAX_TEXT_SIZE: usize = 8 << 10;
/// How long a page's request waits for an event. A server that is draining waits no longer than this.
const LONG_POLL_TIMEOUT: Duration = Duration::from_secs(2);

#[derive(Default)]
struct History {
    /// How many events there have been. The last of `kept` has this number.
    count: u64,
    kept: VecDeque<(String, Event)>,
}

pub(super) struct Activity {
    /// Tells a page that the server was restarted, and counts anew.
    run: String,
    history: watch::Sender<History>,
}

impl Activity {
    /// Keeps events until the host is gone.
    pub fn record(mut events: broadcast::Receiver<Event>) -> Arc<Self> {
        let run = uuid::Uuid::new_v4().to_string();
        let activity = Arc::new(Self { run, history: watch::Sender::new(History::default()) });
        let history = activity.history.clone();
        tokio::spawn(async move {
            loop {
                match events.recv().await {
                    Ok(event) => history.send_modify(|history| history.push(event)),
                    Err(RecvError::Lagged(lost)) => history.send_modify(|history| history.skip(lost)),
                    Err(RecvError::Closed) => return,
                }
            }
        });
        activity
    }

    /// The events after the `seen` first of that run, once there are some: `{run, seen, lost, events}`.
    pub async fn poll_events(&self, run: &str, seen: u64) -> Value {
        let is_known = run == self.run;
        let mut history = self.history.subscribe();
        if is_known {
            let _ = tokio::time::timeout(LONG_POLL_TIMEOUT, history.wait_for(|history| history.count > seen)).await;
        }
        let History { count, kept } = &*history.borrow();
        let new = if is_known { count.saturating_sub(seen) as usize } else { kept.len() };
        let events = kept.iter().skip(kept.len().saturating_sub(new)).map(|(time, event)| {
            let mut json = json!(event);
            json["time"] = time.as_str().into();
            json
        });
        let (lost, events) = (new.saturating_sub(kept.len()), events.collect::<Vec<_>>());
        json!({ "run": self.run, "seen": count, "lost": lost, "events": events })
    }
}

impl History {
    fn push(&mut self, mut event: Event) {
        match &mut event {
            Event::Log(record) => {
                truncate_text(&mut record.message);
                record.fields.iter_mut().for_each(truncate_value);
            }
            Event::Message { content, .. } => truncate_value(content),
            _ => {}
        }
        if self.kept.len() == MAX_EVENTS {
            self.kept.pop_front();
        }
        self.kept.push_back((format_now(), event));
        self.count += 1;
    }

    /// What is kept has no gaps, and the events that follow a gap are enough to fill it again.
    fn skip(&mut self, lost: u64) {
        self.kept.clear();
        self.count += lost;
    }
}

fn truncate_text(text: &mut String) {
    if text.len() > MAX_TEXT_SIZE {
        *text = format!("{}…", &text[..text.floor_char_boundary(MAX_TEXT_SIZE)]);
    }
}

fn truncate_value(value: &mut Value) {
    let mut text = value.to_string();
    if text.len() > MAX_TEXT_SIZE {
        truncate_text(&mut text);
        *value = text.into();
    }
}
