// Joins `require` to the cell's loader, which checks every read.

import Module from "node:module";
import {
  op_cell_builtin,
  op_cell_find_path,
  op_cell_package,
  op_cell_resolve_as_import,
  op_import_sync,
} from "node:plugcell";

interface Parent {
  filename?: string | null;
}

interface ModuleInternals {
  _load(request: string, ...rest: unknown[]): unknown;
  _resolveFilename(request: string, parent: Parent | null, isMain: boolean, options?: { paths?: string[] }): string;
  _findPath(request: string, directories: string[] | null, ...rest: unknown[]): string | false;
  _nodeModulePaths(directory: string): string[];
  _extensions: Record<string, unknown>;
}

const internals = Module as unknown as ModuleInternals;

/** Resolves through the plugin's cache. Deno's own search runs only where that finds nothing. */
function cacheResolutions(): void {
  const { _findPath: findPath } = internals;
  internals._findPath = function (request, directories, ...rest) {
    const extensions = Object.keys(internals._extensions).join("\0");
    const found = op_cell_find_path(request, directories?.join("\0") ?? "", extensions);
    return found ?? findPath.call(this, request, directories, ...rest);
  };
}

/** Successive modules are mostly in the same directory. Each gets its own copy of the list. */
function reuseSearchPaths(): void {
  const { _nodeModulePaths: listPaths } = internals;
  let last = { directory: "", paths: [] as string[] };
  internals._nodeModulePaths = function (directory) {
    // A relative directory depends on the working directory.
    if (directory !== last.directory || directory[0] !== "/")
      last = { directory, paths: listPaths.call(this, directory) };
    return last.paths.slice();
  };
}

/** Where Node's algorithm fails, tries the downloaded packages, and then the rules of `import`. */
function addFallbacks(): void {
  const { _resolveFilename: resolve } = internals;
  internals._resolveFilename = function (request, parent, isMain, options) {
    try {
      return resolve.call(this, request, parent, isMain, options);
    } catch (thrown) {
      if (typeof request !== "string") throw thrown;
      const directory = op_cell_package(request);
      if (directory !== null) return resolve.call(this, request, parent, isMain, { paths: [directory] });
      const isMissing = (thrown as { code?: string } | null)?.code === "MODULE_NOT_FOUND" && !options?.paths;
      const path = isMissing && parent?.filename ? op_cell_resolve_as_import(request, parent.filename) : null;
      if (path === null) throw thrown;
      return path;
    }
  };
}

function addBuiltins(): void {
  const { _load: load } = internals;
  internals._load = function (request, ...rest) {
    const builtin = typeof request === "string" && request[0] !== "." ? op_cell_builtin(request) : null;
    if (builtin === null) return load.call(this, request, ...rest);
    return builtin.endsWith(".json") ? op_import_sync(builtin).default : op_import_sync(builtin);
  };
}

/** Makes `require` find the built-in SDKs, downloaded packages, and TypeScript as `import` does. */
export function extendRequire(): void {
  cacheResolutions();
  reuseSearchPaths();
  addFallbacks();
  addBuiltins();
  for (const extension of [".ts", ".tsx", ".cts"]) internals._extensions[extension] = internals._extensions[".js"];
}
