// The root of the startup snapshot: whatever this imports is evaluated once, at build time.

import { compileCommonPath, warmUp } from "./exercise.ts";
import "./fork.ts";
import { importSync, patchGlobals, patchModules, pointAtNode, refreshProcess } from "./globals.ts";
import "./module.ts";
import "./process.ts";
import { useProxy } from "./proxy.ts";
import { startScript } from "./script.ts";
import { receive } from "./wire.ts";

patchModules();

// An extension cannot await at its top level. Rust takes these, and deletes the property, before any plugin runs.
void compileCommonPath().then(() =>
  Object.assign(globalThis, {
    plugcell: { importSync, patchGlobals, pointAtNode, receive, refreshProcess, startScript, useProxy, warmUp },
  }),
);
