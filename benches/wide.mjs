// Every feature through every interface, at its usual size and at ten times that.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { appendFileSync, readFileSync } from "node:fs";
import http from "node:http";
import { json, text } from "node:stream/consumers";
import {
  connect,
  connectMcp,
  createDirectory,
  here,
  inTurn,
  MEASURE,
  PROGRAM,
  range,
  run,
  typical,
} from "./support.mjs";

const NAME = "bench";
const ROUNDS = 9;

const manifest = (permissions) => JSON.stringify({ name: NAME, version: "1.0.0", permissions });

/** A call of the features plugin, with a store and a workspace of its own. */
function calling(tool, input, permissions = []) {
  const plugin = createDirectory({
    "manifest.json": manifest(permissions),
    "mod.js": readFileSync(here("plugins/features.mjs")),
  });
  return { home: createDirectory(), workspace: createDirectory(), plugins: [plugin], tool, input };
}

/** A plugin of many modules, whose tool `id` tells one load from another. */
function ofModules(count) {
  const helpers = range(30).map((n) => `export const f${n} = (x: number): number => x + ${n};\n`);
  const plugin = createDirectory({
    "manifest.json": manifest([]),
    "mod.ts": `${range(count)
      .map((n) => `import "./lib/${n}.ts";`)
      .join("\n")}
      const id = crypto.randomUUID();
      export default { capabilities: { id: () => id } };`,
    ...Object.fromEntries(range(count).map((n) => [`lib/${n}.ts`, helpers.join("")])),
  });
  return { home: createDirectory(), workspace: createDirectory(), plugins: [plugin] };
}

/** Its usual size, what that counts, and the plan for a size. */
export const features = {
  call: [1000, "bytes", (size) => calling("echo", { text: "x".repeat(size) })],
  state: [100, "writes", (writes) => calling("state", { writes })],
  memory: [10_000, "entries", remembering],
  fetch: [100_000, "bytes", fetching],
  files: [10, "files", (count) => calling("files", { count }, ["fs:read", "fs:write"])],
  hooks: [2, "guards", guarded],
  reload: [20, "modules", ofModules],
  install: [20, "modules", (count) => ({ ...ofModules(count), installs: true })],
};

/** Words are as unevenly common as in prose, and the search has a common one, a middling one and a rare one. */
async function remembering(entries) {
  const plan = calling("search", { text: "word3 word150 word4000" });
  const word = () => `word${Math.floor(20_000 ** Math.random())}`;
  const input = range(entries)
    .map(() => range(20).map(word).join(" "))
    .join("\n");
  await run([PROGRAM, "memory", "add", "-", "--home", plan.home], { input });
  return plan;
}

async function fetching(size) {
  const body = Buffer.alloc(size, "x");
  const server = http.createServer((_, response) => response.end(body)).unref();
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${server.address().port}`;
  return calling("fetch", { url, size }, [`fetch:${url}`]);
}

function guarded(count) {
  const plan = calling("echo", { text: "x" });
  const source = `export const inject = ["tools"];
    export const apply = (ctx) => void ctx.on("tools/pre-execute", (_exec, next) => next());`;
  plan.plugins.push(...range(count).map((n) => `${createDirectory({ [`guard-${n}.js`]: source })}/guard-${n}.js`));
  return plan;
}

const command = (name, { home, workspace }) => [PROGRAM, name, "--yes", "--home", home, "--workspace", workspace];

/** MCP and HTTP reload only what they see change, so their figure runs from an edit to the new version's answer. */
const serving = (name, plan) => [...command(name, plan), ...plan.plugins, ...(plan.tool ? [] : ["--watch"])];

async function editAndWait({ plugins }, call) {
  const id = async () => JSON.stringify(await call("id", {}));
  const [old, deadline] = [await id(), performance.now() + 20_000];
  appendFileSync(`${plugins[0]}/mod.ts`, "\n");
  while ((await id()) === old) if (performance.now() > deadline) throw new Error("the edit was never noticed");
}

async function timeServer(plan, { call, close, reload = () => editAndWait(plan, call) }) {
  try {
    return await typical(ROUNDS, plan.tool ? () => call(plan.tool, plan.input) : reload);
  } finally {
    await close();
  }
}

async function connectHttp([program, ...args]) {
  const server = spawn(program, [...args, "--port", "0", "--json"], { stdio: ["ignore", "pipe", "pipe"] });
  const ended = Promise.all([text(server.stderr), once(server, "close")]);
  const origin = await new Promise((resolve, reject) => {
    server.stdout.once("data", (data) => resolve(JSON.parse(data).url));
    ended.then(([stderr]) => reject(new Error(`plugcell serve ended: ${stderr}`)));
  });
  return {
    async call(tool, input) {
      const request = http.request(`${origin}/v1/plugins/${NAME}/call/${tool}`, { method: "POST" });
      const [response] = await once(request.end(JSON.stringify(input)), "response");
      const result = await json(response);
      if (!result.ok) throw new Error(JSON.stringify(result));
      return result;
    },
    close: () => server.kill() && ended,
  };
}

/** Each gives the median milliseconds of a plan. The CLI's are of a whole process. */
export const interfaces = {
  async Library(plan) {
    const file = `${createDirectory({ "plan.json": JSON.stringify({ ...plan, rounds: ROUNDS }) })}/plan.json`;
    return JSON.parse(await run([MEASURE, `features=${file}`])).ms;
  },

  CLI(plan) {
    const [plugin, ...others] = plan.plugins;
    if (plan.installs)
      return typical(ROUNDS, () => run([...command("install", { ...plan, home: createDirectory() }), plugin]));
    const words = [plugin, plan.tool, JSON.stringify(plan.input), ...others.map((other) => `--with=${other}`)];
    return plan.tool && typical(ROUNDS, () => run([...command("call", plan), ...words]));
  },

  MCP: async (plan) => timeServer(plan, await connectMcp(serving("mcp", plan))),

  HTTP: async (plan) => timeServer(plan, await connectHttp(serving("serve", plan))),

  RPC(plan) {
    const { request, close } = connect([...command("rpc", plan), ...plan.plugins]);
    const call = (tool, input) => request("call", { plugin: NAME, tool, input });
    return timeServer(plan, { call, close, reload: () => request("reload", { plugin: NAME }) });
  },
};

/** For both sizes, a label and each interface's figure, if it offers the feature. */
export function timeFeature(name) {
  const [usual, unit, prepare] = features[name];
  return inTurn([usual, usual * 10], async (size) => {
    const plan = await prepare(size);
    const figure = ([interfaceName, time]) => (plan.installs && interfaceName !== "CLI" ? undefined : time(plan));
    return [`${name}, ${size.toLocaleString("en")} ${unit}`, await inTurn(Object.entries(interfaces), figure)];
  });
}
