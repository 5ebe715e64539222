// What plugins import as `node:module`: Deno's, with the compile cache functions that programs call as they start.

import Module from "node:module";

// @ts-expect-error: Node's types describe it as CommonJS.
export * from "node:module";
export default Module;

export const constants = Object.freeze({
  compileCacheStatus: Object.freeze({ FAILED: 0, ENABLED: 1, ALREADY_ENABLED: 2, DISABLED: 3 }),
});

/** A cell always has a compile cache, whose directory is not the plugin's to use. */
export function enableCompileCache(): { status: number } {
  return { status: constants.compileCacheStatus.ALREADY_ENABLED };
}

export function getCompileCacheDir(): undefined {}

/** The loader decides when to write the cache. */
export function flushCompileCache(): void {}

Object.assign(Module, { constants, enableCompileCache, flushCompileCache, getCompileCacheDir });
