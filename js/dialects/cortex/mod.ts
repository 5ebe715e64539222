// CortexPrism: a definition with capabilities as the default export, named exports, or both.

import { type Command, commands, providers, tools } from "../../runtime/catalog.ts";
import type { Adapter, Exports } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { config, report } from "../../runtime/services.ts";
import { isObject, type Json, type JsonObject } from "../../runtime/values.ts";
import { adaptCommand } from "./commands.ts";
import { createContexts } from "./context.ts";
import { globalEventBus } from "./events.ts";
import { installMiddleware, MIDDLEWARE_EXPORTS } from "./middleware.ts";
import { adaptProvider } from "./providers.ts";
import { adaptCapability, adaptTool } from "./tools.ts";
import type { Definition, Provider, Tool } from "./types.ts";

const STEPS = { install: "onInstall", enable: "onActivate", disable: "onDeactivate", uninstall: "onUninstall" };

/** A default function is a factory, unless the manifest makes it a command's handler. */
async function definitionOf(exports: Exports, hasCommands: boolean): Promise<Definition & Exports> {
  const entry = exports.default ?? exports.plugin ?? (isObject(exports.capabilities) ? exports : {});
  if (typeof entry === "function" && hasCommands && entry.length > 0) return {};
  const definition = typeof entry === "function" ? await entry() : entry;
  if (isObject(definition)) return definition;
  throw new CellError(
    "load_failed",
    `the default export must be a plugin definition or a function that returns one: got ${Deno.inspect(definition)}`,
  );
}

function listOf<T>(value: unknown, what: string): T[] {
  if (value === undefined || Array.isArray(value)) return value ?? [];
  throw new CellError("load_failed", `${what} must be an array: got ${Deno.inspect(value)}`);
}

export async function adapt(exports: Exports, setup: Setup): Promise<Adapter> {
  const declaredCommands = listOf<Omit<Command, "run">>(setup.manifest?.cliCommands, "`cliCommands`");
  const definition = await definitionOf(exports, declaredCommands.length > 0);
  const { name, version, description, permissions, dependencies } = definition;
  const contextOf = createContexts(setup, setup.manifest === null ? (name ?? setup.name) : setup.name);
  // Read when needed: `onLoad` may fill or replace an export.
  const member = (key: string): unknown => exports[key] ?? definition[key];
  const hook = async (key: string, ...args: unknown[]): Promise<void> => {
    const handler = member(key);
    if (typeof handler === "function") await handler.call(definition, ...args, contextOf());
  };

  return {
    declared: { name, version, description, permissions, dependencies, isGuard: MIDDLEWARE_EXPORTS.some(member) },

    async activate() {
      await hook("onLoad");
      const capabilities = isObject(definition.capabilities) ? definition.capabilities : {};
      for (const key of Object.keys(capabilities)) tools.add(adaptCapability(key, capabilities, contextOf));
      for (const tool of listOf<Tool>(member("tools"), "`tools`")) tools.add(adaptTool(tool, contextOf));
      for (const command of declaredCommands) commands.add(adaptCommand(command, exports, contextOf));
      for (const [id, create] of Object.entries(member("providers") ?? {})) {
        try {
          providers.add(adaptProvider(id, create as (settings: JsonObject) => Provider, config.all()));
        } catch (thrown) {
          report(`the provider "${id}" could not start`, thrown);
        }
      }
      installMiddleware({ ...definition, ...exports }, contextOf);
      if (member("onConfigChange")) {
        globalEventBus.on("config:change", ({ key, value }) => hook("onConfigChange", key, value as Json));
      }
    },

    deactivate: () => hook("onUnload"),
    lifecycle: (step) => hook(STEPS[step]),
  };
}
