// What a script hands to the SDK when it starts its plugin by itself, instead of exporting it.

import type { AdapterEntry, Plugin } from "../../sdk/allternit/types.ts";
import { claim } from "../detect.ts";

class Script {
  /** Plugins that it gave to an adapter or a runtime. */
  readonly served = new Set<Plugin>();
  /** Plugins that it constructed or registered. */
  readonly made = new Set<Plugin>();
  /** Classes that it declared and did not export. */
  readonly declared = new Set<new () => Plugin>();
  readonly adapters: AdapterEntry[] = [];
  #open = true;

  /** Once the cell has its plugin, later ones are that plugin's own business. */
  note(record: (script: Script) => unknown): void {
    if (!this.#open) return;
    claim("allternit");
    record(this);
  }

  close(): void {
    this.#open = false;
  }
}

export const script = new Script();
