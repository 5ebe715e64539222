//! State and config: nothing acknowledged is lost, and nothing damaged is overwritten.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::fs::PermissionsExt;
use std::process::Stdio;

use plugcell::{ErrorCode, Limits};
use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains, eval, eval_fails};

const LIST: &str = "return ctx.state.list()";

fn read_snapshot(world: &World) -> Value {
    std::fs::read_to_string(world.stored("p+").join("state.json")).unwrap().parse().unwrap()
}

#[test]
fn parallel_and_unawaited_writes_all_land_in_order() {
    let world = World::new();
    let code = "await Promise.all([1, 2, 3].map((n) => ctx.state.set(`k${n}`, { n })));
        for (let i = 0; i <= 5000; i++) ctx.state.set('last', i);
        ctx.state.delete('k2'); ctx.state.set('nothing', null)";
    world.value(&[&world.probe("p", json!({})), "run", code]);
    assert_eq!(read_snapshot(&world), json!({ "k1": { "n": 1 }, "k3": { "n": 3 }, "last": 5000, "nothing": null }));
}

#[test]
fn an_awaited_write_survives_a_kill_of_the_host() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let code = "for (let n = 1; ; n++) { await ctx.state.set('n', [n, 'x'.repeat(20000)]); console.log(n) }";
    let mut host = world.command(&["call", &probe, "run", code]).stderr(Stdio::piped()).spawn().unwrap();
    let acknowledged = BufReader::new(host.stderr.take().unwrap()).lines().nth(150).unwrap().unwrap();
    host.kill().and_then(|()| host.wait()).unwrap();
    assert!(world.value(&[&probe, "run", "return ctx.state.get('n')[0]"]).as_u64() >= acknowledged.parse().ok());
}

#[test]
fn a_torn_last_write_is_dropped_and_the_rest_kept() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    world.value(&[&probe, "run", "await ctx.state.set('a', 1)"]);
    let mut journal = std::fs::File::options().append(true).open(world.stored("p+").join("state.journal")).unwrap();
    journal.write_all(b"[\"b\",2]\n[\"c\",\"cut sh").unwrap();
    world.value(&[&probe, "run", "await ctx.state.set('d', 4)"]);
    assert_eq!(read_snapshot(&world), json!({ "a": 1, "b": 2, "d": 4 }));
}

#[test]
fn two_hosts_that_share_a_store_lose_nothing() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let write = |who| {
        format!(
            "for (let i = 0; i < 300; i++) await ctx.state.set('{who}' + i, 'x'.repeat(9000)); for (let i = 0; i < 10; i++) await ctx.config.set('{who}' + i, i)"
        )
    };
    std::thread::scope(|scope| {
        for code in ["a", "b"].map(write) {
            let (world, probe) = (&world, &probe);
            scope.spawn(move || world.value(&[probe, "run", &code]));
        }
    });
    assert_eq!(read_snapshot(&world).as_object().unwrap().len(), 600);
    assert_eq!(world.value(&[&probe, "run", "return Object.keys(ctx.config).length"]), 20);
}

#[test]
fn a_damaged_file_is_reported_and_not_modified_while_other_plugins_work() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    world.value(&[&probe, "run", "await ctx.state.set('a', 1)"]);
    for (file, damage) in [("state.json", "{\"a\": 1,,"), ("state.journal", "{\"plugcellState\":2}\n")] {
        let path = world.stored("p+").join(file);
        let original = std::fs::read(&path).unwrap();
        std::fs::write(&path, damage).unwrap();
        world.run(&["call", &probe, "run", LIST]).fails(2, &format!("{file}: the file is damaged"));
        world.value(&[&world.probe("other", json!({})), "run", "await ctx.state.set('a', 1)"]);
        assert_eq!(std::fs::read_to_string(&path).unwrap(), damage);
        std::fs::write(&path, original).unwrap();
    }
}

#[test]
fn a_write_that_the_disk_refuses_rejects_and_loses_nothing() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let code = "await ctx.state.set('small', 1);
        const error = await ctx.state.set('large', 'x'.repeat(1e6)).catch((e) => e.code);
        await ctx.state.set('after', 2); return [error, ctx.state.get('large')]";
    // Past this size limit a write fails part of the way, as on a full disk.
    let mut limited = std::process::Command::new("sh");
    limited.args([
        "-c",
        "trap '' XFSZ; ulimit -f 200; exec \"$@\"",
        "sh",
        crate::support::PROGRAM,
        "call",
        &probe,
        "run",
        code,
    ]);
    assert_eq!(Ran::of(limited.env("PLUGCELL_HOME", world.path("store"))).ok().json(), json!(["storage", null]));
    assert_eq!(read_snapshot(&world), json!({ "small": 1, "after": 2 }));
}

#[tokio::test]
async fn a_write_appends_to_the_journal_and_leaves_a_large_state_alone() {
    let world = World::new();
    let probe = world.host().await.load(world.probe("p", json!({}))).await.unwrap();
    eval(&probe, "await ctx.state.set('large', 'x'.repeat(5e6))").await;
    let file = |name| {
        std::fs::metadata(world.stored("p+").join(name)).map(|file| (file.len(), file.modified().unwrap())).unwrap()
    };
    let before = file("state.json");
    eval(&probe, "for (let i = 0; i < 100; i++) await ctx.state.set('n', i)").await;
    assert!(file("state.json") == before && file("state.journal").0 <= 16 << 10);
}

#[tokio::test]
async fn state_past_its_limit_is_refused_and_survives_crashes_and_reloads() {
    let (world, mut limits) = (World::new(), Limits::default());
    limits.state_size = 1000;
    let probe = world.host().await.load(world.probe("p", json!({}))).limits(limits).await.unwrap();
    eval(
        &probe,
        "for (let i = 0; i < 9; i++) await ctx.state.set('a', 'x'.repeat(600)); await ctx.state.set('a', 'kept')",
    )
    .await;
    eval_fails(&probe, "await ctx.state.set('a', 'x'.repeat(1000))", ErrorCode::LimitExceeded).await;
    eval_fails(&probe, "ctx.state.set('b', 'last write'); process.exit(1)", ErrorCode::Crashed).await;
    probe.reload().await.unwrap();
    assert_eq!(eval(&probe, LIST).await, json!({ "a": "kept", "b": "last write" }));
}

#[test]
fn writing_config_keeps_what_is_not_ours_and_is_private() {
    let world = World::new();
    let theirs = "\u{feff}{\r\n  // mine\r\n  \"agent\": { \"big\": 12345678901234567890123, },\r\n  \"plugins\": { \"other\": { \"apiKey\": \"k\" } }\r\n}\r\n";
    let path = world.write("store/config.json", theirs);
    let probe = world.probe("p", json!({}));
    world.value(&[&probe, "run", "await ctx.config.set('token', 'a \"quoted\"\\\\\\n\\u0001 one')"]);
    world.value(&[&probe, "run", r#"await ctx.config.set('\\":1}}', 1); await ctx.config.set('\\":1}}', 2)"#]);
    assert_contains(world.read("store/config.json"), theirs.split("\"plugins\"").next().unwrap());
    assert_eq!(
        world.value(&[&probe, "run", "return ctx.config.get()"]),
        json!({ "token": "a \"quoted\"\\\n\u{1} one", "\\\":1}}": 2 })
    );
    assert_eq!(std::fs::metadata(path).unwrap().permissions().mode() & 0o777, 0o600);
}

#[test]
fn a_plugin_cannot_take_anothers_settings_by_taking_its_name() {
    let world = World::new();
    world.write("store/config.json", r#"{ "plugins": { "p": { "apiKey": "secret" } } }"#);
    assert_eq!(world.value(&[&world.probe("p", json!({})), "run", "return ctx.config.get()"]), json!({}));
}

#[tokio::test]
async fn a_running_host_sees_the_writes_and_removals_of_other_processes() {
    let world = World::new();
    let path = world.probe("p", json!({}));
    let probe = world.host().await.load(path.clone()).await.unwrap();
    let append = |item: u32| format!("await ctx.state.set('list', [...(ctx.state.get('list') ?? []), {item}])");
    world.value(&[&path, "run", &append(1)]);
    eval(&probe, &format!("{}; await ctx.state.set('removed', 1)", append(2))).await;
    world.value(&[&path, "run", &format!("{}; await ctx.state.delete('removed')", append(3))]);
    eval(&probe, &append(4)).await;
    assert_eq!(eval(&probe, LIST).await, json!({ "list": [1, 2, 3, 4] }));
}

#[test]
fn concurrent_increments_that_retry_on_conflict_are_all_counted() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let code = "for (let count = 0; count < 100; ) {
        try { await ctx.state.set('n', (ctx.state.get('n') ?? 0) + 1); count++ }
        catch (error) { if (error.code !== 'unavailable') throw error }
    }";
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| world.value(&[&probe, "run", code]));
        }
    });
    assert_eq!(world.value(&[&probe, "run", LIST]), json!({ "n": 300 }));
}

#[test]
fn a_refused_write_is_never_readable_afterwards() {
    let world = World::new();
    let code = "const large = 'x'.repeat(9000), results = [];
        for (const values of [[large, large], ['new', large], [large, 'new', large]]) {
            await ctx.state.set('k', 'old');
            await Promise.allSettled(values.map((value) => ctx.state.set('k', value)));
            results.push(ctx.state.get('k').slice(0, 3));
        }
        await Promise.allSettled([ctx.state.set('absent', large), ctx.state.set('absent', large)]);
        return [results, Object.keys(ctx.state.list())]";
    let value = world.value(&[&world.probe("p", json!({})), "run", code, "--max-state", "4KB"]);
    assert_eq!(value, json!([["old", "new", "new"], ["k"]]));
}

#[test]
fn state_deeper_than_the_nesting_limit_loads() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    world.value(&[&probe, "run", "await ctx.state.set('a', 1)"]);
    let deep = format!("{{\"deep\":{}{}}}", "[".repeat(500), "]".repeat(500));
    std::fs::write(world.stored("p+").join("state.json"), deep).unwrap();
    assert_eq!(world.value(&[&probe, "run", "await ctx.state.set('b', 2); return ctx.state.get('deep').length"]), 1);
}

#[test]
fn a_failed_compaction_fails_no_call_and_loses_nothing() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    world.value(&[&probe, "run", "await ctx.state.set('large', 'x'.repeat(1e6))"]);
    // The file size limit admits the journal, but not a new snapshot.
    let mut limited = std::process::Command::new("sh");
    limited.args(["-c", "trap '' XFSZ; ulimit -f 200; exec \"$@\"", "sh", crate::support::PROGRAM, "call", &probe]);
    limited.args(["run", "await ctx.state.set('small', 1); return 7"]).env("PLUGCELL_HOME", world.path("store"));
    assert_eq!(Ran::of(&mut limited).ok().json(), 7);
    let code = "return [ctx.state.get('small'), ctx.state.get('large').length]";
    assert_eq!(world.value(&[&probe, "run", code]), json!([1, 1_000_000]));
}

#[test]
fn loading_state_needs_only_a_shared_lock() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    world.value(&[&probe, "run", "await ctx.state.set('a', 1)"]);
    let journal = std::fs::File::open(world.stored("p+").join("state.journal")).unwrap();
    journal.lock_shared().unwrap();
    assert_eq!(world.value(&[&probe, "run", LIST]), json!({ "a": 1 }));
}

#[tokio::test]
async fn the_temp_directory_is_emptied_when_its_last_user_stops() {
    let world = World::new();
    let path = world.probe("p", json!({}));
    let code = "const directory = await Deno.makeTempDir();
        fs.writeFileSync(`${directory}/file`, 'x'); fs.chmodSync(directory, 0o555); return directory";
    let exists = |path: &Value| std::path::Path::new(path.as_str().unwrap()).exists();
    assert!(!exists(&world.value(&[&path, "run", code])));

    let host = world.host().await;
    let probe = host.load(path.clone()).await.unwrap();
    let in_use = eval(&probe, code).await;
    world.value(&[&path, "run", "return 1"]);
    assert!(exists(&in_use));
}
