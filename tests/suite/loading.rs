//! Modules in every form that plugins are written in, and what is said when one is wrong.

use serde_json::{Value, json};

use crate::support::{World, assert_contains};

/// What `expression` is in a `mod.ts` that starts with `prelude`, cold and then from the cache.
#[track_caller]
fn value_of(prelude: &str, expression: &str, files: &[(&str, &str)]) -> Value {
    let world = World::new();
    let source = format!("{prelude}\nexport default {{ capabilities: {{ get: async () => ({expression}) }} }};");
    let plugin = world.plugin("p", &[&[("mod.ts", source.as_str())], files].concat());
    let cold = world.value(&[&plugin, "get"]);
    assert_eq!(world.value(&[&plugin, "get"]), cold);
    cold
}

#[track_caller]
fn load_fails(files: &[(&str, &str)], words: &str) {
    let world = World::new();
    world.run(&["call", &world.plugin("p", files), "get"]).fails(2, words);
}

#[test]
fn paths_resolve_as_typescript_does() {
    let prelude = "import a from './a.js'; import b from './b'; import c from './c'; import d from './d.v2';";
    let files = [
        ("a.ts", "export default 1"),
        ("b.tsx", "export default 2"),
        ("c/index.ts", "export default 3"),
        ("d.v2.js", "export default 4"),
    ];
    assert_eq!(value_of(prelude, "[a, b, c, d]", &files), json!([1, 2, 3, 4]));
}

#[test]
fn enums_namespaces_parameter_properties_and_decorators_compile() {
    let prelude = "enum Color { Red, Blue } namespace N { export const n = 5; }
        const twice = (method: any) => function (this: any) { return 2 * method.call(this); };
        class Box { constructor(private size: number) {} @twice get2() { return this.size; } }";
    assert_eq!(value_of(prelude, "[Color.Blue, N.n, new Box(4).get2()]", &[]), json!([1, 5, 8]));
}

#[test]
fn legacy_decorators_compile_where_tsconfig_asks() {
    let prelude = "const named = (target: any, key: string) => { target.found = key; }; class A { @named field = 1; }";
    let tsconfig = ("tsconfig.json", "{ \"compilerOptions\": { \"experimentalDecorators\": true, }, /* note */ }");
    assert_eq!(value_of(prelude, "(new A() as any).found", &[tsconfig]), "field");
}

#[test]
fn tsx_compiles_with_a_pragma_or_the_automatic_runtime() {
    let view = (
        "view.tsx",
        "/** @jsx h */ const h = (tag: string, props: object) => ({ tag, props }); export default <b id='x' />;",
    );
    assert_eq!(
        value_of("import view from './view.tsx';", "view", &[view]),
        json!({ "tag": "b", "props": { "id": "x" } })
    );
    let files = [
        ("view.tsx", "export default <i />;"),
        (
            "deno.json",
            r#"{ "compilerOptions": { "jsx": "react-jsx", "jsxImportSource": "ui" }, "imports": { "ui/": "./ui/" } }"#,
        ),
        ("ui/jsx-runtime.ts", "export const jsx = (tag: string) => tag;"),
    ];
    assert_eq!(value_of("import view from './view.tsx';", "view", &files), "i");
}

#[test]
fn json_is_imported_with_or_without_an_attribute() {
    let prelude = "import a from './a.json' with { type: 'json' }; import b, { n } from './b.json';";
    let files = [("a.json", "[1]"), ("b.json", "\u{feff}{ \"n\": 2 }")];
    assert_eq!(
        value_of(prelude, "[a, b, n, (await import('./b.json')).default.n]", &files),
        json!([[1], { "n": 2 }, 2, 2])
    );
}

#[test]
fn commonjs_is_imported_and_can_require_anything() {
    let files = [
        (
            "old.cjs",
            "exports.sum = require('./plain').one + require('./data.json').two + require('./typed').three + require('./new.mjs').four; exports.sep = require('path').sep;",
        ),
        ("plain.js", "module.exports = { one: 1 };"),
        ("data.json", "{ \"two\": 2 }"),
        ("typed.ts", "export const three: number = 3;"),
        ("new.mjs", "export const four = 4;"),
    ];
    assert_eq!(value_of("import old, { sum } from './old.cjs';", "[sum, old.sep]", &files), json!([10, "/"]));
}

#[test]
fn a_commonjs_entry_is_unwrapped_from_its_default() {
    let world = World::new();
    let plugin = "{ capabilities: { get: () => __filename.endsWith('index.js') } }";
    let compiled =
        format!("Object.defineProperty(exports, '__esModule', {{ value: true }}); exports.default = {plugin};");
    for source in
        [compiled, format!("module.exports = {plugin};"), format!("module.exports = {{ default: {plugin} }};")]
    {
        assert_eq!(world.value(&[&world.plugin("p", &[("index.js", &source)]), "get"]), true);
    }
}

#[test]
fn import_maps_tsconfig_paths_and_node_modules_resolve() {
    let prelude =
        "import a from 'mapped'; import b from '@lib/b'; import { c } from 'modern'; import { d } from 'legacy';";
    let files = [
        ("deno.json", r#"{ "imports": { "mapped": "./a.ts", "unused": "npm:never-fetched" } }"#),
        ("tsconfig.json", r#"{ "compilerOptions": { "paths": { "@lib/*": ["./lib/*"] } } }"#),
        ("a.ts", "export default 1"),
        ("lib/b.ts", "export default 2"),
        ("node_modules/modern/package.json", r#"{ "type": "module", "exports": { "import": "./esm.js" } }"#),
        ("node_modules/modern/esm.js", "export const c = 3;"),
        ("../node_modules/legacy/package.json", r#"{ "main": "main" }"#),
        ("../node_modules/legacy/main.js", "module.exports = require('inner');"),
        ("../node_modules/inner/index.js", "exports.d = 4;"),
        ("../package.json", "{}"),
    ];
    assert_eq!(value_of(prelude, "[a, b, c, d]", &files), json!([1, 2, 3, 4]));
}

#[test]
fn node_modules_load_with_or_without_the_prefix_and_await_works_at_top_level() {
    let prelude = "import { join } from 'path'; import { createHash } from 'node:crypto'; import { builtinModules } from 'module';
        for (const name of builtinModules) await import(name.startsWith('node:') ? name : `node:${name}`);";
    assert_eq!(
        value_of(prelude, "[join('a', 'b'), createHash('md5').update('').digest('hex').slice(0, 4)]", &[]),
        json!(["a/b", "d41d"])
    );
}

/// A module that the snapshot takes in by the wrong route keeps another file's text as its source.
#[test]
fn every_function_of_nodes_modules_has_its_own_source() {
    let prelude = "import { builtinModules } from 'node:module';
        const seen = new Set(), broken = [];
        const parses = (text) => { try { return !!new Function(text) } catch (e) { return /Private field|super|import.meta/.test(e.message) } };
        const visit = (value, path, depth) => {
            if (Object(value) !== value || seen.has(value) || depth > 4) return;
            seen.add(value);
            const text = typeof value == 'function' ? Function.prototype.toString.call(value) : '[native code]';
            if (!text.includes('[native code]') && !parses(`(${text})`) && !parses(`({${text}})`)) broken.push(path);
            for (const [key, found] of Object.entries(Object.getOwnPropertyDescriptors(value))) {
                visit(found.value ?? found.get, `${path}.${key}`, depth + 1);
                if (found.get && depth == 0) try { visit(value[key], `${path}.${key}`, 1) } catch (e) { if (e instanceof SyntaxError) broken.push(key) }
            }
        };
        for (const name of builtinModules) visit((await import(name.startsWith('node:') ? name : `node:${name}`)).default, name, 0);
        for (const name of Object.getOwnPropertyNames(globalThis)) try { visit(globalThis[name], name, 0) } catch {}";
    assert_eq!(value_of(prelude, "[broken, seen.size > 3000]", &[]), json!([[], true]));
}

#[test]
fn imports_of_types_are_never_resolved() {
    let prelude = "import type { A } from 'nowhere'; import { B } from './types.ts'; import { type C } from 'npm:nothing'; let b: B | A | C;";
    assert_eq!(value_of(prelude, "1", &[]), 1);
}

#[test]
fn workers_of_both_kinds_run_under_the_cells_grants() {
    let prelude = "import { Worker as Thread } from 'node:worker_threads';
        const web = () => new Promise((done) => { new Worker(new URL('./web.ts', import.meta.url), { type: 'module' }).onmessage = (e) => done(e.data); });
        const node = () => new Promise((done, fail) => new Thread(new URL('./node.cjs', import.meta.url), { workerData: 7 }).on('message', done).on('error', fail));";
    let files = [
        (
            "web.ts",
            "const name: string = await Deno.readTextFile('/etc/passwd').catch((e) => e.name); postMessage(name);",
        ),
        (
            "node.cjs",
            "const t = require('worker_threads'); t.parentPort.postMessage([t.workerData, require('fs').existsSync('/etc/passwd')]);",
        ),
    ];
    assert_eq!(value_of(prelude, "[await web(), await node()]", &files), json!(["NotCapable", [7, false]]));
}

#[test]
fn a_stack_shows_the_authors_file_line_and_column() {
    let world = World::new();
    let helper = "interface Gone {\n  soon: true;\n}\n\nexport function boom(): never {\n  throw new Error('boom');\n}";
    let entry = "import { boom } from './helper.ts';\nexport default { capabilities: { get: () => boom() } };";
    let plugin = world.plugin("p", &[("mod.ts", entry), ("helper.ts", helper)]);
    for _ in ["cold", "cached"] {
        assert_contains(world.call(&[&plugin, "get"])["error"]["stack"].as_str().unwrap(), "/p/helper.ts:6:9");
    }
}

#[tokio::test]
async fn a_reload_reads_the_whole_graph_again_and_a_broken_one_changes_nothing() {
    let world = World::new();
    let entry = "import n from './n.ts'; export default { capabilities: { get: () => n } };";
    let plugin =
        world.host().await.load(world.plugin("p", &[("mod.ts", entry), ("n.ts", "export default 1")])).await.unwrap();
    world.write("plugins/p/n.ts", "export default 2");
    plugin.reload().await.unwrap();
    for broken in ["export default (", "export default 3; throw new Error('no')"] {
        world.write("plugins/p/n.ts", broken);
        plugin.reload().await.unwrap_err();
        assert_eq!(plugin.call("get", ()).await.unwrap().value, 2);
    }
    world.write("plugins/p/n.ts", "export default 4");
    world.write("plugins/p/mod.ts", format!("{entry} export function onLoad() {{ throw new Error('no'); }}"));
    plugin.reload().await.unwrap_err();
    assert_eq!(plugin.call("get", ()).await.unwrap().value, 2);
}

#[test]
fn bad_plugins_exit_2_with_the_file_position_and_cause() {
    load_fails(&[("README.md", "")], "has no entry file");
    load_fails(
        &[("manifest.json", r#"{ "entryPoint": "gone.ts" }"#)],
        "gone.ts: the manifest's entryPoint cannot be opened",
    );
    load_fails(&[("manifest.json", "{\n  \"name\": oops\n}"), ("mod.ts", "")], "manifest.json:2:11: ");
    load_fails(
        &[("manifest.json", r#"{ "permissions": { "filesystem": ["/tmp"] } }"#), ("mod.ts", "")],
        "must start with read: or write:",
    );
    load_fails(&[("mod.ts", "const a = 1;\nconst b = ;")], "mod.ts:2:11: Expression expected");
    load_fails(&[("mod.ts", "\nimport { a } from './gone.ts'; a();")], "mod.ts:2:19: cannot import \"./gone.ts\"");
    load_fails(&[("mod.ts", "import a from 'absent'; a();")], "mod.ts:1:15: cannot import \"absent\"");
    load_fails(&[("mod.ts", "export const answer = 42;")], "is not a plugin of any dialect: it exports answer");
    load_fails(
        &[("mod.ts", "export default { capabilities: { get: 1 } };")],
        "the capability \"get\" is not a function",
    );
    load_fails(&[("mod.ts", "\nthrow new Error('early');")], "mod.ts:2:7");
}

#[test]
fn importing_is_no_way_around_the_file_grants() {
    let world = World::new();
    world.write("secret.json", "{ \"key\": \"hunter2\" }");
    world.write("plugins/p/mod.ts", "");
    std::os::unix::fs::symlink(world.path("secret.json"), world.path("plugins/p/link.json")).unwrap();
    for path in ["../../secret.json", "./link.json"] {
        let forms = [
            format!("import secret from '{path}'; export default {{ capabilities: {{ get: () => secret }} }};"),
            format!("export default {{ capabilities: {{ get: () => import('{path}') }} }};"),
            format!(
                "import {{ createRequire }} from 'module'; export default {{ capabilities: {{ get: () => createRequire(import.meta.url)('{path}') }} }};"
            ),
        ];
        for source in forms {
            let error = world.call(&[&world.plugin("p", &[("mod.ts", &source)]), "get"])["error"].take();
            assert_eq!(error["code"], "permission_denied", "{source}: {error}");
        }
    }
}

#[test]
fn a_lone_file_reads_only_the_modules_that_it_imports() {
    let world = World::new();
    world.write("downloads/helper.ts", "export default 'imported'");
    let other = world.write("downloads/other.json", "{}");
    let source = "import helper from './helper.ts'; import { execSync } from 'child_process';
        export default { capabilities: { get: () => helper, load: (path) => import(path), read: (path) => Deno.readTextFile(path), cat: (path) => execSync(`cat ${path}`) } };";
    let lone = world.write("downloads/lone.ts", source);
    assert_eq!(world.value(&[&lone, "get"]), "imported");
    for tool in ["load", "read"] {
        assert_eq!(world.call(&[&lone, tool, &other])["error"]["code"], "permission_denied");
    }
    world.run(&["call", &lone, "cat", &other, "--allow-run"]).fails(1, "Permission denied");
}

#[test]
fn native_addons_ffi_and_internals_are_out_of_reach() {
    let attempts = "[() => import('./x.node'), () => process.dlopen({}, import.meta.dirname + '/x.node'), () => Deno.dlopen('libc.so.6', {}),
        () => import('ext:core/ops'), () => import('node:plugcell'), async () => (await import('node:inspector')).open()]";
    let outcomes = value_of(
        "",
        &format!(
            "await Promise.all({attempts}.map(async (f) => {{ try {{ await f(); return 'ran'; }} catch {{ return 'refused'; }} }}))"
        ),
        &[("x.node", "")],
    );
    assert_eq!(outcomes, Value::from(vec!["refused"; 6]));
}

#[test]
fn an_import_map_overrides_nodes_module_names() {
    let prelude = "import a from 'path'; import b from 'fs/promises'; import c from 'node:os';
        import { sep } from 'node:path'; import { inspect } from 'assert'; import d from 'dependency';";
    let imports = r#"{ "imports": { "path": "./a.ts", "fs/": "./fs/", "node:os": "./a.ts", "assert": "node:util" } }"#;
    let files = [
        ("deno.json", imports),
        ("a.ts", "export default 1"),
        ("fs/promises.ts", "export default 2"),
        ("node_modules/dependency/package.json", r#"{ "type": "module", "main": "index.js" }"#),
        ("node_modules/dependency/index.js", "import { sep } from 'path'; export default sep;"),
    ];
    let expression = "[a, b, c, sep, inspect(3), d, (await import('path')).default]";
    assert_eq!(value_of(prelude, expression, &files), json!([1, 2, 1, "/", "3", "/", 1]));
}

/// Calls a tool that starts `count` idle Workers, and returns the call's JSON result.
fn start_workers(count: usize, flags: &[&str]) -> Value {
    let source = "const workers = [];
        export default { capabilities: { async start({ count }) {
            while (workers.length < count) {
                const worker = new Worker(new URL('./worker.js', import.meta.url), { type: 'module' });
                workers.push(worker);
                await new Promise((resolve, reject) => { worker.onmessage = resolve; worker.onerror = reject; });
            }
            return workers.length;
        } } };";
    let world = World::new();
    let plugin = world.plugin("p", &[("mod.js", source), ("worker.js", "self.onmessage = () => {}; postMessage(1);")]);
    world.call(&[flags, &[plugin.as_str(), "start", json!({ "count": count }).to_string().as_str()]].concat())
}

#[test]
fn sixteen_idle_workers_fit_in_the_default_memory_limit() {
    let result = start_workers(16, &[]);
    assert_eq!(result["value"], 16, "{result}");
}

#[test]
fn a_worker_that_does_not_fit_is_an_out_of_memory_error() {
    let result = start_workers(1000, &["--max-memory", "64MB"]);
    assert_eq!(result["error"]["code"], "out_of_memory", "{result}");
}

#[test]
fn malformed_json_input_is_an_error_and_never_a_string() {
    let world = World::new();
    let members = "greet(input: { city: string, filter?: { a: number } }) { return input.city; }";
    let plugin = world.capabilities("p", json!({}), members);
    let deep = ["[".repeat(1000), "]".repeat(1000)].concat();
    let cases = [
        ("a.json", "// exported\n{\"city\": \"Oslo\"}", "is not valid JSON"),
        ("b.JSON", "city: Oslo", "is not valid JSON"),
        ("c.txt", "```json\n{\"city\": \"Oslo\"}\n```", "is not valid JSON"),
        ("d.json", deep.as_str(), "levels deep"),
    ];
    for (name, contents, expected) in cases {
        let argument = format!("@{}", world.write(name, contents));
        world.run(&["call", &plugin, "greet", &argument]).fails(2, expected);
    }
    world.run(&["call", &plugin, "greet", "city=Oslo", "filter={a: 1}"]).fails(2, "\"filter\" is not valid JSON");
    let argument = format!("@{}", world.write("e.txt", "Oslo"));
    assert_eq!(world.value(&[&plugin, "greet", &argument]), "Oslo");
}
