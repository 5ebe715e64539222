//! Files at the edge of the grants: error codes, the directories above, symbolic links and SQLite.

use plugcell::ErrorCode::PermissionDenied;
use plugcell::Plugin;
use serde_json::{Value, json};

use crate::support::{World, assert_contains, eval, eval_fails};

async fn load_probe(world: &World, permissions: Value) -> Plugin {
    world.host().await.load(world.probe("p", permissions)).accept_all().await.unwrap()
}

async fn get_error_code(probe: &Plugin, expression: &str) -> Value {
    eval(probe, &format!("try {{ await {expression}; return null }} catch (error) {{ return error.code }}")).await
}

#[tokio::test]
async fn a_denied_read_looks_the_same_whether_or_not_the_file_exists() {
    let world = World::new();
    world.write("work/present/file", "private");
    let probe = load_probe(&world, json!({})).await;
    for path in ["present/file", "present", "absent"] {
        for method in ["readFile", "stat", "lstat", "access", "readdir", "realpath", "readlink", "opendir"] {
            for expression in [format!("fs.{method}Sync('{path}')"), format!("fs.promises.{method}('{path}')")] {
                assert_eq!(get_error_code(&probe, &expression).await, "ENOENT", "{expression}");
            }
        }
        let optional_stat = format!("return fs.statSync('{path}', {{ throwIfNoEntry: false }}) === undefined");
        assert_eq!(eval(&probe, &optional_stat).await, true);
        for method in ["readFileSync", "statSync", "accessSync"] {
            let error = eval_fails(&probe, &format!("fs.{method}('{path}')"), PermissionDenied).await;
            assert_contains(error.help.as_deref().unwrap(), "read");
        }
    }
    for expression in ["fs.writeFileSync('a', '')", "fetch('http://127.0.0.1:8080')"] {
        assert_eq!(get_error_code(&probe, expression).await, "EACCES", "{expression}");
    }
}

#[tokio::test]
async fn guards_and_writers_are_not_told_that_a_file_is_absent() {
    for permissions in [json!({ "services": ["calls"] }), json!({ "filesystem": ["write"] })] {
        let world = World::new();
        world.write("work/rules.json", "{}");
        let probe = load_probe(&world, permissions).await;
        assert_eq!(get_error_code(&probe, "fs.readFileSync('rules.json')").await, "EACCES");
    }
}

#[tokio::test]
async fn parent_directories_and_recursive_mkdir_cause_no_denial() {
    let world = World::new();
    world.write("work/out/file", "");
    let probe = load_probe(&world, json!({ "filesystem": ["write:out"] })).await;
    let code = "const directories = ['/', '..', '.', process.env.HOME, 'out'];
        fs.mkdirSync('.', { recursive: true });
        fs.writeFileSync('/dev/null', 'x');
        return [
            directories.every((path) => fs.existsSync(path) && fs.statSync(path).isDirectory()),
            (await fs.promises.lstat('..')).mtimeMs,
            fs.mkdirSync('out/a/b', { recursive: true }),
            await fs.promises.mkdir('out/a/b/c/d', { recursive: true }),
        ]";
    assert_eq!(eval(&probe, code).await, json!([true, 0, world.path("work/out/a"), world.path("work/out/a/b/c")]));
    assert!(!world.logs().contains("denied"), "{}", world.logs());
    eval_fails(&probe, "fs.readdirSync('..')", PermissionDenied).await;
}

#[test]
fn the_help_for_a_write_in_the_store_names_the_data_directory() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let ran = world.run(&["call", &probe, "run", "fs.writeFileSync(`${ctx.dataDir}/../memory.json`, '')"]);
    let ran = ran.fails(1, &format!("its data directory, {}", world.stored("p").join("data").display()));
    assert!(!ran.stderr.contains("--allow-write="), "{}", ran.stderr);
}

#[tokio::test]
async fn links_work_inside_a_write_grant() {
    let world = World::new();
    world.write("work/from/file", "text");
    let probe = load_probe(&world, json!({ "filesystem": ["read", "write"] })).await;
    let code = "fs.symlinkSync('file', 'from/link');
        await fs.promises.symlink('../work/from', 'directory');
        await Deno.symlink('new', 'dangling');
        fs.writeFileSync('dangling', 'created');
        fs.cpSync('from', 'copy', { recursive: true, verbatimSymlinks: true });
        fs.renameSync('copy', 'moved');
        const texts = ['directory/link', 'new', 'moved/link'].map((path) => fs.readFileSync(path, 'utf8'));
        fs.unlinkSync('directory');
        return [...texts, fs.readlinkSync('moved/link')]";
    assert_eq!(eval(&probe, code).await, json!(["text", "created", "text", "file"]));
    assert_eq!(get_error_code(&probe, "fs.symlinkSync('new', 'dangling')").await, "EEXIST");
}

#[tokio::test]
async fn links_stay_within_the_grants() {
    let world = World::new();
    let (private, read_only) = (world.write("home/private", "private"), world.write("work/source", "source"));
    world.write("work/out/.git/config", "original");
    world.write("work/out/cache/file", "");
    let probe = load_probe(&world, json!({ "filesystem": ["read", "write:out", "write:out/cache"] })).await;
    let setup = format!(
        "fs.symlinkSync('{read_only}', 'out/source'); fs.symlinkSync('.git/config', 'out/config');
        fs.mkdirSync('out/a/b', {{ recursive: true }}); fs.symlinkSync('../../../home', 'out/a/b/up');
        fs.symlinkSync('a', 'out/alias')"
    );
    eval(&probe, &setup).await;
    for code in [
        &format!("fs.symlinkSync('{private}', 'out/private')"),
        "fs.symlinkSync('alias/../a', 'out/indirect')",
        "fs.symlinkSync('source', 'outside')",
        "fs.writeFileSync('out/source', 'x')",
        "fs.chmodSync('out/source', 0o777)",
        "await fs.promises.writeFile('out/config', 'x')",
        "fs.symlinkSync('a', 'out/.envrc')",
        "fs.symlinkSync('a', 'out/.vscode')",
        "fs.renameSync('out/alias', 'out/.vscode')",
        "fs.linkSync('out/alias', 'out/.cargo')",
        "fs.renameSync('out/a/b', 'out/b')",
        "fs.rmSync('out/cache', { recursive: true }); fs.symlinkSync('..', 'out/cache')",
    ] {
        eval_fails(&probe, code, PermissionDenied).await;
    }
    let retarget = "const descriptor = fs.openSync('out/source', 'r');
        fs.unlinkSync('out/source'); fs.writeFileSync('out/source', '');
        fs.fchmodSync(descriptor, 0o777)";
    probe.call("run", retarget).await.unwrap_err();
    assert_eq!([world.read("work/source"), world.read("work/out/.git/config")], ["source", "original"]);
}

#[tokio::test]
async fn a_link_that_changes_during_an_operation_gives_no_access() {
    let world = World::new();
    world.write("work/.envrc", "original");
    let probe = load_probe(&world, json!({ "filesystem": ["read", "write"] })).await;
    let code = "for (let index = 0; index < 200; index++) {
            fs.rmSync('link', { force: true });
            const operations = [Deno.writeTextFile('link', 'x'), Deno.truncate('link'), Deno.chmod('link', 0o777)];
            const settled = Promise.allSettled(operations);
            fs.symlinkSync('.envrc', 'next'); fs.renameSync('next', 'link');
            await settled;
        }
        return fs.statSync('.envrc').mode & 0o111";
    assert_eq!(eval(&probe, code).await, 0);
    assert_eq!(world.read("work/.envrc"), "original");
}

#[tokio::test]
async fn sqlite_attaches_and_vacuums_within_the_grants() {
    let world = World::new();
    let private = world.write("home/private.db", "");
    let probe = load_probe(&world, json!({ "filesystem": ["read", "write"] })).await;
    let prelude = "const database = new (await load('node:sqlite')).DatabaseSync(':memory:');";
    let code = "database.exec(`create table t(a); insert into t values (7); vacuum; vacuum into 'copy.db';
            attach 'copy.db' as copy; insert into copy.t values (8)`);
        return database.prepare('select sum(a) total from copy.t').get().total";
    assert_eq!(eval(&probe, &format!("{prelude} {code}")).await, 15);
    for (statement, expected) in
        [(format!("attach '{private}' as other"), "private.db"), ("vacuum into '.envrc'".to_owned(), ".envrc")]
    {
        let error = probe.call("run", format!("{prelude} database.exec(`{statement}`)")).await.unwrap_err();
        assert_contains(error.help.as_deref().unwrap(), expected);
    }
    assert!(!world.path("work/.envrc").exists());
}
