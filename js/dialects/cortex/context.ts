// The one context that capabilities, tools and lifecycle hooks all receive.

import { tools } from "../../runtime/catalog.ts";
import { messageOf } from "../../runtime/errors.ts";
import type { Mirror } from "../../runtime/mirror.ts";
import type { MemoryQuery, Progress, Setup } from "../../runtime/protocol.ts";
import { createSandbox } from "../../runtime/sandbox.ts";
import { config, log, state } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import { Call, request } from "../../runtime/wire.ts";
import { adaptTool } from "./tools.ts";
import type { Context, MemoryFilter, Settings } from "./types.ts";

/** Gives the context of one call, or with no call that of a lifecycle hook. */
export type ContextOf = (call?: Call) => Context;

/** Settings are methods and properties at once: published plugins read them both ways. */
function settingsOver(mirror: Mirror): Settings {
  const methods: Settings = {
    get: (key) => (key === undefined ? mirror.all() : (mirror.get(key) ?? null)),
    getAll: () => mirror.all(),
    set: (key, value) => mirror.set(key, value),
  };
  const isSetting = (key: string | symbol): key is string =>
    typeof key === "string" && mirror.has(key) && !Object.hasOwn(methods, key);
  return new Proxy(methods, {
    get: (target, key) => (isSetting(key) ? mirror.get(key) : Reflect.get(target, key)),
    has: (target, key) => isSetting(key) || key in target,
    ownKeys: () => mirror.keys().filter(isSetting),
    getOwnPropertyDescriptor: (_, key) =>
      isSetting(key) ? { value: mirror.get(key), enumerable: true, configurable: true } : undefined,
  });
}

function toQuery({ type, limit }: MemoryFilter = {}): MemoryQuery {
  return { types: type === undefined ? undefined : [type], limit };
}

function toProgress(update: unknown, count: number): Progress {
  const { progress, total, message } = isObject(update)
    ? update
    : { progress: count, total: undefined, message: update };
  return {
    type: "progress",
    progress: typeof progress === "number" ? progress : count,
    total: typeof total === "number" ? total : undefined,
    message: message === undefined ? undefined : messageOf(message),
  };
}

const CALL = Symbol("call");

/** A signal is costly to make, and most calls never read it. So is a context with a getter of its own. */
const LAZY_SIGNAL = {
  enumerable: true,
  configurable: true,
  get(this: { [CALL]: Call }): AbortSignal {
    return this[CALL].signal;
  },
};

export function createContexts(setup: Setup, pluginId: string, settings: Mirror = config): ContextOf {
  const { pluginDir, dataDir, workspace } = setup;
  const sandbox = createSandbox();
  const configuration = settingsOver(settings);
  const memory: Context["memory"] = {
    search: (text, filter) => request("memory.find", { text: String(text), ...toQuery(filter) }),
    recent: (filter) => request("memory.find", toQuery(filter)),
    get: (id) => request("memory.get", { id: String(id) }),
  };
  const stored: Context["state"] = {
    get: (key) => state.get(key) ?? null,
    set: (key, value) => state.set(key, value),
    delete: (key) => state.delete(key),
    list: () => state.all(),
  };
  const host: Context["host"] = {
    registerTool: (tool) => void tools.add(adaptTool(tool, contextOf)),
    unregisterTool: (name) => tools.remove(name),
  };
  const contextOf: ContextOf = (call = new Call(0)) => {
    let updates = 0;
    const context = {
      pluginId,
      pluginDir,
      dataDir,
      workingDir: workspace,
      workspaceDir: workspace,
      sessionId: call.session ?? "default",
      agentId: "default",
      sandbox,
      log,
      logger: log,
      memory,
      config: configuration,
      state: stored,
      host,
      onProgress: (update: unknown) => call.progress(toProgress(update, ++updates)),
      [CALL]: call,
    };
    return Object.defineProperty(context, "abortSignal", LAZY_SIGNAL) as typeof context & Pick<Context, "abortSignal">;
  };
  return contextOf;
}
