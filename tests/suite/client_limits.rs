//! What one client can make a server hold, and what it cannot do to other clients.

use std::io::{BufRead, Read, Write};
use std::os::unix::process::CommandExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::http::{MCP, Reply, Serving, UPGRADE};
use crate::support::{Ran, World, assert_contains, fixture, wait_until};

const SLEEP: &str = "sleep: ({ ms }) => new Promise((resolve) => setTimeout(resolve, ms, 'done'))";

fn nest_arrays(depth: usize) -> String {
    ["[".repeat(depth), "]".repeat(depth)].concat()
}

fn read_peak_memory(server: &Serving) -> usize {
    let status = std::fs::read_to_string(format!("/proc/{}/status", server.child.id())).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("VmHWM:")).unwrap();
    line.trim().trim_end_matches(" kB").parse::<usize>().unwrap() << 10
}

/// Encodes a WebSocket text frame of under 126 bytes, with a mask of zeros.
fn encode_frame(message: &Value) -> Vec<u8> {
    let payload = message.to_string().into_bytes();
    [vec![0x81, 0x80 | u8::try_from(payload.len()).unwrap(), 0, 0, 0, 0], payload].concat()
}

#[test]
fn another_user_is_rejected_unless_it_has_the_token() {
    if !nix::unistd::geteuid().is_root() {
        return eprintln!("skipped: running a client as another user needs root");
    }
    let world = World::new();
    let request_as_other_user = |server: &Serving| {
        let script = "exec 3<>/dev/tcp/${0%:*}/${0#*:}
            printf 'GET /health HTTP/1.0\\r\\nHost: localhost\\r\\nAuthorization: Bearer open\\r\\n\\r\\n' >&3; cat <&3";
        Ran::of(Command::new("/bin/bash").args(["-c", script, &server.address]).current_dir("/").uid(42424)).stdout
    };
    let response = request_as_other_user(&Serving::desk(&world, &[]));
    assert_contains(&response, " 403 ");
    assert_contains(&response, "PLUGCELL_TOKEN");
    assert_contains(request_as_other_user(&Serving::desk(&world, &["--token", "open"])), " 200 ");
}

#[test]
fn a_cell_cannot_connect_to_a_server_that_has_no_token() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let plugin = world.capabilities("client", json!({}), "get: async (url) => (await fetch(url)).status");
    let (url, flag) = (json!(format!("http://{}/health", server.address)), format!("--allow-net={}", server.address));
    let result = world.call(&[&plugin, "get", &url.to_string(), &flag]);
    assert_eq!(result["ok"], false, "{result}");
}

#[test]
fn a_large_result_is_never_parsed_into_a_tree() {
    let world = World::new();
    let rows = "rows: () => Array.from({ length: 2_000_000 }, (_, index) => [index]), ping: () => 1";
    let server = Serving::start(&world, &[&world.capabilities("p", json!({}), rows)]);
    server.post("/v1/tools/ping", json!({})).is(200, "success");
    let initial_peak = read_peak_memory(&server);
    let mcp_call = json!({ "jsonrpc": "2.0", "id": 1, "method": "tools/call", "params": { "name": "rows" } });
    let session = create_mcp_session(&server);
    for (path, body) in [
        ("/v1/plugins/p/call/rows", json!({})),
        ("/v1/execute/rows", json!({ "options": { "stream": true } })),
        ("/v1/batch", json!({ "jobs": [{ "function": "rows" }] })),
        ("/console/api/call", json!({ "plugin": "p", "tool": "rows" })),
        ("/mcp", mcp_call),
    ] {
        let reply = server.send(&format!("POST {path}"), &[MCP[0], MCP[1], &session], &body.to_string());
        assert!(reply.body.contains("[1999999]]"), "{path}: {}", reply.head);
        // The result has 19 MB of JSON, and would have over 400 MB as a tree.
        assert!(read_peak_memory(&server) - initial_peak < 250 << 20, "{path}");
    }
}

#[tokio::test]
async fn a_websocket_client_that_stops_reading_keeps_no_call_slot() {
    let world = World::new();
    let plugin = world.capabilities("p", json!({}), &format!("{SLEEP}, page: () => 'x'.repeat(16 << 20)"));
    let server = Serving::start(&world, &[&plugin, "--max-calls", "4", "--timeout", "2s"]);
    let mut socket = server.connect();
    let upgrade = format!("GET / HTTP/1.1\r\nHost: localhost\r\n{}\r\n\r\n", UPGRADE.join("\r\n"));
    socket.get_mut().write_all(upgrade.as_bytes()).unwrap();
    assert_contains(socket.by_ref().lines().next().unwrap().unwrap(), "101");
    // The server stops reading once it is blocked on the page, so the first calls come before that.
    for function in ["sleep", "sleep", "sleep", "page", "sleep", "sleep", "sleep"] {
        let message = json!({ "type": "execute", "function": function, "inputs": { "ms": 600_000 } });
        socket.get_mut().write_all(&encode_frame(&message)).unwrap();
    }
    let count_failures = || server.get("/v1/plugins/p").json()["status"]["failures"].as_u64().unwrap();
    wait_until("the stalled client's timeouts", || count_failures() >= 3).await;
    wait_until("a free slot", || server.post("/v1/tools/sleep", json!({ "ms": 1 })).status == 200).await;
}

#[tokio::test]
async fn incomplete_requests_do_not_delay_shutdown() {
    let world = World::new();
    let mut server = Serving::desk(&world, &["--drain-timeout", "10m"]);
    let requests = [
        "",
        "GET /health HTTP/1.1\r\nHo",
        "GET /health HTTP/1.1\r\nHost: localhost\r\n\r\nGET /health HTTP/1.1\r\nHo",
        "POST /v1/batch HTTP/1.1\r\nHost: localhost\r\nContent-Length: 100\r\n\r\n{",
    ];
    let _connections = requests.map(|request| {
        let mut connection = server.connect();
        connection.get_mut().write_all(request.as_bytes()).unwrap();
        connection
    });
    server.get("/health").is(200, "ok");
    server.terminate();
    wait_until("the exit", || server.child.try_wait().unwrap().is_some()).await;
}

#[test]
fn an_oversized_header_is_rejected() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let (mut connection, mut status_line) = (server.connect(), [0; 12]);
    let _ = connection.get_mut().write_all(format!("GET / HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(70_000)).as_bytes());
    connection.read_exact(&mut status_line).unwrap();
    assert_eq!(&status_line, b"HTTP/1.1 431");
}

#[test]
fn a_batch_s_results_have_a_total_limit() {
    let world = World::new();
    let server = Serving::start(&world, &[&world.capabilities("p", json!({}), "page: () => 'x'.repeat(8 << 20)")]);
    let reply = server.post("/v1/batch", json!({ "jobs": vec![json!({ "function": "page" }); 6] })).json();
    let errors: Vec<_> = reply["results"].as_array().unwrap().iter().filter_map(|job| job["error"].as_str()).collect();
    assert_eq!(errors.len(), 2);
    assert_contains(errors[0], "at their limit of 64 MiB");
}

/// Returns the new session's header line.
fn create_mcp_session(server: &Serving) -> String {
    let client = json!({ "name": "tests", "version": "1" });
    let params = json!({ "protocolVersion": "2025-11-25", "capabilities": {}, "clientInfo": client });
    let initialize = json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params });
    let head = server.send("POST /mcp", &MCP, &initialize.to_string()).head;
    let session = head.lines().find(|line| line.starts_with("mcp-session-id")).unwrap().to_owned();
    server.send("POST /mcp", &[MCP[0], MCP[1], &session], r#"{"jsonrpc":"2.0","method":"notifications/initialized"}"#);
    session
}

fn send_mcp_request(server: &Serving, session: &str, method: &str, params: &str) -> Reply {
    let request = format!(r#"{{"jsonrpc":"2.0","method":"{method}","params":{params},"id":7}}"#);
    server.send("POST /mcp", &[MCP[0], MCP[1], session], &request)
}

#[tokio::test]
async fn the_least_recently_used_mcp_session_is_evicted() {
    let world = World::new();
    let server = Serving::desk(&world, &[]);
    let (active, abandoned) = (create_mcp_session(&server), create_mcp_session(&server));
    send_mcp_request(&server, &active, "ping", "{}").is(200, "result");
    for _ in 0..999 {
        create_mcp_session(&server);
    }
    wait_until("the eviction", || send_mcp_request(&server, &abandoned, "ping", "{}").status == 404).await;
    send_mcp_request(&server, &active, "ping", "{}").is(200, "result");
    let long_uri = json!({ "uri": "x".repeat(300) }).to_string();
    send_mcp_request(&server, &active, "resources/subscribe", &long_uri).is(200, "at most 256 bytes");
}

#[test]
fn lone_surrogates_are_replaced_and_deep_json_is_rejected_with_its_id() {
    let world = World::new();
    let server = Serving::start(&world, &[&fixture("serve/desk")]);
    let session = create_mcp_session(&server);
    server.send("POST /v1/plugins/desk/call/echo", &[], r#""a\ud83c""#).is(200, "a\u{fffd}");
    let console_call = r#"{"plugin":"desk","tool":"echo","input":"a\udc00"}"#;
    server.send("POST /console/api/call", &MCP, console_call).is(200, "a\u{fffd}");
    let call_echo = |input: &str| {
        let params = format!(r#"{{"name":"echo","arguments":{{"input":{input}}}}}"#);
        send_mcp_request(&server, &session, "tools/call", &params)
    };
    call_echo(r#""a\ud83c""#).is(200, "a\u{fffd}");
    call_echo(&nest_arrays(500)).is(400, r#""id":7"#);

    let deep = format!(r#"{{"type":"execute","function":"echo","inputs":{},"id":3}}"#, nest_arrays(500));
    let replies = server.socket(&world, "/", 2, &[&deep, r#"{"type":"execute","function":"echo","inputs":"\ud83c"}"#]);
    assert_eq!(json!([replies[0]["id"], replies[0]["code"]]), json!([3, "invalid_input"]));
    assert_eq!(replies[1]["result"]["data"], "\u{fffd}");
}

#[tokio::test]
async fn a_published_name_survives_a_second_plugin_with_the_same_tool() {
    let world = World::new();
    let host = world.host().await;
    host.load(world.capabilities("first", json!({}), "name: () => 'first'")).await.unwrap();
    let mut options = plugcell::serve::http::Options::default();
    options.address.set_port(0);
    let server = plugcell::serve::http::Server::bind(host.clone(), options).unwrap();
    let address = server.address();
    tokio::spawn(server.run(std::future::pending()));
    let call_tool = |name: &'static str| {
        tokio::task::spawn_blocking(move || {
            let mut stream = std::net::TcpStream::connect(address).unwrap();
            write!(stream, "POST /v1/tools/{name} HTTP/1.0\r\nHost: localhost\r\n\r\n").unwrap();
            std::io::read_to_string(stream).unwrap()
        })
    };
    assert_contains(call_tool("name").await.unwrap(), r#""data":"first""#);
    host.load(world.capabilities("second", json!({}), "name: () => 'second'")).await.unwrap();
    for (name, plugin) in [("name", "first"), ("first__name", "first"), ("second__name", "second")] {
        assert_contains(call_tool(name).await.unwrap(), &format!(r#""data":"{plugin}""#));
    }
}
