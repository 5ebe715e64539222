//! MCP: with the official client and conformance suite, and line by line on stdio.

use std::io::{BufRead, BufReader, Write};
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::time::Duration;

use serde_json::{Value, json};

use crate::http::Serving;
use crate::support::{PROGRAM, Ran, World, assert_contains, fixture, is_alive, wait_until};

pub const REVISIONS: [&str; 2] = ["2025-11-25", "2026-07-28"];
const CLIENTS: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/clients");

/// A script of `tests/clients/`, in this world.
pub fn node(world: &World, script: &str) -> Command {
    let (mut node, program) = (Command::new("node"), world.command(&[]));
    node.arg(format!("{CLIENTS}/{script}")).current_dir(world.path("work"));
    node.envs(program.get_envs().filter_map(|(name, value)| Some((name, value?))));
    node
}

fn official_client(world: &World, plan: &Value) -> Value {
    Ran::of(node(world, "mcp.mjs").arg(plan.to_string())).ok().json()
}

/// A session of 2025-11-25 with `plugcell mcp`. Every line that it prints must be JSON.
pub struct Client {
    child: Child,
    lines: Receiver<String>,
    /// The notifications that came while it waited for replies.
    notifications: Vec<Value>,
}

impl Client {
    pub fn start(world: &World, arguments: &[&str]) -> Self {
        Self::start_with_revision(world, arguments, REVISIONS[0])
    }

    pub fn start_with_revision(world: &World, arguments: &[&str], revision: &str) -> Self {
        let mut command = world.command(&[&["mcp"], arguments].concat());
        command
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(std::fs::File::create(world.path("stderr")).unwrap());
        let (mut child, (sender, lines)) = (command.spawn().unwrap(), channel());
        let stdout = BufReader::new(child.stdout.take().unwrap());
        std::thread::spawn(move || stdout.lines().map_while(Result::ok).try_for_each(|line| sender.send(line)));
        let mut client = Self { child, lines, notifications: Vec::new() };
        let about = json!({ "name": "tests", "version": "1" });
        client.request("initialize", json!({ "protocolVersion": revision, "capabilities": {}, "clientInfo": about }));
        client.send(json!({ "jsonrpc": "2.0", "method": "notifications/initialized" }));
        client
    }

    fn desk(world: &World) -> Self {
        Self::start(world, &[&fixture("serve/desk")])
    }

    pub fn send(&mut self, line: impl std::fmt::Display) {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
    }

    pub fn next(&self) -> Value {
        serde_json::from_str(&self.lines.recv_timeout(Duration::from_secs(20)).unwrap()).unwrap()
    }

    /// The reply's result, or else its error.
    pub fn request(&mut self, method: &str, params: Value) -> Value {
        self.send(json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }));
        loop {
            match self.next() {
                reply if reply["id"] == 1 => return reply.get("result").unwrap_or(&reply["error"]).clone(),
                notification => self.notifications.push(notification),
            }
        }
    }

    pub fn call(&mut self, name: &str, arguments: Value) -> Value {
        self.request("tools/call", json!({ "name": name, "arguments": arguments }))
    }

    fn text(&mut self, name: &str, arguments: Value) -> Value {
        self.call(name, arguments)["content"][0]["text"].take()
    }

    pub fn tools(&mut self) -> Vec<Value> {
        serde_json::from_value(self.request("tools/list", json!({}))["tools"].take()).unwrap()
    }

    pub fn names(&mut self) -> Vec<String> {
        self.tools().iter().map(|tool| tool["name"].as_str().unwrap().to_owned()).collect()
    }

    pub fn wait_for_notification(&mut self, method: &str) -> Value {
        let early = std::mem::take(&mut self.notifications).into_iter();
        early.chain(std::iter::repeat_with(|| self.next())).find(|message| message["method"] == method).unwrap()
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

#[test]
fn the_official_client_calls_all_five_dialects_over_both_transports() {
    let world = World::new();
    let plugins =
        ["serve/desk", "timps/notes.ts", "dsh/early.ts", "clarkos/journal.ts", "allternit/toolbox.ts"].map(fixture);
    let plugins = [&plugins.each_ref().map(String::as_str)[..], &["--yes"]].concat();
    let server = Serving::start(&world, &plugins);
    let calls = json!([
        { "name": "desk__shout", "arguments": { "input": "hi" } },
        { "name": "notes__remember", "arguments": { "key": "sky", "value": "blue" } },
        { "name": "early__echo", "arguments": { "text": "hi" } },
        { "name": "journal__ready", "arguments": {} },
        { "name": "toolbox__give", "arguments": { "result": { "success": true, "content": "given" } } },
    ]);
    let http = json!({ "url": format!("http://{}/mcp", server.address) });
    for mut plan in [http, json!({ "command": PROGRAM, "args": ([&["mcp"], &plugins[..]].concat()) })] {
        for revision in REVISIONS {
            (plan["revision"], plan["calls"]) = (json!(revision), calls.clone());
            let got = official_client(&world, &plan);
            let texts: Vec<_> =
                got["results"].as_array().unwrap().iter().map(|result| &result["content"][0]["text"]).collect();
            assert_eq!(
                json!([got["revision"], texts]),
                json!([revision, ["HI", "remembered sky", "ECHO: hi", "true", "given"]])
            );
            let is_listed =
                |call: &Value| got["tools"].as_array().unwrap().iter().any(|tool| tool["name"] == call["name"]);
            assert!(calls.as_array().unwrap().iter().all(is_listed), "{got}");
        }
    }
}

#[test]
fn the_conformance_scenarios_that_apply_pass() {
    let world = World::new();
    let server = Serving::start(&world, &[&fixture("serve/conformance")]);
    let (url, exceptions) = (format!("http://{}/mcp", server.address), format!("{CLIENTS}/conformance.yml"));
    for revision in REVISIONS {
        let scenarios = ["--suite", "all", "--spec-version", revision, "--expected-failures", &exceptions];
        Ran::of(node(&world, "conformance.mjs").args(["server", "--url", &url]).args(scenarios)).ok();
    }
}

#[test]
fn the_client_s_root_is_the_workspace_unless_one_is_named() {
    let world = World::new();
    let plugin = world.capabilities("where", json!({}), "am: (_, ctx) => ctx.workspaceDir");
    let workspace = |root: &str, flags: &[&str]| {
        let (arguments, root) = ([&["mcp", &plugin], flags].concat(), format!("file://{}", world.path(root).display()));
        let plan = json!({ "command": PROGRAM, "args": arguments, "root": root, "calls": [{ "name": "am" }] });
        official_client(&world, &plan)["results"][0]["content"][0]["text"].take()
    };
    assert_eq!(workspace("temp", &[]), json!(world.path("temp")));
    assert_eq!(workspace("temp", &["--workspace", "."]), json!(world.path("work")));
    assert_eq!(workspace("home", &[]), json!(world.path("work")));
}

#[test]
fn results_are_structured_and_every_failure_is_marked() {
    let world = World::new();
    let mut client = Client::desk(&world);
    let added = client.call("add", json!({ "a": 1, "b": 2 }));
    assert_eq!(json!([added["structuredContent"], added["isError"]]), json!([{ "sum": 3 }, false]));
    for (tool, expected) in [("fail", "out of ink"), ("refuse", "not today"), ("add", "is a required property")] {
        let result = client.call(tool, json!({}));
        assert_eq!(result["isError"], true);
        assert_contains(result["content"][0]["text"].to_string(), expected);
    }
    assert_eq!(client.call("ad", json!({}))["code"], -32602);
}

#[test]
fn an_image_artifact_is_an_image_block() {
    let world = World::new();
    let drawn = Client::start(&world, &[&fixture("allternit/toolbox.ts")]).call("draw", json!({}));
    assert_eq!(drawn["content"][1], json!({ "type": "image", "data": "iVBORw==", "mimeType": "image/png" }));
}

#[test]
fn an_input_that_is_not_an_object_is_wrapped() {
    let world = World::new();
    let mut client = Client::desk(&world);
    let wrapped = json!({ "type": "object", "properties": { "input": { "type": "string" } }, "required": ["input"] });
    assert_eq!(client.tools()[1]["inputSchema"], wrapped);
    assert_eq!(client.text("shout", json!({ "input": "hi" })), "HI");
    assert_eq!(client.text("echo", json!({ "input": [1] })), "[1]");
    assert_eq!(client.text("echo", json!({ "a": 1 })), r#"{"a":1}"#);
}

#[test]
fn every_published_schema_is_valid_and_has_an_object_root() {
    let world = World::new();
    let tools = r##"
        tree: { inputSchema: { type: "array", items: { $ref: "#" } }, handler: () => 1 },
        bad: { inputSchema: { type: "object", properties: { a: { type: "text" }, b: { type: "number" } } }, handler: () => 2 },
        worse: { inputSchema: { type: 7 }, handler: () => 3 },
        ahead: { inputSchema: { properties: { a: { pattern: "^(?!x)" }, b: true } }, handler: () => 4 }"##;
    let mut client = Client::start(&world, &[&world.capabilities("odd", json!({}), tools)]);
    let schemas: Vec<_> = client.tools().iter().map(|tool| tool["inputSchema"].clone()).collect();
    assert!(
        schemas.iter().all(|schema| schema["type"] == "object" && jsonschema::meta::is_valid(schema)),
        "{schemas:?}"
    );
    assert_eq!(schemas[0]["properties"]["input"]["items"]["$ref"], "#/properties/input");
    assert_eq!(schemas[1]["properties"], json!({ "a": {}, "b": { "type": "number" } }));
    assert_eq!(schemas[3]["properties"], json!({ "a": { "pattern": "^(?!x)" }, "b": {} }));
    assert_eq!(client.text("worse", json!({})), "3");
}

#[test]
fn long_or_clashing_names_become_unique_and_stay_the_same() {
    let world = World::new();
    let long = "x".repeat(70);
    let one = world.capabilities(
        "one",
        json!({}),
        &format!("'a.b': () => 0, 'a/b': () => 1, a_b: () => 2, {long}1: () => 3, {long}2: () => 4"),
    );
    let two = world.capabilities("two", json!({}), "a_b: () => 5");
    let mut client = Client::start(&world, &[&one, &two]);
    let mut names = client.names();
    for (index, name) in names.iter().enumerate() {
        assert!(name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c)), "{name}");
        assert_eq!(client.text(name, json!({})), index.to_string());
    }
    assert_eq!([&names[2], &names[5]], ["one__a_b", "two__a_b"]);
    names.rotate_right(1);
    assert_eq!(Client::start(&world, &[&two, &one]).names(), names);
}

#[test]
fn one_broken_plugin_stops_no_other_and_changes_no_name() {
    let world = World::new();
    let broken = world.plugin("broken", &[("mod.ts", "export default {")]);
    assert_eq!(Client::start(&world, &[&broken, &fixture("serve/desk")]).names()[0], "desk__add");
    assert_contains(world.read("stderr"), "cannot load");
    world.run(&["mcp", &broken]).fails(2, "mod.ts");
}

#[tokio::test]
async fn what_a_plugin_prints_stays_out_of_the_protocol() {
    let world = World::new();
    let print = "print() { console.log('one'); process.stdout.write('two\\n'); Deno.stdout.writeSync(Uint8Array.of(51, 10)); return 'ok' }";
    let mut client = Client::start(&world, &[&world.capabilities("noisy", json!({}), print)]);
    assert_eq!(client.text("print", json!({})), "ok");
    wait_until("the output", || ["one", "two", "3"].iter().all(|line| world.read("stderr").contains(line))).await;
    assert_eq!(client.request("ping", json!({})), json!({}));
    assert_eq!(client.notifications, [] as [Value; 0]);
}

#[tokio::test]
async fn closing_stdin_ends_the_server_and_its_cells_despite_timers() {
    let world = World::new();
    let plugin = world.capabilities("busy", json!({}), "start() { setInterval(() => {}, 10); return Deno.pid }");
    let mut client = Client::start(&world, &[&plugin]);
    let cell = client.text("start", json!({})).as_str().unwrap().to_owned();
    assert!(is_alive(&cell));
    drop(client.child.stdin.take());
    wait_until("both exits", || !is_alive(client.child.id()) && !is_alive(&cell)).await;
    assert!(client.child.wait().unwrap().success());
}

#[test]
fn progress_comes_in_order_before_the_result() {
    let world = World::new();
    let mut client = Client::desk(&world);
    client.request("tools/call", json!({ "name": "count", "_meta": { "progressToken": "t" } }));
    let progress: Vec<_> =
        client.notifications.iter().map(|message| message["params"]["progress"].as_f64().unwrap()).collect();
    assert_eq!(progress, [1.0, 2.0, 3.0]);
}

#[tokio::test]
async fn cancelling_fires_the_call_s_signal() {
    let world = World::new();
    let mut client = Client::desk(&world);
    let wait = json!({ "name": "wait", "arguments": { "ms": 600_000 }, "_meta": { "progressToken": 2 } });
    client.send(json!({ "jsonrpc": "2.0", "id": 2, "method": "tools/call", "params": wait }));
    client.wait_for_notification("notifications/progress");
    client.send(json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": 2 } }));
    wait_until("the end of the call", || client.call("waiting", json!({}))["structuredContent"]["waiting"] == 0).await;
    assert_eq!(client.notifications, [] as [Value; 0]);
}

#[tokio::test]
async fn a_call_without_meta_is_answered_cancelled_and_waited_for_like_any_other() {
    let world = World::new();
    let mut client = Client::desk(&world);
    let call = |id: Value, ms| json!({ "jsonrpc": "2.0", "id": id, "method": "tools/call", "params": { "name": "wait", "arguments": { "ms": ms } } });
    let waiting = |client: &mut Client| client.call("waiting", json!({}))["structuredContent"]["waiting"].clone();
    for params in [json!({ "name": "add", "arguments": { "a": 1, "b": 2 } }), json!({ "name": "add" })] {
        let mut with_meta = params.clone();
        with_meta["_meta"] = json!({ "other": 1 });
        assert_eq!(client.request("tools/call", params), client.request("tools/call", with_meta));
    }

    client.send(call(json!("long"), 600_000));
    wait_until("the start of the call", || waiting(&mut client) == 1).await;
    client.send(json!({ "jsonrpc": "2.0", "method": "notifications/cancelled", "params": { "requestId": "long" } }));
    wait_until("the end of the call", || waiting(&mut client) == 0).await;
    assert_eq!(client.notifications, [] as [Value; 0]);

    client.send(call(json!("last"), 200));
    drop(client.child.stdin.take());
    assert_eq!(client.next()["id"], "last");
}

#[test]
fn malformed_lines_are_told_their_fault_and_the_session_goes_on() {
    let world = World::new();
    let mut client = Client::start(&world, &[&fixture("serve/desk"), "--max-message", "64KB"]);
    let request = |method: &str, params: Value| {
        json!({ "jsonrpc": "2.0", "id": 2, "method": method, "params": params }).to_string()
    };
    for (line, code, expected) in [
        ("{nope".to_owned(), -32700, "not JSON"),
        ("[]".to_owned(), -32600, "one JSON object"),
        (r#"{"id":2,"method":"ping"}"#.to_owned(), -32600, "`jsonrpc`"),
        (
            request("tools/call", json!({ "name": "x".repeat(70_000) })),
            -32600,
            r#""id":2,"error":{"code":-32600,"message":"the message is larger"#,
        ),
        (request("tools/call", json!({})), -32602, "missing field `name`"),
        (request("resources/read", json!({})), -32602, "missing field `uri`"),
        (request("initialize", json!({})), -32602, "missing field `protocolVersion`"),
        (request("tools/cal", json!({})), -32601, "tools/cal"),
    ] {
        client.send(line);
        let reply = client.next();
        assert!(reply["error"]["code"] == code && reply.to_string().contains(expected), "{expected}: {reply}");
    }
    assert_eq!(client.text("shout", json!({ "input": "hi" })), "HI");
}

#[test]
fn manifests_and_readmes_are_resources() {
    let world = World::new();
    let linked = world.capabilities("linked", json!({}), "");
    std::os::unix::fs::symlink(world.write("home/diary.md", "private"), format!("{linked}/README.md")).unwrap();
    let mut client = Client::start(&world, &[&fixture("serve/desk"), &linked]);
    assert_eq!(client.request("resources/list", json!({}))["resources"].as_array().unwrap().len(), 3);
    let mut read = |uri: &str| client.request("resources/read", json!({ "uri": uri })).to_string();
    assert_contains(read("plugin://desk/manifest"), "1.2.3");
    assert_contains(read("plugin://desk/readme"), "# Desk");
    assert_contains(read("plugin://linked/readme"), "there is no resource");
}

#[test]
fn commands_are_prompts() {
    let world = World::new();
    let mut client = Client::desk(&world);
    assert_eq!(client.request("prompts/list", json!({}))["prompts"][0]["arguments"][0]["name"], "who");
    let greeted =
        client.request("prompts/get", json!({ "name": "greet", "arguments": { "who": "--Ann Lee", "loud": "true" } }));
    assert_eq!(greeted["messages"][0]["content"]["text"], "HELLO, --ANN LEE");
    assert_contains(client.request("prompts/get", json!({ "name": "greet" })).to_string(), "who is required");
    let partial =
        json!({ "ref": { "type": "ref/prompt", "name": "greet" }, "argument": { "name": "loud", "value": "t" } });
    assert_eq!(client.request("completion/complete", partial)["completion"]["values"], json!(["true"]));
}

#[test]
fn skills_are_prompts() {
    let world = World::new();
    let source = "export const name = 'coach'; export const inject = ['skills']; export function apply(ctx) {
        ctx.skills.register({ name: 'review', description: 'For reviews', content: 'Read it twice.', source: 'runtime' }) }";
    let mut client = Client::start(&world, &[&world.write("coach.ts", source)]);
    assert_eq!(
        client.request("prompts/list", json!({}))["prompts"],
        json!([{ "name": "review", "description": "For reviews" }])
    );
    assert_eq!(
        client.request("prompts/get", json!({ "name": "review" }))["messages"][0]["content"]["text"],
        "Read it twice."
    );
}

#[tokio::test]
async fn watching_reloads_announces_and_keeps_the_old_version_on_failure() {
    let world = World::new();
    let files = [
        ("mod.ts", "export { default } from './lib/tools.ts'"),
        ("lib/tools.ts", "export default { capabilities: { a: () => 1 } }"),
    ];
    let mut client = Client::start(&world, &[&world.plugin("live", &files), "--watch"]);
    assert_eq!(client.names(), ["a"]);
    world.write("plugins/live/lib/tools.ts", "export { default } from './new.ts'");
    wait_until("the failure", || world.read("stderr").contains("cannot load")).await;
    assert_eq!(client.text("a", json!({})), "1");
    world.write("plugins/live/lib/new.ts", "export default { capabilities: { b: () => 2 } }");
    client.wait_for_notification("notifications/tools/list_changed");
    assert_eq!(client.names(), ["b"]);
}

#[test]
fn a_printed_configuration_works_from_any_folder() {
    let world = World::new();
    world.capabilities("where", json!({}), "am: (_, ctx) => ctx.workspaceDir");
    for (client, key) in [("vscode", "servers"), ("claude", "mcpServers"), ("cursor", "mcpServers")] {
        let printed = world.run(&["mcp", "../plugins/where", "--print-config", client, "--allow-read=docs"]).ok();
        let mut plan = printed.json()[key]["plugcell"].take();
        assert_eq!(plan["args"][2], format!("--allow-read={}", world.path("work/docs").display()));
        plan["calls"] = json!([{ "name": "am" }]);
        let got = Ran::of(node(&world, "mcp.mjs").arg(plan.to_string()).current_dir("/")).ok().json();
        assert_eq!(got["results"][0]["content"][0]["text"], json!(world.path("work")));
    }
}

#[test]
fn structured_content_does_not_hide_rendered_text() {
    let world = World::new();
    let source = "export const inject = ['tools']; export const apply = (ctx) => void ctx.tools.register({
        name: 'count', description: '', parameters: { type: 'object' }, execute: async () => ({ rows: 3, internal: true }),
        output: { schema: {}, render: (_, { rows }) => [{ type: 'text', text: `${rows} rows` }] } })";
    let result = Client::start(&world, &[&world.write("count.ts", source)]).call("count", json!({}));
    assert_eq!(result["content"][0]["text"], "3 rows");
    assert!(!result.to_string().contains("internal"), "{result}");
}

#[test]
fn a_lone_surrogate_is_replaced_and_deep_json_is_rejected_with_its_id() {
    let world = World::new();
    let mut client = Client::desk(&world);
    let mut call_echo = |input: &str| {
        let params = format!(r#"{{"name":"echo","arguments":{{"input":{input}}}}}"#);
        client.send(format!(r#"{{"jsonrpc":"2.0","method":"tools/call","params":{params},"id":9}}"#));
        client.next()
    };
    assert_eq!(call_echo(r#""a\ud83c""#)["result"]["content"][0]["text"], "a\u{fffd}");
    let response = call_echo(&["[".repeat(500), "]".repeat(500)].concat());
    assert_eq!(json!([response["id"], response["error"]["code"]]), json!([9, -32700]));
}
