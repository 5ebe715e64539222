// `loadSemantic` and `saveSemantic`, on the host's memory service.
//
// In TIMPS a plugin loads every fact, edits the list and saves it whole. Here the memory is shared, so a save applies
// only the differences between its list and the snapshot that the list was derived from.

import { AsyncLocalStorage } from "node:async_hooks";
import type { MemoryEntry } from "../../runtime/protocol.ts";
import { encode } from "../../runtime/values.ts";
import { request } from "../../runtime/wire.ts";
import type { SemanticEntry } from "../../sdk/timps/types.ts";
import { scanEntries, toIsoTime, toStrings } from "../memory.ts";

/** A fact's id is its key after this prefix, so that saving a key again replaces the fact. */
const ID_PREFIX = "key:";
/** An entry that another dialect wrote has no key. It gets its id after this prefix. */
const KEY_PREFIX = "id:";

interface StoredFact {
  id: string;
  value: string;
  /** The whole fact, for detecting changes. */
  json: string;
}

/** The facts of one load by key, as updated by the saves that were derived from it. */
type Snapshot = Map<string, StoredFact>;

/** The snapshot of each loaded list and fact. */
const snapshots = new WeakMap<object, Snapshot>();
/** Holds the latest snapshot of the current call. */
const callScope = new AsyncLocalStorage<{ snapshot?: Snapshot }>();
/** Holds the latest snapshot from outside any call, which a plugin may have cached in `setup`. */
const setupScope: { snapshot?: Snapshot } = {};

/** Runs a tool, command or hook, so that its saves are not compared with what another call loaded. */
export function runInMemoryScope<T>(handler: () => T): T {
  return callScope.run({}, handler);
}

function toFact({ id, text, tags, importance, metadata, created_at }: MemoryEntry): SemanticEntry {
  return {
    key: id.startsWith(ID_PREFIX) ? id.slice(ID_PREFIX.length) : KEY_PREFIX + id,
    value: text,
    type: String(metadata.kind ?? "fact"),
    tags,
    importance,
    lastAccessed: String(metadata.lastAccessed ?? created_at),
  };
}

function toStoredFact(entry: MemoryEntry): StoredFact {
  return { id: entry.id, value: entry.text, json: encode(toFact(entry)) };
}

export async function loadFacts(): Promise<SemanticEntry[]> {
  const entries = (await scanEntries({ types: ["semantic"] }, Infinity)).reverse();
  const snapshot: Snapshot = new Map();
  const facts = entries.map((entry) => {
    const fact = toFact(entry);
    snapshot.set(fact.key, toStoredFact(entry));
    snapshots.set(fact, snapshot);
    return fact;
  });
  snapshots.set(facts, snapshot);
  (callScope.getStore() ?? setupScope).snapshot = snapshot;
  return facts;
}

/** Returns the snapshot that `facts` was derived from. A list of only new or changed objects has none. */
function findSnapshot(facts: SemanticEntry[]): Snapshot | undefined {
  const loaded = [facts, ...facts].find((item) => snapshots.has(item));
  if (loaded) return snapshots.get(loaded);
  const latest = callScope.getStore()?.snapshot ?? setupScope.snapshot;
  const hasCopy = facts.some(({ key, value }) => latest?.has(key) && latest.get(key)?.value === value);
  return hasCopy || facts.length === 0 ? latest : undefined;
}

/** A replaced entry keeps its creation time, and so its position in a concurrent scan. */
async function putFact({ key, value, type, tags, importance, lastAccessed }: SemanticEntry): Promise<MemoryEntry> {
  const foreign = key.startsWith(KEY_PREFIX) ? await request("memory.get", { id: key.slice(KEY_PREFIX.length) }) : null;
  const existing = foreign ?? (await request("memory.get", { id: ID_PREFIX + key }));
  return await request("memory.put", {
    id: ID_PREFIX + key,
    ...existing,
    type: "semantic",
    text: typeof value === "string" ? value : encode(value),
    importance: importance ?? 0.5,
    tags: toStrings(tags),
    metadata: { ...existing?.metadata, kind: type || "fact", lastAccessed: toIsoTime(lastAccessed) },
  });
}

/** A fact whose value another writer has replaced is not the one that the plugin deleted. */
async function deleteFact({ id, value }: StoredFact): Promise<void> {
  if ((await request("memory.get", { id }))?.text === value) await request("memory.delete", { id });
}

export async function saveFacts(facts: SemanticEntry[]): Promise<void> {
  if (!Array.isArray(facts) || facts.some((fact) => typeof fact?.key !== "string")) {
    throw new TypeError("saveSemantic takes a project path and a list of entries, each with a string `key`");
  }
  const snapshot = findSnapshot(facts);
  const factsByKey = new Map(facts.map((fact) => [fact.key, fact]));
  const omitted = [...(snapshot ?? [])].filter(([key]) => !factsByKey.has(key));
  for (const [key, fact] of factsByKey) {
    if (snapshot?.get(key)?.json === encode(fact)) continue;
    const entry = await putFact(fact);
    if (snapshot) snapshots.set(fact, snapshot.set(key, toStoredFact(entry)));
  }
  for (const [key, stored] of omitted) {
    await deleteFact(stored);
    snapshot?.delete(key);
  }
}
