// What the plugin offers: the one description that every dialect's adapter fills.

import { CellError } from "./errors.ts";
import type { Hooks, LlmReply, LlmRequest, Output } from "./protocol.ts";
import type { Json, JsonObject } from "./values.ts";
import { beforeSend, type Call, notify } from "./wire.ts";

export interface Tool {
  name: string;
  description?: string;
  /** Any JSON Schema; the host checks input against it. Without one, any JSON value passes. */
  inputSchema?: unknown;
  /** The plugin's own deadline. The host's limit still applies. */
  timeoutMs?: number;
  /** Reports failure by throwing: a `CellError` chooses its code and may carry the returned value. */
  run(input: Json, call: Call): Output | Promise<Output>;
}

export interface Parameter {
  name: string;
  /** `string`, `number` or `boolean`. */
  type?: string;
  description?: string;
  required?: boolean;
  /** A short flag, such as `-v`. */
  flag?: string;
  default?: Json;
}

export interface CommandInput {
  /** The words after the command's name, untouched. */
  argv: string[];
  /** The declared arguments and options, parsed. */
  values: JsonObject;
}

export interface Command {
  name: string;
  description?: string;
  usage?: string;
  /** With neither `args` nor `options`, the command takes any words. */
  args?: Parameter[];
  options?: Parameter[];
  run(input: CommandInput, call: Call): Output | Promise<Output>;
}

export interface Provider {
  /** What `LlmRequest.provider` names. */
  name: string;
  defaultModel?: string;
  /** With `stream`, reports each piece by `call.progress({type: "chunk", text})`. */
  complete(request: LlmRequest & { stream?: boolean }, call: Call): Promise<LlmReply>;
}

type Listener = (payload: never, call: Call) => unknown;

/** Each description is the whole catalog, so a large one that keeps changing is sent less often. */
const DELAY_MS_PER_TOOL = 0.05;

let isPublished = false;
let isStale = false;

/** Sends the host the catalog, and from then on each change. */
export function publish(): void {
  isPublished = true;
  isStale = false;
  notify("describe", describe());
}

/** Holds changes back until the next `publish`. */
export function unpublish(): void {
  isPublished = false;
  isStale = false;
}

function publishChanges(): void {
  if (isStale) publish();
}

// Whoever gets a reply, or is asked to call a tool, sees the catalog as it was by then.
beforeSend(publishChanges);

/** A hook is sent before this turn ends, so that a late gate misses no call that it could have seen. */
function markStale(isUrgent: boolean): void {
  if (!isPublished) return;
  if (isUrgent) queueMicrotask(publishChanges);
  else if (!isStale) setTimeout(publishChanges, tools.size * DELAY_MS_PER_TOOL);
  isStale = true;
}

class Registry<T extends { name: string }> {
  readonly #items = new Map<string, T>();
  readonly #noun: string;

  constructor(noun: string) {
    this.#noun = noun;
  }

  /** Replaces any item of the same name. Gives a function that takes this one away again. */
  add(item: T): () => void {
    if (typeof item.name !== "string" || item.name === "") throw new TypeError(`a ${this.#noun} needs a name`);
    this.#items.set(item.name, item);
    markStale(this.#noun === "hook");
    return () => {
      if (this.#items.get(item.name) === item) this.remove(item.name);
    };
  }

  remove(name: string): void {
    if (this.#items.delete(name)) markStale(this.#noun === "hook");
  }

  get size(): number {
    return this.#items.size;
  }

  has(name: string): boolean {
    return this.#items.has(name);
  }

  get(name: string): T {
    const item = this.#items.get(name);
    if (item === undefined) throw new CellError("not_found", `no ${this.#noun} is named "${name}"`);
    return item;
  }

  list(): T[] {
    return [...this.#items.values()];
  }
}

export const tools = new Registry<Tool>("tool");
export const commands = new Registry<Command>("command");
export const providers = new Registry<Provider>("provider");
export const hooks = new Registry<{ name: string; listener: Listener }>("hook");
/** Services that the plugin waits for and the host lacks. */
export const unmet = new Registry<{ name: string }>("service");

/** Sets the plugin's one listener for an event. An adapter with several fans out by itself. */
export function listen<E extends keyof Hooks>(
  event: E,
  listener: (payload: Hooks[E][0], call: Call) => Hooks[E][1] | Promise<Hooks[E][1]>,
): () => void;
export function listen(event: string, listener: (payload: Json, call: Call) => unknown): () => void;
export function listen(name: string, listener: Listener): () => void {
  return hooks.add({ name, listener });
}

const text = (value: unknown): string => (typeof value === "string" ? value : "");

function describe(): unknown {
  return {
    tools: tools.list().map(({ name, description, inputSchema, timeoutMs }) => ({
      name,
      description: text(description),
      inputSchema: inputSchema ?? {},
      timeoutMs: Number.isSafeInteger(timeoutMs) && (timeoutMs as number) > 0 ? timeoutMs : undefined,
    })),
    commands: commands.list().map(({ name, description, usage, args, options }) => ({
      name,
      description: text(description),
      usage: text(usage),
      args: args ?? [],
      options: options ?? [],
    })),
    providers: providers.list().map(({ name, defaultModel }) => ({ name, defaultModel: text(defaultModel) })),
    hooks: hooks.list().map(({ name }) => name),
    unmet: unmet.list().map(({ name }) => name),
  };
}
