// What the SDKs' `loadPlugin` functions share. A module that they load runs in the caller's cell.

import { existsSync } from "node:fs";
import { createRequire } from "node:module";
import { isAbsolute, resolve } from "node:path";
import { pathToFileURL } from "node:url";
import type { Exports } from "../runtime/dialect.ts";
import { isObject } from "../runtime/values.ts";

/** The URL of a path or a package, as seen from the calling file or else the working directory. */
export function locate(specifier: string | URL): URL {
  if (typeof specifier !== "string" || URL.canParse(specifier)) return new URL(specifier);
  if (isAbsolute(specifier)) return pathToFileURL(specifier);
  const caller = new Error().stack?.match(/(file:\/\/.*?):\d+:\d+\)?$/m)?.[1] ?? pathToFileURL("index.js");
  if (!specifier.startsWith(".")) return pathToFileURL(createRequire(caller).resolve(specifier));
  const beside = new URL(specifier, caller);
  return !existsSync(beside) && existsSync(specifier) ? pathToFileURL(resolve(specifier)) : beside;
}

/** The first of `default`, `plugin` and the module itself. */
export function mainExport(exports: Exports): unknown {
  const commonJs = exports["module.exports"];
  return isObject(commonJs) ? mainExport(commonJs) : (exports.default ?? exports.plugin ?? exports);
}
