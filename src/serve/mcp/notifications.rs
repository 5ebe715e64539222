//! Notifications that no request causes: changes of lists and resources, and plugins' logs.

use std::sync::Arc;

use parking_lot::Mutex;
use rmcp::model::{
    LoggingLevel, LoggingMessageNotification, LoggingMessageNotificationParam, ResourceUpdatedNotification,
    ResourceUpdatedNotificationParam, ServerNotification,
};
use rmcp::service::SubscriptionSink;
use rmcp::{Peer, RoleServer};
use serde_json::json;
use tokio::sync::broadcast::{Receiver, error::RecvError};

use super::resources;
use super::router::{ClientRouter, ServerMessage};
use super::session::{RESOURCE_UPDATED_METHOD, Session};
use super::subscriptions::Subscriptions;
use crate::host::Event;
use crate::protocol::log::{Level, LogRecord};
use crate::serve::Directory;
use crate::serve::directory::ToolTable;

/// The host's events, and the table that the client was last notified of.
struct NotificationSource<'a> {
    directory: &'a Directory,
    events: Receiver<Event>,
    table: Arc<ToolTable>,
}

impl<'a> NotificationSource<'a> {
    fn new(directory: &'a Directory) -> Self {
        Self { directory, events: directory.host().events(), table: directory.get_table() }
    }

    /// The notifications of the next event, with logs only from `level` up. This method is cancel safe.
    async fn next(&mut self, level: &Mutex<Option<LoggingLevel>>) -> Option<Vec<ServerNotification>> {
        Some(match self.events.recv().await {
            // A server's records are its standard error. It sends its own log messages.
            Ok(Event::Log(record)) if self.table.servers.iter().any(|(name, _)| *name == record.plugin) => Vec::new(),
            Ok(Event::Log(record)) => level.lock().and_then(|level| convert_log(record, level)).into_iter().collect(),
            Ok(Event::Changed { plugin }) => self.list_changes(Some(&plugin)),
            Err(RecvError::Lagged(_)) => self.list_changes(None),
            Ok(_) => Vec::new(),
            Err(RecvError::Closed) => return None,
        })
    }

    fn list_changes(&mut self, plugin: Option<&str>) -> Vec<ServerNotification> {
        let before = std::mem::replace(&mut self.table, self.directory.get_table());
        let [has_new_tools, has_new_prompts, has_new_resources] =
            match (before.get_sole_server(), self.table.get_sole_server()) {
                (Some((_, old)), Some((_, new))) => [
                    old.tools != new.tools,
                    old.prompts != new.prompts,
                    old.resources != new.resources || old.resource_templates != new.resource_templates,
                ],
                _ => [!Arc::ptr_eq(&before, &self.table); 3],
            };
        // Skills are in no catalog, so a plugin with some may have changed them.
        let found = plugin.and_then(|name| self.directory.host().plugin(name).ok());
        let has_skills = found.is_some_and(|plugin| plugin.catalog().hooks.iter().any(|hook| hook == "skills"));
        let lists = [
            (has_new_tools, ServerNotification::ToolListChangedNotification(Default::default())),
            (has_new_prompts || has_skills, ServerNotification::PromptListChangedNotification(Default::default())),
            (has_new_resources, ServerNotification::ResourceListChangedNotification(Default::default())),
        ];
        let updates = plugin.into_iter().flat_map(resources::build_uris).map(|uri| {
            let updated = ResourceUpdatedNotification::new(ResourceUpdatedNotificationParam::new(uri));
            ServerNotification::ResourceUpdatedNotification(updated)
        });
        lists.into_iter().filter_map(|(is_due, notification)| is_due.then_some(notification)).chain(updates).collect()
    }
}

/// Returns the next notification of a server, and skips those that `receiver` has missed.
async fn receive_message(receiver: &mut Receiver<Arc<ServerMessage>>) -> Option<Arc<ServerMessage>> {
    loop {
        match receiver.recv().await {
            Err(RecvError::Lagged(_)) => {}
            result => return result.ok(),
        }
    }
}

/// A record as a notification, unless its level is below `min_level`.
pub(super) fn convert_log(record: LogRecord, min_level: LoggingLevel) -> Option<ServerNotification> {
    let level = match record.level {
        Level::Debug => LoggingLevel::Debug,
        Level::Info | Level::Output => LoggingLevel::Info,
        Level::Warn => LoggingLevel::Warning,
        Level::Error => LoggingLevel::Error,
    };
    (level as u8 >= min_level as u8).then(|| {
        let data = match record.fields {
            Some(fields) => json!({ "message": record.message, "fields": fields }),
            None => record.message.into(),
        };
        let message = LoggingMessageNotificationParam::new(level, data).with_logger(record.plugin);
        ServerNotification::LoggingMessageNotification(LoggingMessageNotification::new(message))
    })
}

/// Until 2026-07-28, a session is notified of every list, and of the logs and resources that it asked for.
pub(super) async fn forward_to_session(
    directory: &Directory,
    router: &ClientRouter,
    session: &Session,
    peer: &Peer<RoleServer>,
) {
    let is_subscribed = |notification: &ServerNotification| match notification {
        ServerNotification::ResourceUpdatedNotification(updated) => session.subscriptions.contains(&updated.params.uri),
        _ => true,
    };
    let (mut source, mut messages) = (NotificationSource::new(directory), router.notifications.subscribe());
    loop {
        let notifications: Vec<_> = tokio::select! {
            notifications = source.next(&session.level) => match notifications {
                Some(notifications) => notifications.into_iter().filter(is_subscribed).collect(),
                None => return,
            },
            Some(message) = receive_message(&mut messages) => session.convert_message(&message),
        };
        for notification in notifications {
            // It fails while a client over HTTP has no stream open, and the next may not.
            let _ = peer.send_notification(notification).await;
        }
    }
}

/// From 2026-07-28, a client subscribes, and the sink refuses what it did not ask for.
pub(super) async fn forward_to_subscription(directory: &Directory, router: &ClientRouter, sink: &SubscriptionSink) {
    let (mut source, no_logs) = (NotificationSource::new(directory), Mutex::new(None));
    let (mut messages, subscriptions) = (router.notifications.subscribe(), Subscriptions::default());
    for uri in sink.accepted().resource_subscriptions.clone().unwrap_or_default() {
        // The acknowledgement is already sent, so a URI that its server refuses just gets no updates.
        let _ = subscriptions.add(directory, &router.subscriptions, uri).await;
    }
    loop {
        let notifications = tokio::select! {
            notifications = source.next(&no_logs) => match notifications {
                Some(notifications) => notifications,
                None => return,
            },
            Some(message) = receive_message(&mut messages) => match message.method.as_str() {
                RESOURCE_UPDATED_METHOD => subscriptions.convert_update(&message),
                _ => Vec::new(),
            },
        };
        for notification in notifications {
            let _ = sink.send(notification).await;
        }
    }
}
