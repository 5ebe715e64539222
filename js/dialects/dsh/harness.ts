// The Cordis context that one cell's plugins run on, and the services that they find there.

import { Context, type Exporter, type Fiber, Logger, type Message } from "@deepseek-ai/cordis";
import { unmet } from "../../runtime/catalog.ts";
import { log, surroundings } from "../../runtime/services.ts";
import { Agents } from "./agents.ts";
import { Feed } from "./feed.ts";
import { watchListeners } from "./listeners.ts";
import { Pipeline } from "./pipeline.ts";
import { configOf, type Entry, isEnabled, pluginOf } from "./rows.ts";
import { SERVICES } from "./services/mod.ts";

const BUILT_IN = Symbol("built in");
const NEW_AGENT = ["agent/created", "agent/session-start"];

export class Harness {
  readonly root = new Context();
  /**
   * Where the built-in services live. In the harness some of them add to the prompt and the settings,
   * but that is the embedding agent's business, and every cell would repeat it.
   */
  readonly builtIn = this.root
    .isolate("systemPrompt")
    .isolate("settings")
    .extend({ [BUILT_IN]: true });
  readonly agents = new Agents(this);
  readonly pipeline = new Pipeline(this);
  readonly feed = new Feed(this);
  readonly name: string;
  readonly workspace: string;
  readonly #mounted = new Set<string>();
  readonly #started: Fiber[] = [];
  /** Errors that Cordis logs while starting. The one that fails the load is not shown twice. */
  #held: Message[] | undefined = [];

  constructor(name: string, workspace: string) {
    this.name = name;
    this.workspace = workspace;
    this.#mountOnDemand();
    this.root.logger.exporter(this.#exporter);
    watchListeners(this);
    // With the grant in hand, a tool sees its caller's real session at no further cost in consent.
    if (surroundings.services.includes("calls")) this.feed.sessions.hold();
  }

  /** Starts a built-in service, unless it runs already or the plugin has provided its own. */
  mount(name: string): void {
    if (!Object.hasOwn(SERVICES, name) || this.#mounted.has(name)) return;
    this.#mounted.add(name);
    const provider = this.root.reflect._getImpl(name, false)?.ctx.fiber;
    if (provider === undefined || provider === this.root.fiber) SERVICES[name]?.(this);
  }

  async start(entries: Entry[]): Promise<void> {
    let failure: unknown;
    try {
      for (const entry of entries) {
        if (!isEnabled(entry, this.root)) continue;
        this.#started.push(this.root.plugin(pluginOf(entry), configOf(entry, this.root)));
        await this.#settle();
      }
      for (const fiber of this.#started) await fiber.await();
      // What a plugin gives each new agent must be on offer to a caller without a session too.
      if (NEW_AGENT.some((event) => this.root.events._hooks[event]?.length)) this.agents.of(null);
      await this.#settle();
    } catch (thrown) {
      failure = thrown;
      throw thrown;
    } finally {
      const held = this.#held ?? [];
      this.#held = undefined;
      for (const message of held) if (message.args[0] !== failure) this.#exporter.export(message);
    }
    this.#reportUnmet();
    for (const event of ["internal/plugin", "internal/service"] as const) {
      this.root.on(event, () => queueMicrotask(() => this.#reportUnmet()), { global: true });
    }
  }

  async stop(): Promise<void> {
    await this.agents.closeAll();
    for (const fiber of this.#started.toReversed()) await fiber.dispose();
    await this.root.fiber.dispose();
  }

  readonly #exporter: Exporter = {
    levels: { default: 3 },
    export: (message) => {
      if (this.#held && message.args[0] instanceof Error) this.#held.push(message);
      else log[message.type](Logger.format(this.#exporter, message));
    },
  };

  /** A service costs nothing until a plugin asks for it, in any of Cordis's three ways. */
  #mountOnDemand(): void {
    const { root } = this;
    root.on("internal/plugin", (fiber) => {
      if (!(BUILT_IN in fiber.parent)) for (const name of Object.keys(fiber.inject)) this.mount(name);
    });
    root.on("internal/get", (_ctx, name, _error, next) => {
      this.mount(name);
      return next();
    });
    const { get } = Object.getPrototypeOf(root.reflect) as Context["reflect"];
    const mount = this.mount.bind(this);
    root.reflect.get = function (this: Context["reflect"], name: string, strict?: boolean) {
      mount(name);
      return get.call(this, name, strict);
    };
  }

  /** The plugin's fibers, nested ones too. */
  #fibers(): Fiber[] {
    return [...this.root.registry.values()]
      .flatMap((runtime) => [...runtime.fibers])
      .filter((fiber) => !(BUILT_IN in fiber.parent));
  }

  async #settle(): Promise<void> {
    for (;;) {
      const busy = this.#fibers().flatMap((fiber) => fiber.inertia ?? []);
      if (busy.length === 0) return;
      await Promise.all(busy);
    }
  }

  #reportUnmet(): void {
    const missing = new Set(
      this.#fibers().flatMap((fiber) => Object.keys(fiber.inject).filter((name) => !fiber.ctx.reflect._getImpl(name))),
    );
    for (const { name } of unmet.list()) if (!missing.delete(name)) unmet.remove(name);
    for (const name of missing) unmet.add({ name });
  }
}
