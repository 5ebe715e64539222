// `host.storage`, on the plugin's state. Plugins expect back what they stored, so the values that
// JSON lacks are kept as `{"$type", "value"}`.

import { Buffer } from "node:buffer";
import { state } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import type { PluginHost } from "../../sdk/allternit/types.ts";

interface Codec {
  matches(value: unknown): boolean;
  pack(value: never): unknown;
  unpack(packed: never): unknown;
}

const base64 = (bytes: Uint8Array): string => Buffer.from(bytes).toString("base64");

/** The first that matches applies. */
const CODECS: Record<string, Codec> = {
  Date: {
    matches: (value) => value instanceof Date,
    pack: (date: Date) => date.toJSON(),
    unpack: (time: string | null) => new Date(time ?? Number.NaN),
  },
  Buffer: { matches: Buffer.isBuffer, pack: base64, unpack: (text: string) => Buffer.from(text, "base64") },
  Uint8Array: {
    matches: (value) => value instanceof Uint8Array,
    pack: base64,
    unpack: (text: string) => new Uint8Array(Buffer.from(text, "base64")),
  },
  BigInt: { matches: (value) => typeof value === "bigint", pack: String, unpack: BigInt },
  Map: { matches: (value) => value instanceof Map, pack: Array.from, unpack: (entries: []) => new Map(entries) },
  Set: { matches: (value) => value instanceof Set, pack: Array.from, unpack: (items: []) => new Set(items) },
  Object: { matches: (value) => isObject(value) && "$type" in value, pack: Object.entries, unpack: Object.fromEntries },
};
const NAMED_CODECS = Object.entries(CODECS);

function pack(value: unknown): unknown {
  const text = JSON.stringify(value, function (this: Record<string, unknown>, key, converted: unknown) {
    const [$type, codec] = NAMED_CODECS.find(([, codec]) => codec.matches(this[key])) ?? [];
    return codec ? { $type, value: codec.pack(this[key] as never) } : converted;
  });
  return JSON.parse(text ?? "null");
}

function unpack(packed: unknown): unknown {
  return JSON.parse(JSON.stringify(packed), (_, value: unknown) =>
    isObject(value) && Object.hasOwn(CODECS, String(value.$type))
      ? CODECS[String(value.$type)]?.unpack(value.value as never)
      : value,
  );
}

export const storage: PluginHost["storage"] = {
  isPersistent: true,
  get: async (key) => (state.has(String(key)) ? unpack(state.get(String(key))) : undefined),
  set: async (key, value) => await (value === undefined ? state.delete(key) : state.set(key, pack(value))),
  delete: (key) => state.delete(key),
  keys: async () => state.keys(),

  async clear() {
    for (const key of state.keys()) await state.delete(key);
  },
};
