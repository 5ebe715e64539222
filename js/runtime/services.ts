// The host's services, as adapters use them to build their ecosystem's context.

import { printable, toFailure } from "./errors.ts";
import { Mirror } from "./mirror.ts";
import type { Level, LlmReply, LlmRequest, Surroundings } from "./protocol.ts";
import { decode, isObject } from "./values.ts";
import { getCurrentCall, notify, request } from "./wire.ts";

function write(level: Level, message: unknown, rest: unknown[]): void {
  const fields = rest.length === 1 && isObject(rest[0]) ? rest[0] : { args: rest };
  notify("log", {
    level,
    message: typeof message === "string" ? message : Deno.inspect(message),
    fields: rest.length > 0 ? printable(fields) : undefined,
  });
}

/** Each method takes a message and then one object of fields, or any other values. */
export const log: Record<Level, (message: unknown, ...fields: unknown[]) => void> = {
  debug: (message, ...rest) => write("debug", message, rest),
  info: (message, ...rest) => write("info", message, rest),
  warn: (message, ...rest) => write("warn", message, rest),
  error: (message, ...rest) => write("error", message, rest),
};

/** Logs an error that has no caller to go to. */
export function report(context: string, thrown: unknown): void {
  const { message, stack } = toFailure(thrown);
  log.error(`${context}: ${stack ?? message}`);
}

export const state = new Mirror((write) => request("state.write", write), getCurrentCall);

/** The plugin's settings: the manifest's defaults, under `config.json`, under the operator's flags. */
export const config = new Mirror(({ key, json }) =>
  request("config.set", { key, value: decode(json ?? "null", undefined) }),
);

/** The `cwd` of each session that started before this cell did. */
export const sessionDirectories = new Map<string, string>();

/** Current from activation on. */
export const surroundings: Surroundings = { peers: [], services: [], model: null };

/** The host's LLM service. With `onChunk`, the text arrives in pieces before the whole reply. */
export function complete(
  llmRequest: LlmRequest,
  { signal, onChunk }: { signal?: AbortSignal; onChunk?(text: string): void } = {},
): Promise<LlmReply> {
  return request(
    "llm.complete",
    { ...llmRequest, stream: onChunk !== undefined },
    { signal, onProgress: (progress) => progress.type === "chunk" && onChunk?.(progress.text) },
  );
}
