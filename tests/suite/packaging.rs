//! Which files `pack` and `install` take from a directory, and where credentials may appear.

use std::fs;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::Command;

use serde_json::json;
use walkdir::WalkDir;

use crate::registry::{Files, Online};
use crate::support::{Ran, Server, World, respond};

const ENTRY: &str = "export default { capabilities: { get: () => 1 } };";
const MANIFEST: (&str, &str) = ("manifest.json", r#"{ "name": "p", "version": "1.0.0" }"#);

/// Returns the sorted relative paths of the files and links in `directory`.
fn list_files(directory: &Path) -> Vec<String> {
    let entries = WalkDir::new(directory)
        .min_depth(1)
        .into_iter()
        .map(Result::unwrap)
        .filter(|entry| !entry.file_type().is_dir());
    let mut files: Vec<String> =
        entries.map(|entry| entry.path().strip_prefix(directory).unwrap().display().to_string()).collect();
    files.sort();
    files
}

/// Installs `source`, which must be named `p`, and returns its installed files.
#[track_caller]
fn install_plugin(world: &World, source: &str) -> Vec<String> {
    world.run(&["install", source, "--yes"]).ok();
    list_files(&world.stored("p").join("esm"))
}

/// Asserts that `pack` and `install` both select exactly the space-separated `expected` files of `plugin`.
#[track_caller]
fn assert_selected(world: &World, plugin: &str, expected: &str) {
    let expected: Vec<&str> = expected.split(' ').collect();
    assert_eq!(world.run(&["pack", plugin, "-o", "p.allp", "--json"]).ok().json()["files"], json!(expected));
    assert_eq!(install_plugin(world, plugin), expected);
}

fn write_plugin(world: &World, files: &Files) -> String {
    world.plugin("p", &[[MANIFEST, ("mod.ts", ENTRY)].as_slice(), files].concat())
}

#[test]
fn env_files_are_left_out_even_behind_a_link() {
    let world = World::new();
    let names = [".env", ".env.local", ".env.example", ".envrc", "config/.env.production", "config/a.txt"];
    let plugin = write_plugin(&world, &names.map(|name| (name, "KEY=1")));
    symlink(".env", world.path("plugins/p/settings")).unwrap();
    assert_selected(&world, &plugin, ".env.example config/a.txt manifest.json mod.ts");
}

#[test]
fn nested_and_parent_ignore_files_apply_within_the_repository() {
    let world = World::new();
    world.write(".gitignore", "outside.txt");
    world.write("plugins/.git/HEAD", "");
    world.write("plugins/.gitignore", "*.pem\n.gitignore\n/p/local.json");
    let names = ["outside.txt", "key.pem", "local.json", "data/local.json", "data/public.pem", "data/cache/a"];
    let plugin = write_plugin(&world, &names.map(|name| (name, "")));
    world.write("plugins/p/data/.gitignore", "cache/\r\n!public.pem\r\n");
    assert_selected(&world, &plugin, "data/local.json data/public.pem manifest.json mod.ts outside.txt");
}

#[test]
fn npmignore_replaces_the_gitignore_of_its_directory() {
    let world = World::new();
    let files = [(".gitignore", "built.txt"), (".npmignore", "notes.txt\n.*"), ("built.txt", ""), ("notes.txt", "")];
    assert_selected(&world, &write_plugin(&world, &files), "built.txt manifest.json mod.ts");
}

#[test]
fn files_lists_what_ships_besides_the_imports_and_the_configuration() {
    let world = World::new();
    let files = [
        ("package.json", r#"{ "files": ["./assets/", "*.txt", "!assets/private"] }"#),
        ("mod.ts", "export default { capabilities: { get: async () => (await import('./lib/late.ts')).default } };"),
        ("lib/late.ts", "export default 2;"),
        ("tsconfig.json", r#"{ "extends": "./config/base" }"#),
        ("config/base.json", "{}"),
        (".gitignore", "assets\nlocal.*"),
    ];
    let plugin = write_plugin(&world, &files);
    for name in ["README.md", "a.txt", "local.txt", "lib/b.txt", "assets/c", "assets/local.json", "assets/private/d"] {
        world.write(&format!("plugins/p/{name}"), "");
    }
    let expected =
        "README.md a.txt assets/c config/base.json lib/late.ts manifest.json mod.ts package.json tsconfig.json";
    assert_selected(&world, &plugin, expected);
    assert_eq!(world.value(&["p", "get"]), 2);
}

#[test]
fn the_ignored_directory_of_the_entry_ships() {
    for pattern in ["dist", "/dist/", "dist/*", "dist/**"] {
        let (world, ignored) = (World::new(), format!(".gitignore\n{pattern}\n*.map"));
        let files = [
            MANIFEST,
            ("package.json", r#"{ "type": "module", "main": "dist/index.js" }"#),
            (".gitignore", ignored.as_str()),
            ("dist/index.js", ENTRY),
            ("dist/index.js.map", ""),
            ("dist/assets/page.html", ""),
        ];
        let expected = "dist/assets/page.html dist/index.js manifest.json package.json";
        assert_selected(&world, &world.plugin("p", &files), expected);
    }
}

#[test]
fn only_the_imported_and_listed_packages_of_node_modules_are_installed() {
    let world = World::new();
    let files = [
        (".gitignore", ".gitignore\nnode_modules"),
        ("package.json", r#"{ "dependencies": { "listed": "1" }, "devDependencies": { "unused": "1" } }"#),
        ("mod.ts", "import word from 'linked'; export default { capabilities: { get: () => word } };"),
        ("node_modules/.store/linked/index.js", "module.exports = require('@s/undeclared');"),
        ("node_modules/@s/undeclared/index.js", "module.exports = 'hello';"),
        ("node_modules/listed/data.txt", ""),
        ("node_modules/listed/.env", ""),
        ("node_modules/unused/index.js", ""),
    ];
    let plugin = write_plugin(&world, &files);
    symlink(".store/linked", world.path("plugins/p/node_modules/linked")).unwrap();
    let installed = install_plugin(&world, &plugin);
    let packages: Vec<&str> = installed.iter().filter_map(|path| path.strip_prefix("node_modules/")).collect();
    assert_eq!(packages, [".store/linked/index.js", "@s/undeclared/index.js", "linked", "listed/data.txt"]);
    fs::remove_dir_all(plugin).unwrap();
    assert_eq!(world.value(&["p", "get"]), "hello");
}

#[test]
fn an_npmrc_ships_its_registries_without_its_credentials() {
    let world = World::new();
    let npmrc = "@co:registry=https://user:secret@npm.co.test/\n//npm.co.test/:_authToken=secret\n";
    let plugin = write_plugin(&world, &[(".npmrc", npmrc), (".gitignore", ".*")]);
    let read_installed = || fs::read_to_string(world.stored("p").join("esm/.npmrc")).unwrap();
    assert_selected(&world, &plugin, ".npmrc manifest.json mod.ts");
    assert_eq!(read_installed(), "@co:registry=https://npm.co.test/\n");
    world.run(&["remove", "p", "--purge"]).ok();
    install_plugin(&world, "./p.allp");
    assert_eq!(read_installed(), "@co:registry=https://npm.co.test/\n");
}

#[test]
fn the_credentials_of_a_git_url_reach_the_server_and_no_command_line() {
    let online = Online::new();
    let server = Server::start(|_| respond(401, &[("www-authenticate", "Basic realm=\"git\"")], ""));
    let git = Ran::of(Command::new("sh").args(["-c", "command -v git"])).ok().stdout;
    let log = online.world.path("arguments.log");
    let script = format!("#!/bin/sh\nprintf '%s\\n' \"$*\" >>'{}'\nexec {} \"$@\"\n", log.display(), git.trim());
    fs::set_permissions(online.world.write("bin/git", script), fs::Permissions::from_mode(0o755)).unwrap();
    let search_path = format!("{}:{}", online.world.path("bin").display(), std::env::var("PATH").unwrap());
    // The Base64 of `user:hush@1` and of `hush:`.
    for (credentials, expected) in [("user:hush%401", "dXNlcjpodXNoQDE="), ("hush", "aHVzaDo=")] {
        let url = format!("http://{credentials}@127.0.0.1:{}/p.git", server.port);
        let result = Ran::of(online.command(&["install", &url, "--yes"]).env("PATH", &search_path));
        assert!(result.code != 0 && !result.stderr.contains("hush"), "{result:#?}");
        assert!(server.seen().iter().any(|request| request.headers.concat().contains(expected)));
    }
    let arguments = online.world.read("arguments.log");
    assert!(arguments.contains("fetch") && !arguments.contains("hush"), "{arguments}");
}
