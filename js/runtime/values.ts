// Turns a plugin's values into JSON for the wire, and back.
//
// Long strings travel beside the JSON, so neither side escapes or scans them. In the JSON each
// is a NUL followed by its index; a string that really starts with NUL travels beside it too.

import { Buffer } from "node:buffer";

export type Json = null | boolean | number | string | Json[] | { [key: string]: Json };
export type JsonObject = { [key: string]: Json };

/** Strings at least this long travel beside the JSON. */
const LONG_TEXT = 16 * 1024;
const MARK = "\0";

// Taken before any plugin code can replace them.
const { parse, stringify } = JSON;
const { getPrototypeOf, keys } = Object;
const { isArray } = Array;

let maxDepth = 100;

export function limitDepth(depth: number): void {
  maxDepth = depth;
}

export function isObject(value: unknown): value is Record<string, unknown> {
  return typeof value === "object" && value !== null && !isArray(value);
}

/** A value that JSON cannot carry. It collects its path while the stack unwinds. */
class Unsendable {
  readonly path: (string | number)[] = [];
  readonly parents: unknown[] = [];
  constructor(readonly reason: string) {}

  toError(): TypeError {
    const path = this.path.toReversed();
    const parents = this.parents.toReversed();
    // A result travels under this key, which its author did not write.
    if (path[0] === "value") for (const list of [path, parents]) list.shift();
    const repeat = parents.findIndex((parent, i) => parents.indexOf(parent) < i);
    const spell = (length: number): string =>
      `$${path
        .slice(0, length)
        .map((key) => (typeof key === "number" ? `[${key}]` : `.${key}`))
        .join("")}`;
    return new TypeError(
      repeat < 0
        ? `the value at ${spell(path.length)} ${this.reason}`
        : `the value has a cycle: ${spell(repeat)} refers back to ${spell(parents.indexOf(parents[repeat]))}`,
    );
  }
}

function within(thrown: unknown, parent: unknown, key: string | number): Unsendable {
  const cause = thrown instanceof Error ? thrown.message : "it threw";
  const failure = thrown instanceof Unsendable ? thrown : new Unsendable(`could not be read: ${cause}`);
  failure.path.push(key);
  failure.parents.push(parent);
  return failure;
}

/** Gives a value that `JSON.stringify` renders rightly, sharing every part that already is one. */
function plain(value: unknown, depth: number, texts: string[] | undefined): unknown {
  switch (typeof value) {
    case "string":
      return plainString(value, texts);
    case "bigint":
      return value.toString();
    case "undefined":
    case "function":
    case "symbol":
      return null;
    case "object":
      if (value === null) return null;
      if (depth >= maxDepth) throw new Unsendable(`is nested more than ${maxDepth} levels deep (--max-nesting)`);
      if (isArray(value)) return plainArray(value, depth, texts);
      return getPrototypeOf(value) === Object.prototype
        ? plainObject(value as Record<string, unknown>, depth, texts)
        : plainInstance(value, depth, texts);
    default:
      return value;
  }
}

function plainString(value: string, texts: string[] | undefined): string {
  if (texts === undefined || (value.length < LONG_TEXT && value.charCodeAt(0) !== 0)) return value;
  return MARK + (texts.push(value) - 1);
}

function plainArray(items: unknown[], depth: number, texts: string[] | undefined): unknown[] {
  let copy: unknown[] | undefined;
  let i = 0;
  try {
    for (; i < items.length; i++) {
      const item = items[i];
      if (typeof item === "number") continue;
      const converted = plain(item, depth + 1, texts);
      if (converted !== item) {
        copy ??= Array.from(items);
        copy[i] = converted;
      }
    }
  } catch (thrown) {
    throw within(thrown, items, i);
  }
  return copy ?? items;
}

function plainObject(object: Record<string, unknown>, depth: number, texts: string[] | undefined): unknown {
  if (typeof object.toJSON === "function") return plain(object.toJSON(), depth + 1, texts);
  let copy: Record<string, unknown> | undefined;
  let key = "";
  try {
    for (key in object) {
      const item = object[key];
      const converted = typeof item === "number" ? item : plain(item, depth + 1, texts);
      if (converted === item) continue;
      copy ??= shallowCopy(object);
      // As in JSON, a property that is undefined, a function or a symbol is left out.
      copy[key] = converted === null && typeof item !== "object" ? undefined : converted;
    }
  } catch (thrown) {
    throw within(thrown, object, key);
  }
  return copy ?? object;
}

/** Without a prototype, so that a key named `__proto__` stays a key. */
function shallowCopy(object: Record<string, unknown>): Record<string, unknown> {
  const copy: Record<string, unknown> = Object.create(null);
  for (const key of keys(object)) {
    try {
      copy[key] = object[key];
    } catch {
      // The walk reads this key too, and reports it with its path.
    }
  }
  return copy;
}

function plainInstance(value: object, depth: number, texts: string[] | undefined): unknown {
  if (ArrayBuffer.isView(value)) {
    return plainString(Buffer.from(value.buffer, value.byteOffset, value.byteLength).toString("base64"), texts);
  }
  if (value instanceof ArrayBuffer) return plainInstance(new Uint8Array(value), depth, texts);
  if (value instanceof RegExp) return plainString(String(value), texts);
  if (value instanceof String || value instanceof Number || value instanceof Boolean) {
    return plain(value.valueOf(), depth, texts);
  }
  let standIn = value;
  if (value instanceof Set) standIn = [...value];
  else if (value instanceof Map) standIn = Object.fromEntries([...value].map(([key, item]) => [String(key), item]));
  else if (value instanceof Error) standIn = { ...value, name: value.name, message: value.message };
  try {
    return isArray(standIn)
      ? plainArray(standIn, depth, texts)
      : plainObject(standIn as Record<string, unknown>, depth, texts);
  } catch (thrown) {
    // A cycle is found by identity, and a stand-in is new each time.
    if (thrown instanceof Unsendable && thrown.parents.at(-1) === standIn) thrown.parents.splice(-1, 1, value);
    throw thrown;
  }
}

/** `JSON.stringify` escapes a surrogate only if it is alone, and Rust's strings cannot hold one. */
function withoutLoneSurrogates(json: string): string {
  if (!json.includes("\\ud")) return json;
  return json.replace(/\\(?:\\|ud[0-9a-f]{3})/g, (found) => (found.length === 2 ? found : "\ufffd"));
}

/** The JSON text of any value. Long strings go into `texts` instead, where that is given. */
export function encode(value: unknown, texts?: string[]): string {
  try {
    return withoutLoneSurrogates(stringify(plain(value, 0, texts)));
  } catch (thrown) {
    throw thrown instanceof Unsendable ? thrown.toError() : thrown;
  }
}

/** The value as the host would receive it. */
export function toJson(value: unknown): Json {
  return parse(encode(value));
}

export function decode(json: string, texts: string[] | undefined): Json {
  const value: Json = parse(json);
  return texts === undefined ? value : restore(value, texts);
}

function restore(value: Json, texts: string[]): Json {
  if (typeof value === "string") return value.charCodeAt(0) === 0 ? (texts[Number(value.slice(1))] ?? "") : value;
  if (typeof value === "object" && value !== null) {
    const members = value as JsonObject;
    for (const key of keys(members)) {
      const member = members[key] as Json;
      const restored = restore(member, texts);
      if (restored !== member) members[key] = restored;
    }
  }
  return value;
}
