//! `plugcell rpc`: on the wire, and through the TypeScript and Python clients.

use std::io::{BufRead, BufReader, Lines, Write};
use std::process::{Child, ChildStdout, Command, Stdio};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::mcp::node;
use crate::support::{PROGRAM, Ran, World, assert_contains, fixture, is_alive, wait_until};

struct Client {
    child: Child,
    lines: Lines<BufReader<ChildStdout>>,
    /// Notifications that arrived while a response was awaited.
    notifications: Vec<Value>,
}

impl Client {
    fn start(world: &World, arguments: &[&str]) -> Self {
        let mut command = world.command(&[&["rpc"], arguments].concat());
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        Self { lines: BufReader::new(child.stdout.take().unwrap()).lines(), child, notifications: Vec::new() }
    }

    fn forecast(world: &World) -> Self {
        Self::start(world, &[&fixture("console/forecast")])
    }

    fn write(&mut self, line: impl std::fmt::Display) -> &mut Self {
        self.child.stdin.as_mut().unwrap().write_all(format!("{line}\n").as_bytes()).unwrap();
        self
    }

    fn send(&mut self, id: u32, method: &str, params: Value) -> &mut Self {
        self.write(json!({ "jsonrpc": "2.0", "id": id, "method": method, "params": params }))
    }

    fn read(&mut self) -> Value {
        serde_json::from_str(&self.lines.next().expect("the server ended").unwrap()).unwrap()
    }

    /// The next response or request.
    fn next(&mut self) -> Value {
        loop {
            match self.read() {
                message if message.get("id").is_some() => return message,
                notification => self.notifications.push(notification),
            }
        }
    }

    #[track_caller]
    fn request(&mut self, method: &str, params: Value) -> Value {
        let response = self.send(0, method, params).next();
        response.get("result").unwrap_or_else(|| panic!("{response}")).clone()
    }

    #[track_caller]
    fn expect_error(&mut self, id: Value, code: i32, expected: &str) {
        let response = self.next();
        assert_eq!((&response["id"], &response["error"]["code"]), (&id, &json!(code)), "{response}");
        assert_contains(response["error"]["message"].as_str().unwrap(), expected);
    }
}

impl Drop for Client {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

fn call(tool: &str, input: Value) -> Value {
    json!({ "plugin": "forecast", "tool": tool, "input": input })
}

#[test]
fn a_plugin_is_loaded_called_reloaded_and_unloaded() {
    let world = World::new();
    let mut client = Client::start(&world, &["--empty"]);
    let source = world.capabilities("p", json!({}), "version: () => 1");
    assert_eq!(client.request("load", json!({ "source": source }))["tools"][0]["name"], "version");
    world.capabilities("p", json!({}), "version: () => 2");
    client.request("reload", json!({ "plugin": "p" }));
    let version = json!({ "plugin": "p", "tool": "version" });
    assert_eq!(client.request("call", version.clone()), json!({ "ok": true, "value": 2, "text": "2" }));
    client.request("unload", json!({ "plugin": "p" }));
    assert_eq!(client.request("call", version)["error"]["code"], "not_found");
}

#[test]
fn malformed_lines_get_errors_that_name_the_cause() {
    let world = World::new();
    let mut client = Client::start(&world, &["--max-message", "1KB"]);
    client.write("hello").expect_error(Value::Null, -32700, "line 1 column 1");
    client.write(r#"{"id": 7, "method": "call", "params": {"#).expect_error(json!(7), -32700, "EOF");
    client.write("[]").expect_error(Value::Null, -32600, "batches");
    client.write(r#"{"id": 1, "method": "tick"}"#).expect_error(json!(1), -32600, "\"jsonrpc\"");
    client.write(r#"{"jsonrpc": "2.0", "id": "a", "method": 5}"#).expect_error(json!("a"), -32600, "\"method\"");
    client.write(r#"{"jsonrpc": "2.0", "id": {}, "method": "tick"}"#).expect_error(Value::Null, -32600, "\"id\"");
    client.send(2, "emit", json!({ "event": "x".repeat(300_000) })).expect_error(json!(2), -32600, "longer than");
    assert_eq!(client.request("plugins", json!({})), json!([]));
}

#[test]
fn malformed_parameters_are_named() {
    let world = World::new();
    let mut client = Client::forecast(&world);
    client.send(0, "lod", json!({})).expect_error(json!(0), -32601, "did you mean \"load\"");
    for (method, params, expected) in [
        ("call", json!(["forecast"]), "must be an object"),
        ("call", json!({ "plugin": "forecast" }), "\"tool\" is missing"),
        ("call", json!({ "plugin": 5, "tool": "echo" }), "\"plugin\": invalid type"),
        ("call", json!({ "plugin": "forecast", "tool": "echo", "timeoutMs": -1 }), "\"timeoutMs\" must be"),
        ("load", json!({ "source": ".", "denny": ["net"] }), "did you mean \"deny\""),
        ("load", json!({ "source": ".", "allow": ["fly"] }), "\"fly\" is not a permission"),
        ("load", json!({ "source": ".", "limits": { "memory": "lots" } }), "\"memory\": invalid type"),
        ("memory.find", json!({ "text": "a", "limit": "all" }), "\"limit\": invalid type"),
        ("addTool", json!({ "name": "t", "inputSchema": { "type": 5 } }), "\"inputSchema\""),
        ("initialize", json!({}), "only be the first"),
    ] {
        client.send(0, method, params).expect_error(json!(0), -32602, expected);
    }
}

#[test]
fn a_call_reports_progress_overlaps_others_and_is_cancelled() {
    let world = World::new();
    let mut client = Client::forecast(&world);
    client.request("initialize", json!({ "events": true }));
    client.send(1, "call", json!({ "plugin": "forecast", "tool": "watch", "progress": true }));
    assert_eq!(client.request("call", call("shout", json!("hi")))["text"], "HI");
    let progress = json!({ "type": "progress", "progress": 1.0, "total": 4.0, "message": "watching the sky" });
    let received = std::mem::take(&mut client.notifications).into_iter();
    let mut messages = received.chain(std::iter::repeat_with(|| client.read()));
    let report = messages.find(|message| message["method"] == "progress").unwrap();
    assert_eq!(report["params"], json!({ "id": 1, "progress": progress }));
    client.write(json!({ "jsonrpc": "2.0", "method": "cancel", "params": { "id": 1 } }));
    assert_eq!(client.next()["result"]["error"]["code"], "cancelled");
    let log = std::iter::repeat_with(|| client.read()).find(|message| message["params"]["event"] == "log").unwrap();
    assert_eq!(log["params"]["message"], "stopped watching");
}

#[test]
fn a_policy_that_fails_or_leaves_refuses() {
    let world = World::new();
    let mut client = Client::forecast(&world);
    client.request("initialize", json!({ "policy": true }));
    let question = client.send(1, "call", call("echo", json!(1))).next();
    assert_eq!((&question["method"], &question["params"]["tool"]), (&json!("policy"), &json!("echo")));
    client.write(format!(r#"{{"id": {}, "result": tru"#, question["id"]));
    assert_contains(client.next()["result"]["error"]["message"].as_str().unwrap(), "its policy failed");
    client.send(2, "call", call("echo", json!(1))).next();
    drop(client.child.stdin.take());
    assert_contains(client.next()["result"]["error"]["message"].as_str().unwrap(), "left without answering");
}

#[test]
fn cancelling_a_call_cancels_what_it_asked_of_the_client() {
    let world = World::new();
    let mut client = Client::start(&world, &[]);
    client.request("addTool", json!({ "name": "slow" }));
    let request = client.send(1, "call", json!({ "plugin": "host", "tool": "slow", "timeoutMs": 50 })).next();
    assert_eq!(client.next()["result"]["error"]["code"], "timeout");
    assert_eq!(
        client.notifications,
        [json!({ "jsonrpc": "2.0", "method": "cancel", "params": { "id": request["id"] } })]
    );
}

#[test]
fn the_agent_gets_prompts_skills_ticks_and_memory() {
    let world = World::new();
    let mut client = Client::start(&world, &[&fixture("dsh/services.ts"), "--yes"]);
    assert_contains(client.request("prompt", json!({})).to_string(), "Keep a plain tone.");
    assert_eq!(client.request("skills", json!({}))[0]["content"], "Five, seven, five.");
    assert_eq!(client.request("tick", json!({}))["state"]["counters"]["ticks"], 1);
    let stored = client.request("memory.put", json!({ "text": "the kettle leaks" }));
    assert_eq!(client.request("memory.find", json!({ "text": "kettle" }))[0]["id"], stored["id"]);
    client.request("emit", json!({ "event": "session:start", "payload": { "session": "s" } }));
    let history = json!({ "plugin": "services", "tool": "history", "input": { "session": "s" } });
    assert_eq!(client.request("call", history)["value"], json!([]));
}

#[test]
fn one_broken_plugin_does_not_stop_the_rest() {
    let world = World::new();
    let mut client = Client::start(&world, &["./missing", &fixture("console/forecast")]);
    let initialized = client.request("initialize", json!({}));
    assert_eq!(
        (&initialized["failed"][0]["source"], &initialized["plugins"][0]["name"]),
        (&json!("./missing"), &json!("forecast"))
    );
}

#[tokio::test]
async fn at_the_end_of_input_requests_are_answered_and_every_cell_ends() {
    let world = World::new();
    let slow = "slow: () => new Promise((done) => { setInterval(() => {}, 10); setTimeout(done, 100, Deno.pid); })";
    let mut client = Client::start(&world, &[&world.capabilities("p", json!({}), slow)]);
    client.send(1, "call", json!({ "plugin": "p", "tool": "slow" }));
    drop(client.child.stdin.take());
    let pid = client.next()["result"]["value"].as_u64().unwrap();
    assert!(client.child.wait().unwrap().success());
    wait_until("the cell's end", || !is_alive(pid)).await;
}

#[test]
fn shutdown_cancels_calls_and_is_answered_last() {
    let world = World::new();
    let mut client = Client::forecast(&world);
    client.send(1, "call", json!({ "plugin": "forecast", "tool": "watch", "progress": true })).read();
    assert_eq!(client.send(2, "shutdown", json!({})).next()["result"]["error"]["code"], "cancelled");
    assert_eq!(client.next(), json!({ "jsonrpc": "2.0", "id": 2, "result": null }));
    assert!(client.child.wait().unwrap().success());
}

#[test]
fn sigterm_ends_a_shutdown_that_waits_for_the_client() {
    let world = World::new();
    let mut client = Client::forecast(&world);
    assert_eq!(client.send(1, "initialize", json!({ "consent": true })).next()["method"], "consent");
    client.send(2, "shutdown", json!({})).send(3, "tick", json!({})).expect_error(json!(3), -32000, "shutting down");
    kill(Pid::from_raw(client.child.id() as i32), Signal::SIGTERM).unwrap();
    assert!(client.child.wait().unwrap().success());
}

#[test]
fn requests_can_come_from_a_file() {
    let world = World::new();
    let request = json!({ "jsonrpc": "2.0", "id": 1, "method": "call", "params": call("shout", json!("hi")) });
    let file = std::fs::File::open(world.write("requests", request.to_string())).unwrap();
    let ran = Ran::of(world.command(&["rpc", &fixture("console/forecast")]).stdin(file)).ok();
    assert_eq!(ran.json()["result"]["text"], "HI");
}

fn run_typescript(scenario: &str) {
    Ran::of(node(&World::new(), "rpc.mjs").arg(scenario).env("PLUGCELL_PROGRAM", PROGRAM)).ok();
}

fn run_python(scenario: &str) {
    let (world, root) = (World::new(), env!("CARGO_MANIFEST_DIR"));
    let mut python = Command::new(format!("{root}/clients/python/.venv/bin/python"));
    python.args([&format!("{root}/tests/clients/rpc.py"), scenario]).current_dir(world.path("work"));
    Ran::of(python.env("PLUGCELL_PROGRAM", PROGRAM).env("PLUGCELL_HOME", world.path("store"))).ok();
}

#[test]
fn the_typescript_client_calls_and_cancels() {
    run_typescript("calls");
}

#[test]
fn the_typescript_client_supplies_every_service() {
    run_typescript("services");
}

#[test]
fn the_typescript_client_finds_the_program_or_says_why_not() {
    run_typescript("program");
}

#[test]
fn the_python_client_calls_and_cancels() {
    run_python("calls");
}

#[test]
fn the_python_clients_services_can_use_the_host() {
    run_python("services");
}

#[test]
fn a_langchain_tool_call_reaches_a_plugin() {
    run_python("langchain");
}

#[test]
fn the_typescript_client_manages_the_store() {
    run_typescript("store");
}

#[test]
fn the_python_client_manages_the_store() {
    run_python("store");
}

#[tokio::test]
async fn an_installed_plugin_is_served_until_it_is_disabled() {
    let world = World::new();
    let mut client = Client::start(&world, &[]);
    let source = world.capabilities("p", json!({}), "version: () => 1");
    assert_eq!(client.request("install", json!({ "source": source, "acceptAll": true }))["status"], "installed");
    let version = json!({ "plugin": "p", "tool": "version" });
    wait_until("the first version", || client.request("call", version.clone())["value"] == 1).await;
    world.capabilities("p", json!({}), "version: () => 2");
    assert_eq!(client.request("update", json!({ "name": "p", "check": true }))["status"], "outdated");
    client.request("update", json!({ "name": "p" }));
    wait_until("the second version", || client.request("call", version.clone())["value"] == 2).await;
    client.request("disable", json!({ "name": "p" }));
    wait_until("the unload", || client.request("plugins", json!({})) == json!([])).await;
}

#[test]
fn a_hung_load_does_not_delay_calls_to_other_plugins() {
    let world = World::new();
    let hung = world.plugin("hung", &[("mod.ts", "await new Promise((resolve) => setTimeout(resolve, 600_000));")]);
    let mut client = Client::start(&world, &[&hung, &fixture("console/forecast")]);
    assert_eq!(client.request("initialize", json!({}))["failed"], json!([]));
    assert_eq!(client.request("call", call("shout", json!("hi")))["text"], "HI");
}

#[tokio::test]
async fn unread_progress_fails_the_call_at_its_limit() {
    let world = World::new();
    let flood = "async flood(_, { onProgress, abortSignal }) {
        abortSignal.addEventListener('abort', () => Deno.writeTextFileSync(MARKER, ''));
        while (!abortSignal.aborted) { onProgress('x'.repeat(100_000)); await new Promise((resolve) => setTimeout(resolve)); }
    }";
    let marker = world.path("work/aborted");
    let plugin = world.capabilities("p", json!({}), &flood.replace("MARKER", &json!(marker).to_string()));
    let mut client = Client::start(&world, &[&plugin, "--allow-write=."]);
    client.send(1, "call", json!({ "plugin": "p", "tool": "flood", "progress": true }));
    wait_until("the cancellation", || marker.exists()).await;
    assert_contains(client.next()["result"]["error"]["message"].as_str().unwrap(), "64 MiB of unread progress");
}

#[test]
fn excess_requests_are_retryable_and_the_client_s_responses_are_still_read() {
    let world = World::new();
    let mut client = Client::start(&world, &["--empty"]);
    client.request("initialize", json!({ "memory": true }));
    // Each of these runs until the client responds to the host's own `memory.get`.
    let host_requests: Vec<_> =
        (1..=4096).map(|id| client.send(id, "memory.get", json!({ "id": "a" })).next()).collect();
    let rejected = client.send(0, "plugins", json!({})).next();
    assert_eq!(rejected["error"]["data"]["retryAfterMs"], 1000, "{rejected}");
    client.write(json!({ "jsonrpc": "2.0", "id": host_requests[0]["id"], "result": null }));
    assert_eq!(client.next()["id"], 1);
    assert_eq!(client.request("plugins", json!({})), json!([]));
}
