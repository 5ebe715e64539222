//! Time, memory and crashes: each fault ends at its own plugin, and a neighbour keeps answering.

use std::collections::HashSet;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plugcell::ErrorCode::{self, Crashed, OutOfMemory, Timeout};
use plugcell::{Error, Host, Limits, Plugin};
use serde_json::json;

use crate::support::{World, assert_contains, eval, eval_fails, is_alive, wait_until};

const SHORT: Duration = Duration::from_millis(300);

/// A plugin that may run programs, and its neighbour.
struct Pair {
    world: World,
    host: Host,
    suspect: Plugin,
    neighbour: Plugin,
}

impl Pair {
    async fn new(adjust: impl FnOnce(&mut Limits)) -> Self {
        let (world, mut limits) = (World::new(), Limits::default());
        adjust(&mut limits);
        let host = world.host().await;
        let suspect =
            host.load(world.probe("suspect", json!({ "run": ["*"] }))).accept_all().limits(limits).await.unwrap();
        let neighbour = host.load(world.probe("neighbour", json!({}))).await.unwrap();
        Self { world, host, suspect, neighbour }
    }

    /// Runs code that must fail so, while the neighbour is called. Afterwards both answer.
    async fn survives(&self, code: &str, kind: ErrorCode) -> Error {
        let (error, _) = tokio::join!(eval_fails(&self.suspect, code, kind), eval(&self.neighbour, "await sleep(20)"));
        let again = self.suspect.call("echo", 1).timeout(Duration::from_secs(20)).await;
        assert_eq!((again.unwrap().value, eval(&self.neighbour, "return 2").await), (json!(1), json!(2)));
        assert_eq!(self.neighbour.status().restarts, 0);
        error
    }
}

fn kill_now(pid: u32) {
    kill(Pid::from_raw(pid as i32), Signal::SIGKILL).unwrap();
}

#[tokio::test]
async fn endless_loops_time_out_and_the_next_call_has_a_new_cell() {
    let pair = Pair::new(|limits| limits.call_timeout = SHORT).await;
    let loops =
        ["for (;;);", "for (;;) await 0;", "/(a+)+$/.test('a'.repeat(60) + 'b')", "await new Promise(() => {})"];
    for (restarts, code) in (1..).zip(loops) {
        assert_contains(
            pair.survives(code, Timeout).await.to_string(),
            "plugin \"suspect\" did not finish \"run\" within 300ms",
        );
        assert_eq!(pair.suspect.status().restarts, restarts);
    }
}

#[tokio::test]
async fn a_blocked_subprocess_ends_with_its_cell_even_if_it_detached() {
    let pair = Pair::new(|limits| limits.call_timeout = Duration::from_secs(2)).await;
    pair.survives("sh('setsid sleep 600 & echo $! > pid; wait')", Timeout).await;
    wait_until("the subprocess ended", || !is_alive(pair.world.read("work/pid").trim())).await;
}

#[tokio::test]
async fn loading_that_never_ends_has_a_deadline_that_names_the_plugin() {
    let (world, mut limits) = (World::new(), Limits::default());
    limits.load_timeout = SHORT;
    let host = world.host().await;
    let neighbour = host.load(world.probe("neighbour", json!({}))).await.unwrap();
    for source in ["for (;;); export const tools = [];", "export const onLoad = () => new Promise(() => {});"] {
        let error = host.load(world.write("plugins/stuck.ts", source)).limits(limits.clone()).await.unwrap_err();
        assert_eq!(error.code, Timeout);
        assert_contains(&error.message, "plugin \"stuck\"");
    }
    let never = world.write("plugins/never.ts", "await new Promise(() => {}); export const tools = [];");
    host.load(never).limits(limits).await.unwrap_err();
    assert_eq!(eval(&neighbour, "return 1").await, 1);
}

#[tokio::test]
async fn a_call_that_heeds_its_signal_keeps_its_cell() {
    let pair = Pair::new(|_| {}).await;
    let heed = "await new Promise((done) => ctx.abortSignal.addEventListener('abort', done)); (globalThis.seen ??= []).push(ctx.abortSignal.reason.name)";
    assert_eq!(pair.suspect.call("run", heed).timeout(SHORT).await.unwrap_err().code, Timeout);
    tokio::time::timeout(SHORT, pair.suspect.call("run", heed)).await.unwrap_err();
    assert_eq!(eval(&pair.suspect, "return seen").await, json!(["TimeoutError", "AbortError"]));
}

#[tokio::test]
async fn calls_overlap_up_to_their_limit_and_the_rest_wait() {
    let pair = Pair::new(|limits| limits.calls_in_flight = 3).await;
    let code = "globalThis.now = (globalThis.now ?? 0) + 1; await sleep(50); return now--";
    let seen = join_all((0..9).map(|_| eval(&pair.suspect, code))).await;
    assert_eq!(seen.iter().filter_map(|count| count.as_u64()).max(), Some(3));
}

#[tokio::test]
async fn memory_of_every_kind_runs_out_for_that_plugin_alone() {
    let pair = Pair::new(|limits| limits.memory = 48 << 20).await;
    for code in [
        "for (const kept = []; ; ) kept.push({ n: kept.length })",
        "return new Array(3e7).fill(0.5).length",
        "return 'ab'.repeat(2e8).toUpperCase().length",
        "for (const kept = []; ; ) kept.push(new Uint8Array(8e6).fill(1))",
        "for (const memory = new WebAssembly.Memory({ initial: 1 }); ; ) memory.grow(100)",
        "globalThis.kept = new Uint8Array(60e6); await sleep(200)",
        "for (const kept = []; ; ) kept.push(new Blob([new Uint8Array(8e6)]))",
    ] {
        pair.survives(code, OutOfMemory).await;
    }
}

#[tokio::test]
async fn garbage_far_beyond_the_limit_is_no_fault() {
    let pair = Pair::new(|limits| limits.memory = 64 << 20).await;
    let code = "let kept; for (let i = 0; i < 60; i++) kept = [new Uint8Array(8e6).fill(1), Array.from({ length: 1e5 }, (_, n) => ({ n }))]; return kept.length";
    assert_eq!(eval(&pair.suspect, code).await, 2);
}

#[tokio::test]
async fn errors_with_no_caller_are_logged_and_the_plugin_keeps_serving() {
    let pair = Pair::new(|_| {}).await;
    eval(&pair.suspect, "Promise.reject(new Error('one')); setTimeout(() => { throw new Error('two') }); process.nextTick(() => { throw new Error('three') }); await sleep(50)").await;
    for words in ["[suspect] unhandled rejection: Error: one", "[suspect] uncaught error: Error: two", "three"] {
        assert_contains(pair.world.logs(), words);
    }
    assert_eq!((eval(&pair.suspect, "await sleep(1); return 1").await, pair.suspect.status().restarts), (json!(1), 0));
}

#[tokio::test]
async fn a_cell_that_ends_fails_its_calls_with_the_true_cause_and_none_is_retried() {
    let pair = Pair::new(|_| {}).await;
    for (code, cause) in [
        ("process.exit(3)", "exited with code 3"),
        ("Deno.exit(0)", "exited with code 0"),
        ("process.abort()", "SIGABRT"),
    ] {
        assert_contains(pair.survives(&format!("sh('echo >> runs'); {code}"), Crashed).await.to_string(), cause);
    }
    assert_eq!(pair.world.read("work/runs"), "\n\n\n");
    pair.survives("process.kill(process.ppid, 'SIGKILL')", ErrorCode::PluginError).await;
}

#[tokio::test]
async fn malformed_and_flooding_messages_end_that_cell() {
    let pair = Pair::new(|limits| limits.message_size = 1 << 16).await;
    let wire = "const wire = await load('plugcell:///runtime/wire.ts');";
    for (code, cause) in [
        ("wire.notify('unheard-of', 1)", "the unknown notice"),
        ("wire.notify('log', 5)", "a malformed message"),
        ("for (;;) ctx.onProgress('x'.repeat(1000))", "a flood of progress"),
        ("for (;;) ctx.log.debug('')", "a flood of messages"),
    ] {
        assert_contains(pair.survives(&format!("{wire} {code}; await sleep(20000)"), Crashed).await.to_string(), cause);
    }
}

#[tokio::test]
async fn logs_past_their_rate_are_dropped_with_one_warning() {
    let pair = Pair::new(|limits| limits.log_rate = 50).await;
    eval(&pair.suspect, "for (let i = 0; i < 500; i++) ctx.log.info('line')").await;
    assert!(pair.world.logs().matches("line").count() <= 100);
    assert_contains(pair.world.logs(), "over 50 log records in a second");
}

#[tokio::test]
async fn subprocesses_past_their_limit_do_not_start() {
    let pair = Pair::new(|limits| limits.subprocesses = 4).await;
    let code = "let started = 0; try { for (; started < 20; started++) new Deno.Command('sleep', { args: ['60'] }).spawn() } catch {} return started";
    assert_eq!(eval(&pair.suspect, code).await, 4);
}

#[tokio::test]
async fn a_dead_template_is_replaced() {
    let pair = Pair::new(|_| {}).await;
    let (template, child) = (
        pair.host.template_pid().unwrap(),
        eval(&pair.suspect, "return new Deno.Command('sleep', { args: ['600'] }).spawn().pid").await,
    );
    kill_now(template);
    wait_until("its cells ended", || !pair.neighbour.status().running && !is_alive(&child)).await;
    assert_eq!(eval(&pair.neighbour, "return 1").await, 1);
    assert_ne!(pair.host.template_pid(), Some(template));
}

#[tokio::test]
async fn nothing_survives_a_killed_host() {
    let world = World::new();
    let code = "console.log(process.pid, process.ppid, sh('setsid sleep 600 > /dev/null 2>&1 & echo $!')); for (;;);";
    let mut host = world
        .command(&["call", &world.probe("p", json!({})), "run", code, "--allow-run"])
        .stderr(Stdio::piped())
        .spawn()
        .unwrap();
    let line = BufReader::new(host.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    assert!(line.split(' ').count() == 3 && line.split(' ').all(is_alive), "{line}");
    host.kill().and_then(|()| host.wait()).unwrap();
    wait_until("all three ended", || !line.split(' ').any(is_alive)).await;
}

#[tokio::test]
async fn a_reload_takes_the_old_timers_with_it() {
    let pair = Pair::new(|_| {}).await;
    eval(&pair.suspect, "setInterval(() => {}, 1)").await;
    let old = pair.suspect.status().pid.unwrap();
    pair.suspect.reload().await.unwrap();
    wait_until("the old cell ended", || !is_alive(old)).await;
}

#[tokio::test]
async fn forks_share_no_randomness_identity_or_clock() {
    let world = World::new();
    let host = world.host().await;
    let code = "const node = await load('crypto'), vm = await load('vm'); await load('zod');
        const worker = () => new Promise((done) => { new Worker('data:text/javascript,postMessage(Math.random())', { type: 'module' }).onmessage = (e) => done(e.data) });
        const { pid, ppid } = await load('process');
        if (process.pid !== Deno.pid || pid !== Deno.pid || ppid !== Deno.ppid || Math.abs(performance.timeOrigin + performance.now() - Date.now()) > 1000) throw new Error('stale');
        return [Math.random(), await worker(), await worker(), vm.runInNewContext('Math.random()'), crypto.randomUUID(), node.randomUUID(), node.randomBytes(9),
            node.generateKeyPairSync('ed25519').publicKey.export({ format: 'jwk' }).x, Deno.makeTempDirSync().slice(-12), Deno.pid, performance.timeOrigin].map(String)";
    let mut seen = HashSet::new();
    for name in ["a", "b", "c", "d"] {
        // From the third on, the template has evaluated these too.
        let path = world.probe(name, json!({}));
        world.write(
            &format!("plugins/{name}/mod.ts"),
            format!(
                "import 'zod'; import 'node:crypto'; import '@deepseek-ai/dsh-tools'; {}",
                world.read(&format!("plugins/{name}/mod.ts"))
            ),
        );
        for value in eval(&host.load(path).await.unwrap(), code).await.as_array().unwrap() {
            assert!(seen.insert(value.to_string()), "{value} came twice");
        }
    }
}

#[tokio::test]
async fn v8s_own_tasks_run_in_forked_and_threaded_cells() {
    let world = World::new();
    let host = world.host().await;
    let code = "await WebAssembly.compile(new Uint8Array([0, 97, 115, 109, 1, 0, 0, 0]));
        return [await Atomics.waitAsync(new Int32Array(new SharedArrayBuffer(4)), 0, 0, 5).value, await Deno.stat('/etc').catch((e) => e.name)]";
    for load in [host.load(world.probe("forked", json!({}))), host.load(world.probe("threaded", json!({}))).threaded()]
    {
        assert_eq!(eval(&load.await.unwrap(), code).await, json!(["timed-out", "NotCapable"]));
    }
}

#[test]
fn the_time_zone_is_the_hosts_and_an_ignored_sigchld_is_not_inherited() {
    let world = World::new();
    let code = "return [new Date(0).getHours(), (await new Deno.Command('true').output()).code]";
    let call = world.command(&["call", &world.probe("p", json!({})), "run", code, "--allow-run"]);
    let mut wrapped = std::process::Command::new("env");
    wrapped.args(["--ignore-signal=CHLD", "TZ=Asia/Tokyo"]).arg(call.get_program()).args(call.get_args());
    wrapped.env("PLUGCELL_HOME", world.path("store")).current_dir(world.path("work"));
    assert_eq!(crate::support::Ran::of(&mut wrapped).ok().json(), json!([9, 0]));
}
