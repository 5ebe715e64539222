// ClarkOS: a plugin object under any export's name, or a `create…` function that makes one.

import type { Adapter, Exports } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import type { Declared } from "../../runtime/protocol.ts";
import { config } from "../../runtime/services.ts";
import { isObject, type JsonObject } from "../../runtime/values.ts";
import { definePlugin, faultOf, validatePlugin } from "../../sdk/clarkos/plugins.ts";
import type { Plugin } from "../../sdk/clarkos/types.ts";
import { HostedAgent } from "./agent.ts";

type Factory = (settings: JsonObject) => Plugin | Promise<Plugin>;

/** The one value among these exports, which may have several names. */
function sole(entries: [string, unknown][]): unknown {
  if (new Set(entries.map(([, value]) => value)).size <= 1) return entries[0]?.[1];
  const names = entries.map(([name]) => name);
  throw new CellError("load_failed", `several exports could be the plugin: ${names.join(", ")}`, {
    help: `choose one, as with --export ${names[0]}`,
  });
}

function discover(exports: Exports): Plugin | Factory {
  const entries = Object.entries(exports);
  const functions = entries.filter(([, value]) => typeof value === "function");
  const found =
    [exports.default, exports.plugin].find(validatePlugin) ??
    sole(entries.filter(([, value]) => validatePlugin(value))) ??
    [exports].find(validatePlugin) ??
    sole(functions.filter(([name]) => name === "default")) ??
    sole(functions.filter(([name]) => /^create.*Plugin$/.test(name))) ??
    sole(functions.filter(([name]) => name.startsWith("create")));
  if (found !== undefined) return found as Plugin | Factory;
  const [name, nearest] = entries.find(([, value]) => isObject(value) && "name" in value) ?? [];
  throw new CellError(
    "load_failed",
    name === undefined
      ? "a ClarkOS module exports a plugin with a name and a version, or a create…Plugin function"
      : `the export "${name}" is not a ClarkOS plugin: ${faultOf(nearest)}`,
  );
}

/** ClarkOS has no permissions, and gives every plugin the agent's memory. */
function declare({ name, version, description, dependencies = [] }: Partial<Plugin>): Declared {
  return {
    name,
    version,
    description,
    permissions: ["memory:read", "memory:write"],
    dependencies: Object.fromEntries(dependencies.map((dependency) => [dependency, "*"])),
  };
}

export async function adapt(exports: Exports): Promise<Adapter> {
  const source = discover(exports);
  const make = async (settings: JsonObject): Promise<Plugin> =>
    typeof source === "function" ? definePlugin(await source(settings)) : source;
  // Settings are found by the plugin's name, so a factory first runs without them. One that
  // insists on them goes by its file's name, and any other failure comes again at activation.
  const plain = await make({}).catch(() => undefined);
  let agent: HostedAgent | undefined;

  return {
    declared: declare(plain ?? {}),

    async activate() {
      const settings = config.all();
      agent = new HostedAgent(isObject(settings.agent) ? settings.agent : {});
      await agent.open(plain !== undefined && config.keys().length === 0 ? plain : await make(settings));
    },

    deactivate: async () => await agent?.close(),
  };
}
