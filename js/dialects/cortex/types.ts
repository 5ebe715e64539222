// The shapes that CortexPrism's guide documents and its published plugins use.

import type { LlmRequest, MemoryEntry } from "../../runtime/protocol.ts";
import type { Sandbox } from "../../runtime/sandbox.ts";
import type { log } from "../../runtime/services.ts";
import type { Json, JsonObject } from "../../runtime/values.ts";

export interface Param {
  name: string;
  type?: string;
  description?: string;
  required?: boolean;
  enum?: unknown[];
  options?: unknown[];
  default?: unknown;
  defaultValue?: unknown;
}

export interface ToolResult {
  success?: boolean;
  output?: unknown;
  error?: unknown;
}

export interface Tool {
  definition: { name: string; description?: string; params?: Param[] };
  execute(args: Json, ctx: Context): ToolResult | Promise<ToolResult>;
}

export type Capability = (input: Json, ctx: Context) => unknown;

export interface Definition {
  name?: string;
  version?: string;
  description?: string;
  capabilities?: Record<string, unknown>;
  permissions?: unknown;
  dependencies?: Record<string, string>;
}

export interface MemoryFilter {
  type?: string;
  limit?: number;
}

export interface Settings {
  /** With no key, all of them. */
  get(key?: string): Json;
  getAll(): JsonObject;
  set(key: string, value: unknown): Promise<void>;
  [key: string]: unknown;
}

/** The guide's CapabilityContext and PluginContext, and the host's ToolContext, in one. */
export interface Context {
  pluginId: string;
  pluginDir: string;
  dataDir: string;
  workingDir: string;
  workspaceDir: string;
  sessionId: string;
  agentId: string;
  sandbox: Sandbox;
  log: typeof log;
  logger: typeof log;
  memory: {
    search(query: string, filter?: MemoryFilter): Promise<MemoryEntry[]>;
    recent(filter?: MemoryFilter): Promise<MemoryEntry[]>;
    get(id: string): Promise<MemoryEntry | null>;
  };
  config: Settings;
  state: {
    get(key: string): Json;
    set(key: string, value: unknown): Promise<void>;
    delete(key: string): Promise<void>;
    list(): JsonObject;
  };
  host: { registerTool(tool: Tool): void; unregisterTool(name: string): void };
  abortSignal: AbortSignal;
  onProgress(update: unknown): void;
}

export interface Provider {
  defaultModel?: string;
  complete(
    options: ProviderOptions,
  ): Promise<{ content: string; model?: string; tokensIn?: number; tokensOut?: number }>;
  stream?(options: ProviderOptions): AsyncIterable<{ delta?: string; tokensIn?: number; tokensOut?: number }>;
}

export type ProviderOptions = Omit<LlmRequest, "system"> & { systemPrompt?: string; signal: AbortSignal };
