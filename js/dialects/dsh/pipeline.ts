// The harness's stages of a tool call, as this plugin's share of the host's pipeline.

import { isDeepStrictEqual } from "node:util";
import { CallId, deepFreeze, type UserMessage } from "@deepseek-ai/dsh-llm";
import { scopeTarget } from "@deepseek-ai/dsh-scope";
import type {
  PostToolDecision,
  PreToolDecision,
  ToolExecutionResult,
  ToolExecutionToken,
  ToolRunContext,
} from "@deepseek-ai/dsh-tools/published";
import { listen } from "../../runtime/catalog.ts";
import { CellError, fromFailure } from "../../runtime/errors.ts";
import type { Outcome, Output, ToolCall, Verdict } from "../../runtime/protocol.ts";
import { type Call, request } from "../../runtime/wire.ts";
import type { Agent } from "./agents.ts";
import { Demand } from "./demand.ts";
import type { Harness } from "./harness.ts";
import { ReadMonitor } from "./read-monitor.ts";
import { Registry } from "./registry.ts";
import {
  convertError,
  convertFailedResult,
  createFailure,
  createOutput,
  type Definition,
  redactContent,
  renderOutput,
  replaceContent,
  toResult,
} from "./results.ts";

type Exec = Omit<ToolRunContext, "signal" | "agent"> & { signal: AbortSignal; agent: Agent };

/** One call. Plugins key weak collections on `exec`, so it is the same object in every stage. */
interface Execution {
  exec: Exec;
  /** The plugin's own definition of the tool, as it was when the call began. */
  tool: Definition | undefined;
  /** The reason for which this plugin denied the call. */
  denial?: string;
}

type Settled = ToolCall & { outcome: Outcome };

/** A cancelled call may never reach its last stage. */
const MAX_OPEN_CALLS = 4096;

export class Pipeline {
  readonly registry = new Registry();
  readonly #harness: Harness;
  readonly #executions = new Map<string, Execution>();

  readonly observer = new Demand(() => [
    listen("tool:after", (settled, call) => this.#observe(settled, call)),
    this.#harness.feed.sessions.hold(),
  ]);
  readonly gate = this.#createStage(() => listen("tool:gate", (toolCall, call) => this.#decide(toolCall, call)));
  readonly wrapper = this.#createStage(() => listen("tool:wrap", (toolCall, call) => this.#wrap(toolCall, call)));
  readonly reviewer = this.#createStage(() => listen("tool:review", (settled, call) => this.#review(settled, call)));
  /** The host sends this only for the plugin's own tools, so it needs no grant. */
  readonly finalizer = new Demand(() => [listen("tool:finalize", (settled, call) => this.#finalize(settled, call))]);
  /** Appends each call to the session's log before it runs. */
  readonly recorder = this.#createStage(() =>
    listen("tool:before", (toolCall, call) => void this.#enter(toolCall, call)),
  );

  constructor(harness: Harness) {
    this.#harness = harness;
  }

  /** Runs one of the plugin's own tools. */
  async run(name: string, input: ToolCall["input"], call: Call): Promise<Output> {
    const id = call.toolCall ?? String(call.id);
    const toolCall = { id, plugin: this.#harness.name, tool: name, input, session: call.session };
    // Without a later stage, nothing would delete the execution.
    const isTracked = call.toolCall !== undefined && this.finalizer.isHeld;
    const { exec } = isTracked
      ? this.#enter(toolCall, call)
      : (this.#executions.get(id) ?? this.#begin(toolCall, call));
    const tool = this.registry.get(name, exec.agent);
    if (tool === undefined) throw new CellError("not_found", `the session "${exec.agent.id}" has no tool "${name}"`);
    const outerSignal = exec.signal;
    exec.signal = call.signal;
    try {
      // Another plugin's gate may have rewritten the input since `exec` was created.
      return renderOutput(tool, input, await tool.execute(deepFreeze(input), exec as never));
    } catch (thrown) {
      throw fromFailure(convertError(thrown));
    } finally {
      exec.signal = outerSignal;
    }
  }

  /** Each stage needs the observer, which deletes the execution. */
  #createStage(start: () => () => void): Demand {
    return new Demand(() => [start(), this.observer.hold()]);
  }

  #begin({ id, plugin, tool, input, session }: ToolCall, call: Call): Execution {
    const agent = this.#harness.agents.of(session);
    const exec: Exec = {
      callId: CallId(id),
      rootCallId: CallId(id),
      token: Symbol("execution") as ToolExecutionToken,
      name: tool,
      arguments: deepFreeze(input),
      agent,
      signal: call.signal,
      deferContext: (message) => agent.inject(message),
      concludeTurn: () => this.#harness.agents.tell(agent, "conclude", null),
    };
    return { exec, tool: plugin === this.#harness.name ? this.registry.get(tool, agent) : undefined };
  }

  #enter(toolCall: ToolCall, call: Call): Execution {
    let execution = this.#executions.get(toolCall.id);
    if (execution === undefined) {
      execution = this.#begin(toolCall, call);
      if (this.#executions.size >= MAX_OPEN_CALLS)
        this.#executions.delete(this.#executions.keys().next().value as string);
      this.#executions.set(toolCall.id, execution);
      if (toolCall.session !== null && this.observer.isHeld)
        this.#harness.feed.recordCall(execution.exec.agent, toolCall);
    }
    return execution;
  }

  /** The execution as a later stage sees it: with that stage's signal, and the input as it is now. */
  #resume(toolCall: ToolCall, call: Call): Execution {
    const execution = this.#enter(toolCall, call);
    Object.assign(execution.exec, { signal: call.signal, arguments: deepFreeze(toolCall.input) });
    return execution;
  }

  #waterfall<T>(event: string, exec: Exec, ...rest: unknown[]): Promise<T> {
    return this.#harness.root.events.waterfall(scopeTarget(this, exec.agent), event, exec, ...rest);
  }

  async #decide(toolCall: ToolCall, call: Call): Promise<Verdict> {
    const execution = this.#resume(toolCall, call);
    const { exec } = execution;
    const deny = (reason: unknown): Verdict => {
      execution.denial = reason ? String(reason) : "no reason was given";
      return { kind: "deny", reason: execution.denial };
    };
    const monitor = new ReadMonitor(exec.agent.session.header.cwd ?? this.#harness.workspace);
    const decision = await monitor.run(() =>
      this.#waterfall<PreToolDecision | undefined>("tools/pre-execute", exec, async () => ({ kind: "allow" })),
    );
    if (decision === undefined) return deny("a tools/pre-execute listener neither decided nor returned next()");
    if (decision.kind !== "allow" && decision.kind !== "ask") return deny(decision.reason);
    // No approval overrides a guard, so guards run before the approver is asked.
    const objection = await monitor.run(() => this.registry.findObjection(exec as never));
    if (objection !== undefined) return deny(objection);
    if (monitor.denial !== undefined) return deny(`it cannot check calls: ${monitor.denial}`);
    if (decision.kind === "allow") return { kind: "allow" };
    const question = { agent: exec.agent, toolName: exec.name, callId: exec.callId, reason: decision.reason };
    const answer = await this.#harness.feed.askListeners({ ...question, signal: exec.signal });
    if (answer === undefined) return { kind: "ask", reason: decision.reason };
    return answer ? { kind: "allow" } : deny(`approval for the tool "${exec.name}" was refused`);
  }

  async #wrap(toolCall: ToolCall, call: Call): Promise<Outcome> {
    const execution = this.#resume(toolCall, call);
    const { exec } = execution;
    /** The outcome behind each result of `next`, which has fields that a result lacks. */
    const outcomes = new Map<ToolExecutionResult, Outcome>();
    const next = async (): Promise<ToolExecutionResult> => {
      const { signal } = exec;
      const outcome = await request("tools.next", { id: toolCall.id }, { signal }).catch((thrown): Outcome => {
        if (!signal.aborted) throw thrown;
        return { ok: false, error: { code: "cancelled", name: "AbortError", message: "tool call aborted" } };
      });
      const result = toResult(outcome);
      outcomes.set(result, outcome);
      return result;
    };
    const result = await this.#waterfall<ToolExecutionResult | undefined>("tools/execute", exec, next);
    if (!result) throw new TypeError("a tools/execute listener returned no result: return what next() gives");
    this.#addContexts(exec, result.additionalContexts);
    return outcomes.get(result) ?? convertWrapperResult(execution, result, [...outcomes.values()].at(-1));
  }

  async #review(settled: Settled, call: Call): Promise<Outcome | undefined> {
    const execution = this.#resume(settled, call);
    const { exec } = execution;
    const outcome = restoreDenial(execution, settled.outcome);
    const accept = async (): Promise<PostToolDecision> => ({ kind: "accept" });
    const decision = await this.#waterfall<PostToolDecision>("tools/post-execute", exec, toResult(outcome), accept);
    this.#addContexts(exec, decision.additionalContexts);
    if (decision.kind === "block") return createFailure("vetoed", decision.feedback);
    if (decision.value !== undefined) {
      if (decision.content !== undefined)
        throw new TypeError("tools/post-execute cannot replace both value and content");
      if (!outcome.ok) throw new TypeError("tools/post-execute cannot replace the value of a failed result");
      return isDeepStrictEqual(decision.value, outcome.value) ? undefined : replaceValue(execution, decision.value);
    }
    const reviewed = decision.content === undefined ? outcome : redactContent(outcome, decision.content);
    return reviewed === outcome ? undefined : reviewed;
  }

  #finalize(settled: Settled, call: Call): Outcome | undefined {
    const execution = this.#resume(settled, call);
    if (!this.observer.isHeld) this.#executions.delete(settled.id);
    const { exec, tool } = execution;
    if (tool?.finalizeContent === undefined) return undefined;
    const outcome = restoreDenial(execution, settled.outcome);
    try {
      const content = tool.finalizeContent(exec as never, toResult(outcome));
      return content === undefined ? undefined : replaceContent(outcome, content);
    } catch (thrown) {
      return { ok: false, error: convertError(thrown) };
    }
  }

  async #observe(settled: Settled, call: Call): Promise<void> {
    const execution = this.#resume(settled, call);
    this.#executions.delete(settled.id);
    const { exec } = execution;
    const result = toResult(restoreDenial(execution, settled.outcome));
    await this.#harness.agents.notify(exec.agent, "tools/result", exec, result);
    if (settled.session !== null) this.#harness.feed.recordResult(exec.agent, exec.callId, result);
  }

  #addContexts(exec: Exec, messages: UserMessage[] = []): void {
    for (const message of messages) exec.agent.inject(message);
  }
}

/** A plugin recognises its own denial by the reason, to which the host has added a prefix. */
function restoreDenial({ denial }: Execution, outcome: Outcome): Outcome {
  if (outcome.ok || denial === undefined || !outcome.error.message.endsWith(`: ${denial}`)) return outcome;
  return { ok: false, error: { ...outcome.error, message: denial } };
}

/** Only a tool's own cell can validate and render a new value. Elsewhere the value is its own text. */
function replaceValue({ exec, tool }: Execution, value: unknown): Outcome {
  return { ok: true, ...(tool?.output ? renderOutput(tool, exec.arguments, value) : { value }) };
}

/**
 * Converts a result that a `tools/execute` listener created, perhaps from `inner`, the last outcome of `next`.
 * If it changed only one of the value and the content, the other must not keep what it removed.
 */
function convertWrapperResult(execution: Execution, result: ToolExecutionResult, inner: Outcome | undefined): Outcome {
  if (result.isError) return convertFailedResult(result, inner === undefined ? "vetoed" : "plugin_error");
  const { value, content } = result;
  // In the early contract a result is only its content.
  if (value === undefined) return { ok: true, ...createOutput(content, content ?? []) };
  if (!content?.length) return replaceValue(execution, value);
  if (inner?.ok && isDeepStrictEqual(value, inner.value)) return redactContent(inner, content);
  const isContentStale = inner !== undefined && isDeepStrictEqual(content, toResult(inner).content);
  if (isContentStale || execution.tool?.output) return replaceValue(execution, value);
  return { ok: true, ...createOutput(value, content) };
}
