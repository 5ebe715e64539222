// `ctx.llm` in both directions: the plugin uses the host's LLM service, and its adapters join it.

import {
  BlockAssembler,
  type ContentBlock,
  createAssistantMessage,
  createUserMessage,
  type FinishReason,
  type GenerateOptions,
  LlmAdapter,
  LlmError,
  type LlmModelInfo,
  LlmRuntime,
  type StreamChunk,
} from "@deepseek-ai/dsh-llm";
import { type Provider, providers } from "../../../runtime/catalog.ts";
import { CellError, messageOf } from "../../../runtime/errors.ts";
import type { LlmReply, LlmRequest } from "../../../runtime/protocol.ts";
import { complete, surroundings } from "../../../runtime/services.ts";
import { isObject } from "../../../runtime/values.ts";
import { HOST_PROVIDER } from "../agents.ts";
import type { Harness } from "../harness.ts";
import { joinBlocks, toTextBlocks } from "../results.ts";

/** Stands for the default model while the host has none, so that the host's error says what to do. */
const DEFAULT_MODEL = "default";

/** Reasoning is omitted, as providers omit it from the history. */
function toMessageText(content: readonly ContentBlock[] | string): string {
  if (typeof content === "string") return content;
  const blocks = content.filter(({ type }) => type !== "reasoning");
  if (blocks.some(({ type }) => type === "image")) {
    throw new LlmError("the host's LLM service does not send images to a model", "UNSUPPORTED");
  }
  return joinBlocks(blocks);
}

function toRequest(options: GenerateOptions): LlmRequest {
  const { provider, model, messages, system, maxTokens, temperature, stop, tools } = options;
  if (tools?.length) throw new LlmError("the host's LLM service does not offer tools to a model", "UNSUPPORTED");
  return {
    provider: provider === HOST_PROVIDER ? undefined : provider,
    model: model === DEFAULT_MODEL ? undefined : model,
    messages: messages.map(({ role, content }) => ({ role, content: toMessageText(content) })),
    ...{ system, maxTokens, temperature, stop },
  };
}

/** As in the harness, a failure is the stream's last chunk and is not thrown. */
async function* streamFromHost(options: GenerateOptions): AsyncGenerator<StreamChunk> {
  const requestController = new AbortController();
  const signal = AbortSignal.any([requestController.signal, ...(options.signal ? [options.signal] : [])]);
  const pieces = new ReadableStream<string | LlmReply | { thrown: unknown }>({
    start(controller) {
      const onChunk = (text: string): void => controller.enqueue(text);
      // `controller.error` would discard the text that is still queued.
      const requestReply = async () => await complete(toRequest(options), { signal, onChunk });
      void requestReply().then(
        (reply) => controller.enqueue(reply),
        (thrown) => controller.enqueue({ thrown }),
      );
    },
  });
  try {
    yield { type: "block-start", index: 0, blockType: "text" };
    for await (const piece of pieces) {
      if (typeof piece === "string") {
        yield { type: "text-delta", index: 0, text: piece };
        continue;
      }
      if ("thrown" in piece) throw piece.thrown;
      yield { type: "block-end", index: 0, block: { type: "text", text: piece.content } };
      yield { type: "usage", usage: { inputTokens: piece.tokensIn ?? 0, outputTokens: piece.tokensOut ?? 0 } };
      yield { type: "finish", reason: { kind: "stop" } };
      return;
    }
  } catch (thrown) {
    const value = thrown instanceof CellError ? thrown.failure.value : undefined;
    if (isObject(value) && value.finishReason === "length") {
      yield { type: "block-end", index: 0, block: { type: "text", text: String(value.content ?? "") } };
      yield { type: "finish", reason: { kind: "max-tokens" } };
      return;
    }
    const code = thrown instanceof CellError || thrown instanceof LlmError ? thrown.code : "UNKNOWN";
    const failure = { message: messageOf(thrown), code };
    yield { type: "finish", reason: { kind: signal.aborted ? "aborted" : "error", failure } };
  } finally {
    requestController.abort();
  }
}

class HostAdapter extends LlmAdapter {
  override async listModels(provider: string): Promise<LlmModelInfo[]> {
    const { model } = surroundings;
    return model === null ? [] : [{ provider, id: model, name: model }];
  }

  stream(options: GenerateOptions): AsyncIterable<StreamChunk> {
    return streamFromHost(options);
  }
}

class Llm extends LlmRuntime {
  /** In the early contract, adapters are keyed by model and a request names no provider. */
  override stream(options: GenerateOptions): AsyncIterable<StreamChunk> {
    const provider = options.provider ?? options.model;
    if (providers.has(provider)) return super.stream({ ...options, provider });
    return this.ctx.waterfall(this, "llm/stream", options, () => streamFromHost(options));
  }
}

/** The host's name for each of the harness's finish reasons that it spells differently. */
const FINISH_REASONS: Record<string, string> = { "max-tokens": "length", "tool-calls": "tool_calls" };

/** Throws unless the stream of `provider` ended with `stop`. The error's value has the partial `content`. */
function checkFinish(provider: string, reason: FinishReason | undefined, content: string): void {
  if (reason?.kind === "stop") return;
  const finishReason = reason === undefined ? "error" : (FINISH_REASONS[reason.kind] ?? reason.kind);
  const failure = reason !== undefined && "failure" in reason ? reason.failure : undefined;
  const cause = reason === undefined ? "its stream had no finish chunk" : `its finish reason is "${reason.kind}"`;
  const message = failure?.message ?? `the reply of the provider "${provider}" is incomplete: ${cause}`;
  throw new CellError("plugin_error", message, {
    status: failure?.status,
    value: { content, finishReason },
    stack: undefined,
  });
}

function toProvider(llm: Llm, provider: string): Provider {
  return {
    name: provider,
    async complete({ messages, stream, system, ...request }, call) {
      const model = request.model || (await llm.listModels(provider))[0]?.id || provider;
      const instructions = [system, ...messages.filter(({ role }) => role === "system").map(({ content }) => content)];
      const options: GenerateOptions = {
        provider,
        model,
        signal: call.signal,
        system: instructions.filter(Boolean).join("\n\n") || undefined,
        maxTokens: request.maxTokens ?? undefined,
        temperature: request.temperature ?? undefined,
        stop: request.stop?.length ? request.stop : undefined,
        messages: messages
          .filter(({ role }) => role !== "system")
          .map(({ role, content }) =>
            role === "assistant"
              ? createAssistantMessage({ content: toTextBlocks(content), source: { provider, model } })
              : createUserMessage({ content: toTextBlocks(content), source: { kind: "user" } }),
          ),
      };
      const assembler = new BlockAssembler();
      let reason: FinishReason | undefined;
      for await (const chunk of llm.stream(options)) {
        assembler.push(chunk);
        if (chunk.type === "finish") reason = chunk.reason;
        if (chunk.type === "text-delta" && stream) call.progress({ type: "chunk", text: chunk.text });
      }
      const content = assembler
        .blocks()
        .map((block) => (block.type === "text" ? block.text : ""))
        .join("");
      checkFinish(provider, reason, content);
      return { content, model, tokensIn: assembler.usage?.inputTokens, tokensOut: assembler.usage?.outputTokens };
    },
  };
}

export function mountLlm({ root }: Harness): void {
  const llm = new Llm(root);
  llm.registerAdapter([HOST_PROVIDER], new HostAdapter());
  root.on("llm/adapters-updated", () => {
    const names = new Set(llm.listProviders().map(({ id }) => id));
    names.delete(HOST_PROVIDER);
    for (const { name } of providers.list()) if (!names.delete(name)) providers.remove(name);
    for (const name of names) providers.add(toProvider(llm, name));
  });
}

export function mountDefaultModel({ root }: Harness): void {
  root.provide("agentDefaultModel", {
    currentSelection: () => ({ provider: HOST_PROVIDER, model: surroundings.model ?? DEFAULT_MODEL }),
    async saveSelection(): Promise<never> {
      throw new CellError("unavailable", "agentDefaultModel.saveSelection() is not available: the host sets the model");
    },
  });
}
