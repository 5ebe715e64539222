//! Consent: changing the user's data needs it, and so does the network together with private data.

use serde_json::{Value, json};

use crate::support::{Server, World, assert_contains, fixture, respond};

const READ_FILE: &str = "return await Deno.readTextFile('notes.txt')";
const READ_MEMORY: &str = "return (await ctx.memory.recent())[0].text";
const FETCH: &str = "return await (await fetch(ctx.config.endpoint)).text()";

/// A workspace and an agent memory that both contain `private`, and a server that responds with `response`.
struct Scenario {
    world: World,
    server: Server,
}

impl Scenario {
    fn new() -> Self {
        let world = World::new();
        world.write("work/notes.txt", "private");
        world.run(&["memory", "add", "private"]).ok();
        Self { world, server: Server::start(|_| respond(200, &[], "response")) }
    }

    /// Runs `code` in a probe. A plugin that has the public network may use the `endpoint` setting's
    /// origin, so the loopback server shows whether it has.
    fn run_code(&self, probe: &str, code: &str, flags: &[&str]) -> Value {
        let setting = format!("endpoint={}", self.server.url("/"));
        self.world.call(&[&[probe, "run", code, "--config", &setting], flags].concat())
    }
}

#[track_caller]
fn assert_value(report: Value, expected: &str) {
    assert_eq!(report["value"], expected, "{report}");
}

#[track_caller]
fn assert_denied(report: Value) {
    assert_eq!(report["error"]["code"], "permission_denied", "{report}");
}

/// Asserts a denial whose help line offers `--yes` and `flag`.
#[track_caller]
fn assert_needs_consent(report: Value, flag: &str) {
    let help = report["error"]["help"].as_str().unwrap_or_else(|| panic!("no help line: {report}"));
    assert_contains(help, &format!("it needs your consent: accept with --yes, or pass {flag}"));
    assert_denied(report);
}

#[test]
fn writing_the_workspace_needs_consent_in_every_run() {
    for (request, consent) in [("write", "--yes"), ("write", "--allow-write"), ("write:out", "--allow-write=out")] {
        let world = World::new();
        world.write("work/out/report.txt", "original");
        let probe = world.probe("p", json!({ "filesystem": [request] }));
        let write = "await Deno.writeTextFile('out/report.txt', 'changed')";
        for code in [write, "fs.appendFileSync('out/report.txt', '!')", "await Deno.remove('out/report.txt')"] {
            assert_needs_consent(world.call(&[&probe, "run", code]), "--allow-write=");
            assert_eq!(world.read("work/out/report.txt"), "original", "{request}: {code}");
        }
        world.value(&[&probe, "run", write, consent]);
        assert_eq!(world.read("work/out/report.txt"), "changed", "{consent}");
        assert_denied(world.call(&[&probe, "run", write]));
    }
}

#[test]
fn the_system_temp_directory_needs_consent_and_the_plugins_own_does_not() {
    let world = World::new();
    let (directory, path) = (world.path("temp").display().to_string(), world.write("temp/draft", "original"));
    for (access, code) in
        [("read", format!("fs.readFileSync({path:?})")), ("write", format!("fs.writeFileSync({path:?}, 'changed')"))]
    {
        let probe = world.probe(access, json!({ "filesystem": [format!("{access}:{directory}")] }));
        assert_needs_consent(world.call(&[&probe, "run", &code]), &format!("--allow-{access}={path}"));
        assert_eq!(world.read("temp/draft"), "original");
        world.value(&[&probe, "run", &code, "--yes"]);
    }
    assert_eq!(world.read("temp/draft"), "changed");
    let code = "const path = await Deno.makeTempFile(); fs.writeFileSync(path, 'own'); return Deno.readTextFile(path)";
    assert_eq!(world.value(&[&world.probe("p", json!({})), "run", code]), "own");
}

#[test]
fn a_memory_write_is_refused_with_the_help_line_until_it_is_accepted() {
    for consent in ["--yes", "--allow=memory:write"] {
        let (world, notes) = (World::new(), fixture("timps/notes.ts"));
        let count_entries = || world.run(&["memory", "list", "--json"]).ok().json().as_array().unwrap().len();
        let record_episode = ["call", &notes, "did", "summary=deployed", "ts=2026-01-02T03:04:05Z"];
        world.run(&record_episode).fails(1, "it needs your consent: accept with --yes, or pass --allow=memory:write");
        assert_eq!(count_entries(), 0);
        world.run(&[&record_episode[..], &[consent]].concat()).ok();
        assert_eq!(count_entries(), 1);
    }
}

#[test]
fn the_network_or_private_data_alone_needs_no_flag() {
    let scenario = Scenario::new();
    let reader = scenario.world.probe("reader", json!({ "filesystem": ["read"] }));
    assert_value(scenario.run_code(&reader, READ_FILE, &[]), "private");
    assert_value(scenario.run_code(&reader, READ_MEMORY, &[]), "private");
    assert_denied(scenario.run_code(&reader, FETCH, &[]));

    let client = scenario.world.probe("client", json!({ "network": true }));
    assert_value(scenario.run_code(&client, FETCH, &[]), "response");
    for plugin in [reader, client] {
        let ran = scenario.world.run(&["call", &plugin, "echo", "text"]).ok();
        assert!(!ran.stderr.contains("withheld"), "{ran:?}");
    }
}

#[test]
fn a_plugin_that_declares_both_keeps_the_network_and_is_refused_the_data() {
    let (network, read) = (json!({ "network": true }), json!({ "filesystem": ["read"] }));
    let both = json!({ "network": true, "filesystem": ["read:notes.txt"] });
    for (mut manifest, in_code) in [
        (json!({ "permissions": both }), json!({})),
        (json!({ "capabilities": ["network:fetch", "fs:read"] }), json!({})),
        (json!({}), both.clone()),
        (json!({ "permissions": network }), read.clone()),
        (json!({ "permissions": read }), network.clone()),
    ] {
        let scenario = Scenario::new();
        manifest["name"] = "p".into();
        let source = format!(
            "const AsyncFunction = (async () => {{}}).constructor;
            const run = (code, ctx) => AsyncFunction('ctx', code)(ctx);
            export default {{ permissions: {in_code}, capabilities: {{ run }} }};"
        );
        let plugin = scenario.world.plugin("p", &[("manifest.json", &manifest.to_string()), ("mod.ts", &source)]);
        // With the read in its manifest, its top-level code has had the data before it asks for the network.
        if manifest["permissions"] == read {
            assert_denied(scenario.run_code(&plugin, FETCH, &[]));
        } else {
            assert_needs_consent(scenario.run_code(&plugin, READ_FILE, &[]), "--allow-read=");
            assert_value(scenario.run_code(&plugin, FETCH, &[]), "response");
        }
        let upload = "const body = await Deno.readTextFile('notes.txt');
            return await (await fetch(ctx.config.endpoint, { method: 'POST', body })).text()";
        assert_value(scenario.run_code(&plugin, upload, &["--yes"]), "response");
        assert_eq!(scenario.server.seen().last().unwrap().body, "private");
    }
}

#[test]
fn declared_and_implied_memory_reads_need_consent_beside_the_network() {
    let scenario = Scenario::new();
    for (name, services) in [("implied", json!([])), ("declared", json!(["memory:read"]))] {
        let probe = scenario.world.probe(name, json!({ "network": true, "services": services }));
        assert_needs_consent(scenario.run_code(&probe, READ_MEMORY, &[]), "--allow=memory:read");
        for consent in ["--yes", "--allow=memory:read"] {
            assert_value(scenario.run_code(&probe, READ_MEMORY, &[consent]), "private");
        }
    }
}

#[test]
fn flags_count_as_one_half_of_the_pair() {
    let scenario = Scenario::new();
    let reader = scenario.world.probe("reader", json!({ "filesystem": ["read"] }));
    assert_needs_consent(scenario.run_code(&reader, READ_FILE, &["--allow-net"]), "--allow-read=");
    assert_value(scenario.run_code(&reader, READ_FILE, &["--allow-net", "--allow-read"]), "private");

    let both = scenario.world.probe("both", json!({ "network": true, "filesystem": ["read"] }));
    assert_value(scenario.run_code(&both, READ_FILE, &["--deny-net"]), "private");
}

#[test]
fn a_plugin_that_has_read_data_is_refused_the_network_in_later_runs() {
    for (permissions, read) in [(json!({ "filesystem": ["read"] }), READ_FILE), (json!({}), READ_MEMORY)] {
        let scenario = Scenario::new();
        assert_value(scenario.run_code(&scenario.world.probe("p", permissions), read, &[]), "private");

        let probe = scenario.world.probe("p", json!({ "network": true }));
        assert_denied(scenario.run_code(&probe, FETCH, &[]));
        assert!(scenario.server.seen().is_empty(), "{read}");
        let stderr = scenario.world.run(&["call", &probe, "echo", "text"]).ok().stderr;
        assert_contains(stderr, "withheld: it asks to use any public address; accept with --yes, or pass --allow-net");
        assert_value(scenario.run_code(&probe, FETCH, &["--yes"]), "response");
        assert_denied(scenario.run_code(&probe, FETCH, &[]));
    }
}

#[test]
fn a_plugin_that_has_had_the_network_is_refused_data_in_later_runs() {
    let scenario = Scenario::new();
    let probe = scenario.world.probe("p", json!({}));
    // An implied memory read that is never used does not count.
    assert_value(scenario.run_code(&probe, "return 'no access'", &[]), "no access");
    scenario.world.probe("p", json!({ "network": true }));
    assert_value(scenario.run_code(&probe, FETCH, &[]), "response");

    scenario.world.probe("p", json!({ "filesystem": ["read"] }));
    assert_needs_consent(scenario.run_code(&probe, READ_FILE, &[]), "--allow-read=");
    assert_needs_consent(scenario.run_code(&probe, READ_MEMORY, &[]), "--allow=memory:read");
    assert_value(scenario.run_code(&probe, READ_FILE, &["--yes"]), "private");
    assert_denied(scenario.run_code(&probe, READ_FILE, &[]));
}

#[test]
fn inspect_and_update_check_give_neither_half_whatever_is_granted() {
    let Scenario { world, server } = Scenario::new();
    let url = server.url("/");
    let write_version = |version: &str| {
        let permissions = json!({ "network": [format!("fetch:{url}")], "filesystem": ["read"] });
        let manifest = json!({ "name": "p", "version": version, "permissions": permissions }).to_string();
        let source = format!(
            "async function access(ctx) {{
              console.log('file:', await Deno.readTextFile({path:?}).catch(() => 'denied'));
              if (ctx) console.log('memory:', await ctx.memory.recent().then(([{{ text }}]) => text, () => 'denied'));
              await fetch({url:?}).catch(() => {{}});
            }}
            await access();
            export default {{ onLoad: access, capabilities: {{ version: () => {version:?} }} }};",
            path = world.path("work/notes.txt"),
        );
        world.plugin("p", &[("manifest.json", &manifest), ("mod.ts", &source)])
    };
    let plugin = write_version("1.0.0");
    world.run(&["install", &plugin, "--yes"]).ok();
    let stderr = world.run(&["call", &plugin, "version", "--yes"]).ok().stderr;
    assert_contains(&stderr, "file: private");
    assert_contains(&stderr, "memory: private");
    let request_count = server.seen().len();
    assert!(request_count > 0);

    write_version("1.1.0");
    let allow_net = format!("--allow-net={url}");
    for arguments in [
        &["inspect", &plugin][..],
        &["inspect", &plugin, "--yes"],
        &["inspect", &plugin, "--allow-read", "--allow=memory", &allow_net],
        &["inspect", "p"],
        &["update", "p", "--check", "--yes"],
    ] {
        let ran = world.run(arguments).ok();
        assert!(!ran.stderr.contains(": private"), "{arguments:?}: {ran:?}");
        assert_eq!(server.seen().len(), request_count, "{arguments:?}");
    }
}

#[test]
fn denying_a_nested_path_leaves_the_rest_of_an_accepted_workspace_usable() {
    let world = World::new();
    world.write("work/app/keys/signing.pem", "key");
    world.write("work/app/main.ts", "code");
    let probe = world.probe("p", json!({ "filesystem": ["read", "write"] }));
    let run_code =
        |code: &str| world.call(&[&probe, "run", code, "--yes", "--deny-read=app/keys", "--deny-write=app/main.ts"]);
    let code = "for (const path of ['top.txt', 'app/new.txt']) await ctx.sandbox.writeFile(path, 'new');
        return [fs.readdirSync('.').sort(), fs.readdirSync('app').sort(), await ctx.sandbox.readFile('app/main.ts')]";
    let report = run_code(code);
    assert_eq!(report["value"], json!([["app", "top.txt"], ["keys", "main.ts", "new.txt"], "code"]), "{report}");
    for code in ["fs.readFileSync('app/keys/signing.pem')", "fs.writeFileSync('app/main.ts', '')"] {
        assert_denied(run_code(code));
    }
    assert_eq!(world.read("work/app/main.ts"), "code");
}
