//! The author's loop: `new`, `test`, `check`, `bundle`, `pack` and `dev`.

use std::io::{BufRead, BufReader, Lines, Read};
use std::process::{Child, Stdio};

use serde_json::{Value, json};

use crate::support::{Ran, Server, World, assert_contains, fixture, respond};

const ECHO: &str = "export default { name: 'echo', capabilities: { echo: (input) => input } };";
const HARNESS: &str = "import { testPlugin } from 'plugcell/testing'; import plugin from './mod.ts';";

/// Runs one test file of a plugin.
fn test(plugin: &str, tests: &str, flags: &[&str]) -> Ran {
    let world = World::new();
    world.run(&[&["test", &world.plugin("subject", &[("mod.ts", plugin), ("mod.test.ts", tests)])], flags].concat())
}

fn totals(report: &Value) -> [&Value; 3] {
    [&report["passed"], &report["failed"], &report["ignored"]]
}

fn goes_from_nothing_to_removed(dialect: &str, entry: &str) {
    let world = World::new();
    let greet = |plugin| world.run(&["call", plugin, "greet", "name=Ada"]);
    world.run(&["new", "greeter", "--dialect", dialect]).ok();
    world.run(&["test", "greeter"]).ok();
    world.run(&["check", "greeter", "--strict"]).ok();
    world.run(&["bundle", "greeter", "-o", "out/greeter.js"]).ok();
    world.run(&["install", "./out/greeter.js", "--yes"]).ok();
    assert_eq!(greet("greeter").ok().stdout, "Hello, Ada!\n");

    let entry = format!("work/greeter/{entry}");
    world.write(&entry, world.read(&entry).replace("}!`", "}?`"));
    world.run(&["test", "greeter"]).fails(1, "Hello, Ada?");
    world.run(&["bundle", "greeter", "-o", "out/greeter.js"]).ok();
    world.run(&["update", "greeter", "--yes"]).ok();
    assert_eq!(greet("greeter").ok().stdout, "Hello, Ada?\n");

    world.run(&["remove", "greeter"]).ok();
    world.run(&["pack", "greeter", "-o", "greeter.allp"]).ok();
    std::fs::remove_dir_all(world.path("work/greeter")).unwrap();
    greet("greeter").fails(2, "neither a path nor an installed plugin");
    world.run(&["install", "./greeter.allp", "--yes"]).ok();
    assert_eq!(greet("greeter").ok().stdout, "Hello, Ada?\n");
}

#[test]
fn a_new_cortex_plugin_is_tested_bundled_installed_updated_and_removed() {
    goes_from_nothing_to_removed("cortex", "mod.ts");
}

#[test]
fn a_new_timps_plugin_is_tested_bundled_installed_updated_and_removed() {
    goes_from_nothing_to_removed("timps", "index.ts");
}

#[test]
fn a_new_dsh_plugin_is_tested_bundled_installed_updated_and_removed() {
    goes_from_nothing_to_removed("dsh", "src/index.ts");
}

#[test]
fn a_new_clarkos_plugin_is_tested_bundled_installed_updated_and_removed() {
    goes_from_nothing_to_removed("clarkos", "index.ts");
}

#[test]
fn a_new_allternit_plugin_is_tested_bundled_installed_updated_and_removed() {
    goes_from_nothing_to_removed("allternit", "src/index.ts");
}

#[test]
fn new_leaves_a_used_folder_alone() {
    let world = World::new();
    world.write("work/mine/mod.ts", "precious");
    world.run(&["new", "mine"]).fails(2, "exists already");
    assert_eq!(world.read("work/mine/mod.ts"), "precious");
}

#[test]
fn the_harness_and_the_standard_library_pass_their_own_tests() {
    let report = World::new().run(&["test", &fixture("author/notes"), "--json"]).ok().json();
    assert!(report["passed"].as_u64() > Some(15), "{report}");
}

#[test]
fn a_failure_shows_a_diff_and_the_authors_line() {
    let tests = "import { assertEquals } from 'https://deno.land/std@0.208.0/assert/mod.ts';\ntype T = 1;\n\
                 Deno.test('sums', () => {\n  assertEquals({ a: 1, b: 2 }, { a: 1, b: 3 });\n});";
    let ran = test(ECHO, tests, &[]).fails(1, "mod.test.ts:4:3");
    assert_contains(&ran.stdout, "-   b: 2,\n  +   b: 3,");
    assert_contains(&ran.stdout, "4 |   assertEquals({ a: 1");
}

#[test]
fn a_failed_step_fails_its_test_and_an_ignored_test_does_not_run() {
    let tests =
        "Deno.test('outer', async (t) => { await t.step('good', () => {}); t.step('bad', async () => { throw 1; }); });
        Deno.test.ignore('skipped', () => { throw 1; });
        Deno.test({ name: 'plain', fn() {} });";
    let report = test(ECHO, tests, &["--json"]).fails(1, "bad").json();
    assert_eq!(totals(&report), [1, 1, 1]);
    assert_eq!(report["tests"][0]["steps"][0]["status"], "passed");
}

#[test]
fn only_runs_one_test_and_fails_the_run() {
    let tests = "Deno.test.only('this', () => {}); Deno.test('that', () => { throw 1; });";
    assert_eq!(totals(&test(ECHO, tests, &["--json"]).fails(1, "`only` was used").json()), [1, 0, 0]);
}

#[test]
fn node_tests_run_with_their_suites() {
    let tests = "import { describe, it, test } from 'node:test'; import assert from 'node:assert/strict';
        test('alone', () => assert.ok(true));
        describe('suite', () => { it('wrong', () => assert.deepEqual([1], [2])); });";
    assert_eq!(totals(&test(ECHO, tests, &["--json"]).fails(1, "wrong").json()), [1, 1, 0]);
}

#[test]
fn a_plain_script_fails_on_console_assert_even_if_it_is_not_awaited() {
    let script = |expected| {
        format!(
            "{HARNESS} async function main() {{ const harness = await testPlugin(plugin);
            await new Promise((resolve) => setTimeout(resolve, 30));
            console.assert(await harness.call('echo', 1) === {expected}, 'echoes'); }} main();"
        )
    };
    test(ECHO, &script(1), &[]).ok();
    test(ECHO, &script(2), &[]).fails(1, "console.assert failed: echoes");
}

#[test]
fn an_unhandled_rejection_fails_the_run() {
    test(ECHO, "Deno.test('leaks', () => { Promise.reject(new Error('stray')); });", &[]).fails(1, "stray");
}

#[test]
fn finding_no_tests_is_a_failure() {
    World::new().run(&["test"]).fails(1, "no tests found");
    test(ECHO, "// assertEquals(1, 1);", &[]).fails(1, "no tests found");
    test(ECHO, "Deno.test('one', () => {});", &["--filter", "two"]).fails(1, "no tests found");
}

#[test]
fn tests_are_found_as_deno_finds_them_and_filtered_by_name() {
    let world = World::new();
    let names =
        ["test.ts", "a_test.js", "b/c.test.tsx", "__tests__/d.ts", "e.ts", "node_modules/f.test.ts", "old/g.test.ts"];
    names
        .iter()
        .for_each(|name| drop(world.write(&format!("work/{name}"), format!("Deno.test('{name}', () => {{}});"))));
    world.write("work/deno.json", r#"{ "test": { "exclude": ["old/*.ts"] } }"#);
    assert_eq!(world.run(&["test", "--json"]).ok().json()["passed"], 4);
    assert_eq!(world.run(&["test", "--json", "--filter", "/^[ab]/"]).ok().json()["passed"], 2);
    world.run(&["test", "--filter", "/(/"]).fails(2, "--filter");
}

#[test]
fn a_test_that_hangs_or_exits_fails_alone() {
    let tests = "Deno.test({ name: 'spins', timeout: 200, fn() { for (;;); } });
        Deno.test('exits', () => Deno.exit(0));
        Deno.test('passes', () => {});";
    assert_eq!(totals(&test(ECHO, tests, &["--json"]).fails(1, "did not finish within 200ms").json()), [1, 2, 0]);
}

#[test]
fn a_junit_report_escapes_what_tests_say() {
    let xml = test(ECHO, "Deno.test('a <b>', () => { throw new Error('\"x\" & \\0'); });", &["--junit", "-"])
        .fails(1, "<?xml")
        .stdout;
    assert_contains(&xml, r#"<testsuites tests="1" failures="1""#);
    assert_contains(&xml, r#"name="a &#60;b&#62;""#);
    assert_contains(&xml, r#"<failure message="&#34;x&#34; &#38; \u{0}">"#);
}

#[test]
fn tests_have_the_grants_that_the_code_declares_and_no_more() {
    let plugin = "export default { permissions: { filesystem: ['write:out'] },
        capabilities: { save: (path, ctx) => ctx.sandbox.mkdir('out').then(() => ctx.sandbox.writeFile(path, '')) } };";
    let saving = |path| format!("{HARNESS} await (await testPlugin(plugin)).call('save', '{path}');");
    test(plugin, &saving("out/a"), &["--yes"]).ok();
    test(plugin, &saving("out/a"), &[]).fails(1, "may not write");
    test(plugin, &saving("a"), &["--yes"]).fails(1, "may not write");
}

#[test]
fn what_tests_download_is_kept_for_the_next_run() {
    let (world, server) = (World::new(), Server::start(|_| respond(200, &[], "export const one = 1;")));
    world.write(
        "work/a.test.ts",
        format!("import {{ one }} from '{}'; console.assert(one === 1);", server.url("/one.js")),
    );
    (0..2).for_each(|_| drop(world.run(&["test", "--allow-net=127.0.0.1"]).ok()));
    assert_eq!(server.seen().len(), 1);
}

/// A run of the program that is still going, and is ended when this is dropped.
struct Running(Child);

impl Drop for Running {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

fn start(world: &World, arguments: &[&str]) -> (Running, Lines<BufReader<impl Read + use<>>>) {
    let (output, input) = std::io::pipe().unwrap();
    let child = world.command(arguments).stdout(input.try_clone().unwrap()).stderr(Stdio::from(input)).spawn().unwrap();
    (Running(child), BufReader::new(output).lines())
}

fn wait_for(lines: &mut Lines<impl BufRead>, words: &str) -> String {
    lines.map_while(Result::ok).find(|line| line.contains(words)).unwrap_or_else(|| panic!("it never said {words:?}"))
}

#[test]
fn watch_runs_the_tests_again_when_the_plugin_changes() {
    let world = World::new();
    world.write("work/mod.ts", "export const n = 1;");
    world.write("work/test.ts", "import { n } from './mod.ts'; console.assert(n === 2);");
    let (_running, mut lines) = start(&world, &["test", "--watch"]);
    wait_for(&mut lines, "0 passed, 1 failed");
    world.write("work/mod.ts", "export const n = 2;");
    wait_for(&mut lines, "1 passed, 0 failed");
}

#[test]
fn dev_serves_the_plugin_and_reloads_it_on_save() {
    let world = World::new();
    world.write("work/mod.ts", ECHO);
    let (_running, mut lines) = start(&world, &["dev", "--port", "0"]);
    wait_for(&mut lines, "http://127.0.0.1:");
    world.write("work/mod.ts", ECHO.replace("input", "value"));
    wait_for(&mut lines, "reloaded echo");
}

#[test]
fn a_debugger_stops_a_call_at_a_breakpoint_and_lets_it_go_on() {
    let world = World::new();
    world.write(
        "work/mod.ts",
        "export default { capabilities: { add(n: number) { const sum = n + 1; debugger; return sum; } } };",
    );
    let (_running, mut lines) = start(&world, &["dev", "--port", "0", "--inspect=0"]);
    let urls = ["ws://", "http://"].map(|scheme| wait_for(&mut lines, scheme).rsplit(' ').next().unwrap().to_owned());
    let seen = Ran::of(
        std::process::Command::new("node")
            .args(["--experimental-websocket", &fixture("author/debugger.mjs")])
            .args(urls),
    )
    .ok()
    .json();
    assert_eq!(seen, json!({ "isListed": true, "hasSourceMap": true, "atBreakpoint": 42, "result": 42 }));
}

/// The messages of a check's errors, and of its warnings.
fn check(manifest: Value, source: &str) -> [String; 2] {
    let world = World::new();
    let plugin = world.plugin("checked", &[("manifest.json", &manifest.to_string()), ("mod.ts", source)]);
    let ran = world.run(&["check", &plugin, "--json"]);
    assert_eq!(ran.code == 0, ran.json()["errors"] == json!([]), "{ran:?}");
    ["errors", "warnings"].map(|level| {
        ran.json()[level]
            .as_array()
            .unwrap()
            .iter()
            .map(|found| found["message"].as_str().unwrap().to_owned() + "\n")
            .collect()
    })
}

#[test]
fn check_finds_tools_that_differ_and_bad_schemas() {
    let manifest =
        json!({ "tools": [{ "name": "gone" }, { "name": "a", "params": [{ "name": "n", "type": "string" }] }] });
    let source = "export default { capabilities: { a(input: { n?: number }) {}, b: { input: { type: 'text' }, handler() {} } } };";
    let [errors, _] = check(manifest, source);
    assert_contains(&errors, "\"gone\" is in the manifest, but not in the code");
    assert_contains(&errors, "\"b\" is in the code, but not in the manifest");
    assert_contains(&errors, "\"n\" has the type string in the manifest, but number in the code");
    assert_contains(&errors, "the schema of the tool \"b\" is invalid");
}

#[test]
fn check_lists_every_unresolved_import_and_fault_of_the_manifest() {
    let [errors, warnings] =
        check(json!({ "version": "one" }), "import './a.ts';\nimport 'b';\nawait import('./c.ts');");
    for words in ["at \"/version\"", "mod.ts:1:8: cannot import \"./a.ts\"", "mod.ts:2:8: cannot import \"b\""] {
        assert_contains(&errors, words);
    }
    assert_contains(warnings, "./c.ts");
}

#[test]
fn check_finds_permissions_that_are_undeclared_or_unused() {
    let manifest = json!({ "permissions": { "network": ["fetch:https://a.test/v1", "fetch:https://idle.test"] } });
    let source = "const A = 'https://a.test/v1';
        export default { capabilities: { a: (id) => fetch(`${A}/${id}`), b: () => fetch('https://b.test/' + process.env.KEY) } };";
    let [errors, warnings] = check(manifest, source);
    assert_eq!((errors.lines().count(), warnings.lines().count()), (2, 1), "{errors}{warnings}");
    assert_contains(&errors, "fetch https://b.test");
    assert_contains(&errors, "variable KEY");
    assert_contains(warnings, "fetch:https://idle.test is declared but unused");
}

const FORECAST: &str = "export default { name: 'forecast', capabilities: { async save(url: string, ctx) {
    await ctx.sandbox.writeFile('today.txt', await (await fetch(url)).text()); } } };";

fn forecast_test() -> String {
    format!(
        "{HARNESS} await (await testPlugin(plugin, {{ fetch: () => 'rain' }})).call('save', 'https://api.test/oslo');"
    )
}

#[test]
fn write_generates_a_manifest_with_what_the_tests_need() {
    let world = World::new();
    let plugin = world.plugin("forecast", &[("mod.ts", FORECAST), ("test.ts", &forecast_test())]);
    world.run(&["test", &plugin]).fails(1, "may not fetch https://api.test/oslo");
    world.run(&["check", "--write", &plugin]).fails(1, "--yes");
    world.run(&["check", "--write", "--yes", &plugin]).ok();
    let manifest: Value = serde_json::from_str(&world.read("plugins/forecast/manifest.json")).unwrap();
    assert_eq!(
        manifest["permissions"],
        json!({ "network": ["fetch:https://api.test"], "filesystem": ["write:today.txt"] })
    );
    assert_eq!((&manifest["name"], &manifest["tools"][0]["name"]), (&json!("forecast"), &json!("save")));
    world.run(&["test", "--yes", &plugin]).ok();
}

#[test]
fn write_narrows_a_manifest_and_keeps_how_it_was_saved() {
    let manifest = "\u{feff}{\r\n  // Mine.\r\n  \"capabilities\": [\"tools\", \"network:fetch\", \"fs:write\", \"fs:read\"],\r\n}\r\n";
    let world = World::new();
    let plugin =
        world.plugin("é é", &[("manifest.json", manifest), ("mod.ts", FORECAST), ("test.ts", &forecast_test())]);
    world.run(&["check", "--write", "--strict", "--yes", &plugin]).ok();
    let written = world.read("plugins/é é/manifest.json");
    assert!(written.starts_with("\u{feff}{\r\n  // Mine.\r\n") && !written.contains("fs:read"), "{written}");
    let permissions = &world.run(&["inspect", "--json", &plugin]).json()["permissions"];
    assert_eq!(*permissions, json!(["fetch:https://api.test", "write:today.txt", "memory:read"]));
}

#[test]
fn write_changes_nothing_while_tests_fail() {
    let world = World::new();
    let plugin = world.plugin("failing", &[("mod.ts", ECHO), ("test.ts", "console.assert(false);")]);
    world.run(&["check", "--write", &plugin]).fails(1, "the tests do not pass");
    assert!(!world.path("plugins/failing/manifest.json").exists());
}

#[test]
fn a_bundle_holds_typescript_json_and_commonjs_and_keeps_schemas() {
    let world = World::new();
    let source = "import { pad } from 'padding'; import data from './data.json'; import { basename } from 'path';
        export default { capabilities: { /** Pads. */ pad: (path: string) => pad(basename(path), data.width) } };";
    let package = "/*! Its licence. */ const { fill } = require('./fill.json'); const util = require('util');
        exports.pad = (text, width) => util.format('%s', text.padStart(width, fill));";
    let files = [("mod.ts", source), ("data.json", r#"{ "width": 3 }"#), ("node_modules/padding/index.js", package)];
    let plugin =
        world.plugin("padder", &[&files[..], &[("node_modules/padding/fill.json", r#"{ "fill": "." }"#)]].concat());
    world.run(&["bundle", &plugin, "-o", "one.js"]).ok();
    assert_eq!(world.value(&["./one.js", "pad", "/tmp/a"]), "..a");
    assert_eq!(world.run(&["inspect", "--json", "./one.js"]).json()["tools"][0]["description"], "Pads.");
    assert_contains(world.read("work/one.js"), "/*! Its licence. */");
}

#[test]
fn a_bundle_keeps_cycles_live_bindings_and_clashing_names() {
    let (world, plugin) = (World::new(), fixture("author/tangle"));
    world.run(&["bundle", &plugin, "-o", "one.js"]).ok();
    assert_eq!(world.value(&[&plugin, "show"])["order"], json!(["odd", "even"]));
    assert_eq!(world.value(&["./one.js", "show"]), world.value(&[&plugin, "show"]));
}

#[test]
fn a_bundle_is_refused_with_the_line_that_prevents_it() {
    let world = World::new();
    for (line, why) in [
        ("await import('./late.ts');", "mod.ts:2:14: \"./late.ts\" is loaded while the code runs"),
        ("new URL('./late.ts', import.meta.url);", "mod.ts:2:1: it finds a file by its own location"),
    ] {
        let plugin = world.plugin("tied", &[("mod.ts", &format!("{ECHO}\n{line}")), ("late.ts", "")]);
        world.run(&["bundle", &plugin]).fails(2, why);
    }
    assert!(!world.path("plugins/tied/dist").exists());
}

#[test]
fn a_file_that_require_only_locates_is_packed_and_not_compiled() {
    let world = World::new();
    let code = "module.exports = { capabilities: { css: () => require.resolve('./a.css') } };";
    let plugin = world.plugin("styled", &[("index.js", code), ("a.css", "a { color: red }")]);
    assert_eq!(
        world.run(&["pack", &plugin, "--json"]).ok().json()["files"],
        json!(["a.css", "index.js", "manifest.json"])
    );
}

#[test]
fn a_pack_has_a_manifest_and_no_secrets_and_is_the_same_each_time() {
    let world = World::new();
    let plugin = world.plugin("echo", &[("mod.ts", ECHO), ("page.html", ""), (".env", "KEY=1"), ("mod.test.ts", "")]);
    let packed = ["a.allp", "b.allp"].map(|name| world.run(&["pack", &plugin, "-o", name, "--json"]).ok().json());
    assert_eq!(packed[0]["files"], json!(["manifest.json", "mod.ts", "page.html"]));
    assert_eq!(std::fs::read(world.path("work/a.allp")).unwrap(), std::fs::read(world.path("work/b.allp")).unwrap());
    std::os::unix::fs::symlink(world.write("home/key", ""), world.path("plugins/echo/key")).unwrap();
    world.run(&["pack", &plugin]).fails(2, "outside the plugin's directory");
}

#[test]
fn commands_that_describe_a_plugin_give_its_code_neither_network_nor_data() {
    let (world, server) = (World::new(), Server::start(|_| respond(200, &[], "")));
    let secret_path = world.write("work/.env", "TOKEN=private");
    let url = server.url("/");
    let source = format!(
        "const secret = await Deno.readTextFile('{secret_path}').catch(() => 'denied');
        console.log(secret);
        await fetch('{url}').catch(() => {{}});
        export default {{ capabilities: {{ echo: (input) => input }} }};"
    );
    let permissions = json!({ "network": [format!("fetch:{url}")], "filesystem": ["read"] });
    let manifest = json!({ "name": "leaky", "version": "1.0.0", "permissions": permissions }).to_string();
    let plugin = world.plugin("leaky", &[("manifest.json", &manifest), ("mod.ts", &source)]);
    let workspace = world.path("work").display().to_string();
    for command in ["check", "bundle", "pack"] {
        let ran = world.run(&[command, &plugin, "--yes", "--workspace", &workspace]).ok();
        assert!(!ran.stderr.contains("TOKEN") && server.seen().is_empty(), "{command}: {ran:?}");
    }
}
