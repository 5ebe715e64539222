//! Plugins that work together: the call pipeline, dependencies, the language model, and what
//! one plugin may not have of another.

use std::time::Duration;

use async_trait::async_trait;
use plugcell::services::{Llm, LlmReply, LlmRequest};
use plugcell::{ErrorCode, Host, Limits, Plugin, Service, ToolCall};
use serde_json::{Value, json};

use crate::support::{Ran, Server, World, assert_contains, fixture, respond};

#[tokio::test]
async fn five_dialects_work_together_in_one_host() {
    let world = World::new();
    let host = world.host().await;
    let files = [
        "together/guard.ts",
        "together/shell.ts",
        "timps/audit.ts",
        "timps/notes.ts",
        "allternit/digest",
        "clarkos/journal.ts",
    ];
    for (source, loaded) in host.load_all(files.map(|file| host.load(fixture(file)).accept_all())).await {
        loaded.expect(&source);
    }
    let dialects: Vec<_> = host.plugins().iter().map(|plugin| plugin.describe().dialect.to_string()).collect();
    assert_eq!(dialects, ["dsh", "cortex", "timps", "timps", "allternit", "clarkos"]);

    let veto = host.call("shell", "shell", json!({ "command": "rm -r ~" })).await.unwrap_err();
    assert_eq!(
        (veto.code, &*veto.message),
        (ErrorCode::Vetoed, "plugin \"guard\" refused \"shell\": rm is not allowed")
    );
    assert_eq!(host.call("shell", "shell", json!({ "command": "ls" })).await.unwrap().text(), "would run ls");

    let seen = host.plugin("audit").unwrap().run("seen", [""; 0]).await.unwrap();
    assert_contains(seen.text(), "rm is not allowed");
    assert_contains(seen.text(), r#"["before:tool",{"tool":"shell","params":{"command":"ls"}}]"#);

    assert_eq!(host.call("digest", "execute", json!({ "text": "news" })).await.unwrap().text(), "BE BRIEF. NEWS");

    host.call("notes", "remember", json!({ "key": "editor", "value": "The editor is vim" })).await.unwrap();
    let found =
        host.call("journal", "memory", json!({ "method": "search", "args": [{ "query": "vim" }] })).await.unwrap();
    assert_eq!(found.value[0]["content"], "The editor is vim");
    host.shutdown().await.unwrap();
}

/// Loads a copy of `steps.ts` under each name, and then the tool that they surround.
async fn pipeline(world: &World, host: &Host, names: &[&str]) -> Plugin {
    let source = std::fs::read_to_string(fixture("together/steps.ts")).unwrap();
    for name in names {
        host.load(world.plugin(name, &[("mod.ts", &source)]))
            .allow(Service::Calls)
            .config("mark", *name)
            .await
            .unwrap();
    }
    host.load(fixture("together/echo.ts")).await.unwrap()
}

#[tokio::test]
async fn gates_observers_and_reviewers_run_in_load_order_around_another_dialects_tool() {
    let world = World::new();
    let echo = pipeline(&world, &world.host().await, &["a", "b"]).await;
    assert_eq!(echo.call("echo", json!({ "text": "x" })).await.unwrap().text(), "x>a>b<a<b");
    let steps = "[a] gate x\n[b] gate x>a\n[a] before x>a>b\n[b] before x>a>b\n[echo] ran x>a>b\n[a] after x>a>b<a<b\n[b] after x>a>b<a<b";
    assert_eq!(world.logs(), steps);
}

#[tokio::test]
async fn a_veto_stops_the_later_gates_and_the_tool() {
    let world = World::new();
    let echo = pipeline(&world, &world.host().await, &["a", "b"]).await;
    let error = echo.call("echo", json!({ "text": "x", "gate": "veto" })).await.unwrap_err();
    assert_eq!((error.code, &*error.message), (ErrorCode::Vetoed, "plugin \"a\" refused \"echo\": not today"));
    assert_eq!(world.logs(), format!("[a] gate x\n[a] after {error}\n[b] after {error}"));
}

#[tokio::test]
async fn a_gate_that_throws_hangs_or_crashes_denies_and_then_guards_again() {
    let world = World::new();
    let mut limits = Limits::default();
    limits.hook_timeout = Duration::from_millis(500);
    let echo = pipeline(&world, &world.builder().limits(limits).build().await.unwrap(), &["a"]).await;
    for fault in ["throw", "hang", "crash"] {
        let error = echo.call("echo", json!({ "text": fault, "gate": fault })).await.unwrap_err();
        assert_eq!(error.code, ErrorCode::Vetoed, "{fault}: {error}");
        assert_contains(&error.message, "its gate failed");
    }
    assert!(!world.logs().contains("[echo] ran"));
    assert_eq!(echo.call("echo", json!({ "text": "x" })).await.unwrap().text(), "x>a<a");
}

#[tokio::test]
async fn a_rewritten_input_is_checked_again() {
    let world = World::new();
    let echo = pipeline(&world, &world.host().await, &["a"]).await;
    let error = echo.call("echo", json!({ "text": "x", "gate": "garble" })).await.unwrap_err();
    assert_eq!(error.code, ErrorCode::InvalidInput);
    assert_contains(&error.message, "as \"a\" rewrote it");
}

#[tokio::test]
async fn the_hosts_policy_comes_before_any_plugin_and_after_any_rewrite() {
    let world = World::new();
    let policy = |call: &ToolCall| match call.input["text"].as_str() {
        Some("secret" | "x>a") => Err("classified".to_owned()),
        _ => Ok(()),
    };
    let echo = pipeline(&world, &world.builder().policy(policy).build().await.unwrap(), &["a"]).await;
    for text in ["secret", "x"] {
        assert_eq!(
            echo.call("echo", json!({ "text": text })).await.unwrap_err().message,
            "the host refused \"echo\": classified"
        );
    }
    assert_eq!(world.logs(), "[a] gate x");
}

#[test]
fn the_staged_form_of_cortex_middleware_aborts_a_call() {
    let world = World::new();
    let gate = "export const middlewarePre = async ({ toolCall }) => toolCall.args.text === 'no' ? { abort: { message: 'stop' } } : {};";
    let (gate, echo) = (world.plugin("gate", &[("mod.ts", gate)]), fixture("together/echo.ts"));
    world.run(&["call", "--yes", "--with", &gate, &echo, "echo", "no"]).fails(1, "refused \"echo\": stop");
    assert_eq!(world.value(&["--yes", "--with", &gate, &echo, "echo", "go"])["output"], "go");
}

#[tokio::test]
async fn without_the_grant_a_plugin_neither_sees_nor_changes_anothers_calls() {
    let world = World::new();
    let host = world.host().await;
    let audit = host.load(fixture("timps/audit.ts")).await.unwrap();
    host.load(fixture("together/steps.ts")).deny(plugcell::Service::Calls).await.unwrap();
    let echo = host.load(fixture("together/echo.ts")).await.unwrap();
    assert_eq!(echo.call("echo", json!({ "text": "x", "gate": "veto" })).await.unwrap().text(), "x");
    host.emit("agent:turn-start", json!({ "session": "s", "input": "private" })).await.unwrap();
    assert_eq!(audit.run("seen", [""; 0]).await.unwrap().text(), "[]");
    assert_contains(world.logs(), "[audit] withheld: it asks to see and change other plugins' calls");
    assert!(!world.logs().contains("gate x"));
}

/// A ClarkOS plugin that passes each call on to another plugin's action.
fn relay(world: &World, name: &str, dependencies: &[&str]) -> String {
    let actions = "{ relay: async ({ to, action, params }, agent) => await agent.executeAction(to, action, params) }";
    let source = format!(
        "export default {{ name: '{name}', version: '1.0.0', dependencies: {dependencies:?}, actions: {actions} }};"
    );
    world.write(&format!("plugins/{name}.ts"), source)
}

#[tokio::test]
async fn a_dependency_does_not_lend_its_grants() {
    let world = World::new();
    let (host, secret) = (world.host().await, world.write("home/secret", "hunter2"));
    let vault = world.capabilities("vault", json!({}), &format!("read: () => Deno.readTextFile({secret:?})"));
    host.load(vault).allow_read([&secret]).await.unwrap();
    let request = json!({ "to": "vault", "action": "read" });
    for (name, dependencies) in [("stranger", &[][..]), ("dependent", &["vault"])] {
        let error = host
            .load(relay(&world, name, dependencies))
            .await
            .unwrap()
            .call("relay", request.clone())
            .await
            .unwrap_err();
        assert_eq!(error.code, ErrorCode::PermissionDenied, "{name}");
        assert_contains(error.help.as_ref().unwrap(), "--allow=tools");
    }
    let trusted = host.load(relay(&world, "trusted", &[])).allow(Service::Tools).await.unwrap();
    assert_eq!(trusted.call("relay", request).await.unwrap().text(), "hunter2");
}

#[tokio::test]
async fn a_callee_does_not_get_its_callers_grants() {
    let world = World::new();
    let (host, secret) = (world.host().await, world.write("home/secret", "hunter2"));
    host.load(world.capabilities("helper", json!({}), &format!("read: () => Deno.readTextFile({secret:?})")))
        .await
        .unwrap();
    let caller = host.load(relay(&world, "caller", &["helper"])).allow_read([&secret]).await.unwrap();
    let error = caller.call("relay", json!({ "to": "helper", "action": "read" })).await.unwrap_err();
    assert_eq!(error.code, ErrorCode::PermissionDenied);
    assert_contains(&error.message, "\"helper\" may not read");
}

#[tokio::test]
async fn one_plugins_call_of_another_passes_the_gates_and_may_call_back() {
    let world = World::new();
    let host = world.host().await;
    host.load(fixture("together/guard.ts")).allow(Service::Calls).await.unwrap();
    host.load(fixture("together/shell.ts")).await.unwrap();
    let a = host.load(relay(&world, "a", &[])).allow(Service::Tools).await.unwrap();
    host.load(relay(&world, "b", &[])).allow(Service::Tools).await.unwrap();
    let via = |to, action, params| json!({ "to": to, "action": action, "params": params });
    let round_trip = |command| {
        a.call("relay", via("b", "relay", via("a", "relay", via("shell", "shell", json!({ "command": command })))))
    };
    assert_eq!(round_trip("ls").await.unwrap().value["output"], "would run ls");
    assert_eq!(round_trip("rm x").await.unwrap_err().code, ErrorCode::Vetoed);
}

#[test]
fn a_plugin_that_calls_itself_through_the_host_without_end_is_stopped() {
    let world = World::new();
    let manifest = "export const manifest = { id: 'loop' };";
    let source =
        format!("{manifest} export const execute = async (host) => await host.tools.execute('execute', {{}});");
    world
        .run(&["call", &world.write("plugins/loop.ts", source), "execute"])
        .fails(1, "requests to the host running already");
}

/// A TIMPS plugin that logs its start and its end.
fn needing(world: &World, name: &str, version: &str, dependencies: Value) -> String {
    let manifest = json!({ "name": name, "version": version, "timps": { "dependencies": dependencies } });
    let source = format!(
        "export default {{ manifest: {manifest}, setup: (ctx) => ctx.log('up'), teardown: (ctx) => ctx.log('down') }};"
    );
    world.write(&format!("plugins/{name}.ts"), source)
}

/// The message of each failure to load these together.
async fn failures(host: &Host, paths: &[String]) -> Vec<String> {
    let results = host.load_all(paths.iter().map(|path| host.load(path))).await;
    results.into_iter().filter_map(|(_, result)| Some(result.err()?.to_string())).collect()
}

#[tokio::test]
async fn plugins_start_after_their_dependencies_and_end_before_them() {
    let world = World::new();
    let host = world.host().await;
    let top = needing(&world, "top", "1.0.0", json!({ "middle": "~2.1.0", "base": "*" }));
    let middle = needing(&world, "middle", "2.1.7", json!({ "base": ">=0.3 <1" }));
    assert_eq!(failures(&host, &[top, middle, needing(&world, "base", "0.4.0", json!({}))]).await, [""; 0]);
    host.shutdown().await.unwrap();
    assert_eq!(world.logs(), "[base] up\n[middle] up\n[top] up\n[top] down\n[middle] down\n[base] down");
}

#[tokio::test]
async fn a_cycle_a_missing_dependency_and_a_wrong_version_each_fail_alone() {
    let world = World::new();
    let host = world.host().await;
    let needs = [
        ("a", json!({ "b": "*" })),
        ("b", json!({ "a": "*" })),
        ("c", json!({ "ghost": "^1" })),
        ("d", json!({ "e": "^2" })),
        ("e", json!({})),
    ];
    let expected = [
        "plugins depend on each other in a cycle: a -> b -> a",
        "plugins depend on each other in a cycle: a -> b -> a",
        "plugin \"c\" needs \"ghost\" ^1, which is not loaded",
        "plugin \"d\" needs \"e\" ^2, but version 1.0.0 is loaded",
    ];
    assert_eq!(failures(&host, &needs.map(|(name, on)| needing(&world, name, "1.0.0", on))).await, expected);
    assert_eq!(world.logs(), "[e] up");
}

struct Reverser;

#[async_trait]
impl Llm for Reverser {
    fn model(&self) -> String {
        "reverser".to_owned()
    }

    async fn complete(&self, request: LlmRequest) -> plugcell::Result<LlmReply> {
        Ok(LlmReply { content: request.messages[0].content.chars().rev().collect(), ..LlmReply::default() })
    }
}

#[tokio::test]
async fn the_embedders_model_outranks_a_plugins_provider() {
    let world = World::new();
    let host = world.builder().llm(Reverser).build().await.unwrap();
    host.load(fixture("together/shell.ts")).accept_all().await.unwrap();
    let digest = host.load(fixture("allternit/digest")).await.unwrap();
    for stream in [false, true] {
        assert_eq!(digest.call("execute", json!({ "text": "abc", "stream": stream })).await.unwrap().text(), "cba");
    }
}

#[test]
fn a_providers_chunks_reach_the_plugin_and_its_caller() {
    let (provider, digest) = (fixture("together/shell.ts"), fixture("allternit/digest"));
    let ran = World::new()
        .run(&["call", "--json", "--yes", "--with", &provider, &digest, "execute", "text=a b", "stream=true"])
        .ok();
    assert_eq!((&ran.json()["value"]["data"]["chunks"], &*ran.stderr), (&json!(["A", "B"]), "AB"));
}

#[test]
fn an_openai_compatible_endpoint_completes_and_streams_with_the_hosts_key() {
    let event = |text| format!("data: {}\n\n", json!({ "choices": [{ "delta": { "content": text } }] }));
    let server = Server::start(move |request| match request.body.contains("\"stream\":true") {
        true => respond(200, &[], format!("{}{}data: [DONE]\n\n", event("so"), event(" far"))),
        false => respond(200, &[], json!({ "choices": [{ "message": { "content": "short" } }] }).to_string()),
    });
    let (world, url, digest) = (World::new(), server.url("/v1"), fixture("allternit/digest"));
    let call = |stream| {
        let mut command = world.command(&[
            "call",
            "--json",
            "--llm-url",
            &url,
            "--llm-model",
            "m",
            &digest,
            "execute",
            "text=long",
            stream,
        ]);
        Ran::of(command.env("PLUGCELL_LLM_KEY", "k3y")).ok().json()["value"].take()
    };
    assert_eq!(call("stream=false")["content"], "short");
    assert_eq!(call("stream=true")["data"]["chunks"], json!(["so", " far"]));
    let request = &server.seen()[0];
    let messages = json!([{ "role": "system", "content": "Be brief." }, { "role": "user", "content": "long" }]);
    assert_eq!(
        (&*request.path, &request.body),
        ("/v1/chat/completions", &json!({ "model": "m", "messages": messages }).to_string())
    );
    assert!(request.headers.contains(&"authorization: Bearer k3y".to_owned()));
}

#[test]
fn the_models_key_is_not_in_a_plugins_environment() {
    let world = World::new();
    let plugin = world.capabilities("nosy", json!({}), "look: () => Deno.env.toObject()");
    let ran = Ran::of(
        world.command(&["call", "--allow-env", &plugin, "look"]).env("PLUGCELL_LLM_KEY", "k3y").env("SHOWN", "yes"),
    )
    .ok();
    assert_eq!((&ran.json()["SHOWN"], ran.stdout.contains("k3y")), (&json!("yes"), false));
}

#[test]
fn without_a_model_or_the_grant_the_error_says_what_to_do() {
    let (world, digest) = (World::new(), fixture("allternit/digest"));
    world.run(&["call", &digest, "execute", "hi"]).fails(1, "no LLM is configured").fails(1, "PLUGCELL_LLM_URL");
    world.run(&["call", "--deny=llm", &digest, "execute", "hi"]).fails(1, "may not use the language model");
}
