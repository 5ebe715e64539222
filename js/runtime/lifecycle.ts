// The host's requests: load the plugin, activate it, call it, unload it.

import { op_cell_package, op_cell_prepare } from "node:plugcell";
import { types } from "node:util";
import * as cortex from "../dialects/cortex/mod.ts";
import { detect } from "../dialects/detect.ts";
import { type CommandInput, commands, hooks, providers, publish, tools, unpublish } from "./catalog.ts";
import { type Adapter, choose, type Dialect, type Exports, type Importer } from "./dialect.ts";
import { fromFailure, toFailure } from "./errors.ts";
import { pointAtNode } from "./globals.ts";
import type { StateChanges } from "./mirror.ts";
import type { LlmRequest, Setup, Surroundings, ToolCall } from "./protocol.ts";
import { config, sessionDirectories, state, surroundings } from "./services.ts";
import { isObject, type JsonObject, limitDepth } from "./values.ts";
import { handle } from "./wire.ts";

let adapter: Adapter;

/** The snapshot holds the primary dialect. The others are modules that the program carries. */
async function dialectNamed(name: string): Promise<Dialect> {
  return name === "cortex" ? cortex : await import(`plugcell:///dialects/${name}/mod.ts`);
}

/**
 * Resolves, checks and downloads what a module imports, without evaluating it. Only the first call
 * may download freely, so it names the `others` that will be loaded too.
 */
export async function prepare(url: string, others: string[] = []): Promise<void> {
  await op_cell_prepare(url, others);
}

/** Whether the npm package `name` has been downloaded for this cell. */
export function isPackageDownloaded(name: string): boolean {
  return op_cell_package(name) !== null;
}

export async function load(url: string): Promise<Exports> {
  await prepare(url);
  return unwrapDefault(toExports(await import(url)));
}

/** Compilers and re-exports put a module under `default`, sometimes more than once. This removes those layers. */
function unwrapDefault(exports: Exports, seen = new Set<unknown>()): Exports {
  const inner = exports.default;
  if (!isObject(inner) || !("default" in inner) || seen.has(inner)) return exports;
  if (!inner.__esModule && !types.isModuleNamespaceObject(inner)) return exports;
  return unwrapDefault({ ...exports, ...toExports(inner) }, seen.add(inner));
}

function toExports(namespace: Exports): Exports {
  if (!("module.exports" in namespace)) return namespace;
  const commonJs = namespace["module.exports"];
  return isObject(commonJs) && (commonJs.__esModule || "default" in commonJs)
    ? commonJs
    : { ...(isObject(commonJs) && commonJs), default: commonJs };
}

export async function adapterFor(setup: Setup, load: Importer): Promise<{ adapter: Adapter; dialect: string | null }> {
  const named = setup.dialect === null ? undefined : await dialectNamed(setup.dialect);
  if (named?.open) return { adapter: await named.open(setup, load), dialect: setup.dialect };
  const exports = choose(await load(setup.entry), setup);
  const dialect = setup.dialect ?? detect(exports, setup.entry);
  return { adapter: await (named ?? (await dialectNamed(dialect))).adapt(exports, setup), dialect };
}

/** Whatever goes wrong while loading is `load_failed`, unless it has a more telling code. */
function loading<Params>(method: string, step: (params: Params) => Promise<unknown>): void {
  handle(method, async (params: Params) => {
    try {
      return await step(params);
    } catch (thrown) {
      throw fromFailure(toFailure(thrown, "load_failed"));
    }
  });
}

export async function adopt(setup: Setup, load: Importer): Promise<unknown> {
  if (setup.node !== null) pointAtNode(setup.node);
  limitDepth(setup.maxDepth);
  unpublish();
  const found = await adapterFor(setup, load);
  adapter = found.adapter;
  return { ...adapter.declared, dialect: found.dialect };
}

loading("load", (setup: Setup) => adopt(setup, load));

interface Activation {
  config: JsonObject;
  surroundings: Surroundings;
  sessionDirectories: Record<string, string> | null;
  installing: boolean;
}

loading("activate", async (activation: Activation) => {
  config.fill(activation.config);
  Object.assign(surroundings, activation.surroundings);
  for (const entry of Object.entries(activation.sessionDirectories ?? {})) sessionDirectories.set(...entry);
  try {
    if (activation.installing) await adapter.lifecycle?.("install");
    await adapter.activate();
  } finally {
    // After a failure too: the host refuses calls if it was a guard that failed.
    publish();
  }
});

handle("deactivate", () => {
  unpublish();
  return adapter.deactivate();
});
handle("ping", () => null);
handle("state", (changes: StateChanges) => state.apply(changes));
handle("lifecycle", (step: "enable" | "disable" | "uninstall") => adapter.lifecycle?.(step));
handle("surroundings", (now: Surroundings) => Object.assign(surroundings, now));

handle("call", ({ id, tool, input, session }: Omit<ToolCall, "plugin">, call) => {
  call.toolCall = id;
  call.session = session;
  return tools.get(tool).run(input, call);
});

handle("command", ({ name, session, ...input }: { name: string; session: string | null } & CommandInput, call) => {
  call.session = session;
  return commands.get(name).run(input, call);
});

handle("hook", ({ event, payload, isRequired }: { event: string; payload: never; isRequired: boolean }, call) =>
  isRequired || hooks.has(event) ? hooks.get(event).listener(payload, call) : undefined,
);

handle("complete", (request: LlmRequest & { provider: string }, call) =>
  providers.get(request.provider).complete(request, call),
);
