// The rows of a bundle patch or a `cordis.yml`: which module each names, and with what config.

import { fileURLToPath } from "node:url";
import { type Context, Inject, type Plugin } from "@deepseek-ai/cordis";
import { dshHomePath } from "@deepseek-ai/dsh-home-paths";
import { choose, type Exports, type Importer } from "../../runtime/dialect.ts";
import { CellError, messageOf } from "../../runtime/errors.ts";
import { isPackageDownloaded, prepare } from "../../runtime/lifecycle.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { config, log } from "../../runtime/services.ts";
import { isObject, type Json } from "../../runtime/values.ts";
import { ReadMonitor } from "./read-monitor.ts";

/** A row as `src/manifest/dsh/` passes it on. A `!!js` scalar is `{__jsExpr: source}`. */
interface Row {
  /** The module. Without it, the plugin's entry. */
  url?: string;
  config?: Json;
  /** The row runs only if each is false: its own `disabled`, and those of its groups. */
  disabled?: Json[];
  inject?: Inject;
}

export interface Entry extends Row {
  plugin: Plugin;
  /** Whether this is the plugin's entry, which takes the operator's settings. */
  isOwn: boolean;
}

export function entryOf(exports: Exports, setup: Setup, row: Row = {}): Entry {
  const url = row.url ?? setup.entry;
  const plugin = [exports.default, exports, exports.plugin].find(
    (value) => typeof value === "function" || (isObject(value) && typeof value.apply === "function"),
  );
  if (plugin !== undefined) return { ...row, plugin: plugin as Plugin, isOwn: url === setup.entry };
  const names = Object.keys(exports).join(", ") || "nothing";
  throw new CellError(
    "load_failed",
    `${url.startsWith("file:") ? fileURLToPath(url) : url} is not a Cordis plugin: it exports ${names}`,
    { help: "export `apply(ctx, config)`, or a function or class as the default" },
  );
}

/** Whether `url` is `npm:NAME@RANGE`, for a package that could not be downloaded. */
function isAbsentPackage(url: string): boolean {
  const name = /^npm:(@?[^@]+)@/.exec(url)?.[1];
  return name !== undefined && !isPackageDownloaded(name);
}

/** A row whose package is absent is skipped. A row whose code fails to load fails the bundle, as it may be a guard. */
export async function loadRows(setup: Setup, load: Importer): Promise<Entry[]> {
  const { rows = [{}], warnings = [] } = (setup.extra ?? {}) as { rows?: Row[]; warnings?: string[] };
  for (const warning of warnings) log.warn(warning);
  // Loading a row prepares it, but only the first may download as it does.
  const urls = rows.flatMap(({ url }) => url ?? []);
  if (rows.length > 1) await prepare(setup.entry, urls);
  const entries: Entry[] = [];
  for (const row of rows) {
    const { url = setup.entry } = row;
    try {
      const exports = await load(url);
      entries.push(entryOf(url === setup.entry ? choose(exports, setup) : exports, setup, row));
    } catch (thrown) {
      if (!isAbsentPackage(url) || rows.length === 1) throw thrown;
      log.warn(`the bundle runs without ${url}: ${messageOf(thrown)}`);
    }
  }
  return entries;
}

function evaluate(value: unknown, ctx: Context): unknown {
  if (Array.isArray(value)) return value.map((item) => evaluate(item, ctx));
  if (!isObject(value)) return value;
  if (typeof value.__jsExpr !== "string") {
    return Object.fromEntries(Object.entries(value).map(([key, item]) => [key, evaluate(item, ctx)]));
  }
  try {
    return new Function("ctx", "dshHomePath", `with (ctx) return (${value.__jsExpr}\n)`)(ctx, dshHomePath);
  } catch (thrown) {
    throw new CellError("load_failed", `\`!!js ${value.__jsExpr}\` failed: ${messageOf(thrown)}`);
  }
}

export function isEnabled(entry: Entry, ctx: Context): boolean {
  return !entry.disabled?.some((disabled) => evaluate(disabled, ctx));
}

/** The row's config, under the operator's settings. Its paths are registered with `ReadMonitor`. */
export function configOf(entry: Entry, ctx: Context): unknown {
  const written = evaluate(entry.config ?? {}, ctx);
  const merged =
    entry.isOwn && isObject(written) && !Array.isArray(written) ? { ...written, ...config.all() } : written;
  ReadMonitor.addConfig(merged);
  return merged;
}

/** The plugin, waiting also for the services that its row names. */
export function pluginOf({ plugin, inject }: Entry): Plugin {
  if (inject === undefined) return plugin;
  return {
    name: plugin.name,
    Config: plugin.Config,
    inject: Inject.resolve(inject, Inject.resolve(plugin.inject)),
    apply: typeof plugin === "function" ? plugin : plugin.apply,
  } as Plugin;
}
