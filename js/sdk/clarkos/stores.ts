// `agent.memory` and `agent.knowledge`, over any backend.

import type { Backend, Knowledge, KnowledgeFilter, Memory, MemoryFilter } from "./types.ts";

export const DEFAULT_LIMIT = 20;
const SEARCH_LIMIT = 10;
const ALL = { limit: Infinity };

export const MEMORY_DEFAULTS = {
  type: "semantic",
  scope: "short_term",
  importance: 0.5,
  salience: 0.5,
  valence: 0,
  confidence: 1,
  sourceType: "user",
  accessCount: 0,
  unique: true,
};

export interface MemoryStore {
  store(memory: Partial<Memory> & { content: string }): Promise<Memory>;
  get(filter?: MemoryFilter): Promise<Memory[]>;
  search(filter: MemoryFilter & { query: string }): Promise<Memory[]>;
  getById(id: string): Promise<Memory | null>;
  update(id: string, changes: Partial<Memory>): Promise<Memory>;
  delete(id: string): Promise<void>;
  getStats(): Promise<{ total: number; byType: Tally; byScope: Tally; averageImportance: number }>;
}

export interface KnowledgeStore {
  add(item: { text: string; type?: string; source?: string; url?: string; author?: string }): Promise<Knowledge>;
  get(filter?: KnowledgeFilter): Promise<Knowledge[]>;
  search(filter: KnowledgeFilter & { query: string }): Promise<Knowledge[]>;
  getById(id: string): Promise<Knowledge | null>;
  getStats(): Promise<{ total: number; byType: Tally; bySource: Tally }>;
}

type Tally = Record<string, number>;

/** Counts the values. The `expected` ones are there even when none occurs. */
function tally(values: string[], expected: string[] = []): Tally {
  const counts = new Map(expected.map((value) => [value, 0]));
  for (const value of values) counts.set(value, (counts.get(value) ?? 0) + 1);
  return Object.fromEntries(counts);
}

export function acceptsMemory({ type, scope, minImportance = -Infinity, tags }: MemoryFilter, memory: Memory): boolean {
  return (
    (!type || memory.type === type) &&
    (!scope || memory.scope === scope) &&
    memory.importance >= minImportance &&
    (!tags?.length || tags.some((tag) => memory.tags.includes(tag)))
  );
}

export function acceptsKnowledge({ type, source }: KnowledgeFilter, item: Knowledge): boolean {
  return (!type || item.type === type) && (!source || item.source === source);
}

/** Whether `text` contains `query`, ignoring case and Unicode normalization form. */
export function containsQuery(text: string, query: string): boolean {
  return text.normalize().toLowerCase().includes(query.normalize().toLowerCase());
}

export function noSuchMemory(id: string): Error {
  return new Error(`Memory "${id}" not found`);
}

function requireText(value: unknown, call: string, key: string): void {
  if (typeof value !== "string") throw new TypeError(`${call} takes an object with a string \`${key}\``);
}

function unsupported(method: string): never {
  throw new Error(`this backend has no ${method}`);
}

export function createMemoryStore(backend: Backend): MemoryStore {
  return {
    async store(memory) {
      requireText(memory?.content, "memory.store", "content");
      const { content, sourceId, metadata, tags = [] } = memory;
      const given = Object.entries(memory).filter(([key, value]) => key in MEMORY_DEFAULTS && value !== undefined);
      const fields = { ...MEMORY_DEFAULTS, ...Object.fromEntries(given) };
      const createdAt = new Date().toISOString();
      return await backend.storeMemory({ content, ...fields, tags, sourceId, metadata, createdAt });
    },

    get: (filter = {}) => backend.getMemories(filter),

    async search(options) {
      requireText(options?.query, "memory.search", "query");
      const { query, limit = SEARCH_LIMIT, ...filter } = options;
      if (backend.searchMemories) return await backend.searchMemories({ ...filter, query, limit });
      const all = await backend.getMemories({ ...filter, ...ALL });
      const matches = all.filter(({ content }) => containsQuery(content, query));
      return matches.slice(0, limit).map((memory) => ({ ...memory, similarity: 1 }));
    },

    async getById(id) {
      if (backend.getMemory) return await backend.getMemory(id);
      return (await backend.getMemories(ALL)).find((memory) => memory.id === id) ?? null;
    },

    update: async (id, changes) => await (backend.updateMemory?.(id, changes) ?? unsupported("updateMemory")),
    delete: async (id) => await (backend.deleteMemory?.(id) ?? unsupported("deleteMemory")),

    async getStats() {
      const all = await backend.getMemories(ALL);
      const types = all.map(({ type }) => type);
      const scopes = all.map(({ scope }) => scope);
      return {
        total: all.length,
        byType: tally(types, ["episodic", "semantic", "procedural", "emotional", "reflection"]),
        byScope: tally(scopes, ["short_term", "working", "long_term"]),
        averageImportance: all.reduce((sum, { importance }) => sum + importance, 0) / (all.length || 1),
      };
    },
  };
}

export function createKnowledgeStore(backend: Backend): KnowledgeStore {
  return {
    async add(item) {
      requireText(item?.text, "knowledge.add", "text");
      const { text, type = "note", source = "user", url, author } = item;
      return await backend.addKnowledge({ ts: new Date().toISOString(), source, type, textExcerpt: text, url, author });
    },

    get: (filter = {}) => backend.getKnowledge(filter),

    async search(options) {
      requireText(options?.query, "knowledge.search", "query");
      const { query, limit = SEARCH_LIMIT, ...filter } = options;
      const all = await backend.getKnowledge({ ...filter, ...ALL });
      return all.filter(({ textExcerpt }) => containsQuery(textExcerpt, query)).slice(0, limit);
    },

    getById: async (id) => (await backend.getKnowledge(ALL)).find((item) => item.id === id) ?? null,

    async getStats() {
      const all = await backend.getKnowledge(ALL);
      const [byType, bySource] = [tally(all.map(({ type }) => type)), tally(all.map(({ source }) => source))];
      return { total: all.length, byType, bySource };
    },
  };
}
