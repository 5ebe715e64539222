//! A store that commit b44a95a wrote opens with nothing lost. `fixtures/released-store/generate` shows its contents.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use walkdir::WalkDir;

use crate::http::Serving;
use crate::support::{PROGRAM, Ran, World, assert_contains, fixture};

const MEMORY_SEARCHES: [(&str, &str); 4] = [
    ("tea", "Ada prefers green tea"),
    ("绿茶", "我每天早上喝绿茶"),
    ("会議", "東京で会議があります"),
    ("회의", "서울에서 회의가 있습니다"),
];

fn copy_released_store() -> World {
    let (world, source) = (World::new(), fixture("released-store/store"));
    for entry in WalkDir::new(&source).into_iter().map(Result::unwrap).filter(|entry| entry.file_type().is_file()) {
        let relative_path = entry.path().strip_prefix(&source).unwrap();
        world.write(&format!("store/{}", relative_path.display()), fs::read(entry.path()).unwrap());
    }
    world
}

/// The state of `ledger`. Its last four changes are only in the journal.
fn get_released_state() -> Value {
    json!({ "balance": 42, "owner": { "name": "Åsa", "tags": ["会计", null] }, "entries": [1.5, -2] })
}

/// Asserts everything in the fixture, through commands that change nothing. `create_command` takes their arguments.
fn assert_store_contents(create_command: impl Fn(&[&str]) -> Command, expected_state: &Value) {
    let variables = [("LEDGER_REGION", "accepted"), ("LEDGER_OWNER", "denied"), ("LEDGER_EXTRA", "granted")];
    let run_json = |arguments: &[&str]| Ran::of(create_command(arguments).arg("--json").envs(variables)).ok().json();
    let call_ledger = |tool: &str| run_json(&["call", "ledger", tool])["value"].take();

    let installed = run_json(&["list"]);
    let summarize = |plugin: &Value| json!([plugin["name"], plugin["version"], plugin["enabled"]]);
    assert_eq!(
        installed.as_array().unwrap().iter().map(summarize).collect::<Value>(),
        json!([["dormant", "0.3.0", false], ["guard", "2.0.0", true], ["ledger", "1.2.0", true]])
    );
    assert_eq!(call_ledger("state"), *expected_state);
    assert_eq!(call_ledger("restore"), "saved");

    let mut settings = json!({ "currency": "EUR", "passcode": "dummy-passcode", "retry": { "count": 3 } });
    assert_eq!(call_ledger("settings"), settings);
    settings["passcode"] = "***".into();
    assert_eq!(run_json(&["config", "ledger"]), settings);

    assert_eq!(call_ledger("variables"), json!(["accepted", null, "granted"]));
    assert_eq!(run_json(&["permissions", "ledger"])["withheld"], json!([]));
    assert_eq!(run_json(&["permissions", "ledger", "--log"])[0]["access"], "read:/srv/plugins/denied.txt");

    for (query, text) in MEMORY_SEARCHES {
        assert_eq!(run_json(&["memory", "search", query])[0]["text"], text, "{query}");
    }
    assert_eq!(run_json(&["memory", "list", "--tag", "drinks"])[0]["text"], MEMORY_SEARCHES[0].1);
    assert_eq!(run_json(&["memory", "list", "--type", "episodic"])[0]["text"], MEMORY_SEARCHES[1].1);
    assert_eq!(run_json(&["call", "ledger", "search", "text=绿茶"])["value"], json!([MEMORY_SEARCHES[1].1]));
}

#[test]
fn the_store_opens_whole_before_and_after_further_writes() {
    let (world, mut state) = (copy_released_store(), get_released_state());
    assert_store_contents(|arguments| world.command(arguments), &state);

    world.value(&["ledger", "set", "key=balance", "value=43"]);
    world.value(&["ledger", "delete", "key=entries"]);
    state["balance"] = 43.into();
    state.as_object_mut().unwrap().remove("entries");
    world.run(&["config", "dormant", "mode=quiet"]).ok();
    world.run(&["permissions", "ledger", "--grant", "llm"]).ok();
    world.run(&["memory", "add", "大阪の天気は晴れ"]).ok();

    assert_store_contents(|arguments| world.command(arguments), &state);
    assert_eq!(world.run(&["config", "dormant", "mode"]).ok().stdout, "quiet\n");
    assert_contains(world.run(&["memory", "search", "天気"]).ok().stdout, "大阪の天気は晴れ");
    assert_eq!(world.run(&["memory", "list"]).ok().stdout.lines().count(), MEMORY_SEARCHES.len() + 1);
}

#[test]
fn a_reinstall_keeps_settings_state_and_decisions() {
    let world = copy_released_store();
    let [manifest, source] =
        ["manifest.json", "mod.ts"].map(|file| world.read(&format!("store/data/plugins/ledger/esm/{file}")));
    let source = source.replace("capabilities: {", "capabilities: { added: () => 'new code',");
    let plugin = world.plugin("ledger", &[("manifest.json", &manifest), ("mod.ts", &source)]);
    world.run(&["install", &plugin, "--yes"]).ok();
    assert_eq!(world.value(&["ledger", "added"]), "new code");
    assert_store_contents(|arguments| world.command(arguments), &get_released_state());
}

#[test]
fn a_server_keeps_the_guard_the_disabled_plugin_and_the_consent_of_the_install() {
    let world = copy_released_store();
    world.write("work/out/input.txt", "input");
    let server = Serving::start(&world, &[]);
    let call_ledger = |tool: &str, input: Value| server.post(&format!("/v1/plugins/ledger/call/{tool}"), input);
    assert_contains(call_ledger("delete", json!({ "key": "balance" })).body, "append only");
    assert_eq!(server.post("/v1/plugins/dormant/call/ping", json!({})).status, 404);
    assert_eq!(call_ledger("read", json!({ "path": "out/input.txt" })).json()["value"], "input");
    assert_eq!(call_ledger("write", json!({ "path": "out/output.txt", "text": "output" })).json()["ok"], true);
    assert_eq!(world.read("work/out/output.txt"), "output");

    world.run(&["enable", "dormant"]).ok();
    assert_eq!(world.value(&["dormant", "ping"]), "pong");
}

#[test]
fn a_read_only_copy_serves_reads_and_refuses_writes() {
    let world = copy_released_store();
    // A read-only mount also stops root, which file modes do not.
    let create_command = |arguments: &[&str]| {
        let script = r#"mount --bind -o ro "$PLUGCELL_HOME" "$PLUGCELL_HOME" && exec "$@""#;
        let mut command = Command::new("unshare");
        command.args(["-rm", "sh", "-c", script, "sh", PROGRAM]).args(arguments).current_dir(world.path("work"));
        command.env("PLUGCELL_HOME", world.path("store")).env("HOME", world.path("home"));
        command.env("TMPDIR", world.path("temp"));
        command
    };
    let refused = Ran::of(&mut create_command(&["call", "--json", "ledger", "set", "key=balance", "value=0"]));
    assert_eq!(refused.json()["error"]["code"], "storage", "{refused:?}");
    assert_store_contents(create_command, &get_released_state());
}
