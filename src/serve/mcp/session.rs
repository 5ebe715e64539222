//! The state of one client that has made the handshake.

use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;
use rmcp::model::{CustomNotification, LoggingLevel, ServerJsonRpcMessage, ServerNotification};
use rmcp::{Peer, RoleServer};
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::SetOnce;
use uuid::Uuid;

use super::router::ServerMessage;
use super::subscriptions::Subscriptions;
use crate::serve::lines::LineWriter;

pub(super) const LOG_METHOD: &str = "notifications/message";
pub(super) const RESOURCE_UPDATED_METHOD: &str = "notifications/resources/updated";
/// Notifications that are written before the handshake ends would precede its response, so this many are kept.
const MAX_EARLY_NOTIFICATIONS: usize = 64;

#[derive(Default)]
pub(super) struct Session {
    /// Created at the first call of a server.
    pub id: OnceLock<Uuid>,
    /// Set when the client says that it is initialized.
    pub peer: SetOnce<Peer<RoleServer>>,
    /// Until the client sets one, it gets servers' log messages and no other plugin's.
    pub level: Mutex<Option<LoggingLevel>>,
    pub subscriptions: Subscriptions,
    /// Standard output. Writing to it directly keeps a notification ahead of the result that follows it.
    writer: Option<Arc<LineWriter>>,
    early_notifications: Mutex<Vec<ServerNotification>>,
}

/// Whether the log message with `params` is at `min_level` or above.
pub(super) fn is_logged(params: &Value, min_level: LoggingLevel) -> bool {
    !LoggingLevel::deserialize(&params["level"]).is_ok_and(|level| (level as u8) < min_level as u8)
}

pub(super) fn create_notification(method: &str, params: Value) -> ServerNotification {
    ServerNotification::CustomNotification(CustomNotification::new(method, Some(params).filter(Value::is_object)))
}

impl Session {
    pub fn with_writer(writer: Arc<LineWriter>) -> Self {
        Self { writer: Some(writer), ..Self::default() }
    }

    pub fn mark_initialized(&self, peer: Peer<RoleServer>) {
        let mut early_notifications = self.early_notifications.lock();
        let _ = self.peer.set(peer);
        early_notifications.drain(..).for_each(|notification| self.write(notification));
    }

    /// Returns the notifications that this client gets for `message`. A client that shares its servers with
    /// others gets only what it has subscribed to.
    pub fn convert_message(&self, message: &ServerMessage) -> Vec<ServerNotification> {
        let is_exclusive = self.writer.is_some();
        let is_forwarded = match message.method.as_str() {
            LOG_METHOD => self.level.lock().map_or(is_exclusive, |level| is_logged(&message.params, level)),
            RESOURCE_UPDATED_METHOD => match self.subscriptions.convert_update(message) {
                updates if updates.is_empty() => is_exclusive,
                updates => return updates,
            },
            _ => is_exclusive,
        };
        is_forwarded.then(|| create_notification(&message.method, message.params.clone())).into_iter().collect()
    }

    /// Writes `message` to standard output. It is discarded if the client has too much unread output.
    pub fn write_notification(&self, message: &ServerMessage) {
        let mut early_notifications = self.early_notifications.lock();
        for notification in self.convert_message(message) {
            if self.peer.initialized() {
                self.write(notification);
            } else if early_notifications.len() < MAX_EARLY_NOTIFICATIONS {
                early_notifications.push(notification);
            }
        }
    }

    fn write(&self, notification: ServerNotification) {
        if let Some(writer) = self.writer.as_ref().filter(|writer| writer.has_notification_capacity()) {
            writer.send(&ServerJsonRpcMessage::notification(notification));
        }
    }
}
