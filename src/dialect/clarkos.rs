//! The ClarkOS dialect, and the agent state that its plugins see at each tick.

use chrono::Timelike;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::descriptor::{Descriptor, Template, include_template_files};
use crate::protocol::Dialect;
use crate::time::format_now;

const MOODS: [&str; 6] = ["neutral", "expressive", "curious", "excited", "reflective", "concerned"];
const MAX_RECENT_LOGS: usize = 20;

pub(super) static DESCRIPTOR: Descriptor = Descriptor {
    template: Template {
        files: include_template_files!("clarkos": "manifest.json", "index.ts", "index.test.ts"),
        sdk_types: &[include_str!("../../templates/types/clarkos.d.ts")],
        sdk_package: None,
    },
    ..Descriptor::new(Dialect::Clarkos)
};

/// The state of the agent that ticks, as ClarkOS defines it.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct AgentState {
    /// `neutral`, `expressive`, `curious`, `excited`, `reflective` or `concerned`.
    pub mood: String,
    /// From 0 to 100.
    pub health: f64,
    /// `morning`, `day`, `evening` or `overnight`.
    pub routine: String,
    /// From 0 to 1.
    pub volatility: f64,
    /// What has happened so far.
    pub counters: Counters,
    /// RFC 3339 time.
    pub last_tick: Option<String>,
    /// While this is set, ticks fail.
    pub cryo: bool,
}

/// The counters of an [`AgentState`].
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
pub struct Counters {
    /// Ticks so far.
    pub ticks: u64,
    /// Feeds so far.
    pub feeds: u64,
}

impl Default for AgentState {
    fn default() -> Self {
        let (mood, routine) = ("neutral".to_owned(), "day".to_owned());
        Self {
            mood,
            health: 100.0,
            routine,
            volatility: 0.05,
            counters: Counters::default(),
            last_tick: None,
            cryo: false,
        }
    }
}

impl AgentState {
    /// Whether `mood`, `health` and `volatility` are within their documented ranges.
    pub(crate) fn is_valid(&self) -> bool {
        MOODS.contains(&&*self.mood) && (0.0..=100.0).contains(&self.health) && (0.0..=1.0).contains(&self.volatility)
    }

    /// Applies one tick at the local `hour`, from 0 to 23.
    pub(crate) fn advance(&mut self, hour: u32) {
        let (routine, gain) = match hour {
            6..=11 => ("morning", 0.5),
            12..=17 => ("day", -0.2),
            18..=23 => ("evening", -0.3),
            _ => ("overnight", 1.0),
        };
        routine.clone_into(&mut self.routine);
        self.health = (self.health + gain + (75.0 - self.health) * 0.02).clamp(0.0, 100.0);
        self.counters.ticks = self.counters.ticks.saturating_add(1);
        self.last_tick = Some(format_now());
    }
}

/// The agent's stored state and log.
#[derive(Default, Deserialize, Serialize)]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct AgentRecord {
    pub state: AgentState,
    /// The newest first.
    pub recent_logs: Vec<Value>,
}

impl AgentRecord {
    /// Advances the state by one tick and logs it. Returns the tick's summary.
    pub fn complete_tick(&mut self) -> String {
        self.state.advance(chrono::Local::now().hour());
        let AgentState { mood, health, routine, volatility, counters, last_tick, .. } = &self.state;
        let summary = format!("tick {}: {mood}, {routine}, health {health:.1}", counters.ticks);
        let log = json!({
            "id": format!("log_{}", counters.ticks), "ts": last_tick, "summary": summary, "detail": "",
            "mood": mood, "routine": routine, "volatility": volatility, "artifacts": [],
        });
        self.recent_logs.insert(0, log);
        self.recent_logs.truncate(MAX_RECENT_LOGS);
        summary
    }
}

#[cfg(test)]
mod tests {
    use super::{AgentRecord, MAX_RECENT_LOGS};

    #[test]
    fn ticks_keep_the_state_valid_and_the_log_bounded() {
        let mut record = AgentRecord::default();
        for tick_count in 1..=100 {
            assert!(record.complete_tick().starts_with(&format!("tick {tick_count}: ")));
            assert!(record.state.is_valid());
        }
        assert_eq!(record.recent_logs.len(), MAX_RECENT_LOGS);
        assert_eq!(record.recent_logs[0]["id"], "log_100");
    }
}
