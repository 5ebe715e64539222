declare module "cortex/plugins" {
  type Path = string | URL;
  type Logger = Record<"debug" | "info" | "warn" | "error", (message: string, fields?: object) => void>;

  export interface MemoryEntry {
    id: string;
    type: string;
    text: string;
    score?: number;
    created_at: string;
  }

  /** Files and the network, under the manifest's permissions. */
  export interface Sandbox {
    readFile(path: Path): Promise<string>;
    readBytes(path: Path): Promise<Uint8Array>;
    readFileStream(path: Path): ReadableStream<Uint8Array>;
    writeFile(path: Path, data: string | Uint8Array, options?: { append?: boolean }): Promise<void>;
    readDir(path: Path): Promise<{ name: string; isFile: boolean; isDirectory: boolean; isSymlink: boolean }[]>;
    stat(path: Path): Promise<{ isFile: boolean; isDirectory: boolean; size: number; mtime: Date | null }>;
    mkdir(path: Path, options?: { recursive?: boolean }): Promise<void>;
    remove(path: Path, options?: { recursive?: boolean }): Promise<void>;
    fetch: typeof fetch;
  }

  export interface PluginContext {
    pluginId: string;
    pluginDir: string;
    /** The plugin's own folder, to read and write. */
    dataDir: string;
    workingDir: string;
    workspaceDir: string;
    sessionId: string;
    agentId: string;
    sandbox: Sandbox;
    log: Logger;
    logger: Logger;
    memory: {
      search(query: string, filter?: { type?: string; limit?: number }): Promise<MemoryEntry[]>;
      recent(filter?: { type?: string; limit?: number }): Promise<MemoryEntry[]>;
      get(id: string): Promise<MemoryEntry | null>;
    };
    /** The settings, as properties and through `get`. */
    config: {
      get<T = unknown>(key: string): T | null;
      getAll(): Record<string, unknown>;
      set(key: string, value: unknown): Promise<void>;
      [key: string]: unknown;
    };
    state: {
      get<T = unknown>(key: string): T | null;
      set(key: string, value: unknown): Promise<void>;
      delete(key: string): Promise<void>;
      list(): Record<string, unknown>;
    };
    host: { registerTool(tool: Tool): void; unregisterTool(name: string): void };
    /** Fires at the deadline, or when the caller gives up. */
    abortSignal: AbortSignal;
    onProgress(update: string | { progress: number; total?: number; message?: string }): void;
  }

  export type ToolContext = PluginContext;

  export interface ToolCallResult {
    toolName: string;
    success: boolean;
    output: string;
    error?: string;
    durationMs: number;
  }

  export interface ToolDefinition {
    name: string;
    description: string;
    params: { name: string; type: string; description: string; required?: boolean; enum?: unknown[] }[];
    capabilities?: string[];
  }

  export interface Tool {
    definition: ToolDefinition;
    execute(args: Record<string, unknown>, ctx: ToolContext): Promise<ToolCallResult>;
  }

  export const globalEventBus: {
    on(type: string, listener: (event: { type: string } & Record<string, unknown>) => unknown): () => void;
  };
}

declare module "@cortexprism/plugin-sdk" {
  import type { PluginContext } from "cortex/plugins";

  // Zod 4 is built in. Install it as a development dependency to get its types.
  export { z } from "zod";
  export type { PluginContext };
  export type CapabilityContext = PluginContext;

  export interface PluginDefinition {
    name: string;
    version: string;
    description?: string;
    /** A capability's doc comment and the type of its input describe it to models. */
    capabilities: Record<string, (input: never, ctx: CapabilityContext) => unknown>;
    permissions?: { network?: string[]; filesystem?: string[]; env?: string[]; run?: string[]; services?: string[] };
  }

  export function definePlugin<T extends PluginDefinition>(definition: T): T;

  export class PluginError extends Error {
    constructor(message?: string, cause?: unknown);
  }
  export class PermissionError extends PluginError {}
  export class TimeoutError extends PluginError {}
  export class HttpError extends PluginError {
    constructor(status: number, message?: string, cause?: unknown);
    readonly status: number | undefined;
  }
}

declare module "@cortexprism/plugin-sdk/testing" {
  export * from "plugcell/testing";
}
