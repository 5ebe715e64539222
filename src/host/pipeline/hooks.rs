//! Sending one event to one plugin's listener, or to each.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio::time::Instant;

use super::{Approval, Origin, Pipeline};
use crate::error::{Error, ErrorCode, Result};
use crate::host::registry::PluginEntry;
use crate::host::runtime::decode_reply;
use crate::host::supervisor::{Deadline, Request};
use crate::protocol::catalog::is_guard_hook;
use crate::transport::body::{self, Plain};
use crate::transport::frame::Frame;

/// On whose behalf, and by when, a hook runs.
#[derive(Clone, Default)]
pub(crate) struct HookContext {
    /// The deadline of the call that it belongs to. Without one, it has the time to start the plugin too.
    pub deadline: Option<Deadline>,
    /// Instead of the plugin's hook timeout.
    pub timeout: Option<Duration>,
    pub origin: Option<Origin>,
}

#[derive(Serialize)]
#[serde(rename_all = "camelCase")]
struct HookRequest<'a, P> {
    event: &'a str,
    payload: &'a P,
    /// Fails the request if the plugin has no such listener yet.
    is_required: bool,
}

impl HookContext {
    /// Runs `entry`'s listener. Gives `None` if it has no reply, or if the plugin has been unloaded meanwhile.
    pub(super) async fn send_with<T>(
        &self,
        entry: &PluginEntry,
        event: &str,
        payload: &(impl Serialize + Sync),
        decode: fn(&Frame) -> serde_json::Result<Option<T>>,
    ) -> Result<Option<T>> {
        let limits = entry.get_instance().limits.clone();
        let timeout = self.timeout.unwrap_or(limits.hook_timeout);
        let own = self.origin.as_ref().and_then(|origin| origin.find_unsupervised(entry));
        // This call may be part of one that the plugin's start-up waits for, so it cannot wait for the start-up.
        let starting =
            (own.is_none() && self.origin.is_some()).then(|| entry.startup_callers.lock().last().cloned()).flatten();
        let request = Request {
            method: "hook",
            body: Box::new(Plain(HookRequest { event, payload, is_required: starting.is_some() })),
            activity: &format!("its {event} hook"),
            deadline: self.deadline.unwrap_or_else(|| Deadline::after(limits.load_timeout.saturating_add(timeout))),
            timeout,
            on_progress: None,
            mcp: None,
        };
        let reply = match own.or(starting) {
            Some(runtime) => entry.supervisor.request_from(runtime, request).await,
            None => entry.supervisor.request(request).await,
        };
        // Unloading a guard removes its checks. A shutdown does not.
        let may_skip = || !(entry.is_shutting_down.load(Relaxed) && is_guard_hook(event));
        match reply {
            Err(error) if error.code == ErrorCode::NotFound && entry.supervisor.is_stopped() && may_skip() => Ok(None),
            Err(error) if error.code == ErrorCode::Timeout && self.timeout.is_none() && !self.has_expired() => {
                Err(Error::new(ErrorCode::Timeout, format!("{error} (--hook-timeout)")))
            }
            reply => reply
                .and_then(|frame| decode_reply(&entry.name, &frame, decode))
                .map_err(|error| entry.get_instance().logger.masker.mask_error(error)),
        }
    }

    pub async fn send<T: DeserializeOwned>(
        &self,
        entry: &PluginEntry,
        event: &str,
        payload: &(impl Serialize + Sync),
    ) -> Result<Option<T>> {
        self.send_with(entry, event, payload, body::decode_bounded).await
    }

    /// Runs a listener whose failure is only logged.
    pub async fn notify(&self, entry: &PluginEntry, event: &str, payload: &(impl Serialize + Sync)) -> Option<Value> {
        self.send(entry, event, payload).await.unwrap_or_else(|error| {
            entry.get_instance().logger.warn_within_rate(format!("its {event} hook failed: {error}"));
            None
        })
    }

    pub(super) fn has_expired(&self) -> bool {
        self.deadline.is_some_and(|deadline| deadline.instant <= Instant::now())
    }
}

impl Pipeline {
    /// Runs each listener of `event` in turn. Gives the replies, each with its plugin's name.
    pub async fn emit(&self, event: &str, payload: &Value, origin: Option<Origin>) -> Vec<(String, Value)> {
        let (context, mut replies) = (HookContext { origin, ..HookContext::default() }, Vec::new());
        for entry in self.registry.get_hooks().list_listeners(event, None) {
            replies.extend(context.notify(&entry, event, payload).await.map(|reply| (entry.name.to_string(), reply)));
        }
        replies
    }

    /// Asks the plugins that answer approvals, and then the embedder. `None` if nobody answers.
    pub async fn request_approval(self: &Arc<Self>, request: &Approval, origin: Option<Origin>) -> Option<bool> {
        for entry in self.registry.get_hooks().list_listeners("approval", None) {
            let context = HookContext {
                deadline: None,
                timeout: Some(entry.get_instance().limits.call_timeout),
                origin: origin.clone(),
            };
            if let Some(answer) = context.send(&entry, "approval", request).await.unwrap_or(Some(false)) {
                return Some(answer);
            }
        }
        Some(self.approver.as_ref()?.approve(request).await)
    }
}
