// The scenarios of benches/measure/, for a peer: measure.mjs PEER SCENARIO[=SIZE]. Prints one JSON object.

import { readFileSync } from "node:fs";
import { availableParallelism } from "node:os";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";
import { Worker } from "node:worker_threads";
import { inTurn, mean, median, range, time, typical } from "../support.mjs";
import { hosts } from "./hosts.mjs";

const [peer, scenario] = process.argv.slice(2);
const host = await hosts[peer]?.();

async function loads(name, input, count) {
  await (await host.load(name))("run", input);
  return { load_ms: (await typical(count, () => host.load(name))) - (host.overheadMs ?? 0) };
}

function footprint(pid) {
  const kib = (file, line) => Number(readFileSync(`/proc/${pid}/${file}`, "utf8").match(line)[1]);
  return (kib("smaps_rollup", /^Pss:\s+(\d+)/m) + kib("status", /^VmPTE:\s+(\d+)/m)) / 1024;
}

async function series(call, count, pauseMs) {
  const [times, end, never] = [[], performance.now() + 2000, new Int32Array(new SharedArrayBuffer(4))];
  while (times.length < count && performance.now() < end) {
    if (pauseMs > 0) Atomics.wait(never, 0, 0, pauseMs);
    times.push(await time(() => call("run", "a")));
  }
  return { us: median(times) * 1e3, mean_us: mean(times) * 1e3 };
}

const scenarios = {
  load: (count = 150) => loads("small", "a", count),
  // With the pause in which plugcell replaces its spare, and in which every contestant's caches go cold.
  async spare(count = 150) {
    const times = await inTurn(range(count), () => sleep(10).then(() => time(() => host.load("small"))));
    return { load_ms: median(times) };
  },
  zod: (count = 15) => loads("zod", "a", count),
  dsh: (count = 15) => loads("dsh", { who: "a" }, count),

  async memory(count = 150) {
    await host.load("small");
    const before = footprint(host.pid);
    await inTurn(range(count), () => host.load("small"));
    await sleep(Number(process.env.IDLE_SECONDS ?? 60) * 1000);
    const total = footprint(host.pid);
    return { each_mib: (total - before) / count, total_mib: total };
  },

  async trip(count = 10_000) {
    const call = await host.load("small");
    await series(call, count, 0);
    const figures = { back_to_back: await series(call, count, 0), apart: await series(call, count, 1) };
    for (const _ of range(availableParallelism())) new Worker("for (;;);", { eval: true });
    await sleep(300);
    return { ...figures, busy: await series(call, count, 0) };
  },

  async large(mb = 1) {
    const call = await host.load("small");
    const objects = range(mb * 17_000).map((id) => ({ id, name: `row ${id}`, tags: ["a", "b"], done: false }));
    const string = "lorem ipsum dolor s\n".repeat(mb * 50_000);
    const bytes = new Uint8Array(mb * 1_000_000).map((_, n) => n);
    const trip = (tool, value) => typical(Math.max(5, 20 / mb), () => call(tool, value));
    return {
      objects_ms: await trip("echo", objects),
      string_ms: await trip("echo", string),
      bytes_ms: await trip("bytes", bytes),
    };
  },

  // On the main thread.
  async compute(rounds = 5) {
    const { run } = (await import("../plugins/compute.mjs")).default.capabilities;
    const figure = async (kind) => [`${kind}_ms`, await typical(rounds, (seed) => run({ kind, seed }))];
    return Object.fromEntries(await inTurn(["json", "numeric", "jit", "collection"], figure));
  },
};

const [name, ...size] = scenario.split("=");
console.log(JSON.stringify(await scenarios[name](...size.map(Number))));
process.exit(0);
