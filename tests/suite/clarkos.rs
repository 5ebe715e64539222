//! The ClarkOS dialect, the tick, and the built-in framework.

use std::time::Duration;

use plugcell::services::{Memory, MemoryEntry, SqliteMemory};
use plugcell::{Plugin, Service};
use serde_json::{Value, json};

use crate::support::{World, assert_contains, fixture, wait_until};

fn get_journal_path() -> String {
    fixture("clarkos/journal.ts")
}

/// A plugin with these members beside its name and version.
fn write_plugin(world: &World, name: &str, members: &str) -> String {
    let source = format!("export const it = {{ name: '{name}', version: '1.0.0', {members} }};");
    world.write(&format!("plugins/{name}.ts"), source)
}

/// Calls `agent.<store>.<method>(...args)` in the journal, where `path` is `store.method`.
async fn call_agent(journal: &Plugin, path: &str, args: Value) -> Value {
    let (store, method) = path.split_once('.').unwrap();
    journal.call(store, json!({ "method": method, "args": args })).await.unwrap().value
}

fn get_column(rows: Value, key: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[key].clone()).collect()
}

#[test]
fn an_action_runs_after_init_and_before_cleanup() {
    let ran = World::new().run(&["call", &get_journal_path(), "ready"]).ok();
    assert_eq!(ran.stdout, "true\n");
    assert_contains(ran.stderr, "the journal is closed");
}

#[test]
fn an_actions_comment_and_parameter_type_describe_its_tool() {
    let world = World::new();
    let path = write_plugin(
        &world,
        "typed",
        "actions: {\n/** Doubles it. */\nasync twice({ n }: { n: number }) { return n * 2; } }",
    );
    let tool = world.run(&["inspect", "--json", &path]).ok().json()["tools"][0].take();
    assert_eq!((&tool["description"], &tool["inputSchema"]["required"]), (&json!("Doubles it."), &json!(["n"])));
}

#[test]
fn a_factory_gets_its_settings_and_reaches_its_dependency() {
    let reader = fixture("clarkos/reader.ts");
    let mut visit = World::new().value(&["--with", &get_journal_path(), "--config", "greeting=hej", &reader, "visit"]);
    assert_contains(visit["custom"].take().as_str().unwrap(), "\"journal\" runs in another cell, so its `pages`");
    let expected = json!({
        "greeting": "hej", "plugins": ["journal", "reader", "margin"], "same": true, "direct": true, "executed": true,
        "failure": ["RangeError", "out of ink"], "own": "[aside]", "custom": null,
    });
    assert_eq!(visit, expected);
}

#[test]
fn a_plugin_that_another_uses_is_served_under_its_own_name() {
    let reader = fixture("clarkos/reader.ts");
    assert_eq!(World::new().value(&["--with", &get_journal_path(), &reader, "margin.note", "text=x"]), "[x]");
}

#[test]
fn a_factory_that_insists_on_settings_loads_with_them() {
    let world = World::new();
    let plugin = "{ name: 'keyed', version: '1.0.0', actions: { key: async () => key } }";
    let source = format!(
        "export function createKeyedPlugin({{ key }}) {{ if (!key) throw new Error('no key'); return {plugin}; }}"
    );
    let path = world.write("plugins/keyed.ts", source);
    world.run(&["call", &path, "key"]).fails(2, "no key");
    assert_eq!(world.value(&["--config", "key=k1", &path, "key"]), "k1");
}

#[test]
fn two_exported_plugins_need_the_export_flag() {
    let world = World::new();
    let export = |name| {
        format!("export const {name} = {{ name: '{name}', version: '1', actions: {{ who: async () => '{name}' }} }};")
    };
    let path = world.write("plugins/pair.ts", ["a", "b"].map(export).concat());
    world.run(&["call", &path, "who"]).fails(2, "several exports could be the plugin: a, b");
    assert_eq!(world.value(&["--export", "b", &path, "who"]), "b");
}

#[test]
fn a_malformed_plugin_or_a_failed_init_fails_the_load() {
    let world = World::new();
    world
        .run(&["inspect", &write_plugin(&world, "odd", "actions: { go: 1 }")])
        .fails(2, "`actions.go` must be a function");
    world
        .run(&["inspect", &write_plugin(&world, "late", "async init() { await 0; throw new Error('no db'); }")])
        .fails(2, "no db");
}

#[tokio::test]
async fn memories_are_stored_filtered_and_searched() {
    let world = World::new();
    let journal = world.host().await.load(get_journal_path()).accept_all().await.unwrap();
    call_agent(
        &journal,
        "memory.store",
        json!([{ "content": "Pineapples ripen slowly", "tags": ["fruit"], "metadata": { "n": 1 } }]),
    )
    .await;
    call_agent(&journal, "memory.store", json!([{ "content": "Rain fell", "importance": 0.9, "scope": "long_term" }]))
        .await;
    call_agent(&journal, "knowledge.add", json!([{ "text": "An apple is not a memory" }])).await;
    let contents = async |path, filter| get_column(call_agent(&journal, path, json!([filter])).await, "content");
    assert_eq!(contents("memory.get", json!({})).await, json!(["Rain fell", "Pineapples ripen slowly"]));
    assert_eq!(
        contents("memory.get", json!({ "scope": "short_term", "limit": 1 })).await,
        json!(["Pineapples ripen slowly"])
    );
    assert_eq!(contents("memory.search", json!({ "query": "when did the rain come?" })).await, json!(["Rain fell"]));
    assert_eq!(contents("memory.search", json!({ "query": "rain", "tags": ["fruit"] })).await, json!([]));
    let found = call_agent(&journal, "memory.search", json!([{ "query": "APPLE" }])).await;
    assert_eq!(get_column(found, "metadata"), json!([{ "n": 1 }]));
}

#[tokio::test]
async fn a_memory_is_updated_counted_and_deleted() {
    let world = World::new();
    let journal = world.host().await.load(get_journal_path()).accept_all().await.unwrap();
    let id = call_agent(&journal, "memory.store", json!([{ "content": "draft", "salience": 0.25 }])).await["id"].take();
    call_agent(&journal, "memory.update", json!([id, { "content": "final", "importance": 0.75 }])).await;
    let memory = call_agent(&journal, "memory.getById", json!([id])).await;
    assert_eq!((&memory["content"], &memory["salience"]), (&json!("final"), &json!(0.25)));
    let stats = call_agent(&journal, "memory.getStats", json!([])).await;
    assert_eq!((&stats["byType"]["semantic"], &stats["averageImportance"]), (&json!(1), &json!(0.75)));
    call_agent(&journal, "memory.delete", json!([id])).await;
    assert_eq!(call_agent(&journal, "memory.getById", json!([id])).await, Value::Null);
}

#[tokio::test]
async fn knowledge_comes_newest_first() {
    let world = World::new();
    let journal = world.host().await.load(get_journal_path()).accept_all().await.unwrap();
    call_agent(&journal, "knowledge.add", json!([{ "text": "First light", "source": "rss" }])).await;
    call_agent(&journal, "knowledge.add", json!([{ "text": "Second wind" }])).await;
    assert_eq!(
        get_column(call_agent(&journal, "knowledge.get", json!([])).await, "textExcerpt"),
        json!(["Second wind", "First light"])
    );
    assert_eq!(
        get_column(call_agent(&journal, "knowledge.search", json!([{ "query": "LIGHT" }])).await, "source"),
        json!(["rss"])
    );
    let stats = json!({ "total": 2, "byType": { "note": 2 }, "bySource": { "rss": 1, "user": 1 } });
    assert_eq!(call_agent(&journal, "knowledge.getStats", json!([])).await, stats);
}

#[tokio::test]
async fn a_tick_shows_the_previous_state_and_keeps_no_change_without_a_grant() {
    let world = World::new();
    let host = world.host().await;
    let journal = host.load(get_journal_path()).accept_all().await.unwrap();
    host.tick().await.unwrap();
    call_agent(&journal, "memory.store", json!([{ "content": "one" }])).await;
    let state = host.tick().await.unwrap().state;
    assert_eq!((state.counters.ticks, &*state.mood), (2, "neutral"));
    assert_eq!(journal.call("ticks", json!({})).await.unwrap().value, json!([[0, 0, 0, 0], [1, 1, 0, 1]]));
    assert_eq!(world.logs().matches("--allow=agent").count(), 1);
}

#[test]
fn with_the_grant_a_change_reaches_later_plugins_and_later_runs() {
    let world = World::new();
    let broken = write_plugin(&world, "broken", "onTick() { throw new Error('stumbled'); }");
    let later = write_plugin(
        &world,
        "later",
        "onTick({ state, agent }) { console.log(`${this.name}: ${state.mood} ${agent.config.name}`); }",
    );
    let ran = world.run(&["tick", "--allow=agent", &get_journal_path(), &broken, &later]).ok();
    assert_contains(&ran.stderr, "stumbled");
    assert_contains(&ran.stderr, "later: curious Agent");
    let state = world.run(&["tick", "--json", &later]).ok().json()["state"].take();
    assert_eq!((&state["mood"], &state["counters"]["ticks"]), (&json!("curious"), &json!(2)));
}

#[tokio::test]
async fn a_tick_without_the_memory_grant_has_empty_lists() {
    let world = World::new();
    let host = world.host().await;
    world.value(&["--yes", &fixture("timps/notes.ts"), "remember", "key=k", "value=private"]);
    let journal = host.load(get_journal_path()).deny(Service::MemoryRead).deny(Service::MemoryWrite).await.unwrap();
    host.tick().await.unwrap();
    assert_eq!(journal.call("ticks", json!({})).await.unwrap().value, json!([[0, 0, 0, 0]]));
}

#[tokio::test]
async fn ticks_run_on_an_interval() {
    let world = World::new();
    let host = world.host().await;
    host.load(write_plugin(&world, "clock", "onTick({ state }) { console.log(`at ${state.counters.ticks}`); }"))
        .await
        .unwrap();
    host.tick_every(Some(Duration::from_millis(5)));
    wait_until("a third tick", || world.logs().contains("[clock] at 2")).await;
}

#[tokio::test]
async fn only_a_plugin_with_the_grant_may_tick_the_agent() {
    let world = World::new();
    let host = world.host().await;
    let members = "actions: { go: async (_, agent) => (await agent.tick()).state.counters.ticks }";
    let refused = host.load(write_plugin(&world, "a", members)).await.unwrap().call("go", json!({})).await.unwrap_err();
    assert_contains(refused.help.as_ref().unwrap(), "--allow=agent");
    let trusted = host.load(write_plugin(&world, "b", members)).allow(Service::Agent).await.unwrap();
    assert_eq!(trusted.call("go", json!({})).await.unwrap().value, 1);
}

#[test]
fn an_authors_own_agent_works_apart_from_the_hosts() {
    let expected = json!({
        "steps": ["init a", "init b", "tick a 0", "tick b 1", "cleanup b", "cleanup a"],
        "id": "mem_1", "counters": { "ticks": 1, "feeds": 2 }, "found": 1, "leaked": 0,
    });
    assert_eq!(World::new().value(&[&fixture("clarkos/own-agent.ts"), "exercise"]), expected);
}

#[test]
fn the_host_and_an_authors_agent_tick_by_the_same_rules() {
    let world = World::new();
    let both = "async both(_, hosted) { const { Agent } = await import('@convex-agent/core'); \
        return (await Promise.all([hosted.tick(), new Agent().tick()])).map(({ state }) => `${state.routine} ${state.health.toFixed(6)}`); }";
    let states =
        world.value(&["--allow=agent", &write_plugin(&world, "twin", &format!("actions: {{ {both} }}")), "both"]);
    assert_eq!(states[0].as_str().unwrap(), states[1]);
}

#[tokio::test]
async fn a_search_ranks_all_memories() {
    let world = World::new();
    let create_entry = |text: &str, importance| MemoryEntry { text: text.to_owned(), importance, ..Default::default() };
    let mut entries = vec![create_entry("A pineapple tart", 0.1), create_entry("Two pineapple tarts", 0.2)];
    entries.extend(vec![create_entry("A tart, an apple", 0.9); 3000]);
    let memory = SqliteMemory::new(world.path("memory.sqlite"));
    memory.put_all(entries).await.unwrap();
    let host = world.builder().memory(memory).build().await.unwrap();
    let journal = host.load(get_journal_path()).await.unwrap();
    for query in ["APPLE TART", "neappl"] {
        let found = call_agent(&journal, "memory.search", json!([{ "query": query }])).await;
        assert_eq!(get_column(found, "content"), json!(["Two pineapple tarts", "A pineapple tart"]));
    }
}
