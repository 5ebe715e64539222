// Loads and calls a sample plugin, so that no cell has to pay for being the first to. V8 compiles
// a function when it is first called, and learns the shapes of its objects over the next few calls.

import { internals } from "node:plugcell";
import process from "node:process";
import { fileURLToPath } from "node:url";
import type { Importer } from "./dialect.ts";
import { refreshProcess } from "./globals.ts";
import { adopt, load } from "./lifecycle.ts";
import type { Setup } from "./protocol.ts";
import * as sample from "./sample.ts";
import { receive } from "./wire.ts";

const SETUP: Setup = {
  entry: "file:///sample/mod.ts",
  name: "sample",
  dialect: null,
  export: null,
  manifest: null,
  extra: null,
  pluginDir: "/sample",
  dataDir: "/sample",
  workspace: "/sample",
  node: null,
  maxDepth: 100,
};

async function request(method: string, params: unknown): Promise<void> {
  receive(0, 1, method, JSON.stringify(params));
  for (let turn = 0; turn < 30; turn++) await undefined;
}

async function exercise(importer: Importer): Promise<void> {
  await adopt(JSON.parse(JSON.stringify(SETUP)), importer);
  await request("activate", {
    surroundings: { peers: [], services: [], model: null },
    sessionDirectories: null,
    installing: false,
    config: {},
  });
  for (const tool of ["capability", "tool"]) await request("call", { tool, input: {}, session: null, id: null });
  await request("deactivate", null);
}

/** Runs while the snapshot is made, which keeps compiled code and nothing else that V8 has learnt. */
export async function compileCommonPath(): Promise<void> {
  await exercise(async () => sample);
  // Node's start-up turns a URL into a path.
  fileURLToPath(new URL(SETUP.entry));
  // With this set, Node's start-up returns at once, compiled.
  internals.__nodeProcessBootstrapped = true;
  internals.__bootstrapNodeProcess("", [], {}, "");
  internals.__nodeProcessBootstrapped = false;
}

let rounds = 0;

/** Runs in the template or a spare cell, and imports the sample anew, as a plugin is imported. */
export function warmUp(): Promise<void> {
  refreshProcess(true);
  // This is the slow first look-up, which would otherwise fall to each cell that makes one.
  process.getBuiltinModule("node:fs");
  return exercise(() => load(`plugcell:///runtime/sample.ts?${++rounds}`));
}
