//! What packages ask of the runtime as they start: system information, the locale, futexes and module shapes.

use serde_json::json;

use crate::support::{Ran, World};

#[test]
fn system_information_is_true_and_causes_no_denial() {
    let world = World::new();
    let code = "const [os, dns] = [await load('node:os'), await load('node:dns')];
        const before = process.memoryUsage();
        globalThis.buffer = Buffer.alloc(64 << 20, 1);
        const after = process.memoryUsage();
        return [
            os.release(),
            Object.keys(os.networkInterfaces()),
            `glibc ${process.report.getReport().header.glibcVersionRuntime}`,
            ['rss', 'arrayBuffers'].map((name) => after[name] - before[name] > 32 << 20),
            Array.isArray(dns.getServers()) && Number.isInteger(os.getPriority()),
        ]";
    let ran = world.run(&["call", &world.probe("p", json!({})), "run", code]).ok();
    let release = std::fs::read_to_string("/proc/sys/kernel/osrelease").unwrap();
    let libc_version = Ran::of(std::process::Command::new("getconf").arg("GNU_LIBC_VERSION")).stdout;
    assert_eq!(ran.json(), json!([release.trim(), ["lo"], libc_version.trim(), [true, true], true]));
    assert_eq!(ran.stderr, "");
}

#[test]
fn start_up_functions_exist_and_a_failed_fetch_has_a_code() {
    let world = World::new();
    let address = std::net::TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap();
    let code = format!(
        "const [{{ enableCompileCache, createRequire }}, {{ uptime, release }}, inspector] =
            await Promise.all(['node:module', 'node:process', 'node:inspector'].map(load));
        return [
            enableCompileCache().status, typeof createRequire, uptime() > 0, release.name, inspector.url(),
            await fetch('http://{address}').catch((error) => error.cause.code),
        ]"
    );
    let (probe, grant) = (world.probe("p", json!({})), format!("--allow-net={address}"));
    let ran = Ran::of(world.command(&["call", &probe, "run", &code, &grant]).env("NO_PROXY", "127.0.0.1"));
    assert_eq!(ran.ok().json(), json!([2, "function", true, "node", null, "ECONNREFUSED"]));
}

#[test]
fn a_dependency_causes_no_punycode_warning() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    world.write("plugins/p/node_modules/dependency/index.js", "require('punycode');");
    let ran = world.run(&["call", &probe, "run", "await load('dependency'); await sleep(1)"]).ok();
    assert_eq!(ran.stderr, "");
}

#[test]
fn the_default_locale_is_the_operators() {
    let world = World::new();
    let probe = world.probe("p", json!({}));
    let code = "return [(1234.5).toLocaleString(), navigator.language, process.env.LC_ALL]";
    for (locale, expected) in
        [("de_DE.UTF-8", json!(["1.234,5", "de-DE", null])), ("C.UTF-8", json!(["1,234.5", "en-US", null]))]
    {
        assert_eq!(Ran::of(world.command(&["call", &probe, "run", code]).env("LC_ALL", locale)).ok().json(), expected);
    }
}

#[test]
fn wait_async_settles_in_a_worker() {
    let world = World::new();
    let code = "const [{ Worker }, { once }] = [await load('node:worker_threads'), await load('node:events')];
        const shared = new Int32Array(new SharedArrayBuffer(4));
        const worker = new Worker(`
            const { parentPort, workerData } = require('node:worker_threads');
            setInterval(() => {}, 60000);
            Atomics.waitAsync(workerData, 0, 0, 5).value.then((first) => {
                Atomics.waitAsync(workerData, 0, 0).value.then((second) => parentPort.postMessage(second));
                parentPort.postMessage(first);
            });`, { eval: true, workerData: shared });
        const [first] = await once(worker, 'message');
        Atomics.notify(shared, 0);
        return [first, ...(await once(worker, 'message'))]";
    assert_eq!(world.value(&[&world.probe("p", json!({})), "run", code]), json!(["timed-out", "ok"]));
}

#[test]
fn a_plugin_is_found_under_nested_default_exports() {
    let world = World::new();
    let built = "module.exports = { __esModule: true, default: { __esModule: true, default: \
        { name: 'p', capabilities: { ping: () => 'pong' } } } };";
    let shim = "import * as built from './built.cjs'; export default built;";
    for entry in [world.write("plugins/p/built.cjs", built), world.write("plugins/p/shim.mjs", shim)] {
        assert_eq!(world.value(&[&entry, "ping"]), "pong");
    }
}

#[test]
fn the_built_in_std_compares_causes_and_restores_sessions() {
    let world = World::new();
    let tests = r#"import { assertEquals, assertNotEquals, assertObjectMatch, assertThrows } from "@std/assert";
        import { mockSession, restore, stub } from "@std/testing/mock";
        Deno.test("causes", () => assertNotEquals(new Error("x", { cause: 1 }), new Error("x", { cause: 2 })));
        Deno.test("patterns", () => {
            assertObjectMatch({ point: { x: 1, y: 2 } }, { point: new (class { x = 1 })() });
            assertThrows(() => assertObjectMatch({ date: new Date() }, { date: {} }));
        });
        Deno.test("sessions", () => {
            const object = { outer: () => 0, inner: () => 0 };
            stub(object, "outer", () => 1);
            const id = mockSession();
            stub(object, "inner", () => 1);
            restore(id);
            assertEquals([object.outer(), object.inner()], [1, 0]);
        });"#;
    let plugin = world.capabilities("p", json!({}), "");
    world.write("plugins/p/std.test.ts", tests);
    world.run(&["test", &plugin]).ok();
}
