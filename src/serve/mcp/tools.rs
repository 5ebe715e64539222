//! Tools: their descriptions and their calls.

use std::sync::Arc;

use axum::http::request::Parts;
use futures_util::FutureExt;
use rmcp::ErrorData;
use rmcp::model::{CallToolRequestParams, CallToolResponse, CallToolResult, ListToolsResult, Tool};
use serde_json::{Value, json};

use super::consent::{call_server, call_with_consent};
use super::exchange::{Exchange, LogSource, Outcome, Resumption};
use super::http::RetryDelay;
use super::request::Request;
use super::results::{ToolResult, convert_tool_result};
use super::to_protocol_error;
use super::verbatim::wrap_result;
use crate::host::Host;
use crate::serve::Directory;
use crate::serve::directory::{PublishedTool, ToolTable};

/// A call that can be made more than once.
struct Invocation {
    host: Host,
    plugin: String,
    tool: String,
    input: Value,
    is_server: bool,
}

pub(super) fn describe_tool(tool: &PublishedTool) -> Tool {
    let description = match tool.definition().description.as_str() {
        "" => format!("The tool \"{}\" of the plugin \"{}\".", tool.definition().name, tool.plugin),
        description => description.to_owned(),
    };
    Tool::new(tool.name.clone(), description, Arc::clone(tool.schema()))
}

/// A server's tool keeps every member but its name.
pub(super) fn list_tools(table: &ToolTable) -> ListToolsResult {
    let tools = table.list_tools().iter();
    if table.servers.is_empty() {
        return ListToolsResult::with_all_items(tools.map(|tool| describe_tool(tool)).collect());
    }
    let describe = |tool: &Arc<PublishedTool>| match tool.get_server_definition() {
        Some(definition) => super::replace_member(definition, "name", &tool.name),
        None => json!(describe_tool(tool)),
    };
    let meta = wrap_result(json!({ "tools": tools.map(describe).collect::<Vec<_>>() }).to_string());
    ListToolsResult { meta, ..ListToolsResult::default() }
}

/// A tool that a sole server does not list fails in the pipeline, and so as a result, as it does in the SDK's servers.
async fn resolve_invocation(directory: &Directory, name: &str, arguments: Value) -> Result<Invocation, ErrorData> {
    let (host, found) = (directory.host().clone(), directory.find_tool(None, name).await);
    match (found, directory.get_table().get_sole_server()) {
        (Ok(tool), _) => Ok(Invocation {
            host,
            plugin: tool.plugin.clone(),
            tool: tool.definition().name.clone(),
            input: tool.to_input(arguments),
            is_server: tool.get_server_definition().is_some(),
        }),
        (Err(_), Some((plugin, _))) => {
            Ok(Invocation { host, plugin: plugin.clone(), tool: name.to_owned(), input: arguments, is_server: true })
        }
        (Err(error), None) => Err(to_protocol_error(error)),
    }
}

fn start_call(request: &Request<'_>, subject: String, invocation: Invocation) -> Exchange {
    let Invocation { host, plugin, tool, input, is_server } = invocation;
    let level = request.context.meta.log_level().filter(|_| !is_server);
    let logs = level.map(|level| LogSource { plugin: plugin.clone(), events: host.events(), level });
    // An HTTP client may call tools without being the operator, so it cannot grant anything.
    let is_operator = request.router.is_exclusive;
    let mut exchange = request.start_exchange(subject, move |binding| async move {
        let run_call = |input: Value| binding.bind_call(host.call(&plugin, &tool, input), is_server).into_raw().boxed();
        match (is_server, is_operator && binding.caller.can_elicit()) {
            (true, true) => call_with_consent(&host, &plugin, &binding.caller, || run_call(input.clone())).await,
            (true, false) => call_server(&host, &plugin, run_call(input)).await,
            (false, _) => run_call(input).await,
        }
    });
    exchange.logs = logs;
    exchange
}

/// An unknown tool and a server's JSON-RPC error are protocol errors. A model can act on any other failure, so it
/// is a result.
pub(super) async fn call_tool(
    directory: &Directory,
    request: Request<'_>,
    params: CallToolRequestParams,
) -> Result<CallToolResponse, ErrorData> {
    let (context, arguments) = (request.context, Value::Object(params.arguments.unwrap_or_default()));
    let invocation = resolve_invocation(directory, &params.name, arguments).await?;
    let is_server = invocation.is_server;
    let is_interactive = is_server || context.meta.get_progress_token().is_some() || context.meta.log_level().is_some();
    let result = if is_interactive {
        let subject = format!("tools/call {} {}", invocation.plugin, invocation.tool);
        let resumption = Resumption { state: params.request_state, responses: params.input_responses };
        let resumed = request.router.suspended.resume(&subject, resumption)?;
        let exchange = resumed.unwrap_or_else(|| start_call(&request, subject, invocation));
        match Box::pin(exchange.run(request.router, context)).await? {
            Outcome::Done(result) => result,
            Outcome::InputRequired(result) => return Ok(result.into()),
        }
    } else {
        let Invocation { host, plugin, tool, input, .. } = invocation;
        request.backlog.limit_result(host.call(&plugin, tool, input).into_raw().await)
    };
    if let Some(delay_ms) = result.as_ref().err().and_then(|error| error.retry_after_ms)
        && let Some(RetryDelay(delay)) =
            context.extensions.get::<Parts>().and_then(|parts| parts.extensions.get::<RetryDelay>())
    {
        let _ = delay.set(delay_ms);
    }
    Ok(match convert_tool_result(result, is_server, &request.get_revision())? {
        ToolResult::Typed(result) => result.into(),
        ToolResult::Json(json) => {
            let mut carrier = CallToolResult::success(Vec::new());
            carrier.meta = wrap_result(Box::<str>::from(json));
            carrier.into()
        }
    })
}
