// DeepSeek Harness: a Cordis plugin, or a bundle of them, on a Cordis context of its own.

import type { Adapter, Exports, Importer } from "../../runtime/dialect.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { Harness } from "./harness.ts";
import { ReadMonitor } from "./read-monitor.ts";
import { type Entry, entryOf, loadRows } from "./rows.ts";

function adapter(entries: Entry[], setup: Setup): Adapter {
  const own = entries.find((entry) => entry.isOwn)?.plugin.name;
  // A function's name is an identifier, such as `apply` or `default`, and not the plugin's.
  const name = setup.manifest === null && typeof entries[0]?.plugin !== "function" ? own : undefined;
  let harness: Harness | undefined;
  return {
    declared: { name },
    async activate() {
      harness = new Harness(name ?? setup.name, setup.workspace);
      await new ReadMonitor(setup.workspace).run(harness.start.bind(harness, entries));
    },
    deactivate: async () => await harness?.stop(),
  };
}

export function adapt(exports: Exports, setup: Setup): Adapter {
  return adapter([entryOf(exports, setup)], setup);
}

export async function open(setup: Setup, load: Importer): Promise<Adapter> {
  return adapter(await loadRows(setup, load), setup);
}
