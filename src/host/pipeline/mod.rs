//! The one path of every tool call:
//!
//! 1. the input is checked against the tool's schema, and the host's policy is asked;
//! 2. each gate may deny the call, ask the user, or rewrite its input, which repeats step 1;
//! 3. observers hear of the call;
//! 4. wrappers run around the tool, the first loaded outermost;
//! 5. each reviewer may replace the outcome, a gate's veto included;
//! 6. the tool's own plugin may finalize the outcome;
//! 7. observers hear of the outcome.
//!
//! Within a step, plugins go in load order. One deadline covers all of it.

mod hooks;
mod input;
mod mcp;
mod middleware;
mod outcome;
mod policy;
#[cfg(test)]
mod simulation;
#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use parking_lot::Mutex;
use serde_json::json;
use tokio::time::timeout_at;

pub(crate) use self::hooks::HookContext;
pub(crate) use self::input::Input;
use self::middleware::MiddlewareChain;
pub(crate) use self::outcome::{CallResult, Outcome, Parsed};
pub use self::policy::{Approval, Approver, Policy, ToolCall};
use super::registry::{HOST_NAME, PluginEntry, Registry};
use super::runtime::mcp::McpClient;
use super::runtime::{OnProgress, PluginRuntime, create_timeout_error, decode_reply};
use super::supervisor::{Deadline, Request};
use crate::error::{Error, ErrorCode, Result};
use crate::json::Object;
use crate::limits::Limits;
use crate::protocol::mcp::CALL_METHOD;
use crate::protocol::output::RawOutput;
use crate::transport::body::{Body, write_members};

/// Whose tool is called.
#[derive(Clone)]
pub(crate) enum Target {
    Plugin(Arc<PluginEntry>),
    /// The embedder's own.
    Host,
}

/// The plugin that makes a call, and the process that it makes it from.
#[derive(Clone)]
pub(crate) struct Origin {
    pub name: Arc<str>,
    pub runtime: Arc<dyn PluginRuntime>,
}

/// What the caller chose for one call.
#[derive(Clone, Default)]
pub(crate) struct CallOptions {
    pub timeout: Option<Duration>,
    pub session: Option<String>,
    pub on_progress: Option<OnProgress>,
    pub origin: Option<Origin>,
    pub mcp_client: Option<Arc<dyn McpClient>>,
    pub mcp_meta: Object,
}

/// A call that has its deadline.
#[derive(Clone)]
struct Execution {
    target: Target,
    options: CallOptions,
    deadline: Deadline,
    /// How long the tool itself may take.
    tool_timeout: Duration,
    is_mcp: bool,
}

/// What a cell is told of a call.
struct Invocation<'a> {
    tool: &'a str,
    input: Input<'a>,
    session: Option<&'a str>,
    id: Option<&'a str>,
}

impl Body for Invocation<'_> {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        let members: [(_, &dyn Body); _] =
            [("tool", &self.tool), ("input", &self.input), ("session", &self.session), ("id", &self.id)];
        write_members(members.into_iter(), json, texts);
    }
}

/// The parameters of MCP's `tools/call`.
struct McpInvocation<'a> {
    tool: &'a str,
    input: Input<'a>,
}

impl Body for McpInvocation<'_> {
    fn write<'a>(&'a self, json: &mut Vec<u8>, texts: &mut Vec<&'a str>) {
        let members: [(_, &dyn Body); _] = [("name", &self.tool), ("arguments", &self.input)];
        write_members(members.into_iter(), json, texts);
    }
}

struct Quoted<'a>(&'a str);

impl std::fmt::Display for Quoted<'_> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        write!(f, "\"{}\"", self.0)
    }
}

pub(crate) struct Pipeline {
    pub registry: Arc<Registry>,
    pub policy: Option<Arc<dyn Policy>>,
    pub approver: Option<Arc<dyn Approver>>,
    /// The limits of the embedder's own tools, and of each plugin that is not given its own.
    pub limits: Limits,
    /// The `cwd` of each open session that has one, for cells that start after the session has.
    pub session_directories: Mutex<HashMap<String, String>>,
    /// The calls that wrappers may continue, by the wrapper's name and the call's id.
    continuations: Mutex<HashMap<(Arc<str>, String), MiddlewareChain>>,
}

impl Pipeline {
    pub fn new(
        registry: Arc<Registry>,
        policy: Option<Arc<dyn Policy>>,
        approver: Option<Arc<dyn Approver>>,
        limits: Limits,
    ) -> Self {
        Self {
            registry,
            policy,
            approver,
            limits,
            session_directories: Mutex::default(),
            continuations: Mutex::default(),
        }
    }

    /// Finds the owner of a tool by its name. One that is still loading is waited for, out of the call's time.
    pub async fn find_target(&self, plugin: &str, options: &mut CallOptions) -> Result<Target> {
        if plugin == HOST_NAME {
            return Ok(Target::Host);
        }
        if let Some(entry) = self.registry.find_entry(plugin) {
            return Ok(Target::Plugin(entry));
        }
        let deadline = Deadline::after(options.timeout.unwrap_or(self.limits.call_timeout));
        let loaded = self.registry.loads.wait_for_plugin(plugin, || self.registry.find_entry(plugin).is_some());
        let waited = Box::pin(timeout_at(deadline.instant, loaded)).await;
        waited.map_err(|_| create_timeout_error(plugin, &"loading", deadline.timeout))?;
        options.timeout =
            Some(deadline.timeout.saturating_sub(Duration::from_millis(deadline.start.elapsed().as_millis() as u64)));
        self.registry.get_entry(plugin).map(Target::Plugin)
    }

    pub async fn call_tool<R: CallResult>(
        self: &Arc<Self>,
        target: Target,
        name: String,
        mut input: Input<'_>,
        options: CallOptions,
    ) -> Result<R> {
        let instance = if let Target::Plugin(entry) = &target { Some(entry.get_instance()) } else { None };
        let catalog =
            instance.as_ref().map_or_else(|| self.registry.host_tools.get_catalog(), |instance| instance.get_catalog());
        let limits = instance.as_ref().map_or(&self.limits, |instance| &instance.limits);
        let deadline = Deadline::after(options.timeout.unwrap_or(limits.call_timeout));
        let tool = catalog.tool(&name).ok_or_else(|| {
            let owner = format!("plugin \"{}\"", target.get_name());
            Error::unknown(&owner, "tool", &name, catalog.tools.iter().map(|tool| &*tool.name))
        })?;
        input.check_nesting(limits.nesting)?;
        // An MCP server reports invalid input in its own words. Only a policy or a hook relies on the host's check.
        let is_mcp = catalog.mcp.is_some();
        let is_observed =
            || self.policy.is_some() || self.registry.has_tool_hooks() || self.registry.loads.has_guards();
        if !tool.accepts_any_input() && (!is_mcp || is_observed()) {
            let value = input.into_value()?;
            tool.validate_input(&value, |warning| instance.iter().for_each(|instance| instance.logger.warn(&warning)))?;
            input = value.into();
        }
        // A reload replaces the instance, whose files are kept for as long as it is referenced.
        drop(instance);
        let tool_timeout = tool.timeout_ms.map_or(Duration::MAX, Duration::from_millis).min(deadline.timeout);
        let execution = Execution { target, options, deadline, tool_timeout, is_mcp };
        if self.registry.loads.has_guards() {
            Box::pin(self.wait_for_guards(&execution)).await?;
        }
        if self.policy.is_none() && !self.registry.has_tool_hooks() {
            return self.execute(&execution, &name, input, None).await;
        }
        let call = ToolCall {
            id: uuid::Uuid::new_v4().to_string(),
            plugin: execution.target.get_name().to_owned(),
            tool: name,
            input: input.into_value()?,
            session: execution.options.session.clone(),
        };
        R::from_raw(Box::pin(self.call_with_hooks(execution, tool, call)).await?)
    }

    async fn wait_for_guards(&self, Execution { options, deadline, .. }: &Execution) -> Result<()> {
        let loads = &self.registry.loads;
        timeout_at(deadline.instant, loads.wait_for_guards(options.origin.is_some())).await.map_err(|_| {
            let error =
                create_timeout_error(&loads.get_blocking_guard().unwrap_or_default(), &"loading", deadline.timeout);
            error.context("the call did not run, because a guard must see it")
        })?
    }

    /// Runs the tool itself. `id` is the one that hooks have seen.
    async fn execute<R: CallResult>(
        &self,
        execution: &Execution,
        tool: &str,
        input: Input<'_>,
        id: Option<&str>,
    ) -> Result<R> {
        let Execution { target, options, deadline, tool_timeout, is_mcp } = execution;
        let Target::Plugin(entry) = target else {
            return R::from_raw(Box::pin(self.call_host_tool(tool, input, *deadline)).await?);
        };
        let (method, body): (_, Box<dyn Body + '_>) = match is_mcp {
            true => (CALL_METHOD, Box::new(McpInvocation { tool, input })),
            false => ("call", Box::new(Invocation { tool, input, session: options.session.as_deref(), id })),
        };
        let request = Request {
            method,
            body,
            activity: &Quoted(tool),
            deadline: *deadline,
            timeout: *tool_timeout,
            on_progress: options.on_progress.clone(),
            mcp: is_mcp.then(|| options.create_mcp_context()),
        };
        send_call(entry, request, options.origin.as_ref()).await
    }

    async fn call_host_tool(&self, name: &str, input: Input<'_>, deadline: Deadline) -> Result<RawOutput> {
        let removed = || Error::new(ErrorCode::NotFound, format!("the tool \"{name}\" has been removed"));
        let handler = self.registry.host_tools.get_handler(name).ok_or_else(removed)?;
        let late = |_| Error::new(ErrorCode::Timeout, format!("the host's tool \"{name}\" did not finish in time"));
        timeout_at(deadline.instant, handler(input.into_value()?))
            .await
            .map_err(late)?
            .map(|value| RawOutput::from(&value))
    }

    /// Runs a command, which no hook sees.
    pub async fn run_command<R: CallResult>(
        entry: &PluginEntry,
        name: &str,
        argv: Vec<String>,
        options: CallOptions,
    ) -> Result<R> {
        let (catalog, timeout) = (entry.get_instance().get_catalog(), entry.get_instance().limits.call_timeout);
        let command = catalog.commands.iter().find(|command| command.name == name).ok_or_else(|| {
            let known = catalog.commands.iter().map(|command| command.name.as_str());
            Error::unknown(&format!("plugin \"{}\"", entry.name), "command", name, known)
        })?;
        let deadline = Deadline::after(options.timeout.unwrap_or(timeout));
        let body = json!({ "name": name, "values": command.parse_arguments(&argv)?, "argv": argv, "session": options.session });
        let request = Request {
            method: "command",
            body: Box::new(body),
            activity: &Quoted(name),
            deadline,
            timeout: deadline.timeout,
            on_progress: options.on_progress,
            mcp: None,
        };
        send_call(entry, request, None).await
    }
}

impl Target {
    fn get_name(&self) -> &str {
        match self {
            Self::Plugin(entry) => &entry.name,
            Self::Host => HOST_NAME,
        }
    }
}

impl Origin {
    /// Its process, if that is `entry`'s and is starting or draining: the supervisor would have the request wait for itself.
    fn find_unsupervised(&self, entry: &PluginEntry) -> Option<Arc<dyn PluginRuntime>> {
        (self.name == entry.name && !entry.supervisor.is_serving(&self.runtime)).then(|| Arc::clone(&self.runtime))
    }
}

async fn send_call<R: CallResult>(entry: &PluginEntry, request: Request<'_>, origin: Option<&Origin>) -> Result<R> {
    entry.call_count.fetch_add(1, Relaxed);
    let start = request.deadline.start;
    let reply = match origin.and_then(|origin| origin.find_unsupervised(entry)) {
        Some(runtime) => Box::pin(entry.supervisor.request_from(runtime, request)).await,
        None => entry.supervisor.call(request).await,
    };
    reply.and_then(|frame| decode_reply(&entry.name, &frame, R::from_frame)).map_err(|error| {
        entry.failure_count.fetch_add(1, Relaxed);
        entry.get_instance().logger.explain_error(error, start)
    })
}
