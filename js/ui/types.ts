// What the console's API sends. Much of it is written by plugins, and none of it is markup.

import type * as generated from "../runtime/generated.ts";
import type { Failure } from "../runtime/generated.ts";

export type { Command, Failure, MemoryEntry, Panel, Progress, Setting, Tool } from "../runtime/generated.ts";

export type Fields = Record<string, unknown>;

export interface Grant {
  permission: string;
  /** What it lets the plugin do, to follow "may". */
  deed: string;
  flag: string;
}

export type Plugin = Omit<generated.Description, "granted" | "withheld"> & { granted: Grant[]; withheld: Grant[] };

export type Status = generated.Status & {
  /** Bytes. */
  memory: number | null;
};

export type Result =
  { ok: true; value: unknown; text: string; content?: Fields[] } | { ok: false; error: Failure; value?: unknown };

export type HostEvent = generated.HostEvent & { time: string };

/** What a panel's bridge posts to the page. A request has an id, and gets a `cortex-response`. */
export type FromPanel =
  | { type: "cortex-request"; id: number; method: string; path: string; body?: string }
  | { type: "cortex-event"; event: string; data: unknown }
  | { type: "cortex-notification"; notification: { msg: string; type: string } };

export type ToPanel =
  | { type: "cortex-response"; id: number; status: number; body: unknown }
  | { type: "cortex-event"; event: string; data: unknown };
