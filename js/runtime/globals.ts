// Fits Deno's and Node's globals to a cell. Nothing here enforces a grant: Rust and the kernel do.

import { core, internals, op_cell_check_watch, op_cell_take_denied_probes, op_import_sync } from "node:plugcell";
import process from "node:process";
import { patchAtomics } from "./atomics.ts";
import { replaceCopying } from "./copy.ts";
import { explainDenials, getLastDenial } from "./denials.ts";
import { patchDirectories } from "./directories.ts";
import { patchIdentity, refreshIdentity } from "./identity.ts";
import { initializeProcessExports } from "./process-exports.ts";
import { patchWebClients, useProxy } from "./proxy.ts";
import { extendRequire } from "./require.ts";
import { report } from "./services.ts";
import { patchChildProcess } from "./spawn.ts";
import { patchSystemInformation } from "./system.ts";
import { patchVmRandom } from "./vm.ts";
import { patchWarnings } from "./warnings.ts";

export { denialListeners } from "./denials.ts";

/** The paths that `existsSync` has reported as missing, because of a denial, since the last call. */
export function takeDeniedProbes(): string[] {
  return op_cell_take_denied_probes();
}

/** Evaluates one of the program's own modules, for callers that cannot wait. */
export function importSync(url: string): Record<string, unknown> {
  return op_import_sync(url);
}

/** Runs while the snapshot is made. */
export function patchModules(): void {
  explainDenials();
  extendRequire();
  replaceCopying();
  patchChildProcess(getLastDenial);
  patchVmRandom();
  // Node's start-up asks for these, and the first such look-up in an isolate takes a millisecond.
  for (const name of ["console", "process"]) process.getBuiltinModule(name);
}

/** Shows Rust each path before it is watched. Node's `fs.watch` comes this way too. */
function checkWatches(): void {
  const { watchFs } = Deno;
  Deno.watchFs = (paths, options = { recursive: true }) => {
    const checked = typeof paths === "string" ? [paths] : [...paths];
    const recursive = options.recursive !== false;
    for (let i = 0; i < checked.length; i++) {
      const path = `${checked[i]}`;
      op_cell_check_watch(path, recursive);
      checked[i] = path;
    }
    return watchFs(checked, { ...options, recursive });
  };
}

/** A Node server expects an `error` event. Deno throws where nobody can catch, and the server waits forever. */
function reportRefusedBinds(): void {
  const UV_EACCES = -13;
  type Bind = (...args: unknown[]) => number;
  const { TCP } = core.loadExtScript("ext:deno_node/internal_binding/tcp_wrap.ts");
  const methods = (TCP as { prototype: Record<"bindWithFlags" | "bind6", Bind> }).prototype;
  for (const name of ["bindWithFlags", "bind6"] as const) {
    const bind = methods[name];
    methods[name] = function (...args) {
      try {
        return bind.apply(this, args);
      } catch (thrown) {
        if (thrown instanceof core.NotCapable) return UV_EACCES;
        throw thrown;
      }
    };
  }
}

/** Deno starts Node's side when `node:process` is first evaluated, which here was before it could. */
function startNode(): void {
  const globals = globalThis as { nodeBootstrap?(args: unknown): void };
  if (internals.__nodeBootstrapArgs !== undefined) globals.nodeBootstrap?.(internals.__nodeBootstrapArgs);
  delete globals.nodeBootstrap;
}

/** Runs once Deno has started: in the template, and in each Worker. */
export function patchGlobals(isMain: boolean): void {
  patchIdentity();
  startNode();
  initializeProcessExports();
  patchWebClients();
  patchDirectories();
  patchSystemInformation();
  patchAtomics();
  patchWarnings();
  checkWatches();
  reportRefusedBinds();
  useProxy();
  if (!isMain) return void Math.random();
  // An error with no caller is logged, and the plugin keeps serving.
  addEventListener("error", reportUncaughtError);
  addEventListener("unhandledrejection", reportUnhandledRejection);
}

function reportUncaughtError(event: ErrorEvent): void {
  event.preventDefault();
  report("uncaught error", event.error ?? event.message);
}

function reportUnhandledRejection(event: PromiseRejectionEvent): void {
  event.preventDefault();
  report("unhandled rejection", event.reason);
}

/** Lets an uncaught error end the event loop, as it does on Node. */
export function stopReportingErrors(): void {
  removeEventListener("error", reportUncaughtError);
  removeEventListener("unhandledrejection", reportUnhandledRejection);
}

const { setTimeOrigin } = core.loadExtScript("ext:deno_web/15_performance.js") as { setTimeOrigin(): void };

/** Replaces what a fork inherits from the template. */
export function refreshProcess(isRehearsal: boolean): void {
  setTimeOrigin();
  // The first call draws the seed that Rust has just set.
  if (!isRehearsal) Math.random();
  refreshIdentity();
}

/** Programs that start `process.execPath` expect Node. */
export function pointAtNode(path: string): void {
  process.execPath = path;
  process.argv[0] = path;
}
