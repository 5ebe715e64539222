// The backends that an author can give to an `Agent` of their own.

import { CellError } from "../../runtime/errors.ts";
import { acceptsKnowledge, acceptsMemory, DEFAULT_LIMIT, noSuchMemory } from "./stores.ts";
import type { AgentState, Backend, Knowledge, KnowledgeFilter, Log, Memory, MemoryFilter } from "./types.ts";

class Contents {
  state: AgentState = {
    mood: "neutral",
    health: 100,
    routine: "day",
    volatility: 0.05,
    counters: { ticks: 0, feeds: 0 },
    lastTick: null,
    cryo: false,
  };
  readonly memories = new Map<string, Memory>();
  readonly knowledge: Knowledge[] = [];
  readonly logs: Log[] = [];
  #issued = 0;

  identify<T>(item: T): T & { id: string } {
    return { ...item, id: `mem_${++this.#issued}` };
  }
}

/** Keeps everything in this cell, apart from the host's memory, until the cell ends. */
export class MemoryBackend implements Backend {
  #contents = new Contents();

  reset(): void {
    this.#contents = new Contents();
  }

  async getState(): Promise<AgentState> {
    return structuredClone(this.#contents.state);
  }

  async commitTick(state: AgentState): Promise<void> {
    const { mood, routine, volatility, counters } = state;
    const entry = { ts: new Date().toISOString(), summary: `Tick ${counters.ticks}`, detail: "", artifacts: [] };
    this.#contents.state = structuredClone(state);
    this.#contents.logs.push(this.#contents.identify({ ...entry, mood, routine, volatility }));
  }

  async getLogs({ limit = 10 }: { limit?: number } = {}): Promise<Log[]> {
    return this.#contents.logs.toReversed().slice(0, limit);
  }

  async getMemories({ limit = DEFAULT_LIMIT, ...filter }: MemoryFilter = {}): Promise<Memory[]> {
    return [...this.#contents.memories.values()]
      .filter((memory) => acceptsMemory(filter, memory))
      .sort((a, b) => b.importance - a.importance)
      .slice(0, limit);
  }

  async getMemory(id: string): Promise<Memory | null> {
    return this.#contents.memories.get(id) ?? null;
  }

  async storeMemory(fields: Omit<Memory, "id">): Promise<Memory> {
    const memory = this.#contents.identify(fields);
    this.#contents.memories.set(memory.id, memory);
    return memory;
  }

  async updateMemory(id: string, changes: Partial<Memory>): Promise<Memory> {
    const memory = this.#contents.memories.get(id);
    if (memory === undefined) throw noSuchMemory(id);
    return Object.assign(memory, changes, { id });
  }

  async deleteMemory(id: string): Promise<void> {
    this.#contents.memories.delete(id);
  }

  async getKnowledge({ limit = DEFAULT_LIMIT, ...filter }: KnowledgeFilter = {}): Promise<Knowledge[]> {
    return this.#contents.knowledge
      .filter((item) => acceptsKnowledge(filter, item))
      .reverse()
      .slice(0, limit);
  }

  async addKnowledge(fields: Omit<Knowledge, "id">): Promise<Knowledge> {
    const item = this.#contents.identify(fields);
    this.#contents.knowledge.push(item);
    return item;
  }
}

export function createMemoryBackend(): MemoryBackend {
  return new MemoryBackend();
}

export class ConvexBackend {
  constructor() {
    throw new CellError("unavailable", "ConvexBackend is not built in", {
      help: "use the `agent` that the host passes to the plugin, or a MemoryBackend",
    });
  }
}
