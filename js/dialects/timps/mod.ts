// TIMPS: one object with a `manifest`, and maps of commands, tools and hooks.

import { commands, tools } from "../../runtime/catalog.ts";
import type { Adapter, Exports } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { log } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import { assertKnownPermissions, declaredBy } from "../../sdk/timps/permissions.ts";
import type { Plugin, PluginContext } from "../../sdk/timps/types.ts";
import { runInMemoryScope } from "./facts.ts";
import { installHooks } from "./hooks.ts";
import { memory } from "./memory.ts";
import { adaptTools } from "./tools.ts";

function pluginOf(exports: Exports): Plugin {
  const found = [exports.default, exports.plugin, exports].find((value) => isObject(value) && isObject(value.manifest));
  if (found === undefined) {
    throw new CellError("load_failed", "a TIMPS plugin exports an object with a `manifest`, as `default` or `plugin`");
  }
  const plugin = found as Plugin;
  for (const list of ["tools", "commands"] as const) {
    const specs: unknown = plugin.manifest[list] ?? [];
    if (!Array.isArray(specs) || !specs.every((spec) => typeof spec?.name === "string")) {
      throw new CellError("load_failed", `manifest.${list} must list objects with a name: got ${Deno.inspect(specs)}`);
    }
  }
  assertKnownPermissions(plugin);
  return plugin;
}

export function adapt(exports: Exports, setup: Setup): Adapter {
  const plugin = pluginOf(exports);
  const { name, version, description, timps } = plugin.manifest;
  const ctx: PluginContext = { projectPath: setup.workspace, memory, log: (message) => log.info(message) };

  return {
    declared: { name, version, description, permissions: declaredBy(plugin), dependencies: timps?.dependencies },

    async activate() {
      await plugin.setup?.(ctx);
      for (const tool of adaptTools(plugin, ctx)) tools.add(tool);
      for (const [name, handler] of Object.entries(plugin.commands ?? {})) {
        const { description, usage } = plugin.manifest.commands?.find((spec) => spec.name === name) ?? {};
        commands.add({
          name,
          description,
          usage,
          run: async ({ argv }) => ({ value: await runInMemoryScope(() => handler(argv, ctx)) }),
        });
      }
      installHooks(plugin.hooks ?? {}, ctx);
    },

    async deactivate() {
      await plugin.teardown?.(ctx);
    },
  };
}
