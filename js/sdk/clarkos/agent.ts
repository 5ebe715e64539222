// An agent that lives in one cell. Authors make one in tests; the agent that the host gives to a
// plugin extends it.

import { messageOf } from "../../runtime/errors.ts";
import { report } from "../../runtime/services.ts";
import { MemoryBackend } from "./backends.ts";
import { type AgentConfig, type ConfigOptions, createConfig } from "./config.ts";
import { definePlugin, sortPluginsByDependencies } from "./plugins.ts";
import { createKnowledgeStore, createMemoryStore, type KnowledgeStore, type MemoryStore } from "./stores.ts";
import { advance } from "./tick.ts";
import type { AgentState, Backend, Plugin, TickContext, TickResult } from "./types.ts";

export interface AgentOptions {
  backend?: Backend;
  config?: ConfigOptions;
  plugins?: Plugin[];
}

/** How many memories, and how many items of knowledge, a tick's context holds. */
const CONTEXT_ITEMS = 10;

export class Agent {
  readonly config: AgentConfig;
  readonly backend: Backend;
  readonly memory: MemoryStore;
  readonly knowledge: KnowledgeStore;
  /** The plugins of this cell, in the order of `use`. */
  protected readonly own = new Map<string, Plugin>();
  /** Those that have not been cleaned up, each with its `init`. */
  protected readonly started = new Map<Plugin, Promise<void>>();
  #timer?: ReturnType<typeof setInterval>;
  #lastTick: Promise<unknown> = Promise.resolve();

  constructor({ backend = new MemoryBackend(), config, plugins = [] }: AgentOptions = {}) {
    this.config = createConfig(config);
    this.backend = backend;
    this.memory = createMemoryStore(backend);
    this.knowledge = createKnowledgeStore(backend);
    for (const plugin of sortPluginsByDependencies(plugins)) this.use(plugin);
  }

  /** Registers the plugin and begins its `init`. If that fails, the plugin is taken out again. */
  use(plugin: Plugin): this {
    const { name } = definePlugin(plugin);
    if (this.own.has(name)) throw new Error(`Plugin "${name}" is already registered`);
    this.own.set(name, plugin);
    this.#init(plugin);
    return this;
  }

  getPlugins(): readonly Plugin[] {
    return [...this.own.values()];
  }

  getPlugin(name: string): Plugin | undefined {
    return this.getPlugins().find((plugin) => plugin.name === name);
  }

  async executeAction(pluginName: string, actionName: string, params: Record<string, unknown> = {}): Promise<unknown> {
    const plugin = this.getPlugin(pluginName);
    if (plugin === undefined) throw new Error(`Plugin "${pluginName}" not found`);
    const { actions = {} } = plugin;
    if (!Object.hasOwn(actions, actionName)) {
      throw new Error(`Action "${actionName}" not found in plugin "${pluginName}"`);
    }
    return await actions[actionName]?.(params, this);
  }

  getState(): Promise<AgentState> {
    return this.backend.getState();
  }

  /** Ticks never overlap: this one waits for those before it. */
  tick(): Promise<TickResult> {
    const tick = this.#lastTick.then(() => this.#tickOnce());
    this.#lastTick = tick.catch(() => undefined);
    return tick;
  }

  /** Ticks now and at the configured interval. */
  start(): void {
    for (const plugin of this.own.values()) if (!this.started.has(plugin)) this.#init(plugin);
    clearInterval(this.#timer);
    this.#timer = setInterval(() => this.tick(), this.config.tick.interval);
    void this.tick();
  }

  /** Stops ticking and cleans the plugins up. */
  async stop(): Promise<void> {
    clearInterval(this.#timer);
    this.#timer = undefined;
    await this.cleanUp();
  }

  isRunning(): boolean {
    return this.#timer !== undefined;
  }

  /** The last plugin first. One that fails does not keep the others from it. */
  protected async cleanUp(): Promise<void> {
    const plugins = [...this.started.keys()].reverse();
    this.started.clear();
    await this.#each(plugins, "cleanup", (plugin) => plugin.cleanup?.(this));
  }

  /** Gives one context to each `onTick` in turn, and returns the state as they left it. */
  protected async visit(
    past: Pick<TickContext, "state" | "recentLogs">,
    source: Backend | undefined,
  ): Promise<AgentState> {
    const [memories = [], knowledge = []] = await Promise.all([
      source?.getMemories({ limit: CONTEXT_ITEMS }),
      source?.getKnowledge({ limit: CONTEXT_ITEMS }),
    ]);
    const context = Object.defineProperty({ ...past, memories, knowledge }, "agent", { value: this }) as TickContext;
    await this.#each([...this.own.values()], "onTick", (plugin) => plugin.onTick?.(context));
    return context.state;
  }

  #init(plugin: Plugin): void {
    const withdraw = (thrown: unknown): never => {
      this.own.delete(plugin.name);
      this.started.delete(plugin);
      throw thrown;
    };
    // Entered first, so that a plugin that `init` registers comes after this one.
    this.started.set(plugin, Promise.resolve());
    try {
      this.started.set(plugin, Promise.resolve(plugin.init?.(this)).catch(withdraw));
    } catch (thrown) {
      withdraw(thrown);
    }
  }

  async #each(plugins: Plugin[], hook: string, run: (plugin: Plugin) => unknown): Promise<void> {
    for (const plugin of plugins) {
      try {
        await run(plugin);
      } catch (thrown) {
        report(`${hook} of "${plugin.name}" failed`, thrown);
      }
    }
  }

  async #tickOnce(): Promise<TickResult> {
    const { backend } = this;
    const before = await backend.getState();
    if (before.cryo) return { success: false, state: before, error: "Agent is in cryo mode" };
    try {
      const recentLogs = await backend.getLogs({ limit: 5 });
      const state = advance(await this.visit({ state: before, recentLogs }, backend), new Date());
      await backend.commitTick?.(state);
      return { success: true, state, summary: `Tick ${state.counters.ticks} completed` };
    } catch (thrown) {
      return { success: false, state: await backend.getState(), error: messageOf(thrown) };
    }
  }
}

export function createAgent(options?: AgentOptions): Agent {
  return new Agent(options);
}
