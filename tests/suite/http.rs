//! `plugcell serve`, through real sockets.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::process::{Child, Stdio};
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains, fixture, wait_until};

/// A running `plugcell serve`.
pub struct Serving {
    pub child: Child,
    /// `127.0.0.1:port`.
    pub address: String,
}

#[derive(Debug)]
pub struct Reply {
    pub status: u16,
    pub head: String,
    pub body: String,
}

impl Reply {
    #[track_caller]
    pub fn json(&self) -> Value {
        serde_json::from_str(&self.body).unwrap_or_else(|error| panic!("{error}: {self:#?}"))
    }

    #[track_caller]
    pub fn is(&self, status: u16, expected: &str) {
        assert!(
            self.status == status && self.body.contains(expected),
            "expected {status} with {expected:?}: {self:#?}"
        );
    }

    fn read(stream: &mut impl BufRead) -> Self {
        let head: Vec<_> = stream.lines().map(Result::unwrap).take_while(|line| !line.is_empty()).collect();
        let length = head.iter().find_map(|line| line.strip_prefix("content-length: ")?.parse().ok());
        let body = std::io::read_to_string(Read::take(stream, length.unwrap_or(u64::MAX))).unwrap();
        Self { status: head[0][9..12].parse().unwrap(), head: head.join("\n"), body }
    }
}

impl Serving {
    pub fn start(world: &World, arguments: &[&str]) -> Self {
        let mut command = world.command(&[&["serve", "--port", "0", "--json"], arguments].concat());
        let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
        let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
        let mut serving = Self { child, address: String::new() };
        let started: Value = serde_json::from_str(&line.unwrap().unwrap()).unwrap();
        serving.address = started["url"].as_str().unwrap_or_else(|| panic!("{started}")).replace("http://", "");
        serving
    }

    pub fn desk(world: &World, flags: &[&str]) -> Self {
        Self::start(world, &[&[&*fixture("serve/desk")], flags].concat())
    }

    pub fn connect(&self) -> BufReader<TcpStream> {
        let stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        BufReader::new(stream)
    }

    /// `line` is a method and a path. In HTTP/1.0 a streamed body comes as it is, and not in chunks.
    fn write(&self, stream: &mut BufReader<TcpStream>, line: &str, headers: &[&str], body: &str) {
        let host = format!("Host: {}", self.address);
        let host = (!headers.iter().any(|header| header.starts_with("Host:"))).then_some(&*host);
        let headers: String = headers.iter().copied().chain(host).map(|header| format!("{header}\r\n")).collect();
        let request = format!("{line} HTTP/1.0\r\n{headers}Content-Length: {}\r\n\r\n{body}", body.len());
        stream.get_mut().write_all(request.as_bytes()).unwrap();
    }

    fn open(&self, line: &str, headers: &[&str], body: &str) -> BufReader<TcpStream> {
        let mut stream = self.connect();
        self.write(&mut stream, line, headers, body);
        stream
    }

    pub fn send(&self, line: &str, headers: &[&str], body: &str) -> Reply {
        Reply::read(&mut self.open(line, headers, body))
    }

    pub fn get(&self, path: &str) -> Reply {
        self.send(&format!("GET {path}"), &[], "")
    }

    pub fn post(&self, path: &str, body: Value) -> Reply {
        self.send(&format!("POST {path}"), &[], &body.to_string())
    }

    async fn wait_for_call_count(&self, count: u64) {
        wait_until("the count of waiting calls", || {
            self.post("/v1/tools/waiting", json!({})).json()["data"]["waiting"] == count
        })
        .await;
    }

    pub fn socket(&self, world: &World, path: &str, count: usize, messages: &[&str]) -> Value {
        let (url, count) = (format!("ws://{}{path}", self.address), count.to_string());
        Ran::of(crate::mcp::node(world, "socket.mjs").args([&url, &count]).args(messages)).ok().json()
    }

    pub fn terminate(&self) {
        kill(Pid::from_raw(self.child.id() as i32), Signal::SIGTERM).unwrap();
    }
}

impl Drop for Serving {
    fn drop(&mut self) {
        let _ = self.child.kill();
        let _ = self.child.wait();
    }
}

pub const UPGRADE: [&str; 4] = [
    "Connection: Upgrade",
    "Upgrade: websocket",
    "Sec-WebSocket-Version: 13",
    "Sec-WebSocket-Key: AAAAAAAAAAAAAAAAAAAAAA==",
];
pub const MCP: [&str; 2] = ["Content-Type: application/json", "Accept: application/json, text/event-stream"];

#[test]
fn the_server_describes_its_one_plugin() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let health = server.get("/v1/health").json();
    assert_eq!(json!([health["status"], health["plugin"], health["version"]]), json!(["ok", "desk", "1.2.3"]));
    assert_eq!(server.get("/v1/manifest").json()["entryPoint"], "mod.ts");
    assert_eq!(server.get("/v1/functions").json()["functions"][0]["parameters"]["required"], json!(["a", "b"]));
    assert_eq!(server.get("/v1/tools").json()["tools"][0]["id"], "add");
    assert_eq!(server.get("/v1/executions/7").json(), json!({ "executionId": "7", "status": "unknown" }));
    server.get("/v1/artifacts/7").is(501, "not stored");
}

#[test]
fn a_reported_failure_is_a_200_and_a_throw_a_500() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let added = server.post("/v1/execute/add", json!({ "inputs": { "a": 1, "b": 2 } })).json();
    assert_eq!(added, json!({ "success": true, "content": "{\"sum\":3}", "data": { "sum": 3 } }));
    server.post("/v1/execute/refuse", json!({})).is(200, r#""success":false"#);
    server.post("/v1/execute/fail", json!({})).is(500, r#""code":"EXECUTION_ERROR","message":"out of ink""#);
    server.post("/v1/execute/shout", json!({ "inputs": { "input": "a" } })).is(200, r#""content":"A""#);
    server.post("/v1/execute/shout", json!({ "inputs": "b" })).is(200, r#""content":"B""#);
}

#[test]
fn an_allternit_result_is_passed_on_as_it_is() {
    let world = World::new();
    let server = Serving::start(&world, &[&fixture("allternit/toolbox.ts")]);
    let result = json!({ "success": false, "error": { "code": "BUSY", "retryable": true, "message": "later" } });
    assert_eq!(server.post("/v1/execute/give", json!({ "inputs": { "result": result } })).json(), result);
    assert_eq!(server.post("/v1/execute/draw", json!({})).json()["artifacts"][1]["content"], "dot()");
}

#[test]
fn each_job_of_a_batch_has_its_own_outcome() {
    let world = World::new();
    let jobs =
        json!([{ "function": "add", "inputs": { "a": 1, "b": 2 } }, { "function": "fail" }, { "function": "ad" }]);
    let results = Serving::desk(&world, &[]).post("/v1/batch", json!({ "jobs": jobs })).json()["results"].take();
    assert_eq!(results[0]["result"]["data"]["sum"], 3);
    assert_eq!(results[1], json!({ "function": "fail", "success": false, "error": "out of ink" }));
    assert_contains(results[2]["error"].to_string(), "did you mean");
}

#[test]
fn several_plugins_have_prefixed_names_and_routes_of_their_own() {
    let world = World::new();
    let other = world.capabilities("other", json!({}), "add: () => 'other'");
    let server = Serving::desk(&world, &[&other, &world.plugin("broken", &[("mod.ts", "export default {")])]);
    server.post("/v1/execute/other__add", json!({})).is(200, "other");
    server.post("/v1/execute/add", json!({})).is(404, "no tool named");
    server.post("/v1/plugins/other/execute/add", json!({})).is(200, "other");
    assert_eq!(
        server.post("/v1/plugins/desk/call/shout", json!("a")).json(),
        json!({ "ok": true, "value": "A", "text": "A" })
    );
    assert_eq!(server.get("/v1/plugins").json()["plugins"].as_array().unwrap().len(), 2);
    server.get("/v1/plugins/broken").is(404, "no plugin named");
}

#[test]
fn a_model_s_chunks_are_streamed_as_events() {
    let world = World::new();
    let events =
        ["one", "two"].map(|text| format!("data: {}\n\n", json!({ "choices": [{ "delta": { "content": text } }] })));
    let model =
        crate::support::Server::start(move |_| crate::support::respond(200, &[], events.concat() + "data: [DONE]\n\n"));
    let source = "export const manifest = { id: 'poet', runtime: 'allternit-plugin-v1', requires: { llm: {} } };
        export async function execute(host) { await host.llm.stream('go', () => {}); return { success: true, content: 'done' } }";
    let server =
        Serving::start(&world, &[&world.write("poet.ts", source), "--allow=llm", "--llm-url", &model.url("/v1")]);
    let body = server.post("/v1/execute/execute", json!({ "options": { "stream": true } })).body;
    let kinds: Vec<_> = body.lines().filter_map(|line| line.strip_prefix("event: ")).collect();
    assert_eq!(kinds, ["start", "chunk", "chunk", "complete"], "{body}");
    assert_contains(body, r#"data: {"type":"chunk","text":"two"}"#);
}

#[tokio::test]
async fn events_arrive_while_the_call_runs_and_leaving_cancels_it() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let stream = server.open("POST /v1/execute/wait", &[], r#"{"inputs":{"ms":600000},"options":{"stream":true}}"#);
    assert!(stream.lines().any(|line| line.unwrap() == "event: progress"));
    server.wait_for_call_count(0).await;
}

#[test]
fn a_websocket_answers_each_message() {
    let world = World::new();
    let server = Serving::desk(&world, &["--token", "open"]);
    let count = r#"{"type":"execute","function":"count","id":7,"options":{"stream":true}}"#;
    let replies = server.socket(&world, "/anywhere?token=open", 5, &["{", r#"{"type":"ping"}"#, count]);
    let kinds: Vec<_> = replies.as_array().unwrap().iter().map(|reply| reply["type"].as_str().unwrap()).collect();
    assert_eq!(kinds, ["error", "progress", "progress", "progress", "result"]);
    assert_eq!(json!([replies[4]["id"], replies[4]["result"]["content"]]), json!([7, "counted"]));
    assert!(replies[4]["executionId"].is_string());
}

#[test]
fn malformed_requests_are_told_their_fault() {
    let world = World::new();
    let server = Serving::desk(&world, &["--max-body", "1KB"]);
    server.send("POST /v1/execute/add", &[], "{nope").is(400, "not JSON: key must be a string at line 1 column 2");
    server.send("POST /v1/execute/add", &[], &"[".repeat(500)).is(400, "the body");
    server.post("/v1/execute/add", json!({ "inputs": { "a": "1", "b": 2 } })).is(400, "a: ");
    server.post("/v1/batch", json!({})).is(400, "missing field `jobs`");
    server.post("/v1/execute/%ff", json!({})).is(400, "UTF-8");
    server.post("/v1/execute/echo", json!({ "inputs": "x".repeat(2000) })).is(413, "larger than 1 KiB");
    server.get("/v1/batch").is(405, "does not take GET");
    server.get("/v2").is(404, "no route /v2");
    server.send("POST /mcp", &MCP, "{nope").is(400, "-32700");
}

#[test]
fn a_body_of_unstated_length_is_limited_too() {
    let world = World::new();
    let server = Serving::desk(&world, &["--max-body", "1KB"]);
    let (mut stream, chunk) = (server.connect(), " ".repeat(0x800));
    let head = "POST /v1/batch HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked";
    stream.get_mut().write_all(format!("{head}\r\n\r\n800\r\n{chunk}\r\n0\r\n\r\n").as_bytes()).unwrap();
    Reply::read(&mut stream).is(413, "larger than 1 KiB");
}

#[test]
fn other_hosts_and_origins_reach_no_route_or_socket() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let foreign_headers =
        ["Host: other.test", "Host: localhost.other.test", "Origin: http://other.test", "Origin: null"];
    for foreign_header in
        foreign_headers.into_iter().chain(["Origin: http://127.0.0.1:1", "Sec-Fetch-Site: cross-site"])
    {
        for line in ["GET /", "GET /metrics", "POST /mcp", "POST /v1/execute/echo", "POST /console/api/plugins"] {
            server.send(line, &[foreign_header], "").is(403, "is not allowed");
        }
        server.send("GET /panels/x", &[&UPGRADE[..], &[foreign_header]].concat(), "").is(403, "is not allowed");
    }
    server.send("GET /health", &[&format!("Origin: http://{}", server.address)], "").is(200, "ok");
}

#[test]
fn named_hosts_and_origins_are_let_in() {
    let world = World::new();
    let server = Serving::desk(&world, &["--allow-host", "tools.test", "--allow-origin", "https://app.test/"]);
    server.send("GET /health", &["Host: tools.test"], "").is(200, "ok");
    let asked =
        server.send("OPTIONS /v1/batch", &["Origin: https://app.test", "Access-Control-Request-Method: POST"], "");
    assert_contains(asked.head, "access-control-allow-origin: https://app.test");
    world.run(&["serve", "--allow-origin", "null"]).fails(2, "is not an origin");
}

#[test]
fn a_token_guards_every_route_and_a_browser_trades_it_for_a_cookie() {
    let world = World::new();
    let server = Serving::desk(&world, &["--token", "open"]);
    for line in ["GET /", "GET /?token=shut", "GET /health?token=open", "POST /mcp", "POST /v1/batch"] {
        server.send(line, &["Authorization: Bearer shut"], "").is(401, "the token is missing or wrong");
    }
    server.send("GET /", &UPGRADE, "").is(401, "token");
    server.send("GET /health", &["Authorization: Bearer open"], "").is(200, "ok");
    let head = server.get("/?token=open").head;
    let cookie = head.lines().find_map(|line| line.strip_prefix("set-cookie: ")?.split(';').next()).unwrap();
    server.send("GET /health", &[&format!("Cookie: a=b; {cookie}")], "").is(200, "ok");
}

#[test]
fn an_address_other_than_loopback_needs_a_token() {
    World::new().run(&["serve", "--host", "0.0.0.0", "--port", "0"]).fails(2, "needs a token");
}

#[test]
fn openapi_has_each_tool_s_schema_and_metrics_count_its_calls() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let document = server.get("/openapi.json").json();
    assert_eq!(document["paths"]["/v1/execute/add"]["post"]["description"], "Adds two numbers");
    assert_eq!(document["components"]["schemas"]["add.inputs"]["required"], json!(["a", "b"]));
    server.post("/v1/execute/fail", json!({}));
    let metrics = server.get("/metrics").body;
    assert_contains(&metrics, "plugcell_call_failures_total{plugin=\"desk\"} 1\n");
    assert_contains(&metrics, "plugcell_http_requests_total{code=\"500\"} 1\n");
    assert_contains(&metrics, "plugcell_http_request_seconds_bucket{le=\"+Inf\"} 2\n");
}

#[tokio::test]
async fn sigterm_lets_running_calls_finish() {
    let world = World::new();
    let mut server = Serving::desk(&world, &[]);
    let (_idle, mut running) =
        (server.connect(), server.open("POST /v1/execute/wait", &[], r#"{"inputs":{"ms":1500}}"#));
    server.wait_for_call_count(1).await;
    server.terminate();
    Reply::read(&mut running).is(200, "waited");
    wait_until("the exit", || server.child.try_wait().unwrap().is_some()).await;
    assert!(server.child.wait().unwrap().success());
}

#[tokio::test]
async fn open_feeds_and_sockets_do_not_hold_up_a_drain() {
    let world = World::new();
    let mut server = Serving::desk(&world, &[]);
    let params = json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": { "name": "tests", "version": "1" } });
    let initialize = json!({ "jsonrpc": "2.0", "id": 1, "method": "initialize", "params": params });
    let head = server.send("POST /mcp", &MCP, &initialize.to_string()).head;
    let session = head.lines().find(|line| line.starts_with("mcp-session-id")).unwrap();
    let (mut feed, mut socket) = (server.open("GET /mcp", &[MCP[1], session], ""), server.connect());
    let upgrade = format!("GET / HTTP/1.1\r\nHost: localhost\r\n{}\r\n\r\n", UPGRADE.join("\r\n"));
    socket.get_mut().write_all(upgrade.as_bytes()).unwrap();
    assert_eq!(
        [&mut feed, &mut socket].map(|stream| stream.lines().next().unwrap().unwrap()[9..12].to_owned()),
        ["200", "101"]
    );
    server.terminate();
    wait_until("the exit", || server.child.try_wait().unwrap().is_some()).await;
}

#[tokio::test]
async fn tick_runs_plugins_tick_hooks() {
    let world = World::new();
    let server = Serving::start(&world, &[&fixture("clarkos/journal.ts"), "--tick", "20ms"]);
    wait_until("two ticks", || server.post("/v1/execute/ticks", json!({})).json()["data"][1].is_array()).await;
}

#[tokio::test]
async fn watching_applies_a_row_s_new_settings_and_outlasts_a_broken_list() {
    let world = World::new();
    let source = "export const inject = ['tools']; export const apply = (ctx, { word }) => void ctx.tools.register(
        { name: 'say', description: '', parameters: { type: 'object' }, execute: async () => [{ type: 'text', text: word }] })";
    world.write("plugins/say.ts", source);
    let list =
        |word: &str| world.write("plugins/cordis.yml", format!("- name: ./say.ts\n  config: {{ word: {word} }}\n"));
    let server = Serving::start(&world, &[&list("'"), "--watch"]);
    for word in ["one", "two"] {
        list(word);
        wait_until(word, || server.post("/v1/execute/say", json!({})).json()["content"] == word).await;
    }
}

#[tokio::test]
async fn watching_follows_the_rows_of_a_list() {
    let world = World::new();
    let row = |id: &str| format!("- id: {id}\n  name: {}\n", fixture("dsh/early.ts"));
    let server = Serving::start(&world, &[&world.write("cordis.yml", row("one")), "--watch"]);
    let names = || {
        json!(
            server.get("/v1/plugins").json()["plugins"]
                .as_array()
                .unwrap()
                .iter()
                .map(|plugin| &plugin["name"])
                .collect::<Vec<_>>()
        )
    };
    world.write("cordis.yml", ["one", "two"].map(row).concat());
    wait_until("the new row", || names() == json!(["one", "two"])).await;
    world.write("cordis.yml", row("two"));
    wait_until("the row's removal", || names() == json!(["two"])).await;
    server.post("/v1/execute/echo", json!({ "inputs": { "text": "a" } })).is(200, "ECHO: a");
}

/// Set `PLUGCELL_LOAD_SECONDS=30` for the whole run.
#[test]
fn killing_one_plugin_under_load_fails_no_request_to_another() {
    let world = World::new();
    let server = Serving::desk(&world, &[&world.capabilities("victim", json!({}), "ping: () => 'pong'")]);
    let seconds = std::env::var("PLUGCELL_LOAD_SECONDS").map_or(2, |seconds| seconds.parse().unwrap());
    let end = Instant::now() + Duration::from_secs(seconds);
    let connection = |number: usize| {
        let (mut stream, mut answered) = (server.connect(), 0);
        while answered == 0 || Instant::now() < end {
            let inputs = json!({ "inputs": { "a": number, "b": answered } }).to_string();
            server.write(&mut stream, "POST /v1/execute/desk__add", &["Connection: keep-alive"], &inputs);
            assert_eq!(Reply::read(&mut stream).json()["data"]["sum"], number + answered);
            answered += 1;
        }
        answered
    };
    std::thread::scope(|scope| {
        let connections: Vec<_> = (0..256).map(|number| scope.spawn(move || connection(number))).collect();
        let mut kills = 0;
        while kills < 3 || Instant::now() < end {
            if server.post("/v1/execute/victim__ping", json!({})).status == 200 {
                let pid = server.get("/v1/plugins/victim").json()["status"]["pid"].as_i64();
                kills += pid.map_or(0, |pid| usize::from(kill(Pid::from_raw(pid as i32), Signal::SIGKILL).is_ok()));
            }
            assert!(Instant::now() < end + Duration::from_secs(20), "the killed plugin did not come back");
        }
        let answered: usize = connections.into_iter().map(|connection| connection.join().unwrap()).sum();
        println!("{answered} requests were answered, with {kills} kills");
    });
    assert_eq!(server.get("/v1/plugins/desk").json()["status"]["restarts"], 0);
}
