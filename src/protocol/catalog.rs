//! What a plugin offers, whatever its dialect.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, OnceLock};

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value};

use super::Dialect;
use super::mcp::McpCatalog;
use super::schema::{self, InputValidator};
use crate::error::{Error, ErrorCode, Result};

/// The hooks that can refuse a call, change it or change its result. A plugin with one is a guard.
const GUARD_HOOKS: [&str; 3] = ["tool:gate", "tool:wrap", "tool:review"];

pub(crate) fn is_guard_hook(hook: &str) -> bool {
    GUARD_HOOKS.contains(&hook)
}

/// Something that a model or a program can call.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Tool {
    /// Its name within its plugin.
    pub name: String,
    /// What it does.
    #[serde(default)]
    pub description: String,
    /// The JSON Schema of its input. `{}` takes any value.
    #[serde(default)]
    #[cfg_attr(test, ts(as = "Map<String, Value>"))]
    pub input_schema: Value,
    /// A deadline that the plugin asks for, in milliseconds. The host's still applies.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub timeout_ms: Option<u64>,
    /// Compiled on first use.
    #[serde(skip)]
    validator: OnceLock<Result<Arc<InputValidator>, String>>,
}

impl Tool {
    pub(crate) fn accepts_any_input(&self) -> bool {
        self.input_schema.as_object().is_some_and(serde_json::Map::is_empty)
    }

    /// Describes a tool of the embedder's own, for [`Host::add_tool`](crate::Host::add_tool).
    pub fn new(name: impl Into<String>, description: impl Into<String>, input_schema: Value) -> Self {
        let (name, description) = (name.into(), description.into());
        Self { name, description, input_schema, timeout_ms: None, validator: OnceLock::new() }
    }

    /// Checks `input` against the schema. At the first use of a schema with invalid keywords, `warn` is told of them.
    pub(crate) fn validate_input(&self, input: &Value, warn: impl FnOnce(String)) -> Result<()> {
        if schema::is_trivially_valid(&self.input_schema, input) {
            return Ok(());
        }
        let validator = self.validator.get_or_init(|| {
            let (validator, faults) = schema::compile_valid_part(&self.input_schema)?;
            if !faults.is_empty() {
                warn(format!("the input schema of \"{}\" is enforced without: {}", self.name, faults.join("; ")));
            }
            Ok(Arc::new(validator))
        });
        let validator = validator.as_ref().map_err(|cause| {
            Error::new(ErrorCode::PluginError, format!("the input schema of \"{}\" is invalid: {cause}", self.name))
        })?;
        validator.validate(input).map_err(|error| error.context(format!("invalid input for \"{}\"", self.name)))
    }
}

/// An argument or an option of a [`Command`].
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[serde(default)]
#[non_exhaustive]
pub struct Parameter {
    /// Its key among the values that the command gets.
    pub name: String,
    /// `string`, `number` or `boolean`.
    #[serde(rename = "type")]
    pub kind: String,
    /// What it is for.
    pub description: String,
    /// Whether it must be given.
    pub required: bool,
    /// Another spelling, such as `-v`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub flag: Option<String>,
    /// Its value when it is not given.
    #[serde(alias = "defaultValue", skip_serializing_if = "Option::is_none")]
    pub default: Option<Value>,
}

/// Something that a person runs with arguments, as on a command line.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default)]
#[non_exhaustive]
pub struct Command {
    /// Its name within its plugin.
    pub name: String,
    /// What it does.
    pub description: String,
    /// How its author would show it in use.
    pub usage: String,
    /// Its positional arguments. With neither these nor options, it takes any arguments.
    pub args: Vec<Parameter>,
    /// Its flags.
    pub options: Vec<Parameter>,
}

/// A language model that a plugin offers to others.
#[derive(Clone, Debug, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(rename_all = "camelCase")]
#[non_exhaustive]
pub struct Provider {
    /// What [`LlmRequest::provider`](crate::services::LlmRequest::provider) names.
    pub name: String,
    /// The model that answers when a request names none.
    pub default_model: String,
}

/// The part of a plugin's description that its cell reports, and may change.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS))]
#[serde(default)]
#[non_exhaustive]
pub struct Catalog {
    /// Its tools, capabilities, actions or functions.
    pub tools: Vec<Tool>,
    /// Its commands.
    pub commands: Vec<Command>,
    /// The events and pipeline stages that it listens to.
    pub hooks: Vec<String>,
    /// Its language models.
    pub providers: Vec<Provider>,
    /// Services that it waits for, and this host lacks.
    pub unmet: Vec<String>,
    /// If it is an MCP server, all that it lists, as it sent it.
    #[serde(skip_deserializing, skip_serializing_if = "Option::is_none")]
    #[cfg_attr(test, ts(optional, type = "Record<string, unknown>"))]
    pub mcp: Option<Arc<McpCatalog>>,
    #[serde(skip)]
    index: OnceLock<HashMap<String, usize>>,
}

impl Catalog {
    /// One tool by its name.
    pub fn tool(&self, name: &str) -> Option<&Tool> {
        let index =
            self.index.get_or_init(|| self.tools.iter().enumerate().map(|(i, t)| (t.name.clone(), i)).collect());
        self.tools.get(*index.get(name)?)
    }

    pub(crate) fn list_guard_hooks(&self) -> impl Iterator<Item = &String> {
        self.hooks.iter().filter(|hook| is_guard_hook(hook))
    }

    pub(crate) fn from_mcp(mcp: McpCatalog) -> Self {
        let convert = |tool: &Value| {
            let get_text = |key: &str| tool[key].as_str().unwrap_or_default();
            let schema = tool["inputSchema"].as_object().cloned().unwrap_or_default();
            Tool::new(get_text("name"), get_text("description"), schema.into())
        };
        Self { tools: mcp.tools.iter().map(convert).collect(), mcp: Some(Arc::new(mcp)), ..Self::default() }
    }

    pub(crate) fn from_tools(tools: Vec<Tool>) -> Self {
        Self { tools, ..Self::default() }
    }
}

/// What a plugin's code declares about itself, once it has been evaluated.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[cfg_attr(test, derive(ts_rs::TS), ts(optional_fields))]
#[serde(default, rename_all = "camelCase")]
pub(crate) struct Declaration {
    pub dialect: Option<Dialect>,
    pub name: Option<String>,
    pub version: Option<String>,
    pub description: Option<String>,
    /// Requests, in any spelling that a manifest file accepts.
    #[cfg_attr(test, ts(optional, type = "unknown"))]
    pub permissions: Option<Value>,
    /// Other plugins by name, each with a semver range.
    pub dependencies: Option<BTreeMap<String, String>>,
    /// Defaults of its settings.
    pub settings: Option<Map<String, Value>>,
    /// Whether its exports show that it will register a guard's hook.
    pub is_guard: bool,
}
