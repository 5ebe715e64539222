//! Packages install as npm installs them: versions, lock files, overrides, hoisting, optional and bundled packages.

use std::os::unix::fs::{PermissionsExt, symlink};
use std::process::Command;
use std::sync::atomic::{AtomicUsize, Ordering};

use serde_json::{Value, json};

use crate::registry::{Online, Site};
use crate::support::{Ran, Server, World, respond};

/// Publishes a package that exports its id.
fn publish_leaf(site: &Site, id: &str, fields: Value) -> String {
    site.publish(id, fields, &[("index.js", &format!("module.exports = {id:?};"))])
}

/// Publishes a package that exports the package `name`.
fn publish_reexport(site: &Site, id: &str, fields: Value, name: &str) {
    site.publish(id, fields, &[("index.js", &format!("module.exports = require({name:?});"))]);
}

/// The code of a plugin whose tool `get` returns the default export of `specifier`.
fn format_importer(specifier: &str) -> String {
    format!("import value from {specifier:?}; export default {{ capabilities: {{ get: () => value }} }};")
}

/// Writes the plugin `p`, which imports the package `a`.
fn write_plugin(world: &World, package_json: Value) -> String {
    world.plugin("p", &[("package.json", &package_json.to_string()), ("mod.ts", &format_importer("a"))])
}

/// Asserts what the plugin `p` gets for the package `a`, both from its path and once it is installed.
#[track_caller]
fn assert_imported(online: &Online, package_json: Value, expected: &str) {
    let plugin = write_plugin(&online.world, package_json);
    assert_eq!(online.value(&[&plugin, "get"]), expected);
    online.run(&["install", &plugin, "--yes"]).ok();
    assert_eq!(online.value(&["p", "get"]), expected);
}

#[test]
fn a_deprecated_version_and_one_for_another_node_are_the_last_resort() {
    let online = Online::new();
    publish_leaf(&online.site, "a@1.0.0", json!({ "engines": { "node": ">=18" } }));
    publish_leaf(&online.site, "a@1.1.0", json!({ "deprecated": "use 1.0.0" }));
    publish_leaf(&online.site, "a@1.2.0", json!({ "engines": { "node": ">=99" } }));
    assert_imported(&online, json!({ "dependencies": { "a": "^1" } }), "a@1.0.0");
    assert_imported(&online, json!({ "dependencies": { "a": "^1.1" } }), "a@1.1.0");
}

#[test]
fn npms_lock_files_pin_nested_versions() {
    let packages = json!({
        "node_modules/a": { "version": "1.0.0" },
        "node_modules/b": { "version": "1.2.0" },
        "node_modules/a/node_modules/b": { "version": "1.1.0" },
    });
    let nested = json!({ "a": { "version": "1.0.0", "dependencies": { "b": { "version": "1.1.0" } } } });
    for (file, lock) in [
        ("package-lock.json", json!({ "packages": packages })),
        ("npm-shrinkwrap.json", json!({ "dependencies": nested })),
    ] {
        let online = Online::new();
        publish_reexport(&online.site, "a@1.0.0", json!({ "dependencies": { "b": "^1" } }), "b");
        for id in ["a@1.1.0", "b@1.1.0", "b@1.2.0", "b@1.3.0"] {
            publish_leaf(&online.site, id, json!({}));
        }
        online.world.write(&format!("plugins/p/{file}"), lock.to_string());
        assert_imported(&online, json!({ "files": [], "dependencies": { "a": "^1" } }), "b@1.1.0");
    }
}

#[test]
fn a_download_must_have_the_hash_in_npms_lock_file() {
    let online = Online::new();
    publish_leaf(&online.site, "a@1.0.0", json!({}));
    let lock = json!({ "packages": { "node_modules/a": { "version": "1.0.0", "integrity": "sha512-AAAA" } } });
    online.world.write("plugins/p/package-lock.json", lock.to_string());
    let plugin = write_plugin(&online.world, json!({ "dependencies": { "a": "1" } }));
    online.run(&["call", &plugin, "get"]).fails(2, "fails its integrity check");
}

#[test]
fn the_shrinkwrap_of_a_package_pins_its_dependencies() {
    let online = Online::new();
    ["b@1.0.0", "b@1.1.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id, json!({}))));
    let files = [
        ("index.js", "module.exports = require('b');"),
        ("npm-shrinkwrap.json", r#"{ "packages": { "node_modules/b": { "version": "1.0.0" } } }"#),
    ];
    online.site.publish("a@1.0.0", json!({ "dependencies": { "b": "^1" }, "_hasShrinkwrap": true }), &files);
    assert_imported(&online, json!({ "dependencies": { "a": "1" } }), "b@1.0.0");
}

#[test]
fn overrides_replace_the_range_of_a_dependency() {
    for (overrides, expected) in [
        (json!({ "b": "2.0.0" }), "b@2.0.0"),
        (json!({ "a": { "b": "npm:c@1" } }), "c@1.0.0"),
        (json!({ "other": { "b": "2.0.0" } }), "b@1.0.0"),
    ] {
        let online = Online::new();
        ["b@1.0.0", "b@2.0.0", "c@1.0.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id, json!({}))));
        publish_reexport(&online.site, "a@1.0.0", json!({ "dependencies": { "b": "^1" } }), "b");
        assert_imported(&online, json!({ "dependencies": { "a": "1" }, "overrides": overrides }), expected);
    }
}

#[test]
fn the_overrides_of_a_published_plugin_are_ignored() {
    let online = Online::new();
    ["b@1.0.0", "b@2.0.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id, json!({}))));
    publish_reexport(&online.site, "a@1.0.0", json!({ "dependencies": { "b": "^1" } }), "b");
    let fields = json!({ "dependencies": { "a": "1" }, "overrides": { "b": "2" } });
    online.site.publish("p@1.0.0", fields, &[("mod.ts", &format_importer("a"))]);
    online.run(&["install", "npm:p", "--yes"]).ok();
    assert_eq!([online.value(&["npm:p", "get"]), online.value(&["p", "get"])], ["b@1.0.0"; 2]);
}

#[test]
fn a_peer_shares_a_version_that_suits_its_dependent_or_else_gets_its_own() {
    for (peer_range, expected) in [("<1.1", "core@1.0.0 core@1.0.0"), ("2", "core@1.1.0 core@2.0.0")] {
        let online = Online::new();
        for id in ["core@1.0.0", "core@1.1.0", "core@2.0.0"] {
            publish_leaf(&online.site, id, json!({}));
        }
        publish_reexport(
            &online.site,
            "extension@1.0.0",
            json!({ "peerDependencies": { "core": peer_range } }),
            "core",
        );
        let code = "module.exports = require('core') + ' ' + require('extension');";
        let fields = json!({ "dependencies": { "core": "^1", "extension": "1" } });
        online.site.publish("a@1.0.0", fields, &[("index.js", code)]);
        assert_imported(&online, json!({ "dependencies": { "a": "1", "core": "^1" } }), expected);
    }
}

#[test]
fn an_undeclared_import_finds_the_listed_version_or_else_the_nearest() {
    let online = Online::new();
    ["@s/b@1.0.0", "@s/b@2.0.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id, json!({}))));
    publish_leaf(&online.site, "middle@1.0.0", json!({ "dependencies": { "@s/b": "1" } }));
    publish_reexport(&online.site, "a@1.0.0", json!({ "dependencies": { "middle": "1" } }), "@s/b");
    assert_imported(&online, json!({ "dependencies": { "a": "1" } }), "@s/b@1.0.0");
    assert_imported(&online, json!({ "dependencies": { "a": "^1", "@s/b": "2" } }), "@s/b@2.0.0");
}

#[test]
fn a_downloaded_plugin_finds_an_undeclared_package_and_then_needs_no_network() {
    let online = Online::new();
    publish_leaf(&online.site, "b@1.0.0", json!({}));
    publish_leaf(&online.site, "a@1.0.0", json!({ "dependencies": { "b": "1" } }));
    online.site.publish("p@1.0.0", json!({ "dependencies": { "a": "1" } }), &[("mod.ts", &format_importer("b"))]);
    assert_eq!([online.value(&["npm:p", "get"]), online.value(&["npm:p", "get"])], ["b@1.0.0"; 2]);
    assert_eq!(online.site.requests(), 6);
    online.run(&["install", "npm:p", "--yes"]).ok();
    assert_eq!(online.value(&["p", "get"]), "b@1.0.0");
}

#[test]
fn without_the_registry_a_range_uses_an_earlier_download_that_fits() {
    let online = Online::new();
    publish_leaf(&online.site, "a@1.0.0", json!({}));
    online.site.publish("p@1.0.0", json!({ "dependencies": { "a": "1" } }), &[("mod.ts", &format_importer("a"))]);
    online.value(&["npm:p@1.0.0", "get"]);
    for path in ["/p", "/a", "/a/-/1.0.0.tgz"] {
        online.site.answer(path, respond(503, &[], ""));
    }
    online.world.write("home/.npmrc", online.world.read("home/.npmrc") + "fetch-retries=0");
    assert_eq!(online.value(&["npm:p@^1", "get"]), "a@1.0.0");
    online.run(&["call", "npm:p@^2", "get"]).fails(2, "503");
}

#[test]
fn a_package_may_need_another_version_of_itself() {
    let online = Online::new();
    publish_reexport(&online.site, "a@1.0.0", json!({ "dependencies": { "a": "2" } }), "a");
    publish_leaf(&online.site, "a@2.0.0", json!({}));
    assert_imported(&online, json!({ "dependencies": { "a": "1" } }), "a@2.0.0");
}

#[test]
fn an_optional_dependency_is_left_out_if_it_fails_or_is_for_another_platform() {
    let online = Online::new();
    publish_leaf(&online.site, "usable@1.0.0", json!({ "os": ["linux"] }));
    publish_leaf(&online.site, "darwin@1.0.0", json!({ "os": ["darwin"] }));
    publish_leaf(&online.site, "other-libc@1.0.0", json!({ "libc": ["other"] }));
    publish_leaf(&online.site, "incomplete@1.0.0", json!({ "dependencies": { "unpublished": "1" } }));
    online.site.answer(&publish_leaf(&online.site, "no-tarball@1.0.0", json!({})), respond(404, &[], ""));
    online.site.answer("/forbidden", respond(403, &[], ""));
    let names = ["usable", "darwin", "other-libc", "incomplete", "no-tarball", "forbidden"];
    let optional: Value = names.into_iter().map(|name| (name, "1")).collect();
    let code = format!(
        "module.exports = {names:?}.flatMap((name) => {{ try {{ return require(name); }} catch {{ return []; }} }}).join();"
    );
    online.site.publish("a@1.0.0", json!({ "optionalDependencies": optional }), &[("index.js", &code)]);
    assert_imported(&online, json!({ "optionalDependencies": { "a": "1" } }), "usable@1.0.0");
}

#[test]
fn bundled_dependencies_come_from_the_tarball_in_every_spelling() {
    for (key, names) in [("bundledDependencies", json!(["inner"])), ("bundleDependencies", json!(true))] {
        let online = Online::new();
        let files = [
            ("index.js", "module.exports = require('inner');"),
            ("node_modules/inner/index.js", "module.exports = 'bundled';"),
        ];
        online.site.publish("a@1.0.0", json!({ "dependencies": { "inner": "1" }, key: names }), &files);
        assert_imported(&online, json!({ "dependencies": { "a": "1" } }), "bundled");
    }
}

#[test]
fn a_bin_is_made_executable() {
    let online = Online::new();
    publish_leaf(&online.site, "a@1.0.0", json!({ "bin": { "a": "./index.js" } }));
    online.value(&[&write_plugin(&online.world, json!({ "dependencies": { "a": "1" } })), "get"]);
    let file = online.world.stored("p").join("modules/npm/node_modules/a/index.js");
    assert_eq!(file.metadata().unwrap().permissions().mode() & 0o111, 0o111);
}

#[test]
fn a_transient_failure_is_retried_and_a_permanent_one_is_not() {
    let (online, request_count) = (Online::new(), AtomicUsize::new(0));
    let server = Server::start(move |request| match request_count.fetch_add(1, Ordering::Relaxed) {
        _ if request.path == "/forbidden.js" => respond(403, &[], ""),
        0 => respond(503, &[], ""),
        1 => Vec::new(),
        _ => respond(200, &[], "export default { capabilities: { get: () => 1 } };"),
    });
    assert_eq!(online.value(&[&server.url("/p.js"), "get"]), 1);
    online.run(&["call", &server.url("/forbidden.js"), "get"]).fails(2, "403");
    assert_eq!(server.seen().len(), 4);
}

#[test]
fn the_proxy_and_the_optional_variables_of_the_operators_npmrc_apply() {
    let (online, proxy) = (Online::new(), Server::start(|_| respond(404, &[], "")));
    let (registry, port) = (online.site.server.url("/"), online.site.server.port);
    let npmrc = format!("registry={registry}\nproxy={}\n//127.0.0.1:{port}/:_authToken=a${{UNSET?}}b", proxy.url(""));
    online.world.write("home/.npmrc", npmrc);
    Ran::of(online.command(&["call", "npm:p", "get"]).env("NO_PROXY", "")).fails(2, "404");
    assert!(proxy.seen()[0].headers.contains(&"authorization: Bearer ab".to_owned()));
    assert_eq!(online.site.requests(), 0);
}

#[test]
fn an_unversioned_jsr_import_skips_a_prerelease() {
    let online = Online::new();
    ["@jsr/s__a@1.0.0", "@jsr/s__a@2.0.0-rc.1"].iter().for_each(|id| drop(publish_leaf(&online.site, id, json!({}))));
    let plugin = online.world.plugin("p", &[("mod.ts", &format_importer("jsr:@s/a"))]);
    assert_eq!(online.value(&[&plugin, "get"]), "@jsr/s__a@1.0.0");
}

#[test]
fn the_entry_is_the_one_that_node_loads() {
    for package_json in [
        json!({ "main": "./build" }),
        json!({ "main": "./build/index", "module": "./browser.js" }),
        json!({ "exports": { ".": [{ "import": "./build/index.js" }] } }),
    ] {
        let world = World::new();
        let files = [
            ("package.json", &*package_json.to_string()),
            ("build/index.js", "export default { capabilities: { get: () => 'node' } };"),
            ("browser.js", ""),
        ];
        assert_eq!(world.value(&[&world.plugin("p", &files), "get"]), "node");
    }
}

#[test]
fn an_install_copies_a_workspace_sibling_and_downloads_its_dependencies() {
    let online = Online::new();
    let world = &online.world;
    publish_leaf(&online.site, "b@1.0.0", json!({}));
    world.write("plugins/package.json", r#"{ "workspaces": ["*"] }"#);
    let package_json = r#"{ "name": "a", "dependencies": { "b": "1" } }"#;
    world.plugin("a", &[("package.json", package_json), ("index.js", "module.exports = require('b');"), (".env", "")]);
    std::fs::create_dir(world.path("plugins/node_modules")).unwrap();
    symlink("../a", world.path("plugins/node_modules/a")).unwrap();
    online.run(&["install", &write_plugin(world, json!({ "dependencies": { "a": "workspace:*" } })), "--yes"]).ok();
    std::fs::remove_dir_all(world.path("plugins")).unwrap();
    assert_eq!(online.value(&["p", "get"]), "b@1.0.0");
    assert!(!world.stored("p").join("esm/node_modules/a/.env").exists());
}

#[test]
fn a_git_source_has_its_submodules_if_gits_policy_allows_them() {
    let world = World::new();
    let run_git = |directory: &str, arguments: &[&str]| {
        let mut command = Command::new("git");
        command.args(["-c", "user.name=t", "-c", "user.email=t@example.test", "-c", "protocol.file.allow=always"]);
        Ran::of(command.args(arguments).current_dir(directory).env("HOME", world.path("home"))).ok();
    };
    let library = world.plugin("library", &[("index.js", "export default 'submodule';")]);
    let plugin = world.plugin("p.git", &[("mod.ts", &format_importer("./library/index.js"))]);
    for directory in [&library, &plugin] {
        run_git(directory, &["init"]);
        if *directory == plugin {
            run_git(directory, &["submodule", "add", "../library"]);
        }
        run_git(directory, &["add", "."]);
        run_git(directory, &["commit", "-m", "first"]);
    }
    let source = format!("git+file://{plugin}");
    world.run(&["call", &source, "get"]).fails(2, "not allowed");
    world.write("home/.gitconfig", "[protocol \"file\"]\nallow = always\n");
    assert_eq!(world.value(&[&source, "get"]), "submodule");
}
