//! Delivers the broker's events to the host.

use std::io;
use std::sync::mpsc::{Sender, channel};

use super::{BrokerEvent, spawn_thread};

/// Runs the host's callback on a thread of its own. The threads that perform calls have no umask and
/// none of root's capabilities, and the callback, which writes the audit trail, needs both.
pub(super) struct EventSender(Sender<(BrokerEvent, Sender<()>)>);

impl EventSender {
    /// Starts the thread, which ends when this value is dropped.
    pub fn start(on_event: Box<dyn Fn(BrokerEvent) + Send + Sync>) -> io::Result<Self> {
        let (sender, receiver) = channel::<(BrokerEvent, Sender<()>)>();
        spawn_thread(move || {
            for (event, _completion) in receiver {
                on_event(event);
            }
        })?;
        Ok(Self(sender))
    }

    /// Returns once the callback has, so that a denial is recorded before its call fails.
    pub fn send(&self, event: BrokerEvent) {
        let (completion, completed) = channel();
        if self.0.send((event, completion)).is_ok() {
            let _ = completed.recv();
        }
    }
}
