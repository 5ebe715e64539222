// Uses the TypeScript client, as it is published: `node rpc.mjs SCENARIO`.

import assert from "node:assert/strict";
import { spawnSync } from "node:child_process";
import { mkdirSync, symlinkSync } from "node:fs";
import { resolve } from "node:path";
import { Host } from "../../clients/typescript/dist/index.js";

const fixture = (path) => resolve(import.meta.dirname, "../../fixtures", path);
const FORECAST = fixture("console/forecast");

async function withHost(options, use) {
  const host = await Host.start(options);
  await use(host).finally(() => host.close());
}

const scenarios = {
  async calls() {
    const events = [];
    await withHost({ onEvent: (event) => events.push(event) }, async (host) => {
      const forecast = await host.load(FORECAST, { config: { account: "1234" } });
      assert.equal((await forecast.call("weather", { city: "Oslo" })).value.temperature, 8);
      assert.equal((await forecast.run("greet", ["Ada"])).text, "Hello, Ada");
      assert.equal((await forecast.configure({ city: "Bodø" })).account, "***");
      await assert.rejects(forecast.call("snoop"), { code: "permission_denied" });
      assert.equal((await forecast.call("shout", "\ud800")).value, "\ufffd");
      const controller = new AbortController();
      const watching = forecast.call("watch", {}, { signal: controller.signal, onProgress: () => controller.abort() });
      await assert.rejects(watching, { code: "cancelled" });
      const shout = (await host.tools()).find(({ name }) => name === "shout");
      assert.equal((await host.callTool(shout, { input: "hi" })).text, "HI");
      await forecast.unload();
      assert.deepEqual(await host.plugins(), []);
    });
    assert(events.some(({ event, access }) => event === "audit" && access === "read:/etc/hostname"));
  },

  async store() {
    await withHost({ consent: () => true }, async (host) => {
      assert.equal((await host.install(fixture("serve/desk"))).status, "installed");
      assert.equal((await host.update("desk", { check: true })).status, "unchanged");
      await host.disable("desk");
      assert.equal((await host.installed())[0].enabled, false);
      await host.enable("desk");
      await host.remove("desk", { purge: true });
      assert.deepEqual(await host.installed(), []);
    });
  },

  async services() {
    const llm = {
      model: "echo",
      complete({ messages }, { chunk }) {
        for (const word of messages[0].content.split(" ")) chunk(word);
        return { content: messages[0].content };
      },
    };
    const memory = { find: ({ text }) => [{ text: `about ${text}` }], get: () => null };
    const policy = ({ tool }) => tool !== "snoop" || "no snooping";
    const consent = ({ permissions }) => permissions.includes("env:FORECAST_REGION");
    await withHost(
      { llm, memory, policy, consent, approve: ({ reason }) => reason === "are you sure?" },
      async (host) => {
        const [forecast, report] = [
          await host.load(FORECAST, { allow: ["memory:read"] }),
          await host.load(fixture("console/report"), { allow: ["llm"] }),
        ];
        assert.deepEqual((await forecast.describe()).withheld, []);
        assert.deepEqual((await forecast.call("recall", { text: "rain" })).value, ["about rain"]);
        assert.deepEqual((await report.call("ask", { question: "one two" })).value.data, ["one", "two"]);
        await assert.rejects(forecast.call("snoop"), { code: "vetoed", message: /no snooping/ });
        await assert.rejects(host.memory.put({ text: "new" }), /does not supply memory.put/);
        await host.addTool({ name: "bash" }, ({ command }) => `ran ${command}`);
        await host.load(fixture("dsh/stages.ts"), { allow: ["calls"] });
        assert.match((await host.plugin("host").call("bash", { command: "ask" })).text, /^ran ask/);
        await assert.rejects(host.plugin("host").call("bash", { command: "deny" }), { code: "vetoed" });
      },
    );
  },

  async program() {
    await assert.rejects(Host.start({ program: "/no/such/plugcell" }), /cannot start plugcell.*ENOENT/);
    await assert.rejects(Host.start({ flags: ["--no-such-flag"] }), /exit code 2/);
    const command = resolve(import.meta.dirname, "../../clients/typescript/dist/command.js");
    for (const [directory, target] of Object.entries({ shim: command, native: process.env.PLUGCELL_PROGRAM })) {
      mkdirSync(directory);
      symlinkSync(target, `${directory}/plugcell`);
    }
    const env = { PATH: `${resolve("shim")}:${resolve("native")}` };
    assert.match(spawnSync(process.execPath, [command, "--version"], { env, encoding: "utf8" }).stdout, /^plugcell \d/);
    assert.equal(spawnSync(process.execPath, [command, "call"], { env }).status, 2);
  },
};

await scenarios[process.argv[2]]();
