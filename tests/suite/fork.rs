//! `child_process.fork` and `process.execPath`, on a machine without Node.

use serde_json::{Value, json};

use crate::support::{Ran, World, assert_contains};

/// Runs `code`, which has `child_process` as `cp`, in the probe `p` with no program on `PATH`.
fn run_code(world: &World, code: &str, flags: &[&str]) -> Ran {
    let (probe, code) = (world.probe("p", json!({})), format!("const cp = await load('node:child_process'); {code}"));
    Ran::of(
        world.command(&[&["call", "--json", &*probe, "run", &*code], flags].concat()).env("PATH", world.path("home")),
    )
}

#[track_caller]
fn get_value(world: &World, code: &str) -> Value {
    run_code(world, code, &["--allow-run=node"]).ok().json()["value"].take()
}

#[test]
fn a_forked_module_exchanges_messages_and_exits_with_its_code() {
    let world = World::new();
    let reply = "process.once('message', (message) => {
        process.exitCode = 3;
        process.send([message, process.argv.slice(2), IS_MAIN], () => process.disconnect());
    });";
    world.write("plugins/p/child.cjs", reply.replace("IS_MAIN", "require.main === module"));
    world
        .write("plugins/p/child.mts", format!("await (0 as number); {}", reply.replace("IS_MAIN", "import.meta.main")));
    for (file, serialization) in [("child.cjs", "json"), ("child.mts", "advanced")] {
        let code = format!(
            "const {{ once }} = await load('node:events');
            const child = cp.fork(`${{ctx.pluginDir}}/{file}`, ['--flag'], {{ env: {{}}, serialization: '{serialization}' }});
            child.send({{ count: 1 }});
            const [[message], [code]] = await Promise.all([once(child, 'message'), once(child, 'exit')]);
            return [message, code]"
        );
        assert_eq!(get_value(&world, &code), json!([[{ "count": 1 }, ["--flag"], true], 3]), "{file}");
    }
}

#[test]
fn exec_path_takes_nodes_command_line() {
    let world = World::new();
    world.write("work/preload.cjs", "globalThis.preloaded = 'yes'");
    let code = r#"const run = (args, input) => {
            const { status, stdout, stderr } = cp.spawnSync(process.execPath, args, { input, encoding: 'utf8' });
            return status === 0 ? stdout.trim() + stderr : [status, stderr.includes('broken')];
        };
        return [
            run(['-p', 'path.basename(process.argv[1])', 'a/b']),
            run(['--no-warnings', '-r', './preload.cjs', '-e', 'console.log(preloaded)']),
            run(['--input-type=module'], 'console.log(await 1 + "")'),
            run(['-e', 'setTimeout(() => { throw new Error("broken") })']),
            run(['-p', 'child_process.execFileSync(process.execPath, ["-p", "`nested`"]).toString()']),
            sh('node -p "`echo 6`*7+String()"'),
        ]"#;
    assert_eq!(get_value(&world, code), json!(["b", "yes", "1", [1, true], "nested", "42"]));
}

#[test]
fn a_child_needs_a_grant_and_has_only_the_plugins() {
    let world = World::new();
    let secret = world.write("home/secret", "secret");
    let script = format!("try {{ fs.readFileSync('{secret}', 'utf8') }} catch {{ 'denied' }}");
    let code = format!("return cp.execFileSync(process.execPath, ['-p', {}], {{ encoding: 'utf8' }})", json!(script));
    for flags in [&[][..], &["--allow-run=git"]] {
        assert_contains(run_code(&world, &code, flags).stdout, "--allow-run=node");
    }
    assert_eq!(get_value(&world, &code), "denied\n");
    assert_contains(std::fs::read_to_string(world.stored("p").join("audit.jsonl")).unwrap(), &format!("read:{secret}"));
}
