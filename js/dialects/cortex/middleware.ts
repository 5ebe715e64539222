// Middleware in both of its documented forms, as stages of the host's call pipeline.

import { listen } from "../../runtime/catalog.ts";
import type { Exports } from "../../runtime/dialect.ts";
import type { Outcome, ToolCall, Verdict } from "../../runtime/protocol.ts";
import { log } from "../../runtime/services.ts";
import { encode, isObject, type Json } from "../../runtime/values.ts";
import type { ContextOf } from "./context.ts";
import { copyForReview, propagateRedactions } from "./redaction.ts";
import type { Context } from "./types.ts";

/** A result in the shape that CortexPrism's tools return. */
type ToolResult = {
  toolName: string;
  success: boolean;
  output: string;
  error?: string;
};

interface Stage {
  stage: "pre-tool" | "post-tool";
  sessionId: string;
  turnId: string;
  toolCall: { toolName: string; args: Json };
  toolResult?: ToolResult;
  state: Record<string, unknown>;
  setState(changes: Record<string, unknown>): void;
}

interface Effects {
  abort?: { reason?: string; message?: string };
  modifyOutput?: string;
  sideEffects?: { type: string; payload: unknown }[];
}

export const MIDDLEWARE_EXPORTS = ["middlewarePre", "middlewarePost", "preMiddleware", "postMiddleware"];

interface Middleware {
  middlewarePre?(stage: Stage): Promise<Effects | undefined>;
  middlewarePost?(stage: Stage): Promise<Effects | undefined>;
  preMiddleware?(tool: string, args: Json, ctx: Context): Promise<{ allowed?: boolean; args?: Json; reason?: string }>;
  postMiddleware?(tool: string, result: ToolResult, ctx: Context): Promise<ToolResult | undefined>;
}

export function toToolResult(toolName: string, outcome: Outcome): ToolResult {
  const value = outcome.ok ? outcome.value : outcome.error.value;
  const own = isObject(value) && "success" in value ? value : {};
  return outcome.ok
    ? { toolName, ...own, success: true, output: outcome.text ?? (typeof value === "string" ? value : encode(value)) }
    : { toolName, output: "", ...own, success: false, error: outcome.error.message };
}

function toOutcome(result: Partial<ToolResult>): Outcome {
  if (result.success !== false) return { ok: true, value: result, text: result.output };
  const message = result.error ?? (result.output || "the tool failed, and a reviewer removed its message");
  return { ok: false, error: { code: "plugin_error", message, value: result } };
}

function describeAbort({ message, reason }: NonNullable<Effects["abort"]>): string {
  return message ?? reason ?? "aborted";
}

export function installMiddleware(exports: Exports, contextOf: ContextOf): void {
  const { middlewarePre, middlewarePost, preMiddleware, postMiddleware } = exports as Middleware;
  const state: Record<string, unknown> = {};

  const run = async (
    middleware: Middleware["middlewarePre"],
    call: ToolCall,
    toolResult?: ToolResult,
  ): Promise<[Stage, Effects | undefined]> => {
    const stage: Stage = {
      stage: toolResult ? "post-tool" : "pre-tool",
      sessionId: call.session ?? "default",
      turnId: call.id,
      toolCall: { toolName: call.tool, args: call.input },
      toolResult,
      state,
      setState: (changes) => void Object.assign(state, changes),
    };
    const effects = await middleware?.(stage);
    for (const { type, payload } of effects?.sideEffects ?? []) log.info(type, { payload });
    return [stage, effects];
  };

  if (middlewarePre || preMiddleware) {
    listen("tool:gate", async (toolCall, call): Promise<Verdict> => {
      const [stage, effects] = await run(middlewarePre, toolCall);
      if (effects?.abort) return { kind: "deny", reason: describeAbort(effects.abort) };
      const decision = await preMiddleware?.(toolCall.tool, stage.toolCall.args, contextOf(call));
      if (decision?.allowed === false) return { kind: "deny", reason: decision.reason ?? "not allowed" };
      return { kind: "allow", input: decision?.args ?? stage.toolCall.args };
    });
  }

  if (middlewarePost || postMiddleware) {
    listen("tool:review", async (toolCall, call): Promise<Outcome | undefined> => {
      const original = toToolResult(toolCall.tool, toolCall.outcome);
      const copy = copyForReview(original);
      const [{ toolResult = copy }, effects] = await run(middlewarePost, toolCall, copy);
      if (effects?.abort) return { ok: false, error: { code: "vetoed", message: describeAbort(effects.abort) } };
      if (typeof effects?.modifyOutput === "string") toolResult.output = effects.modifyOutput;
      const reviewed = (await postMiddleware?.(toolCall.tool, toolResult, contextOf(call))) ?? toolResult;
      if (encode(reviewed) === encode(original)) return undefined;
      return toOutcome(isObject(reviewed) ? propagateRedactions(original, reviewed) : reviewed);
    });
  }
}
