// The `agent` that a plugin receives: the host's one agent, as this cell may see it.

import { listen, tools } from "../../runtime/catalog.ts";
import type { Hooks } from "../../runtime/protocol.ts";
import { log, report, surroundings } from "../../runtime/services.ts";
import { encode } from "../../runtime/values.ts";
import { request } from "../../runtime/wire.ts";
import { Agent } from "../../sdk/clarkos/agent.ts";
import type { ConfigOptions } from "../../sdk/clarkos/config.ts";
import { definePlugin } from "../../sdk/clarkos/plugins.ts";
import type { AgentState, Log, Plugin, TickResult } from "../../sdk/clarkos/types.ts";
import { signatureOf } from "../cortex/schemas.ts";
import { backend } from "./backend.ts";
import { callPeer, otherPlugins } from "./peers.ts";

const granted = (service: string): boolean => surroundings.services.includes(service);

export class HostedAgent extends Agent {
  #running = false;
  #warned = false;

  constructor(config: ConfigOptions) {
    super({ backend, config: { ...config, backend: { type: "plugcell" } } });
  }

  /** Starts the cell's plugin, and waits for each that it registers meanwhile. */
  async open(plugin: Plugin): Promise<void> {
    this.use(plugin);
    for (const init of this.started.values()) await init;
  }

  close(): Promise<void> {
    return this.cleanUp();
  }

  /** A plugin that the first one registers shares its cell and grants. Its tools are named `plugin.action`. */
  override use(plugin: Plugin): this {
    const { name, dependencies = [] } = definePlugin(plugin);
    const missing = dependencies.find((dependency) => this.getPlugin(dependency) === undefined);
    if (missing !== undefined) throw new Error(`plugin "${name}" depends on "${missing}", which is not loaded`);
    const prefix = this.own.size === 0 ? "" : `${name}.`;
    super.use(plugin);
    const init = this.started.get(plugin);
    const published = Promise.resolve(init).then(() => this.#publish(plugin, prefix));
    this.started.set(plugin, published);
    return this;
  }

  override getPlugins(): readonly Plugin[] {
    return [...otherPlugins().filter(({ name }) => !this.own.has(name)), ...this.own.values()];
  }

  /** The host answers for plugins that this one may not know of, and names the grant that it lacks. */
  override executeAction(plugin: string, action: string, params?: Record<string, unknown>): Promise<unknown> {
    return this.own.has(plugin) ? super.executeAction(plugin, action, params) : callPeer(plugin, action, params);
  }

  override async tick(): Promise<TickResult> {
    const { success, state, summary } = await request("agent.tick", null);
    return success ? { success, state, summary } : { success, state, error: summary };
  }

  override start(): void {
    void this.#schedule(this.config.tick.interval);
  }

  override stop(): Promise<void> {
    return this.#schedule(null);
  }

  override isRunning(): boolean {
    return this.#running;
  }

  async #schedule(intervalMs: number | null): Promise<void> {
    this.#running = intervalMs !== null && granted("agent");
    await request("agent.schedule", { intervalMs }).catch((refusal) => report("the ticks are as they were", refusal));
  }

  #publish(plugin: Plugin, prefix: string): void {
    for (const [name, action] of Object.entries(plugin.actions ?? {})) {
      const { description, inputSchema } = signatureOf(`actions.${name}`, action, action as never);
      tools.add({
        name: prefix + name,
        description,
        inputSchema: { type: "object", ...(inputSchema as object | undefined) },
        run: async (input) => ({
          value: await this.executeAction(plugin.name, name, input as Record<string, unknown>),
        }),
      });
    }
    if (plugin.onTick) listen("tick", (tick) => this.#onTick(tick));
  }

  async #onTick({ state, recentLogs }: Hooks["tick"][0]): Promise<AgentState | undefined> {
    const before = encode(state);
    const past = { state, recentLogs: recentLogs as unknown as Log[] };
    const after = await this.visit(past, granted("memory:read") ? backend : undefined);
    if (encode(after) === before) return undefined;
    if (granted("agent")) return after;
    if (!this.#warned) log.warn("onTick changed the agent's state, which is kept only with --allow=agent");
    this.#warned = true;
    return undefined;
  }
}
