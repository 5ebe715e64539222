//! Turns an MCP server's denial into a tool error with its remedy, or into a question to the client's user.

use futures_util::future::BoxFuture;
use serde_json::{Value, json};
use tokio::time::Instant;

use super::caller::Caller;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permissions;
use crate::host::{Host, Plugin};
use crate::protocol::output::RawOutput;

/// How many questions one call may cause. Each repetition can reach one more denial.
const MAX_QUESTIONS: usize = 4;
/// A longer result is data, even if it begins like a report of a failure.
const MAX_FAILURE_REPORT_SIZE: usize = 4 << 10;
/// How many characters at the start of a result are searched for [`FAILURE_WORDS`].
const FAILURE_PREFIX_LENGTH: usize = 80;
const FAILURE_WORDS: [&str; 5] = ["error", "failed", "denied", "may not", "unable to"];

/// Runs `call`, a tool call of the MCP server `plugin`. A failure after a denial has the command that allows it.
pub(super) async fn call_server(
    host: &Host,
    plugin: &str,
    call: BoxFuture<'static, Result<RawOutput>>,
) -> Result<RawOutput> {
    let Ok(server) = host.plugin(plugin) else { return call.await };
    if server.has_grantable_denial() {
        // The store's watcher may not have seen a grant that was stored just now. It reports any failure.
        let _ = Box::pin(server.apply_store_changes()).await;
    }
    let start = Instant::now();
    let output = call.await?;
    find_reported_denial(&server, &output, start).map_or(Ok(output), Err)
}

/// As [`call_server`], but after a denial the user of `caller` is asked. If the user allows the access, the
/// grant is stored and `run_call` is repeated. Only the operator's own client may be a `caller`.
pub(super) async fn call_with_consent(
    host: &Host,
    plugin: &str,
    caller: &Caller,
    run_call: impl Fn() -> BoxFuture<'static, Result<RawOutput>> + Send,
) -> Result<RawOutput> {
    let mut question_count = 0;
    loop {
        let (start, call) = (Instant::now(), run_call());
        let error = match call_server(host, plugin, call).await {
            Err(error) if error.permission.is_some() && question_count < MAX_QUESTIONS => error,
            result => return result,
        };
        let Ok(server) = host.plugin(plugin) else { return Err(error) };
        let grants = server.find_remedy(&error.message, start).map(|remedy| remedy.grants);
        let Some(grants) = grants.filter(|grants| !server.was_declined(grants)) else { return Err(error) };
        if !Box::pin(ask_user(&server, &grants, caller)).await {
            return Err(error);
        }
        Box::pin(server.add_grants(grants)).await?;
        question_count += 1;
    }
}

/// Many servers return a failure as an ordinary result. This is the error for one that follows a denial.
fn find_reported_denial(server: &Plugin, output: &RawOutput, start: Instant) -> Option<Error> {
    let text =
        output.text.as_deref().filter(|text| text.len() <= MAX_FAILURE_REPORT_SIZE && server.has_grantable_denial())?;
    let prefix = format!("{text:.FAILURE_PREFIX_LENGTH$}").to_lowercase();
    let remedy = server.find_remedy(text, start).filter(|_| FAILURE_WORDS.iter().any(|word| prefix.contains(word)))?;
    Some(Error::new(ErrorCode::PermissionDenied, text).with_permission(remedy.access).with_help(remedy.help))
}

/// Returns whether the user accepts `grants` for `server`. An explicit refusal is not asked again.
async fn ask_user(server: &Plugin, grants: &Permissions, caller: &Caller) -> bool {
    let deeds: Vec<String> = grants.iter().map(|grant| format!("- {}", grant.deed())).collect();
    let message = format!(
        "plugcell stopped the server \"{}\" from doing this:\n{}\n\nIf you allow it, now and from now on, the server \
         restarts and the call is repeated.",
        server.name(),
        deeds.join("\n"),
    );
    // A client that accepts a form without showing it sends the default, which grants nothing.
    let field = json!({ "type": "boolean", "title": "Allow", "default": false });
    let schema = json!({ "type": "object", "properties": { "allow": field }, "required": ["allow"] });
    let answer = caller.elicit(json!({ "message": message, "requestedSchema": schema })).await.unwrap_or(Value::Null);
    let is_allowed = answer["action"] == "accept" && answer["content"]["allow"] == true;
    if !is_allowed && (answer["action"] == "accept" || answer["action"] == "decline") {
        server.record_declined(grants);
    }
    is_allowed
}
