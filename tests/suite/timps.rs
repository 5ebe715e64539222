//! The TIMPS dialect and its SDK.

use plugcell::{Dialect, ErrorCode, Service};
use serde_json::{Value, json};

use crate::support::{World, assert_contains, fixture};

/// A plugin with these members of its manifest, and these of its own.
fn write_plugin(world: &World, manifest: &str, members: &str) -> String {
    let manifest = format!("{{ name: 'sample', version: '1.0.0', description: '', {manifest} }}");
    world.write("plugins/sample.ts", format!("export default {{ manifest: {manifest}, {members} }};"))
}

fn dump_memory(world: &World) -> Value {
    serde_json::from_str(world.value(&[&fixture("timps/notes.ts"), "dump"])["output"].as_str().unwrap()).unwrap()
}

#[test]
fn a_tool_and_a_command_run_between_setup_and_teardown() {
    let (world, notes) = (World::new(), fixture("timps/notes.ts"));
    let ran = world.run(&["call", "--yes", &notes, "remember", "key=editor", "value=vim"]).ok();
    assert_eq!(ran.stdout, "remembered editor\n");
    assert_contains(&ran.stderr, &format!("notes is set up in {}", world.path("work").display()));
    assert_contains(&ran.stderr, "notes is torn down");
    world.value(&["--yes", &notes, "remember", "key=shell", "value=fish"]);
    assert_eq!(world.run(&["run", &notes, "facts", "shell"]).ok().stdout, "shell: fish\n");
}

#[test]
fn a_result_with_an_error_is_a_failure_that_keeps_its_output() {
    let result = World::new().call(&[&fixture("timps/notes.ts"), "remember", r#"{"key": "k", "value": ""}"#]);
    assert_eq!(result["error"]["message"], "the value is empty\nnothing was saved");
    assert_eq!(result["value"], json!({ "output": "nothing was saved", "error": "the value is empty" }));
}

#[test]
fn saving_a_key_again_replaces_its_fact_and_keeps_every_field() {
    let world = World::new();
    for value in ["value=vim", "value=helix"] {
        world.value(&["--yes", &fixture("timps/notes.ts"), "remember", "key=editor", value]);
    }
    let fact = json!({
        "key": "editor", "value": "helix", "type": "note", "tags": ["notes"], "importance": 0.9,
        "lastAccessed": "2026-01-02T03:04:05.000Z",
    });
    assert_eq!(dump_memory(&world)["facts"], json!([fact]));
}

#[test]
fn the_latest_episodes_come_oldest_first() {
    let world = World::new();
    for (summary, ts) in
        [("summary=now", "ts=soon"), ("summary=old", "ts=2020-01-01"), ("summary=newer", "ts=2021-01-01")]
    {
        world.value(&["--yes", &fixture("timps/notes.ts"), "did", summary, ts]);
    }
    let episodes = dump_memory(&world)["episodes"].take();
    let newer = json!({
        "ts": "2021-01-01T00:00:00.000Z", "summary": "newer", "outcome": "partial", "tags": ["work"],
        "toolsUsed": ["did"], "filesChanged": [], "durationMs": 7,
    });
    assert_eq!((&episodes[0], &episodes[1]["summary"], &episodes[2]), (&newer, &json!("now"), &Value::Null));
}

#[test]
fn memory_that_is_not_declared_is_refused_until_the_operator_grants_it() {
    let world = World::new();
    let path = write_plugin(
        &world,
        "",
        "commands: { count: async (_, ctx) => `${(await ctx.memory.loadSemantic()).length}` }",
    );
    world.run(&["run", &path, "count"]).fails(1, "memory:read");
    assert_eq!(world.run(&["run", "--allow=memory:read", &path, "count"]).ok().stdout, "0\n");
}

#[test]
fn declaring_process_spawn_is_a_request_that_needs_consent() {
    let world = World::new();
    let say =
        "commands: { say: async (words) => (await import('child_process')).execFileSync('echo', words).toString() }";
    let path = write_plugin(&world, "timps: { permissions: ['process:spawn'] }", say);
    world.run(&["run", &path, "say", "hi"]).fails(1, "--allow-run");
    assert_eq!(world.run(&["run", "--yes", &path, "say", "hi"]).ok().stdout, "hi\n");
}

#[test]
fn an_unknown_permission_fails_the_load() {
    let world = World::new();
    let path = write_plugin(&world, "timps: { permissions: ['root'] }", "");
    world.run(&["inspect", &path]).fails(2, "unknown permissions: root").fails(2, "process:spawn");
}

#[test]
fn the_early_array_of_tools_works_in_commonjs() {
    let world = World::new();
    let tool = "{ name: 'twice', parameters: {}, execute: async ({ n }) => ({ content: `${n * 2}` }) }";
    let path = world
        .write("plugins/early.cjs", format!("module.exports = {{ manifest: {{ name: 'early' }}, tools: [{tool}] }};"));
    assert_eq!(world.value(&[&path, "twice", "n=21"]), json!({ "output": "42" }));
}

#[tokio::test]
async fn a_failed_setup_leaves_nothing_loaded() {
    let world = World::new();
    let host = world.host().await;
    let error = host.load(write_plugin(&world, "", "setup() { throw new Error('no licence'); }")).await.unwrap_err();
    assert_eq!((error.code, host.plugins().len()), (ErrorCode::LoadFailed, 0));
    assert_contains(&error.message, "no licence");
}

#[tokio::test]
async fn all_six_hooks_fire_with_their_payloads() {
    let world = World::new();
    let host = world.host().await;
    let audit = host.load(fixture("timps/audit.ts")).allow(Service::Calls).await.unwrap();
    let other = host.load(world.capabilities("other", json!({}), "fail() { throw new Error('no'); }")).await.unwrap();
    host.emit("agent:turn-start", json!({ "session": "s", "input": "q" })).await.unwrap();
    other.call("fail", json!({ "n": 1 })).await.unwrap_err();
    host.emit("agent:turn-end", json!({ "session": "s", "input": "q", "output": "a" })).await.unwrap();
    host.emit("agent:error", json!({ "message": "lost" })).await.unwrap();
    host.emit("session:end", json!({ "session": "s" })).await.unwrap();
    let expected = json!([
        ["before:run", { "input": "q" }],
        ["before:tool", { "tool": "fail", "params": { "n": 1 } }],
        ["after:tool", { "tool": "fail", "params": { "n": 1 }, "result": { "output": "", "error": "no" } }],
        ["on:error", { "message": "no", "tool": "fail" }],
        ["after:run", { "input": "q", "output": "a" }],
        ["on:error", { "message": "lost" }],
        ["on:session:end", {}],
    ]);
    assert_eq!(audit.run("seen", [""; 0]).await.unwrap().text(), expected.to_string());
    assert_eq!(audit.describe().dialect, Dialect::Timps);
}

#[test]
fn a_hook_that_throws_is_logged_and_changes_nothing() {
    let world = World::new();
    let members =
        "tools: { ping: async () => ({ output: 'pong' }) }, hooks: { 'before:tool'() { throw new Error('oops'); } }";
    let ran = world.run(&["call", &write_plugin(&world, "tools: [{ name: 'ping' }]", members), "ping"]).ok();
    assert_eq!(ran.stdout, "pong\n");
    assert_contains(ran.stderr, "the hook before:tool failed: Error: oops");
}

#[test]
fn the_sdk_loads_a_plugin_into_a_registry() {
    let expected = json!({
        "tools": ["remember", "did", "dump"], "commands": 1, "risk": "low", "scan": ["process:spawn", "env:read"],
        "twice": "Error: Plugin \"notes\" is already registered", "left": [true, false, 0],
    });
    assert_eq!(World::new().run(&["run", &fixture("timps/registry.ts"), "survey"]).ok().json(), expected);
}

#[test]
fn writing_memory_needs_consent() {
    let world = World::new();
    world.run(&["call", &fixture("timps/notes.ts"), "remember", "key=k", "value=v"]).fails(1, "memory");
    assert_eq!(dump_memory(&world)["facts"], json!([]));
}

/// Runs each of `calls` in one cell, on the facts `a` and `b`, and returns the keys that remain.
async fn list_keys_after(calls: &[&str]) -> Value {
    let world = World::new();
    let host = world.host().await;
    let probe = host.load(fixture("timps/probe.ts")).accept_all().await.unwrap();
    probe.run("eval", ["await save([{ key: 'a', value: '1' }, { key: 'b', value: '2' }])"]).await.unwrap();
    for code in calls {
        probe.run("eval", [*code]).await.unwrap();
    }
    probe.run("eval", ["return (await load()).map(({ key }) => key).join('')"]).await.unwrap().value
}

#[tokio::test]
async fn a_loaded_fact_that_a_save_omits_is_deleted() {
    for (calls, expected) in [
        (&["await save((await load()).filter(({ key }) => key !== 'a'))"][..], "b"),
        (&["await save(structuredClone(await load()).slice(0, 1))"][..], "a"),
        (&["await load(); await save([])"][..], ""),
        (&["globalThis.all = await load()", "all.length = 0; await save(all)"][..], ""),
        (&["const all = await load(); await save([...all, { key: 'c', value: '3' }]); await save(all)"][..], "ab"),
        (&["const all = await load(); await save([]); await save(all)"][..], "ab"),
    ] {
        assert_eq!(list_keys_after(calls).await, expected, "{calls:?}");
    }
}

#[tokio::test]
async fn a_save_keeps_facts_that_it_did_not_load_or_that_changed_meanwhile() {
    let (load, save_last) = ("globalThis.all = await load()", "await save(all.slice(1))");
    for (calls, expected) in [
        (&["await save([])"][..], "ab"),
        (&["await load()", "await save([])"][..], "ab"),
        (&["await load(); await save([{ key: 'c', value: '3' }])"][..], "abc"),
        (&["await load(); await save([{ key: 'a', value: 'new' }])"][..], "ab"),
        (&[load, "await save([...(await load()), { key: 'c', value: '3' }])", save_last][..], "bc"),
        (&[load, "await save([{ key: 'a', value: 'new' }])", save_last][..], "ab"),
    ] {
        assert_eq!(list_keys_after(calls).await, expected, "{calls:?}");
    }
}
