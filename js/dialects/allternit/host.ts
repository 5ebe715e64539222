// `PluginHost`, from the host's services.

import { AsyncLocalStorage } from "node:async_hooks";
import { CellError, toFailure } from "../../runtime/errors.ts";
import type { LlmReply, Outcome } from "../../runtime/protocol.ts";
import { complete, config, log, surroundings } from "../../runtime/services.ts";
import { request } from "../../runtime/wire.ts";
import type { LlmOptions, PluginHost, ToolMetadata } from "../../sdk/allternit/types.ts";
import { current } from "./execution.ts";
import { session } from "./session.ts";
import { storage } from "./storage.ts";
import { ui } from "./ui.ts";

/** The version of the SDK whose contract this is. */
export const VERSION = "1.0.0";
/** An LLM service does not say its own, so the setting `maxContextWindow` does. */
const ASSUMED_CONTEXT_WINDOW = 128_000;
const CHARACTERS_PER_TOKEN = 4;
const PASSING_FAILURES = new Set(["timeout", "crashed", "limit_exceeded"]);

async function ask(prompt: string, options: LlmOptions = {}, onChunk?: (text: string) => void): Promise<LlmReply> {
  const { model, system, temperature, maxTokens, stop, tools } = options;
  if (tools?.length) throw new CellError("unavailable", "the LLM service does not support the option `tools`");
  const messages = [{ role: "user", content: String(prompt) }];
  return await complete(
    { messages, model, system, temperature, maxTokens, stop },
    { signal: current()?.call.signal, onChunk },
  );
}

const llm: PluginHost["llm"] = {
  complete: async (prompt, options) => (await ask(prompt, options)).content,

  async stream(prompt, onChunk, options) {
    const call = current()?.call;
    // The handler gets one chunk at a time, and runs within its call although the wire delivers them.
    const handle = AsyncLocalStorage.bind(onChunk);
    let handled: Promise<void> = Promise.resolve();
    await ask(prompt, options, (text) => {
      call?.progress({ type: "chunk", text });
      handled = handled.then(() => handle(text));
      // Its failure is raised below, once the reply is whole.
      handled.catch(() => undefined);
    });
    await handled;
  },

  countTokens: async (text) => Math.ceil(text.length / CHARACTERS_PER_TOKEN),

  get models() {
    return surroundings.model === null ? [] : [surroundings.model];
  },
  get defaultModel() {
    return surroundings.model ?? undefined;
  },
  get maxContextWindow() {
    return Number(config.get("maxContextWindow") ?? ASSUMED_CONTEXT_WINDOW);
  },
};

/** The tools that the plugin may call. Of those with one name, the earliest loaded. */
function callable(): Map<string, ToolMetadata> {
  const found = new Map<string, ToolMetadata>();
  for (const { name, description, inputSchema } of surroundings.peers.flatMap((peer) =>
    peer.callable ? peer.tools : [],
  )) {
    if (!found.has(name)) found.set(name, { id: name, name, description, parameters: inputSchema });
  }
  return found;
}

const tools: PluginHost["tools"] = {
  has: (id) => callable().has(id),
  list: () => [...callable().values()],
  metadata: (id) => callable().get(id),

  async execute(tool, input = {}) {
    const { session, signal } = current()?.call ?? {};
    const start = performance.now();
    const outcome = await request("tools.call", { tool, input, session }, { signal }).catch(
      (refusal): Outcome => ({ ok: false, error: toFailure(refusal) }),
    );
    const metadata = { duration_ms: Math.round(performance.now() - start) };
    if (outcome.ok) return { success: true, data: outcome.value, metadata };
    const { code, message, help } = outcome.error;
    const error = { code: "TOOL_ERROR", message, retryable: PASSING_FAILURES.has(code), details: { code, help } };
    return { success: false, error, metadata };
  },
};

export const host: PluginHost = {
  platform: "plugcell",
  version: VERSION,
  llm,
  tools,
  ui,
  storage,
  session,
  logger: log,

  get config() {
    const settings = config.all();
    return "get" in settings
      ? settings
      : Object.defineProperty(settings, "get", { value: (key: string) => config.get(key) });
  },
};
