//! A debugger's session with a plugin's cell. `src/cell/debugger.rs` has the other half.

use std::sync::Arc;

use serde_json::Value;
use tokio::sync::mpsc;

use super::Plugin;
use super::runtime::cell::Cell;
use super::runtime::{PendingReply, PluginRuntime};
use super::supervisor::Deadline;
use crate::error::{Error, ErrorCode, Result};
use crate::protocol::DEBUGGER_METHOD;
use crate::protocol::output::Progress;
use crate::transport::frame::Kind;

/// Messages of the Chrome DevTools Protocol, in both directions. Dropping it detaches the debugger.
pub(crate) struct DebugSession {
    cell: Arc<Cell>,
    session: PendingReply,
    /// The channel bounds how much a request's progress may come to.
    messages: mpsc::UnboundedReceiver<String>,
}

impl Plugin {
    pub(crate) async fn debug(&self) -> Result<DebugSession> {
        let deadline = Deadline::after(self.entry.get_instance().limits.load_timeout);
        let runtime = self.entry.supervisor.start_runtime(deadline).await?;
        let cell = self.entry.get_instance().list_cells().into_iter().find(|cell| {
            std::ptr::addr_eq(&**cell, &*runtime) || cell.get_pid().is_some_and(|pid| runtime.get_pid() == Some(pid))
        });
        let cell = cell.ok_or_else(|| Error::new(ErrorCode::Unavailable, "the plugin is being reloaded"))?;
        let (sender, messages) = mpsc::unbounded_channel();
        let on_message = move |message| {
            if let Progress::Chunk { text } = message {
                let _ = sender.send(text);
            }
        };
        let mut session = cell.enqueue(DEBUGGER_METHOD, &Value::Null, Some(Arc::new(on_message)))?;
        cell.flush(&mut session, false);
        Ok(DebugSession { cell, session, messages })
    }
}

impl DebugSession {
    pub fn send(&self, message: &str) {
        self.cell.channel.send(Kind::Notice, self.session.id, DEBUGGER_METHOD, &Value::from(message));
    }

    /// `None` once the cell has gone, as it does at a reload.
    pub async fn receive(&mut self) -> Option<String> {
        self.messages.recv().await
    }
}

impl Drop for DebugSession {
    fn drop(&mut self) {
        self.cell.channel.send(Kind::Notice, self.session.id, DEBUGGER_METHOD, &Value::Null);
    }
}
