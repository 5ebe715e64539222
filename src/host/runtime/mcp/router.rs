//! Takes what a server sends of its own accord to whoever it is for.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::Value;
use tokio::sync::watch;

use super::client::{ClientSlot, McpClient, McpContext};
use super::roots::RootsBarrier;
use crate::host::runtime::OnProgress;
use crate::host::telemetry::PluginLogger;
use crate::protocol::log::Level;
use crate::protocol::mcp::McpError;
use crate::protocol::output::Progress;

/// How many changes the server has announced of its tools, its prompts and its resources.
pub(super) type ChangeCounts = [u64; 3];

const LIST_CHANGES: [&str; 3] =
    ["notifications/tools/list_changed", "notifications/prompts/list_changed", "notifications/resources/list_changed"];

struct RunningCall {
    client: Option<Arc<dyn McpClient>>,
    session: Option<String>,
    on_progress: Option<OnProgress>,
    /// Bytes of progress that it may still report.
    progress_budget: usize,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
struct ProgressParams {
    progress_token: u32,
    progress: f64,
    total: Option<f64>,
    message: Option<String>,
}

pub(super) struct Router {
    pub logger: Arc<PluginLogger>,
    host_client: Arc<ClientSlot>,
    /// By id, which is also the progress token.
    calls: Mutex<BTreeMap<u32, RunningCall>>,
    pub change_counts: watch::Sender<ChangeCounts>,
    pub roots: RootsBarrier,
}

impl Router {
    pub fn new(logger: Arc<PluginLogger>, host_client: Arc<ClientSlot>) -> Self {
        Self {
            logger,
            host_client,
            calls: Mutex::default(),
            change_counts: watch::Sender::default(),
            roots: RootsBarrier::default(),
        }
    }

    pub fn add_call(&self, id: u32, context: &McpContext, on_progress: Option<OnProgress>, progress_budget: usize) {
        let (client, session) = (context.client.clone(), context.session.clone());
        self.calls.lock().insert(id, RunningCall { client, session, on_progress, progress_budget });
    }

    pub fn remove_call(&self, id: u32) {
        self.calls.lock().remove(&id);
    }

    /// A message on standard output does not say which call caused it. If the running calls belong to several
    /// sessions, none of them gets it, since it may contain another's data.
    fn find_client(&self) -> Option<Arc<dyn McpClient>> {
        let calls = self.calls.lock();
        let session = calls.values().next().map(|call| &call.session);
        let is_one_session = calls.values().all(|call| Some(&call.session) == session);
        let newest = calls.values().rev().find_map(|call| call.client.clone()).filter(|_| is_one_session);
        newest.or_else(|| self.host_client.get())
    }

    /// Answers a request of the server's. `client` is that of the call which it is known to belong to.
    pub async fn answer_request(
        &self,
        client: Option<Arc<dyn McpClient>>,
        method: &str,
        params: Value,
    ) -> Result<Value, McpError> {
        if method == "ping" {
            return Ok(Value::Object(Default::default()));
        }
        let client = client.or_else(|| self.find_client()).ok_or_else(|| McpError::method_not_found(method))?;
        client.handle_request(&self.logger.get_name(), method, params).await
    }

    /// Called as each notification is read, so that it is in order with responses. `size` is its length in bytes.
    pub fn route_notification(&self, method: &str, params: Value, size: usize) {
        if let Some(index) = LIST_CHANGES.iter().position(|name| *name == method) {
            return self.change_counts.send_modify(|counts| counts[index] += 1);
        }
        match method {
            "notifications/progress" => self.route_progress(params, size),
            "notifications/subscriptions/acknowledged" => {}
            _ if !self.logger.admit_record(size) => {}
            "notifications/message" => self.route_log_message(method, params),
            _ => {
                if let Some(client) = self.host_client.get() {
                    client.handle_notification(&self.logger.get_name(), method, params);
                }
            }
        }
    }

    fn route_progress(&self, params: Value, size: usize) {
        let Ok(ProgressParams { progress_token, progress, total, message }) = serde_json::from_value(params) else {
            return;
        };
        let on_progress = self.calls.lock().get_mut(&progress_token).and_then(|call| {
            call.progress_budget = call.progress_budget.checked_sub(size)?;
            call.on_progress.clone()
        });
        if let Some(on_progress) = on_progress {
            on_progress(Progress::Progress { progress, total, message });
        }
    }

    fn route_log_message(&self, method: &str, mut params: Value) {
        if let Some(client) = self.find_client() {
            self.logger.masker.mask_value(&mut params);
            return client.handle_notification(&self.logger.get_name(), method, params);
        }
        let level = match params["level"].as_str() {
            Some("debug") => Level::Debug,
            Some("info" | "notice") | None => Level::Info,
            Some("warning") => Level::Warn,
            Some(_) => Level::Error,
        };
        let data = &params["data"];
        self.logger.write(level, data.as_str().map_or_else(|| data.to_string(), str::to_owned), None);
    }
}
