// A Node worker thread that runs one plugin.

import { workerData as name, parentPort } from "node:worker_threads";

/** The least of the harness that a dsh tool needs. */
async function startHarness(plugin) {
  const names = ["cordis", "dsh-system-prompt", "dsh-tools"];
  const [{ Context }, ...services] = await Promise.all(names.map((name) => import(`@deepseek-ai/${name}`)));
  const ctx = new Context();
  for (const each of [...services.map((service) => service.default), plugin]) await ctx.plugin(each);
  return { run: (input) => ctx.tools.get("run").execute(input, { signal: new AbortController().signal }) };
}

const plugin = await import(`../plugins/${name}.mjs`);
const tools = plugin.apply ? await startHarness(plugin) : plugin.default.capabilities;
parentPort.on("message", async ([tool, input]) => parentPort.postMessage(await tools[tool](input)));
parentPort.postMessage("ready");
