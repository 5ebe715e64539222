//! One caller's cancellation, deadline or overload costs no other caller, and every limit says how to raise it.

use std::process::Stdio;
use std::sync::Arc;
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plugcell::{Call, Error, ErrorCode, Host, Limits, Output, Plugin};
use serde_json::json;
use tokio::task::{JoinHandle, spawn_blocking};
use tokio::time::{sleep, timeout};

use crate::http::Serving;
use crate::support::{Server, World, assert_contains, eval, respond, wait_until};

const TEST_TIMEOUT: Duration = Duration::from_secs(20);
const SHORT_TIMEOUT: Duration = Duration::from_millis(300);
const HANG: &str = "await new Promise((resolve) => setTimeout(resolve, 1e7));";
/// Probe code that ignores its abort signal, and waits for the file `release` in its directory.
const WAIT_FOR_RELEASE: &str = "while (!fs.existsSync(`${ctx.pluginDir}/release`)) await sleep(10);";

/// A host whose own timeouts are far longer than [`TEST_TIMEOUT`], so that only a call's deadline can end a wait.
async fn build_host(world: &World, calls_in_flight: usize) -> Host {
    let (mut limits, long_timeout) = (Limits::default(), Duration::from_secs(600));
    (limits.call_timeout, limits.load_timeout, limits.hook_timeout) = (long_timeout, long_timeout, long_timeout);
    limits.calls_in_flight = calls_in_flight;
    world.builder().limits(limits).build().await.unwrap()
}

async fn load_probe(world: &World, host: &Host) -> Plugin {
    host.load(world.probe("p", json!({}))).await.unwrap()
}

/// Loads a dsh plugin whose listener of `event` runs `body` and then continues the call.
async fn load_hook(world: &World, host: &Host, event: &str, body: &str) {
    let source = format!(
        "export const inject = ['tools'];
        export function apply(ctx) {{
          ctx.on({event:?}, async (...parameters) => {{ {body} return await parameters.at(-1)(); }});
        }}"
    );
    host.load(world.write("plugins/hook.ts", source)).accept_all().await.unwrap();
}

/// Starts a call that returns `label` once it is released, and waits until it runs.
async fn start_blocked_call(world: &World, probe: &Plugin, label: &str) -> JoinHandle<plugcell::Result<Output>> {
    let code = format!(
        "ctx.abortSignal.onabort = () => ctx.log.info('{label} aborted');
        ctx.log.info('{label} started'); {WAIT_FOR_RELEASE} return '{label}'"
    );
    let task = tokio::spawn(probe.call("run", code).into_future());
    wait_for_log(world, &format!("{label} started")).await;
    task
}

async fn wait_for_log(world: &World, text: &str) {
    wait_until(text, || world.logs().contains(text)).await;
}

async fn expect_error(call: Call) -> Error {
    timeout(TEST_TIMEOUT, call).await.expect("the call outlived its deadline").unwrap_err()
}

#[tokio::test]
async fn cancelling_one_call_fails_no_other() {
    let check = async |event: Option<&str>| {
        let world = World::new();
        let host = build_host(&world, 8).await;
        if let Some(event) = event {
            load_hook(&world, &host, event, "").await;
        }
        let probe = load_probe(&world, &host).await;
        let kept = start_blocked_call(&world, &probe, "kept").await;
        start_blocked_call(&world, &probe, "cancelled").await.abort();
        wait_for_log(&world, "cancelled aborted").await;
        // Longer than the grace period of a call that ignores its signal.
        sleep(Duration::from_secs(1)).await;
        assert_eq!(eval(&probe, "return 'later'").await, "later");
        world.write("plugins/p/release", "");
        assert_eq!(kept.await.unwrap().unwrap().value, "kept", "{event:?}");
        assert!(!world.logs().contains("kept aborted"), "{event:?}");
    };
    join_all([check(None), check(Some("tools/execute"))]).await;
}

#[tokio::test]
async fn cancelling_a_call_inside_a_gate_fails_no_other_call_in_that_gate() {
    let world = World::new();
    let host = build_host(&world, 8).await;
    let gate = "export const tools = [];
        export async function preMiddleware(_, { label }, ctx) {
          ctx.log.info(`${label} entered`);
          while (!await Deno.stat(`${ctx.pluginDir}/release`).catch(() => false))
            await new Promise((resolve) => setTimeout(resolve, 10));
          return { allowed: true };
        }";
    let files = [("manifest.json", r#"{ "name": "gate" }"#), ("mod.ts", gate)];
    host.load(world.plugin("gate", &files)).accept_all().await.unwrap();
    let probe = load_probe(&world, &host).await;
    let [kept, cancelled] =
        ["kept", "cancelled"].map(|label| tokio::spawn(probe.call("echo", json!({ "label": label })).into_future()));
    wait_for_log(&world, "kept entered").await;
    wait_for_log(&world, "cancelled entered").await;
    cancelled.abort();
    sleep(Duration::from_secs(1)).await;
    world.write("plugins/gate/release", "");
    assert_eq!(kept.await.unwrap().unwrap().value["label"], "kept");
    assert_eq!(probe.status().calls, 1, "the cancelled call must not reach the tool");
}

#[tokio::test]
async fn a_call_that_ignores_its_deadline_has_its_cell_replaced_while_other_calls_finish() {
    let world = World::new();
    let host = build_host(&world, 8).await;
    let probe = load_probe(&world, &host).await;
    let kept = start_blocked_call(&world, &probe, "kept").await;
    assert_eq!(expect_error(probe.call("run", HANG).timeout(SHORT_TIMEOUT)).await.code, ErrorCode::Timeout);
    assert_eq!(eval(&probe, "return 'later'").await, "later");
    assert_eq!(probe.status().restarts, 1);
    world.write("plugins/p/release", "");
    assert_eq!(kept.await.unwrap().unwrap().value, "kept");
}

#[tokio::test]
async fn the_deadline_covers_a_restart_which_delays_no_other_plugin() {
    let world = World::new();
    let host = build_host(&world, 8).await;
    let source = format!(
        "export default {{
          async onLoad(ctx) {{ if (ctx.state.get('hasCrashed')) {HANG} }},
          capabilities: {{
            async crash(_, ctx) {{ await ctx.state.set('hasCrashed', true); Deno.exit(1); }},
            ping: () => 'pong',
          }},
        }};"
    );
    let plugin = host.load(world.write("plugins/slow.ts", source)).await.unwrap();
    let probe = load_probe(&world, &host).await;
    assert_eq!(expect_error(plugin.call("crash", json!({}))).await.code, ErrorCode::Crashed);
    let error = expect_error(plugin.call("ping", json!({})).timeout(SHORT_TIMEOUT)).await;
    assert_eq!(error.code, ErrorCode::Timeout);
    assert_contains(&error.message, "while it restarted");
    assert_eq!(eval(&probe, "return 'healthy'").await, "healthy");
}

#[tokio::test]
async fn the_deadline_covers_each_hook() {
    for event in ["tools/pre-execute", "tools/execute", "tools/post-execute"] {
        let world = World::new();
        let host = build_host(&world, 8).await;
        load_hook(&world, &host, event, HANG).await;
        let probe = load_probe(&world, &host).await;
        let error = expect_error(probe.call("echo", json!({})).timeout(SHORT_TIMEOUT)).await;
        assert_contains(&error.message, "did not finish");
    }
}

#[tokio::test]
async fn a_gate_and_the_tool_share_one_deadline() {
    let world = World::new();
    let host = build_host(&world, 8).await;
    load_hook(&world, &host, "tools/pre-execute", "await new Promise((resolve) => setTimeout(resolve, 400));").await;
    let call = load_probe(&world, &host).await.call("run", "await sleep(400)").timeout(Duration::from_millis(600));
    assert_eq!(expect_error(call).await.code, ErrorCode::Timeout);
}

#[tokio::test]
async fn a_call_that_stays_queued_until_its_deadline_is_retryable_and_never_runs() {
    let world = World::new();
    let host = build_host(&world, 1).await;
    let probe = load_probe(&world, &host).await;
    let running = start_blocked_call(&world, &probe, "running").await;
    let queue_call = |_| expect_error(probe.call("run", "globalThis.hasRun = true").timeout(SHORT_TIMEOUT));
    for error in join_all((0..4).map(queue_call)).await {
        assert!(error.code == ErrorCode::Unavailable && error.retry_after_ms.is_some(), "{error:?}");
        assert_contains(error.help.as_ref().unwrap(), "--max-calls");
    }
    world.write("plugins/p/release", "");
    assert_eq!(running.await.unwrap().unwrap().value, "running");
    assert_eq!(eval(&probe, "return globalThis.hasRun ?? false").await, false);
}

#[test]
fn overload_is_a_503_with_retry_after() {
    let world = World::new();
    let work = "work: () => new Promise((resolve) => setTimeout(resolve, 400, 'done'))";
    let plugin = world.capabilities("p", json!({}), work);
    let server = Serving::start(&world, &[&plugin, "--max-calls", "1", "--timeout", "1500ms", "--load-timeout", "30s"]);
    let post = || server.post("/v1/plugins/p/call/work", json!({}));
    let replies = std::thread::scope(|scope| [(); 10].map(|()| scope.spawn(post)).map(|thread| thread.join().unwrap()));
    assert!(replies.iter().any(|reply| reply.status == 200), "{replies:#?}");
    assert!(replies.iter().any(|reply| reply.status == 503), "{replies:#?}");
    for reply in replies.iter().filter(|reply| reply.status == 503) {
        assert_contains(&reply.head, "retry-after: ");
        assert!(reply.json()["error"]["retryAfterMs"].is_u64(), "{reply:#?}");
    }
    post().is(200, "done");
}

#[tokio::test]
async fn hung_loads_delay_no_later_plugin_of_their_set() {
    for source in [
        format!("{HANG} export const tools = [];"),
        format!("export const tools = []; export async function onLoad() {{ {HANG} }}"),
    ] {
        let world = World::new();
        let host = build_host(&world, 8).await;
        let mut paths: Vec<_> = (0..4).map(|index| world.write(&format!("plugins/hung{index}.ts"), &source)).collect();
        paths.push(world.probe("p", json!({})));
        tokio::select! {
            biased;
            results = host.load_all(paths.iter().map(|path| host.load(path))) => panic!("{source}: {results:?}"),
            result = host.call("p", "echo", "ready").timeout(TEST_TIMEOUT).into_future() => {
                assert_eq!(result.unwrap().value, "ready");
            }
        }
        timeout(TEST_TIMEOUT, host.shutdown()).await.expect("the shutdown waited for a hung load").unwrap();
    }
}

#[tokio::test]
async fn a_call_that_finishes_while_the_host_is_suspended_keeps_its_outcome() {
    let check = async |ending: &str, expected_code: i32, expected_text: &str| {
        let world = World::new();
        let probe = world.probe("p", json!({}));
        let code =
            format!("fs.writeFileSync('started', ''); {WAIT_FOR_RELEASE} fs.writeFileSync('ended', ''); {ending}");
        let flags = ["--json", "--allow-write", "--timeout", "2s", "--load-timeout", "30s"];
        let mut command = tokio::process::Command::from(world.command(&["call", &probe, "run", &code]));
        let child = command.args(flags).stdout(Stdio::piped()).kill_on_drop(true).spawn().unwrap();
        let pid = Pid::from_raw(child.id().unwrap() as i32);
        wait_until("the call's start", || world.path("work/started").exists()).await;
        kill(pid, Signal::SIGSTOP).unwrap();
        world.write("plugins/p/release", "");
        wait_until("the call's end", || world.path("work/ended").exists()).await;
        sleep(Duration::from_millis(2100)).await;
        kill(pid, Signal::SIGCONT).unwrap();
        let output = child.wait_with_output().await.unwrap();
        assert_contains(String::from_utf8_lossy(&output.stdout), expected_text);
        assert_eq!(output.status.code(), Some(expected_code));
    };
    join_all([check("return 'committed'", 0, "committed"), check("throw new Error('declined')", 1, "declined")]).await;
}

#[tokio::test]
async fn a_revocation_applies_to_a_call_that_is_running() {
    let upstream = Server::start(|_| respond(200, &[], ""));
    for (permission, access) in [
        ("read".to_owned(), "await Deno.readTextFile('notes.txt')".to_owned()),
        ("memory:read".to_owned(), "await ctx.memory.recent()".to_owned()),
        (format!("net:127.0.0.1:{}", upstream.port), format!("await (await fetch({:?})).text()", upstream.url("/"))),
    ] {
        let world = World::new();
        world.write("work/notes.txt", "");
        world.run(&["install", &world.probe("p", json!({})), "--yes"]).ok();
        world.run(&["permissions", "p", "--grant", &permission]).ok();
        let server = Arc::new(Serving::start(&world, &[]));
        let code = format!(
            "{access}; fs.writeFileSync(`${{ctx.dataDir}}/started`, ''); while (true) {{ await sleep(20); {access}; }}"
        );
        let client = Arc::clone(&server);
        let call = spawn_blocking(move || client.post("/v1/plugins/p/call/run", code.into()));
        wait_until("the call's start", || world.path("store/data/plugins/p/data/started").exists()).await;
        let flag = if permission == "memory:read" { "--deny" } else { "--revoke" };
        world.run(&["permissions", "p", flag, &permission]).ok();
        for reply in [call.await.unwrap(), server.post("/v1/plugins/p/call/run", access.into())] {
            assert_eq!(reply.json()["error"]["code"], "permission_denied", "{permission}: {reply:?}");
        }
    }
}

#[test]
fn the_error_of_each_limit_names_its_flag() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let nested_input = format!("{}{}", "[".repeat(12), "]".repeat(12));
    let nested_result = format!("return {nested_input}");
    for (flag, value, tool, input) in [
        ("--timeout", "200ms", "run", "await new Promise((resolve) => ctx.abortSignal.onabort = resolve)"),
        ("--max-memory", "64MB", "run", "for (const kept = []; ; ) kept.push(new Array(100_000).fill(1.5))"),
        ("--max-message", "64KB", "run", "return 'x'.repeat(100_000)"),
        ("--max-state", "1KB", "run", "await ctx.state.set('key', 'x'.repeat(2000))"),
        ("--max-nesting", "8", "echo", nested_input.as_str()),
        ("--max-nesting", "8", "run", nested_result.as_str()),
    ] {
        let report = world.call(&[&probe, tool, input, flag, value, "--load-timeout", "30s"]);
        assert_contains(report["error"].to_string(), flag);
    }

    let hung = world.write("plugins/hung.ts", format!("{HANG} export const tools = [];"));
    world.run(&["call", &hung, "any", "--load-timeout", "200ms"]).fails(2, "--load-timeout");
    for hook in ["preMiddleware", "postMiddleware"] {
        let guard = world.write("plugins/guard.ts", format!("export async function {hook}() {{ {HANG} }}"));
        let flags = ["--with", &guard, "--yes", "--hook-timeout", "200ms"];
        world.run(&[&["call", &probe, "echo", "text"][..], &flags].concat()).fails(1, "--hook-timeout");
    }
}

#[tokio::test]
async fn the_error_for_an_unknown_tool_does_not_grow_with_the_catalog() {
    let world = World::new();
    let host = world.host().await;
    for (tool_count, padding_length) in [(100, 0), (3000, 0), (100, 1000)] {
        let source = format!(
            "const names = Array.from({{ length: {tool_count} }}, (_, i) => `report_${{i}}` + 'x'.repeat({padding_length}));
            export default {{ capabilities: Object.fromEntries(names.map((name) => [name, () => name])) }};"
        );
        let path = world.write(&format!("plugins/catalog_{tool_count}_{padding_length}.ts"), source);
        let plugin = host.load(path).await.unwrap();
        for name in ["unknown".to_owned(), "reprot_1".to_owned(), "z".repeat(100_000)] {
            let error = plugin.call(name, json!({})).await.unwrap_err();
            let error_length = json!(error).to_string().len();
            assert!(error.code == ErrorCode::NotFound && error_length < 4000, "{error_length} bytes: {error}");
        }
        let error = plugin.call("unknown", json!({})).await.unwrap_err();
        assert_contains(error.help.as_ref().unwrap(), &format!("and {} more", tool_count - 30));
    }
}

#[tokio::test]
async fn log_bytes_are_limited_below_the_record_rate() {
    for statement in ["ctx.log.info(text)", "ctx.log.info('fields', { text })", "console.log(text)"] {
        let world = World::new();
        let mut limits = Limits::default();
        limits.log_rate = 500;
        let host = world.builder().limits(limits).build().await.unwrap();
        let (probe, start) = (load_probe(&world, &host).await, std::time::Instant::now());
        eval(&probe, &format!("const text = 'x'.repeat(50_000); for (let i = 0; i < 400; i++) {statement}")).await;
        wait_for_log(&world, "of log records in a second: the rest are dropped (--max-log-rate)").await;
        // The limit is 2 MiB in each window of one second that the call overlaps.
        let byte_limit = (start.elapsed().as_secs() as usize + 2) * (2 << 20);
        assert!(world.logs().len() <= byte_limit + 10_000, "{statement}: {} bytes", world.logs().len());
        assert_eq!(eval(&probe, "return 'healthy'").await, "healthy");
    }
}
