// The contract between the runtime and a dialect's adapter.

import { fileURLToPath } from "node:url";
import { CellError } from "./errors.ts";
import type { Declared, Setup } from "./protocol.ts";

/** A module's exports. For CommonJS, its `module.exports`. */
export type Exports = Record<string, unknown>;

/** One plugin, as its dialect's adapter presents it. */
export interface Adapter {
  /** If this asks for more than was granted, the host starts again in a new cell before activating. */
  declared: Declared;
  /** Runs the plugin's start-up and fills the catalog. State, config and surroundings are ready. */
  activate(): Promise<void>;
  /** Runs its clean-up. The cell ends afterwards. */
  deactivate(): Promise<void>;
  /** A step of the plugin store: `install` comes before activation, `uninstall` after deactivation. */
  lifecycle?(step: "install" | "enable" | "disable" | "uninstall"): Promise<void>;
}

/** Resolves, checks and downloads what a module imports, and then evaluates it. */
export type Importer = (url: string) => Promise<Exports>;

export interface Dialect {
  /** Wraps the entry's exports. Throws a `load_failed` `CellError` that says what is wrong with them. */
  adapt(exports: Exports, setup: Setup): Adapter | Promise<Adapter>;
  /**
   * For a dialect that the manifest or the operator has named, and that must act before the entry
   * is evaluated, or evaluates other modules. It is called instead of `adapt`.
   */
  open?(setup: Setup, load: Importer): Adapter | Promise<Adapter>;
}

/** The exports, or the one that the operator chose as their default. */
export function choose(exports: Exports, setup: Setup): Exports {
  if (setup.export === null) return exports;
  if (setup.export in exports) return { default: exports[setup.export] };
  throw new CellError(
    "load_failed",
    `${fileURLToPath(setup.entry)} has no export "${setup.export}": it exports ${Object.keys(exports).join(", ")}`,
  );
}
