//! The embedder's part in the pipeline: its policy, and its answers to plugins' questions.

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Result;

/// A call of a tool, as policy and hooks see it.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct ToolCall {
    /// The same through every stage of one call.
    pub id: String,
    /// The plugin that owns the tool, or `host`.
    pub plugin: String,
    /// The tool's name.
    pub tool: String,
    /// Its input.
    pub input: Value,
    /// The agent's session, if the caller named one.
    pub session: Option<String>,
}

/// Allows or refuses each tool call. It is asked before any plugin, and again after any plugin has
/// changed the input. Its time counts against the call's deadline.
#[async_trait]
pub trait Policy: Send + Sync + 'static {
    /// Allows the call, or gives the reason not to.
    async fn check(&self, call: &ToolCall) -> Result<(), String>;
}

#[async_trait]
impl<F: Fn(&ToolCall) -> Result<(), String> + Send + Sync + 'static> Policy for F {
    async fn check(&self, call: &ToolCall) -> Result<(), String> {
        self(call)
    }
}

/// A plugin's question whether a tool may run.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Approval {
    /// The plugin that asks.
    #[serde(default)]
    pub plugin: String,
    /// The tool in question.
    pub tool: String,
    /// Why it asks.
    pub reason: Option<String>,
    /// The agent's session.
    pub session: Option<String>,
}

/// Puts plugins' questions to the user. Without one, a gate that asks denies. The wait for an
/// answer does not count against the call's deadline.
#[async_trait]
pub trait Approver: Send + Sync + 'static {
    /// Whether the tool may run this once.
    async fn approve(&self, request: &Approval) -> bool;
}

#[async_trait]
impl<F: Fn(&Approval) -> bool + Send + Sync + 'static> Approver for F {
    async fn approve(&self, request: &Approval) -> bool {
        self(request)
    }
}
