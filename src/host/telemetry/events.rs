//! What a host reports to its embedder.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::error::Error;
use crate::grants::Permission;
use crate::protocol::log::LogRecord;

/// Something that happened in a [`Host`](crate::Host).
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(rename = "HostEvent"))]
#[serde(tag = "event", rename_all = "snake_case")]
#[non_exhaustive]
pub enum Event {
    /// A plugin logged or printed something.
    Log(LogRecord),
    /// A plugin was refused something, or with auditing on was allowed it.
    Audit(Audit),
    /// A plugin was loaded, reloaded or unloaded, or changed what it offers.
    Changed {
        /// Its name.
        plugin: String,
    },
    /// A plugin's cell ended. The next call starts a new one.
    Crashed {
        /// Its name.
        plugin: String,
        /// Why.
        #[cfg_attr(test, ts(as = "crate::error::Failure"))]
        error: Error,
    },
    /// A plugin has something to say to the agent.
    Message {
        /// Its name.
        plugin: String,
        /// The agent's session.
        session: String,
        /// `send` for the next turn, `steer` or `inject` for this one, `conclude` or `cancel`.
        kind: String,
        /// The message, in the plugin's own dialect.
        content: Value,
    },
}

/// One access that a plugin tried.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[non_exhaustive]
pub struct Audit {
    /// RFC 3339 time.
    pub time: String,
    /// The plugin's name.
    pub plugin: String,
    /// What it tried.
    pub access: Permission,
    /// Whether it was allowed.
    pub allowed: bool,
}
