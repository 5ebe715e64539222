//! `POST /console/api/{method}`: a few of the JSON-RPC methods, and some for the page alone.

use std::convert::Infallible;
use std::sync::Arc;

use axum::Json;
use axum::body::Body;
use axum::extract::rejection::JsonRejection;
use axum::extract::{Path, State};
use axum::http::header;
use axum::response::{IntoResponse, Response};
use futures_util::StreamExt;
use serde_json::{Map, Value, json};

use super::Console;
use crate::error::{Error, ErrorCode, Result};
use crate::grants::Permission;
use crate::host::Plugin;
use crate::protocol::output::CallReport;
use crate::serve::call_stream::{Backlog, CallEvent, CallStream};
use crate::serve::http::response::create_call_response;
use crate::serve::lines::encode_line;
use crate::serve::rpc::methods::{self, CallRequest};
use crate::serve::rpc::params::Params;

/// The page cannot load plugins or widen their grants.
const SHARED_METHODS: [&str; 4] = ["reload", "settings", "configure", "memory.find"];

pub(super) async fn handle_request(
    State(console): State<Arc<Console>>,
    Path(method): Path<String>,
    body: Result<Json<Value>, JsonRejection>,
) -> Response {
    let result = match body {
        Err(rejection) => {
            let error = Error::new(ErrorCode::InvalidInput, rejection.body_text());
            return (rejection.status(), create_call_response(Err(error))).into_response();
        }
        Ok(Json(params)) if matches!(&*method, "call" | "run") => stream_call(&console, &method, params).await,
        // A reload goes on to its end even if the page is closed.
        Ok(Json(params)) => match tokio::spawn(async move { call_method(&console, &method, params).await }).await {
            Ok(result) => result.map(|value| Json(value).into_response()),
            Err(cause) => Err(Error::new(ErrorCode::Cancelled, cause)),
        },
    };
    result.unwrap_or_else(|error| create_call_response(Err(error)))
}

async fn call_method(console: &Console, method: &str, params: Value) -> Result<Value> {
    let host = console.directory.host();
    let find_plugin = |params: &mut Params| host.plugin(&params.required::<String>("plugin")?);
    match method {
        "plugins" => Ok(host.plugins().iter().map(describe_plugin).collect()),
        "statuses" => {
            let plugins = host.plugins();
            let read =
                move || plugins.iter().map(|plugin| (plugin.name().to_owned(), get_status(plugin))).collect::<Value>();
            tokio::task::spawn_blocking(read).await.map_err(|cause| Error::new(ErrorCode::Cancelled, cause))
        }
        "activity" => {
            let mut params = Params::new("activity", &["run", "seen"], params)?;
            let (run, seen): (String, u64) = (params.or_default("run")?, params.or_default("seen")?);
            Ok(console.activity.poll_events(&run, seen).await)
        }
        "panel.open" => {
            let mut params = Params::new("panel.open", &["plugin", "panel"], params)?;
            console
                .panel_tokens
                .get_url(&find_plugin(&mut params)?, &params.required::<String>("panel")?)
                .map(Value::from)
        }
        "panel.configure" => {
            let mut params = Params::new("panel.configure", &["plugin", "changes"], params)?;
            let (plugin, changes): (_, Map<String, Value>) = (find_plugin(&mut params)?, params.required("changes")?);
            plugin.configure_as_itself(changes).await?;
            plugin.settings().await.map(Value::Object)
        }
        _ if SHARED_METHODS.contains(&method) => {
            methods::call_host_method(host, Params::for_method(method, params)?).await
        }
        _ => Err(Error::new(ErrorCode::NotFound, format!("the console has no method named \"{method}\""))),
    }
}

/// Answers with a line of JSON for each piece of progress, and then one for the result.
/// Closing the connection cancels the call.
async fn stream_call(console: &Console, method: &str, params: Value) -> Result<Response> {
    let request = CallRequest::parse(&mut Params::for_method(method, params)?)?;
    let body = match request.prepare_call(&console.directory).await {
        Ok(call) => {
            let mut events = CallStream::start(call, true, &Backlog::new(Some(&console.unsent)));
            events.check_admission().await?;
            Body::from_stream(events.map(|event| Ok::<_, Infallible>(encode_event(event))))
        }
        Err(error) => Body::from(encode_event(CallEvent::Done(Err(error)))),
    };
    Ok(([(header::CONTENT_TYPE, "application/x-ndjson")], body).into_response())
}

fn encode_event(event: CallEvent) -> Vec<u8> {
    match event {
        CallEvent::Progress(progress) => encode_line(&progress),
        CallEvent::Done(result) => encode_line(&CallReport(result)),
    }
}

/// The plugin's description, with its permissions in words.
fn describe_plugin(plugin: &Plugin) -> Value {
    let description = plugin.describe();
    let explain = |permission: &Permission| json!({ "permission": permission, "deed": permission.deed(), "flag": permission.flag() });
    let mut json = json!(description);
    json["granted"] = description.granted.iter().map(explain).collect();
    json["withheld"] = description.withheld.iter().map(explain).collect();
    json
}

fn get_status(plugin: &Plugin) -> Value {
    let status = plugin.status();
    let mut json = json!(status);
    json["memory"] = status.pid.and_then(read_memory_usage).into();
    json
}

/// Bytes of a cell's memory. Pages that it shares with other cells count in proportion; where
/// the kernel does not tell that, they count whole.
fn read_memory_usage(pid: i32) -> Option<u64> {
    let read = |file: &str, label: &str| {
        let text = std::fs::read_to_string(format!("/proc/{pid}/{file}")).ok()?;
        text.lines().find_map(|line| line.strip_prefix(label)?.trim().strip_suffix(" kB")?.parse::<u64>().ok())
    };
    read("smaps_rollup", "Pss:").or_else(|| read("status", "RssAnon:")).map(|kibibytes| kibibytes << 10)
}
