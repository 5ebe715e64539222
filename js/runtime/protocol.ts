// What a cell and the host say to each other. `src/host/broker/` serves `Requests` and
// `Notices`, and checks the plugin's grants on each.

import type * as generated from "./generated.ts";
import type { AgentState, Failure, LlmReply, LlmRequest, MemoryEntry, ToolCall } from "./generated.ts";
import type { StateWrite } from "./mirror.ts";
import type { Json, JsonObject } from "./values.ts";

export type {
  AgentState,
  LlmReply,
  LlmRequest,
  MemoryEntry,
  Peer,
  Progress,
  Setup,
  Surroundings,
  ToolCall,
} from "./generated.ts";

/** What a plugin's code declares about itself. Permissions are requests: the host decides. */
export type Declared = Partial<Omit<generated.Declaration, "dialect">>;

export type Content = { type: "text"; text: string } | { type: "image"; data: string | Uint8Array; mimeType: string };

/** A successful result. A failed one is a thrown `CellError`, which may carry a `value`. */
export interface Output {
  /** What the plugin returned. */
  value: unknown;
  /** What a model should read. Without it: the value if that is a string, and else its JSON. */
  text?: string;
  /** For results that text cannot carry, such as images. MCP clients get these instead of `text`. */
  content?: Content[];
}

export type Outcome = ({ ok: true } & Output) | { ok: false; error: Failure };

export type MemoryQuery = Partial<generated.MemoryQuery> & {
  /** The entry that a scan last saw at `offset`. A backend may start with it instead of skipping, or ignore it. */
  anchor?: Pick<MemoryEntry, "id" | "created_at" | "importance">;
};

export type Verdict =
  | { kind: "allow"; input?: unknown }
  | { kind: "deny"; reason: string }
  | { kind: "ask"; reason?: string; input?: unknown };

/** The host adds `plugin`. */
export type PromptSection = Omit<generated.PromptSection, "plugin" | "complete"> & { complete?: boolean };

/** The host adds `plugin`. */
export type Skill = Omit<generated.Skill, "plugin">;

/**
 * What a plugin can listen to: `[payload, reply]`. The six `tool:` stages run in this order
 * around each call. Without the `calls` grant a plugin sees only calls of its own tools, and
 * of the other events only `tick`, `prompt`, `skills` and its own `config:change`.
 */
export interface Hooks {
  /** A throw or a timeout denies. No reply allows. */
  "tool:gate": [ToolCall, Verdict | undefined];
  "tool:before": [ToolCall, unknown];
  /** Runs the rest with `request("tools.next", {id})`, at most once at a time. */
  "tool:wrap": [ToolCall, Outcome];
  /** Also runs after a veto. No reply keeps the outcome. */
  "tool:review": [ToolCall & { outcome: Outcome }, Outcome | undefined];
  /** Sent only to the tool's own plugin, after every reviewer. It needs no grant. No reply keeps the outcome. */
  "tool:finalize": [ToolCall & { outcome: Outcome }, Outcome | undefined];
  "tool:after": [ToolCall & { outcome: Outcome }, unknown];
  /** The reply is the state as the plugin left it; it counts only with the `agent` grant. */
  tick: [{ state: AgentState; recentLogs: JsonObject[] }, AgentState | undefined];
  prompt: [{ session: string | null }, PromptSection[]];
  skills: [{ session: string | null }, Skill[]];
  /** Another plugin's question. Needs the `agent` grant. No reply passes it on. */
  approval: [{ plugin: string; tool: string; reason?: string; session: string | null }, boolean | undefined];
  "config:change": [{ key: string; value: Json }, unknown];
  // The embedding agent emits the rest, and any other name that it likes.
  "session:start": [{ session: string; cwd?: string }, unknown];
  "session:end": [{ session: string }, unknown];
  /** Anything that is added to a session's history, such as `user/message`. */
  "session:event": [{ session: string; type: string; data: Json }, unknown];
  "agent:turn-start": [{ session: string; input?: Json }, unknown];
  "agent:turn-end": [{ session: string; input?: Json; output?: Json }, unknown];
  /** A piece of the model's answer, such as `{type: "text-delta", text}`. */
  "agent:chunk": [{ session: string; turn?: number; step?: number; chunk: JsonObject }, unknown];
  "agent:error": [{ session?: string; message: string }, unknown];
  /** The host emits these two around each use of its LLM service. */
  "llm:pre-call": [{ plugin: string; request: LlmRequest }, unknown];
  "llm:post-call": [{ plugin: string; reply: LlmReply }, unknown];
}

/** What a cell can ask of the host: `[params, result]`. */
export interface Requests {
  "state.write": [StateWrite, null];
  "config.set": [{ key: string; value: unknown }, null];
  "memory.find": [MemoryQuery, MemoryEntry[]];
  "memory.get": [{ id: string }, MemoryEntry | null];
  /** With an `id`, replaces that entry or creates it. The type is `semantic` unless given. */
  "memory.put": [Partial<MemoryEntry> & { text: string }, MemoryEntry];
  "memory.delete": [{ id: string }, boolean];
  /** With `stream`, each piece of text arrives as progress before the whole reply. */
  "llm.complete": [LlmRequest & { stream?: boolean }, LlmReply];
  /** Calls a tool through the whole pipeline. Without `plugin`, the earliest that has the tool. */
  "tools.call": [{ plugin?: string; tool: string; input: unknown; session?: string | null }, Outcome];
  "tools.next": [{ id: string }, Outcome];
  /** Asks the embedder's approver. Null when there is none. */
  "approval.request": [{ tool: string; reason?: string; session?: string | null }, boolean | null];
  "agent.state": [null, { state: AgentState; recentLogs: JsonObject[] }];
  /** Needs the `agent` grant, as do the next two. */
  "agent.tick": [null, { success: boolean; state: AgentState; summary?: string; error?: string }];
  /** Starts ticking at this interval, or with null stops. */
  "agent.schedule": [{ intervalMs: number | null }, null];
  "agent.message": [
    { session: string; kind: "send" | "steer" | "inject" | "cancel" | "conclude"; content: unknown },
    null,
  ];
}

export type Level = Exclude<generated.Level, "output">;

/** What a cell can tell the host without waiting. */
export interface Notices {
  log: { level: Level; message: string; fields?: Json };
  describe: unknown;
}
