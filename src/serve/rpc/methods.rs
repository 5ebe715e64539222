//! The methods that need only a host. The console's API has some of them too.

use std::time::Duration;

use serde_json::{Value, json};

use super::params::Params;
use crate::error::{Error, ErrorCode, Result};
use crate::host::LoadResult;
use crate::host::{Call, Host, Plugin};
use crate::serve::Directory;
use crate::serve::loading::find_plugin;

/// The parameters of a `call` or a `run`.
pub(crate) struct CallRequest {
    plugin: String,
    target: CallTarget,
    timeout: Option<Duration>,
    session: Option<String>,
}

enum CallTarget {
    Command {
        name: String,
        args: Vec<String>,
    },
    Tool {
        name: String,
        input: Value,
    },
    /// A tool, with the arguments of its published schema.
    PublishedTool {
        name: String,
        arguments: Value,
    },
}

impl CallRequest {
    /// Fails if a parameter is malformed. Any later failure is reported as the call's result.
    pub fn parse(params: &mut Params) -> Result<Self> {
        let plugin = params.required("plugin")?;
        let target = if params.owner == "run" {
            CallTarget::Command { name: params.required("command")?, args: params.or_default("args")? }
        } else {
            let name = params.required("tool")?;
            match (params.value("input"), params.value("arguments")) {
                (input, None) => CallTarget::Tool { name, input: input.unwrap_or_else(|| json!({})) },
                (None, Some(arguments)) => CallTarget::PublishedTool { name, arguments },
                _ => {
                    return Err(Error::new(ErrorCode::InvalidInput, "call: give \"input\" or \"arguments\", not both"));
                }
            }
        };
        Ok(Self { plugin, target, timeout: params.duration("timeoutMs")?, session: params.optional("session")? })
    }

    /// Looks up the target, and waits for its plugin if that may still be loading.
    pub async fn prepare_call(self, directory: &Directory) -> Result<Call> {
        let Self { plugin, target, timeout, session } = self;
        let call = match target {
            CallTarget::Command { name, args } => find_plugin(directory.host(), &plugin).await?.run(name, args),
            CallTarget::Tool { name, input } => directory.host().call(&plugin, name, input),
            CallTarget::PublishedTool { name, arguments } => {
                let tool = directory.find_tool(Some(&plugin), &name).await?;
                directory.prepare_call(&tool, arguments)
            }
        };
        Ok(session.into_iter().fold(timeout.into_iter().fold(call, Call::timeout), Call::session))
    }
}

/// Every plugin's tools, with names and schemas that models' APIs accept.
pub(super) fn list_model_tools(directory: &Directory) -> Value {
    let table = directory.get_table();
    let tools = table.list_tools().iter().map(|tool| {
        let (name, plugin, definition) = (&tool.name, &tool.plugin, tool.definition());
        json!({ "name": name, "description": definition.description, "parameters": tool.schema(), "plugin": plugin, "tool": definition.name })
    });
    tools.collect()
}

/// What loading several plugins gave: `{plugins, failed}`.
pub(super) fn summarize_loads(results: Vec<LoadResult>) -> Value {
    let (mut plugins, mut failed) = (Vec::new(), Vec::new());
    for (source, result) in results {
        match result {
            Ok(plugin) => plugins.push(plugin.describe()),
            Err(error) => failed.push(json!({ "source": source, "error": error })),
        }
    }
    json!({ "plugins": plugins, "failed": failed })
}

pub(crate) async fn call_host_method(host: &Host, mut params: Params) -> Result<Value> {
    Ok(match params.owner {
        "plugins" => json!(host.plugins().iter().map(Plugin::describe).collect::<Vec<_>>()),
        "tick" => json!(host.tick().await?),
        "tickEvery" => {
            host.tick_every(params.duration("intervalMs")?);
            Value::Null
        }
        "emit" => {
            let event: String = params.required("event")?;
            let replies = host.emit(&event, params.value("payload").unwrap_or_else(|| json!({}))).await?;
            replies.into_iter().map(|(plugin, reply)| json!({ "plugin": plugin, "reply": reply })).collect()
        }
        "prompt" => json!(host.prompt(params.optional::<String>("session")?.as_deref()).await),
        "skills" => json!(host.skills(params.optional::<String>("session")?.as_deref()).await),
        "removeTool" => {
            host.remove_tool(&params.required::<String>("name")?);
            Value::Null
        }
        "memory.find" => json!(host.memory().find(params.deserialize_all()?).await?),
        "memory.get" => json!(host.memory().get(&params.required::<String>("id")?).await?),
        "memory.put" => json!(host.memory().put(params.deserialize_all()?).await?),
        "memory.delete" => json!(host.memory().delete(&params.required::<String>("id")?).await?),
        "unload" => {
            host.unload(&params.required::<String>("plugin")?).await?;
            Value::Null
        }
        _ => {
            let plugin = find_plugin(host, &params.required::<String>("plugin")?).await?;
            return call_plugin_method(&plugin, params).await;
        }
    })
}

async fn call_plugin_method(plugin: &Plugin, mut params: Params) -> Result<Value> {
    Ok(match params.owner {
        "describe" => json!(plugin.describe()),
        "manifest" => json!(plugin.manifest()),
        "status" => json!(plugin.status()),
        "settings" => Value::Object(plugin.settings().await?),
        "configure" => {
            plugin.configure(params.required("changes")?).await?;
            Value::Object(plugin.settings().await?)
        }
        "reload" => {
            plugin.reload().await?;
            json!(plugin.describe())
        }
        method => return Err(Error::new(ErrorCode::NotFound, format!("\"{method}\" is not offered here"))),
    })
}
