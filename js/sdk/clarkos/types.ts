// The ClarkOS plugin contract.

import type { AgentState } from "../../runtime/protocol.ts";
import type { Agent } from "./agent.ts";

export type { AgentState };

export type ActionHandler = (params: Record<string, unknown>, agent: Agent) => Promise<unknown>;

export interface PluginMeta {
  name: string;
  version: string;
  description?: string;
  dependencies?: string[];
}

export interface Plugin extends PluginMeta {
  init?(agent: Agent): void | Promise<void>;
  cleanup?(agent: Agent): void | Promise<void>;
  onTick?(context: TickContext): void | Promise<void>;
  actions?: Record<string, ActionHandler>;
}

export interface Memory {
  id: string;
  content: string;
  /** `episodic`, `semantic`, `procedural`, `emotional` or `reflection`. */
  type: string;
  /** `short_term`, `working` or `long_term`. */
  scope: string;
  importance: number;
  salience: number;
  valence: number;
  confidence: number;
  tags: string[];
  sourceType: string;
  sourceId?: string;
  createdAt: string;
  accessedAt?: string;
  accessCount: number;
  unique: boolean;
  metadata?: Record<string, unknown>;
  /** In search results: 1 for a memory that contains the query. */
  similarity?: number;
}

export interface Knowledge {
  id: string;
  ts: string;
  source: string;
  type: string;
  textExcerpt: string;
  url?: string;
  author?: string;
}

export interface Log extends Pick<AgentState, "mood" | "routine" | "volatility"> {
  id: string;
  ts: string;
  summary: string;
  detail: string;
  artifacts: unknown[];
}

export interface TickContext {
  /** As the last tick left it. */
  state: AgentState;
  memories: Memory[];
  knowledge: Knowledge[];
  recentLogs: Log[];
  readonly agent: Agent;
}

export interface TickResult {
  success: boolean;
  state: AgentState;
  summary?: string;
  error?: string;
}

export interface MemoryFilter {
  limit?: number;
  type?: string;
  scope?: string;
  minImportance?: number;
  /** Only memories with one of these. */
  tags?: string[];
}

export interface KnowledgeFilter {
  limit?: number;
  type?: string;
  source?: string;
}

/** Where an agent keeps things. Lists hold 20 items unless a limit is given. */
export interface Backend {
  getState(): Promise<AgentState>;
  /** The newest first. */
  getLogs(options?: { limit?: number }): Promise<Log[]>;
  /** The most important first. */
  getMemories(filter?: MemoryFilter): Promise<Memory[]>;
  storeMemory(memory: Omit<Memory, "id">): Promise<Memory>;
  /** The newest first. */
  getKnowledge(filter?: KnowledgeFilter): Promise<Knowledge[]>;
  addKnowledge(knowledge: Omit<Knowledge, "id">): Promise<Knowledge>;
  commitTick?(state: AgentState): Promise<void>;
  searchMemories?(filter: MemoryFilter & { query: string }): Promise<Memory[]>;
  getMemory?(id: string): Promise<Memory | null>;
  updateMemory?(id: string, changes: Partial<Memory>): Promise<Memory>;
  deleteMemory?(id: string): Promise<void>;
}
