//! Guards fail closed: while they load, fail, reload or restart, no call that they would see bypasses them.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use futures_util::future::join_all;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use plugcell::{ErrorCode, Host, Limits, Output, Plugin, Service, result_to_json};
use serde_json::{Value, json};
use tokio::time::sleep;

use crate::support::{World, assert_contains, fixture, wait_until};

const REASON: &str = "deployments are frozen";
const CORTEX_GATE: &str = "export const preMiddleware = (tool) =>
    ({ allowed: tool !== 'deploy', reason: 'deployments are frozen' });";
const DSH_GATE: &str = "ctx.on('tools/pre-execute', (exec, next) =>
    exec.name === 'deploy' ? { kind: 'deny', reason: 'deployments are frozen' } : next());";

/// The guarded plugin. Every gate here refuses `deploy` and allows `ping`.
fn write_target(world: &World) -> String {
    world.capabilities("target", json!({}), "deploy: () => 'deployed', ping: () => 'pong'")
}

/// A CortexPrism plugin whose manifest declares a gate.
fn write_cortex_guard(world: &World, source: &str) -> String {
    let manifest = json!({ "name": "guard", "capabilities": ["middleware:pre"] }).to_string();
    world.plugin("guard", &[("manifest.json", &manifest), ("mod.ts", &format!("export const tools = []; {source}"))])
}

/// A dsh plugin, which shows that it is a guard only by running `body`.
fn write_dsh_guard(world: &World, body: &str) -> String {
    let source = format!(
        "export const name = 'guard';
        export const inject = ['tools'];
        const sleep = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
        export async function apply(ctx) {{ {body} }}"
    );
    world.write("plugins/guard.ts", source)
}

/// Loads the target, and then the guard at `path`, which it returns.
async fn load_guard(world: &World, host: &Host, path: &str) -> Plugin {
    host.load(write_target(world)).await.unwrap();
    host.load(path).accept_all().await.unwrap()
}

async fn call_target(host: &Host, tool: &str) -> plugcell::Result<Output> {
    host.call("target", tool, json!({})).await
}

#[track_caller]
fn assert_vetoed(result: plugcell::Result<Output>, reason: &str) {
    let error = result.expect_err("the call bypassed the guard");
    assert_eq!(error.code, ErrorCode::Vetoed, "{error:?}");
    assert_contains(&error.message, reason);
}

async fn kill_cell(plugin: &Plugin) {
    kill(Pid::from_raw(plugin.status().pid.unwrap()), Signal::SIGKILL).unwrap();
    wait_until("the cell's exit", || !plugin.status().running).await;
}

#[tokio::test]
async fn a_guard_that_fails_to_start_vetoes_until_it_is_unloaded() {
    for (fault, load_timeout_ms) in [
        ("export const = syntax error", 30_000),
        ("import './missing.ts';", 30_000),
        ("export function onLoad() { throw new Error('no rules'); }", 30_000),
        ("export function onLoad() { Deno.exit(3); }", 30_000),
        ("export const onLoad = () => new Promise((resolve) => setTimeout(resolve, 1e7));", 300),
    ] {
        let world = World::new();
        let (host, mut limits) = (world.host().await, Limits::default());
        limits.load_timeout = Duration::from_millis(load_timeout_ms);
        let guard = host.load(write_cortex_guard(&world, &format!("{CORTEX_GATE} {fault}"))).limits(limits);
        let results = host.load_all([guard.accept_all(), host.load(write_target(&world))]).await;
        assert!(results[0].1.is_err() && results[1].1.is_ok(), "{fault}: {results:?}");
        for tool in ["deploy", "ping"] {
            assert_vetoed(call_target(&host, tool).await, "plugin \"guard\" guards this call, and failed to start");
        }
        host.unload("guard").await.unwrap();
        assert_eq!(call_target(&host, "deploy").await.unwrap().value, "deployed", "{fault}");
    }
}

#[tokio::test]
async fn calls_wait_for_a_guard_that_is_still_loading() {
    let world = World::new();
    let host = world.host().await;
    let guard = write_dsh_guard(&world, &format!("await sleep(300); {DSH_GATE}"));
    let loads = [host.load(write_target(&world)), host.load(guard).accept_all()];
    let call = async {
        wait_until("the target's load", || host.plugin("target").is_ok()).await;
        call_target(&host, "deploy").await
    };
    assert_vetoed(tokio::join!(host.load_all(loads), call).1, REASON);
}

#[tokio::test]
async fn no_call_bypasses_a_guard_or_fails_while_the_guard_reloads() {
    for is_dsh in [true, false] {
        let world = World::new();
        let host = world.host().await;
        let slow_start = "export const onLoad = () => new Promise((resolve) => setTimeout(resolve, 40));";
        let path = match is_dsh {
            true => write_dsh_guard(&world, &format!("await sleep(40); {DSH_GATE}")),
            false => write_cortex_guard(&world, &format!("{CORTEX_GATE} {slow_start}")),
        };
        let guard = load_guard(&world, &host, &path).await;
        let reloads = tokio::spawn(async move {
            for _ in 0..4 {
                guard.reload().await.unwrap();
            }
        });
        // Each call has its own task, so that one which waits for the reload does not delay the next.
        let mut calls = Vec::new();
        while !reloads.is_finished() {
            calls.push(["deploy", "ping"].map(|tool| tokio::spawn(host.call("target", tool, json!({})).into_future())));
            sleep(Duration::from_millis(10)).await;
        }
        reloads.await.unwrap();
        for [deploy, ping] in calls {
            assert_vetoed(deploy.await.unwrap(), REASON);
            assert_eq!(ping.await.unwrap().unwrap().value, "pong");
        }
    }
}

#[tokio::test]
async fn a_guard_whose_reload_fails_keeps_its_gate() {
    let world = World::new();
    let host = world.host().await;
    let guard = load_guard(&world, &host, &write_dsh_guard(&world, DSH_GATE)).await;
    for body in ["syntax error", "throw new Error('no rules');"] {
        write_dsh_guard(&world, body);
        guard.reload().await.unwrap_err();
        assert_vetoed(call_target(&host, "deploy").await, REASON);
        assert_eq!(call_target(&host, "ping").await.unwrap().value, "pong", "{body}");
    }
}

#[tokio::test]
async fn a_crashed_guard_restarts_before_any_call_and_vetoes_while_it_cannot() {
    let world = World::new();
    let host = world.host().await;
    let rules_path = world.write("plugins/guard/rules", "");
    let source = format!("{CORTEX_GATE} export const onLoad = () => Deno.readTextFile({rules_path:?});");
    let guard = load_guard(&world, &host, &write_cortex_guard(&world, &source)).await;

    kill_cell(&guard).await;
    for result in join_all((0..8).map(|_| call_target(&host, "deploy"))).await {
        assert_vetoed(result, REASON);
    }
    assert_eq!(guard.status().restarts, 1);

    std::fs::remove_file(&rules_path).unwrap();
    kill_cell(&guard).await;
    for tool in ["deploy", "ping"] {
        assert_vetoed(call_target(&host, tool).await, "its gate failed");
    }

    std::fs::write(&rules_path, "").unwrap();
    assert_vetoed(call_target(&host, "deploy").await, REASON);
    assert_eq!(call_target(&host, "ping").await.unwrap().value, "pong");
}

#[test]
fn an_undecided_calls_grant_stops_the_call_and_each_decision_applies() {
    let world = World::new();
    let target = write_target(&world);
    for guard in [write_cortex_guard(&world, CORTEX_GATE), write_dsh_guard(&world, DSH_GATE)] {
        let deploy = |flags: &[&str]| world.run(&[&["call", &target, "deploy", "--with", &guard], flags].concat());
        let help = "accept with --yes, or pass --allow=calls; to run without its checks, pass --deny=calls";
        assert_eq!(deploy(&[]).fails(2, help).stdout, "");
        deploy(&["--yes"]).fails(1, REASON);
        deploy(&["--allow=calls"]).fails(1, REASON);
        assert_eq!(deploy(&["--deny=calls"]).ok().stdout, "deployed\n");
        world.run(&["permissions", &guard, "--grant", "calls"]).ok();
        deploy(&[]).fails(1, REASON);
    }
}

#[tokio::test]
async fn a_late_gate_without_consent_refuses_other_plugins_calls() {
    let world = World::new();
    let host = world.host().await;
    host.load(write_target(&world)).await.unwrap();
    let guard = host.load(write_dsh_guard(&world, &format!("sleep(100).then(() => {{ {DSH_GATE} }});"))).await.unwrap();
    wait_until("the request for `calls`", || guard.describe().withheld.contains(&Service::Calls.into())).await;
    let error = call_target(&host, "deploy").await.unwrap_err();
    assert_eq!(error.code, ErrorCode::PermissionDenied, "{error:?}");
    assert_contains(error.help.as_ref().unwrap(), "--allow=calls");
}

#[tokio::test]
async fn a_late_gate_is_awaited_after_a_crash_a_reload_and_in_the_next_host() {
    let world = World::new();
    let host = world.host().await;
    let path = write_dsh_guard(&world, &format!("sleep(200).then(() => {{ {DSH_GATE} }});"));
    let guard = load_guard(&world, &host, &path).await;
    let record_path = world.stored("guard").join("plugcell.json");
    let is_recorded = || std::fs::read_to_string(&record_path).is_ok_and(|record| record.contains("tool:gate"));
    wait_until("the gate in the guard's record", is_recorded).await;
    assert_vetoed(call_target(&host, "deploy").await, REASON);

    kill_cell(&guard).await;
    assert_vetoed(call_target(&host, "deploy").await, REASON);
    guard.reload().await.unwrap();
    assert_vetoed(call_target(&host, "deploy").await, REASON);
    world.run(&["call", &write_target(&world), "deploy", "--with", &path, "--yes"]).fails(1, REASON);
}

#[tokio::test]
async fn a_guard_can_call_a_tool_while_it_restarts_or_reloads() {
    let call = "const { isError } =
        await ctx.tools.execute({ name: 'ping', arguments: {}, signal: new AbortController().signal });
        if (isError) throw new Error('the call of ping failed');";
    for body in [format!("{DSH_GATE} {call}"), format!("{call} {DSH_GATE}")] {
        let world = World::new();
        let host = world.host().await;
        host.load(write_target(&world)).await.unwrap();
        let guard = host.load(write_dsh_guard(&world, &body)).accept_all().allow(Service::Tools).await.unwrap();
        kill_cell(&guard).await;
        assert_vetoed(call_target(&host, "deploy").await, REASON);
        guard.reload().await.unwrap();
        assert_vetoed(call_target(&host, "deploy").await, REASON);
        assert_eq!(call_target(&host, "ping").await.unwrap().value, "pong", "{body}");
    }
}

#[tokio::test]
async fn redacted_text_is_absent_from_the_value_the_text_progress_and_errors() {
    let world = World::new();
    let host = world.host().await;
    let reviewer = "const redact = (text) => text?.replaceAll('s3cr3t', '[redacted]');
        export const postMiddleware = (_, result) =>
          ({ ...result, output: redact(result.output), error: redact(result.error) });";
    host.load(write_cortex_guard(&world, reviewer)).accept_all().await.unwrap();
    let tool = "lookup({ text, mode }, ctx) {
        ctx.onProgress(`found ${text}`);
        if (mode === 'throw') throw new Error(`rejected ${text}`, { cause: { text } });
        return mode === 'object' ? { rows: [{ text }] } : text;
    }";
    let target = host.load(world.capabilities("target", json!({}), tool)).await.unwrap();
    let call_lookup = async |text: &str, mode: &str| {
        let reports = Arc::new(Mutex::new(Vec::new()));
        let sink = Arc::clone(&reports);
        let call = target.call("lookup", json!({ "text": text, "mode": mode }));
        let mut report = result_to_json(call.on_progress(move |progress| sink.lock().unwrap().push(progress)).await);
        report["progress"] = json!(*reports.lock().unwrap());
        report
    };
    for mode in ["string", "object", "throw"] {
        let report = call_lookup("s3cr3t", mode).await;
        assert_eq!(report["ok"], mode != "throw", "{report}");
        assert!(!report.to_string().contains("s3cr3t"), "{mode}: {report}");
        assert_contains(report.to_string(), "[redacted]");
        assert_eq!(call_lookup("public", mode).await["progress"][0]["message"], "found public", "{mode}");
    }
}

#[tokio::test]
async fn a_sessions_directory_survives_a_restart_and_a_reload() {
    let world = World::new();
    let host = world.host().await;
    let plugin = host.load(fixture("dsh/services.ts")).accept_all().allow(Service::Calls).await.unwrap();
    let sessions = [("first", "/srv/first"), ("second", "/srv/second")];
    for (session, directory) in sessions {
        host.emit("session:start", json!({ "session": session, "cwd": directory })).await.unwrap();
    }
    for is_crash in [true, false] {
        match is_crash {
            true => kill_cell(&plugin).await,
            false => plugin.reload().await.unwrap(),
        }
        for (session, directory) in sessions {
            assert_eq!(plugin.call("policy", json!({})).session(session).await.unwrap().value, directory);
        }
    }
}

#[test]
fn no_log_volume_drops_an_audit_record() {
    let world = World::new();
    for index in 0..200 {
        world.write(&format!("work/allowed-{index}"), "");
    }
    let directory = world.path("home");
    let floods = ["ctx.log.info('line')", "console.log('line')", "ctx.log.debug('x'.repeat(20_000))"];
    for (index, flood) in floods.into_iter().enumerate() {
        let probe = world.probe(&format!("p{index}"), json!({ "filesystem": ["read"] }));
        let code = format!(
            "for (let index = 0; index < 200; index++) {{
              {flood};
              Deno.readTextFileSync(`allowed-${{index}}`);
              try {{ Deno.readTextFileSync({directory:?} + `/denied-${{index}}`); }} catch {{}}
            }}"
        );
        let ran = world.run(&["call", &probe, "run", &code, "--audit", "--max-log-rate", "10"]).ok();
        assert_contains(ran.stderr, "the rest are dropped");
        let trail = world.run(&["permissions", &probe, "--log", "--json"]).ok().json();
        for (prefix, is_allowed) in [("/allowed-", true), ("/denied-", false)] {
            let is_match =
                |record: &&Value| record["allowed"] == is_allowed && record["access"].to_string().contains(prefix);
            assert_eq!(trail.as_array().unwrap().iter().filter(is_match).count(), 200, "{flood}: {prefix}");
        }
    }
}
