//! `call`, `run`, `inspect` and `memory`, on a plugin that uses each part of CortexPrism's guide.

use std::os::unix::fs::{MetadataExt, PermissionsExt, chown};

use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains, fixture};

fn guide() -> String {
    fixture("cortex/guide")
}

#[test]
fn the_result_goes_to_stdout_and_logs_to_stderr() {
    let ran = World::new().run(&["call", &guide(), "get_weather", "city=Oslo", "--yes"]).ok();
    assert_eq!(ran.stdout, "{\"city\":\"Oslo\"}\n");
    assert_eq!(ran.stderr, "info [guide] asked\n");
}

#[test]
fn json_has_the_value_and_the_text() {
    let result = World::new().call(&[&fixture("cortex/hello/mod.ts"), "greet", "Ada", "Lovelace"]);
    assert_eq!(result, json!({ "ok": true, "value": "Hello, Ada Lovelace!", "text": "Hello, Ada Lovelace!" }));
}

#[test]
fn input_comes_in_each_form_typed_by_the_schema() {
    let (world, guide) = (World::new(), guide());
    let file = format!("@{}", world.write("input.json", "\u{feff}{\"city\": \"1234\",\r\n \"days\": 2}\r\n"));
    let forms: [&[&str]; 4] =
        [&["city=1234", "days=2"], &["--city", "1234", "--days=2"], &[r#"{"city":"1234","days":2}"#], &[&file]];
    for words in forms {
        assert_eq!(world.call(&[&[&guide, "get_weather"], words].concat())["text"], r#"{"city":"1234","days":2}"#);
    }
    assert_eq!(world.call(&[&guide, "get_weather", "New York"])["text"], r#"{"city":"New York"}"#);
    let stdin = std::fs::File::open(&file[1..]).unwrap();
    assert_contains(Ran::of(world.command(&["call", &guide, "get_weather", "-"]).stdin(stdin)).ok().stdout, "1234");
}

#[test]
fn wrong_arguments_exit_2_and_say_why() {
    let (world, guide) = (World::new(), guide());
    let call = |words: &[&str]| world.run(&[&["call", &guide], words].concat());
    call(&["get_wether"]).fails(2, "did you mean \"get_weather\"?");
    call(&["get_weather"]).fails(2, "\"city\" is a required property");
    call(&["get_weather", "city=Oslo", "days=soon"]).fails(2, "days: \"soon\" is not of type \"number\"");
    call(&["get_weather", "city=Oslo", "detail=all"]).fails(2, "detail");
    call(&["get_weather", "{\"city\": "]).fails(2, "not valid JSON");
    call(&["get_weather", "@missing.json"]).fails(2, "missing.json");
    call(&["ready", "--timeout", "soon"]).fails(2, "expected a time");
    assert_eq!(world.call(&["nowhere", "x"])["error"]["code"], "not_found");
}

#[test]
fn a_reported_failure_exits_1_and_keeps_its_value() {
    let result =
        World::new().run(&["call", &guide(), "get_weather", "city=Atlantis", "--json"]).fails(1, "no such").json();
    assert_eq!(result["error"]["code"], "plugin_error");
    assert_eq!(result["value"]["success"], false);
}

#[test]
fn an_errors_class_status_and_cause_reach_the_caller() {
    let world = World::new();
    let error = |kind| world.call(&[&guide(), "fail", kind])["error"].take();
    assert_eq!((&error("http")["name"], &error("http")["status"]), (&json!("HttpError"), &json!(503)));
    assert_eq!(error("permission")["name"], "PermissionError");
    assert_eq!(error("timeout")["name"], "TimeoutError");
    assert_eq!(error("other")["cause"], json!({ "name": "RangeError", "message": "underneath" }));
}

#[test]
fn an_async_factory_and_real_zod_work() {
    let world = World::new();
    assert_eq!(world.value(&[&guide(), "ready"]), "ready");
    assert_eq!(world.value(&[&guide(), "order", "item=tea"]), json!({ "item": "tea", "count": 1 }));
}

#[test]
fn a_plugin_that_does_not_import_z_does_not_load_zod() {
    let world = World::new();
    let is_loaded =
        "export default definePlugin({ capabilities: { zod: () => '__zod_globalRegistry' in globalThis } });";
    for (names, expected) in [("definePlugin", false), ("definePlugin, z", true)] {
        let source = format!("import {{ {names} }} from 'npm:@cortexprism/plugin-sdk@^1';\n{is_loaded}");
        assert_eq!(world.value(&[&world.write("plugins/lone.js", source), "zod"]), expected);
    }
}

#[test]
fn the_sandbox_reads_and_writes_files() {
    let world = World::new();
    let expected = json!({ "bytes": 6, "streamed": "héllo", "size": 6, "listed": ["a.txt"], "left": [] });
    assert_eq!(world.value(&[&guide(), "files", "--yes"]), expected);
    assert_eq!(world.value(&[&guide(), "countLines", &fixture("cortex/guide/lines.txt")]), 3);
}

#[test]
fn memory_is_filled_by_the_command_and_searched_by_plugins() {
    let world = World::new();
    world.run(&["memory", "add", "The user deploys on Fridays"]).ok();
    world.run(&["memory", "add", "The user likes tea"]).ok();
    world.run(&["memory", "add", "--type", "episodic", "Deployed version 2"]).ok();
    let found = world.value(&[&guide(), "recall", "when \"deploying\" AND (*"]);
    let best = "The user deploys on Fridays";
    assert_eq!(found, json!({ "best": best, "again": best, "latest": "Deployed version 2" }));
    assert_eq!(world.run(&["memory", "search", "tea", "--json"]).json()[0]["text"], "The user likes tea");
    assert_eq!(world.run(&["memory", "list"]).ok().stdout.lines().count(), 3);
}

#[test]
fn settings_are_layered_and_secrets_are_masked_in_logs() {
    let world = World::new();
    let mut command = world.command(&["call", &guide(), "settings", "--json", "--config", "pin=env:THE_PIN"]);
    let ran = Ran::of(command.env("THE_PIN", "80085123")).ok();
    let all = json!({ "unit": "metric", "pin": "80085123" });
    assert_eq!(ran.json()["value"], json!({ "property": "metric", "one": "metric", "missing": null, "all": all }));
    assert!(!ran.stderr.contains("80085123"), "{}", ran.stderr);
    assert_contains(&ran.stderr, "the PIN is *** {\"pin\":\"***\"}");
    assert_contains(&ran.stderr, "printed ***");
}

#[test]
fn lifecycle_hooks_run_and_their_state_is_in_state_json() {
    let world = World::new();
    (0..2).for_each(|_| drop(world.value(&[&guide(), "ready"])));
    let read = |file| std::fs::read_to_string(world.stored("guide").join(file)).unwrap();
    assert_eq!(read("state.json").parse::<Value>().unwrap(), json!({ "loads": 2, "unloaded": { "cleanly": true } }));
    assert_eq!(read("data/from"), std::fs::canonicalize(guide()).unwrap().to_str().unwrap());
}

#[test]
fn commands_take_their_flags_and_have_help() {
    let (world, guide) = (World::new(), guide());
    let run = |words: &[&str]| world.run(&[&["run", &guide], words].concat());
    assert_eq!(run(&["word-count", "a b c", "-v", "--times", "2"]).ok().stdout, "6 words\n");
    assert_eq!(run(&["word-count", "-t", "3", "a b", "--json"]).ok().json()["value"], 6);
    assert_contains(run(&["word-count", "--help"]).ok().stdout, "-t, --times <number>  Multiply by this");
    run(&["word-count"]).fails(2, "text is required");
    run(&["word-count", "a", "--loud"]).fails(2, "unknown option --loud");
    run(&["word-cont"]).fails(2, "did you mean \"word-count\"?");
}

#[test]
fn inspect_describes_the_plugin() {
    let plugin = World::new().run(&["inspect", &guide(), "--json"]).ok().json();
    assert_eq!(
        (&plugin["name"], &plugin["version"], &plugin["dialect"]),
        (&json!("guide"), &json!("2.1.0"), &json!("cortex"))
    );
    let weather = plugin["tools"].as_array().unwrap().iter().find(|tool| tool["name"] == "get_weather").unwrap();
    assert_eq!(weather["inputSchema"]["required"], json!(["city"]));
    assert_eq!(plugin["commands"][0]["name"], "word-count");
    assert_eq!(plugin["permissions"], json!(["read:notes", "write:notes", "memory:read"]));
}

#[test]
fn tools_are_read_after_on_load_and_can_be_registered() {
    let world = World::new();
    let source = "const tool = (name) => ({ definition: { name }, execute: () => ({ success: true, output: name }) });
        export const tools = [];
        export function onLoad(ctx) { tools.push(tool('pushed')); ctx.host.registerTool(tool('registered')); }";
    let plugin = world.write("plugins/late.js", source);
    for name in ["pushed", "registered"] {
        assert_eq!(world.call(&[&plugin, name])["text"], name);
    }
}

#[test]
fn a_plugins_text_cannot_drive_the_terminal() {
    let world = World::new();
    let ran = world.run(&["call", &fixture("cortex/probe"), "run", "console.log('\\x1b[2Jgone')"]).ok();
    assert_eq!(ran.stderr, "\\u{1b}[2Jgone\n");
}

#[test]
fn logs_come_before_the_error_that_follows_them() {
    let code = "for (let i = 0; i < 500; i++) console.log(`line ${i}`); throw new Error('last')";
    let ran = World::new().run(&["call", &fixture("cortex/probe"), "run", code]).fails(1, "last");
    let lines: Vec<&str> = ran.stderr.lines().collect();
    assert_eq!((lines[0], lines[499], lines[500]), ("line 0", "line 499", "error: last"));
}

#[test]
fn a_result_is_printed_even_if_clean_up_fails() {
    let world = World::new();
    for ending in ["throw new Error('broken')", "Deno.exit(3)"] {
        let source =
            format!("export default {{ capabilities: {{ pay: () => 'receipt' }}, onUnload() {{ {ending} }} }};");
        assert_eq!(world.run(&["call", &world.write("plugins/p.ts", source), "pay"]).ok().stdout, "receipt\n");
    }
}

#[test]
fn a_printed_client_configuration_keeps_the_secrets_that_it_was_given() {
    let ran = World::new().run(&["mcp", &guide(), "--config", "pin=80085123", "--print-config", "cursor"]).ok();
    assert_contains(ran.stdout, "pin=80085123");
}

#[test]
fn root_leaves_a_users_store_to_that_user() {
    const USER: u32 = 42424;
    let world = World::new();
    let plugin = world.capabilities("p", json!({}), "set: (_, ctx) => ctx.state.set('k', 1)");
    // Only root can give a directory away.
    if !nix::unistd::geteuid().is_root() || chown(world.path("home"), Some(USER), Some(USER)).is_err() {
        return;
    }
    std::fs::set_permissions(world.path(""), std::fs::Permissions::from_mode(0o755)).unwrap();
    let commands: [&[&str]; 4] =
        [&["install", &plugin, "--yes"], &["config", "p", "k=v"], &["call", "p", "set"], &["memory", "add", "tea"]];
    for arguments in commands {
        Ran::of(world.command(arguments).env("PLUGCELL_HOME", world.path("home/.cortex"))).ok();
    }
    for entry in walkdir::WalkDir::new(world.path("home/.cortex")).into_iter().map(Result::unwrap) {
        assert_eq!(entry.path().symlink_metadata().unwrap().uid(), USER, "{}", entry.path().display());
    }
}
