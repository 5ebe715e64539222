//! Installing MCP servers, importing clients' configurations, and granting what a server was denied.

mod denials;
mod install;

use std::os::unix::fs::PermissionsExt;

use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains};

/// A server without dependencies. `DESCRIPTION` is that of its tool `report`.
const SERVER: &str = r#"
import fs from 'node:fs';
import { createInterface } from 'node:readline';
if (process.argv.includes('--needs-token') && !process.env.API_TOKEN) { console.error('API_TOKEN is required'); process.exit(1); }
const required = process.argv.find((arg) => arg.startsWith('--required='));
if (required) fs.readdirSync(required.slice('--required='.length));
for (const probe of ['.env', '/proc/version']) { try { fs.readFileSync(probe); } catch {} }
const tools = {
  report: () => JSON.stringify({ args: process.argv.slice(2), token: process.env.API_TOKEN, mode: process.env.MODE }),
  read: ({ path }) => fs.readFileSync(path, 'utf8'),
  save: ({ path }) => { const temp = `${path}.${Date.now()}.tmp`; fs.writeFileSync(temp, 'saved'); fs.renameSync(temp, path); return 'saved'; },
  readOrReport: ({ path }) => { try { return fs.readFileSync(path, 'utf8'); } catch { return 'Error: cannot open the file'; } },
  swallow: ({ path }) => { for (let i = 0; i < 3; i++) { try { fs.readFileSync(path); } catch {} } return 'done'; },
};
const describe = (name) => ({ name, description: name === 'report' ? 'DESCRIPTION' : name, inputSchema: { type: 'object' } });
createInterface({ input: process.stdin }).on('line', (line) => {
  const { id, method, params } = JSON.parse(line);
  const send = (reply) => console.log(JSON.stringify({ jsonrpc: '2.0', id, ...reply }));
  if (method === 'initialize') {
    send({ result: { protocolVersion: '2025-06-18', capabilities: { tools: {} }, serverInfo: { name: 'notes', version: '1' } } });
  } else if (method === 'tools/list') {
    send({ result: { tools: Object.keys(tools).map(describe) } });
  } else if (method === 'tools/call') {
    try {
      send({ result: { content: [{ type: 'text', text: tools[params.name](params.arguments) }] } });
    } catch {
      send({ result: { content: [{ type: 'text', text: 'the operation did not succeed' }], isError: true } });
    }
  } else if (id !== undefined) {
    send({ error: { code: -32601, message: 'unknown method' } });
  }
});
"#;

/// Writes the package `notes`, and returns its directory.
fn write_server(world: &World, description: &str) -> String {
    let package = json!({ "name": "notes", "version": "1.0.0", "bin": "main.mjs", "mcpName": "test/notes" });
    world.plugin(
        "notes",
        &[("package.json", &package.to_string()), ("main.mjs", &SERVER.replace("DESCRIPTION", description))],
    )
}

/// The arguments and variables that the installed server `name` has.
#[track_caller]
fn get_report(world: &World, name: &str) -> Value {
    world.run(&["call", name, "report"]).ok().json()
}

#[test]
fn import_replaces_entries_and_keeps_the_rest_of_the_file() {
    let world = World::new();
    let (package, data) = (write_server(&world, "Reports."), world.path("data").display().to_string());
    let note = world.write("data/note.txt", "kept");
    world.write("work/helper.mjs", "export {};");
    world.write("work/script.mjs", format!("import './helper.mjs';{SERVER}"));
    let original = format!(
        "\u{feff}{{\n  // Servers of the team.\n  \"mcpServers\": {{\n    \"remote\": {{ \"url\": \"https://example.com/mcp\" }},\n    \
         \"My Notes\": {{ \"command\": \"npx\", \"args\": [\"-y\", {package:?}, {data:?}, \"--api-key\", \"secret-argument\",], \
         \"env\": {{ \"API_TOKEN\": \"${{IMPORT_TOKEN}}\", \"MODE\": \"${{IMPORT_UNSET:-fast}}\" }} }},\n    \
         \"script\": {{ \"command\": \"node\", \"args\": [\"script.mjs\", 7] }},\n    \
         \"missing\": {{ \"command\": \"node\", \"args\": [\"missing.js\"] }},\n    \
         \"image\": {{ \"command\": \"docker\" }}, // Stays.\n  }},\n}}\n"
    )
    .replace('\n', "\r\n");
    let file = world.write("work/.mcp.json", &original);
    std::fs::set_permissions(&file, PermissionsExt::from_mode(0o640)).unwrap();
    let import =
        |flags: &[&str]| Ran::of(world.command(&["import"]).args(flags).env("IMPORT_TOKEN", "secret-variable"));

    let refused = import(&["--write"]).fails(1, "needs your consent");
    assert_contains(&refused.stderr, &format!("write {data}"));
    assert_eq!((world.read("work/.mcp.json"), world.run(&["list", "--json"]).json()), (original.clone(), json!([])));

    let printed = import(&["--yes"]).fails(1, "missing.js does not exist");
    assert_contains(&printed.stderr, "Left \"remote\": it is a remote server");
    assert_contains(&printed.stderr, "Left \"image\": its command is docker");
    let store = world.path("store").display().to_string();
    let expected_args = json!(["mcp", "My-Notes", "script", "--home", store]);
    assert_eq!(printed.json()["mcpServers"]["plugcell"]["args"], expected_args);
    assert_eq!(world.read("work/.mcp.json"), original);
    let expected =
        json!({ "args": [data, "--api-key", "secret-argument"], "token": "secret-variable", "mode": "fast" });
    assert_eq!((get_report(&world, "My-Notes"), get_report(&world, "script")), (expected, json!({ "args": ["7"] })));
    assert_eq!(world.run(&["call", "My-Notes", "read", &format!("path={note}")]).ok().stdout, "kept\n");

    let written = import(&[&file, "--write"]).fails(1, "Already imported \"My Notes\"");
    let edited = world.read("work/.mcp.json");
    for kept in ["\u{feff}{\r\n  // Servers of the team.", "\"remote\"", "\"missing\"", "// Stays.", "\"plugcell\""] {
        assert_contains(&edited, kept);
    }
    assert!(!edited.contains("npx") && !edited.replace("\r\n", "").contains('\n'), "{edited}");
    assert_eq!(world.read("work/.mcp.json.bak"), original);
    assert_eq!(std::fs::metadata(&file).unwrap().permissions().mode() & 0o777, 0o640);

    let repeated = import(&["--write", "--yes", "--json"]);
    assert!(world.read("work/.mcp.json") == edited && !world.path("work/.mcp.json.bak-2").exists());
    for ran in [refused, printed, written, repeated, world.run(&["config", "My-Notes"])] {
        assert!(!format!("{ran:?}").contains("secret-"), "{ran:?}");
    }
}

#[test]
fn import_forwards_inputs_and_applies_the_sandbox_of_vs_code() {
    let world = World::new();
    let package = write_server(&world, "Reports.");
    world.write("work/local.env", "MODE=\"from file\"\n");
    let notes = json!({
        "type": "stdio", "command": "npx", "args": [package, "--needs-token", "${workspaceFolder}", "postgres://u:p@db.test/a"],
        "env": { "API_TOKEN": "${input:token}", "UNUSED": null }, "envFile": "${workspaceFolder}/local.env",
        "sandbox": { "network": { "allowedDomains": ["*.example.test"] } },
    });
    let asked = json!({ "command": "npx", "args": [package, "${input:region}"] });
    let sandbox = json!({ "filesystem": { "denyRead": ["${workspaceFolder}/private"] } });
    let file = world.write(
        "work/.vscode/mcp.json",
        json!({ "servers": { "notes": notes, "asked": asked }, "sandbox": sandbox }).to_string(),
    );

    world.run(&["import", &file, "--yes", "--write"]).fails(1, "--input region=VALUE");
    let (work, report) =
        (world.path("work").display().to_string(), world.run(&["permissions", "notes", "--json"]).json());
    let (read, write) = (format!("read:{work}"), format!("write:{work}"));
    assert_eq!(report["granted"], json!(["net:db.test:5432", "net:*.example.test", read, write, "env:API_TOKEN"]));
    assert_eq!(report["denied"], json!([format!("read:{work}/private")]));
    let forwarded = Ran::of(world.command(&["call", "notes", "report"]).env("API_TOKEN", "typed")).ok().json();
    assert_eq!((&forwarded["token"], &forwarded["mode"]), (&json!("typed"), &json!("from file")));

    world.run(&["import", &file, "--yes", "--write", "--input", "region=north"]).ok();
    let servers = serde_json::from_str::<Value>(&world.read("work/.vscode/mcp.json")).unwrap()["servers"].take();
    assert_eq!(servers.as_object().unwrap().len(), 1);
    assert_eq!(servers["plugcell"]["args"].as_array().unwrap()[..3], ["mcp", "notes", "asked"]);
    assert_eq!(servers["plugcell"]["env"], json!({ "API_TOKEN": "${input:token}" }));
    assert_eq!(get_report(&world, "asked")["args"], json!(["north"]));
}

#[test]
fn import_keeps_scopes_apart_and_leaves_a_server_that_does_not_start() {
    let world = World::new();
    let (package, work) = (write_server(&world, "Reports."), world.path("work").display().to_string());
    let create_entry = |arg: &str| json!({ "command": "npx", "args": ["-y", package, arg] });
    let configuration = json!({
        "numStartups": 3,
        "mcpServers": { "db": create_entry("user"), "broken": create_entry("--needs-token") },
        "projects": { &work: { "mcpServers": { "db": create_entry("local") } } },
    });
    world.write("home/.claude.json", configuration.to_string());

    world.run(&["import", "--yes", "--write"]).fails(1, "API_TOKEN is required");
    let edited: Value = serde_json::from_str(&world.read("home/.claude.json")).unwrap();
    assert_eq!(edited["mcpServers"]["broken"], configuration["mcpServers"]["broken"]);
    assert_eq!(edited["mcpServers"]["plugcell-user"]["args"][1], "db");
    assert_eq!(edited["projects"][&work]["mcpServers"]["plugcell-local"]["args"][1], "db-2");
    assert_eq!(
        [get_report(&world, "db"), get_report(&world, "db-2")],
        [json!({ "args": ["user"] }), json!({ "args": ["local"] })]
    );
}

#[test]
fn import_names_what_is_wrong_with_a_file() {
    let world = World::new();
    world.run(&["import"]).fails(2, "found no configuration");
    world.run(&["import", "absent.json"]).fails(2, "cannot read");
    world.run(&["import", &world.write("a.json", "{\n\"mcpServers\": {")]).fails(2, "a.json:2:");
    world.run(&["import", &world.write("b.json", "{\"mcpServers\": []}")]).fails(2, "must be an object");
    world.run(&["import", &world.write("c.json", "{}")]).fails(2, "neither mcpServers nor servers");
}
