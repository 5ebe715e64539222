//! The module cache never changes what a plugin loads, and the loader follows Node and TypeScript.

use std::fs;
use std::os::unix::fs::symlink;
use std::time::Duration;

use serde_json::{Value, json};

use crate::support::World;

/// A plugin whose `get` returns `expression`, in which `require` is defined.
fn create_plugin(world: &World, expression: &str, files: &[(&str, &str)]) -> String {
    let source = format!(
        "import {{ createRequire }} from 'node:module'; import fs from 'node:fs';
         const require = createRequire(import.meta.url);
         export default {{ capabilities: {{ get: async () => ({expression}) }} }};"
    );
    world.plugin("p", &[&[("mod.ts", source.as_str()), ("manifest.json", r#"{ "name": "p" }"#)], files].concat())
}

/// Checks the value of `get` once to fill the cache, and once from it.
#[track_caller]
fn assert_value(world: &World, arguments: &[&str], expected: Value) {
    // A file is not cached while its timestamp could be repeated.
    std::thread::sleep(Duration::from_millis(30));
    for run in ["first", "second"] {
        assert_eq!(world.value(&[arguments, &["get"]].concat()), expected, "the {run} run");
    }
}

const BOTH_KINDS: &str = "[require('cjs'), (await import('esm')).default]";
const PACKAGES: [(&str, &str); 8] = [
    ("node_modules/cjs/index.js", "module.exports = [require('./value'), require('leaf')];"),
    ("node_modules/cjs/value/index.js", "module.exports = 1;"),
    ("node_modules/esm/package.json", r#"{ "type": "module", "exports": "./index.js" }"#),
    ("node_modules/esm/index.js", "import a from './value.js'; import b from 'leaf'; export default [a, b];"),
    ("node_modules/esm/value.js", "export default 1;"),
    ("node_modules/leaf/package.json", r#"{ "exports": "./a.js" }"#),
    ("node_modules/leaf/a.js", "module.exports = 'a';"),
    ("node_modules/leaf/b.js", "module.exports = 'b';"),
];

#[test]
fn an_edit_with_the_same_size_and_mtime_is_seen() {
    let world = World::new();
    let plugin = create_plugin(&world, BOTH_KINDS, &PACKAGES);
    assert_value(&world, &[&plugin], json!([[1, "a"], [1, "a"]]));
    for (file, old, new) in
        [("cjs/value/index.js", "1", "2"), ("esm/value.js", "1", "3"), ("leaf/package.json", "a.js", "b.js")]
    {
        let path = world.path(&format!("plugins/p/node_modules/{file}"));
        let modified = path.metadata().unwrap().modified().unwrap();
        fs::write(&path, fs::read_to_string(&path).unwrap().replace(old, new)).unwrap();
        fs::File::open(&path).unwrap().set_modified(modified).unwrap();
    }
    assert_value(&world, &[&plugin], json!([[2, "b"], [3, "b"]]));
}

#[test]
fn a_new_file_or_link_changes_a_cached_resolution() {
    let world = World::new();
    let plugin = create_plugin(&world, BOTH_KINDS, &PACKAGES);
    assert_value(&world, &[&plugin], json!([[1, "a"], [1, "a"]]));
    world.write("plugins/p/node_modules/cjs/value.js", "module.exports = 2;");
    world.write("plugins/p/node_modules/esm/node_modules/leaf/index.js", "module.exports = 'nested';");
    assert_value(&world, &[&plugin], json!([[2, "a"], [1, "nested"]]));
    world.write("plugins/p/node_modules/other/index.js", "module.exports = 'linked';");
    fs::remove_dir_all(world.path("plugins/p/node_modules/leaf")).unwrap();
    symlink("other", world.path("plugins/p/node_modules/leaf")).unwrap();
    assert_value(&world, &[&plugin], json!([[2, "linked"], [1, "nested"]]));
}

#[test]
fn a_module_that_the_plugin_rewrites_is_read_again() {
    let world = World::new();
    let expression = "[1, 2].map((n) => {
        const path = `${Deno.env.get('TMPDIR')}/node_modules/m/index.js`;
        fs.rmSync(path, { force: true });
        try { require(path); } catch {}
        fs.mkdirSync(path.replace('/index.js', ''), { recursive: true });
        fs.writeFileSync(path, `module.exports = ${n};`);
        delete require.cache[require.resolve(path)];
        return require(path);
    })";
    assert_value(&world, &[&create_plugin(&world, expression, &[])], json!([1, 2]));
}

#[test]
fn a_cached_module_still_needs_its_read_grant() {
    let world = World::new();
    let outside = world.write("outside/node_modules/m/index.js", "module.exports = 'secret';");
    let grant = format!("--allow-read={}", world.path("outside").display());
    for expression in [format!("require({outside:?})"), format!("(await import({outside:?})).default")] {
        let plugin = create_plugin(&world, &expression, &[]);
        assert_value(&world, &[&grant, &plugin], json!("secret"));
        assert_eq!(world.call(&[&plugin, "get"])["error"]["code"], "permission_denied");
    }
}

#[test]
fn a_damaged_cache_is_rebuilt() {
    let world = World::new();
    let plugin = create_plugin(&world, BOTH_KINDS, &PACKAGES);
    let expected = json!([[1, "a"], [1, "a"]]);
    assert_value(&world, &[&plugin], expected.clone());
    let damages: [fn(&mut Vec<u8>); 3] = [
        |bytes| bytes.truncate(bytes.len() / 2),
        |bytes| bytes.iter_mut().skip(1000).step_by(97).for_each(|byte| *byte ^= 1),
        |bytes| bytes.fill(0xff),
    ];
    for damage in damages {
        let paths = ["cache/modules", "cache.sealed"].map(|name| world.stored("p").join(name));
        let damaged = paths.clone().map(|path| {
            let mut bytes = fs::read(&path).unwrap();
            damage(&mut bytes);
            fs::write(path, &bytes).unwrap();
            bytes
        });
        assert_value(&world, &[&plugin], expected.clone());
        assert_ne!(fs::read(&paths[0]).unwrap(), damaged[0]);
    }
}

#[test]
fn a_subprocess_cannot_write_the_list_of_imports() {
    let world = World::new();
    let expression =
        "require('node:child_process').spawnSync('sh', ['-c', 'echo >> $XDG_DATA_HOME/../cache.sealed']).status > 0";
    let plugin = create_plugin(&world, expression, &[]);
    assert_value(&world, &["--allow-run=sh", &plugin], json!(true));
    assert!(world.stored("p").join("cache.sealed").is_file());
}

#[test]
fn require_resolves_typescript_as_import_does() {
    let world = World::new();
    let files = [
        ("tsconfig.json", r#"{ "compilerOptions": { "paths": { "@/*": ["${configDir}/src/*"] } } }"#),
        ("a.ts", "export default 1 as number;"),
        ("b.cts", "module.exports = 2 as number;"),
        ("src/c/index.ts", "export default 3 as number;"),
    ];
    let plugin =
        create_plugin(&world, "[require('./a.js').default, require('./b.cjs'), require('@/c').default]", &files);
    assert_value(&world, &[&plugin], json!([1, 2, 3]));
}

#[test]
fn a_package_requires_and_imports_itself_by_name() {
    let world = World::new();
    let files = [
        ("package.json", r#"{ "name": "own", "exports": { "./x": { "require": "./a.cjs", "import": "./b.mjs" } } }"#),
        ("a.cjs", "module.exports = 'required';"),
        ("b.mjs", "export default 'imported';"),
    ];
    let plugin = create_plugin(&world, "[require('own/x'), (await import('own/x')).default]", &files);
    assert_value(&world, &[&plugin], json!(["required", "imported"]));
}

#[test]
fn import_meta_resolve_names_a_directory_or_a_missing_file() {
    let world = World::new();
    let plugin =
        create_plugin(&world, "['./', './absent.txt'].map((path) => import.meta.resolve(path))", &[("index.ts", "")]);
    assert_value(&world, &[&plugin], json!([format!("file://{plugin}/"), format!("file://{plugin}/absent.txt")]));
}

#[test]
fn tsconfig_extends_packages_and_files_outside_the_plugin() {
    let world = World::new();
    world.write("plugins/base.json", r#"{ "compilerOptions": { "target": "ES2020" } }"#);
    let classes = "export let key: unknown;
        const record = (_: unknown, name: unknown) => { key = name; };
        class Base { constructor() { Object.assign(this, { name: 'Ada' }); } set size(n: number) { this.seen = n; } }
        export class Derived extends Base { name!: string; size = 2; @record method() {} }";
    let files = [
        ("tsconfig.json", r#"{ "extends": ["../base", "shared"] }"#),
        ("node_modules/shared/tsconfig.json", r#"{ "compilerOptions": { "experimentalDecorators": true } }"#),
        ("classes.ts", classes),
    ];
    let plugin =
        create_plugin(&world, "await import('./classes.ts').then((m) => [m.key, { ...new m.Derived() }])", &files);
    assert_value(&world, &[&plugin], json!(["method", { "name": "Ada", "seen": 2 }]));
}

#[test]
fn a_plugin_imports_only_the_workspace_packages_that_it_lists() {
    let world = World::new();
    world.write("plugins/package.json", r#"{ "workspaces": ["*"] }"#);
    fs::create_dir(world.path("plugins/node_modules")).unwrap();
    for (name, directory) in [("listed", "plugins/listed"), ("unlisted", "plugins/unlisted"), ("foreign", "foreign")] {
        world.write(&format!("{directory}/package.json"), json!({ "name": name }).to_string());
        world.write(&format!("{directory}/index.js"), "module.exports = true;");
        symlink(world.path(directory), world.path(&format!("plugins/node_modules/{name}"))).unwrap();
    }
    let expression =
        "Promise.all(['listed', 'unlisted', 'foreign'].map((name) => import(name).then(() => true, () => false)))";
    let package_json = r#"{ "dependencies": { "listed": "workspace:*", "foreign": "workspace:*" } }"#;
    let plugin = create_plugin(&world, expression, &[("package.json", package_json)]);
    assert_value(&world, &[&plugin], json!([true, false, false]));
}
