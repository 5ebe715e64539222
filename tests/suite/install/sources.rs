//! Each kind of install source.

use std::fs;
use std::process::Command;

use serde_json::json;
use sha2::{Digest, Sha256};
use tar::EntryType;

use super::{assert_nothing_left, format_code, format_manifest, list_installed, publish, write_plugin};
use crate::registry::{Online, Site, raw_tarball, tarball, zip};
use crate::support::{Ran, World, assert_contains};

#[test]
fn a_published_dsh_plugin_is_installed_from_npm() {
    let (world, name) = (World::new(), "@deepseek-ai/dsh-tool-todo");
    // The machine's own .npmrc says where npm is.
    let npmrc =
        std::env::var_os("NPM_CONFIG_USERCONFIG").unwrap_or(std::env::home_dir().unwrap().join(".npmrc").into());
    let source = format!("npm:{name}@0.1.0-rc.8");
    let mut install = world.command(&["install", &source, "--yes", "--config=allowParallelInProgress=false"]);
    Ran::of(install.env("NPM_CONFIG_USERCONFIG", npmrc)).ok();
    let todos = r#"{ "todos": [{ "content": "water the plants", "status": "pending" }] }"#;
    assert_contains(world.value(&[name, "todo_write", todos, "--deny-net"]).to_string(), "water the plants");
}

#[test]
fn a_lone_file_takes_along_what_it_imports_and_nothing_else() {
    let world = World::new();
    world.write("plugins/mine/lib/word.ts", "export { default } from 'tiny';");
    world.write("plugins/node_modules/tiny/index.js", "module.exports = require('@s/tinier');");
    world.write("plugins/node_modules/tiny/package.json", r#"{ "dependencies": { "@s/tinier": "1" } }"#);
    world.write("plugins/node_modules/@s/tinier/index.js", "module.exports = 'hello';");
    world.write("plugins/mine/diary.txt", "private");
    let file = world.write(
        "plugins/mine/greeter.ts",
        "import word from './lib/word.ts'; export default { capabilities: { get: () => word } };",
    );
    world.run(&["install", &file, "--yes"]).ok();
    fs::remove_dir_all(world.path("plugins")).unwrap();
    assert_eq!(world.value(&["greeter", "get"]), "hello");
    assert!(!world.stored("greeter").join("esm/mine/diary.txt").exists());
}

#[test]
fn an_allp_is_installed_if_its_entry_has_the_stated_hash() {
    let world = World::new();
    let hash: String = Sha256::digest(format_code("true")).iter().map(|byte| format!("{byte:02x}")).collect();
    let stated = format_manifest("packed", "1.0.0", json!({ "hash": hash }));
    let pack = |word| world.write("packed.allp", zip(&[("manifest.json", &stated), ("mod.ts", &format_code(word))]));
    world.run(&["install", &pack("tampered"), "--yes"]).fails(2, "mod.ts fails its integrity check");
    assert_nothing_left(&world);
    world.run(&["install", &pack("true"), "--yes"]).ok();
    assert_eq!(world.value(&["packed", "get"]), "true");
}

#[test]
fn an_npm_plugin_stays_in_its_range_and_runs_offline() {
    let online = Online::new();
    online.site.publish("lazy@1.0.0", json!({}), &[("index.js", "module.exports = 'late';")]);
    ["@s/p@1.0.0", "@s/p@2.0.0"].iter().for_each(|id| drop(publish(&online.site, id)));
    online.run(&["install", "npm:@s/p@^1", "--yes"]).ok();
    assert_contains(online.run(&["update"]).ok().stdout, "@s/p 1.0.0 is up to date");
    let code = "export default { capabilities: { get: async () => (await import('la' + 'zy')).default } };";
    online.site.publish(
        "@s/p@1.1.0",
        json!({ "type": "module", "dependencies": { "lazy": "^1" } }),
        &[("index.js", code)],
    );
    assert_contains(online.run(&["update", "--check"]).ok().stdout, "can be updated to 1.1.0");
    online.run(&["update", "@s/p"]).ok();
    let requests = online.site.requests();
    assert_eq!((online.value(&["@s/p", "get"]), online.site.requests()), (json!("late"), requests));
}

#[test]
fn the_projects_npmrc_is_honoured_and_remembered() {
    let (online, company) = (Online::new(), Site::new());
    online.world.write("work/.npmrc", format!("@co:registry={}", company.server.url("/")));
    publish(&company, "@co/p@1.0.0");
    online.run(&["install", "npm:@co/p", "--yes"]).ok();
    publish(&company, "@co/p@1.1.0");
    Ran::of(online.command(&["update"]).current_dir(online.world.path("temp"))).ok();
    assert_eq!((list_installed(&online.world), online.site.requests()), (vec!["@co/p@1.1.0".to_owned()], 0));
}

#[test]
fn a_jsr_plugin_goes_by_its_name_there() {
    let online = Online::new();
    publish(&online.site, "@jsr/me__tool@0.3.0");
    online.run(&["install", "jsr:@me/tool@0.3", "--yes"]).ok();
    assert_eq!(online.value(&["@me/tool", "get"]), "@jsr/me__tool@0.3.0");
}

#[test]
fn a_marketplace_plugin_comes_from_its_package_or_else_its_homepage() {
    let online = Online::new();
    let fields = json!({ "kind": "esm", "entryPoint": "mod.ts", "capabilities": ["tools"], "homepage": online.site.server.url("/me/shop") });
    online.site.file("/api/marketplace/plugins/shop/download", format_manifest("shop", "1.2.0", fields));
    online.run(&["install", "marketplace:shop", "--yes"]).fails(2, "the plugin's code is at none of");
    online.site.file("/me/shop/archive/refs/heads/main.tar.gz", tarball(&[("mod.ts", &format_code("homepage"))]));
    online.run(&["install", "marketplace:shop@^2", "--yes"]).fails(2, "does not match ^2");
    online.run(&["install", &format!("marketplace:127.0.0.1:{}/plugins/shop", online.site.server.port), "--yes"]).ok();
    assert_eq!(online.value(&["shop", "get"]), "homepage");
    online.site.file("/api/marketplace/plugins/shop/package", tarball(&[("mod.ts", &format_code("package"))]));
    online.run(&["install", "marketplace:shop@^1", "--yes"]).ok();
    assert_eq!(online.value(&["shop", "get"]), "package");
}

#[test]
fn a_url_may_be_a_module_an_archive_or_a_manifest() {
    let online = Online::new();
    online.site.file("/c/main.ts", format_code("c"));
    for (name, url) in [
        ("a", online.site.file("/a.ts", format_code("a"))),
        ("b", online.site.file("/b.tgz", tarball(&[("mod.ts", &format_code("b"))]))),
        ("c", online.site.file("/c/manifest.json", format_manifest("c", "1.0.0", json!({ "entryPoint": "main.ts" })))),
        ("d", format!("file://{}", write_plugin(&online.world, "d", "d", json!({})))),
    ] {
        online.run(&["install", &url, "--yes"]).ok();
        assert_eq!(online.value(&[name, "get"]), name);
    }
}

#[test]
fn a_git_url_gives_the_head_a_tag_or_the_highest_tag_of_a_range() {
    let online = Online::new();
    let repository = online.world.path("plugins/grown");
    let git = |words: &str| {
        let identity = ["-c", "user.name=test", "-c", "user.email=test@example.com"];
        Ran::of(
            Command::new("git").args(identity).args(words.split(' ')).env("HOME", &repository).current_dir(&repository),
        )
        .ok()
    };
    for version in ["1.0.0", "1.1.0", "2.0.0"] {
        write_plugin(&online.world, "grown", version, json!({}));
        for words in ["init", "add .", "commit -m release", &format!("tag v{version}"), "update-server-info"] {
            git(words);
        }
    }
    // Git's plainest protocol is these files, from any web server.
    for file in
        walkdir::WalkDir::new(repository.join(".git")).into_iter().flatten().filter(|file| file.path().is_file())
    {
        let path = file.path().strip_prefix(repository.join(".git")).unwrap();
        online.site.file(&format!("/grown.git/{}", path.display()), fs::read(file.path()).unwrap());
    }
    let (url, first) = (online.site.server.url("/grown.git"), git("rev-parse --short v1.0.0").stdout);
    for (reference, version) in [("", "2.0.0"), ("v1.0.0", "1.0.0"), ("semver:^1", "1.1.0"), (first.trim(), "1.0.0")] {
        online.run(&["install", &format!("{url}#{reference}"), "--yes"]).ok();
        assert_eq!(online.value(&["grown", "get"]), version);
    }
}

#[test]
fn a_source_is_called_without_being_installed_and_is_downloaded_once() {
    let online = Online::new();
    publish(&online.site, "p@1.0.0");
    online.world.write("store/config.json", r#"{ "plugins": { "p": { "apiKey": "the installed one's" } } }"#);
    assert_eq!([online.value(&["npm:p", "get"]), online.value(&["npm:p", "settings"])], [json!("p@1.0.0"), json!({})]);
    assert_eq!((list_installed(&online.world).len(), online.site.requests()), (0, 2));
}

#[test]
fn a_hostile_archive_is_refused_with_nothing_left_behind() {
    let world = World::new();
    let (outside, zeros) = (world.path("x").display().to_string(), vec![0; 40 << 20]);
    let tar = |name, kind, contents| {
        raw_tarball(&[("p/mod.ts", EntryType::Regular, format_code("").as_bytes()), (name, kind, contents)])
    };
    for (archive, words) in [
        (tar("p/../../../../../../x", EntryType::Regular, b"x"), "leads outside"),
        (tar(&outside, EntryType::Regular, b"x"), "leads outside"),
        (tar("p/link", EntryType::Symlink, b""), "is a link"),
        (tar("p/link", EntryType::Link, b""), "is a link"),
        (tar("p/pipe", EntryType::Fifo, b""), "neither a file nor a directory"),
        (tar("p/zeros", EntryType::Regular, &zeros), "expands to more than"),
        (zip(&[("..\\..\\x", "x")]), "leads outside"),
        (zip(&[("zeros", str::from_utf8(&zeros).unwrap())]), "expands to more than"),
        (zip(&[("mod.ts", "")]), "no manifest.json"),
        (b"plain text".to_vec(), "neither a zip nor a tar"),
    ] {
        world.run(&["install", &world.write("bad.allp", archive), "--yes"]).fails(2, words);
        assert_nothing_left(&world);
        assert!(!world.path("x").exists());
    }
}

#[test]
fn a_link_out_of_a_directory_is_refused() {
    let world = World::new();
    let plugin = write_plugin(&world, "p", "1.0.0", json!({}));
    std::os::unix::fs::symlink(world.write("home/key", "secret"), format!("{plugin}/key")).unwrap();
    world.run(&["install", &plugin, "--yes"]).fails(2, "\"key\" is a link that leads outside");
}
