//! Ticks: each runs the plugins' tick hooks in turn, and advances the agent's stored state.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use serde::Serialize;
use serde_json::json;
use tokio_util::task::AbortOnDropHandle;

use super::state::limit_storage_time;
use crate::dialect::clarkos::{AgentRecord, AgentState};
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Service;
use crate::host::pipeline::{HookContext, Pipeline};
use crate::storage::{StateBackend, StateSession, StateWrite};

/// Where the agent's own state is stored. No plugin's key has a colon.
const AGENT_OWNER: &str = ":agent";
const AGENT_KEY: &str = "agent";
/// How many of the recent logs a tick hook sees.
const SHOWN_LOGS: usize = 5;

/// What came of one tick.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Tick {
    /// False if the agent is in cryo.
    pub success: bool,
    /// The state after it.
    pub state: AgentState,
    /// One line about it.
    pub summary: String,
}

pub(crate) struct Ticker {
    pipeline: Arc<Pipeline>,
    state: Arc<dyn StateBackend>,
    running: tokio::sync::Mutex<()>,
    schedule: Mutex<Option<AbortOnDropHandle<()>>>,
}

impl Ticker {
    pub(super) fn new(pipeline: Arc<Pipeline>, state: Arc<dyn StateBackend>) -> Self {
        Self { pipeline, state, running: tokio::sync::Mutex::default(), schedule: Mutex::default() }
    }

    async fn open_agent(&self) -> Result<(Arc<dyn StateSession>, AgentRecord)> {
        let session = self.state.open(AGENT_OWNER, usize::MAX);
        let entries = limit_storage_time(self.pipeline.limits.call_timeout, session.read_changes()).await??.entries;
        let json = entries.into_iter().find(|(key, _)| key == AGENT_KEY).and_then(|(_, json)| json);
        let damaged = |cause| Error::new(ErrorCode::Storage, format!("the agent's state is damaged: {cause}"));
        Ok((session, serde_json::from_str(json.as_deref().unwrap_or("{}")).map_err(damaged)?))
    }

    pub(super) async fn read_agent(&self) -> Result<AgentRecord> {
        Ok(self.open_agent().await?.1)
    }

    pub async fn tick(&self) -> Result<Tick> {
        let timeout = self.pipeline.limits.call_timeout;
        let busy = |_| {
            Error::new(ErrorCode::Timeout, "the previous tick did not finish in time")
                .with_help("allow more time with --timeout")
        };
        let _running = tokio::time::timeout(timeout, self.running.lock()).await.map_err(busy)?;
        let (session, mut agent) = self.open_agent().await?;
        if agent.state.cryo {
            return Ok(Tick { success: false, state: agent.state, summary: "the agent is in cryo".to_owned() });
        }
        for entry in self.pipeline.registry.get_hooks().list_listeners("tick", None) {
            let instance = entry.get_instance();
            let context = HookContext { timeout: Some(instance.limits.call_timeout), ..HookContext::default() };
            let payload = json!({ "state": agent.state, "recentLogs": agent.recent_logs.iter().take(SHOWN_LOGS).collect::<Vec<_>>() });
            match context.send::<AgentState>(&entry, "tick", &payload).await {
                Err(error) => instance.logger.warn(format!("its tick failed: {error}")),
                Ok(Some(state)) if !state.is_valid() => {
                    instance.logger.warn("its tick left an invalid state, which is ignored")
                }
                Ok(Some(state)) if state != agent.state && instance.permissions.require(Service::Agent).is_ok() => {
                    agent.state = state
                }
                Ok(_) => {}
            }
        }
        let summary = agent.complete_tick();
        let write =
            StateWrite { key: AGENT_KEY.to_owned(), json: Some(json!(agent).to_string()), ..StateWrite::default() };
        limit_storage_time(timeout, session.write(vec![write])).await?.into_iter().collect::<Result<()>>()?;
        limit_storage_time(timeout, session.close()).await?;
        Ok(Tick { success: true, state: agent.state, summary })
    }

    /// Ticks now and then after each `interval`, or with `None` stops doing so.
    pub fn schedule(self: &Arc<Self>, interval: Option<Duration>) {
        let ticker = Arc::downgrade(self);
        *self.schedule.lock() = interval.map(|interval| {
            AbortOnDropHandle::new(tokio::spawn(async move {
                while let Some(ticker) = ticker.upgrade() {
                    // Its own task, so that a plugin that stops the ticks does not cut this one short.
                    if let Ok(Err(error)) = tokio::spawn(async move { ticker.tick().await }).await {
                        tracing::warn!(target: "plugcell", "a tick failed: {error}");
                    }
                    tokio::time::sleep(interval).await;
                }
            }))
        });
    }
}
