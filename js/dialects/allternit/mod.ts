// Allternit: a class, an instance or a module, whose manifest lists functions.

import { tools } from "../../runtime/catalog.ts";
import type { Adapter, Exports } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { report } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import type { AdapterInstance, Plugin, PluginManifest } from "../../sdk/allternit/types.ts";
import { createContext, within } from "./execution.ts";
import { host } from "./host.ts";
import { declare, functionsOf, warnOfUnmet } from "./manifest.ts";
import { normalise, toOutput } from "./result.ts";
import { script } from "./script.ts";
import { followSessions } from "./session.ts";
import { discover } from "./shapes.ts";

/** The plugin as a script's own adapters get it. The host initialises and destroys it, so they only execute. */
function lend(plugin: Plugin, manifest: PluginManifest): Required<Plugin> {
  return {
    manifest,
    initialize: () => Promise.resolve(),
    destroy: () => Promise.resolve(),
    execute: async (name, params, context = createContext({})) =>
      normalise(await plugin.execute(name, params, context)),
  };
}

/** An adapter that cannot start, perhaps for want of a grant, does not keep the host from serving. */
async function startAdapters(plugin: Plugin): Promise<AdapterInstance[]> {
  const started: AdapterInstance[] = [];
  for (const { name, adapter, config } of script.adapters) {
    try {
      if (!adapter.canActivate()) continue;
      const instance = await adapter.initialize(plugin, config);
      await instance.start();
      started.push(instance);
    } catch (thrown) {
      report(`the adapter "${name}" could not start`, thrown);
    }
  }
  return started;
}

export function adapt(exports: Exports, setup: Setup): Adapter {
  const plugin = discover(exports);
  const manifest = [plugin.manifest, exports.manifest, setup.manifest].find(isObject) as PluginManifest | undefined;
  if (manifest === undefined) {
    throw new CellError("load_failed", "the plugin has no `manifest`, and there is no manifest.json beside it");
  }
  const lent = lend(plugin, manifest);
  let adapters: AdapterInstance[] = [];

  return {
    declared: declare(manifest),

    async activate() {
      warnOfUnmet(manifest);
      followSessions();
      await plugin.initialize?.(host);
      for (const { name, description, parameters } of functionsOf(manifest)) {
        tools.add({
          name,
          description,
          inputSchema: parameters,
          async run(input, call) {
            const params = input as Record<string, unknown>;
            const context = createContext({ function: name, session: call.session });
            return toOutput(
              await within({ call, functionName: name, params }, () => lent.execute(name, params, context)),
            );
          },
        });
      }
      adapters = await startAdapters(lent);
    },

    async deactivate() {
      try {
        for (const adapter of adapters.toReversed()) await adapter.stop();
      } finally {
        await plugin.destroy?.();
      }
    },
  };
}
