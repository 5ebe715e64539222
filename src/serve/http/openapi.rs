//! The OpenAPI document: the fixed routes, and an operation for each tool with its real schema.

use std::sync::Arc;

use axum::Json;
use axum::extract::State;
use serde_json::{Map, Value, json};

use super::App;
use crate::serve::directory::PublishedTool;
use crate::serve::input;

/// The routes that exist both under `/v1` and for each plugin: method, path and summary.
const SCOPED_ROUTES: [(&str, &str, &str); 7] = [
    ("get", "/health", "Say that the server is up"),
    ("get", "/manifest", "Give the manifest"),
    ("get", "/functions", "List the functions, with the schemas of their inputs"),
    ("get", "/tools", "List the same as tools"),
    ("post", "/tools/{name}", "Call a tool with the body as its arguments"),
    ("post", "/execute/{name}", "Call a function with `inputs`"),
    ("post", "/batch", "Call up to 1,000 functions at once"),
];
const GLOBAL_ROUTES: [(&str, &str, &str); 6] = [
    ("get", "/metrics", "Give counts in Prometheus's text format"),
    ("get", "/v1/plugins", "Describe every plugin"),
    ("get", "/v1/plugins/{plugin}", "Describe one plugin"),
    (
        "post",
        "/v1/plugins/{plugin}/call/{name}",
        "Call a tool with the body as its input; the reply is `{ok, value, text}`",
    ),
    ("get", "/v1/executions/{name}", "Say `unknown`: results are not kept"),
    ("post", "/mcp", "Speak MCP over streamable HTTP"),
];

fn build_reference(name: &str) -> Value {
    json!({ "$ref": format!("#/components/schemas/{name}") })
}

fn build_content(schema: Value) -> Value {
    json!({ "application/json": { "schema": schema } })
}

fn build_job_schema(inputs: Value) -> Value {
    json!({ "type": "object", "properties": { "inputs": inputs, "options": build_reference("Options") } })
}

fn build_operation(summary: &str, body: Option<Value>, reply: Value) -> Value {
    let failure = json!({ "description": "The request was refused, or the call failed", "content": build_content(build_reference("Result")) });
    let mut operation = json!({
        "summary": summary,
        "responses": { "200": { "description": "Done", "content": reply }, "default": failure },
    });
    if let Some(body) = body {
        operation["requestBody"] = json!({ "content": build_content(body) });
    }
    operation
}

fn describe_route(method: &str, path: &str, summary: &str) -> Value {
    let (body, reply) = match path {
        "/metrics" => (None, json!({ "text/plain": {} })),
        _ if method == "get" => (None, build_content(json!({ "type": "object" }))),
        _ if path.ends_with("/batch") => (Some(build_reference("Batch")), build_content(json!({ "type": "object" }))),
        _ if path.contains("/execute/") => {
            (Some(build_job_schema(json!({}))), build_content(build_reference("Result")))
        }
        _ if path.contains("/tools/") => (Some(json!({})), build_content(build_reference("Result"))),
        _ => (Some(json!({})), build_content(json!({ "type": "object" }))),
    };
    let names = path.split('/').filter_map(|segment| segment.strip_prefix('{')?.strip_suffix('}'));
    let parameters =
        names.map(|name| json!({ "name": name, "in": "path", "required": true, "schema": { "type": "string" } }));
    json!({ method: build_operation(summary, body, reply), "parameters": parameters.collect::<Vec<_>>() })
}

/// Gives the path's item, and adds the schema of its inputs.
fn describe_tool(tool: &PublishedTool, schemas: &mut Value) -> Value {
    let name = format!("{}.inputs", tool.name);
    let mut inputs = json!(tool.schema());
    input::rebase_references(&mut inputs, &format!("/components/schemas/{name}"));
    schemas[&name] = inputs;

    let mut reply = build_content(build_reference("Result"));
    reply["text/event-stream"] = json!({});
    let mut operation = build_operation(&tool.definition().name, Some(build_job_schema(build_reference(&name))), reply);
    operation["operationId"] = json!(tool.name);
    operation["description"] = json!(tool.definition().description);
    operation["tags"] = json!([tool.plugin]);
    json!({ "post": operation })
}

fn build_shared_schemas() -> Value {
    let (text, flag) = (json!({ "type": "string" }), json!({ "type": "boolean" }));
    let error =
        json!({ "type": "object", "properties": { "code": text, "message": text, "retryable": flag, "details": {} } });
    let job = json!({ "type": "object", "required": ["function"], "properties": { "function": text, "inputs": {} } });
    json!({
        "Options": { "type": "object", "properties": { "stream": flag, "session": text } },
        "Batch": { "type": "object", "required": ["jobs"], "properties": { "jobs": { "type": "array", "items": job } } },
        "Result": {
            "type": "object",
            "required": ["success"],
            "properties": { "success": flag, "content": text, "data": {}, "artifacts": { "type": "array", "items": {} }, "error": error },
        },
    })
}

pub(super) async fn get_document(State(app): State<Arc<App>>) -> Json<Value> {
    let (mut paths, mut schemas) = (Map::new(), build_shared_schemas());
    for tool in app.directory.get_table().list_tools() {
        paths.insert(format!("/v1/execute/{}", tool.name), describe_tool(tool, &mut schemas));
    }
    let bases = [("/v1", &SCOPED_ROUTES[..]), ("/v1/plugins/{plugin}", &SCOPED_ROUTES[..]), ("", &GLOBAL_ROUTES[..])];
    for (base, routes) in bases {
        for (method, path, summary) in routes.iter().copied() {
            let path = format!("{base}{path}");
            paths.insert(path.clone(), describe_route(method, &path, summary));
        }
    }
    Json(json!({
        "openapi": "3.1.0",
        "info": { "title": "plugcell", "version": env!("CARGO_PKG_VERSION") },
        "servers": [{ "url": "/" }],
        "security": if app.options.token.is_some() { json!([{ "token": [] }]) } else { json!([]) },
        "paths": paths,
        "components": { "schemas": schemas, "securitySchemes": { "token": { "type": "http", "scheme": "bearer" } } },
    }))
}
