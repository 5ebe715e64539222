// What a manifest asks of the host, and the functions that it offers.

import { CellError } from "../../runtime/errors.ts";
import type { Declared } from "../../runtime/protocol.ts";
import { log } from "../../runtime/services.ts";
import { isObject, type JsonObject } from "../../runtime/values.ts";
import type { PluginFunction, PluginManifest } from "../../sdk/allternit/types.ts";
import { host } from "./host.ts";

const REQUIREMENTS = ["llm", "tools", "ui", "storage"];

function listAt<T>(path: string, list: T[] | undefined): T[] {
  if (list === undefined || Array.isArray(list)) return list ?? [];
  throw new CellError("load_failed", `the manifest's ${path} must be an array: got ${Deno.inspect(list)}`);
}

export function declare({ id, name, version, description, requires, config, defaults }: PluginManifest): Declared {
  const fields = Object.entries(config?.properties ?? {}).map(([key, field]) => [key, field?.default]);
  const usesTools = listAt("requires.tools", requires?.tools).length > 0;
  return {
    name: id ?? name,
    version,
    description,
    permissions: [...(requires?.llm ? ["llm"] : []), ...(usesTools ? ["tools"] : [])],
    settings: { ...Object.fromEntries(fields), ...defaults } as JsonObject,
  };
}

/** Allternit does not enforce `requires`, and published plugins run without what they list there. */
export function warnOfUnmet({ requires = {} }: PluginManifest): void {
  for (const key of Object.keys(requires ?? {})) {
    if (!REQUIREMENTS.includes(key))
      log.warn(`requires.${key} is unknown: the known ones are ${REQUIREMENTS.join(", ")}`);
  }
  for (const entry of requires?.tools ?? []) {
    const { tool, id = tool, required = true } = typeof entry === "string" ? { tool: entry } : entry;
    if (required && !host.tools.has(String(id))) {
      log.warn(`it requires the tool "${id}", which no plugin that it may call offers`);
    }
  }
}

/** A `file` parameter is a path, and a `select` one of its options. */
function toJsonSchema(schema: unknown): unknown {
  if (!isObject(schema)) return schema;
  const { type, properties, items, options } = schema;
  return {
    ...schema,
    type: type === "file" || type === "select" ? "string" : type,
    ...(type === "select" && Array.isArray(options) && { enum: options }),
    items: toJsonSchema(items),
    properties: isObject(properties)
      ? Object.fromEntries(Object.entries(properties).map(([name, property]) => [name, toJsonSchema(property)]))
      : undefined,
  };
}

/** A manifest that lists none offers `execute`, which is what Allternit's own adapters call. */
export function functionsOf({ provides, description }: PluginManifest): PluginFunction[] {
  const listed = listAt("provides.functions", provides?.functions);
  const functions: PluginFunction[] = listed.length > 0 ? listed : [{ name: "execute", description }];
  return functions.map((spec) => ({
    ...spec,
    parameters: toJsonSchema({ type: "object", ...spec?.parameters }) as JsonObject,
  }));
}
