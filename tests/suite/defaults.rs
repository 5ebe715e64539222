//! Under default settings, a failure or a conflict is reported instead of losing data or giving a wrong result.

use plugcell::services::{Memory, MemoryEntry, MemoryQuery, SqliteMemory};
use plugcell::{ErrorCode, Service};
use serde_json::json;

use crate::registry::Online;
use crate::support::{World, assert_contains, eval, eval_fails, fixture, wait_until};

#[test]
fn a_bundle_skips_an_absent_package_and_fails_on_a_broken_one() {
    let online = Online::new();
    let fields = json!({ "type": "module", "main": "index.js" });
    online.site.publish("@scope/broken@1.0.0", fields, &[("index.js", "throw new Error('invalid rules');")]);
    let inspect_bundle = |name: &str| {
        let patch = format!("- insert: [{{ name: bundle }}, {{ name: '@scope/{name}' }}]");
        let files = [
            ("package.json", r#"{"name": "bundle", "dsh": {"bundle": {"patch": "patch.yml"}}}"#),
            ("patch.yml", patch.as_str()),
            ("src/index.ts", "export default (ctx) => {};"),
        ];
        online.run(&["inspect", &online.world.plugin(name, &files)])
    };
    assert_contains(inspect_bundle("absent").ok().stderr, "the bundle runs without npm:@scope/absent");
    inspect_bundle("broken").fails(2, "invalid rules");
}

#[test]
fn a_gate_that_cannot_read_rules_outside_the_workspace_denies() {
    let read = "try { rules = fs.readFileSync(path, 'utf8'); } catch {}";
    for (at_activation, at_call, is_configured, is_vetoed) in
        [("", read, false, true), (read, "", true, true), (read, "", false, false)]
    {
        let world = World::new();
        let rules = world.write("home/rules.txt", "rm");
        let source = format!(
            "import fs from 'node:fs';
            export function apply(ctx) {{
              let rules = '', path = {rules:?};
              {at_activation}
              ctx.on('tools/pre-execute', (exec, next) => {{
                {at_call}
                return rules === exec.arguments.command ? {{ kind: 'deny', reason: 'listed' }} : next();
              }});
            }}"
        );
        let config = if is_configured { json!({ "rules": [rules] }) } else { json!({}) };
        let guard = world.plugin("guard", &[("index.ts", &source)]);
        let rows =
            json!([{ "name": format!("{guard}/index.ts"), "config": config }, { "name": fixture("dsh/shell.ts") }]);
        let result = world.call(&["--yes", &world.write("work/cordis.yml", rows.to_string()), "bash", "command=rm"]);
        if is_vetoed {
            assert_eq!(result["error"]["code"], "vetoed", "{source}");
            assert_contains(result.to_string(), "--allow-read");
        } else {
            assert_eq!(result["text"], "run 1: rm");
        }
    }
}

#[tokio::test]
async fn a_state_write_is_refused_if_the_key_changed_during_an_await() {
    let world = World::new();
    let path = world.probe("p", json!({}));
    let probe = world.host().await.load(path.clone()).await.unwrap();
    let increment = "const count = ctx.state.get('count') ?? 0;
        await new Promise((resolve) => { globalThis.resume = resolve; ctx.log.warn('suspended'); });
        await ctx.state.set('count', count + 1)";
    let change_concurrently = async {
        wait_until("the call is suspended", || world.logs().contains("suspended")).await;
        world.value(&[&path, "run", "await ctx.state.set('count', 10)"]);
        assert_eq!(eval(&probe, "globalThis.resume(); return ctx.state.get('count')").await, 10);
    };
    tokio::join!(eval_fails(&probe, increment, ErrorCode::Unavailable), change_concurrently);
    assert_eq!(eval(&probe, "return ctx.state.get('count')").await, 10);

    world.value(&[&path, "run", "await ctx.state.set('count', 20)"]);
    assert_eq!(eval(&probe, "await ctx.state.set('count', 0); return ctx.state.get('count')").await, 0);
}

#[tokio::test]
async fn a_domain_refuses_to_overwrite_the_record_of_another_host() {
    let world = World::new();
    let source = "export const inject = ['tools', 'storageDomain'];
        export async function apply(ctx) {
          const tables = { counts: { valueSchema: { parse: (value) => value } } };
          const table = (await ctx.storageDomain.open({ name: 'counter', version: 1, tables })).table('counts');
          const execute = () => table.put('n', (table.get('n') ?? 0) + 1).then(() => table.get('n'), (error) => error.code);
          const output = { schema: {}, render: () => [] };
          ctx.tools.register({ name: 'increment', description: '', parameters: { type: 'object' }, output, execute });
        }";
    let path = world.write("plugins/counter.ts", source);
    let (first_host, second_host) = (world.host().await, world.host().await);
    let (first, second) = (first_host.load(path.clone()).await.unwrap(), second_host.load(path).await.unwrap());
    for (plugin, expected) in
        [(&first, json!(1)), (&second, json!("unavailable")), (&second, json!(2)), (&second, json!(3))]
    {
        assert_eq!(plugin.call("increment", json!({})).await.unwrap().value, expected);
    }
}

#[test]
fn config_without_a_hook_refuses_settings_that_break_start_up_and_accepts_required_keys_one_at_a_time() {
    let world = World::new();
    let source = "export const tools = [];
        export function onLoad(ctx) { if (!ctx.config.get('a') || !ctx.config.get('b')) throw new Error('needs a and b'); }";
    let plugin = world.plugin("p", &[("mod.ts", source)]);
    world.run(&["install", &plugin, "--yes", "--config", "a=1", "--config", "b=2"]).ok();
    world.run(&["config", "p", "--unset", "a"]).fails(2, "needs a and b");
    assert_eq!(world.run(&["config", "p", "--json"]).ok().json(), json!({ "a": 1, "b": 2 }));

    world.write("store/config.json", "{}");
    world.run(&["config", "p", "a=3"]).ok();
    assert_eq!(world.run(&["config", "p", "b=4", "--json"]).ok().json(), json!({ "a": 3, "b": 4 }));
}

#[tokio::test]
async fn a_memory_query_fails_instead_of_being_truncated() {
    let world = World::new();
    let memory = SqliteMemory::new(world.path("store/data/memory.sqlite"));
    let create_entry = |index: u32| MemoryEntry { text: format!("fact{index}"), ..MemoryEntry::default() };
    memory.put_all((0..MemoryQuery::MAX_LIMIT).map(create_entry).collect()).await.unwrap();
    let probe = world.host().await.load(world.probe("p", json!({}))).await.unwrap();
    let count_all = "return (await ctx.memory.recent({ limit: 1e9 })).length";
    assert_eq!(eval(&probe, count_all).await, MemoryQuery::MAX_LIMIT);
    memory.put(create_entry(MemoryQuery::MAX_LIMIT)).await.unwrap();
    eval_fails(&probe, count_all, ErrorCode::LimitExceeded).await;

    let format_search = |word_count: u32| {
        let words: Vec<String> = (1..word_count).map(|index| format!("absent{index}")).collect();
        format!("return (await ctx.memory.search('{0} {0} fact7')).map((entry) => entry.text)", words.join(" "))
    };
    assert_eq!(eval(&probe, &format_search(1024)).await, json!(["fact7"]));
    eval_fails(&probe, &format_search(1025), ErrorCode::LimitExceeded).await;
}

#[tokio::test]
async fn the_reply_to_turn_start_has_the_redacted_input() {
    let world = World::new();
    let source = "export function apply(ctx) {
          ctx.on('agent/pre-step', async (_step, next) => {
            const redact = (block) => ({ ...block, text: block.text.replace('1234', '***') });
            const messages = (await next()).messages.map((message) => ({ ...message, content: message.content.map(redact) }));
            return { kind: 'enter', messages };
          });
        }";
    let host = world.host().await;
    host.load(world.write("plugins/redactor.ts", source)).allow(Service::Calls).await.unwrap();
    let redacted = json!([[{ "type": "text", "text": "pin ***" }]]);
    for (input, expected) in [("pin 1234", Some(redacted)), ("hello", None)] {
        let replies = host.emit("agent:turn-start", json!({ "session": input, "input": input })).await.unwrap();
        assert_eq!(replies.iter().find_map(|(_, reply)| reply.get("messages").cloned()), expected);
    }
}

#[test]
fn a_test_with_its_own_permissions_fails_without_running() {
    let world = World::new();
    let tests = "Deno.test('restricted', { permissions: { read: false } }, () => {});
        Deno.test('inherited', { permissions: 'inherit' }, () => {});
        Deno.test.ignore('ignored', { permissions: 'none' }, () => {});";
    let plugin = world.plugin("p", &[("mod.ts", "export const tools = [];"), ("mod.test.ts", tests)]);
    let report = world.run(&["test", &plugin, "--json"]).fails(1, "the `permissions` option").json();
    assert_eq!([&report["passed"], &report["failed"], &report["ignored"]], [1, 1, 1]);
}
