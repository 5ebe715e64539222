//! Programs in their usual layouts: version managers, a package's own, Git's repository, and a browser.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::net::UnixListener;
use std::path::Path;
use std::process::Command;

use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains};

fn write_executable(world: &World, relative: &str, contents: impl AsRef<[u8]>) -> String {
    let path = world.write(relative, contents);
    fs::set_permissions(&path, fs::Permissions::from_mode(0o755)).unwrap();
    path
}

fn create_link(world: &World, relative: &str, target: &str) {
    fs::create_dir_all(world.path(relative).parent().unwrap()).unwrap();
    symlink(world.path(target), world.path(relative)).unwrap();
}

/// The command that runs `code` in a probe with `flags`.
fn build_call(world: &World, code: &str, flags: &[&str]) -> Command {
    world.command(&[&["call", "--json", &*world.probe("p", json!({})), "run", code], flags].concat())
}

#[track_caller]
fn get_value(command: &mut Command) -> Value {
    Ran::of(command).ok().json()["value"].take()
}

fn to_shell_code(script: &str) -> String {
    format!("return sh({})", json!(script))
}

#[test]
fn version_managers_programs_run_and_the_rest_of_the_home_stays_private() {
    let world = World::new();
    world.write("home/.ssh/key", "secret");
    world.write("home/.pyenv/version", "3\n");
    write_executable(&world, "home/.pyenv/shims/shim", "#!/bin/sh\nexec \"$HOME/.pyenv/libexec/pyenv\" shim\n");
    let manager = "#!/bin/sh\nread v < \"$HOME/.pyenv/version\"\nexec \"$HOME/.pyenv/versions/$v/bin/$1\"\n";
    write_executable(&world, "home/.pyenv/libexec/pyenv", manager);
    write_executable(&world, "home/.pyenv/versions/3/bin/shim", "#!/bin/sh\necho shim\n");
    world.write("home/.brew/Cellar/library/1/data.sh", "echo formula\n");
    let formula = "#!/bin/sh\n. \"$HOME/.brew/Cellar/library/1/data.sh\"\n";
    write_executable(&world, "home/.brew/Cellar/formula/1/bin/formula", formula);
    create_link(&world, "home/.local/bin/formula", "home/.brew/Cellar/formula/1/bin/formula");
    create_link(&world, "home/.local/bin/key", "home/.ssh/key");
    let path = format!("{0}/.pyenv/shims:{0}/.local/bin:/usr/bin:/bin", world.path("home").display());
    let code = to_shell_code("shim; formula; (read key < ~/.ssh/key) 2>/dev/null || echo denied");
    for flag in ["--allow-run", "--allow-run=shim,formula,key"] {
        assert_eq!(get_value(build_call(&world, &code, &[flag]).env("PATH", &path)), "shim\nformula\ndenied", "{flag}");
    }
}

#[test]
fn a_run_grant_names_a_packages_own_program_by_its_file_name() {
    let world = World::new();
    write_executable(&world, "plugins/p/node_modules/tool-linux/bin/tool-linux-x64", "#!/bin/sh\necho own\n");
    let code = "const { execFileSync } = await load('node:child_process');
        return execFileSync(`${ctx.pluginDir}/node_modules/tool-linux/bin/tool-linux-x64`, { encoding: 'utf8' })";
    for flag in ["--allow-run", "--allow-run=tool-linux-x64", "--allow-run=tool"] {
        assert_eq!(get_value(&mut build_call(&world, code, &[flag])), "own\n", "{flag}");
    }
    for flags in [&[][..], &["--allow-run=other"], &["--allow-run=tool", "--deny-run=tool-linux-x64"]] {
        assert_contains(Ran::of(&mut build_call(&world, code, flags)).stdout, "may not run tool-linux-x64");
    }
}

fn run_git(world: &World, directory: &str, arguments: &str) {
    let mut command = Command::new("git");
    command.args(arguments.split(' ')).current_dir(world.path(directory)).env("HOME", world.path("home"));
    Ran::of(&mut command).ok();
}

#[test]
fn the_git_preset_covers_the_workspaces_own_repository_only() {
    let world = World::new();
    world.write("home/.gitconfig", "[user]\nname = Sam\nemail = sam@example.org\n");
    world.write("repository/app/file", "");
    for arguments in ["init", "add .", "commit -m Begin", "worktree add ../side"] {
        run_git(&world, "repository", arguments);
    }
    world.write("repository/.env", "secret\n");
    let run_script = |directory: &str, script: &str, flags: &[&str]| {
        let code = to_shell_code(&format!("({script}) 2>/dev/null || echo denied"));
        get_value(build_call(&world, &code, &[&["--allow-run=git"], flags].concat()).current_dir(world.path(directory)))
    };
    let commit = "echo $$ >> note && git add note && git commit -qm Note && git log -1 --format=%an:%s";
    let preset = ["--allow=preset:git"];
    for directory in ["repository/app", "side", "side/app"] {
        assert_eq!(run_script(directory, commit, &preset), "Sam:Note", "{directory}");
        assert_eq!(run_script(directory, "git log", &[]), "denied", "{directory}");
    }
    assert_eq!(run_script("repository/app", "read secret < ../.env", &preset), "denied");
    // A subprocess can write such a pointer in any workspace.
    for target in ["repository/.git", "repository/.git/worktrees/side"] {
        world.write("work/.git", format!("gitdir: {}\n", world.path(target).display()));
        assert_eq!(run_script("work", "git log", &preset), "denied", "{target}");
    }
}

#[test]
fn the_temp_directory_has_a_short_path_in_a_deep_store() {
    let world = World::new();
    let code = "const directory = (await load('node:os')).tmpdir();
        fs.mkdirSync(`${directory}/.git/hooks`, { recursive: true });
        fs.writeFileSync(`${directory}/file`, 'text');
        return [directory.length <= 62, fs.readFileSync(`${directory}/file`, 'utf8'), fs.realpathSync(directory)]";
    let store = world.path(&"store".repeat(20));
    let value = get_value(build_call(&world, code, &[]).env("PLUGCELL_HOME", &store));
    assert_eq!((&value[0], &value[1]), (&json!(true), &json!("text")));
    assert!(Path::new(value[2].as_str().unwrap()).starts_with(store), "{value}");
}

#[test]
fn the_browser_preset_exposes_only_its_own_processes_and_sockets() {
    let world = World::new();
    let _listener = UnixListener::bind(world.path("work/other.sock")).unwrap();
    let script = "import os, socket, sys
def attempt(action):
    try: action(); return 'ok'
    except OSError: return 'denied'
own = os.environ['TMPDIR'] + '/own.sock'
server = socket.socket(socket.AF_UNIX); server.bind(own); server.listen()
print(*[attempt(lambda: socket.socket(socket.AF_UNIX).connect(path)) for path in [own, 'other.sock']])
paths = ['self/maps', f'{os.getpid()}/status', 'self/environ', f'{sys.argv[1]}/cmdline', f'self/../{sys.argv[1]}/stat']
print(*[attempt(lambda: open('/proc/' + path).read()) for path in paths], *os.listdir('/proc'))";
    world.write("work/script.py", script);
    let code = to_shell_code(&format!("/usr/bin/python3 script.py {}", std::process::id()));
    let value = get_value(&mut build_call(&world, &code, &["--allow-run", "--allow=preset:browser"]));
    assert_eq!(value, "ok denied\nok ok denied denied denied self");
}

#[test]
fn the_browser_preset_runs_chromium() {
    if !Path::new("/usr/bin/chromium").exists() {
        return eprintln!("skipped: /usr/bin/chromium is not installed");
    }
    let world = World::new();
    let page = world.write("work/page.html", "<script>document.write(6 * 7)</script>");
    let code = format!(
        "const flags = ['--headless', '--no-sandbox', '--disable-gpu', `--user-data-dir=${{process.env.TMPDIR}}/p`];
        const {{ execFileSync }} = await load('node:child_process');
        return execFileSync('/usr/bin/chromium', [...flags, '--dump-dom', 'file://{page}'], {{ encoding: 'utf8' }})"
    );
    let value = get_value(&mut build_call(&world, &code, &["--allow=preset:browser", "--timeout=120s"]));
    assert_contains(value.as_str().unwrap(), "<body>42</body>");
}

#[tokio::test]
async fn a_plugin_signals_its_own_child_and_no_other_process() {
    let world = World::new();
    let host = world.host().await;
    let probe = host.load(world.probe("p", json!({ "run": ["sleep"] }))).accept_all().await.unwrap();
    let code = "const child = new Deno.Command('sleep', { args: ['60'] }).spawn();
        process.kill(child.pid, 'SIGTERM');
        return (await child.status).signal";
    assert_eq!(crate::support::eval(&probe, code).await, "SIGTERM");
    let code = format!("try {{ process.kill({}, 0) }} catch (error) {{ return error.code }}", std::process::id());
    assert_eq!(crate::support::eval(&probe, &code).await, "EPERM");
}
