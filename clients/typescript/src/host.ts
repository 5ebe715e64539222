// The host and its plugins, as objects.

import { spawn } from "node:child_process";
import { Connection, type Handler, PlugcellError } from "./connection.ts";
import { findProgram } from "./program.ts";
import type * as t from "./types.ts";

type Result<Value> = ({ ok: true } & t.Output<Value>) | { ok: false; error: t.Failure; value?: unknown };
type ToolHandler<Input> = (input: Input, serving: t.Serving) => unknown;

interface Loaded {
  plugins: t.Description[];
  failed: t.LoadFailure[];
}

async function invoke<Value>(
  connection: Connection,
  method: "call" | "run",
  params: t.Fields,
  { timeoutMs, session, signal, onProgress }: t.CallOptions = {},
): Promise<t.Output<Value>> {
  const options = { timeoutMs, session, progress: onProgress !== undefined };
  const result = await connection.request<Result<Value>>(method, { ...params, ...options }, { signal, onProgress });
  if (!result.ok) throw new PlugcellError(result.error, result.value);
  const { ok: _, ...output } = result;
  return output;
}

function listHandlers({ onEvent, memory, llm, policy, approve, consent }: t.HostOptions): [string, Handler][] {
  const handlers: Record<string, Handler | undefined> = {
    event: onEvent,
    policy,
    approve,
    consent,
    "llm.complete": llm?.complete.bind(llm),
    "memory.find": memory?.find.bind(memory),
    "memory.get": memory && (({ id }: { id: string }) => memory.get(id)),
    "memory.put": memory?.put?.bind(memory),
    "memory.delete": memory?.delete && (({ id }: { id: string }) => memory.delete?.(id)),
  };
  return Object.entries(handlers).filter((entry): entry is [string, Handler] => entry[1] !== undefined);
}

/** A running `plugcell rpc`. It keeps this process alive until it is closed. */
export class Host {
  readonly #connection: Connection;
  readonly #tools = new Map<string, ToolHandler<never>>();
  #closing?: Promise<void>;
  /** The enabled plugins that did not load at the start. */
  failed: t.LoadFailure[] = [];

  /** The memory that plugins see. */
  readonly memory = {
    find: (query: t.MemoryQuery = {}) => this.#connection.request<t.MemoryEntry[]>("memory.find", query),
    get: (id: string) => this.#connection.request<t.MemoryEntry | null>("memory.get", { id }),
    put: (entry: t.MemoryEntry) => this.#connection.request<t.MemoryEntry>("memory.put", entry),
    delete: (id: string) => this.#connection.request<boolean>("memory.delete", { id }),
  };

  private constructor(connection: Connection) {
    this.#connection = connection;
    connection.handlers.set("tool.call", ({ tool, input }: { tool: string; input: never }, serving) =>
      this.#tools.get(tool)?.(input, serving),
    );
  }

  static async start(options: t.HostOptions = {}): Promise<Host> {
    const {
      home,
      workspace,
      cwd,
      enabled,
      flags = [],
      onStderr,
      onEvent,
      memory,
      llm,
      policy,
      approve,
      consent,
    } = options;
    const own = [!enabled && "--empty", home && `--home=${home}`, workspace && `--workspace=${workspace}`];
    const child = spawn(findProgram(options.program), ["rpc", ...(own.filter(Boolean) as string[]), ...flags], {
      cwd,
      // Ctrl-C is this process's to handle. The program ends when its input does.
      detached: true,
      stdio: ["pipe", "pipe", onStderr ? "pipe" : "inherit"],
    });
    if (onStderr) child.stderr?.setEncoding("utf8").on("data", onStderr);
    const connection = new Connection(child);
    for (const [method, handler] of listHandlers(options)) connection.handlers.set(method, handler);
    const host = new Host(connection);
    const capabilities = {
      events: !!onEvent,
      memory: !!memory,
      policy: !!policy,
      approve: !!approve,
      consent: !!consent,
    };
    try {
      host.failed = (await connection.request<Loaded>("initialize", { ...capabilities, llm: llm?.model })).failed;
    } catch (error) {
      await connection.end();
      throw error;
    }
    return host;
  }

  /** Loads a plugin from a directory, a file or its installed name. */
  async load(source: string, options: t.LoadOptions = {}): Promise<Plugin> {
    return this.plugin((await this.#connection.request<t.Description>("load", { source, ...options })).name);
  }

  /** Loads plugins that may depend on each other. One that fails does not stop the rest. */
  loadAll(plugins: ({ source: string } & t.LoadOptions)[]): Promise<Loaded> {
    return this.#connection.request("loadAll", { plugins });
  }

  /** Installs a plugin into the store. `replace` gives it the data of another publisher's plugin of the same name. */
  install(
    source: string,
    options: t.InstallOptions & { replace?: boolean; name?: string } = {},
  ): Promise<t.InstallOutcome> {
    return this.#connection.request("install", { source, ...options });
  }

  /** Installs a plugin again from its source. With `check`, it only reports whether the source has changed. */
  update(name: string, options: t.InstallOptions & { check?: boolean } = {}): Promise<t.InstallOutcome> {
    return this.#connection.request("update", { name, ...options });
  }

  async remove(name: string, options: t.RemoveOptions = {}): Promise<void> {
    await this.#connection.request("remove", { name, ...options });
  }

  async enable(name: string): Promise<void> {
    await this.#connection.request("enable", { name });
  }

  async disable(name: string): Promise<void> {
    await this.#connection.request("disable", { name });
  }

  /** The store's plugins, whether or not they are loaded. */
  installed(): Promise<t.InstalledPlugin[]> {
    return this.#connection.request("installed");
  }

  /** A handle on the loaded plugin of this name, or with `host` on the tools of `addTool`. */
  plugin(name: string): Plugin {
    return new Plugin(this.#connection, name);
  }

  plugins(): Promise<t.Description[]> {
    return this.#connection.request("plugins");
  }

  /** Every plugin's tools, ready to offer to a model. */
  tools(): Promise<t.ModelTool[]> {
    return this.#connection.request("tools");
  }

  /** Calls one of `tools()` with the arguments that a model gave. */
  callTool({ plugin, tool }: t.ModelTool, args: t.Fields, options?: t.CallOptions): Promise<t.Output> {
    return invoke(this.#connection, "call", { plugin, tool, arguments: args }, options);
  }

  /** Adds a tool of this program's own, which plugins can guard and call. */
  async addTool<Input = t.Fields>(tool: t.Tool, handler: ToolHandler<Input>): Promise<void> {
    this.#tools.set(tool.name, handler);
    await this.#connection.request("addTool", tool);
  }

  async removeTool(name: string): Promise<void> {
    await this.#connection.request("removeTool", { name });
    this.#tools.delete(name);
  }

  /** Tells plugins of something that happened in the agent, and gives their replies. */
  emit(event: string, payload: unknown = {}): Promise<{ plugin: string; reply: unknown }[]> {
    return this.#connection.request("emit", { event, payload });
  }

  prompt(session?: string): Promise<t.PromptSection[]> {
    return this.#connection.request("prompt", { session });
  }

  skills(session?: string): Promise<t.Skill[]> {
    return this.#connection.request("skills", { session });
  }

  tick(): Promise<t.Tick> {
    return this.#connection.request("tick");
  }

  /** Ticks now and after each interval, or with none stops doing so. */
  async tickEvery(intervalMs?: number): Promise<void> {
    await this.#connection.request("tickEvery", { intervalMs });
  }

  /** Cancels running calls, lets every plugin clean up, and waits for the program to end. */
  close(): Promise<void> {
    const connection = this.#connection;
    const isGone = (error: PlugcellError): boolean => ["unavailable", "cancelled"].includes(error.code);
    this.#closing ??= connection
      .request<void>("shutdown")
      .catch((error) => (isGone(error) ? undefined : Promise.reject(error)))
      .finally(() => connection.end());
    return this.#closing;
  }

  [Symbol.asyncDispose](): Promise<void> {
    return this.close();
  }
}

export class Plugin {
  readonly #connection: Connection;

  constructor(
    connection: Connection,
    readonly name: string,
  ) {
    this.#connection = connection;
  }

  #ask<Result>(method: string, params: t.Fields = {}): Promise<Result> {
    return this.#connection.request(method, { plugin: this.name, ...params });
  }

  /** Rejects with a `PlugcellError` if the plugin throws or reports failure. */
  call<Value = unknown>(tool: string, input: unknown = {}, options?: t.CallOptions): Promise<t.Output<Value>> {
    return invoke(this.#connection, "call", { plugin: this.name, tool, input }, options);
  }

  /** Runs one of its commands with the words after the command's name. */
  run(command: string, args: string[] = [], options?: t.CallOptions): Promise<t.Output> {
    return invoke(this.#connection, "run", { plugin: this.name, command, args }, options);
  }

  describe(): Promise<t.Description> {
    return this.#ask("describe");
  }

  manifest(): Promise<t.Fields | null> {
    return this.#ask("manifest");
  }

  status(): Promise<t.Status> {
    return this.#ask("status");
  }

  /** Its settings, with each secret masked. */
  settings(): Promise<t.Fields> {
    return this.#ask("settings");
  }

  /** Stores settings, removes those that are null, and reloads it. */
  configure(changes: t.Fields): Promise<t.Fields> {
    return this.#ask("configure", { changes });
  }

  /** Reads its files again, keeping its state. If the new version fails to load, the old one stays. */
  reload(): Promise<t.Description> {
    return this.#ask("reload");
  }

  async unload(): Promise<void> {
    await this.#ask("unload");
  }
}
