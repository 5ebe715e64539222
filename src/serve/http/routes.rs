//! The REST routes: Allternit's under `/v1`, and the same for each plugin under `/v1/plugins/{plugin}`.

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Instant;

use axum::extract::{FromRequestParts, Path, State};
use axum::http::request::Parts;
use axum::http::{Method, StatusCode, Uri};
use axum::response::sse::{Event, KeepAlive, Sse};
use axum::response::{IntoResponse, Response};
use axum::routing::{get, post};
use axum::{Json, Router};
use futures_util::{StreamExt, stream};
use serde_json::value::to_raw_value;
use serde_json::{Value, json};

use super::allternit::{Job, JobResult};
use super::response::{HttpError, JsonBody, create_call_response, create_json_response};
use super::{App, batch, metrics, openapi};
use crate::error::Result;
use crate::host::{Call, Plugin};
use crate::protocol::output::Progress;
use crate::serve::call_stream::{Backlog, CallEvent, CallStream};
use crate::serve::get_manifest;
use crate::serve::loading::find_plugin;

pub(super) fn build_router() -> Router<Arc<App>> {
    let mut router = Router::new()
        .route("/health", get(get_health))
        .route("/metrics", get(metrics::get_metrics))
        .route("/openapi.json", get(openapi::get_document))
        .route("/v1/plugins", get(list_plugins))
        .route("/v1/plugins/{plugin}", get(get_plugin))
        .route("/v1/plugins/{plugin}/call/{name}", post(call_tool))
        .route("/v1/executions/{name}", get(get_execution))
        .route("/v1/artifacts/{name}", get(get_artifact));
    for base in ["/v1", "/v1/plugins/{plugin}"] {
        router = router
            .route(&format!("{base}/health"), get(get_health))
            .route(&format!("{base}/manifest"), get(get_scope_manifest))
            .route(&format!("{base}/functions"), get(list_functions))
            .route(&format!("{base}/tools"), get(list_tools))
            .route(&format!("{base}/tools/{{name}}"), post(run_tool))
            .route(&format!("{base}/execute/{{name}}"), post(execute_job))
            .route(&format!("{base}/batch"), post(batch::run_batch));
    }
    router.method_not_allowed_fallback(reject_method)
}

/// The parameters of a request's path: every plugin or one, and the `{name}` segment if it has one.
pub(super) struct Scope {
    pub app: Arc<App>,
    plugin: Option<Plugin>,
    name: String,
}

impl FromRequestParts<Arc<App>> for Scope {
    type Rejection = HttpError;

    async fn from_request_parts(parts: &mut Parts, app: &Arc<App>) -> Result<Self, HttpError> {
        let path = <Option<Path<HashMap<String, String>>>>::from_request_parts(parts, app).await;
        let path = path.map_err(|rejection| HttpError::new(StatusCode::BAD_REQUEST, rejection.body_text()))?;
        let mut parameters = path.map(|Path(parameters)| parameters).unwrap_or_default();
        let plugin = match parameters.get("plugin") {
            Some(name) => Some(find_plugin(app.directory.host(), name).await?),
            None => None,
        };
        Ok(Self { app: Arc::clone(app), plugin, name: parameters.remove("name").unwrap_or_default() })
    }
}

impl Scope {
    pub async fn prepare_call(&self, job: Job) -> Result<Call> {
        job.prepare_call(&self.app.directory, self.plugin_name()).await
    }

    fn plugin_name(&self) -> Option<&str> {
        self.plugin.as_ref().map(Plugin::name)
    }

    /// Returns the plugin in the path, or else the server's only plugin.
    fn get_sole_plugin(&self) -> Option<Plugin> {
        if self.plugin.is_some() {
            return self.plugin.clone();
        }
        let table = self.app.directory.get_table();
        self.app.directory.host().plugin(table.sole_plugin.as_deref()?).ok()
    }

    fn describe_tools(&self) -> Vec<Value> {
        let (table, plugin) = (self.app.directory.get_table(), self.plugin_name());
        let tools = table.list_tools().iter().filter(|tool| plugin.is_none_or(|plugin| plugin == tool.plugin));
        let descriptions = tools.map(|tool| {
            let name = if plugin.is_some() { &tool.definition().name } else { &tool.name };
            let description = &tool.definition().description;
            json!({ "id": name, "name": name, "plugin": tool.plugin, "description": description, "parameters": tool.schema() })
        });
        descriptions.collect()
    }
}

async fn get_health(scope: Scope) -> Json<Value> {
    let (name, version) = match scope.get_sole_plugin() {
        Some(plugin) => (plugin.name().to_owned(), plugin.describe().version),
        None => ("plugcell".to_owned(), env!("CARGO_PKG_VERSION").to_owned()),
    };
    Json(json!({ "status": "ok", "plugin": name, "version": version, "uptime": scope.app.metrics.uptime_seconds() }))
}

async fn get_scope_manifest(scope: Scope) -> Json<Value> {
    let mut manifest = match scope.get_sole_plugin() {
        Some(plugin) => get_manifest(&plugin),
        None => json!({ "id": "plugcell", "name": "plugcell", "version": env!("CARGO_PKG_VERSION") }),
    };
    if manifest.get("provides").is_none() {
        manifest["provides"] = json!({ "functions": scope.describe_tools() });
    }
    Json(manifest)
}

async fn list_functions(scope: Scope) -> Json<Value> {
    Json(json!({ "functions": scope.describe_tools() }))
}

async fn list_tools(scope: Scope) -> Json<Value> {
    Json(json!({ "tools": scope.describe_tools() }))
}

fn describe_plugin(plugin: &Plugin) -> Value {
    let mut description = json!(plugin.describe());
    description["status"] = json!(plugin.status());
    description
}

async fn list_plugins(State(app): State<Arc<App>>) -> Json<Value> {
    Json(json!({ "plugins": app.directory.host().plugins().iter().map(describe_plugin).collect::<Vec<_>>() }))
}

async fn get_plugin(scope: Scope) -> Json<Value> {
    Json(scope.plugin.as_ref().map(describe_plugin).unwrap_or_default())
}

/// The body is the tool's input as it is, and the response is what `plugcell call --json` prints.
async fn call_tool(scope: Scope, JsonBody(input): JsonBody<Value>) -> Response {
    let call = scope.app.directory.host().call(scope.plugin_name().unwrap_or_default(), &scope.name, input);
    create_call_response(call.into_raw().await)
}

async fn run_tool(scope: Scope, JsonBody(arguments): JsonBody<Value>) -> Result<Response, HttpError> {
    let (start, directory) = (Instant::now(), &scope.app.directory);
    let tool = directory.find_tool(scope.plugin_name(), &scope.name).await?;
    let mut result = JobResult::from_call(directory.prepare_call(&tool, arguments).into_raw().await)?;
    result.metadata = to_raw_value(&json!({ "duration_ms": start.elapsed().as_millis() as u64 })).ok();
    Ok(create_json_response(&result))
}

async fn execute_job(scope: Scope, JsonBody(mut job): JsonBody<Job>) -> Result<Response, HttpError> {
    job.function.clone_from(&scope.name);
    let is_streamed = job.is_streamed();
    let call = scope.prepare_call(job).await?;
    if !is_streamed {
        return Ok(create_json_response(&JobResult::from_call(call.into_raw().await)?));
    }
    let mut events = CallStream::start(call, true, &Backlog::new(Some(&scope.app.unsent)));
    events.check_admission().await?;
    let start = Event::default().event("start").json_data(json!({ "function": scope.name }));
    let events = stream::iter([start]).chain(events.map(encode_event));
    Ok(Sse::new(events).keep_alive(KeepAlive::default()).into_response())
}

fn encode_event(event: CallEvent) -> Result<Event, axum::Error> {
    match event {
        CallEvent::Progress(progress) => {
            let name = match progress {
                Progress::Progress { .. } => "progress",
                Progress::Chunk { .. } => "chunk",
                Progress::Ui { .. } => "ui",
            };
            Event::default().event(name).json_data(progress)
        }
        CallEvent::Done(result) => match JobResult::from_call(result) {
            Ok(result) => Event::default().event("complete").json_data(result),
            Err(error) => Event::default().event("error").json_data(HttpError::from(error).error),
        },
    }
}

/// A call's result goes to its caller alone and is not stored, here as in Allternit's adapter.
async fn get_execution(scope: Scope) -> Json<Value> {
    Json(json!({ "executionId": scope.name, "status": "unknown" }))
}

async fn get_artifact() -> HttpError {
    HttpError::new(StatusCode::NOT_IMPLEMENTED, "artifacts are not stored: each is in the result of its call")
}

async fn reject_method(method: Method, uri: Uri) -> HttpError {
    HttpError::new(StatusCode::METHOD_NOT_ALLOWED, format!("{} does not take {method}", uri.path()))
}

pub(super) async fn reject_path(uri: Uri) -> HttpError {
    HttpError::new(StatusCode::NOT_FOUND, format!("there is no route {}; /openapi.json lists them", uri.path()))
}
