// A plugin of any dialect, started in the test file's cell and called through the host's pipeline.

import { commands, hooks, type Tool, tools } from "../../runtime/catalog.ts";
import type { Adapter, Exports } from "../../runtime/dialect.ts";
import { CellError, fromFailure, toFailure } from "../../runtime/errors.ts";
import { adapterFor, load } from "../../runtime/lifecycle.ts";
import type { MemoryEntry, Setup } from "../../runtime/protocol.ts";
import { config, state } from "../../runtime/services.ts";
import { isObject, type Json, type JsonObject, toJson } from "../../runtime/values.ts";
import { Call, request } from "../../runtime/wire.ts";
import { locate } from "../../sdk/import.ts";
import { CannedNetwork, type Replies } from "./fetch.ts";
import { type Scene, stage } from "./stage.ts";

export interface Options {
  /** Settings, over the manifest's defaults. */
  config?: Record<string, unknown>;
  /** What the plugin has stored before it starts. */
  state?: Record<string, unknown>;
  /** What the agent remembers: texts or entries. */
  memory?: (string | Partial<MemoryEntry>)[];
  /** With this, no request leaves the cell. */
  fetch?: Replies;
  /** Stand-ins for other plugins' tools, for the plugin to call or to guard. */
  tools?: Record<string, (input: never) => unknown>;
}

/** How the host would have loaded the plugin that the test file belongs to. */
type Subject = Pick<Setup, "entry" | "name" | "dialect" | "extra">;

/** Where `plugin` is the entry or one of its exports, the whole entry runs, as it does once installed. */
async function adapt(plugin: unknown, file: Setup): Promise<Adapter> {
  const subject = file.extra as Subject | null;
  const isPath = typeof plugin === "string" || plugin instanceof URL;
  const given = isPath ? await load(locate(plugin).href) : plugin;
  const entry = subject && (await load(subject.entry).catch(() => undefined));
  if (entry && [entry, entry.default, entry.plugin].includes(given)) {
    return (await adapterFor({ ...file, ...subject }, load)).adapter;
  }
  const isModule = isPath || (isObject(given) && Reflect.get(given, Symbol.toStringTag) === "Module");
  const hasTools = isObject(given) && Array.isArray(given.tools) && !("manifest" in given);
  const exports = (isModule || hasTools ? given : { default: given }) as Exports;
  const alone: Setup = { ...file, dialect: null, export: null, extra: null, manifest: null };
  return (await adapterFor(alone, () => Promise.resolve(exports))).adapter;
}

/** What tools threw, so that a test gets the error itself and not the host's copy. */
const thrownLately: unknown[] = [];
const MAX_REMEMBERED = 256;
const watched = new WeakSet<Tool>();

function watch(tool: Tool): void {
  if (watched.has(tool)) return;
  watched.add(tool);
  const { run } = tool;
  tool.run = async (input, call) => {
    try {
      return await run.call(tool, input, call);
    } catch (thrown) {
      if (thrownLately.push(thrown) > MAX_REMEMBERED) thrownLately.shift();
      throw thrown;
    }
  };
}

export class Harness {
  readonly #file: Setup;
  readonly #scene: Scene;
  #adapter?: Adapter;

  private constructor(file: Setup, scene: Omit<Scene, "close">) {
    this.#file = file;
    this.#scene = { ...scene, close: () => this.close() };
  }

  static async start(plugin: unknown, options: Options): Promise<Harness> {
    const file = stage.setup;
    if (file === undefined) {
      throw new CellError("unavailable", "testPlugin works only in a test", { help: "run it with `plugcell test`" });
    }
    const adapter = await adapt(plugin, file);
    const seed = (options.memory ?? []).map((entry) => (typeof entry === "string" ? { text: entry } : entry));
    const harness = new Harness(file, {
      config: toJson({ ...adapter.declared.settings, ...stage.settings, ...options.config }) as JsonObject,
      state: toJson(options.state ?? {}) as JsonObject,
      memory: await request("test.seed", seed),
      network: options.fetch && new CannedNetwork(options.fetch),
      restore: [],
    });
    await stage.play(harness.#scene, async () => {
      await adapter.activate();
      for (const [name, run] of Object.entries(options.tools ?? {})) {
        tools.add({ name, run: async (input) => ({ value: await run(input as never) }) });
      }
    });
    harness.#adapter = adapter;
    stage.scenes.add(harness.#scene);
    return harness;
  }

  async #play<T>(work: () => Promise<T>): Promise<T> {
    if (this.#adapter === undefined) throw new Error("this harness has been closed");
    return await stage.play(this.#scene, work);
  }

  /** What the plugin has stored. */
  get state(): JsonObject {
    return stage.current === this.#scene ? state.all() : this.#scene.state;
  }

  /** Its settings. */
  get config(): JsonObject {
    return stage.current === this.#scene ? config.all() : this.#scene.config;
  }

  /** The requests that got, or lacked, a canned reply. */
  get requests(): Request[] {
    return this.#scene.network?.requests ?? [];
  }

  /** Gives what the tool returned, as JSON, or rejects with what it threw. */
  async call(
    tool: string,
    input: unknown = {},
    options: { signal?: AbortSignal; session?: string } = {},
  ): Promise<Json> {
    const { signal, session } = options;
    const outcome = await this.#play(async () => {
      if (tools.has(tool)) watch(tools.get(tool));
      // The host hears of a change in the catalog from a microtask, and must before the call.
      await Promise.resolve();
      return await request("tools.call", { plugin: this.#file.name, tool, input, session }, { signal });
    });
    if (outcome.ok) return outcome.value as Json;
    const index = thrownLately.findLastIndex((thrown) => toFailure(thrown).message === outcome.error.message);
    const error = index < 0 ? undefined : thrownLately.splice(index, 1)[0];
    // An adapter's own error has no frame of the author's, and this one has the test's.
    throw index < 0 || error instanceof CellError ? fromFailure({ ...outcome.error, stack: undefined }) : error;
  }

  /** Runs a command, with its words or with the values of its options. */
  async run(command: string, args: string[] | JsonObject = []): Promise<Json> {
    const input = Array.isArray(args) ? { argv: args, values: {} } : { argv: [], values: args };
    return await this.#play(async () => toJson((await commands.get(command).run(input, new Call(0))).value));
  }

  /** Tells the plugin of an event, such as `session:start`. Gives its listener's reply. */
  async emit(event: string, payload: unknown = {}): Promise<unknown> {
    const tell = async (): Promise<unknown> => await hooks.get(event).listener(payload as never, new Call(0));
    return await this.#play(async () => (hooks.has(event) ? await tell() : undefined));
  }

  /** Gives the plugin one tick of the agent. */
  async tick(): Promise<void> {
    await this.emit("tick", await request("agent.state", null));
  }

  /** Runs the plugin's clean-up. The end of the file does so too. */
  async close(): Promise<void> {
    const adapter = this.#adapter;
    this.#adapter = undefined;
    stage.scenes.delete(this.#scene);
    if (adapter) await stage.play(this.#scene, () => adapter.deactivate());
    this.#scene.network = undefined;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}
