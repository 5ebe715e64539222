// Measures the MCP servers in the directory argv[2], and prints the row's lines as JSON. See mod.mjs.

import { readFileSync } from "node:fs";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { createDirectory, here, inTurn, median, PROGRAM, range, spell, typical } from "../support.mjs";
import { startRegistry } from "./registry.mjs";
import { callTool, listTools, readMemory, runSession } from "./session.mjs";

/** A server gets one round instead of three while the warm starts are behind this schedule. */
const WARM_BUDGET_MS = 100_000;
/** No cold install begins after this time since the start. */
const COLD_DEADLINE_MS = 180_000;
/** Successive cold installs are this far apart in the list, so that a few of them sample all of it. */
const COLD_STRIDE = 7;
/** Longer than the 5 s after which a cell is idle. */
const IDLE_MS = 7000;
const CONFIGURED_COUNT = 10;
const OAUTH_KEYS = { installed: { client_id: "dummy", client_secret: "dummy", redirect_uris: ["http://localhost"] } };

const readRows = (path) =>
  readFileSync(path, "utf8")
    .split("\n")
    .slice(1)
    .filter(Boolean)
    .map((line) => line.split("\t"));

/**
 * The servers that are both installed in `root` and described in launch.tsv. That omits those that cannot list tools
 * offline, and names /bin/false as the browser, whose own start would otherwise be most of the time and memory.
 */
function listServers(root) {
  const installed = new Map(readRows(`${root}/index.tsv`).map(([name, directory, bin]) => [name, { directory, bin }]));
  const rows = readRows(here("servers/launch.tsv")).filter(([name]) => installed.get(name)?.bin);
  return rows.map(([name, args = "", variables = "", flags = "", call = ""]) => {
    const workspace = createDirectory({ "oauth.json": JSON.stringify(OAUTH_KEYS) });
    const split = (words) => words.replaceAll("$WORKSPACE", workspace).split(" ").filter(Boolean);
    const env = Object.fromEntries(split(variables).map((pair) => pair.split(/=(.*)/, 2)));
    const [tool, input = "{}"] = call.split(/ (.*)/);
    return {
      ...installed.get(name),
      name,
      store: createDirectory(),
      env,
      args: split(args),
      flags: [...split(flags), ...Object.keys(env).map((variable) => `--allow-env=${variable}`)],
      call: tool ? { name: tool, input: JSON.parse(input) } : undefined,
      options: { cwd: workspace, env: { PATH: process.env.PATH, HOME: createDirectory(), ...env } },
    };
  });
}

const getNodeCommand = ({ bin, args }) => [process.execPath, bin, ...args];
const getPlugcellCommand = (store, sources, { flags, args = [] }) => [
  ...[PROGRAM, "mcp", "--home", store, "--yes", ...flags, ...sources],
  ...(args.length > 0 ? ["--", ...args] : []),
];

const getWarmCommand = (server) => getPlugcellCommand(server.store, [server.directory], server);

/** Without a call in launch.tsv, omits a tool's required arguments: the server then answers without its service. */
function chooseCall(server, tools) {
  const tool = tools.find(({ inputSchema }) => inputSchema.required?.length > 0) ?? tools[0];
  return server.call ?? { name: tool.name, input: {} };
}

/** Lists the tools as a client does, and makes one call. With `isDetailed`, also reads memory and repeats the call. */
function measureStart(server, command, { options = server.options, isDetailed = false } = {}) {
  return runSession(command, options, async (connection, getElapsedMs) => {
    const tools = await listTools(connection);
    const call = chooseCall(server, tools);
    const error = await callTool(connection, call);
    const figures = { startMs: getElapsedMs(), toolCount: tools.length };
    if (server.call && error) throw error;
    if (!isDetailed) return figures;
    await sleep(100);
    Object.assign(figures, readMemory(connection.pid));
    if (server.call) figures.callUs = 1000 * (await typical(1000, () => callTool(connection, call)));
    return figures;
  });
}

/** Fills the server's cache in a session that, like a client's, lasts until the cell has been idle. */
function fillCache(server) {
  const started = Promise.withResolvers();
  const work = async (connection) => {
    await callTool(connection, chooseCall(server, await listTools(connection)));
    started.resolve();
    await sleep(IDLE_MS);
  };
  // A server that fails here fails again in `measureWarm`, which reports it.
  const ended = runSession(getWarmCommand(server), server.options, work).catch(started.resolve);
  return { started: started.promise, ended };
}

async function measureWarm(server, roundCount) {
  const commands = [getWarmCommand(server), getNodeCommand(server)];
  const rounds = await inTurn(range(roundCount), (round) =>
    inTurn(commands, (command) => measureStart(server, command, { isDetailed: round === 0 })),
  );
  const [ours, theirs] = [0, 1].map((side) => ({
    ...rounds[0][side],
    startMs: median(rounds.map((round) => round[side].startMs)),
  }));
  if (ours.toolCount !== theirs.toolCount) throw new Error(`${ours.toolCount} tools, and ${theirs.toolCount} on Node`);
  return { server, ours, theirs };
}

async function measureCold(server) {
  using registry = await startRegistry(server.directory.split("/node_modules/")[0]);
  const createOptions = () => {
    const npm = { NPM_CONFIG_REGISTRY: registry.url, NPM_CONFIG_IGNORE_SCRIPTS: "true", NPM_CONFIG_AUDIT: "false" };
    return { options: { ...server.options, env: { ...server.options.env, ...npm, HOME: createDirectory() } } };
  };
  const command = getPlugcellCommand(createDirectory(), [`npm:${server.name}`], server);
  const ours = await measureStart(server, command, createOptions());
  const theirs = await measureStart(server, ["npx", "-y", server.name, ...server.args], createOptions());
  return { server, ours, theirs };
}

/** One plugcell with all of `servers`, against a Node process for each. */
async function measureConfigured(servers) {
  const [store, directories] = [createDirectory(), servers.map(({ directory }) => directory)];
  const command = getPlugcellCommand(store, directories, {
    flags: [...new Set(servers.flatMap(({ flags }) => flags))],
  });
  const env = Object.assign({}, ...servers.map(({ options }) => options.env));
  const listAll = () =>
    runSession(command, { ...servers[0].options, env }, async (connection, getElapsedMs) => {
      const figures = { toolCount: (await listTools(connection)).length, listMs: getElapsedMs() };
      await sleep(200);
      return { ...figures, ...readMemory(connection.pid) };
    });
  const rounds = (await inTurn(range(4), listAll)).slice(1);
  const ours = { ...rounds[0], listMs: median(rounds.map(({ listMs }) => listMs)) };

  const theirs = { toolCount: 0, listMs: 0 };
  const [allListed, pids] = [Promise.withResolvers(), []];
  const listOne = async (connection, getElapsedMs) => {
    const tools = await listTools(connection);
    theirs.toolCount += tools.length;
    theirs.listMs = Math.max(theirs.listMs, getElapsedMs());
    if (pids.push(connection.pid) === servers.length) {
      Object.assign(theirs, readMemory(...pids));
      allListed.resolve();
    }
    await allListed.promise;
  };
  const runOne = (server) => runSession(getNodeCommand(server), server.options, listOne).finally(allListed.resolve);
  await Promise.all(servers.map(runOne));
  if (ours.toolCount !== theirs.toolCount) throw new Error(`${ours.toolCount} tools, and ${theirs.toolCount} on Node`);
  return { server: { name: `${servers.length} servers` }, ours, theirs };
}

/** Prints the figures that `measuring` gives, or why it failed, and returns a list of at most one result. */
async function report(label, measuring) {
  try {
    const result = await measuring;
    const format = (key) => `${key} ${spell(result.ours[key])} / ${spell(result.theirs[key])}`;
    console.error(`${label}: ${Object.keys(result.ours).map(format).join(", ")}`);
    return [result];
  } catch (error) {
    console.error(`${label}: failed: ${error.message.slice(0, 500)}`);
    return [];
  }
}

/** The line of the server whose ratio for `key` is `select(ratios)`, if any has that figure. */
function createLine(results, key, line, select = median) {
  const measured = results.filter(({ ours }) => key in ours);
  const ratios = measured.map(({ ours, theirs }) => ours[key] / theirs[key]);
  const chosen = measured[ratios.indexOf(select(ratios))];
  if (!chosen) return [];
  const what = line.what.replace("COUNT", measured.length).replace("NAME", chosen.server.name);
  return [{ peer: "Node", ...line, what, ours: chosen.ours[key], theirs: chosen.theirs[key] }];
}

const servers = listServers(process.argv[2]);
const fillings = await inTurn(servers, async (server) => {
  const filling = fillCache(server);
  await filling.started;
  return filling;
});
await Promise.all(fillings.map(({ ended }) => ended));
const [warm, warmStartMs] = [[], performance.now()];
for (const [index, server] of servers.entries()) {
  const isBehind = performance.now() - warmStartMs > (WARM_BUDGET_MS * (index + 1)) / servers.length;
  warm.push(...(await report(`warm ${server.name}`, measureWarm(server, isBehind ? 1 : 3))));
}
const working = warm.map(({ server }) => server);
// One command line gives all its servers the same arguments.
const withoutArguments = working.filter(({ args }) => args.length === 0);
const configured = await report("configured", measureConfigured(withoutArguments.slice(0, CONFIGURED_COUNT)));
const cold = [];
for (const index of range(working.length).sort((a, b) => (a % COLD_STRIDE) - (b % COLD_STRIDE))) {
  if (performance.now() > COLD_DEADLINE_MS && cold.length > 0) break;
  cold.push(...(await report(`cold ${working[index].name}`, measureCold(working[index]))));
}

const [ms, mib, each] = [{ unit: "ms" }, { unit: "MiB" }, { peer: "a Node process for each" }];
const start = `Start to first tool result, warm cache, median of COUNT servers (${servers.length} tried)`;
const WITHOUT_FILES = "… without pages of files, such as the program";
const selectHighest = (ratios) => Math.max(...ratios);
const lines = [
  createLine(warm, "startMs", { ...ms, what: start, atMost: 0.5 }),
  createLine(warm, "startMs", { ...ms, what: "… and the highest ratio, NAME", atMost: 1 }, selectHighest),
  createLine(cold, "startMs", {
    ...ms,
    what: "First install and start, median of COUNT",
    peer: "`npx -y`",
    atMost: 0.5,
  }),
  createLine(configured, "listMs", { ...ms, ...each, what: "NAME configured: list all tools", atMost: 0.05 }),
  createLine(configured, "pssMib", { ...mib, ...each, what: "… and memory while none is used", atMost: 0.1 }),
  createLine(configured, "anonymousMib", { ...mib, ...each, what: WITHOUT_FILES }),
  createLine(warm, "pssMib", { ...mib, what: "A running server with its host, PSS, median of COUNT", atMost: 0.6 }),
  createLine(warm, "anonymousMib", { ...mib, what: WITHOUT_FILES }),
  createLine(warm, "callUs", { unit: "µs", what: "A small call to a server, median of COUNT", atMost: 1.3 }),
];
console.log(JSON.stringify(lines.flat()));
