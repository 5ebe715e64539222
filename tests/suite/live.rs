//! Running servers: following the store, starting beside slow or failed plugins, signals, and stderr.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::{Child, Command, ExitStatus, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::{Value, json};

use crate::support::{World, assert_contains, fixture, wait_until};

const SLEEP_FOREVER: &str = "await new Promise((resolve) => setTimeout(resolve, 1e7));";

/// A process of the program, which is killed when this is dropped.
struct Process(Child);

impl Process {
    fn send_signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.0.id() as i32), signal).unwrap();
    }

    async fn wait_for_exit(&mut self) -> ExitStatus {
        wait_until("the exit", || self.0.try_wait().unwrap().is_some()).await;
        self.0.wait().unwrap()
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        let _ = self.0.kill().and_then(|()| self.0.wait());
    }
}

struct HttpServer {
    process: Process,
    address: String,
}

impl HttpServer {
    /// Its stderr goes to `stderr.log`.
    fn start(world: &World, arguments: &[&str]) -> Self {
        Self::spawn(create_serve_command(world, arguments).stderr(create_log(world)))
    }

    fn spawn(command: &mut Command) -> Self {
        let mut process = Process(command.stdout(Stdio::piped()).spawn().unwrap());
        let line = BufReader::new(process.0.stdout.take().unwrap()).lines().next().unwrap().unwrap();
        let started: Value = line.parse().unwrap();
        let url = started["url"].as_str().unwrap_or_else(|| panic!("{started}"));
        Self { process, address: url.replace("http://", "") }
    }

    /// The value of the call, or else its error code.
    fn call(&self, plugin: &str, tool: &str) -> Value {
        let mut stream = TcpStream::connect(&self.address).unwrap();
        stream.set_read_timeout(Some(Duration::from_secs(20))).unwrap();
        let request = format!(
            "POST /v1/plugins/{plugin}/call/{tool} HTTP/1.0\r\nHost: localhost\r\nContent-Length: 2\r\n\r\n{{}}"
        );
        stream.write_all(request.as_bytes()).unwrap();
        let response = std::io::read_to_string(stream).unwrap();
        let mut result: Value = response.split_once("\r\n\r\n").unwrap().1.parse().unwrap();
        if result["ok"] == true { result["value"].take() } else { result["error"]["code"].take() }
    }

    async fn wait_for_result(&self, plugin: &str, tool: &str, expected: &str) {
        wait_until(&format!("{plugin}.{tool} returns {expected}"), || self.call(plugin, tool) == expected).await;
    }
}

fn create_serve_command(world: &World, arguments: &[&str]) -> Command {
    world.command(&[&["serve", "--port", "0", "--json"], arguments].concat())
}

fn create_log(world: &World) -> File {
    File::create(world.path("stderr.log")).unwrap()
}

async fn wait_for_log(world: &World, text: &str) {
    wait_until(text, || world.read("stderr.log").contains(text)).await;
}

/// Writes the plugin `name` into `directory`, with `hooks` as further members of its default export.
fn write_files(world: &World, directory: &str, name: &str, version: &str, hooks: &str) {
    let manifest = json!({ "name": name, "version": version, "permissions": { "env": ["HOST_VALUE"] } });
    let source = format!(
        "export default {{ capabilities: {{
             version: () => {version:?},
             file: (_, ctx) => Deno.readTextFile(`${{ctx.pluginDir}}/version.txt`),
             setting: async (_, ctx) => await ctx.config.get('key') ?? 'unset',
             variable: () => {{ try {{ return Deno.env.get('HOST_VALUE') ?? 'hidden'; }} catch {{ return 'hidden'; }} }},
             print: () => {{ for (let i = 0; i < 1000; i++) console.log('x'.repeat(1000)); return 'printed'; }},
         }}, {hooks} }};"
    );
    for (file, contents) in [("manifest.json", &*manifest.to_string()), ("mod.ts", &source), ("version.txt", version)] {
        world.write(&format!("{directory}/{file}"), contents);
    }
}

fn write_plugin(world: &World, name: &str, version: &str, hooks: &str) -> String {
    write_files(world, &format!("plugins/{name}"), name, version, hooks);
    world.path(&format!("plugins/{name}")).display().to_string()
}

fn install_plugin(world: &World, name: &str, version: &str) {
    world.run(&["install", &write_plugin(world, name, version, ""), "--yes"]).ok();
}

fn count_versions(world: &World, name: &str) -> usize {
    fs::read_dir(world.path(&format!("store/data/plugins/{name}/versions"))).map_or(0, Iterator::count)
}

#[tokio::test]
async fn a_server_follows_install_config_disable_enable_and_remove() {
    let world = World::new();
    let server = HttpServer::start(&world, &[]);
    install_plugin(&world, "p", "1.0.0");
    server.wait_for_result("p", "setting", "unset").await;
    let steps: [(&[&str], &str); 4] = [
        (&["config", "p", "key=new"], "new"),
        (&["disable", "p"], "NOT_FOUND"),
        (&["enable", "p"], "new"),
        (&["remove", "p"], "NOT_FOUND"),
    ];
    for (arguments, expected) in steps {
        world.run(arguments).ok();
        server.wait_for_result("p", "setting", expected).await;
    }
    wait_until("the removed version is deleted", || count_versions(&world, "p") == 0).await;
}

#[tokio::test]
async fn no_call_fails_while_a_plugin_is_updated() {
    let world = World::new();
    install_plugin(&world, "p", "1.0.0");
    let (server, is_finished) = (HttpServer::start(&world, &[]), AtomicBool::new(false));
    let results = std::thread::scope(|scope| {
        let caller = scope.spawn(|| {
            let is_running = |_: &Value| !is_finished.load(Ordering::Relaxed);
            std::iter::repeat_with(|| server.call("p", "file")).take_while(is_running).collect::<Vec<_>>()
        });
        let exit_codes = ["2.0.0", "3.0.0"].map(|version| {
            write_plugin(&world, "p", version, "");
            world.run(&["update", "p"]).code
        });
        is_finished.store(true, Ordering::Relaxed);
        assert_eq!(exit_codes, [0, 0]);
        caller.join().unwrap()
    });
    assert!(results.iter().all(|result| result.as_str().unwrap().ends_with(".0.0")), "{results:?}");
    server.wait_for_result("p", "version", "3.0.0").await;
    wait_until("the replaced versions are deleted", || count_versions(&world, "p") == 1).await;
}

#[tokio::test]
async fn code_in_place_is_replaced_and_removed_under_a_server() {
    let world = World::new();
    for name in ["replaced", "removed"] {
        write_files(&world, &format!("store/data/plugins/{name}/esm"), name, "1.0.0", "");
    }
    let server = HttpServer::start(&world, &[]);
    assert_eq!([server.call("replaced", "file"), server.call("removed", "file")], ["1.0.0", "1.0.0"]);
    install_plugin(&world, "replaced", "2.0.0");
    world.run(&["remove", "removed"]).ok();
    server.wait_for_result("replaced", "file", "2.0.0").await;
    server.wait_for_result("removed", "file", "NOT_FOUND").await;
    wait_until("esm is a symlink", || world.path("store/data/plugins/replaced/esm").is_symlink()).await;
    wait_until("esm is deleted", || !world.path("store/data/plugins/removed/esm").exists()).await;
}

#[tokio::test]
async fn a_hung_reload_does_not_delay_a_revocation() {
    let world = World::new();
    let hooks = format!(
        "async onLoad(ctx) {{ if (await ctx.config.get('key')) {{ console.log('reloading'); {SLEEP_FOREVER} }} }}"
    );
    world.run(&["install", &write_plugin(&world, "hung", "1.0.0", &hooks), "--yes"]).ok();
    install_plugin(&world, "p", "1.0.0");
    let mut command = create_serve_command(&world, &["--load-timeout", "5m"]);
    let server = HttpServer::spawn(command.env("HOST_VALUE", "visible").stderr(create_log(&world)));
    server.wait_for_result("p", "variable", "visible").await;

    // `plugcell config` would start the plugin, and refuse this setting.
    let config = world.write("store/config.new", r#"{ "plugins": { "hung": { "key": "hang" } } }"#);
    std::fs::rename(config, world.path("store/config.json")).unwrap();
    wait_for_log(&world, "reloading").await;
    world.run(&["permissions", "p", "--revoke", "env:HOST_VALUE"]).ok();
    server.wait_for_result("p", "variable", "hidden").await;
}

#[tokio::test]
async fn a_server_with_named_plugins_keeps_a_disabled_one_and_loads_no_other() {
    let world = World::new();
    install_plugin(&world, "named", "1.0.0");
    let server = HttpServer::start(&world, &["named"]);
    install_plugin(&world, "other", "1.0.0");
    world.run(&["disable", "named"]).ok();
    world.run(&["config", "named", "key=new"]).ok();
    server.wait_for_result("named", "setting", "new").await;
    assert_eq!(server.call("other", "version"), "NOT_FOUND");
}

#[tokio::test]
async fn a_purge_under_a_server_leaves_no_data() {
    let world = World::new();
    let plugin = write_plugin(&world, "p", "1.0.0", "onUnload: (ctx) => ctx.state.set('last', 1)");
    world.run(&["install", &plugin, "--yes"]).ok();
    let mut server = HttpServer::start(&world, &[]);
    assert_eq!(server.call("p", "version"), "1.0.0");
    world.run(&["remove", "p", "--purge"]).ok();
    server.process.send_signal(Signal::SIGTERM);
    assert!(server.process.wait_for_exit().await.success());
    assert!(!world.path("store/data/plugins/p").exists());
}

#[tokio::test]
async fn a_failed_guard_vetoes_until_it_loads_or_is_withdrawn() {
    let source = "export const tools = [];
        export const onLoad = (ctx) => Deno.readTextFile(`${ctx.dataDir}/rules`);
        export const preMiddleware = () => ({ allowed: true });";
    for remedy in ["repair", "disable", "remove"] {
        let world = World::new();
        let rules = world.write("store/data/plugins/guard/data/rules", "");
        world.run(&["install", &world.plugin("guard", &[("mod.ts", source)]), "--yes"]).ok();
        install_plugin(&world, "p", "1.0.0");
        fs::remove_file(&rules).unwrap();
        let server = HttpServer::start(&world, &[]);
        assert_ne!(server.call("p", "version"), "1.0.0");
        match remedy {
            "repair" => fs::write(&rules, "").unwrap(),
            command => drop(world.run(&[command, "guard"]).ok()),
        }
        server.wait_for_result("p", "version", "1.0.0").await;
    }
}

#[test]
fn a_guard_without_consent_stops_every_command_but_inspect() {
    let world = World::new();
    let (guard, plugin) = (fixture("together/guard.ts"), write_plugin(&world, "p", "1.0.0", ""));
    for command in [&["call", &plugin, "version"][..], &["tick", &plugin], &["serve", &plugin, "--port", "0"]] {
        world.run(&[command, &["--with", &guard]].concat()).fails(2, "calls");
    }
    world.run(&["inspect", &plugin, "--with", &guard]).ok();
}

#[tokio::test]
async fn a_slow_load_delays_nobody_and_its_failure_is_reported_later() {
    let world = World::new();
    let hooks = "async onLoad(ctx) {
        while (!await Deno.stat(`${ctx.pluginDir}/resume`).catch(() => false))
            await new Promise((resolve) => setTimeout(resolve, 10));
        throw new Error('late failure'); }";
    let (slow, plugin) = (write_plugin(&world, "slow", "1.0.0", hooks), write_plugin(&world, "p", "1.0.0", ""));
    let server = HttpServer::start(&world, &[&slow, &plugin]);
    assert_eq!(server.call("p", "version"), "1.0.0");
    world.write("plugins/slow/resume", "");
    wait_for_log(&world, "late failure").await;
    assert_eq!(server.call("p", "version"), "1.0.0");
    world.run(&["serve", &slow, "--port", "0"]).fails(2, "late failure");
}

#[tokio::test]
async fn each_stop_signal_runs_the_clean_up() {
    for signal in [Signal::SIGTERM, Signal::SIGINT, Signal::SIGHUP] {
        let world = World::new();
        let plugin = write_plugin(&world, "p", "1.0.0", "onUnload() { console.log('unloaded cleanly'); }");
        let serve = create_serve_command(&world, &[&plugin]);
        // The tests themselves may run with SIGHUP ignored.
        let mut server = HttpServer::spawn(wrap_command("--default-signal=HUP", &serve).stderr(create_log(&world)));
        assert_eq!(server.call("p", "version"), "1.0.0");
        server.process.send_signal(signal);
        assert!(server.process.wait_for_exit().await.success(), "{signal}");
        assert_contains(world.read("stderr.log"), "unloaded cleanly");
    }
}

#[test]
fn a_server_that_was_started_with_sighup_ignored_survives_it() {
    let world = World::new();
    let serve = create_serve_command(&world, &[&write_plugin(&world, "p", "1.0.0", "")]);
    let server = HttpServer::spawn(wrap_command("--ignore-signal=HUP", &serve).stderr(Stdio::null()));
    for _ in 0..3 {
        server.process.send_signal(Signal::SIGHUP);
        assert_eq!(server.call("p", "version"), "1.0.0");
    }
}

/// `command`, run through `env` with `option`.
fn wrap_command(option: &str, command: &Command) -> Command {
    let mut wrapped = Command::new("env");
    wrapped.arg(option).arg(command.get_program()).args(command.get_args()).stdin(Stdio::null());
    wrapped.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    wrapped.current_dir(command.get_current_dir().unwrap());
    wrapped
}

#[tokio::test]
async fn a_second_signal_ends_a_hung_clean_up() {
    for command in [&["serve", "--port", "0"][..], &["tick", "--interval", "1h"], &["mcp"]] {
        let world = World::new();
        let hooks = format!("onLoad() {{ console.log('started'); }}, async onUnload() {{ {SLEEP_FOREVER} }}");
        let plugin = write_plugin(&world, "p", "1.0.0", &hooks);
        let mut command = world.command(&[command, &[&plugin, "--workspace", ".", "--load-timeout", "5m"]].concat());
        command.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(create_log(&world));
        let mut process = Process(command.spawn().unwrap());
        wait_for_log(&world, "started").await;
        // The load ends just after that line.
        tokio::time::sleep(Duration::from_secs(1)).await;
        process.send_signal(Signal::SIGTERM);
        wait_for_log(&world, "A second Ctrl-C").await;
        process.send_signal(Signal::SIGINT);
        assert_eq!(process.wait_for_exit().await.code(), Some(130));
    }
}

#[tokio::test]
async fn an_unread_stderr_blocks_neither_calls_nor_the_exit() {
    let world = World::new();
    let mut command = create_serve_command(&world, &[&write_plugin(&world, "p", "1.0.0", "")]);
    let mut server = HttpServer::spawn(command.stderr(Stdio::piped()));
    assert_eq!([server.call("p", "print"), server.call("p", "version")], ["printed", "1.0.0"]);
    server.process.send_signal(Signal::SIGTERM);
    assert!(server.process.wait_for_exit().await.success());
}

#[test]
fn secrets_are_not_left_in_the_process_list() {
    let world = World::new();
    let plugin = write_plugin(&world, "p", "1.0.0", "");
    for arguments in [
        &["--token", "canary-token-0123456789", "--config", "key=canary"][..],
        &["--token=canary-token-0123456789", "--config=nested.key=canary"],
        &["--llm-url", "http://user:canary@llm.invalid/v1?key=canary"],
    ] {
        let server = HttpServer::start(&world, &[&[&*plugin], arguments].concat());
        let command_line = fs::read_to_string(format!("/proc/{}/cmdline", server.process.0.id())).unwrap();
        assert!(command_line.contains(&plugin) && !command_line.contains("canary"), "{command_line:?}");
    }
    assert_eq!(HttpServer::start(&world, &[&plugin, "--config", "key=canary"]).call("p", "setting"), "canary");
}
