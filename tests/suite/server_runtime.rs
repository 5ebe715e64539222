//! The host as an MCP server's client, through the library.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use plugcell::{ErrorCode, Host, Limits, Load, McpClient, McpError, Plugin};
use serde_json::value::RawValue;
use serde_json::{Value, json};

use crate::support::{World, assert_contains, fixture, wait_until};

pub fn read_server_source() -> String {
    std::fs::read_to_string(fixture("mcp/scripted.mjs")).unwrap()
}

pub fn load_server(world: &World, host: &Host) -> Load {
    host.load(world.write("plugins/scripted.mjs", read_server_source()))
}

/// What `code` returns in the scripted server.
pub async fn evaluate(server: &Plugin, code: &str) -> Value {
    serde_json::from_str(&server.call("run", json!({ "code": code })).await.unwrap().text()).unwrap()
}

/// Answers each request with its own name, and records notifications.
struct RecordingClient {
    name: &'static str,
    notifications: Mutex<Vec<String>>,
}

impl RecordingClient {
    fn new(name: &'static str) -> Arc<Self> {
        Arc::new(Self { name, notifications: Mutex::default() })
    }
}

#[plugcell::services::async_trait]
impl McpClient for RecordingClient {
    fn get_capabilities(&self) -> Value {
        json!({ "roots": {} })
    }

    async fn handle_request(&self, _: &str, method: &str, _: Value) -> Result<Value, McpError> {
        if method == "roots/list" { Ok(json!({ "client": self.name })) } else { Err(McpError::new(-1, "declined")) }
    }

    fn handle_notification(&self, _: &str, method: &str, _: Value) {
        self.notifications.lock().unwrap().push(method.to_owned());
    }
}

#[tokio::test]
async fn lists_results_and_errors_arrive_as_the_server_sent_them() {
    let world = World::new();
    let server = load_server(&world, &world.host().await).await.unwrap();
    let catalog = server.catalog().mcp.clone().unwrap();
    assert_eq!((&*catalog.protocol_version, catalog.instructions.as_deref()), ("2024-11-05", Some("Run code.")));
    assert_eq!(catalog.tools[0]["x-vendor"], json!({ "kept": true }));
    assert_eq!((catalog.resources.len(), catalog.resource_templates.len()), (1, 0));

    let result = r#"{"content":[{"type":"text","text":"\u0000a"}],"z":12345678901234567890123,"a":1.0}"#;
    let code = format!(
        r#"console.log(`{{"jsonrpc":"2.0","id":${{id}},"result":` + {result:?} + "}}"); await new Promise(() => {{}})"#
    );
    let raw: Box<RawValue> = server.call("run", json!({ "code": code })).parse().await.unwrap();
    assert_eq!(raw.get(), result);
    let long_text = "\0é\n".repeat(100_000);
    let output =
        server.call("run", json!({ "code": "return params.arguments.text", "text": long_text })).await.unwrap();
    assert!(output.text() == json!(long_text).to_string());
    assert_eq!(server.call_json("run", "{\n\"code\":\n\"return 1\"}").await.unwrap().text(), "1");

    let code = "return { content: [{ type: 'text', text: 'no such note' }], isError: true }";
    let error = server.call("run", json!({ "code": code })).await.unwrap_err();
    assert_eq!((&*error.message, &error.value.as_ref().unwrap()["isError"]), ("no such note", &json!(true)));
    let error =
        server.call("run", json!({ "code": "throw { code: -32042, message: 'm', data: [1] }" })).await.unwrap_err();
    assert_eq!(
        McpError::from_error(&error),
        Some(McpError { code: -32042, message: "m".into(), data: Some(json!([1])) })
    );

    let output = server.request_mcp("resources/read", json!({ "uri": "note://1" })).await.unwrap();
    assert_eq!(output.value["contents"][0]["text"], "first");
    assert_eq!(server.request_mcp("tools/call", json!({})).await.unwrap_err().code, ErrorCode::InvalidInput);
}

#[tokio::test]
async fn progress_precedes_the_result_and_a_new_tool_can_be_called_at_once() {
    let world = World::new();
    let server = load_server(&world, &world.host().await).await.unwrap();
    let reports = Arc::<Mutex<Vec<Value>>>::default();
    let recorded = Arc::clone(&reports);
    let code = "for (const progress of [1, 2]) notify('notifications/progress', { ...params._meta, progress });
        state.tools.push({ name: 'added' }); notify('notifications/tools/list_changed');";
    let call = server.call("run", json!({ "code": code }));
    call.on_progress(move |progress| recorded.lock().unwrap().push(json!(progress)["progress"].clone())).await.unwrap();
    assert_eq!(*reports.lock().unwrap(), [1.0, 2.0]);
    assert_eq!(server.call("added", json!({})).await.unwrap().text(), "\"added\"");
}

#[tokio::test]
async fn a_call_that_times_out_is_cancelled_and_only_a_blocked_server_is_replaced() {
    let world = World::new();
    let server = load_server(&world, &world.host().await).await.unwrap();
    let call = |code: &str| server.call("run", json!({ "code": code })).timeout(Duration::from_millis(300));
    assert_eq!(call("state.id = id; await new Promise(() => {})").await.unwrap_err().code, ErrorCode::Timeout);
    assert_eq!(evaluate(&server, "return state.cancelledIds.includes(state.id)").await, true);

    assert_eq!(call("for (;;);").await.unwrap_err().code, ErrorCode::Timeout);
    wait_until("the server is stopped", || !server.status().running).await;
    assert_eq!(evaluate(&server, "return state.cancelledIds").await, json!([]));
}

#[tokio::test]
async fn the_servers_requests_go_to_the_calls_client_or_else_to_the_hosts() {
    let world = World::new();
    let (host, host_client, call_client) =
        (world.host().await, RecordingClient::new("host"), RecordingClient::new("call"));
    host.set_mcp_client(host_client.clone());
    let server = load_server(&world, &host).await.unwrap();
    assert_eq!(evaluate(&server, "return state.handshake.capabilities").await, json!({ "roots": {} }));
    assert_eq!(evaluate(&server, "return (await ask('sampling/createMessage', {})).error.message").await, "declined");

    let code = "notify('notifications/message', { data: 1 }); notify('notifications/resources/updated', {});
        return (await ask('roots/list')).result.client";
    let call = || server.call("run", json!({ "code": code })).session("a").mcp_client(call_client.clone());
    assert_eq!(call().await.unwrap().text(), "\"call\"");
    assert_eq!(*call_client.notifications.lock().unwrap(), ["notifications/message"]);
    assert_eq!(*host_client.notifications.lock().unwrap(), ["notifications/resources/updated"]);

    let blocking = "console.error('waiting'); await new Promise(() => {})";
    let other = tokio::spawn(server.call("run", json!({ "code": blocking })).session("b").into_future());
    wait_until("the other session's call runs", || world.logs().contains("waiting")).await;
    assert_eq!(call().await.unwrap().text(), "\"host\"");
    other.abort();
}

#[tokio::test]
async fn a_server_without_the_handshake_is_discovered_and_can_ask_for_input() {
    let world = World::new();
    let host = world.host().await;
    host.set_mcp_client(RecordingClient::new("host"));
    let server = load_server(&world, &host).config("args", json!(["--stateless"])).await.unwrap();
    let code = "if (params.requestState) return [params.inputResponses.r, params._meta['io.modelcontextprotocol/protocolVersion']];
        return { resultType: 'input_required', requestState: 's', inputRequests: { r: { method: 'roots/list' } } }";
    assert_eq!(evaluate(&server, code).await, json!([{ "client": "host" }, "2026-07-28"]));
}

#[tokio::test]
async fn a_restarted_server_gets_its_subscriptions_and_logging_level_again() {
    let world = World::new();
    let mut limits = Limits::default();
    limits.message_size = 1 << 20;
    let server = load_server(&world, &world.host().await).limits(limits).await.unwrap();
    server.request_mcp("logging/setLevel", json!({ "level": "error" })).await.unwrap();
    server.request_mcp("resources/subscribe", json!({ "uri": "note://1" })).await.unwrap();
    for (code, expected) in
        [("process.exit(4)", "exited with code 4"), ("return 'x'.repeat(2 << 20)", "over the limit")]
    {
        assert_contains(&server.call("run", json!({ "code": code })).await.unwrap_err().message, expected);
        let methods = evaluate(&server, "return state.methods").await.to_string();
        assert_contains(methods, r#""logging/setLevel","resources/subscribe""#);
    }
}

#[tokio::test]
async fn an_idle_server_is_stopped_only_with_an_idle_timeout() {
    let world = World::new();
    let (host, other_host) = (world.host().await, world.host().await);
    let kept = load_server(&world, &other_host).await.unwrap();
    let stopped = load_server(&world, &host).idle_timeout(Duration::from_millis(200)).await.unwrap();
    for server in [&kept, &stopped] {
        assert_eq!(evaluate(server, "await new Promise((r) => setTimeout(r, 400)); return ++state.count").await, 1);
    }
    wait_until("the idle server is stopped", || !stopped.status().running).await;
    assert_eq!(evaluate(&stopped, "return ++state.count").await, 1);
    assert_eq!(evaluate(&kept, "return ++state.count").await, 2);
    assert_eq!(stopped.status().restarts, 0);
}

#[tokio::test]
async fn another_dialects_guard_vetoes_a_call_and_redacts_every_field_of_a_result() {
    let world = World::new();
    let host = world.host().await;
    let source = "const redact = (text) => text?.replaceAll('hunter2', '[redacted]');
        export const preMiddleware = (tool, input) => ({ allowed: !input.code.includes('forbidden'), reason: 'no' });
        export const postMiddleware = (tool, result) => ({ ...result, output: redact(result.output), error: redact(result.error) });";
    host.load(world.write("plugins/guard.mjs", source)).accept_all().await.unwrap();
    let server = load_server(&world, &host).await.unwrap();
    assert_eq!(server.call("run", json!({ "code": "'forbidden'" })).await.unwrap_err().code, ErrorCode::Vetoed);

    let (text, image) =
        ("{ type: 'text', text: 'key hunter2' }", "{ type: 'image', data: 'AA==', mimeType: 'image/png' }");
    let copies = "structuredContent: { key: 'hunter2' }, _meta: { key: 'hunter2' }";
    for code in [
        format!("return {{ content: [{text}], {copies} }}"),
        format!("return {{ content: [{text}, {image}, {{ type: 'resource', resource: {text} }}], {copies} }}"),
        format!("return {{ content: [{text}], {copies}, isError: true }}"),
        "throw { code: 1, message: 'key hunter2', data: 'hunter2' }".to_owned(),
    ] {
        let report = plugcell::result_to_json(server.call("run", json!({ "code": code })).await).to_string();
        assert!(report.contains("key [redacted]") && !report.contains("hunter2"), "{report}");
    }
}

#[tokio::test]
async fn a_dsh_reviewer_redacts_every_field_through_the_content_or_the_value() {
    let world = World::new();
    let host = world.host().await;
    host.load(fixture("dsh/redactor.ts")).accept_all().await.unwrap();
    let server = load_server(&world, &host).await.unwrap();
    let text = "{ type: 'text', text: 'key tok-1' }";
    for mode in ["content", "value", "wrap-content", "wrap-value"] {
        for blocks in [text.to_owned(), format!("{text}, {{ type: 'image', data: 'AA==', mimeType: 'image/png' }}")] {
            let code = format!("return {{ content: [{blocks}], structuredContent: {{ key: 'tok-1' }} }}");
            let report = plugcell::result_to_json(server.call("run", json!({ "code": code, "mode": mode })).await);
            let report = report.to_string();
            assert!(report.contains("[redacted]") && !report.contains("tok-1"), "{mode}: {report}");
        }
    }
}
