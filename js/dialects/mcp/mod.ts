// Readies a cell to run an MCP server as Node would. Rust then evaluates the entry as the main module, and the host
// speaks to it on descriptors 0 and 1.

import Module from "node:module";
import process from "node:process";
import { fileURLToPath } from "node:url";
import type { Adapter } from "../../runtime/dialect.ts";
import { stopReportingErrors } from "../../runtime/globals.ts";
import { prepare } from "../../runtime/lifecycle.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { replaceStdin } from "./stdin.ts";

type Load = (request: string, parent: unknown, isMain: boolean) => unknown;

/** A CommonJS entry is imported through a module that requires it. That `require` is made the main one. */
function markAsMain(entryPath: string): void {
  const internal = Module as unknown as { _load: Load };
  const load = internal._load;
  const loadMain: Load = function (this: unknown, request, parent, isMain) {
    if (internal._load === loadMain) internal._load = load;
    const isEntry = request === entryPath && process.mainModule === undefined;
    return isEntry ? load.call(this, request, null, true) : load.call(this, request, parent, isMain);
  };
  internal._load = loadMain;
}

export async function open(setup: Setup): Promise<Adapter> {
  const { args } = setup.extra as { args: string[] };
  const entryPath = fileURLToPath(setup.entry);
  await prepare(setup.entry);
  process.argv.splice(1, process.argv.length, entryPath, ...args);
  Object.defineProperty(Deno, "args", { value: args, configurable: true });
  markAsMain(entryPath);
  replaceStdin();
  stopReportingErrors();
  return { declared: {}, activate: async () => {}, deactivate: async () => {} };
}
