//! MCP servers behind `plugcell mcp` and `/mcp`, and their command line.

use serde_json::{Value, json};

use crate::http::Serving;
use crate::mcp::{Client, REVISIONS, node};
use crate::support::{PROGRAM, Ran, World, assert_contains, fixture, wait_until};

const STARTED: &str = "features started";

fn get_server_path() -> String {
    fixture("mcp/features")
}

fn parse_text(result: &Value) -> Value {
    serde_json::from_str(result["content"][0]["text"].as_str().unwrap_or_else(|| panic!("{result}"))).unwrap()
}

/// Runs the official client's script over both transports and in both revisions. The later runs start lazily.
fn check_passthrough(world: &World, arguments: &[&str], is_prefixed: bool) {
    for (revision, is_http) in REVISIONS.into_iter().flat_map(|revision| [(revision, false), (revision, true)]) {
        let serving = is_http.then(|| Serving::start(world, arguments));
        let mut plan = match &serving {
            Some(serving) => json!({ "url": format!("http://{}/mcp", serving.address) }),
            None => json!({ "command": PROGRAM, "args": ([&["mcp"], arguments].concat()) }),
        };
        (plan["revision"], plan["isPrefixed"]) = (json!(revision), json!(is_prefixed));
        println!("{plan}");
        Ran::of(node(world, "passthrough.mjs").arg(plan.to_string())).ok();
    }
}

#[test]
fn every_feature_of_a_sole_server_passes_through() {
    check_passthrough(&World::new(), &[&get_server_path(), "--", "first"], false);
}

#[test]
fn every_feature_passes_through_beside_another_plugin() {
    let world = World::new();
    world.run(&["install", "--yes", &get_server_path(), "--", "first"]).ok();
    check_passthrough(&world, &["features", &fixture("serve/desk"), "--yes", "--workspace", "."], true);
}

#[test]
fn definitions_and_results_arrive_as_the_server_sent_them() {
    let world = World::new();
    let mut client = Client::start(&world, &[&get_server_path(), "--", "first"]);
    let expected_tool = json!({
        "name": "get.state",
        "title": "GET.STATE",
        "inputSchema": { "type": "object", "x-vendor": 1 },
        "annotations": { "readOnlyHint": true, "vendorHint": 1 },
        "execution": { "taskSupport": "forbidden" },
    });
    assert_eq!(client.tools()[0], expected_tool);
    let result = client.call("blocks", json!({}));
    assert_eq!(json!([result["extension"], result["_meta"]]), json!([true, { "example.com/trace": 1 }]));
    assert_eq!(client.request("vendor/echo", json!({ "value": 7 })), json!({ "echoed": 7 }));
    assert_eq!(client.request("vendor/absent", json!({}))["code"], -32601);
    assert_eq!(client.request("resources/subscribe", json!({}))["code"], -32601);

    client.request("tools/call", json!({ "name": "report", "_meta": { "progressToken": "p" } }));
    let progress = client.wait_for_notification("notifications/progress");
    assert_eq!(progress["params"], json!({ "progressToken": "p", "progress": 1.0, "total": 2.0, "message": "half" }));

    let requests = json!([{ "method": "sampling/createMessage", "params": { "messages": [], "maxTokens": 1 } }]);
    assert_eq!(parse_text(&client.call("ask", json!({ "requests": requests })))[0]["code"], -32601);
}

#[tokio::test]
async fn listing_a_cached_server_does_not_start_it() {
    let (world, server) = (World::new(), get_server_path());
    let expected_names = Client::start(&world, &[&server]).names();
    let mut client = Client::start(&world, &[&server]);
    assert_eq!(client.names(), expected_names);
    let lists = [
        ("prompts/list", "prompts"),
        ("resources/list", "resources"),
        ("resources/templates/list", "resourceTemplates"),
    ];
    for (method, key) in lists {
        assert_eq!(client.request(method, json!({}))[key].as_array().map(Vec::len), Some(1), "{method}");
    }
    client.request("logging/setLevel", json!({ "level": "error" }));
    assert!(!world.read("stderr").contains(STARTED));
    client.call("get.state", json!({}));
    wait_until("the server's first line", || world.read("stderr").contains(STARTED)).await;
}

#[test]
fn two_servers_with_the_same_uri_are_addressed_separately() {
    let world = World::new();
    let source = include_str!("../../fixtures/mcp/features/server.js");
    for name in ["first", "second"] {
        let package = json!({ "name": name, "version": "1.0.0", "type": "module", "bin": "server.js" }).to_string();
        let path = world.plugin(name, &[("package.json", &package), ("server.js", source)]);
        world.run(&["install", "--yes", &path, "--", name]).ok();
    }
    let mut client = Client::start(&world, &[]);
    let shared_uri = "plugin://second/resource/note://shared";
    assert_contains(client.request("resources/list", json!({})).to_string(), shared_uri);
    for (uri, label) in [(shared_uri, "second"), ("note://first/1", "first"), ("note://second/1", "second")] {
        let result = client.request("resources/read", json!({ "uri": uri }));
        assert_eq!(result["contents"][0]["text"], format!("read by {label}"));
    }
    assert_eq!(client.request("resources/read", json!({ "uri": "note://shared" }))["code"], -32002);
    client.request("resources/subscribe", json!({ "uri": shared_uri }));
    client.call("second__update", json!({}));
    assert_eq!(client.wait_for_notification("notifications/resources/updated")["params"]["uri"], shared_uri);
}

#[test]
fn words_after_two_hyphens_are_a_server_s_arguments() {
    let (world, server) = (World::new(), get_server_path());
    let state = parse_text(&world.value(&[&server, "get.state", "--", "first", "--json", "--"]));
    assert_eq!(state["args"], json!(["first", "--json", "--"]));
    assert_contains(world.run(&["inspect", &server, "--", "first"]).ok().stdout, "note://first/{id}");
    world.run(&["mcp", &server, "--", "--fail"]).fails(2, "the configuration is invalid");

    let config = world.run(&["mcp", &server, "--print-config", "claude", "--", "first", "--home"]).ok().json();
    let arguments = config["mcpServers"]["plugcell"]["args"].as_array().unwrap();
    assert_eq!(arguments[arguments.len() - 3..], ["--", "first", "--home"]);

    let desk = fixture("serve/desk");
    world.run(&["mcp", &server, &desk, "--", "first"]).fails(2, "for one MCP server");
    world.run(&["inspect", &desk, "--", "first"]).fails(2, "is not one");
    assert_eq!(world.value(&[&desk, "shout", "--", "--timeout"]), "--TIMEOUT");
    assert!(Client::start(&world, &["--", &desk]).names().contains(&"shout".to_owned()));
}

#[test]
fn early_revisions_get_text_for_the_blocks_that_they_lack() {
    let (world, server) = (World::new(), get_server_path());
    let blocks =
        r#"{ type: "audio", data: "AAAA", mimeType: "audio/wav" }, { type: "resource_link", uri: "a://b", name: "b" }"#;
    let plugin = world.capabilities("plain", json!([]), &format!("blocks: () => ({{ content: [{blocks}] }})"));
    let expected_types = [
        ("2024-11-05", ["text", "text"]),
        ("2025-03-26", ["audio", "text"]),
        ("2025-06-18", ["audio", "resource_link"]),
    ];
    for source in [&server, &plugin] {
        for (revision, expected) in expected_types {
            let result = Client::start_with_revision(&world, &[source], revision).call("blocks", json!({}));
            assert_eq!(json!([result["content"][0]["type"], result["content"][1]["type"]]), json!(expected));
            assert_eq!(result.get("resultType"), None);
        }
    }
}

fn create_batch() -> Value {
    json!([
        { "jsonrpc": "2.0", "id": "ping", "method": "ping" },
        { "jsonrpc": "2.0", "method": "notifications/roots/list_changed" },
        { "jsonrpc": "2.0", "id": "call", "method": "tools/call", "params": { "name": "blocks" } },
        { "id": "invalid" },
    ])
}

#[test]
fn a_batch_of_2025_03_26_gets_one_array_of_responses() {
    let world = World::new();
    let mut client = Client::start_with_revision(&world, &[&get_server_path()], "2025-03-26");
    client.send(create_batch());
    let mut responses: Vec<Value> = serde_json::from_value(client.next()).unwrap();
    responses.sort_by_key(|response| response["id"].to_string());
    let [call, invalid, ping] = &responses[..] else { panic!("{responses:?}") };
    assert_eq!(
        json!([call["result"]["extension"], invalid["error"]["code"], ping["result"]]),
        json!([true, -32600, {}])
    );
    client.send("[]");
    assert_eq!(client.next()["error"]["code"], -32600);
}

#[test]
fn a_batch_over_http_gets_one_event_stream() {
    let world = World::new();
    let serving = Serving::start(&world, &[&get_server_path()]);
    let post = |body: Value, session_headers: &[&str]| {
        let headers = ["Accept: application/json, text/event-stream", "Content-Type: application/json"];
        serving.send("POST /mcp", &[&headers, session_headers].concat(), &body.to_string())
    };
    let client_info = json!({ "name": "tests", "version": "1" });
    let params = json!({ "protocolVersion": "2025-03-26", "capabilities": {}, "clientInfo": client_info });
    let reply = post(json!({ "jsonrpc": "2.0", "id": 0, "method": "initialize", "params": params }), &[]);
    let session_header = reply.head.lines().find(|line| line.starts_with("mcp-session-id")).unwrap();
    post(json!([{ "jsonrpc": "2.0", "method": "notifications/initialized" }]), &[session_header]).is(202, "");
    let reply = post(create_batch(), &[session_header]);
    for expected in [r#""id":"ping","result":{}"#, r#""extension":true"#, r#""id":"invalid","error""#] {
        reply.is(200, expected);
    }
}
