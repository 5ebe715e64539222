// Each peer as a host of plugins. `load(name)` resolves to `call(tool, input)` once the plugin can be called.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { readFileSync } from "node:fs";
import http from "node:http";
import { createRequire } from "node:module";
import process from "node:process";
import { text } from "node:stream/consumers";
import { pathToFileURL } from "node:url";
import { Worker as NodeWorker } from "node:worker_threads";
import { createDirectory, here, typical } from "../support.mjs";

/** Turns a channel whose first message means "ready" into a call function. */
async function caller(listen, send) {
  let waiting;
  listen((value) => waiting(value));
  const next = () =>
    new Promise((resolve) => {
      waiting = resolve;
    });
  await next();
  return (tool, input) => {
    send([tool, input]);
    return next();
  };
}

export const hosts = {
  node: () => ({
    load(name) {
      const worker = new NodeWorker(here("peers/worker.mjs"), { workerData: name });
      return caller(worker.on.bind(worker, "message"), worker.postMessage.bind(worker));
    },
  }),

  deno: () => ({
    load(name) {
      const source = `import plugin from "${pathToFileURL(here(`plugins/${name}.mjs`))}";
        onmessage = async ({ data: [tool, input] }) => postMessage(await plugin.capabilities[tool](input));
        postMessage("ready");`;
      const worker = new Worker(`data:text/javascript,${encodeURIComponent(source)}`, { type: "module" });
      const listen = (receive) => worker.addEventListener("message", ({ data }) => receive(data));
      return caller(listen, worker.postMessage.bind(worker));
    },
  }),

  // It has no modules of Node's, so its plugin does less. Its synchronous call blocks the host, and cannot await.
  async "isolated-vm"() {
    const { default: ivm } = await import("isolated-vm");
    const isolates = [];
    return {
      load() {
        const isolate = new ivm.Isolate();
        const module = isolate.compileModuleSync(
          `export const run = async (name) => name + ${isolates.push(isolate)};`,
        );
        module.instantiateSync(isolate.createContextSync(), () => {});
        module.evaluateSync();
        const run = module.namespace.getSync("run", { reference: true });
        return (_tool, input) => run.apply(undefined, [input], { result: { promise: true, copy: true } });
      },
    };
  },

  // Its Worker Loader, with Node compatibility. A load is a first request, less `overheadMs` for a bare one.
  async workerd() {
    const date = "2026-06-01";
    const root = createDirectory({
      "loader.js": `const plugin = ${JSON.stringify(readFileSync(here("plugins/small.mjs"), "utf8"))};
        const main = 'import p from "plugin.js"; export default { fetch: () => new Response(p.capabilities.run("a")) };';
        const code = (id) => ({
          compatibilityDate: "${date}", compatibilityFlags: ["nodejs_compat"], globalOutbound: null,
          mainModule: "main.js", modules: { "main.js": main, "plugin.js": plugin + "//" + id },
        });
        export default { fetch(request, { LOADER }) {
          const id = new URL(request.url).pathname;
          return id === "/" ? new Response("") : LOADER.get(id, () => code(id)).getEntrypoint().fetch("http://plugin/");
        } };`,
      "config.capnp": `using Workerd = import "/workerd/workerd.capnp";
        const config :Workerd.Config = (
          services = [(name = "main", worker = (modules = [(name = "loader.js", esModule = embed "loader.js")],
            compatibilityDate = "${date}", bindings = [(name = "LOADER", workerLoader = ())]))],
          sockets = [(name = "http", address = "127.0.0.1:0", http = (), service = "main")]);`,
    });
    const program = process.env.WORKERD ?? createRequire(import.meta.url)("workerd").default;
    const args = ["serve", "--experimental", "--control-fd=3", `${root}/config.capnp`];
    const server = spawn(program, args, { stdio: ["ignore", "ignore", "inherit", "pipe"] });
    process.on("exit", () => server.kill("SIGKILL"));
    const { port } = JSON.parse(await once(server.stdio[3], "data"));
    const get = async (path) => {
      const [response] = await once(http.get({ host: "127.0.0.1", port, path }), "response");
      if (response.statusCode !== 200) throw new Error(`workerd answered ${response.statusCode}`);
      return await text(response);
    };
    let loaded = 0;
    return {
      pid: server.pid,
      overheadMs: await typical(500, () => get("/")),
      async load() {
        const path = `/${loaded++}`;
        await get(path);
        return () => get(path);
      },
    };
  },
};
