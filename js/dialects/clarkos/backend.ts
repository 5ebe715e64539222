// `agent.backend`, on the host's memory service and its agent's state.

import type { MemoryEntry, MemoryQuery } from "../../runtime/protocol.ts";
import { type JsonObject, toJson } from "../../runtime/values.ts";
import { request } from "../../runtime/wire.ts";
import {
  acceptsKnowledge,
  acceptsMemory,
  containsQuery,
  DEFAULT_LIMIT,
  MEMORY_DEFAULTS,
  noSuchMemory,
} from "../../sdk/clarkos/stores.ts";
import type { Backend, Knowledge, Log, Memory, MemoryFilter } from "../../sdk/clarkos/types.ts";
import { scanEntries, toIsoTime, toStrings } from "../memory.ts";

/** Knowledge shares the store with memories, as entries of this type. */
const KNOWLEDGE = "knowledge";

/** The fields that only ClarkOS has are in the entry's metadata, under `clarkos`. */
function toMemory({ id, text, type, importance, tags, created_at, score, metadata }: MemoryEntry): Memory {
  const { clarkos, ...rest } = metadata;
  return {
    ...MEMORY_DEFAULTS,
    ...(clarkos as JsonObject | undefined),
    id,
    content: text,
    type,
    importance,
    tags,
    createdAt: toIsoTime(created_at),
    metadata: rest,
    ...(typeof score === "number" && { similarity: score }),
  };
}

async function putMemory(memory: Omit<Memory, "id"> & { id?: string }): Promise<Memory> {
  const { id, content, type, importance, tags, createdAt, metadata, similarity: _, ...clarkos } = memory;
  const entry = { id, text: content, type, importance, tags: toStrings(tags), created_at: toIsoTime(createdAt) };
  return toMemory(await request("memory.put", { ...entry, metadata: toJson({ ...metadata, clarkos }) as JsonObject }));
}

async function findMemories(
  query: MemoryQuery,
  { limit = DEFAULT_LIMIT, ...filter }: MemoryFilter,
  matchesText: (text: string) => boolean = () => true,
): Promise<Memory[]> {
  const narrowed = { ...query, types: filter.type ? [filter.type] : undefined, tags: filter.tags };
  const predicate = (entry: MemoryEntry): boolean =>
    entry.type !== KNOWLEDGE && matchesText(entry.text) && acceptsMemory(filter, toMemory(entry));
  return (await scanEntries(narrowed, limit, predicate)).map(toMemory);
}

async function getMemory(id: string): Promise<Memory | null> {
  const entry = await request("memory.get", { id: String(id) });
  return entry === null || entry.type === KNOWLEDGE ? null : toMemory(entry);
}

function toKnowledge({ id, text, created_at, metadata }: MemoryEntry): Knowledge {
  return { type: "note", source: "user", ...metadata, id, ts: toIsoTime(created_at), textExcerpt: text };
}

export const backend: Backend = {
  getState: async () => (await request("agent.state", null)).state,

  async getLogs({ limit = 10 } = {}) {
    return (await request("agent.state", null)).recentLogs.slice(0, limit) as unknown as Log[];
  },

  getMemory,
  getMemories: (filter = {}) => findMemories({ order: "important" }, filter),
  storeMemory: (memory) => putMemory({ ...memory, id: undefined }),

  /** The most important memories that contain `query`, or if there is none, those that best match its words. */
  async searchMemories({ query, ...filter }) {
    const exact = await findMemories({ order: "important" }, filter, (text) => containsQuery(text, query));
    if (exact.length > 0 || query.trim() === "") return exact.map((memory) => ({ ...memory, similarity: 1 }));
    return await findMemories({ text: query }, filter);
  },

  async updateMemory(id, changes) {
    const memory = await getMemory(id);
    if (memory === null) throw noSuchMemory(id);
    return await putMemory({ ...memory, ...changes, id });
  },

  async deleteMemory(id) {
    await request("memory.delete", { id: String(id) });
  },

  async getKnowledge({ limit = DEFAULT_LIMIT, ...filter } = {}) {
    const entries = await scanEntries({ types: [KNOWLEDGE] }, limit, (entry) =>
      acceptsKnowledge(filter, toKnowledge(entry)),
    );
    return entries.map(toKnowledge);
  },

  async addKnowledge({ textExcerpt, ts, ...metadata }) {
    const entry = { type: KNOWLEDGE, text: textExcerpt, created_at: toIsoTime(ts), metadata };
    return toKnowledge(await request("memory.put", entry));
  },
};
