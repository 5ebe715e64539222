//! The Model Context Protocol, revisions 2026-07-28 and 2025-11-25 and those before.
//!
//! Plugins' tools are tools, their commands and skills are prompts, and their manifests and READMEs
//! are resources. What an MCP server among them offers and asks is passed through.
//! [`http::Server`](super::http::Server) serves this at `/mcp`.
//!
//! ```no_run
//! # async fn example(host: plugcell::Host) -> plugcell::Result<()> {
//! plugcell::serve::mcp::Stdio::accept(64 << 20).serve(host).await
//! # }
//! ```

// Roots, logging and resource subscriptions are deprecated in the newer revision, and the older needs them.
#![allow(deprecated)]

mod batch;
mod caller;
mod consent;
mod direct;
mod exchange;
mod handler;
mod http;
mod notifications;
mod prompts;
mod request;
mod resources;
mod results;
mod revisions;
mod router;
mod servers;
mod session;
mod stdio;
mod subscriptions;
mod tools;
mod transport;
mod verbatim;

use rmcp::ErrorData;
use serde_json::{Value, json};

pub(super) use self::http::build_router;
pub use self::stdio::Stdio;
use crate::McpError;
use crate::error::{Error, ErrorCode};

/// Formats `error` with its help, as a model should read it.
fn format_error(error: &Error) -> String {
    match &error.help {
        Some(help) => format!("{error}\nhelp: {help}"),
        None => error.to_string(),
    }
}

/// Returns a copy of the object `definition` in which the member `name` is `value`.
fn replace_member(definition: &Value, name: &str, value: &str) -> Value {
    let mut members = definition.as_object().cloned().unwrap_or_default();
    members.insert(name.to_owned(), value.into());
    members.into()
}

fn convert_server_error(McpError { code, message, data }: McpError) -> ErrorData {
    let code = i32::try_from(code).map_or(rmcp::model::ErrorCode::INTERNAL_ERROR, rmcp::model::ErrorCode);
    ErrorData::new(code, message, data)
}

fn to_protocol_error(error: Error) -> ErrorData {
    if let Some(server_error) = McpError::from_error(&error) {
        return convert_server_error(McpError { message: format_error(&error), ..server_error });
    }
    let (message, mut data) = (format_error(&error), json!({ "code": error.code }));
    if let Some(delay_ms) = error.retry_after_ms {
        data["retryAfterMs"] = delay_ms.into();
    }
    match error.code {
        ErrorCode::NotFound | ErrorCode::InvalidInput => ErrorData::invalid_params(message, Some(data)),
        _ => ErrorData::internal_error(message, Some(data)),
    }
}
