// One agent and one session in the cell for each session of the embedding agent.

import { resolve } from "node:path";
import type { Context } from "@deepseek-ai/cordis";
import type { AgentOptions, AgentStatus } from "@deepseek-ai/dsh-agent";
import type { ContentBlock, UserMessage } from "@deepseek-ai/dsh-llm";
import { createScope, scopeTarget } from "@deepseek-ai/dsh-scope";
import { type Session, SessionId, SessionStore } from "@deepseek-ai/dsh-session";
import { messageOf } from "../../runtime/errors.ts";
import type { Requests } from "../../runtime/protocol.ts";
import { log, report, sessionDirectories, surroundings } from "../../runtime/services.ts";
import { request } from "../../runtime/wire.ts";
import type { Harness } from "./harness.ts";
import { toTextBlocks } from "./results.ts";

/** The agent of calls that name no session, and the usual id in the early contract. */
export const MAIN = "main";
/** The provider that stands for the host's default model. */
export const HOST_PROVIDER = "host";

/** The early contract sends content blocks instead of a message. */
type Said = UserMessage | ContentBlock[] | string;
type MessageKind = Requests["agent.message"][0]["kind"];

export interface Agent {
  readonly id: SessionId;
  readonly options: AgentOptions;
  readonly session: Session;
  /** What is registered through it applies to this agent alone. */
  ctx: Context;
  status: AgentStatus;
  send(message: Said, target?: "next-turn" | "next-step", wakeup?: boolean): void;
  followup(message: Said): void;
  steer(message: Said): void;
  inject(message: Said): void;
  cancel(cause?: unknown): void;
  abort(cause?: unknown): void;
  whenIdle(): Promise<void>;
}

interface Live {
  agent: Agent;
  /** Resolves when the current turn ends. */
  turn?: PromiseWithResolvers<void>;
  close(): Promise<void>;
}

function blocksOf(said: Said): ContentBlock[] {
  if (typeof said === "string") return toTextBlocks(said);
  return Array.isArray(said) ? said : said.content;
}

export class Agents {
  readonly #harness: Harness;
  readonly #live = new Map<string, Live>();
  #sessions?: SessionStore;

  constructor(harness: Harness) {
    this.#harness = harness;
  }

  get sessions(): SessionStore {
    this.#sessions ??= new SessionStore(this.#harness.builtIn);
    return this.#sessions;
  }

  get(id: string): Agent | undefined {
    return this.#live.get(id)?.agent;
  }

  list(): Agent[] {
    return [...this.#live.values()].map(({ agent }) => agent);
  }

  /** The session's agent. A session that was never announced starts here, in the workspace. */
  of(session: string | null, cwd?: string): Agent {
    const id = session ?? MAIN;
    const directory = cwd ?? sessionDirectories.get(id) ?? ".";
    return this.get(id) ?? this.#open(SessionId(id), resolve(this.#harness.workspace, directory));
  }

  async close(id: string): Promise<void> {
    const live = this.#live.get(id);
    this.#live.delete(id);
    sessionDirectories.delete(id);
    live?.turn?.resolve();
    await live?.close();
  }

  async closeAll(): Promise<void> {
    for (const id of [...this.#live.keys()]) await this.close(id);
  }

  async setStatus(agent: Agent, status: AgentStatus): Promise<void> {
    const live = this.#live.get(agent.id);
    if (live === undefined || agent.status === status) return;
    agent.status = status;
    live.turn?.resolve();
    live.turn = status === "running" ? Promise.withResolvers() : undefined;
    await this.announce(agent, "agent/status", { status });
  }

  /** Sends the embedding agent a message. The harness's methods give their caller nothing to await. */
  tell(agent: Agent, kind: MessageKind, content: unknown): void {
    request("agent.message", { session: agent.id, kind, content }).catch((refusal) => log.warn(messageOf(refusal)));
  }

  /** Calls each listener that this agent's scope reaches. One that fails does not stop the others. */
  async notify(agent: Agent, event: string, ...args: unknown[]): Promise<void> {
    const listeners = this.#harness.root.events.dispatch("emit", [scopeTarget(this, agent), event]);
    await Promise.all(
      listeners.map(async (listener) => {
        try {
          await listener(...args);
        } catch (thrown) {
          report(`a listener of ${event} failed`, thrown);
        }
      }),
    );
  }

  /**
   * Emits an event that both contracts have. Today's listeners take `({agent, ...fields})` and early
   * ones `(agent, ...fields)`, so the payload inherits from the agent and the fields follow it.
   */
  announce(agent: Agent, event: string, fields: object = {}): Promise<void> {
    const payload: unknown = Object.assign(Object.create(agent), { agent }, fields);
    return this.notify(agent, event, payload, ...Object.values(fields));
  }

  #open(id: SessionId, cwd: string): Agent {
    const session = this.sessions.prepare(id, { meta: { cwd } });
    const agent = this.#create(session);
    const scope = createScope(this.#harness.root, agent);
    agent.ctx = scope.ctx.extend({ agent });
    const leave = this.sessions.enter(session);
    const close = async (): Promise<void> => {
      await this.announce(agent, "agent/disposed");
      await scope.dispose();
      await this.sessions.flush(session).catch((thrown) => report("a listener of session/flush failed", thrown));
      leave();
    };
    this.#live.set(id, { agent, close });
    this.sessions.announce(session);
    void this.announce(agent, "agent/created");
    void this.announce(agent, "agent/session-start", { source: "startup" });
    return agent;
  }

  #create(session: Session): Agent {
    const say = (kind: MessageKind) => (message: Said) => this.tell(agent, kind, blocksOf(message));
    const cancel = (cause?: unknown): void => this.tell(agent, "cancel", cause);
    const agent: Agent = {
      id: session.id,
      options: { provider: HOST_PROVIDER, model: surroundings.model ?? undefined },
      session,
      ctx: this.#harness.root,
      status: "idle",
      send(message, target = "next-turn", wakeup = true) {
        const waking = target === "next-turn" ? "send" : "steer";
        say(wakeup ? waking : "inject")(message);
      },
      followup: say("send"),
      steer: say("steer"),
      inject: say("inject"),
      cancel,
      abort: cancel,
      whenIdle: async () => await this.#live.get(session.id)?.turn?.promise,
    };
    return agent;
  }
}
