// One run of an MCP server, and the memory of its processes.

import { readdirSync, readFileSync } from "node:fs";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { connect, initializeMcp } from "../support.mjs";

const SESSION_TIMEOUT_MS = 60_000;
/** Some servers keep running after their stdin closes. */
const EXIT_TIMEOUT_MS = 500;

/** `pid` and its descendants. */
function listProcessTree(pid) {
  try {
    const readChildren = (task) => readFileSync(`/proc/${pid}/task/${task}/children`, "utf8").match(/\d+/g) ?? [];
    return [pid, ...readdirSync(`/proc/${pid}/task`).flatMap(readChildren).map(Number).flatMap(listProcessTree)];
  } catch {
    return [];
  }
}

function readMib(pid, field) {
  try {
    return Number(readFileSync(`/proc/${pid}/smaps_rollup`, "utf8").split(`\n${field}:`)[1].match(/\d+/)[0]) / 1024;
  } catch {
    return 0;
  }
}

/** The proportional set size of `pids` and their descendants, and the part of it that is not pages of files. */
export function readMemory(...pids) {
  const sum = (field) => pids.flatMap(listProcessTree).reduce((total, pid) => total + readMib(pid, field), 0);
  return { pssMib: sum("Pss"), anonymousMib: sum("Pss_Anon") };
}

function killProcessTree(pid) {
  for (const member of listProcessTree(pid)) {
    try {
      process.kill(member, "SIGKILL");
    } catch {
      // It has ended already.
    }
  }
}

/** Starts `command`, and returns the result of `work(server, getElapsedMs)` once the server has ended. */
export async function runSession(command, options, work) {
  const start = performance.now();
  const connection = connect(command, options);
  const timeout = setTimeout(killProcessTree, SESSION_TIMEOUT_MS, connection.pid);
  try {
    return await work(await initializeMcp(connection), () => performance.now() - start);
  } finally {
    clearTimeout(timeout);
    const closed = connection.close();
    if (await Promise.race([closed, sleep(EXIT_TIMEOUT_MS, true)])) killProcessTree(connection.pid);
  }
}

export async function listTools(server) {
  const tools = [];
  let cursor;
  do {
    const page = await server.request("tools/list", cursor ? { cursor } : {});
    tools.push(...page.tools);
    cursor = page.nextCursor;
  } while (cursor);
  return tools;
}

/** Returns null if the call succeeds, or the error that the server answers with. */
export function callTool(server, { name, input }) {
  return server.call(name, input).then(
    () => null,
    (error) => (error.isAnswer ? error : Promise.reject(error)),
  );
}
