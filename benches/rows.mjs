// The comparisons. Each row gives lines: { what, unit, ours, peer?, theirs? } and perhaps a target, which is
// `atMost` or `atLeast` for the ratio of ours to theirs, or `under` for ours.

import { cpSync, existsSync, readdirSync, readFileSync, writeFileSync } from "node:fs";
import { createRequire } from "node:module";
import process from "node:process";
import { DatabaseSync } from "node:sqlite";
import { setTimeout as sleep } from "node:timers/promises";
import {
  connect,
  connectMcp,
  createDirectory,
  here,
  inTurn,
  MEASURE,
  median,
  PROGRAM,
  range,
  run,
  settled,
  time,
  typical,
} from "./support.mjs";

const measure = async (scenario, program = MEASURE) => JSON.parse(await run([program, scenario]));

/** A peer's figures, on memory that is warmed as ours is. */
async function measurePeer(peer, scenario, env = {}) {
  await measure("warm=512");
  const runtime = peer === "deno" ? ["deno", "run", "-A", "--no-config"] : ["node", "--no-node-snapshot"];
  const command = [...runtime, here("peers/measure.mjs"), peer, scenario];
  return JSON.parse(await run(command, { env: { ...process.env, ...env } }));
}

/** The median milliseconds of two contestants, who take turns. */
async function race(rounds, ours, theirs) {
  const times = await inTurn(range(rounds), async () => [await ours(), await theirs()]);
  return { unit: "ms", ours: median(times.map(([ms]) => ms)), theirs: median(times.map(([, ms]) => ms)) };
}

/** Processes that map one file share its pages, which would flatter each of them. */
function privateCopy(program) {
  const copy = `${createDirectory()}/program`;
  writeFileSync(copy, readFileSync(program), { mode: 0o755, flush: true });
  return copy;
}

function greeter() {
  return createDirectory({
    "greet.ts": readFileSync(here("plugins/greet.ts")),
    "call.ts": 'import plugin from "./greet.ts"; console.log(plugin.capabilities.greet(JSON.parse(Deno.args[0])));',
  });
}

/** A copy of the corpus, and the flags that let Deno run it offline, with our `assert` for the standard library's. */
function stageCorpus(corpus) {
  const root = createDirectory();
  cpSync(corpus, root, { recursive: true, filter: (path) => !path.endsWith("/.git") });
  const plugins = readdirSync(root).map((name) => `${root}/${name}`);
  const std = ["mod", "assert"].map((name) => [
    `https://deno.land/std@0.208.0/assert/${name}.ts`,
    here("../std/assert.ts"),
  ]);
  const imports = { "cortex/plugins": "data:text/javascript,", ...Object.fromEntries(std) };
  const map = `${createDirectory({ "map.json": JSON.stringify({ imports }) })}/map.json`;
  const flags = ["--no-config", "--no-remote", `--import-map=${map}`, `--allow-read=${root}`];
  return { root, flags, plugins: plugins.filter((plugin) => existsSync(`${plugin}/manifest.json`)) };
}

/** Starts `plugcell rpc` with the features plugin. Its `call` returns a tool's value. */
function connectFeatures(flags = []) {
  const plugin = `${createDirectory({ "features.mjs": readFileSync(here("plugins/features.mjs")) })}/features.mjs`;
  const { request, close } = connect([PROGRAM, "rpc", "--home", createDirectory(), ...flags, plugin]);
  return { close, call: async (tool, input) => (await request("call", { plugin: "features", tool, input })).value };
}

/** A git repository with `fileCount` committed files of 4 KB, and one untracked file that contains "needle". */
async function createRepository(fileCount) {
  const files = range(fileCount).map((n) => [`src/${n % 100}/${n}.txt`, `line of file ${n}\n`.repeat(220)]);
  const cwd = createDirectory(Object.fromEntries(files));
  // Git reads a file's contents at each `status` unless its mtime is in an earlier second than the index's.
  await sleep(1100);
  const git = ["git", "-c", "user.name=bench", "-c", "user.email=bench@example.com", "-c", "commit.gpgSign=false"];
  for (const args of [["init"], ["add", "."], ["commit", "--quiet", "--message=Add files"]]) {
    await run([...git, "-c", "gc.auto=0", "-c", "maintenance.auto=false", ...args], { cwd });
  }
  writeFileSync(`${cwd}/untracked.txt`, "needle\n");
  return cwd;
}

const OFFLINE = ["--deny-net", "--deny-run"];

export const rows = {
  async load() {
    const { start, demand, workerd, spare, ivm, rate } = await settled(async () => ({
      start: await measure("start"),
      demand: await measure("load"),
      workerd: await measurePeer("workerd", "load"),
      spare: await measure("spare"),
      ivm: await measurePeer("isolated-vm", "spare"),
      rate: await measure("rate"),
    }));
    return [
      {
        what: "Start a cell with Node's modules on demand, until the fork runs",
        unit: "ms",
        ours: start.forked_ms,
        under: 1.5,
      },
      { what: "… until it is confined and runs the plugin's first line", unit: "ms", ours: start.running_ms },
      ...["warm", "cold"].flatMap((cache) => [
        {
          what: `Load on demand with \`node:fs\`, and a first call, ${cache} cache`,
          unit: "ms",
          ours: demand[cache].load_ms + demand[cache].first_call_ms,
          peer: "workerd",
          theirs: workerd.load_ms,
          atMost: 0.25,
        },
        {
          what: `Load from a spare cell, ${cache} cache`,
          unit: "ms",
          ours: spare[cache].load_ms,
          peer: "isolated-vm",
          theirs: ivm.load_ms,
          atMost: 0.5,
        },
      ]),
      { what: "Sustained loads, one at a time", unit: "/s", ours: rate.per_s },
      { what: "Sustained loads, side by side", unit: "/s", ours: rate.side_by_side_per_s },
    ];
  },

  sdk: () =>
    inTurn(Object.entries({ dsh: "a dsh tool plugin", zod: "a plugin that uses Zod" }), async ([name, plugin]) => {
      const [ours, node] = [await measure(name), await measurePeer("node", name)];
      const line = { unit: "ms", peer: "Node worker", theirs: node.load_ms };
      return [
        { ...line, what: `Load ${plugin}`, ours: ours.cold.load_ms, atMost: 0.2 },
        { ...line, what: "… the second of its kind in a host", ours: ours.cold.first_load_ms },
      ];
    }),

  // All wait out the same idle minute.
  async memory() {
    const workerd = createRequire(import.meta.url)("workerd").default;
    const each = async (count) => {
      // A first run leaves the program in the kernel's cache as later ones find it.
      const program = privateCopy(MEASURE);
      await measure("idle", program);
      const [ours, theirs] = await Promise.all([
        measure(`memory=${count}`, program),
        measurePeer("workerd", `memory=${count}`, { WORKERD: privateCopy(workerd) }),
      ]);
      const what = `Memory per idle plugin, at ${count}`;
      const line = { unit: "MiB", peer: "workerd" };
      return [
        { ...line, what, ours: ours.each_mib, theirs: theirs.each_mib, atMost: 0.5 },
        { ...line, what: "… and in all, with the program's own pages", ours: ours.total_mib, theirs: theirs.total_mib },
      ];
    };
    const [worn, ...lines] = await Promise.all([measure("worn"), each(150), each(1000)]);
    return [
      ...lines,
      { what: "Private dirty memory, idle after 20,000 calls", unit: "MiB", ours: worn.dirty_mib, under: 5 },
      { what: "… and clean pages of the program that only this cell has read", unit: "MiB", ours: worn.clean_mib },
    ];
  },

  async trip() {
    const { ours, ...others } = await settled(async () => ({
      ours: await measure("trip"),
      "isolated-vm": await measurePeer("isolated-vm", "trip"),
      "Node worker": await measurePeer("node", "trip"),
      "Deno Worker": await measurePeer("deno", "trip"),
    }));
    const [peers, idle] = [Object.entries(others), await measure("idle")];
    const line = (what, pick, atMost) => {
      const [[peer, figures]] = peers.toSorted(([, a], [, b]) => pick(a) - pick(b));
      return { what: `Round trip, ${what}`, unit: "µs", ours: pick(ours), peer, theirs: pick(figures), atMost };
    };
    return [
      line("back to back", (figures) => figures.back_to_back.us, 0.2),
      line("1 ms apart", (figures) => figures.apart.us, 0.6),
      line("every core busy", (figures) => figures.busy.us, 1),
      line("every core busy, mean", (figures) => figures.busy.mean_us, 1),
      { what: "CPU used while idle", unit: "ms/s", ours: idle.cpu_ms_per_s, under: 0.1 },
    ];
  },

  large: () =>
    inTurn([1, 10], async (mb) => {
      const [ours, node] = [await measure(`large=${mb}`), await measurePeer("node", `large=${mb}`)];
      const line = (what, key, atMost) => ({
        what,
        unit: "ms",
        ours: ours[key],
        peer: "Node worker",
        theirs: node[key],
        atMost,
      });
      return [
        line(`${mb} MB there and back: objects`, "objects_ms", 0.5),
        { ...line("… as `serde_json::Value`", "objects_ms"), ours: ours.values_ms },
        line(`${mb} MB there and back: string`, "string_ms", 1),
        line(`${mb} MB there and back: bytes`, "bytes_ms", 1),
      ];
    }),

  async call() {
    const [cwd, input, home] = [greeter(), '{"name":"a"}', createDirectory()];
    const ours = (home) => time(() => run([PROGRAM, "call", "--home", home, "greet.ts", "greet", input], { cwd }));
    const deno = (env) => time(() => run(["deno", "run", "--no-config", "call.ts", input], { cwd, env }));
    const cold = await race(
      9,
      () => ours(createDirectory()),
      () => deno({ ...process.env, DENO_DIR: createDirectory() }),
    );
    const warm = await race(31, () => ours(home), deno);
    return [
      { ...warm, what: "`plugcell call`, whole process, warm cache", peer: "`deno run`", atMost: 0.5 },
      { ...cold, what: "`plugcell call`, whole process, cold cache", peer: "`deno run`" },
    ];
  },

  // Some of the corpus's tests fail, on any runtime.
  async test(corpus) {
    const [{ root, flags }, home, passed] = [stageCorpus(corpus), createDirectory(), {}];
    const test = (who, command, count) => () =>
      time(async () => {
        passed[who] = count(await run(command, { cwd: root, exits: [0, 1] }));
      });
    const contestants = [
      test("ours", [PROGRAM, "test", "--json", "--home", home, ...OFFLINE], (output) => JSON.parse(output).passed),
      test("deno", ["deno", "test", "--no-check", ...flags], (output) => output.match(/\| (\d+) passed/)[1]),
    ];
    const [cold, warm] = [await race(1, ...contestants), await race(1, ...contestants)];
    const what = `\`plugcell test\` over the corpus (${passed.ours} pass)`;
    const peer = `\`deno test\` (${passed.deno} pass)`;
    return [
      { ...warm, what: `${what}, warm cache`, peer, atMost: 0.5 },
      { ...cold, what: `${what}, cold cache`, peer },
    ];
  },

  async mcp() {
    const commands = [
      [PROGRAM, "mcp", "--home", createDirectory(), `${greeter()}/greet.ts`],
      ["node", here("peers/mcp.mjs")],
    ];
    const greet = (server) => server.call("greet", { name: "a" });
    const firstResult = (command) => async () => {
      const start = performance.now();
      const server = await connectMcp(command);
      await greet(server);
      const ms = performance.now() - start;
      await server.close();
      return ms;
    };
    const first = await race(9, ...commands.map(firstResult));
    const rates = await inTurn([1, 16], async (atOnce) => {
      const [ours, theirs, idle] = await inTurn([...commands, [MEASURE, "idle-mcp"]], async (command) => {
        const server = await connectMcp(command);
        const burst = () => Promise.all(range(atOnce).map(() => inTurn(range(8000 / atOnce), () => greet(server))));
        const [, ms] = [await burst(), await typical(5, burst)];
        await server.close();
        return 8000 / (ms / 1000);
      });
      return [
        { what: `\`plugcell mcp\`, calls ${atOnce} at a time`, unit: "/s", ours, theirs, atLeast: 2 },
        { what: "… and a server that does nothing, with the same client", unit: "/s", ours: idle, theirs },
      ];
    });
    const lines = [{ ...first, what: "`plugcell mcp`, time to first result", atMost: 0.5 }, ...rates.flat()];
    return lines.map((line) => ({ ...line, peer: "TypeScript SDK" }));
  },

  async list(corpus) {
    const [{ flags, plugins }, home, tools] = [stageCorpus(corpus), createDirectory(), {}];
    const ours = async () => {
      const start = performance.now();
      const server = await connectMcp([PROGRAM, "mcp", "--home", home, ...OFFLINE, ...plugins]);
      tools.ours = (await server.request("tools/list")).tools.length;
      const ms = performance.now() - start;
      await server.close();
      return ms;
    };
    const source = `const all = await Promise.allSettled(Deno.args.map((plugin) => import(plugin + "/mod.ts")));
      console.log(JSON.stringify(all.flatMap(({ value }) => value?.tools ?? []).map((tool) => tool.definition)));
      Deno.exit();`;
    const command = ["deno", "run", ...flags, `${createDirectory({ "list.js": source })}/list.js`, ...plugins];
    const env = { ...process.env, DENO_DIR: createDirectory() };
    const deno = () =>
      time(async () => {
        tools.deno = JSON.parse(await run(command, { env })).length;
      });
    const [cold, warm] = [await race(1, ours, deno), await race(5, ours, deno)];
    const [what, peer] = [`\`plugcell mcp\` lists the corpus (${tools.ours} tools)`, `one Deno (${tools.deno} tools)`];
    return [
      { ...warm, what: `${what}, warm cache`, peer, atMost: 1 },
      { ...cold, what: `${what}, cold cache`, peer },
    ];
  },

  async compute() {
    const { deno, ...cells } = await settled(async () => ({
      deno: await measurePeer("deno", "compute"),
      threaded: await measure("threaded"),
      forked: await measure("forked"),
    }));
    const kinds = Object.entries({
      json: "JSON",
      numeric: "numeric",
      jit: "JIT-heavy",
      collection: "collection-heavy",
    });
    return Object.entries({ threaded: 1.1, forked: undefined }).map(([cell, atMost]) => {
      const ours = cells[cell];
      return kinds.map(([kind, name]) => {
        const [what, key] = [`Compute, ${cell}: ${name}`, `${kind}_ms`];
        return { what, unit: "ms", ours: ours[key], peer: "`deno run`", theirs: deno[key], atMost };
      });
    });
  },

  // The target's peer is the same plugin without confinement, so that both sides spawn with the same code.
  async subprocess() {
    const cwd = await createRepository(5000);
    const flags = ["--workspace", cwd, "--allow-run=git,grep", "--allow=preset:git"];
    const servers = [connectFeatures(flags), connectFeatures([...flags, "--unconfined"])];
    const commands = { "git status": ["git", "status", "--short"], "grep -r": ["grep", "-r", "needle", "."] };
    try {
      return await inTurn(Object.entries(commands), async ([name, command]) => {
        const input = { command, expectedOutput: "untracked.txt" };
        const timeInCell = (server) => server.call("subprocess", input);
        const [timeConfined, timeUnconfined] = servers.map((server) => () => timeInCell(server));
        const timeInNode = () => time(() => run(command, { cwd }));
        const what = `A granted \`${name}\`, 5,000 files`;
        return [
          { ...(await race(31, timeConfined, timeUnconfined)), what, peer: "`--unconfined`", atMost: 1.1 },
          { ...(await race(31, timeConfined, timeInNode)), what: "… against no plugin host", peer: "Node's `spawn`" },
        ];
      });
    } finally {
      await Promise.all(servers.map((server) => server.close()));
    }
  },

  // Both sides sync each write before the next begins, on the file system of $TMPDIR.
  async state() {
    const [writeCount, server] = [200, connectFeatures()];
    using database = new DatabaseSync(`${createDirectory()}/state.db`);
    database.exec(`PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
      CREATE TABLE state (key TEXT PRIMARY KEY, value TEXT) WITHOUT ROWID`);
    const upsert = database.prepare("INSERT OR REPLACE INTO state VALUES (?, ?)");
    // SQLite skips a write that changes no byte, so each round has values of its own.
    let roundCount = 0;
    const writeToSqlite = () => {
      const note = String(roundCount++).padEnd(200, "x");
      for (const n of range(writeCount)) upsert.run(`key ${n}`, JSON.stringify({ n, note }));
    };
    const compare = async (what, writerCount) => {
      const write = () => server.call("state", { writes: writeCount, writerCount, prefix: String(roundCount) });
      const times = await race(
        15,
        () => time(write),
        () => time(writeToSqlite),
      );
      const [ours, theirs] = [times.ours, times.theirs].map((ms) => (ms * 1000) / writeCount);
      return { what, unit: "µs", ours, peer: "SQLite, WAL, `synchronous=FULL`", theirs, atMost: 1 };
    };
    try {
      return [await compare("An acknowledged state write of 200 bytes", 1), await compare("… 16 at a time", 16)];
    } finally {
      await server.close();
    }
  },

  async scale() {
    const each = async (count) => (await measure(`load=${count}`)).warm.load_ms;
    const { ours, theirs } = await settled(async () => ({ theirs: await each(150), ours: await each(1000) }));
    return { what: "Load, each of 1,000", unit: "ms", ours, peer: "each of 150", theirs, atMost: 1.25 };
  },
};
