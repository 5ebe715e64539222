//! What the syscall broker adds to Landlock: exact file grants, metadata, addresses, and process limits.

use std::fs;
use std::io::{BufRead, BufReader};
use std::net::{TcpListener, UdpSocket};
use std::os::unix::fs::{MetadataExt, PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::process::Stdio;
use std::time::Duration;

use plugcell::{ErrorCode, Event, Limits, Plugin};
use serde_json::{Value, json};

use crate::support::{Ran, Server, World, eval, is_alive, respond, wait_until};

/// Defines `attempt(action)`, which gives "ok" or the name of the error number.
const PYTHON_PRELUDE: &str = "import errno, os, socket
def attempt(action):
    try: action(); return 'ok'
    except OSError as error: return errno.errorcode[error.errno]
";

/// What a probe's `code` returns when it is called with `flags`.
#[track_caller]
fn run_code(world: &World, code: &str, flags: &[&str]) -> Value {
    world.value(&[&[&*world.probe("p", json!({})), "run", code], flags].concat())
}

fn to_shell_code(script: &str) -> String {
    format!("return sh({})", json!(script))
}

/// The output of the shell `script`, in a plugin that may run any program.
#[track_caller]
fn run_shell(world: &World, script: &str, flags: &[&str]) -> Value {
    run_code(world, &to_shell_code(script), &[&["--yes", "--allow-run"], flags].concat())
}

#[track_caller]
fn run_python(world: &World, script: &str, flags: &[&str]) -> Value {
    world.write("work/script.py", format!("{PYTHON_PRELUDE}{script}"));
    run_shell(world, "/usr/bin/python3 script.py", flags)
}

/// A script that prints those of `commands` that succeed.
fn list_successes(commands: &[&str]) -> String {
    commands.iter().map(|command| format!("({command}) >/dev/null 2>&1 && echo '{command}'; ")).collect::<String>()
        + "true"
}

async fn load_runner(world: &World, limits: Limits) -> (plugcell::Host, Plugin) {
    let host = world.host().await;
    let probe = host.load(world.probe("p", json!({ "run": ["*"] }))).accept_all().limits(limits).await.unwrap();
    (host, probe)
}

fn get_mode(world: &World, path: &str) -> u32 {
    world.path(path).metadata().unwrap().mode() & 0o777
}

#[test]
fn a_denied_path_leaves_the_rest_of_its_directory_usable() {
    let world = World::new();
    world.write("work/.env", "secret");
    world.write("work/.git/HEAD", "main");
    let flags = ["--allow-read", "--allow-write", "--deny-read=.env", "--deny-write=.git"];
    let code = "fs.writeFileSync('draft', 'text'); fs.renameSync('draft', 'new.txt');
        fs.mkdirSync('a/b', { recursive: true }); fs.copyFileSync('new.txt', 'a/b/copy'); fs.rmSync('new.txt');
        return [fs.readdirSync('.').sort(), fs.readFileSync('a/b/copy', 'utf8')]";
    assert_eq!(run_code(&world, code, &flags), json!([[".env", ".git", "a"], "text"]));
    let script = "umask 077; echo one > b; ln b c; ln -s c d; mkfifo f; (cat d > f &); cat f; rm -r a b d f; ls";
    assert_eq!(run_shell(&world, script, &flags), "one\nc");
    assert_eq!(get_mode(&world, "work/c"), 0o600);
}

#[test]
fn a_denied_path_stays_denied_under_any_other_name() {
    let world = World::new();
    world.write("work/config/.env", "secret");
    world.write("work/.git/HEAD", "main");
    let read_attempts = [
        "cat config/.env",
        "ln -s config/.env alias; cat alias",
        "ln config/.env hard",
        "mv config/.env moved && cat moved",
        "mv config renamed && cat renamed/.env",
    ];
    assert_eq!(run_shell(&world, &list_successes(&read_attempts), &["--deny-read=config/.env"]), "");
    let write_attempts =
        ["echo x > .git/HEAD", "touch .git/new", "chmod 777 .git/HEAD", "mv .git other", "ln -s config .vscode"];
    let flags = ["--deny-write=.git", "--deny-write=.vscode/tasks.json"];
    assert_eq!(run_shell(&world, &list_successes(&write_attempts), &flags), "");
    assert_eq!([world.read("work/config/.env"), world.read("work/.git/HEAD")], ["secret", "main"]);
}

#[test]
fn a_grant_of_a_missing_path_creates_nothing_until_it_is_written() {
    let world = World::new();
    let flags = ["--allow-write=.env", "--allow-write=Makefile", "--allow-write=build/out", "--allow-write=logs"];
    run_code(&world, "return 1", &flags);
    assert_eq!(fs::read_dir(world.path("work")).unwrap().count(), 0);
    let code = "for (const name of ['.env', 'Makefile', 'logs/today']) Deno.writeTextFileSync(name, name);
        Deno.mkdirSync('build/out/a', { recursive: true }); Deno.writeTextFileSync('build/out/a/b', 'b');
        Deno.removeSync('.env'); Deno.writeTextFileSync('.env', 'again')";
    run_code(&world, code, &flags);
    let contents = [".env", "Makefile", "logs/today", "build/out/a/b"].map(|name| world.read(&format!("work/{name}")));
    assert_eq!(contents, ["again", "Makefile", "logs/today", "b"]);
}

#[tokio::test]
async fn a_granted_file_is_readable_after_it_is_replaced() {
    let world = World::new();
    world.write("work/settings.json", "one");
    let host = world.host().await;
    let plugin = world.probe("p", json!({ "filesystem": ["read:settings.json"] }));
    let probe = host.load(plugin).accept_all().await.unwrap();
    let code = "return Deno.readTextFileSync('settings.json')";
    assert_eq!(eval(&probe, code).await, "one");
    fs::rename(world.write("work/draft", "two"), world.path("work/settings.json")).unwrap();
    assert_eq!(eval(&probe, code).await, "two");
}

#[test]
fn metadata_changes_only_within_write_grants() {
    let world = World::new();
    let outside = world.write("home/key", "key");
    fs::set_permissions(&outside, fs::Permissions::from_mode(0o600)).unwrap();
    let before = fs::metadata(&outside).unwrap();
    symlink(&outside, world.path("work/link")).unwrap();
    world.write("work/own", "own");
    let script = "
def change(target):
    actions = [lambda: os.chmod(target, 0o640), lambda: os.utime(target, (5, 7)),
               lambda: os.chown(target, -1, os.getgid())]
    return ' '.join(map(attempt, actions))
for path in ['own', '../home/key', 'link']:
    descriptor = os.open(path, os.O_RDONLY)
    print(*{change(target) for target in [path, descriptor, f'/proc/self/fd/{descriptor}']})
print(attempt(lambda: os.setxattr('link', 'user.note', b'x')),
      attempt(lambda: os.utime('link', follow_symlinks=False)))";
    let output = run_python(&world, script, &[&format!("--allow-read={outside}")]);
    assert_eq!(output, "ok ok ok\nEACCES EACCES EACCES\nEACCES EACCES EACCES\nEACCES ok");
    assert_eq!((get_mode(&world, "work/own"), world.path("work/own").metadata().unwrap().mtime()), (0o640, 7));
    let after = fs::metadata(&outside).unwrap();
    assert_eq!((after.mode(), after.modified().unwrap()), (before.mode(), before.modified().unwrap()));
}

#[tokio::test]
async fn the_denials_of_a_subprocess_are_audited() {
    let world = World::new();
    let outside = world.write("home/key", "key");
    let (host, probe) = load_runner(&world, Limits::default()).await;
    let mut events = host.events();
    let attempts = [format!("chmod 666 {outside}"), format!("echo x > {outside}.new"), "echo x > /dev/tty".to_owned()];
    assert_eq!(eval(&probe, &to_shell_code(&list_successes(&attempts.each_ref().map(String::as_str)))).await, "");
    let denials: Vec<String> = std::iter::from_fn(|| events.try_recv().ok())
        .filter_map(|event| if let Event::Audit(audit) = event { Some(audit.access.to_string()) } else { None })
        .collect();
    assert_eq!(denials, [format!("write:{outside}"), format!("write:{outside}.new")]);
}

#[test]
fn a_subprocess_reaches_only_the_granted_address_over_tcp_and_udp() {
    let world = World::new();
    let granted = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = granted.local_addr().unwrap().port();
    let _other = TcpListener::bind(("127.0.0.2", port)).unwrap();
    let receivers = ["127.0.0.1", "127.0.0.2"].map(|address| UdpSocket::bind((address, port)).unwrap());
    let script = format!(
        "
for address in [('127.0.0.1', {port}), ('127.0.0.2', {port})]:
    udp = socket.socket(type=socket.SOCK_DGRAM)
    actions = [lambda: socket.create_connection(address), lambda: socket.create_connection(address, 5),
               lambda: udp.sendto(b'one', address), lambda: udp.sendmsg([b't', b'wo'], [], 0, address)]
    print(*map(attempt, actions))"
    );
    let output = run_python(&world, &script, &[&format!("--allow-net=127.0.0.1:{port}")]);
    assert_eq!(output, "ok ok ok ok\nEACCES EACCES EACCES EACCES");
    let datagrams = receivers.map(|receiver| {
        receiver.set_nonblocking(true).unwrap();
        let mut buffer = [0; 3];
        std::iter::from_fn(|| receiver.recv(&mut buffer).ok().map(|_| buffer)).collect::<Vec<_>>()
    });
    assert_eq!(datagrams, [vec![*b"one", *b"two"], vec![]]);
}

#[test]
fn a_name_gives_its_address_and_a_url_path_gives_no_socket() {
    let (world, server) = (World::new(), Server::start(|_| respond(200, &[], "reached")));
    let script = format!("curl -s --noproxy '*' {} || echo refused", server.url("/v1"));
    for (flags, expected) in [
        (vec![format!("--allow-net=localhost:{}", server.port)], "reached"),
        (vec![format!("--allow-net={}", server.url("/v1"))], "refused"),
        (vec!["--allow-net".to_owned()], "refused"),
        (vec!["--allow-net=127.0.0.1".to_owned(), format!("--deny-net=127.0.0.1:{}", server.port)], "refused"),
    ] {
        let flags: Vec<&str> = flags.iter().map(String::as_str).collect();
        assert_eq!(run_shell(&world, &script, &flags), expected, "{flags:?}");
    }
}

#[test]
fn a_subprocess_listens_only_at_a_granted_address() {
    let script = "
def listen(address):
    server = socket.socket()
    if address: server.bind(address)
    server.listen()
print(*[attempt(lambda: listen(address)) for address in [('127.0.0.1', 0), ('127.0.0.2', 0), ('0.0.0.0', 0), None]])";
    assert_eq!(run_python(&World::new(), script, &["--allow-net=127.0.0.1"]), "ok EACCES EACCES EACCES");
}

#[test]
fn unix_sockets_follow_their_real_path_and_pass_descriptors() {
    let world = World::new();
    let _listeners = ["work/granted", "work/other"].map(|path| UnixListener::bind(world.path(path)).unwrap());
    symlink("granted", world.path("work/alias")).unwrap();
    world.write("work/data", "contents");
    let script = r"
print(*[attempt(lambda: socket.socket(socket.AF_UNIX).connect(path)) for path in ['granted', 'alias', 'other']])
print(attempt(lambda: socket.socket(socket.AF_UNIX).bind(f'\0plugcell-test-{os.getpid()}')))
left, right = socket.socketpair()
socket.send_fds(left, [b'x'], [os.open('data', os.O_RDONLY)])
print(os.read(socket.recv_fds(right, 1, 1)[1][0], 99).decode())";
    let grant = format!("--allow-net=unix:{}", world.path("work/granted").display());
    assert_eq!(run_python(&world, script, &[&grant]), "ok ok EACCES\nEACCES\ncontents");
}

#[test]
fn neither_a_cell_nor_its_subprocess_reaches_a_server_without_a_token() {
    let world = World::new();
    let mut command = world.command(&["serve", "--port", "0", "--json", &world.probe("served", json!({}))]);
    let mut server = command.stdout(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(server.stdout.take().unwrap()).lines().next().unwrap().unwrap();
    let url = serde_json::from_str::<Value>(&line).unwrap()["url"].as_str().unwrap().to_owned();
    let (probe, other) = (world.probe("p", json!({})), Server::start(|_| respond(200, &[], "")));
    let try_reach = |url: &str| {
        let fetch = format!("return fetch('{url}').then(() => 'reached', () => 'refused')");
        let curl = to_shell_code(&format!("curl -so /dev/null --noproxy '*' {url} && echo reached || echo refused"));
        [vec![fetch.as_str()], vec![curl.as_str(), "--allow-run"]].map(|arguments| {
            world.call(&[&[&*probe, "run"][..], &arguments, &["--allow-net=127.0.0.1"]].concat())["value"].clone()
        })
    };
    let results = [try_reach(&url), try_reach(&other.url("/"))];
    server.kill().unwrap();
    server.wait().unwrap();
    assert_eq!(json!(results), json!([["refused", "refused"], ["reached", "reached"]]));
}

#[test]
fn process_groups_and_sessions_are_real_on_new_and_old_kernels() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let code = "const { spawn } = await load('node:child_process');
        const child = spawn('sleep', ['60'], { detached: true });
        const signal = new Promise((resolve) => child.on('exit', (_, signal) => resolve(signal)));
        process.kill(-child.pid, 'SIGTERM');
        return [await signal, sh('timeout 0.1 sleep 60; echo $?'), sh('echo $PPID') == process.pid,
            sh(`kill -0 ${process.ppid} 2>/dev/null || echo refused`)]";
    for abi in ["9", "4"] {
        let mut command = world.command(&["call", &probe, "run", code, "--allow-run"]);
        let output = Ran::of(command.env("PLUGCELL_LANDLOCK_ABI", abi)).ok().json();
        assert_eq!(output, json!(["SIGTERM", "124", true, "refused"]), "Landlock {abi}");
    }
}

#[test]
fn posix_semaphores_work_and_are_private() {
    let world = World::new();
    let name = format!("plugcell-test-{}", std::process::id());
    let script = format!(
        "
import multiprocessing
open('/dev/shm/{name}', 'w').close()
with multiprocessing.get_context('fork').Pool(2) as pool: print(pool.map(abs, [-1, -2]))"
    );
    assert_eq!(run_python(&world, &script, &[]), "[1, 2]");
    assert!(!fs::exists(format!("/dev/shm/{name}")).unwrap());
}

#[tokio::test]
async fn forks_count_against_the_limit_until_they_are_reaped() {
    let (world, mut limits) = (World::new(), Limits::default());
    limits.subprocesses = 8;
    let (_host, probe) = load_runner(&world, limits).await;
    let sequential = "for i in $(seq 100); do (true) & (true); wait; done; echo done";
    assert_eq!(eval(&probe, &to_shell_code(sequential)).await, "done");
    let script = "
reader, writer = os.pipe()
def fork():
    if os.fork() == 0: os.close(writer); os.read(reader, 1); os._exit(0)
results = [attempt(fork) for _ in range(20)]
print(results.count('ok'), results[-1])";
    world.write("work/script.py", format!("{PYTHON_PRELUDE}{script}"));
    assert_eq!(eval(&probe, &to_shell_code("exec /usr/bin/python3 script.py")).await, "7 EAGAIN");
}

#[tokio::test]
async fn an_orphan_lives_as_long_as_its_cell() {
    let world = World::new();
    let (host, probe) = load_runner(&world, Limits::default()).await;
    let orphan = eval(&probe, &to_shell_code("setsid sleep 600 >/dev/null 2>&1 & echo $!")).await;
    let orphan = orphan.as_str().unwrap();
    let neighbour = host.load(world.probe("neighbour", json!({}))).await.unwrap();
    neighbour.unload().await.unwrap();
    assert!(is_alive(orphan));
    probe.unload().await.unwrap();
    wait_until("the orphan ended", || !is_alive(orphan)).await;
}

#[tokio::test]
async fn the_memory_limit_covers_all_subprocesses_together() {
    let (world, mut limits) = (World::new(), Limits::default());
    limits.memory = 128 << 20;
    let (_host, probe) = load_runner(&world, limits).await;
    // Forks that share one block use it once.
    let script = "
import time
block = b'x' * (48 << 20)
os.fork(); os.fork(); time.sleep(0.3)";
    world.write("work/script.py", format!("{PYTHON_PRELUDE}{script}"));
    assert_eq!(eval(&probe, &to_shell_code("/usr/bin/python3 script.py && echo done")).await, "done");
    let separate = "for i in 1 2 3 4; do dd if=/dev/zero bs=48M count=1 | sleep 60 & done; wait";
    let error = probe.call("run", to_shell_code(separate)).timeout(Duration::from_secs(20)).await.unwrap_err();
    assert_eq!(error.code, ErrorCode::OutOfMemory);
    assert_eq!(eval(&probe, "return 1").await, 1);
}
