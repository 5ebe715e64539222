//! Every method's parameters, read with errors that name the one at fault.

use std::time::Duration;

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use crate::error::{Error, ErrorCode, Result};

const LOAD: &[&str] = &[
    "source",
    "allow",
    "deny",
    "acceptAll",
    "config",
    "limits",
    "dialect",
    "export",
    "threaded",
    "lazy",
    "idleTimeoutMs",
];

/// The names that each method accepts. `docs/rpc.md` gives their meanings.
const METHODS: &[(&str, &[&str])] = &[
    ("call", &["plugin", "tool", "input", "arguments", "timeoutMs", "session", "progress"]),
    ("run", &["plugin", "command", "args", "timeoutMs", "session", "progress"]),
    ("cancel", &["id"]),
    ("progress", &["id", "progress"]),
    ("initialize", &["events", "memory", "llm", "policy", "approve", "consent"]),
    ("shutdown", &[]),
    ("load", LOAD),
    ("loadAll", &["plugins"]),
    ("reload", &["plugin"]),
    ("unload", &["plugin"]),
    ("install", &["source", "allow", "deny", "acceptAll", "config", "replace", "name", "args", "env"]),
    ("update", &["name", "allow", "deny", "acceptAll", "config", "check", "args", "env"]),
    ("remove", &["name", "purge", "force"]),
    ("enable", &["name"]),
    ("disable", &["name"]),
    ("installed", &[]),
    ("plugins", &[]),
    ("tools", &[]),
    ("describe", &["plugin"]),
    ("manifest", &["plugin"]),
    ("status", &["plugin"]),
    ("settings", &["plugin"]),
    ("configure", &["plugin", "changes"]),
    ("tick", &[]),
    ("tickEvery", &["intervalMs"]),
    ("emit", &["event", "payload"]),
    ("prompt", &["session"]),
    ("skills", &["session"]),
    ("addTool", &["name", "description", "inputSchema"]),
    ("removeTool", &["name"]),
    ("memory.find", &["text", "types", "tags", "order", "limit", "offset"]),
    ("memory.get", &["id"]),
    ("memory.put", &["id", "type", "text", "importance", "tags", "metadata", "created_at", "score"]),
    ("memory.delete", &["id"]),
];

/// The parameters of one request, or the members of an object among them.
pub(crate) struct Params {
    /// The method, or what the object is.
    pub owner: &'static str,
    members: Map<String, Value>,
}

impl Params {
    /// Fails with `NotFound` if there is no such method.
    pub fn for_method(method: &str, params: Value) -> Result<Self> {
        let unknown = || Error::unknown("plugcell", "method", method, METHODS.iter().map(|(name, _)| *name));
        let (owner, accepted) = METHODS.iter().find(|(name, _)| *name == method).ok_or_else(unknown)?;
        Self::new(owner, accepted, params)
    }

    /// A misspelt `deny` must not pass unnoticed, so a name that is not `accepted` is an error.
    pub fn new(owner: &'static str, accepted: &[&str], params: Value) -> Result<Self> {
        let members = match params {
            Value::Object(members) => members,
            Value::Null => Map::new(),
            Value::Array(items) if items.is_empty() => Map::new(),
            _ => {
                let message = format!("{owner}: the parameters must be an object, with names");
                return Err(Error::new(ErrorCode::InvalidInput, message));
            }
        };
        match members.keys().find(|key| !accepted.contains(&key.as_str())) {
            Some(key) => {
                let unknown = Error::unknown(&format!("\"{owner}\""), "parameter", key, accepted.iter().copied());
                Err(unknown.with_code(ErrorCode::InvalidInput))
            }
            None => Ok(Self { owner, members }),
        }
    }

    fn create_error(&self, message: impl std::fmt::Display) -> Error {
        Error::new(ErrorCode::InvalidInput, format!("{}: {:.400}", self.owner, message.to_string()))
    }

    /// Any JSON value, uncopied.
    pub fn value(&mut self, name: &str) -> Option<Value> {
        self.members.swap_remove(name)
    }

    /// A parameter that may be left out, or be null.
    pub fn optional<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.value(name).unwrap_or_default();
        serde_json::from_value(value).map_err(|cause| self.create_error(format!("\"{name}\": {cause}")))
    }

    pub fn or_default<T: DeserializeOwned + Default>(&mut self, name: &str) -> Result<T> {
        self.optional(name).map(Option::unwrap_or_default)
    }

    pub fn required<T: DeserializeOwned>(&mut self, name: &str) -> Result<T> {
        self.optional(name)?.ok_or_else(|| self.create_error(format!("\"{name}\" is missing")))
    }

    /// A number of milliseconds above zero.
    pub fn duration(&mut self, name: &str) -> Result<Option<Duration>> {
        let convert = |ms: f64| Duration::try_from_secs_f64(ms / 1000.0).ok().filter(|time| !time.is_zero());
        let given = self.optional::<f64>(name)?;
        let refuse = || self.create_error(format!("\"{name}\" must be a number of milliseconds above 0"));
        given.map(|ms| convert(ms).ok_or_else(refuse)).transpose()
    }

    /// All of them as one struct whose every field has a default.
    pub fn deserialize_all<T: DeserializeOwned>(self) -> Result<T> {
        T::deserialize(&self.members).map_err(|cause| {
            let fails_alone = |(key, value): &(&String, &Value)| {
                T::deserialize(Map::from_iter([((*key).clone(), (*value).clone())])).is_err()
            };
            let invalid_key = self.members.iter().find(fails_alone).map_or("", |(key, _)| key.as_str());
            self.create_error(format!("\"{invalid_key}\": {cause}"))
        })
    }
}
