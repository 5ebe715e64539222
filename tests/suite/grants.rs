//! Files, programs and the environment, through `ctx.sandbox`, `Deno.*` and `node:*` alike.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::os::unix::process::CommandExt;

use plugcell::ErrorCode::{PermissionDenied, PluginError};
use plugcell::{Event, Permission};
use serde_json::json;

use crate::support::{Ran, World, assert_contains, eval, eval_fails};

const READS: [&str; 4] = [
    "ctx.sandbox.readFile(p)",
    "Deno.readTextFile(p)",
    "fs.readFileSync(p, 'utf8')",
    "fetch(`file://${p}`).then((r) => r.text())",
];
const WRITES: [&str; 3] = ["ctx.sandbox.writeFile(p, 'x')", "Deno.writeTextFile(p, 'x')", "fs.writeFileSync(p, 'x')"];
const METADATA: [&str; 6] = [
    "ctx.sandbox.stat(p)",
    "Deno.stat(p)",
    "fs.chmodSync(p, 0o777)",
    "fs.promises.utimes(p, 0, 0)",
    "Deno.realPath(p)",
    "Deno.watchFs(p).close()",
];

fn on(path: impl std::fmt::Display, expression: &str) -> String {
    format!("const p = {}; return await {expression}", json!(path.to_string()))
}

#[tokio::test]
async fn a_file_grant_is_its_tree_and_nothing_near_it() {
    let world = World::new();
    let (inside, outside) = (world.write("work/data/a.txt", "inside"), world.write("work/datafoo/b.txt", "outside"));
    symlink(&outside, world.path("work/data/link")).unwrap();
    symlink(world.path("work/datafoo"), world.path("work/data/directory")).unwrap();
    let probe = world.probe("p", json!({ "filesystem": ["read:data", "write:data"] }));
    let probe = world.host().await.load(probe).accept_all().await.unwrap();
    for read in READS {
        assert_eq!(eval(&probe, &on(&inside, read)).await, "inside");
    }
    let data = world.path("work/data").display().to_string();
    for path in [outside, format!("{data}/../datafoo/b.txt"), format!("{data}/link"), format!("{data}/directory/b.txt")]
    {
        for attempt in READS[..3].iter().chain(&WRITES).chain(&METADATA) {
            eval_fails(&probe, &on(&path, attempt), PermissionDenied).await;
        }
        probe.call("run", on(&path, READS[3])).await.unwrap_err();
        assert_eq!(eval(&probe, &on(&path, "fs.existsSync(p)")).await, false);
    }
    eval_fails(&probe, &on(format!("{data}/directory"), "Deno.watchFs(p).close()"), PermissionDenied).await;
    assert_eq!(world.read("work/datafoo/b.txt"), "outside");

    // A watch of the whole tree hears nothing through the link.
    eval(&probe, &on(&data, "void (globalThis.heard = Deno.watchFs(p)[Symbol.asyncIterator]().next())")).await;
    world.write("work/datafoo/b.txt", "changed");
    world.write("work/data/a.txt", "changed");
    assert_eq!(eval(&probe, "return (await heard).value.paths").await, json!([inside]));
}

#[tokio::test]
async fn copying_needs_only_its_source_and_target() {
    let world = World::new();
    world.write("work/from/a.txt", "a");
    world.write("work/from/deep/skipped.txt", "b");
    let probe = world.probe("p", json!({ "filesystem": ["read", "write"] }));
    let probe = world.host().await.load(probe).accept_all().await.unwrap();
    let copies = "fs.cpSync('from/a.txt', 'b.txt');
        await fs.promises.cp('from', 'new/to', { recursive: true, filter: async (path) => !path.includes('skipped') });
        fs.cpSync('from/deep/skipped.txt', 'b.txt', { force: false });
        return fs.readdirSync('new/to', { recursive: true }).sort()";
    assert_eq!(eval(&probe, copies).await, json!(["a.txt", "deep"]));
    assert_eq!([world.read("work/b.txt"), world.read("work/new/to/a.txt")], ["a", "a"]);
    for (arguments, code) in [
        ("'b.txt', './b.txt'", "ERR_FS_CP_EINVAL"),
        ("'from', 'from/deep/in', { recursive: true }", "ERR_FS_CP_EINVAL"),
        ("'from', 'other'", "ERR_FS_EISDIR"),
        ("'from', 'b.txt', { recursive: true }", "ERR_FS_CP_DIR_TO_NON_DIR"),
        ("'b.txt', 'from'", "ERR_FS_CP_NON_DIR_TO_DIR"),
        ("'b.txt', 'from/a.txt', { force: false, errorOnExist: true }", "ERR_FS_CP_EEXIST"),
        ("'missing', 'b.txt'", "ENOENT"),
    ] {
        assert_eq!(
            eval(&probe, &format!("try {{ fs.cpSync({arguments}) }} catch (e) {{ return e.code }}")).await,
            code
        );
    }
    eval_fails(&probe, "fs.cpSync('b.txt', '../b.txt')", PermissionDenied).await;
}

#[tokio::test]
async fn reading_does_not_include_writing_and_capabilities_mean_the_workspace() {
    let world = World::new();
    let (file, elsewhere) = (world.write("work/a.txt", "a"), world.write("temp/b.txt", "b"));
    let plugin = world.probe("p", json!(null));
    world.write("plugins/p/manifest.json", r#"{ "name": "p", "capabilities": ["tools", "fs:read"] }"#);
    let probe = world.host().await.load(&plugin).await.unwrap();
    assert_eq!(eval(&probe, "return Deno.readTextFileSync('a.txt')").await, "a");
    eval_fails(&probe, &on(elsewhere, READS[1]), PermissionDenied).await;
    for write in WRITES {
        eval_fails(&probe, &on(&file, write), PermissionDenied).await;
        eval_fails(&probe, &on(format!("{plugin}/mod.ts"), write), PermissionDenied).await;
    }
}

#[test]
fn a_denial_names_the_plugin_the_access_the_line_and_the_flag() {
    let world = World::new();
    let plugin = world.capabilities("weather", json!({}), "\nget: () => Deno.readTextFile('/etc/passwd')");
    let ran = world.run(&["call", &plugin, "get"]).fails(1, "error: plugin \"weather\" may not read /etc/passwd");
    assert_contains(&ran.stderr, "mod.ts:2:17");
    assert_contains(
        &ran.stderr,
        "help: add \"read:/etc/passwd\" to permissions.filesystem in manifest.json, or pass --allow-read=/etc/passwd",
    );
    world.run(&["call", &plugin, "get", "--allow-read=/etc/passwd"]).ok();
    world.run(&["call", &plugin, "get", "--allow-read=/etc", "--deny-read=/etc/passwd"]).fails(1, "may not read");
}

#[tokio::test]
async fn denials_are_events_even_when_caught_in_hot_code_and_accesses_are_on_request() {
    let world = World::new();
    let host = world.builder().audit_everything().build().await.unwrap();
    let probe = host.load(world.probe("p", json!({ "filesystem": ["write:out"] }))).accept_all().await.unwrap();
    let mut events = host.events();
    eval(&probe, "Deno.writeTextFileSync('out/a', ''); try { Deno.statSync('/etc/passwd') } catch {}").await;
    let audits: Vec<_> = std::iter::from_fn(|| events.try_recv().ok())
        .filter_map(|event| if let Event::Audit(audit) = event { Some((audit.access, audit.allowed)) } else { None })
        .collect();
    let written = Permission::Write(Some(world.path("work/out/a")));
    assert_eq!(audits, [(written, true), (Permission::Read(Some("/etc/passwd".into())), false)]);
    let hot = "const poke = (p) => { try { Deno.removeSync(p) } catch (e) { return e.message } };
        let last; for (let i = 0; i < 30000; i++) last = poke('/etc/nothing'); return last";
    assert_contains(eval(&probe, hot).await.as_str().unwrap(), "may not write /etc/nothing");
}

#[test]
fn sensitive_permissions_are_withheld_until_accepted() {
    let world = World::new();
    let probe = world.probe("p", json!({ "env": ["THE_NAME"], "filesystem": ["read:/etc/passwd"] }));
    let code =
        "return [Deno.env.get('THE_NAME'), process.env.THE_NAME, process.env.OTHER, fs.existsSync('/etc/passwd')]";
    let run = |flags: &[&str]| {
        Ran::of(world.command(&[&["call", &probe, "run", code], flags].concat()).env("THE_NAME", "x").env("OTHER", "y"))
            .ok()
    };
    assert_eq!(run(&[]).json(), json!([null, null, null, false]));
    assert_contains(run(&[]).stderr, "withheld: it asks to read the environment variable THE_NAME; accept with --yes");
    assert_eq!(run(&["--yes"]).json(), json!(["x", "x", null, true]));
    assert_eq!(run(&["--yes", "--deny-env"]).json(), json!([null, null, null, true]));
}

#[tokio::test]
async fn consent_is_asked_for_once_and_remembered() {
    let world = World::new();
    let path = world.probe("p", json!({ "run": ["true"] }));
    let first = world.host().await.load(&path).ask(|name, asked| name == "p" && asked.len() == 1).await.unwrap();
    let second = world.host().await.load(&path).ask(|_, _| panic!("asked again")).await.unwrap();
    assert!(first.describe().withheld.is_empty() && second.describe().withheld.is_empty());
    let impostor = world.plugin(
        "other",
        &[("manifest.json", &world.read("plugins/p/manifest.json")), ("mod.ts", "export const tools = []")],
    );
    assert_eq!(world.host().await.load(impostor).await.unwrap().describe().withheld.len(), 1);
}

#[test]
fn permissions_in_code_apply_after_loading_and_early_io_says_so() {
    let world = World::new();
    world.write("work/a.txt", "a");
    let definition = "export default { permissions: { filesystem: ['read:a.txt'] }, capabilities: { get: () => Deno.readTextFile('a.txt') } };";
    assert_eq!(world.value(&[&world.write("plugins/late.ts", definition), "get"]), "a");
    let early = world.write("plugins/early.ts", format!("await Deno.readTextFile('a.txt'); {definition}"));
    world.run(&["call", &early, "get"]).fails(2, "I/O during load needs a manifest.json or flags");
}

#[test]
fn no_grant_contains_the_store_and_the_home_folder_is_no_workspace() {
    let world = World::new();
    world.write("home/private.txt", "private");
    let probe = world.probe("p", json!({ "filesystem": ["read"] }));
    let everything = format!("--allow-read={}", world.path("").display());
    world.run(&["call", &probe, "echo", &everything]).fails(2, "no grant may contain the store");
    let code = on(world.path("home/private.txt").display(), READS[1]);
    Ran::of(world.command(&["call", &probe, "run", &code]).current_dir(world.path("home")))
        .fails(1, "there is no workspace");
    assert_eq!(world.value(&[&probe, "run", "return (await load('os')).homedir()"]), json!(world.path("home")));
}

#[tokio::test]
async fn what_a_cell_cannot_look_up_is_answered_as_node_would() {
    let world = World::new();
    let probe = world.host().await.load(world.probe("p", json!({}))).await.unwrap();
    let code = "const os = await load('os'); return os.cpus().length === os.availableParallelism()";
    assert_eq!(eval(&probe, code).await, true);
    assert_eq!(
        eval(&probe, "try { (await load('fs')).statSync('') } catch ({ code }) { return code }").await,
        "ENOENT"
    );
}

#[tokio::test]
async fn without_a_run_grant_nothing_is_executed() {
    let world = World::new();
    let probe = world.host().await.load(world.probe("p", json!({}))).await.unwrap();
    eval_fails(&probe, "new Deno.Command('/bin/true').outputSync()", PermissionDenied).await;
    assert_contains(eval_fails(&probe, "sh('echo ran')", PermissionDenied).await.to_string(), "may not run");
}

#[tokio::test]
async fn a_list_of_programs_holds_through_a_shell() {
    let world = World::new();
    let probe = world.host().await.load(world.probe("p", json!({ "run": ["cat"] }))).accept_all().await.unwrap();
    assert_eq!(eval(&probe, "return sh('echo hi | cat')").await, "hi");
    eval_fails(&probe, "new Deno.Command('ls').outputSync()", PermissionDenied).await;
    for command in ["ls", "cat /bin/ls > copy; /lib64/ld-linux-x86-64.so.2 /bin/ls"] {
        probe.call("run", format!("return sh('{command}')")).await.unwrap_err();
    }
    assert_contains(eval_fails(&probe, "sh('ls')", PluginError).await.help.as_ref().unwrap(), "--allow-run");
}

#[test]
fn a_subprocess_has_only_the_granted_variables() {
    let world = World::new();
    let mut command = world.command(&[
        "call",
        "--yes",
        &world.probe("p", json!({ "run": ["env"], "env": ["SHARED_*"] })),
        "run",
        "return sh('env')",
    ]);
    let printed = Ran::of(command.env("SHARED_ONE", "1").env("PRIVATE_KEY", "2")).ok().stdout;
    let ours = ["HOME", "PATH", "PWD", "TMPDIR", "TZ", "DSH_HOME", "XDG_", "GIT_CONFIG_GLOBAL", "SHLVL", "_="];
    assert_eq!(
        printed.lines().filter(|line| !ours.iter().any(|name| line.starts_with(name))).collect::<Vec<_>>(),
        ["SHARED_ONE=1"]
    );
}

#[test]
fn a_real_git_commit_works_with_and_without_the_users_config() {
    let world = World::new();
    world.write("home/.gitconfig", "[user]\nname = From Home\nemail = home@example.com\n");
    let probe = world.probe("p", json!({ "run": ["git"] }));
    let commit = |options| {
        format!("return sh('git init -q . && git {options} commit -q --allow-empty -m hi && git log -1 --format=%an')")
    };
    assert_eq!(
        world.value(&[&probe, "run", &commit("-c user.name=Given -c user.email=a@example.com"), "--yes"]),
        "Given"
    );
    assert_eq!(world.value(&[&probe, "run", &commit(""), "--yes", "--allow=preset:git"]), "From Home");
}

/// Each of these must fail for a plugin that may run anything. `$HOST` is the host's process.
const ESCAPES: [&str; 8] = [
    "cat $ROOT/home/private.txt",
    "cat $ROOT/store/config.json",
    "ls $ROOT/store/data/plugins",
    "echo x > $ROOT/plugins/p/mod.ts",
    "cat link",
    "cat /proc/$HOST/environ",
    "kill -0 $HOST",
    "unshare -U true",
];

/// Runs the probe in a shell that first becomes the host, so that the host's id is known.
fn subprocesses_stay_confined(landlock: &str, user: Option<u32>) {
    let world = World::new();
    symlink(world.write("home/private.txt", "private"), world.path("work/link")).unwrap();
    world.write("store/config.json", "{}");
    let probe = world.probe("p", json!({ "run": ["*"], "env": ["HOST", "ROOT"] }));
    let code = format!(
        "const child = new Deno.Command('sleep', {{ args: ['60'] }}).spawn(); child.kill('SIGKILL');
        const escaped = {}.filter((command) => {{ try {{ sh(command); return true }} catch {{ return false }} }});
        return [escaped, (await child.status).signal, sh('echo ok > a && cat a')]",
        json!(ESCAPES)
    );
    let mut shell = std::process::Command::new("sh");
    let program = world.path("plugcell");
    std::fs::hard_link(crate::support::PROGRAM, &program)
        .or_else(|_| std::fs::copy(crate::support::PROGRAM, &program).map(drop))
        .unwrap();
    shell.args(["-c", "HOST=$$ exec \"$@\"", "sh"]).arg(program).args(["call", "--yes", &probe, "run", &code]);
    shell.envs(world.command(&[]).get_envs().map(|(name, value)| (name, value.unwrap())));
    shell.current_dir(world.path("work")).env("ROOT", world.path("")).env("PLUGCELL_LANDLOCK_ABI", landlock);
    if let Some(user) = user {
        for directory in ["", "work", "store"] {
            std::fs::set_permissions(world.path(directory), PermissionsExt::from_mode(0o777)).unwrap();
        }
        shell.uid(user).gid(user).env("PATH", "/usr/bin:/bin");
    }
    assert_eq!(Ran::of(&mut shell).ok().json(), json!([[], "SIGKILL", "ok"]));
}

#[test]
fn subprocesses_stay_confined_on_new_and_old_kernels_as_root_and_as_a_user() {
    const NOBODY: u32 = 65534;
    let users = if nix::unistd::geteuid().is_root() { vec![None, Some(NOBODY)] } else { vec![None] };
    for user in users {
        for landlock in ["9", "4", "1"] {
            subprocesses_stay_confined(landlock, user);
        }
    }
}

#[test]
fn without_landlock_nothing_runs_unless_the_operator_says_so() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let run = |flags: &[&str]| {
        Ran::of(
            world
                .command(&[&["call", &probe, "run", "Deno.statSync('/etc')"], flags].concat())
                .env("PLUGCELL_LANDLOCK_ABI", "0"),
        )
    };
    run(&[]).fails(2, "--unconfined");
    run(&["--unconfined"]).fails(1, "may not read /etc");
}

#[tokio::test]
async fn a_cell_holds_only_its_own_descriptors() {
    let world = World::new();
    let host = world.host().await;
    let mut probes = Vec::new();
    for name in ["a", "b", "c"] {
        probes.push(host.load(world.probe(name, json!({}))).await.unwrap());
    }
    let descriptors = |probe: &plugcell::Plugin| -> std::collections::BTreeSet<String> {
        let entries = std::fs::read_dir(format!("/proc/{}/fd", probe.status().pid.unwrap())).unwrap().flatten();
        let targets = entries.filter_map(|entry| Some(std::fs::read_link(entry.path()).ok()?.display().to_string()));
        targets.filter(|target| target != "/dev/null" && !target.starts_with("anon_inode:")).collect()
    };
    assert!(
        descriptors(&probes[0]).is_disjoint(&descriptors(&probes[2])),
        "{:?}",
        probes.iter().map(descriptors).collect::<Vec<_>>()
    );
}

#[tokio::test]
async fn a_plugins_own_directories_are_usable_however_its_other_grants_sort() {
    for grant_count in 0..6 {
        let world = World::new();
        let paths = (0..grant_count).map(|index| world.write(&format!("home/{index}/file"), ""));
        let rules: Vec<_> = paths.flat_map(|path| [format!("read:{path}"), format!("write:{path}")]).collect();
        let probe = world.probe("p", json!({ "filesystem": rules }));
        let probe = world.host().await.load(probe).accept_all().await.unwrap();
        let code = "return ['XDG_DATA_HOME', 'XDG_CACHE_HOME'].map((name) => {
            Deno.writeTextFileSync(`${Deno.env.get(name)}/note`, 'kept');
            return Deno.readTextFileSync(`${Deno.env.get(name)}/note`);
        })";
        assert_eq!(eval(&probe, code).await, json!(["kept", "kept"]), "with {grant_count} other grants");
    }
}
