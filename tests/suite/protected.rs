//! Files that other programs execute or trust: a write grant covers one only if it names it.

use std::os::unix::fs::{PermissionsExt, symlink};

use plugcell::{ErrorCode, Host, Plugin};
use serde_json::json;

use crate::support::{World, assert_contains, eval, eval_fails};

/// Creates a repository in the workspace, and loads a probe that may write the workspace and `named_paths`.
async fn load_probe(world: &World, named_paths: &[&str]) -> (Host, Plugin) {
    for path in [".git/config", ".git/hooks/pre-commit", ".git/refs/heads/main", "app/.envrc", "notes.txt"] {
        world.write(&format!("work/{path}"), "original");
    }
    let named_rules = named_paths.iter().map(|path| format!("write:{path}"));
    let rules: Vec<String> = named_rules.chain(["read".to_owned(), "write".to_owned()]).collect();
    let host = world.host().await;
    let probe = host.load(world.probe("probe", json!({ "filesystem": rules }))).accept_all().await.unwrap();
    (host, probe)
}

/// Asserts that `code` is denied, with a help line that names `expected_path`.
async fn assert_denied(probe: &Plugin, code: &str, expected_path: &str) {
    let error = eval_fails(probe, code, ErrorCode::PermissionDenied).await;
    assert_contains(error.help.as_deref().unwrap_or_default(), expected_path);
}

#[tokio::test]
async fn a_workspace_grant_does_not_cover_protected_files() {
    let world = World::new();
    let (_host, probe) = load_probe(&world, &[]).await;
    world.write("work/.vscode/extensions.json", "{}");
    let paths =
        [".git/hooks/post-merge", ".git/commondir", "app/.git", ".ENVRC", "app/.mcp.json", ".vscode/tasks.json"];
    for path in paths {
        assert_denied(&probe, &format!("await Deno.writeTextFile('{path}', 'x')"), path).await;
        assert_denied(&probe, &format!("fs.writeFileSync('{path}', 'x')"), path).await;
        assert!(!world.path(&format!("work/{path}")).exists());
    }
}

#[tokio::test]
async fn no_operation_changes_a_protected_file() {
    let world = World::new();
    let (_host, probe) = load_probe(&world, &[]).await;
    let operations = [
        "fs.appendFileSync(path, 'x')",
        "fs.truncateSync(path)",
        "fs.chmodSync(path, 0o777)",
        "fs.fchmodSync(fs.openSync(path, 'r'), 0o777)",
        "await Deno.remove(path)",
        "await Deno.rename(path, 'moved')",
        "await Deno.rename('notes.txt', path)",
        "await Deno.copyFile('notes.txt', path)",
        "fs.cpSync('notes.txt', path)",
        "await Deno.link(path, 'alias')",
    ];
    let path = ".git/hooks/pre-commit";
    for operation in operations {
        assert_denied(&probe, &format!("const path = '{path}'; {operation}"), path).await;
    }
    assert_eq!(world.read(&format!("work/{path}")), "original");
    assert_eq!(world.path(&format!("work/{path}")).metadata().unwrap().permissions().mode() & 0o111, 0);
}

#[tokio::test]
async fn a_directory_is_checked_at_both_ends() {
    let world = World::new();
    let (_host, probe) = load_probe(&world, &[]).await;
    world.write("work/staging/tasks.json", "{}");
    assert_denied(&probe, "await Deno.rename('staging', '.vscode')", ".vscode/tasks.json").await;
    assert_denied(&probe, "fs.cpSync('staging', '.vscode', { recursive: true })", ".vscode/tasks.json").await;
    assert_denied(&probe, "await Deno.rename('staging', 'app/.git')", "app/.git").await;
    assert_denied(&probe, "await Deno.rename('app', 'moved')", "app/.envrc").await;
    assert_denied(&probe, "await Deno.remove('app', { recursive: true })", "app/.envrc").await;
    let from_temp = "const directory = await Deno.makeTempDir();
        await Deno.writeTextFile(`${directory}/.envrc`, 'x');
        await Deno.rename(directory, 'imported');";
    assert_denied(&probe, from_temp, "imported/.envrc").await;
    eval(&probe, "await Deno.rename('staging', 'moved'); await Deno.remove('moved', { recursive: true })").await;
}

#[tokio::test]
async fn both_the_written_path_and_the_real_path_are_checked() {
    let world = World::new();
    let (_host, probe) = load_probe(&world, &[]).await;
    for (target, link) in [(".git/hooks", "hooks"), (".mcp.json", "dangling"), ("notes.txt", ".npmrc")] {
        symlink(target, world.path(&format!("work/{link}"))).unwrap();
    }
    for (path, expected_path) in [("hooks/a", ".git/hooks/a"), ("dangling", ".mcp.json"), (".npmrc", ".npmrc")] {
        assert_denied(&probe, &format!("await Deno.writeTextFile('{path}', 'x')"), expected_path).await;
        assert_denied(&probe, &format!("await Deno.copyFile('app/.envrc', '{path}')"), expected_path).await;
    }
}

#[tokio::test]
async fn sqlite_cannot_create_a_protected_file() {
    let world = World::new();
    let (_host, probe) = load_probe(&world, &[]).await;
    let prelude = "const { DatabaseSync, backup } = await load('node:sqlite');";
    eval(&probe, &format!("{prelude} new DatabaseSync('plain.db').exec('create table t(a)')")).await;
    for code in ["new DatabaseSync('.envrc')", "await backup(new DatabaseSync('plain.db'), '.envrc')"] {
        assert!(probe.call("run", format!("{prelude} {code}")).await.is_err(), "{code}");
        assert!(!world.path("work/.envrc").exists(), "{code}");
    }
}

#[tokio::test]
async fn named_files_other_files_and_the_plugins_own_directories_are_writable() {
    let world = World::new();
    let (_host, probe) = load_probe(&world, &[".git/hooks", "app/.envrc"]).await;
    for path in [".git/hooks/post-merge", "app/.envrc", ".git/refs/heads/config", ".gitignore"] {
        eval(&probe, &format!("await Deno.writeTextFile('{path}', 'x')")).await;
    }
    eval(&probe, "await Deno.writeTextFile(`${process.env.XDG_DATA_HOME}/.npmrc`, 'x')").await;
    assert_eq!(eval(&probe, "return await Deno.readTextFile('.git/config')").await, "original");
    assert_denied(&probe, "await Deno.writeTextFile('.git/config', 'x')", ".git/config").await;
}
