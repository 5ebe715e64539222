//! Where plugins' logs and output go.

use serde::{Deserialize, Serialize};
use serde_json::Value;

/// How much a record matters.
#[derive(Clone, Copy, Debug, Eq, Ord, PartialEq, PartialOrd, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "lowercase")]
pub enum Level {
    /// For the plugin's author.
    Debug,
    /// Normal operation.
    Info,
    /// A line that the plugin or its subprocess printed.
    Output,
    /// A denial, or something else that the operator should know.
    Warn,
    /// Something failed.
    Error,
}

/// One record of a plugin, or of the host about a plugin. Its secrets are masked already.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[non_exhaustive]
pub struct LogRecord {
    /// The plugin's name.
    pub plugin: String,
    /// How much it matters.
    pub level: Level,
    /// What it says.
    pub message: String,
    /// The values that came with it.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub fields: Option<Value>,
}

/// Receives every record. The default passes them to `tracing`, with the target `plugcell`.
pub trait Log: Send + Sync + 'static {
    /// Called on the host's own tasks, so it should not block for long.
    fn write(&self, record: &LogRecord);
}

impl<F: Fn(&LogRecord) + Send + Sync + 'static> Log for F {
    fn write(&self, record: &LogRecord) {
        self(record);
    }
}
