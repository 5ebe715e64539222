//! `npm:`, `jsr:` and URL imports: what is downloaded, from where, and what the lock file holds to.

use std::fs;

use serde_json::json;

use crate::registry::{Online, Site, tarball};
use crate::support::{Ran, assert_contains, respond};

/// A plugin whose tool `get` gives the default export of a specifier, and whose `late` imports its input.
fn write_importer(online: &Online, specifier: &str) -> String {
    let source = format!(
        "import value from {specifier:?};
         export default {{ capabilities: {{ get: () => value, late: async ({{ url }}) => (await import(url)).default }} }};"
    );
    online.world.plugin("importer", &[("mod.ts", &source)])
}

fn publish_leaf(site: &Site, id: &str) -> String {
    site.publish(id, json!({}), &[("index.js", &format!("module.exports = {id:?};"))])
}

fn format_allow_flag(site: &Site) -> String {
    format!("--allow-net=127.0.0.1:{}", site.server.port)
}

#[test]
fn each_package_gets_the_versions_that_it_asks_for() {
    let online = Online::new();
    ["leaf@1.0.0", "leaf@1.4.0", "leaf@2.0.0", "@s/peer@3.0.0"]
        .iter()
        .for_each(|id| drop(publish_leaf(&online.site, id)));
    let lists = json!({
        "dependencies": { "leaf": "^1", "newer": "npm:leaf@>=2 <3", "@deepseek-ai/cordis": "*" },
        "peerDependencies": { "@s/peer": "3", "unwanted": "*" },
        "peerDependenciesMeta": { "unwanted": { "optional": true } },
        "optionalDependencies": { "unpublished": "1" },
    });
    let code = "module.exports = ['leaf', 'newer', '@s/peer'].map((name) => require(name));";
    online.site.publish("@s/top@1.0.0", lists, &[("lib/all.js", code)]);
    let value = online.value(&[&write_importer(&online, "npm:@s/top@^1/lib/all.js"), "get"]);
    assert_eq!(value, json!(["leaf@1.4.0", "leaf@2.0.0", "@s/peer@3.0.0"]));
    assert!(
        !online.site.server.seen().iter().any(|seen| seen.path.contains("cordis") || seen.path.contains("unwanted"))
    );
}

#[test]
fn a_peer_is_the_version_that_its_dependent_uses() {
    let online = Online::new();
    ["core@1.0.0", "core@2.0.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id)));
    let reexport = [("index.js", "module.exports = require('core');")];
    online.site.publish("extension@1.0.0", json!({ "peerDependencies": { "core": ">=1" } }), &reexport);
    online.site.publish("other@1.0.0", json!({ "dependencies": { "core": "2" } }), &reexport);
    let lists = json!({ "dependencies": { "core": "1", "extension": "1", "other": "latest" } });
    online.site.publish(
        "top@1.0.0",
        lists,
        &[("index.js", "module.exports = [require('extension'), require('other')];")],
    );
    assert_eq!(online.value(&[&write_importer(&online, "npm:top"), "get"]), json!(["core@1.0.0", "core@2.0.0"]));
}

#[test]
fn a_new_package_uses_the_locked_version_of_its_dependency() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    online.value(&[&write_importer(&online, "npm:leaf"), "get"]);
    publish_leaf(&online.site, "leaf@1.1.0");
    let optional_peer =
        json!({ "peerDependencies": { "leaf": "1" }, "peerDependenciesMeta": { "leaf": { "optional": true } } });
    for (name, lists) in [("a", json!({ "dependencies": { "leaf": "^1" } })), ("b", optional_peer)] {
        online.site.publish(&format!("{name}@1.0.0"), lists, &[("index.js", "module.exports = require('leaf');")]);
        assert_eq!(online.value(&[&write_importer(&online, &format!("npm:{name}")), "get"]), "leaf@1.0.0");
    }
    assert_eq!(online.site.requests(), 6);
}

#[test]
fn packages_may_need_each_other() {
    let online = Online::new();
    online.site.publish(
        "a@1.0.0",
        json!({ "dependencies": { "b": "1" } }),
        &[("index.js", "exports.b = require('b').own")],
    );
    online.site.publish(
        "b@1.0.0",
        json!({ "dependencies": { "a": "1" } }),
        &[("index.js", "require('a'); exports.own = 2")],
    );
    assert_eq!(online.value(&[&write_importer(&online, "npm:a"), "get"]), json!({ "b": 2 }));
}

#[test]
fn a_listed_package_that_node_modules_lacks_is_downloaded() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    online.world.write("plugins/importer/package.json", r#"{ "dependencies": { "leaf": ">=1 <2" } }"#);
    assert_eq!(online.value(&[&write_importer(&online, "leaf"), "get"]), "leaf@1.0.0");
}

#[test]
fn require_and_require_resolve_find_listed_packages_too() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    online.site.publish("@s/theme@1.0.0", json!({}), &[("dark.css", "black")]);
    let code = "const leaf = require('leaf'), css = require.resolve('@s/theme/dark.css');
        module.exports = { capabilities: { get: () => [leaf, require('fs').readFileSync(css, 'utf8')], lost: () => require('lost') } };";
    let package = r#"{ "main": "index.js", "dependencies": { "leaf": "1", "@s/theme": "1" } }"#;
    let plugin = online.world.plugin("old", &[("package.json", package), ("index.js", code)]);
    assert_eq!(online.value(&[&plugin, "get"]), json!(["leaf@1.0.0", "black"]));
    online.run(&["call", &plugin, "lost"]).fails(1, "Cannot find module 'lost'");
}

#[test]
fn every_row_of_a_bundle_may_download() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    let files = [
        ("package.json", r#"{"name": "bundle", "dsh": {"bundle": {"patch": "patch.yml"}}}"#),
        ("patch.yml", "- insert: [{ name: bundle }, { name: ./src/late.ts }]"),
        ("src/index.ts", "export default (ctx) => {};"),
        ("src/late.ts", "import leaf from 'npm:leaf'; export default (ctx) => ctx.logger.warn('got %s', leaf);"),
    ];
    assert_contains(online.run(&["inspect", &online.world.plugin("bundle", &files)]).ok().stderr, "got leaf@1.0.0");
}

#[test]
fn jsr_packages_come_through_its_npm_registry() {
    let online = Online::new();
    let fields = json!({ "type": "module", "exports": { "./shout": "./shout.js" } });
    online.site.publish("@jsr/std__words@1.2.0", fields, &[("shout.js", "export default 'HEY';")]);
    assert_eq!(online.value(&[&write_importer(&online, "jsr:@std/words@1/shout"), "get"]), "HEY");
}

#[test]
fn what_is_locked_needs_no_network_and_ignores_newer_versions() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    let plugin = write_importer(&online, "npm:leaf");
    online.value(&[&plugin, "get"]);
    publish_leaf(&online.site, "leaf@1.1.0");
    assert_eq!(online.value(&[&plugin, "get"]), "leaf@1.0.0");
    assert_eq!(online.site.requests(), 2);
}

#[test]
fn a_url_module_is_found_after_redirects_and_imports_relative_to_there() {
    let online = Online::new();
    online.site.file("/v2/inner.ts", "export const n: number = 7;");
    let module = "import { n } from './inner.ts'; export default n as number;";
    online.site.answer("/v2/mod", respond(200, &[("content-type", "application/typescript")], module));
    let plugin = write_importer(&online, &online.site.answer("/latest", respond(302, &[("location", "/v2/mod")], "")));
    assert_eq!(online.value(&[&plugin, "get", &format_allow_flag(&online.site)]), 7);
    assert_eq!((online.value(&[&plugin, "get"]), online.site.requests()), (json!(7), 3));
}

#[test]
fn a_changed_download_of_a_locked_module_is_refused() {
    let online = Online::new();
    let tarball_path = publish_leaf(&online.site, "leaf@1.0.0");
    for (specifier, path) in
        [(online.site.file("/m.js", "export default 1;"), "/m.js"), ("npm:leaf".into(), &tarball_path)]
    {
        let call = ["call", &write_importer(&online, &specifier), "get", &format_allow_flag(&online.site)];
        let remove_modules = || fs::remove_dir_all(online.world.stored("importer").join("modules")).unwrap();
        online.run(&call).ok();
        remove_modules();
        online.run(&call).ok();
        remove_modules();
        online.site.file(path, tarball(&[("index.js", "")]));
        online.run(&call).fails(2, "fails its integrity check");
    }
}

#[test]
fn a_tarball_that_is_not_the_listed_one_is_refused() {
    let online = Online::new();
    online.site.file(&publish_leaf(&online.site, "leaf@1.0.0"), tarball(&[("index.js", "")]));
    online.run(&["call", &write_importer(&online, "npm:leaf"), "get"]).fails(2, "leaf@1.0.0 fails its integrity check");
    assert!(!online.world.stored("importer").join("lock.jsonl").exists());
}

#[test]
fn a_private_address_needs_naming_even_behind_a_redirect() {
    let (online, inner) = (Online::new(), Site::new());
    let target = inner.file("/m.js", "export default 1;");
    online.run(&["call", &write_importer(&online, &target), "get"]).fails(2, "may not fetch");
    let plugin = write_importer(&online, &online.site.answer("/away.js", respond(302, &[("location", &target)], "")));
    online
        .run(&["call", &plugin, "get", &format_allow_flag(&online.site)])
        .fails(2, &format!("may not fetch {target}"));
    assert_eq!(inner.requests(), 0);
    assert_contains(online.run(&["permissions", &plugin, "--log"]).ok().stdout, &format!("denied   fetch:{target}"));
}

#[test]
fn a_name_that_resolves_to_a_private_address_is_refused() {
    let (online, hosts) = (Online::new(), fs::read_to_string("/etc/hosts").unwrap());
    let loopback = hosts.lines().filter(|line| line.starts_with("127.0.0.1") || line.starts_with("::1"));
    let mut names = loopback.flat_map(|line| line.split_whitespace().skip(1));
    let Some(name) = names.find(|name| *name != "localhost" && !name.ends_with(".localhost")) else { return };
    let plugin = write_importer(&online, &format!("http://{name}:{}/m.js", online.site.server.port));
    online.run(&["call", &plugin, "get", "--allow-net"]).fails(2, "is a private address");
    assert_eq!(online.site.requests(), 0);
}

#[test]
fn a_running_plugin_imports_only_what_is_locked_or_granted() {
    let online = Online::new();
    ["leaf@1.0.0", "other@1.0.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id)));
    let plugin = write_importer(&online, "npm:leaf@1");
    assert_eq!(online.value(&[&plugin, "late", "url=npm:leaf@^1.0"]), "leaf@1.0.0");
    online.run(&["call", &plugin, "late", "url=npm:other"]).fails(1, "may not fetch");
    assert_eq!(online.site.requests(), 2);
    assert_eq!(online.value(&[&plugin, "late", "url=npm:other", &format_allow_flag(&online.site)]), "other@1.0.0");
}

#[test]
fn the_operators_token_goes_to_the_operators_registry_alone() {
    let (online, own) = (Online::new(), Site::new());
    let key = |site: &Site| format!("//127.0.0.1:{}/:_authToken=${{TOKEN}}", site.server.port);
    online
        .world
        .write("home/.npmrc", format!("\u{feff}registry={}\r\n{}\r\n", online.site.server.url(""), key(&online.site)));
    online.world.write("plugins/importer/.npmrc", format!("@own:registry={}\n{}", own.server.url("/"), key(&own)));
    own.publish("@own/top@1.0.0", json!({ "dependencies": { "leaf": "1" } }), &[("index.js", "module.exports = 1;")]);
    publish_leaf(&online.site, "leaf@1.0.0");
    let plugin = write_importer(&online, "npm:@own/top");
    online.run(&["call", &plugin, "get"]).fails(2, "may not fetch");
    Ran::of(online.command(&["call", &plugin, "get", &format_allow_flag(&own)]).env("TOKEN", "hush")).ok();
    let has_token =
        |site: &Site| site.server.seen().iter().map(|seen| seen.headers.concat().contains("hush")).collect::<Vec<_>>();
    assert_eq!((has_token(&online.site), has_token(&own)), (vec![true; 2], vec![false; 2]));
}

#[test]
fn a_private_scope_is_found_wherever_npm_reads_it() {
    // The file that has the scope's registry, a line of the user's `.npmrc`, and a variable with a path.
    for (file, user_line, variable) in [
        ("global", "", Some(("NPM_CONFIG_GLOBALCONFIG", "global"))),
        ("custom/etc/npmrc", "", Some(("npm_config_prefix", "custom"))),
        ("custom/etc/npmrc", "", Some(("PREFIX", "custom"))),
        ("home/.npm-global/etc/npmrc", "prefix = ~/.npm-global", None),
        ("home/global", "globalconfig=\"${HOME}/global\"", None),
        ("node/etc/npmrc", "", Some(("PATH", "node/bin"))),
    ] {
        let (online, private) = (Online::new(), Site::new());
        publish_leaf(&online.site, "@co/leaf@2.0.0");
        publish_leaf(&private, "@co/leaf@1.0.0");
        online.world.write("node/bin/node", "");
        online.world.write(file, format!("@co:registry={}", private.server.url("/")));
        online.world.write("home/.npmrc", online.world.read("home/.npmrc") + user_line);
        let mut command = online.command(&["call", "--json", &write_importer(&online, "npm:@co/leaf"), "get"]);
        command.env_remove("PREFIX").envs(variable.map(|(name, path)| (name, online.world.path(path))));
        assert_eq!(Ran::of(&mut command).ok().json()["value"], "@co/leaf@1.0.0", "{file}");
        assert_eq!(online.site.requests(), 0);
    }
}

#[test]
fn plain_http_needs_no_system_certificates() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    let mut command = online.command(&["call", &write_importer(&online, "npm:leaf"), "get"]);
    command.env("SSL_CERT_FILE", online.world.write("empty.pem", "")).env_remove("SSL_CERT_DIR");
    Ran::of(&mut command).ok();
}

#[test]
fn no_install_script_runs() {
    let online = Online::new();
    let script = format!("touch {}", online.world.path("ran").display());
    online.site.publish(
        "eager@1.0.0",
        json!({ "scripts": { "postinstall": script } }),
        &[("index.js", "module.exports = 1;")],
    );
    assert_eq!(online.value(&[&write_importer(&online, "npm:eager"), "get"]), 1);
    assert!(!online.world.path("ran").exists());
}

#[test]
fn a_bad_specifier_is_named() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    for (specifier, words) in [
        ("npm:leaf@^2", "no version of leaf matches ^2; the latest is 1.0.0"),
        ("npm:absent", "404"),
        ("npm:.hidden", "is not a package's name"),
        ("jsr:unscoped", "expected @scope/name"),
    ] {
        online.run(&["call", &write_importer(&online, specifier), "get"]).fails(2, words);
    }
}

#[test]
fn processes_that_share_a_store_download_a_package_once() {
    let online = Online::new();
    publish_leaf(&online.site, "leaf@1.0.0");
    let plugin = write_importer(&online, "npm:leaf");
    std::thread::scope(|scope| {
        (0..4).for_each(|_| drop(scope.spawn(|| assert_eq!(online.value(&[&plugin, "get"]), "leaf@1.0.0"))))
    });
    assert_eq!(online.site.requests(), 2);
}

#[test]
fn a_torn_lock_file_is_repaired_and_a_damaged_one_is_kept() {
    let online = Online::new();
    ["leaf@1.0.0", "other@1.0.0"].iter().for_each(|id| drop(publish_leaf(&online.site, id)));
    online.value(&[&write_importer(&online, "npm:leaf"), "get"]);
    let lock = online.world.stored("importer").join("lock.jsonl");
    fs::write(&lock, fs::read_to_string(&lock).unwrap() + "{\"requ").unwrap();
    let plugin = write_importer(&online, "npm:other");
    assert_eq!([online.value(&[&plugin, "get"]), online.value(&[&plugin, "get"])], ["other@1.0.0"; 2]);
    fs::write(&lock, "{\"plugcellLock\":2}\n").unwrap();
    online.run(&["call", &plugin, "get"]).fails(2, "a newer plugcell");
    assert_eq!(fs::read_to_string(&lock).unwrap(), "{\"plugcellLock\":2}\n");
}
