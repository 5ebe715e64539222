// What the embedding agent reports, played into the cell as the harness's agent loop would.

import type { PreStepDecision } from "@deepseek-ai/dsh-agent";
import {
  type CallId,
  type ContentBlock,
  createAssistantMessage,
  createToolResultMessage,
  createUserMessage,
  type UserMessage,
} from "@deepseek-ai/dsh-llm";
import { scopeTarget } from "@deepseek-ai/dsh-scope";
import { isSurfaceEligibleType } from "@deepseek-ai/dsh-session";
import type { ToolExecutionResult } from "@deepseek-ai/dsh-tools/published";
import type { ApprovalOutcome } from "@deepseek-ai/dsh-user-approval";
import { listen } from "../../runtime/catalog.ts";
import type { Hooks, ToolCall } from "../../runtime/protocol.ts";
import { encode, isObject, type Json } from "../../runtime/values.ts";
import { type Agent, HOST_PROVIDER } from "./agents.ts";
import { Demand } from "./demand.ts";
import type { Harness } from "./harness.ts";
import { joinBlocks, toTextBlocks } from "./results.ts";

export interface Question {
  agent: Agent;
  toolName: string;
  callId?: string;
  reason?: string;
  signal?: AbortSignal;
}

interface Position {
  turn: number;
  step: number;
}

/** The reply to the embedder if `agent/pre-step` rewrote or removed its message: what the step has in place of it. */
type Replacement = { messages: ContentBlock[][] } | undefined;

/** An embedder may write a message as text, `{text}`, `{content}`, or content blocks. */
function contentOf(written: Json): ContentBlock[] {
  if (Array.isArray(written)) return written as unknown as ContentBlock[];
  if (typeof written === "string") return toTextBlocks(written);
  const inner = isObject(written) ? (written.content ?? written.text) : undefined;
  return inner === undefined ? toTextBlocks(encode(written)) : contentOf(inner);
}

function userMessage(written: Json): UserMessage {
  const own = isObject(written) && !Array.isArray(written) && "source" in written ? written : {};
  return { ...createUserMessage({ content: contentOf(written), source: { kind: "user" } }), ...own };
}

export class Feed {
  readonly #harness: Harness;
  readonly #positions = new WeakMap<Agent, Position>();

  /** Sessions, their turns and their messages. */
  readonly sessions = new Demand(() => [
    listen("session:start", ({ session, cwd }) => {
      this.#harness.agents.of(session, cwd);
    }),
    listen("session:end", ({ session }) => this.#harness.agents.close(session)),
    listen("session:event", (event, { signal }) => this.#event(event, signal)),
    listen("agent:turn-start", (turn, { signal }) => this.#startTurn(turn, signal)),
    listen("agent:turn-end", (turn, { signal }) => this.#endTurn(turn, signal)),
    listen("agent:error", ({ session = null, message }) => {
      const agent = this.#harness.agents.of(session);
      return this.#harness.agents.announce(agent, "agent/error", { ...this.#at(agent), error: new Error(message) });
    }),
  ]);

  /** The frequent events too: stream chunks and tool calls. */
  readonly everything = new Demand(() => [
    this.sessions.hold(),
    this.#harness.pipeline.recorder.hold(),
    listen("agent:chunk", (chunk) => this.#chunk(chunk)),
  ]);

  readonly approvals = new Demand(() => [
    listen("approval", ({ tool, reason, session }, { signal }) =>
      this.askListeners({ agent: this.#harness.agents.of(session), toolName: tool, reason, signal }),
    ),
  ]);

  constructor(harness: Harness) {
    this.#harness = harness;
  }

  /** The answer of this plugin's `approval/request` listeners, or none if they pass it on. */
  async askListeners(question: Question): Promise<boolean | undefined> {
    const outcome = await this.ask(question, async () => "unavailable");
    return outcome === "unavailable" ? undefined : outcome === "allowed-once";
  }

  async ask(question: Question, last: () => Promise<ApprovalOutcome>): Promise<ApprovalOutcome> {
    const target = scopeTarget(this, question.agent);
    return (await this.#harness.root.events.waterfall(target, "approval/request", question, last)) ?? "unavailable";
  }

  recordCall(agent: Agent, { id, tool, input }: ToolCall): void {
    this.#append(agent, "tool/call", { ...this.#at(agent), callId: id, name: tool, arguments: encode(input) });
  }

  recordResult(agent: Agent, callId: CallId, { content, isError, error }: ToolExecutionResult): void {
    const message = createToolResultMessage({ callId, content, isError });
    this.#append(agent, "tool/result", { ...this.#at(agent), message, ...(error?.info && { error: error.info }) });
  }

  #at(agent: Agent): Position {
    const position = this.#positions.get(agent) ?? { turn: 0, step: 0 };
    this.#positions.set(agent, position);
    return position;
  }

  #append(agent: Agent, type: string, data: unknown): void {
    const session = agent.session as { append(type: string, data: unknown, intent?: object): unknown };
    session.append(type, data, isSurfaceEligibleType(type) ? { surfaceOp: "append" } : undefined);
  }

  #appendAnswer(agent: Agent, written: Json): void {
    const source = { provider: HOST_PROVIDER, model: agent.options.model ?? "unknown" };
    const message = createAssistantMessage({ content: contentOf(written), source });
    this.#append(agent, "assistant/message", { ...this.#at(agent), message });
  }

  async #event({ session, type, data }: Hooks["session:event"][0], signal: AbortSignal): Promise<void> {
    const agent = this.#harness.agents.of(session);
    if (type === "user/message") this.#append(agent, type, userMessage(data));
    else if (type === "assistant/message" && !(isObject(data) && "message" in data)) this.#appendAnswer(agent, data);
    else if (type === "step/start") await this.#startStep(agent, [], signal);
    else this.#append(agent, type, data ?? {});
  }

  async #startTurn({ session, input }: Hooks["agent:turn-start"][0], signal: AbortSignal): Promise<Replacement> {
    const { agents } = this.#harness;
    const agent = agents.of(session);
    const turn = this.#at(agent).turn + 1;
    this.#positions.set(agent, { turn, step: 0 });
    await agents.setStatus(agent, "running");
    this.#append(agent, "turn/start", { turn });
    await agents.notify(agent, "agent/turn-start", agent, turn);
    return await this.#startStep(agent, input === undefined || input === null ? [] : [userMessage(input)], signal);
  }

  /** The embedder has the user's message already, so it hears only of what a listener adds, replaces or rejects. */
  async #startStep(agent: Agent, messages: UserMessage[], signal: AbortSignal): Promise<Replacement> {
    const position = this.#at(agent);
    position.step += 1;
    const decision: PreStepDecision = await this.#harness.root.events.waterfall(
      scopeTarget(this, agent),
      "agent/pre-step",
      { agent, messages: [...messages], ...position, signal },
      async () => ({ kind: "enter", messages: [...messages] }),
    );
    if (decision.kind === "reject") {
      agent.cancel("the step was rejected");
      return undefined;
    }
    this.#append(agent, "step/start", position);
    const retained = decision.messages.map((message) => joinBlocks(message.content));
    const isReplaced = messages.some((message) => !retained.includes(joinBlocks(message.content)));
    const known = new Set(messages.map((message) => joinBlocks(message.content)));
    for (const message of decision.messages) {
      this.#append(agent, "user/message", message);
      if (!isReplaced && !known.has(joinBlocks(message.content))) agent.inject(message);
    }
    await this.#harness.agents.notify(agent, "agent/step-start", agent, position.turn, position.step);
    return isReplaced ? { messages: decision.messages.map((message) => [...message.content]) } : undefined;
  }

  async #endTurn({ session, output }: Hooks["agent:turn-end"][0], signal: AbortSignal): Promise<void> {
    const { agents } = this.#harness;
    const agent = agents.of(session);
    const { turn, step } = this.#at(agent);
    const reason = { kind: "completed" };
    if (output !== undefined && output !== null) this.#appendAnswer(agent, output);
    this.#append(agent, "step/end", { turn, step });
    await agents.notify(agent, "agent/step-end", agent, turn, step);
    await agents.notify(agent, "agent/turn-stopping", { agent, turn, signal });
    this.#append(agent, "turn/end", { turn, reason });
    await agents.notify(agent, "agent/turn-end", agent, turn, reason);
    await agents.setStatus(agent, "idle");
  }

  async #chunk({ session, chunk, ...given }: Hooks["agent:chunk"][0]): Promise<void> {
    const agent = this.#harness.agents.of(session);
    const turn = given.turn ?? this.#at(agent).turn;
    const step = given.step ?? this.#at(agent).step;
    this.#append(agent, "assistant/chunk", { turn, step, chunk });
    await this.#harness.agents.notify(agent, "agent/stream-chunk", agent, turn, step, chunk);
  }
}
