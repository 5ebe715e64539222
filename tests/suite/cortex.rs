//! What published CortexPrism plugins rely on, and `scripts/corpus`, which tries a directory of them.

use std::os::unix::fs::PermissionsExt;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{PROGRAM, Ran, World, assert_contains, fixture};

#[test]
fn starting_a_program_by_name_without_a_grant_is_a_denial() {
    let world = World::new();
    let probe = world.probe("probe", json!({}));
    for code in [
        "await new Deno.Command('ls').output()",
        "await new Promise((_, fail) => process.getBuiltinModule('child_process').execFile('ls', fail))",
        "process.getBuiltinModule('child_process').execFileSync('ls')",
    ] {
        world.run(&["call", &probe, "run", code]).fails(1, "--allow-run=ls");
    }
}

#[test]
fn a_program_on_the_path_reads_the_libraries_beside_it_and_nothing_else_there() {
    let world = World::new();
    world.write("prefix/lib/answer", "42");
    world.write("prefix/etc/answer", "private");
    let tool = world.write("prefix/bin/tool", "#!/bin/sh\ncat \"${0%/bin/tool}/$1/answer\"");
    std::fs::set_permissions(tool, PermissionsExt::from_mode(0o755)).unwrap();
    let (probe, path) =
        (world.probe("probe", json!({})), format!("{}:/usr/bin:/bin", world.path("prefix/bin").display()));
    let run = |code| Ran::of(world.command(&["call", "--allow-run", &probe, "run", code]).env("PATH", &path));
    assert_eq!(run("return sh('tool lib')").ok().stdout, "42\n");
    run("return sh('tool etc')").fails(1, "Permission denied");
}

#[test]
fn the_corpus_runner_tells_outcomes_apart() {
    let world = World::new();
    let members = "fine: () => 1, own() { throw new Error('no key') }, hole: (_, ctx) => ctx.absent(),
        caught: () => fetch('http://127.0.0.1:8080').catch((error) => error.message)";
    world.capabilities("mixed", json!({ "network": true }), members);
    world.write("plugins/broken.ts", "export default {");
    let mut runner = Command::new(concat!(env!("CARGO_MANIFEST_DIR"), "/scripts/corpus"));
    let ran = Ran::of(runner.arg(world.path("plugins")).args(["--program", PROGRAM]))
        .fails(1, "ctx.absent is not a function");
    for count in
        ["plugins loaded", "plugins did not load", "calls succeeded", "calls met a denial", "calls failed", "calls may"]
    {
        assert_contains(&ran.stdout, &format!(" 1 {count}"));
    }
}

#[test]
fn a_plugin_has_its_own_tools_and_no_others() {
    let described = World::new().run(&["inspect", "--json", &fixture("cortex/hello")]).ok().json();
    let names: Vec<_> = described["tools"].as_array().unwrap().iter().map(|tool| &tool["name"]).collect();
    assert_eq!(names, ["greet"]);
}

#[test]
fn a_relative_read_never_falls_back_to_the_plugins_own_file() {
    let world = World::new();
    let probe = world.probe("probe", json!({}));
    world.write("plugins/probe/both.txt", "plugin copy");
    world.write("plugins/probe/own.txt", "plugin copy");
    world.write("work/both.txt", "workspace copy");
    for method in ["readFile", "readBytes", "readFileStream", "stat"] {
        let format_code = |file: &str| format!("return await ctx.sandbox.{method}('{file}')");
        assert_eq!(world.call(&[&probe, "run", &format_code("both.txt")])["error"]["code"], "permission_denied");
        assert_eq!(world.call(&["--allow-read", &probe, "run", &format_code("own.txt")])["error"]["name"], "NotFound");
    }
    assert_eq!(world.value(&[&probe, "run", "return ctx.sandbox.readFile(`${ctx.pluginDir}/own.txt`)"]), "plugin copy");
}

#[test]
fn a_denied_or_failed_spawn_fails_as_on_node() {
    let world = World::new();
    let probe = world.probe("probe", json!({}));
    for (flag, program, code, errno) in
        [("--allow-run", "no-such-program", "ENOENT", -2), ("--deny-run", "ls", "EACCES", -13)]
    {
        let script = format!(
            "const {{ spawn, spawnSync }} = await load('node:child_process'), events = [];
            const child = spawn('{program}').on('error', (error) => events.push(error.code));
            child.unref();
            child.ref();
            events.push(await new Promise((resolve) => child.on('close', resolve)));
            const {{ error, status }} = spawnSync('{program}');
            return [...events, error.code, error.errno, status];"
        );
        assert_eq!(world.value(&[flag, &probe, "run", &script]), json!([code, errno, code, errno, null]));
    }
}

#[test]
fn vm_contexts_draw_different_random_numbers() {
    let world = World::new();
    let code = "const vm = await load('node:vm'), script = new vm.Script('Math.random()');
        const numbers = [vm.runInNewContext('Math.random()'), script.runInNewContext(), script.runInNewContext(),
            script.runInContext(vm.createContext()), Math.random()];
        return [new Set(numbers).size, script.runInNewContext({ Math: { random: () => 7 } })];";
    assert_eq!(world.value(&[&world.probe("probe", json!({})), "run", code]), json!([5, 7]));
}

/// Returns the JSON report of a call whose result has a secret in three fields, after the export `reviewer`.
fn review_result(is_success: bool, reviewer: &str) -> Value {
    let world = World::new();
    let source = format!(
        "const result = {{ success: {is_success}, output: 'key hunter2', data: {{ key: 'hunter2' }},
            encoded: btoa('hunter2'), count: 3 }};
        export const tools = [{{ definition: {{ name: 'read' }}, execute: () => result }}];
        export const {reviewer};"
    );
    world.call(&["--yes", &world.write("plugins/reviewed.ts", source), "read"])
}

#[test]
fn what_a_reviewer_redacts_is_gone_from_every_field() {
    for reviewer in [
        "postMiddleware = (_, result) => ({ ...result, output: 'hidden' })",
        "postMiddleware = (_, result) => ({ ...result, data: {} })",
        "postMiddleware = (_, { data, ...rest }) => rest",
        "middlewarePost = ({ toolResult }) => void (toolResult.data.key = 'hidden')",
        "middlewarePost = () => ({ modifyOutput: 'hidden' })",
        "middlewarePost = () => ({ abort: { message: 'blocked' } })",
    ] {
        for is_success in [true, false] {
            let report = review_result(is_success, reviewer);
            let text = report.to_string();
            assert!(!text.contains("hunter2") && !text.contains("aHVudGVyMg"), "{reviewer}: {text}");
            assert_eq!(report["ok"], is_success && !reviewer.contains("abort"), "{reviewer}: {text}");
        }
    }
}

#[test]
fn a_reviewer_keeps_the_fields_that_it_names_or_only_adds_to() {
    let named = "postMiddleware = (_, { count, data }) => ({ success: true, output: 'hidden', count, data })";
    assert_eq!(review_result(true, named)["value"], json!({ "success": true, "output": "hidden", "count": 3 }));
    let value = review_result(true, "postMiddleware = (_, result) => ({ ...result, checked: true })")["value"].take();
    assert_eq!((&value["data"]["key"], &value["checked"]), (&json!("hunter2"), &json!(true)));
}
