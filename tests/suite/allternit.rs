//! The Allternit dialect and its SDK. `together.rs` has its use of the language model.

use std::sync::{Arc, Mutex};

use plugcell::{Approval, Content, ErrorCode, Plugin, Service, Tool};
use serde_json::{Value, json};

use crate::support::{World, assert_contains, fixture};

fn get_toolbox_path() -> String {
    fixture("allternit/toolbox.ts")
}

async fn call_for_data(plugin: &Plugin, function: &str, params: Value) -> Value {
    plugin.call(function, params).await.unwrap().value["data"].take()
}

#[test]
fn a_class_is_initialised_and_destroyed_and_its_storage_persists() {
    let world = World::new();
    let ran = world.run(&["call", &get_toolbox_path(), "count"]).ok();
    assert_eq!(ran.stdout, "1\n");
    assert_contains(&ran.stderr, "the toolbox is open");
    assert_contains(&ran.stderr, "the toolbox is shut");
    assert_eq!(
        world.value(&["--config", "step=10", &get_toolbox_path(), "count"]),
        json!({ "success": true, "data": 11 })
    );
}

#[test]
fn storage_gives_back_dates_and_bytes() {
    let world = World::new();
    world.value(&[&get_toolbox_path(), "keep"]);
    assert_eq!(
        world.value(&[&get_toolbox_path(), "kept"])["data"],
        json!([5, [1, 2], { "$type": "Date", "value": 1 }, []])
    );
}

#[test]
fn every_shape_gets_its_own_arguments() {
    let world = World::new();
    let manifest = "manifest = { id: 'shape', provides: { functions: [{ name: 'go' }] } }";
    let (module, method) =
        ("(h, { n }) { return `${h.platform} ${n}`; }", "execute(f, { n }) { return `${this.host.platform} ${n}`; }");
    let class = format!(
        "import {{ BasePlugin }} from '@allternit/plugin-sdk'; class P extends BasePlugin {{ {manifest}; {method} }}"
    );
    for (file, source) in [
        ("execute.ts", format!("export const {manifest}; export function execute{module}")),
        ("run.ts", format!("export const {manifest}; export function run{module}")),
        ("named.ts", format!("export const {manifest}; export function execute() {{}} export function go{module}")),
        ("built.cjs", format!("exports.__esModule = true; exports.{manifest}; exports.execute = function {module}")),
        ("instance.ts", format!("{class} export default new P();")),
        ("class.ts", format!("{class} export {{ P }};")),
    ] {
        let path = world.write(&format!("plugins/{file}"), source);
        assert_eq!(world.run(&["call", &path, "go", "--n", "7"]).ok().stdout, "plugcell 7\n", "{file}");
    }
}

#[tokio::test]
async fn results_are_normalised() {
    let world = World::new();
    let toolbox = world.host().await.load(get_toolbox_path()).await.unwrap();
    let give = |result: Value| toolbox.call("give", json!({ "result": result }));
    assert_eq!(give(json!("hi")).await.unwrap().value, json!({ "success": true, "content": "hi" }));
    assert_eq!(give(json!({ "success": true, "result": [1] })).await.unwrap().text(), "[1]");
    let failure = give(json!({ "success": false, "error": "no quota" })).await.unwrap_err();
    let error = json!({ "code": "EXECUTION_FAILED", "message": "no quota", "retryable": false });
    assert_eq!(
        (failure.code, &failure.value),
        (ErrorCode::PluginError, &Some(json!({ "success": false, "error": error })))
    );
    assert_eq!(give(json!({ "success": false })).await.unwrap_err().message, "the function reported failure");
}

#[tokio::test]
async fn artifacts_become_fenced_code_and_images() {
    let world = World::new();
    let output = world.host().await.load(get_toolbox_path()).await.unwrap().call("draw", json!({})).await.unwrap();
    let text = "A dot\n\n```js\ndot()\n```".to_owned();
    assert_eq!(output.text(), text);
    assert_eq!(
        output.content,
        [Content::Text { text }, Content::Image { data: "iVBORw==".into(), mime_type: "image/png".into() }]
    );
}

#[tokio::test]
async fn overlapping_calls_each_get_their_own_ui_events_in_order() {
    let world = World::new();
    let toolbox = world.host().await.load(get_toolbox_path()).await.unwrap();
    let render = async |label: &str, pause: u32| {
        let events = Arc::new(Mutex::new(Vec::new()));
        let seen = Arc::clone(&events);
        let call = toolbox.call("render", json!({ "label": label, "pause": pause }));
        let output = call.on_progress(move |event| seen.lock().unwrap().push(json!(event))).await.unwrap();
        let expected = [
            json!({ "type": "ui", "kind": "markdown", "data": { "text": format!("# {label}") } }),
            json!({ "type": "progress", "progress": 50.0, "total": 100.0, "message": label }),
            json!({ "type": "ui", "kind": "table", "data": { "headers": ["label"], "rows": [[label]] } }),
        ];
        assert_eq!(events.lock().unwrap()[..3], expected);
        assert_eq!(output.value["data"], json!({ "label": label }));
    };
    tokio::join!(render("slow", 40), render("quick", 5));
}

#[tokio::test]
async fn the_embedders_tools_are_reached_only_with_the_grant() {
    let world = World::new();
    let host = world.host().await;
    host.add_tool(Tool::new("web_search", "Searches", json!({})), async |input: Value| Ok(json!([input["q"]])));
    let params = json!({ "tool": "web_search", "input": { "q": "rust" } });
    let plain = host.load(get_toolbox_path()).await.unwrap();
    assert_eq!(
        call_for_data(&plain, "relay", params.clone()).await,
        json!({ "listed": false, "success": false, "code": "permission_denied" })
    );
    plain.unload().await.unwrap();
    let trusted = host.load(get_toolbox_path()).allow(Service::Tools).await.unwrap();
    assert_eq!(
        call_for_data(&trusted, "relay", params).await,
        json!({ "listed": true, "success": true, "data": ["rust"] })
    );
}

#[tokio::test]
async fn a_sessions_history_is_read_only_with_the_grant() {
    let world = World::new();
    let host = world.host().await;
    let plain = host.load(get_toolbox_path()).await.unwrap();
    assert_eq!(plain.call("history", json!({})).session("s").await.unwrap_err().code, ErrorCode::PermissionDenied);
    plain.unload().await.unwrap();
    let trusted = host.load(get_toolbox_path()).allow(Service::Calls).await.unwrap();
    for (session, text) in [("s", "hello"), ("other", "private")] {
        let data = json!({ "content": [{ "type": "text", "text": text }] });
        host.emit("session:event", json!({ "session": session, "type": "user/message", "data": data })).await.unwrap();
    }
    assert_eq!(
        trusted.call("history", json!({})).session("s").await.unwrap().value["data"],
        json!(["s", "user: hello"])
    );
}

#[test]
fn a_file_parameter_is_published_as_a_string() {
    let description = World::new().run(&["inspect", "--json", &get_toolbox_path()]).ok().json();
    assert_eq!(description["dialect"], "allternit");
    assert_eq!(
        description["tools"][0]["inputSchema"],
        json!({ "type": "object", "properties": { "file": { "type": "string" } } })
    );
}

#[test]
fn a_quick_start_script_is_served_and_its_own_adapter_runs() {
    let ran = World::new().run(&["call", &fixture("allternit/quick-start.ts"), "greet", "--name", "Ada"]).ok();
    assert_eq!(ran.stdout, "Hello, Ada, from plugcell\n");
    assert_eq!(ran.stderr, "Hello, banner, from plugcell\nthe banner is down\n");
}

#[test]
fn a_plugin_that_a_script_gives_to_an_adapter_is_served() {
    let world = World::new();
    let source = "import { CliAdapter } from '@allternit/plugin-sdk/adapters/cli';
        const plugin = { manifest: { id: 'sum' }, execute: async (name, { a, b }) => ({ success: true, data: a + b }) };
        await (await new CliAdapter().initialize(plugin)).start();";
    assert_eq!(world.value(&[&world.write("plugins/cli.ts", source), "execute", "--a", "1", "--b", "2"])["data"], 3);
}

/// Writes a plugin whose one function returns the value of `expression`, in which `host` is its `PluginHost`.
fn write_expression_plugin(world: &World, expression: &str) -> String {
    let source = format!(
        "export const manifest = {{ id: 'asker' }};
        export async function execute(host) {{ return {{ success: true, data: await {expression} }}; }}"
    );
    world.write("plugins/asker.ts", source)
}

const BUTTON: &str = "host.ui.renderInteractive({ type: 'button', id: 'sure', label: 'Delete?' })";
const CHECKBOX: &str =
    "host.ui.showForm({ fields: [{ name: 'sure', type: 'boolean', label: 'Delete?', default: true }] })";

#[test]
fn a_form_or_confirmation_fails_with_nobody_to_ask() {
    let world = World::new();
    for expression in [
        BUTTON,
        CHECKBOX,
        "host.ui.showForm({ title: 'Delete?', fields: [] })",
        "host.ui.renderInteractive({ type: 'input', id: 'name' })",
    ] {
        world.run(&["call", &write_expression_plugin(&world, expression), "execute"]).fails(1, "nobody to ask");
    }
}

#[test]
fn the_caller_must_answer_every_field_of_a_form() {
    let world = World::new();
    let form = "host.ui.showForm({ fields: [{ name: 'target' }, { name: 'force', default: true }] })";
    let plugin = write_expression_plugin(&world, form);
    world.run(&["call", &plugin, "execute", r#"{"target": "prod"}"#]).fails(1, "parameters: force");
    let answers = json!({ "target": "prod", "force": false });
    assert_eq!(world.value(&[&plugin, "execute", &answers.to_string()])["data"], answers);
}

#[tokio::test]
async fn the_approver_answers_a_confirmation_and_overrides_the_caller() {
    for (expression, is_approved, expected) in
        [(BUTTON, true, json!(true)), (BUTTON, false, json!(false)), (CHECKBOX, false, json!({ "sure": false }))]
    {
        let world = World::new();
        let approver = move |approval: &Approval| is_approved && approval.reason.as_deref() == Some("Delete?");
        let host = world.builder().approver(approver).build().await.unwrap();
        let plugin = host.load(write_expression_plugin(&world, expression)).await.unwrap();
        assert_eq!(call_for_data(&plugin, "execute", json!({ "sure": !is_approved })).await, expected);
    }
}

#[test]
fn offering_tools_to_the_model_is_an_error() {
    let world = World::new();
    let plugin = write_expression_plugin(&world, "host.llm.complete('hi', { tools: ['search'] })");
    world.run(&["call", &plugin, "execute"]).fails(1, "does not support the option `tools`");
}
