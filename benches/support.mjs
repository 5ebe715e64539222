// Clocks, scratch files and child processes.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, writeFileSync } from "node:fs";
import { dirname, join } from "node:path";
import process from "node:process";
import { createInterface } from "node:readline";
import { text } from "node:stream/consumers";

export const { PLUGCELL_PROGRAM: PROGRAM, PLUGCELL_MEASURE: MEASURE } = process.env;

export const here = (path) => join(import.meta.dirname, path);
export const range = (count) => Array.from({ length: count }, (_, n) => n);
export const median = (values) => values.toSorted((a, b) => a - b)[values.length >> 1];
export const mean = (values) => values.reduce((sum, value) => sum + value) / values.length;
export const spell = (value) => value.toLocaleString("en", { maximumSignificantDigits: 3 });

/** A new directory with these files. `benches/run` removes it. */
export function createDirectory(files = {}) {
  const root = mkdtempSync(here("../scratch-"));
  for (const [name, contents] of Object.entries(files)) {
    mkdirSync(dirname(join(root, name)), { recursive: true });
    writeFileSync(join(root, name), contents);
  }
  return root;
}

/** Milliseconds. */
export async function time(work) {
  const start = performance.now();
  await work();
  return performance.now() - start;
}

/** The results of doing some work with each item, one after another. */
export const inTurn = (items, work) => Array.fromAsync(items, work);

/** The median of the milliseconds of each round. */
export const typical = async (rounds, work) => median(await inTurn(range(rounds), (n) => time(() => work(n))));

/** Takes the same figures five times, and gives the median of each. A busy minute then counts against nobody. */
export async function settled(take) {
  const merge = (all) =>
    typeof all[0] === "object"
      ? Object.fromEntries(Object.keys(all[0]).map((key) => [key, merge(all.map((figures) => figures[key]))]))
      : median(all);
  return merge(await inTurn(range(5), take));
}

/** Runs a program to its end, and gives its output. */
export async function run([program, ...args], { input, exits = [0], ...options } = {}) {
  const child = spawn(program, args, { cwd: here("."), ...options });
  child.stdin.end(input);
  const [stdout, stderr, [code]] = await Promise.all([text(child.stdout), text(child.stderr), once(child, "close")]);
  if (!exits.includes(code)) throw new Error(`${program} ${args[0]} exited with ${code}: ${stderr.slice(-2000)}`);
  return stdout;
}

/** Starts a program that answers JSON-RPC on its standard streams. */
export function connect([program, ...args], options = {}) {
  const child = spawn(program, args, { cwd: here("."), ...options });
  // A program that has ended fails its requests below.
  child.stdin.on("error", () => {});
  const ended = Promise.all([text(child.stderr), once(child, "close")]);
  const send = (message) => child.stdin.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  const waiting = new Map();
  let id = 0;
  createInterface(child.stdout).on("line", (line) => {
    if (!line.startsWith("{")) return;
    const { id, method, result, error } = JSON.parse(line);
    if (method) return;
    const failure = error ?? (result?.isError || result?.ok === false ? result : undefined);
    if (failure) waiting.get(id)?.reject(Object.assign(new Error(JSON.stringify(failure)), { isAnswer: true }));
    else waiting.get(id)?.resolve(result);
    waiting.delete(id);
  });
  ended.then(([stderr]) => {
    for (const { reject } of waiting.values()) reject(new Error(`${program} ended: ${stderr.slice(-2000)}`));
  });
  return {
    pid: child.pid,
    send,
    request: (method, params) =>
      new Promise((resolve, reject) => {
        waiting.set(++id, { resolve, reject });
        send({ id, method, params });
      }),
    async close() {
      child.stdin.end();
      await ended;
    },
  };
}

export function connectMcp(command) {
  return initializeMcp(connect(command));
}

export async function initializeMcp(server) {
  const clientInfo = { name: "bench", version: "1" };
  await server.request("initialize", { protocolVersion: "2025-11-25", capabilities: {}, clientInfo });
  server.send({ method: "notifications/initialized" });
  return { ...server, call: (name, input) => server.request("tools/call", { name, arguments: input }) };
}
