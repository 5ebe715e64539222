//! Resource subscriptions: each client's, and the ones on servers that clients share.

use std::collections::HashMap;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use rmcp::ErrorData;
use rmcp::model::{ResourceUpdatedNotification, ResourceUpdatedNotificationParam, ServerNotification};
use serde::Deserialize;
use serde_json::json;

use super::router::ServerMessage;
use super::{resources, to_protocol_error};
use crate::host::Plugin;
use crate::serve::Directory;

/// Resources that one session or one `subscriptions/listen` request may subscribe to.
const MAX_RESOURCES: usize = 1000;
const MAX_URI_LENGTH: usize = 256;
const MAX_SERVER_URI_LENGTH: usize = 4096;

/// The subscriptions that servers have, by the server's name and its own URI.
#[derive(Default)]
pub(super) struct ServerSubscriptions(Mutex<HashMap<(String, String), Weak<ServerSubscription>>>);

/// The server is unsubscribed when the last client drops this.
struct ServerSubscription {
    plugin: Plugin,
    uri: String,
    table: Arc<ServerSubscriptions>,
}

impl ServerSubscriptions {
    async fn subscribe(self: &Arc<Self>, plugin: Plugin, uri: String) -> Result<Arc<ServerSubscription>, ErrorData> {
        let subscription = {
            let mut table = self.0.lock();
            let entry = table.entry((plugin.name().to_owned(), uri.clone())).or_default();
            let subscription = entry
                .upgrade()
                .unwrap_or_else(|| Arc::new(ServerSubscription { plugin, uri, table: Arc::clone(self) }));
            *entry = Arc::downgrade(&subscription);
            subscription
        };
        let request = subscription.plugin.request_mcp("resources/subscribe", json!({ "uri": subscription.uri }));
        request.into_raw().await.map_err(to_protocol_error)?;
        Ok(subscription)
    }

    /// Unsubscribes the server from `uri`, unless that is done or a client has subscribed again.
    async fn unsubscribe_if_unused(&self, plugin: &Plugin, uri: &str) {
        {
            let (mut table, key) = (self.0.lock(), (plugin.name().to_owned(), uri.to_owned()));
            if table.get(&key).is_none_or(|entry| entry.strong_count() > 0) {
                return;
            }
            table.remove(&key);
        }
        // The client gets no further updates whether or not this succeeds.
        let _ = plugin.request_mcp("resources/unsubscribe", json!({ "uri": uri })).into_raw().await;
    }
}

impl Drop for ServerSubscription {
    fn drop(&mut self) {
        let (table, plugin, uri) = (Arc::clone(&self.table), self.plugin.clone(), std::mem::take(&mut self.uri));
        if let Ok(runtime) = tokio::runtime::Handle::try_current() {
            runtime.spawn(async move { table.unsubscribe_if_unused(&plugin, &uri).await });
        }
    }
}

/// One client's subscriptions, by the URI that it used. plugcell's own resources have `None`.
#[derive(Default)]
pub(super) struct Subscriptions(Mutex<HashMap<String, Option<Arc<ServerSubscription>>>>);

fn get_max_uri_length(directory: Option<&Directory>) -> usize {
    let has_servers = directory.is_some_and(|directory| !directory.get_table().servers.is_empty());
    if has_servers { MAX_SERVER_URI_LENGTH } else { MAX_URI_LENGTH }
}

/// Removes the `uris` that exceed the limits. The subscription's acknowledgement lists the rest.
pub(super) fn limit_resources(directory: Option<&Directory>, uris: &mut Vec<String>) {
    let max_length = get_max_uri_length(directory);
    uris.retain(|uri| uri.len() <= max_length);
    uris.truncate(MAX_RESOURCES);
}

impl Subscriptions {
    pub async fn add(
        &self,
        directory: &Directory,
        shared: &Arc<ServerSubscriptions>,
        uri: String,
    ) -> Result<(), ErrorData> {
        let max_length = get_max_uri_length(Some(directory));
        let check_limits = |known: &HashMap<String, _>| {
            if uri.len() <= max_length && (known.len() < MAX_RESOURCES || known.contains_key(&uri)) {
                return Ok(());
            }
            let message =
                format!("a session may subscribe to at most {MAX_RESOURCES} URIs of at most {max_length} bytes each");
            Err(ErrorData::invalid_params(message, None))
        };
        check_limits(&self.0.lock())?;
        let subscription = match resources::find_server(&directory.get_table(), &uri) {
            Some((name, own_uri)) => {
                let plugin = directory.host().plugin(&name).map_err(to_protocol_error)?;
                Some(shared.subscribe(plugin, own_uri).await?)
            }
            None => None,
        };
        let mut known = self.0.lock();
        check_limits(&known)?;
        known.insert(uri, subscription);
        Ok(())
    }

    pub async fn remove(&self, uri: &str) {
        let Some(subscription) = self.0.lock().remove(uri).flatten() else { return };
        let (table, plugin, own_uri) =
            (Arc::clone(&subscription.table), subscription.plugin.clone(), subscription.uri.clone());
        drop(subscription);
        table.unsubscribe_if_unused(&plugin, &own_uri).await;
    }

    pub fn contains(&self, uri: &str) -> bool {
        self.0.lock().contains_key(uri)
    }

    /// Converts a server's `notifications/resources/updated` for the subscriptions to its resource or to a parent.
    pub fn convert_update(&self, message: &ServerMessage) -> Vec<ServerNotification> {
        let Ok(params) = ResourceUpdatedNotificationParam::deserialize(&message.params) else { return Vec::new() };
        let publish = |(published, subscription): (&String, &Option<Arc<ServerSubscription>>)| {
            let own_uri = &subscription.as_ref().filter(|found| found.plugin.name() == message.plugin)?.uri;
            let suffix = params.uri.strip_prefix(own_uri.as_str())?;
            (suffix.is_empty() || suffix.starts_with(['/', '?', '#']) || own_uri.ends_with('/'))
                .then(|| format!("{published}{suffix}"))
        };
        let mut uris: Vec<String> = self.0.lock().iter().filter_map(publish).collect();
        uris.sort();
        uris.dedup();
        let create_update = |uri| {
            let mut params = params.clone();
            params.uri = uri;
            ServerNotification::ResourceUpdatedNotification(ResourceUpdatedNotification::new(params))
        };
        uris.into_iter().map(create_update).collect()
    }
}
