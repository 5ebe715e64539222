//! Which files are MCP servers, and the process that one runs in.

use plugcell::{Dialect, ErrorCode};
use serde_json::{Value, json};

use crate::server_runtime::{evaluate, load_server, read_server_source};
use crate::support::{World, assert_contains, is_alive, wait_until};

/// CommonJS that serves the tool `name`, provided that it is the main module.
fn format_commonjs_server(name: &str) -> String {
    format!(
        r#"#!/usr/bin/env node
const results = {{
  initialize: {{ protocolVersion: "2025-06-18", capabilities: {{ tools: {{}} }}, serverInfo: {{ name: "s" }} }},
  "tools/list": {{ tools: [{{ name: "{name}", inputSchema: {{ type: "object" }} }}] }},
}};
if (require.main === module && !module.parent && process.argv[1] === __filename) {{
  require("readline").createInterface({{ input: process.stdin }}).on("line", (line) => {{
    const {{ id, method }} = JSON.parse(line);
    if (id !== undefined) require("fs").writeSync(1, JSON.stringify({{ jsonrpc: "2.0", id, result: results[method] }}) + "\n");
  }});
}}"#
    )
}

fn list_tool_names(report: &Value) -> Vec<&str> {
    report["tools"].as_array().unwrap().iter().map(|tool| tool["name"].as_str().unwrap()).collect()
}

#[test]
fn the_bin_that_is_named_as_the_package_runs_as_the_main_module() {
    let world = World::new();
    let package_json =
        json!({ "name": "@acme/notes", "main": "lib.js", "bin": { "admin": "a.js", "notes": "bin/notes" } });
    let package = world.plugin(
        "notes",
        &[
            ("package.json", &package_json.to_string()),
            ("manifest.json", r#"{ "manifest_version": "0.3", "name": "Bundle", "server": {}, "capabilities": 1 }"#),
            ("lib.js", "exports.createServer = () => {};"),
            ("a.js", &format_commonjs_server("admin")),
            ("bin/notes", &format_commonjs_server("notes")),
        ],
    );
    let report = world.run(&["inspect", &package, "--json"]).ok().json();
    assert_eq!((&report["dialect"], list_tool_names(&report)), (&json!("mcp"), vec!["notes"]));
    let report = world.run(&["inspect", &package, "--json", "--config", "bin=admin"]).ok().json();
    assert_eq!(list_tool_names(&report), ["admin"]);
    world.run(&["inspect", &package, "--config", "bin=admn"]).fails(2, "did you mean \"admin\"");

    world.run(&["install", "--yes", &package]).ok();
    assert_eq!(list_tool_names(&world.run(&["inspect", "@acme/notes", "--json"]).ok().json()), ["notes"]);
}

#[test]
fn a_plugin_that_also_ships_a_server_keeps_its_dialect() {
    let world = World::new();
    let package_json = json!({ "name": "notes-mcp", "main": "index.mjs", "bin": "cli.js", "keywords": ["mcp"] });
    let package = world.plugin(
        "notes",
        &[
            ("package.json", &package_json.to_string()),
            ("index.mjs", "export default { capabilities: { plugin: () => 1 } };"),
            ("cli.js", &format_commonjs_server("server")),
        ],
    );
    let report = world.run(&["inspect", &package, "--json"]).ok().json();
    assert_eq!((&report["dialect"], list_tool_names(&report)), (&json!("cortex"), vec!["plugin"]));
    let report = world.run(&["inspect", &package, "--json", "--dialect", "mcp"]).ok().json();
    assert_eq!(list_tool_names(&report), ["server"]);
    world.run(&["install", "--yes", &package, "--dialect", "mcp"]).ok();
    assert_eq!(list_tool_names(&world.run(&["inspect", "notes-mcp", "--json"]).ok().json()), ["server"]);

    let source =
        "const names = ['StdioServerTransport', 'tools/list'];\nexport default { capabilities: { a: () => names } };";
    let script = world.write("plugins/bridge.mjs", source);
    assert_eq!(world.run(&["inspect", &script, "--json"]).ok().json()["dialect"], "cortex");
}

#[tokio::test]
async fn a_server_has_its_arguments_its_variables_a_private_home_and_no_grants() {
    let world = World::new();
    let host = world.host().await;
    let source = format!("{}\nstate.isMain = import.meta.main;", read_server_source());
    let path = world.write("plugins/scripted.mjs", source);
    let load = host.load(&path).config("args", json!(["--port", 80, "a b"]));
    let server = load.config("env", json!({ "API_TOKEN": "token-123456" })).await.unwrap();
    let description = server.describe();
    assert_eq!((description.dialect, description.granted.len()), (Dialect::Mcp, 0));
    assert_eq!(evaluate(&server, "return state.isMain").await, true);
    assert_eq!(evaluate(&server, "return process.argv.slice(1)").await, json!([path, "--port", "80", "a b"]));
    assert_eq!(evaluate(&server, "return process.env.API_TOKEN").await, "token-123456");
    evaluate(&server, "fs.writeFileSync((await import('node:os')).homedir() + '/.note', 'x')").await;
    assert!(world.stored("scripted").join("data/home/.note").is_file());

    let secret = world.write("work/secret.txt", "x");
    let error = server.call("run", json!({ "code": format!("fs.readFileSync({secret:?})") })).await.unwrap_err();
    assert_eq!(error.permission, Some(format!("read:{secret}")));
    evaluate(&server, "console.error('using', process.env.API_TOKEN)").await;
    wait_until("the log has stderr", || world.logs().contains("using ***")).await;
    assert_contains(world.logs(), "a banner that is not JSON-RPC");

    let error = host.load(&path).config("args", "--port").await.unwrap_err();
    assert_contains(&error.message, "must be a list of strings");
}

#[tokio::test]
async fn a_subprocess_can_serve_on_the_inherited_descriptors() {
    let world = World::new();
    let script = r#"read request
echo '{"jsonrpc":"2.0","id":0,"result":{"protocolVersion":"2025-03-26","capabilities":{"tools":{}}}}'
read notification; read request
echo '{"jsonrpc":"2.0","id":1,"result":{"tools":[{"name":"shell"}]}}'
read request"#;
    let source = format!("require('child_process').execFileSync('sh', ['-c', {script:?}], {{ stdio: 'inherit' }});");
    let path = world.write("plugins/launcher.cjs", source);
    for is_threaded in [false, true] {
        let load = world.host().await.load(&path).dialect(Dialect::Mcp).allow_run(["sh"]);
        let server = if is_threaded { load.threaded() } else { load }.await.unwrap();
        assert_eq!(server.catalog().tools[0].name, "shell");
    }
}

#[tokio::test]
async fn a_server_that_ends_at_start_shows_its_stderr() {
    let world = World::new();
    let host = world.host().await;
    for (index, (source, expected)) in [
        (
            "console.error('NOTES_TOKEN is not set'); process.exit(3);",
            "exited with code 3 as it started; its stderr ends with:\nNOTES_TOKEN is not set",
        ),
        ("setInterval(() => {}, 1000); throw new Error('bad config');", "bad config"),
        ("setInterval(() => {}, 1000); Promise.reject(new Error('no database'));", "no database"),
        ("console.error('usage: notes DIRECTORY'); process.exitCode = 2;", "exited with code 2"),
    ]
    .into_iter()
    .enumerate()
    {
        let path = world.write(&format!("plugins/failing{index}.mjs"), source);
        let error = host.load(path).dialect(Dialect::Mcp).await.unwrap_err();
        assert_eq!(error.code, ErrorCode::LoadFailed, "{error}");
        assert_contains(&error.message, expected);
    }
}

#[tokio::test]
async fn unloading_closes_stdin_and_ends_a_server_that_stays() {
    let world = World::new();
    let host = world.host().await;
    let exit_file = world.path("work/exit.txt");
    let load = load_server(&world, &host).allow_write([world.path("work")]);
    let server = load.config("env", json!({ "EXIT_FILE": exit_file })).await.unwrap();
    server.unload().await.unwrap();
    assert_eq!(world.read("work/exit.txt"), "exited");

    let server = load_server(&world, &host).await.unwrap();
    evaluate(&server, "setInterval(() => {}, 1000)").await;
    let pid = server.status().pid.unwrap();
    server.unload().await.unwrap();
    wait_until("the server has ended", || !is_alive(pid)).await;
}

#[tokio::test]
async fn a_lazy_load_lists_from_the_catalog_cached_for_the_same_inputs() {
    let world = World::new();
    let path = world.write("plugins/scripted.mjs", read_server_source());
    let is_started = async |configure: fn(plugcell::Load) -> plugcell::Load| {
        let host = world.host().await;
        let server = configure(host.load(&path).lazy()).await.unwrap();
        let is_running = server.status().running;
        assert_eq!(server.catalog().mcp.as_ref().unwrap().prompts.len(), 1);
        assert_eq!(evaluate(&server, "return 1").await, 1);
        host.shutdown().await.unwrap();
        is_running
    };
    let variants: [fn(plugcell::Load) -> plugcell::Load; 4] = [
        |load| load,
        |load| load.config("args", json!(["a"])),
        |load| load.config("env", json!({ "A": "1" })),
        |load| load.allow_net(["example.com"]),
    ];
    for expected in [true, false] {
        for variant in variants {
            assert_eq!(is_started(variant).await, expected);
        }
    }
    world.write("plugins/scripted.mjs", read_server_source() + "\n");
    assert!(is_started(variants[0]).await);
}
