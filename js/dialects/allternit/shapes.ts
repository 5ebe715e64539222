// Finds the plugin in a module, and gives its three shapes (class, instance, module) one interface.

import type { Exports } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import { isObject } from "../../runtime/values.ts";
import type { ExecutionContext, ExecutionResult, Plugin, PluginHost } from "../../sdk/allternit/types.ts";
import { host } from "./host.ts";
import { script } from "./script.ts";

type Class = new () => Plugin;
type ModuleFunction = (host: PluginHost, params: unknown, context: ExecutionContext) => Promise<ExecutionResult>;

const isClass = (value: unknown): value is Class =>
  typeof value === "function" && typeof value.prototype?.execute === "function";

const isRunnable = (value: unknown): value is Exports =>
  isObject(value) && typeof (value.execute ?? value.run) === "function";

/** Whether `execute` is a module's `(host, params)`, and not `(functionName, params, context)`. */
function takesHost(plugin: Exports): boolean {
  const { execute } = plugin;
  if (typeof execute !== "function") return true;
  const first = String(execute).match(/\(\s*_?(\w*)/)?.[1] ?? "";
  if (/^host/i.test(first)) return true;
  return !isClass(plugin.constructor) && execute.length < 3 && !/^(fn|func|name)/i.test(first);
}

/** A module serves a function by the export of its name, or else by `execute`. */
export function asPlugin(found: unknown): Plugin {
  const module = found as Exports & Partial<Plugin>;
  if (!takesHost(module)) return found as Plugin;
  return {
    manifest: module.manifest as Plugin["manifest"],
    initialize: async (host) => await module.initialize?.(host),
    destroy: async () => await module.destroy?.(),
    execute(name, params, context) {
      const named = Object.hasOwn(module, name) ? module[name] : undefined;
      const handler = typeof named === "function" ? named : (module.execute ?? module.run);
      return (handler as ModuleFunction).call(module, host, params, context);
    },
  };
}

function sole<T>(candidates: Iterable<T>): T | undefined {
  const [first, ...others] = new Set(candidates);
  if (others.length === 0) return first;
  throw new CellError("load_failed", `the module has ${others.length + 1} plugins, and a cell runs one`, {
    help: "export one as the default, or choose an export with --export",
  });
}

/** The classes that no other of them extends. */
function leaves(classes: Class[]): Class[] {
  return classes.filter((Base) => !classes.some((Other) => Other.prototype instanceof Base));
}

/** An instance that the script has made already is used before a new one. */
function instantiate(Class: Class): Plugin {
  return [...script.served, ...script.made].find((plugin) => plugin instanceof Class) ?? new Class();
}

export function discover(exports: Exports): Plugin {
  const values = Object.values(exports);
  const found =
    [exports.default, exports.plugin, exports].find((value) => isClass(value) || isRunnable(value)) ??
    sole(script.served) ??
    sole(script.made) ??
    sole(values.filter((value) => isRunnable(value) && "manifest" in value)) ??
    sole(leaves([...values, ...script.declared].filter(isClass)));
  if (found === undefined) {
    throw new CellError("load_failed", "the module has no Allternit plugin", {
      help: "export default a class that extends BasePlugin, or export `manifest` and `execute(host, params)`",
    });
  }
  const plugin = asPlugin(isClass(found) ? instantiate(found) : found);
  script.close();
  return plugin;
}
