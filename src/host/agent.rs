//! What an embedding agent exchanges with plugins besides calls: events, prompts, skills and ticks.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::Host;
use super::broker::Tick;
use crate::error::{Error, ErrorCode, Result};

/// A part of the system prompt that a plugin contributes.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct PromptSection {
    /// The plugin's name.
    #[serde(default)]
    pub plugin: String,
    /// The section's name.
    pub name: String,
    /// Lower comes first.
    #[serde(default)]
    pub order: f64,
    /// Its text.
    pub text: String,
    /// Whether the plugin means it to replace all other sections.
    #[serde(default)]
    pub complete: bool,
}

/// Instructions that a plugin offers the model for one kind of task.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Skill {
    /// The plugin's name.
    #[serde(default)]
    pub plugin: String,
    /// The skill's name.
    pub name: String,
    /// When to use it.
    #[serde(default)]
    pub description: String,
    /// The instructions.
    #[serde(default)]
    pub content: String,
}

impl Host {
    /// Tells plugins of something that happened in the agent, and waits for each in load order.
    /// Only plugins with the `calls` grant hear it. Gives their replies, each with its plugin's name.
    ///
    /// The dialects know `session:start`, `session:end`, `session:event`, `agent:turn-start`,
    /// `agent:turn-end`, `agent:chunk` and `agent:error`; `docs/embedding.md` has their payloads.
    pub async fn emit(&self, event: &str, payload: Value) -> Result<Vec<(String, Value)>> {
        if event.starts_with("tool:") || matches!(event, "tick" | "approval" | "config:change") {
            return Err(Error::new(ErrorCode::InvalidInput, format!("only the host itself emits \"{event}\"")));
        }
        let directories = &self.services.pipeline.session_directories;
        match (event, payload["session"].as_str(), payload["cwd"].as_str()) {
            ("session:start", Some(session), Some(cwd)) => directories.lock().insert(session.into(), cwd.into()),
            ("session:end", Some(session), _) => directories.lock().remove(session),
            _ => None,
        };
        Ok(self.services.pipeline.emit(event, &payload, None).await)
    }

    /// The sections that plugins want in the system prompt now, in order.
    pub async fn prompt(&self, session: Option<&str>) -> Vec<PromptSection> {
        let sections = self.collect_replies("prompt", session).await.into_iter();
        let mut sections: Vec<_> = sections.map(|(plugin, section)| PromptSection { plugin, ..section }).collect();
        sections.sort_by(|a, b| a.order.total_cmp(&b.order));
        sections
    }

    /// The skills that plugins offer now.
    pub async fn skills(&self, session: Option<&str>) -> Vec<Skill> {
        self.collect_replies("skills", session)
            .await
            .into_iter()
            .map(|(plugin, skill)| Skill { plugin, ..skill })
            .collect()
    }

    async fn collect_replies<T: DeserializeOwned>(&self, event: &str, session: Option<&str>) -> Vec<(String, T)> {
        let replies = self.services.pipeline.emit(event, &json!({ "session": session }), None).await;
        let items = replies
            .iter()
            .flat_map(|(plugin, reply)| reply.as_array().into_iter().flatten().map(move |item| (plugin, item)));
        items.filter_map(|(plugin, item)| Some((plugin.clone(), T::deserialize(item).ok()?))).collect()
    }

    /// Runs each plugin's tick in load order, and advances the agent's state. Ticks never overlap.
    pub async fn tick(&self) -> Result<Tick> {
        self.services.ticker.tick().await
    }

    /// Ticks now and then after each `interval`, or with `None` stops doing so.
    pub fn tick_every(&self, interval: Option<Duration>) {
        self.services.ticker.schedule(interval);
    }
}
