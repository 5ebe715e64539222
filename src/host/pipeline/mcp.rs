//! Requests to an MCP server other than tool calls, which no hook sees.

use serde_json::{Value, json};

use super::{CallOptions, CallResult, Pipeline, send_call};
use crate::error::{Error, ErrorCode, Result};
use crate::host::registry::PluginEntry;
use crate::host::runtime::mcp::McpContext;
use crate::host::supervisor::{Deadline, Request};
use crate::protocol::mcp::CALL_METHOD;
use crate::protocol::output::RawOutput;

impl CallOptions {
    pub(super) fn create_mcp_context(&self) -> McpContext {
        McpContext { client: self.mcp_client.clone(), session: self.session.clone(), meta: self.mcp_meta.clone() }
    }
}

impl Pipeline {
    pub async fn request_mcp<R: CallResult>(
        entry: &PluginEntry,
        method: &str,
        mut params: Value,
        options: CallOptions,
    ) -> Result<R> {
        let instance = entry.get_instance();
        if !instance.is_mcp_server() {
            return Err(Error::new(ErrorCode::InvalidInput, format!("plugin \"{}\" is not an MCP server", entry.name)));
        }
        if matches!(method, CALL_METHOD | "initialize") {
            return Err(Error::new(ErrorCode::InvalidInput, format!("{method} cannot be sent as a plain request")));
        }
        if entry.supervisor.get_runtime().is_none() {
            let mut state = instance.mcp_state.lock();
            let is_handled = match (method, params["level"].as_str(), params["uri"].as_str()) {
                ("logging/setLevel", Some(level), _) => {
                    state.log_level = Some(level.into());
                    true
                }
                ("resources/unsubscribe", _, Some(uri)) => {
                    state.subscriptions.remove(uri);
                    true
                }
                _ => false,
            };
            if is_handled {
                return R::from_raw(RawOutput::from(&json!({})));
            }
        }
        let deadline = Deadline::after(options.timeout.unwrap_or(instance.limits.call_timeout));
        drop(instance);
        let mut context = options.create_mcp_context();
        if let Some(Value::Object(meta)) = params.as_object_mut().and_then(|params| params.shift_remove("_meta")) {
            context.meta.extend(meta);
        }
        let request = Request {
            method,
            body: Box::new(params),
            activity: &method,
            deadline,
            timeout: deadline.timeout,
            on_progress: options.on_progress,
            mcp: Some(context),
        };
        send_call(entry, request, None).await
    }
}
