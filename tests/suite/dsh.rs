//! DeepSeek Harness plugins: both contracts, their packaging, their services, and the harness's own plugins.

mod guards;
mod results;
mod services;

use std::time::Duration;

use plugcell::{Approval, ErrorCode, Event, Host, Plugin, Service, Tool};
use serde_json::{Value, json};
use tokio::sync::broadcast::Receiver;

use crate::support::{Server, World, assert_contains, fixture, respond};

fn get_fixture(name: &str) -> String {
    fixture(&format!("dsh/{name}"))
}

/// One of the harness's own plugins, as `npm ci` in `js/` installs it.
fn get_first_party_plugin(name: &str) -> String {
    fixture(&format!("../js/node_modules/@deepseek-ai/dsh-{name}"))
}

/// Loads a plugin that may see calls and talk to the agent, and then the tool `bash`.
async fn load_with_shell(host: &Host, source: &str) -> Plugin {
    host.load(source).allow(Service::Calls).allow(Service::Agent).await.unwrap();
    host.load(get_fixture("shell.ts")).await.unwrap()
}

async fn call_bash(shell: &Plugin, command: &str) -> Result<String, (ErrorCode, String)> {
    let result = shell.call("bash", json!({ "command": command })).session("s1").await;
    result.map(|output| output.text().into_owned()).map_err(|error| (error.code, error.message.clone()))
}

/// The next message to the agent: its session, its kind and its text.
async fn receive_message(events: &mut Receiver<Event>) -> [String; 3] {
    loop {
        let event = tokio::time::timeout(Duration::from_secs(20), events.recv()).await.unwrap().unwrap();
        if let Event::Message { session, kind, content, .. } = event {
            return [session, kind, content[0]["text"].as_str().unwrap_or_default().to_owned()];
        }
    }
}

#[test]
fn a_defined_tool_checks_its_input_and_renders_its_value() {
    let world = World::new();
    let result = world.call(&[&get_fixture("shell.ts"), "bash", "command=ls"]);
    assert_eq!(result, json!({ "ok": true, "value": 1, "text": "run 1: ls" }));
    assert_eq!(world.call(&[&get_fixture("shell.ts"), "bash", "{}"])["error"]["code"], "invalid_input");
    let described = world.run(&["inspect", "--json", &get_fixture("shell.ts")]).ok().json();
    assert_eq!((&described["dialect"], &described["hooks"]), (&json!("dsh"), &json!([])));
}

#[test]
fn a_guard_from_an_unbuilt_checkout_protects_the_users_home_directory() {
    let world = World::new();
    let list = format!(
        "- name: {}\n  config: {{ log: !!js \"dshHomePath('log')\" }}\n- name: {}",
        get_fixture("home-guard"),
        get_fixture("shell.ts")
    );
    let list = world.write("work/cordis.yml", list);
    let run = |command: &str| world.call(&["--yes", &list, "bash", &format!("command={command}")]);
    for target in ["~", "../home", &world.path("home").display().to_string()] {
        assert_eq!(run(&format!("rm -rf {target}"))["error"]["code"], "vetoed", "{target}");
    }
    assert_eq!(run("rm -rf build")["text"], "run 1: rm -rf build");
}

#[tokio::test]
async fn a_guard_covers_the_embedders_own_tools_and_recognises_its_denials() {
    let world = World::new();
    let host = world.host().await;
    host.add_tool(Tool::new("bash", "Runs nothing", json!({})), |_| async { Ok(json!("ran")) });
    let guard = host.load(get_fixture("home-guard")).accept_all().await.unwrap();
    let error = host.call("host", "bash", json!({ "command": "shred ~" })).await.unwrap_err();
    assert_eq!(error.message, "plugin \"home-guard\" refused \"bash\": the home directory is protected");
    assert_eq!(host.call("host", "bash", json!({ "command": "ls ~" })).await.unwrap().text(), "ran");
    assert_eq!(guard.run("denied", [""; 0]).await.unwrap().text(), "shred ~");
}

#[tokio::test]
async fn one_exec_goes_through_every_stage_of_a_plugins_own_tool_and_of_anothers() {
    let world = World::new();
    let host = world.host().await;
    let shell = load_with_shell(&host, &get_fixture("stages.ts")).await;
    let own = async |command| host.call("stages", "own", json!({ "command": command })).await;
    assert_eq!(call_bash(&shell, "ls").await.unwrap(), "run 1: ls (gate guard wrap)");
    assert_eq!(own("ls").await.unwrap().text(), "<done> (gate guard wrap body)");
    assert_eq!(own("cached").await.unwrap().text(), "<from the cache> (gate guard wrap)");
    assert_contains(&own("wrong").await.unwrap_err().message, "must be a string");
}

#[tokio::test]
async fn a_denial_without_a_reason_a_throw_an_unanswered_question_and_a_block_all_refuse() {
    let world = World::new();
    let shell = load_with_shell(&world.host().await, &get_fixture("stages.ts")).await;
    let cases =
        [("deny", "no reason"), ("throw", "the gate broke"), ("ask", "nobody to ask"), ("block", "not for you")];
    for (command, expected) in cases {
        let (code, message) = call_bash(&shell, command).await.unwrap_err();
        assert_eq!(code, ErrorCode::Vetoed, "{message}");
        assert_contains(message, expected);
    }
    assert_contains(call_bash(&shell, "ls").await.unwrap(), "run 2");
}

#[tokio::test]
async fn questions_of_a_gate_and_of_the_approval_service_reach_the_approver() {
    let world = World::new();
    let approver = |question: &Approval| question.reason.as_deref() == Some("are you sure?");
    let host = world.builder().approver(approver).build().await.unwrap();
    let shell = load_with_shell(&host, &get_fixture("stages.ts")).await;
    assert_contains(call_bash(&shell, "ask").await.unwrap(), "run 1: ask");
    let services = host.load(get_fixture("services.ts")).await.unwrap();
    assert_eq!(services.call("approve", json!({})).await.unwrap().value, "rejected");
}

#[tokio::test]
async fn an_early_plugin_returns_blocks_and_vetoes_in_the_execute_waterfall() {
    let world = World::new();
    let host = world.host().await;
    let shell = load_with_shell(&host, &get_fixture("early.ts")).await;
    assert_eq!(host.call("early", "echo", json!({ "text": "hi" })).await.unwrap().text(), "ECHO: hi");
    assert_eq!(call_bash(&shell, "cat secret").await, Err((ErrorCode::Vetoed, "no secrets, please".to_owned())));
    assert_eq!(call_bash(&shell, "ls").await.unwrap(), "run 1: ls");
}

#[tokio::test]
async fn an_early_plugin_steers_on_a_chunk_and_reports_from_the_background() {
    let world = World::new();
    let host = world.host().await;
    let mut events = host.events();
    load_with_shell(&host, &get_fixture("early.ts")).await;
    host.emit("agent:turn-start", json!({ "session": "s1", "input": "hello" })).await.unwrap();
    let chunk = json!({ "session": "s1", "chunk": { "type": "text-delta", "text": "sorry" } });
    host.emit("agent:chunk", chunk).await.unwrap();
    assert_eq!(receive_message(&mut events).await, ["s1", "steer", "no apologies in turn 1"]);
    let started = host.call("early", "build", json!({ "options": { "target": "docs" } })).session("s1").await;
    assert_eq!(started.unwrap().text(), "started");
    assert_eq!(receive_message(&mut events).await, ["s1", "send", "built docs"]);
}

#[tokio::test]
async fn a_session_has_its_own_directory_and_a_log_of_its_turn() {
    let world = World::new();
    let host = world.host().await;
    let shell = load_with_shell(&host, &get_fixture("services.ts")).await;
    host.emit("session:start", json!({ "session": "s1", "cwd": "/srv/project" })).await.unwrap();
    host.emit("agent:turn-start", json!({ "session": "s1", "input": "list files" })).await.unwrap();
    call_bash(&shell, "ls").await.unwrap();
    host.emit("agent:turn-end", json!({ "session": "s1", "output": "none" })).await.unwrap();
    let log = "turn/start step/start user/message tool/call tool/result assistant/message step/end turn/end";
    let history = host.call("services", "history", json!({ "session": "s1" })).await.unwrap();
    assert_eq!(history.value, log.split(' ').collect::<Value>());
    assert_eq!(host.call("services", "policy", json!({})).session("s1").await.unwrap().value, "/srv/project");
}

#[tokio::test]
async fn prompt_sections_follow_settings_which_outlive_a_reload() {
    let world = World::new();
    let host = world.host().await;
    let plugin = host.load(get_fixture("services.ts")).await.unwrap();
    plugin.run("tone", ["very", "dry"]).await.unwrap();
    plugin.reload().await.unwrap();
    let sections: Vec<_> = host.prompt(None).await.into_iter().map(|section| (section.order, section.text)).collect();
    assert_eq!(sections, [(20.0, "Keep a very dry tone.".to_owned())]);
    assert_eq!(host.skills(None).await[0].content, "Five, seven, five.");
    assert_eq!(plugin.call("sleep", json!({})).await.unwrap().value, "awake");
}

#[test]
fn the_fs_service_is_limited_by_the_grants() {
    let (world, plugin) = (World::new(), get_fixture("services.ts"));
    let input = r#"{"path": "notes/a.txt", "text": "kept"}"#;
    assert_eq!(world.call(&[&plugin, "write", input])["error"]["code"], "permission_denied");
    assert_eq!(world.value(&["--allow-read", "--allow-write", &plugin, "write", input]), "create");
    assert_eq!(world.value(&["--allow-read", &plugin, "read", input]), "kept");
}

#[test]
fn the_shell_service_is_limited_by_the_grants_and_by_its_timeout() {
    let (world, plugin) = (World::new(), get_fixture("services.ts"));
    let input = r#"{"command": "echo hi; exit 3"}"#;
    assert_eq!(world.call(&[&plugin, "sh", input])["error"]["code"], "permission_denied");
    let ran = world.value(&["--allow-run", &plugin, "sh", input]);
    assert_eq!(ran, json!({ "exitCode": 3, "stdout": "hi\n", "timedOut": false }));
    let slow = world.value(&["--allow-run", &plugin, "sh", r#"{"command": "sleep 600", "timeoutMs": 100}"#]);
    assert_eq!(slow["timedOut"], true);
}

#[test]
fn the_web_service_is_limited_by_the_grants() {
    let (world, plugin) = (World::new(), get_fixture("services.ts"));
    let server = Server::start(|_| respond(200, &[("content-type", "text/html")], "<p>hi</p>"));
    let (input, grant) =
        (json!({ "url": server.url("/") }).to_string(), format!("--allow-net=127.0.0.1:{}", server.port));
    assert_eq!(world.call(&[&plugin, "fetch", &input])["error"]["code"], "permission_denied");
    assert_eq!(world.value(&[&grant, &plugin, "fetch", &input]), json!({ "kind": "html", "content": "<p>hi</p>" }));
}

#[test]
fn a_credential_comes_from_a_setting_and_not_from_an_ungranted_variable() {
    let (world, plugin) = (World::new(), get_fixture("services.ts"));
    let found = world.value(&["--config", "API_KEY=abc", &plugin, "credential", r#"{"ref": "API_KEY"}"#]);
    assert_eq!(found["value"], "abc");
    assert_eq!(world.value(&[&plugin, "credential", r#"{"ref": "PLUGCELL_HOME"}"#]), Value::Null);
}

#[tokio::test]
async fn an_adapter_serves_another_plugins_llm_stream_through_the_host() {
    let world = World::new();
    let host = world.host().await;
    host.load(get_fixture("services.ts")).await.unwrap();
    let source = std::fs::read_to_string(get_fixture("services.ts")).unwrap().replace("\"services\"", "\"asker\"");
    let asker = host.load(world.write("asker.ts", source.replace("\"shout\"", "\"other\""))).allow(Service::Llm);
    let reply = asker.await.unwrap().call("ask", json!({ "text": "hi", "provider": "shout" })).await;
    assert_eq!(reply.unwrap().value, "HI");
    assert_contains(&host.call("services", "ask", json!({ "text": "hi" })).await.unwrap_err().message, "--allow=llm");
}

#[tokio::test]
async fn a_plugin_calls_anothers_tool_only_with_the_grant() {
    let world = World::new();
    let host = world.host().await;
    host.load(get_fixture("shell.ts")).await.unwrap();
    for (grant, expected) in [(Service::Llm, "--allow=tools"), (Service::Tools, "run 1: ls")] {
        let plugin = host.load(get_fixture("services.ts")).allow(grant).await.unwrap();
        let relayed = plugin.call("relay", json!({ "name": "bash", "args": { "command": "ls" } })).await;
        assert_contains(relayed.unwrap().text(), expected);
        plugin.unload().await.unwrap();
    }
}

#[test]
fn unmet_injects_are_named_when_nested_too() {
    let world = World::new();
    assert_contains(world.run(&["inspect", &get_fixture("services.ts")]).ok().stderr, "lacks: webServer");
    let waiting = world.write("waiting.ts", "export const inject = ['tools', 'subagents']; export function apply() {}");
    assert_contains(world.run(&["inspect", &waiting]).stderr, "lacks: subagents");
}

#[test]
fn a_bad_config_fails_the_load_and_names_the_key() {
    World::new().run(&["inspect", "--config", "programs=5", &get_fixture("home-guard")]).fails(2, "programs");
}

#[test]
fn the_rows_of_a_bundle_share_services_and_follow_its_patch() {
    let patch = "- insert:
  - { id: main, name: bundle, inject: [greeter] }
  - { id: greeter, name: bundle/greeter, config: { word: Hello } }
  - { name: ./src/broken.ts, disabled: !!js \"1 < 2\" }
- { id: greeter, config: { word: !!js \"'Good ' + 'day'\" } }
- { id: permission, disabled: true }";
    let world = World::new();
    let plugin = world.plugin(
        "bundle",
        &[
            ("package.json", r#"{"name": "bundle", "dsh": {"bundle": {"patch": "patch.yml"}}}"#),
            ("patch.yml", patch),
            ("src/index.ts", "export default (ctx) => ctx.logger.warn('%s, world', ctx.greeter.word);"),
            ("src/greeter.ts", "export default (ctx, config) => ctx.provide('greeter', config);"),
            ("src/broken.ts", "export function apply() { throw new Error('disabled'); }"),
        ],
    );
    let stderr = world.run(&["inspect", &plugin]).ok().stderr;
    assert_contains(&stderr, "Good day, world");
    assert_contains(&stderr, "there is no row \"permission\" to change");
}

#[tokio::test]
async fn each_row_of_a_list_is_a_plugin_and_the_harnesss_own_rows_are_skipped() {
    let (world, shell) = (World::new(), get_fixture("shell.ts"));
    let list = format!(
        "- name: '@deepseek-ai/dsh-tools'\n- {{ id: one, name: {shell} }}\n- {{ id: off, name: nowhere, disabled: true }}
- {{ group: true, config: [{{ id: two, name: {shell} }}] }}"
    );
    let host = world.host().await;
    let loaded = host.load_all([host.load(world.write("cordis.yml", list))]).await;
    let plugins: Vec<_> = loaded.into_iter().map(|(_, plugin)| plugin.unwrap()).collect();
    assert_eq!(plugins.iter().map(Plugin::name).collect::<Vec<_>>(), ["one", "two"]);
    for plugin in &plugins {
        assert_eq!(call_bash(plugin, "ls").await.unwrap(), "run 1: ls");
    }
}

#[test]
fn an_invalid_list_reports_the_position_and_the_cause() {
    let world = World::new();
    let doubling: String = (1..40).map(|n| format!("- &a{n} [*a{m}, *a{m}]\n", m = n - 1)).collect();
    for (list, expected) in [
        ("- name: a\n  config: [1,\n", "cordis.yml:3:1"),
        ("name: a", "must be a list of rows"),
        ("- config: {}", "needs a `name`"),
        ("- name: not-installed", "npm install not-installed"),
        (&format!("- &a0 x\n{doubling}"), "aliases stand for more than"),
    ] {
        world.run(&["inspect", &world.write("cordis.yml", list)]).fails(2, expected);
    }
}

#[test]
fn first_party_todo_tool_counts_its_list() {
    let todos = r#"{"todos": [{"content": "a", "status": "pending"}, {"content": "b", "status": "completed"}]}"#;
    let arguments =
        ["--config", "allowParallelInProgress=false", &get_first_party_plugin("tool-todo"), "todo_write", todos];
    assert_eq!(World::new().call(&arguments)["text"], "Updated todo list: 1 pending, 0 in progress, 1 completed.");
}

#[tokio::test]
async fn first_party_reminder_injects_a_message_at_the_third_identical_call() {
    let world = World::new();
    let host = world.host().await;
    let mut events = host.events();
    let shell = load_with_shell(&host, &get_first_party_plugin("repeat-tool-reminder")).await;
    for _ in 0..3 {
        call_bash(&shell, "ls").await.unwrap();
    }
    let [session, kind, text] = receive_message(&mut events).await;
    assert_eq!([session, kind], ["s1", "inject"]);
    assert_contains(text, "repeating");
}

#[tokio::test]
async fn first_party_timeout_policy_ends_another_plugins_call_at_its_deadline() {
    let world = World::new();
    let shell = load_with_shell(&world.host().await, &get_first_party_plugin("tool-call-timeout-policy")).await;
    let error = shell.call("wait", json!({})).await.unwrap_err();
    assert_eq!(error.code, ErrorCode::Timeout, "{error}");
    assert_eq!(call_bash(&shell, "ls").await.unwrap(), "run 1: ls");
}

#[tokio::test]
async fn first_party_persona_becomes_a_prompt_section() {
    let world = World::new();
    let host = world.host().await;
    host.load(get_first_party_plugin("persona")).config("text", "You work in {{cwd}}.").await.unwrap();
    let sections: Vec<_> = host.prompt(None).await.into_iter().map(|section| section.text).collect();
    assert_eq!(sections, [format!("You work in {}.", world.path("work").display())]);
}
