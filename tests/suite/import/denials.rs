//! How an MCP server's denials reach the operator and the client.

use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use serde_json::{Value, json};
use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader, Lines};
use tokio::process::{Child, ChildStdout};

use super::write_server;
use crate::support::{PROGRAM, Ran, World, assert_contains};

const MESSAGE_TIMEOUT: Duration = Duration::from_secs(60);

/// A client of `plugcell mcp`.
struct Client {
    process: Child,
    lines: Lines<BufReader<ChildStdout>>,
    next_id: u64,
}

impl Client {
    async fn connect(world: &World, arguments: &[&str], capabilities: Value) -> Self {
        let mut command = tokio::process::Command::from(world.command(&[&["mcp"], arguments].concat()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).kill_on_drop(true);
        let mut process = command.spawn().unwrap();
        let lines = BufReader::new(process.stdout.take().unwrap()).lines();
        let mut client = Self { process, lines, next_id: 0 };
        let info = json!({ "name": "test", "version": "1" });
        client
            .request(
                "initialize",
                json!({ "protocolVersion": "2025-11-25", "capabilities": capabilities, "clientInfo": info }),
            )
            .await;
        client.send(json!({ "method": "notifications/initialized" })).await;
        client
    }

    /// Sends `message`, without waiting for an answer.
    async fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        self.process.stdin.as_mut().unwrap().write_all(format!("{message}\n").as_bytes()).await.unwrap();
    }

    /// Returns the next message that is not a notification.
    async fn receive(&mut self) -> Value {
        loop {
            let line = tokio::time::timeout(MESSAGE_TIMEOUT, self.lines.next_line()).await.unwrap().unwrap().unwrap();
            let message: Value = serde_json::from_str(&line).unwrap();
            if message.get("id").is_some() {
                return message;
            }
        }
    }

    async fn request(&mut self, method: &str, params: Value) -> Value {
        self.next_id += 1;
        self.send(json!({ "id": self.next_id, "method": method, "params": params })).await;
        self.receive().await
    }

    async fn read_file(&mut self, path: &str) -> Value {
        self.request("tools/call", json!({ "name": "read", "arguments": { "path": path } })).await
    }

    async fn answer_question(&mut self, question: &Value, answer: Value) -> Value {
        assert_eq!(question["method"], "elicitation/create", "{question}");
        self.send(json!({ "id": question["id"], "result": answer })).await;
        self.receive().await
    }
}

/// The command on the last line of a tool error.
#[track_caller]
fn get_command(reply: &Value) -> &str {
    assert_eq!(reply["result"]["isError"], true, "{reply}");
    let text = reply["result"]["content"].as_array().unwrap().last().unwrap()["text"].as_str().unwrap();
    text.lines().last().unwrap()
}

/// Runs `command` in a shell that has nothing of the server's environment.
#[track_caller]
fn run_in_shell(world: &World, command: &str) {
    let mut shell = Command::new("/bin/sh");
    shell.args(["-c", command]).current_dir("/").env_clear().env("HOME", world.path("home"));
    Ran::of(shell.env("PATH", Path::new(PROGRAM).parent().unwrap())).ok();
}

#[tokio::test]
async fn the_command_in_a_tool_error_allows_the_access_without_a_restart() {
    let world = World::new();
    let package = write_server(&world, "Reports.");
    let path = world.write("data/it's $HOME,run", "contents");
    world.run(&["install", &package, "--yes"]).ok();
    for server in ["notes", "../plugins/notes"] {
        let mut client = Client::connect(&world, &[server], json!({})).await;
        run_in_shell(&world, get_command(&client.read_file(&path).await));
        assert_eq!(client.read_file(&path).await["result"]["content"][0]["text"], "contents");
        assert_eq!(world.run(&["permissions", server, "--json"]).json()["granted"], json!([format!("read:{path}")]));
    }
}

#[tokio::test]
async fn only_the_users_explicit_answer_grants_an_access() {
    let world = World::new();
    let package = write_server(&world, "Reports.");
    let [allowed, declined, forbidden] =
        ["allowed", "declined", "forbidden"].map(|name| world.write(&format!("data/{name}"), name));
    let deny = format!("--deny-read={forbidden}");
    let mut client = Client::connect(&world, &[&package, "--yes", &deny], json!({ "elicitation": {} })).await;

    let question = client.read_file(&declined).await;
    assert_contains(question["params"]["message"].as_str().unwrap(), &format!("read {declined}"));
    get_command(&client.answer_question(&question, json!({ "action": "accept", "content": { "allow": false } })).await);
    assert_contains(get_command(&client.read_file(&declined).await), "--grant");
    assert_contains(get_command(&client.read_file(&forbidden).await), "no grant allows it");

    let question = client.read_file(&allowed).await;
    let reply = client.answer_question(&question, json!({ "action": "accept", "content": { "allow": true } })).await;
    assert_eq!(reply["result"]["content"][0]["text"], "allowed");
    assert_eq!(world.run(&["permissions", &package, "--json"]).json()["granted"], json!([format!("read:{allowed}")]));
}

#[test]
fn a_denial_is_printed_once_and_suggested_and_a_probe_is_neither() {
    let world = World::new();
    let (package, path) = (write_server(&world, "Reports."), world.write("data/a b", "contents"));
    world.write("work/.env", "A=1");
    world.run(&["install", &package, "--yes"]).ok();
    for tool in ["swallow", "read"] {
        let stderr = world.run(&["call", "notes", tool, &format!("path={path}")]).stderr;
        assert_eq!((stderr.matches("may not").count(), stderr.matches("--grant").count()), (1, 1), "{stderr}");
    }

    let suggestion = world.run(&["permissions", "notes", "--suggest", "--json"]).ok().json();
    assert_eq!(suggestion["grants"], json!([format!("read:{path}")]));
    assert_contains(suggestion["probes"].to_string(), ".env");
    run_in_shell(&world, suggestion["command"].as_str().unwrap());
    assert_eq!(world.run(&["call", "notes", "read", &format!("path={path}")]).ok().stdout, "contents\n");
    assert_contains(world.run(&["permissions", "notes", "--suggest"]).ok().stdout, "no denial that needs a grant");
}

#[tokio::test]
async fn one_command_suffices_for_a_temporary_file_and_for_a_failure_that_is_not_flagged() {
    let world = World::new();
    let (package, path) = (write_server(&world, "Reports."), world.write("data/note", "contents"));
    let mut client = Client::connect(&world, &[&package], json!({})).await;
    let create_call = |name: &str| json!({ "name": name, "arguments": { "path": path } });
    assert_eq!(client.request("tools/call", create_call("swallow")).await["result"]["content"][0]["text"], "done");
    for (tool, expected) in [("readOrReport", "contents"), ("save", "saved")] {
        run_in_shell(&world, get_command(&client.request("tools/call", create_call(tool)).await));
        assert_eq!(client.request("tools/call", create_call(tool)).await["result"]["content"][0]["text"], expected);
    }
}

#[tokio::test]
async fn a_named_server_that_failed_to_start_is_loaded_once_it_is_granted() {
    let world = World::new();
    let (package, data) = (write_server(&world, "Reports."), world.path("data").display().to_string());
    world.write("data/note", "contents");
    world.run(&["install", &package, "--yes"]).ok();
    world.run(&["install", &package, "--yes", "--name", "late", "--", &format!("--required={data}")]).ok();
    let mut client = Client::connect(&world, &["notes", "late"], json!({})).await;
    assert!(!client.request("tools/list", json!({})).await.to_string().contains("late__read"));
    world.run(&["permissions", "late", "--grant", &format!("read:{data}")]).ok();
    let load = async {
        while !client.request("tools/list", json!({})).await.to_string().contains("late__read") {
            tokio::time::sleep(Duration::from_millis(50)).await;
        }
    };
    tokio::time::timeout(MESSAGE_TIMEOUT, load).await.unwrap();
}
