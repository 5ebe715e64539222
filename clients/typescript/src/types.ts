// The shapes of the protocol, which docs/rpc.md describes.

import type * as generated from "./generated.ts";
import type { Approval, Failure, Progress, ToolCall } from "./generated.ts";

export type {
  Approval,
  Description,
  ErrorCode,
  Failure,
  Progress,
  PromptSection,
  Skill,
  Status,
  Tick,
  ToolCall,
} from "./generated.ts";

export type Fields = Record<string, unknown>;
type Awaitable<Value> = Value | Promise<Value>;
/** `Shape`, with only `Key` required. */
type WithRequired<Shape, Key extends keyof Shape> = Partial<Shape> & Pick<Shape, Key>;

export interface Output<Value = unknown> {
  /** What the plugin returned. */
  value: Value;
  /** What a model should read. */
  text: string;
  /** The result as MCP content blocks, if it has any that text cannot carry. */
  content?: ({ type: string } & Fields)[];
}

export interface Tool {
  name: string;
  description?: string;
  inputSchema?: Fields;
}

/** A tool with a name and an object schema that models' APIs accept. */
export interface ModelTool {
  name: string;
  description: string;
  parameters: Fields;
  plugin: string;
  tool: string;
}

export interface Limits {
  callTimeoutMs?: number;
  loadTimeoutMs?: number;
  hookTimeoutMs?: number;
  /** Bytes, as are `messageSize` and `stateSize`. */
  memory?: number;
  messageSize?: number;
  stateSize?: number;
  subprocesses?: number;
  nesting?: number;
  logRate?: number;
  callsInFlight?: number;
}

export interface LoadOptions {
  /** Permissions such as `net:example.com`, `read:/data`, `env:NAME`, `run:git` or `llm`. */
  allow?: string[];
  deny?: string[];
  /** Accepts the sensitive permissions that the plugin asks for. */
  acceptAll?: boolean;
  /** Settings for this run, which are not stored. */
  config?: Fields;
  limits?: Limits;
  dialect?: string;
  export?: string;
  threaded?: boolean;
  lazy?: boolean;
  /** Stops an MCP server that has been unused for this long. */
  idleTimeoutMs?: number;
}

/** The store keeps these grants, denials and settings. */
export interface InstallOptions extends Pick<LoadOptions, "allow" | "deny" | "acceptAll"> {
  config?: Fields;
  /** An MCP server's arguments. */
  args?: string[];
  /** An MCP server's environment variables. */
  env?: Record<string, string>;
}

export type ToolChange =
  | { change: "added"; tool: string; definition: Fields }
  | { change: "removed"; tool: string }
  | { change: "changed"; tool: string; field: string; before: unknown; after: unknown }
  | { change: "instructions"; before: string | null; after: string | null };

export interface InstallOutcome {
  name: string;
  version: string;
  source: string;
  status: "installed" | "updated" | "unchanged" | "outdated";
  /** Present if the manifest has a `signature`. */
  signature?: "unverified";
  /** How an MCP server's tools differ from those of the version that was installed. */
  toolChanges?: ToolChange[];
  /** Why an MCP server, which is installed, did not start. */
  startError?: Failure;
}

export interface RemoveOptions {
  /** Deletes the plugin's settings and data too. */
  purge?: boolean;
  /** Removes it even if other plugins depend on it. */
  force?: boolean;
}

export interface InstalledDetails {
  version: string;
  description: string;
  dialect: string | null;
  enabled: boolean;
  source: string;
  permissions: string[];
  dependencies: Record<string, string>;
}

/** It has an `error` if its record or its manifest cannot be read. */
export type InstalledPlugin = { name: string } & (InstalledDetails | { error: Failure });

export interface LoadFailure {
  source: string;
  error: Failure;
}

export interface CallOptions {
  timeoutMs?: number;
  session?: string;
  /** Aborting it cancels the call. */
  signal?: AbortSignal;
  onProgress?(progress: Progress): void;
}

export type HostEvent = generated.HostEvent | { event: "lost"; count: number };

export type MemoryEntry = WithRequired<Omit<generated.MemoryEntry, "metadata">, "text"> & { metadata?: Fields };

export type MemoryQuery = Partial<generated.MemoryQuery>;

/** Without `put` and `delete` it is read-only. */
export interface Memory {
  find(query: MemoryQuery): Awaitable<MemoryEntry[]>;
  get(id: string): Awaitable<MemoryEntry | null | undefined>;
  put?(entry: MemoryEntry): Awaitable<MemoryEntry>;
  delete?(id: string): Awaitable<boolean>;
}

export type LlmRequest = Omit<generated.LlmRequest, "provider"> & {
  model: string;
  /** Whether the plugin reads the reply as it is written. */
  stream: boolean;
};

export type LlmReply = WithRequired<generated.LlmReply, "content">;

/** One request of the host's that this program is serving. */
export interface Serving {
  /** Aborted when the host no longer wants the answer. */
  signal: AbortSignal;
  /** Sends a piece of a streamed reply. */
  chunk(text: string): void;
}

export interface Llm {
  /** The model that answers when a plugin names none. */
  model: string;
  complete(request: LlmRequest, serving: Serving): Awaitable<LlmReply>;
}

export interface Consent {
  plugin: string;
  permissions: string[];
  /** Each permission in words, to follow "may". */
  deeds: string[];
}

export interface HostOptions {
  /** The `plugcell` program. */
  program?: string;
  /** The store. */
  home?: string;
  /** What unscoped file permissions mean. */
  workspace?: string;
  /** What relative paths start from. */
  cwd?: string;
  /** Whether to start with every enabled plugin of the store. */
  enabled?: boolean;
  /** More flags of `plugcell rpc`, such as `--timeout=5s`. */
  flags?: string[];
  /** Takes what the program would print to this process's stderr: plugins' logs among it. */
  onStderr?(text: string): void;
  onEvent?(event: HostEvent): void;
  memory?: Memory;
  llm?: Llm;
  /** Asked about every tool call. `true` allows it, and a string is the reason not to. */
  policy?(call: ToolCall, serving: Serving): Awaitable<boolean | string>;
  /** Answers a plugin's question whether a tool may run. */
  approve?(request: Approval, serving: Serving): Awaitable<boolean>;
  /** Answers whether a plugin may have sensitive permissions. The store remembers a yes. */
  consent?(request: Consent, serving: Serving): Awaitable<boolean>;
}
