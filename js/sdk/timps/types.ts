// The TIMPS plugin contract.

export type Permission =
  "network" | "memory:read" | "memory:write" | "fs:read" | "fs:write" | "env:read" | "process:spawn";

export type HookName = "before:run" | "after:run" | "before:tool" | "after:tool" | "on:error" | "on:session:end";

export interface SemanticEntry {
  key: string;
  value: string;
  type: string;
  tags: string[];
  importance: number;
  lastAccessed: string;
}

export interface EpisodicEntry {
  ts: string;
  summary: string;
  outcome: "success" | "failure" | "partial";
  tags: string[];
  toolsUsed: string[];
  filesChanged: string[];
  durationMs: number;
}

/** There is one store, whatever `projectPath` says. */
export interface MemoryAPI {
  loadSemantic(projectPath: string): Promise<SemanticEntry[]>;
  saveSemantic(projectPath: string, entries: SemanticEntry[]): Promise<void>;
  loadEpisodes(projectPath: string, count?: number): Promise<EpisodicEntry[]>;
  appendEpisode(projectPath: string, entry: EpisodicEntry): Promise<void>;
}

export interface PluginContext {
  projectPath: string;
  memory: MemoryAPI;
  log(message: string): void;
}

export interface CommandSpec {
  name: string;
  description: string;
  usage: string;
}

export interface ToolSpec {
  name: string;
  description: string;
  /** A JSON Schema. */
  parameters: Record<string, unknown>;
}

export interface ToolResult {
  output: string;
  error?: string;
}

export type CommandHandler = (args: string[], ctx: PluginContext) => Promise<string>;
export type ToolHandler = (params: Record<string, unknown>, ctx: PluginContext) => Promise<ToolResult>;
export type HookHandler = (event: HookName, payload: unknown, ctx: PluginContext) => Promise<void>;

export interface PluginManifest {
  name: string;
  version: string;
  description: string;
  author?: string;
  license?: string;
  commands?: CommandSpec[];
  tools?: ToolSpec[];
  hooks?: HookName[];
  timps?: {
    version?: string;
    permissions?: Permission[];
    dependencies?: Record<string, string>;
    hooks?: HookName[];
    tools?: string[];
  };
}

export interface Plugin {
  manifest: PluginManifest;
  commands?: Record<string, CommandHandler>;
  tools?: Record<string, ToolHandler>;
  hooks?: Partial<Record<HookName, HookHandler>>;
  setup?(ctx: PluginContext): Promise<void>;
  teardown?(ctx: PluginContext): Promise<void>;
}
