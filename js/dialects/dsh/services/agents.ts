// `ctx.agents`, `ctx.sessions` and `ctx.approval`: the plugin's view of the embedding agent.

import type { ApprovalOutcome } from "@deepseek-ai/dsh-user-approval";
import { CellError } from "../../../runtime/errors.ts";
import { request } from "../../../runtime/wire.ts";
import { MAIN } from "../agents.ts";
import type { Question } from "../feed.ts";
import type { Harness } from "../harness.ts";

export function mountAgents({ root, agents, feed }: Harness): void {
  const refuse = (method: string) => (): never => {
    throw new CellError("unavailable", `agents.${method}() is not available: only the embedding agent starts agents`);
  };
  feed.sessions.hold();
  root.provide("agents", {
    // An early plugin that asks for `main` means whichever agent the user is talking to.
    get: (id: string) => agents.get(id) ?? (id === MAIN ? (agents.list().at(-1) ?? agents.of(MAIN)) : undefined),
    list: () => agents.list(),
    roots: () => agents.list(),
    create: refuse("create"),
    resume: refuse("resume"),
  });
}

export function mountSessions({ agents, feed }: Harness): void {
  feed.everything.hold();
  // Reading the store starts it, and it provides itself.
  void agents.sessions;
}

async function askHost({ agent, toolName: tool, reason, signal }: Question): Promise<ApprovalOutcome> {
  const answer = await request("approval.request", { tool, reason, session: agent?.id }, { signal });
  if (answer === null) return "unavailable";
  return answer ? "allowed-once" : "rejected";
}

export function mountApproval({ root, feed }: Harness): void {
  root.provide("approval", {
    config: { policy: "ask" },
    async request(question: Question): Promise<ApprovalOutcome> {
      try {
        return await feed.ask(question, () => askHost(question));
      } catch (thrown) {
        if (question.signal?.aborted) return "cancelled";
        root.logger.warn(thrown);
        return "unavailable";
      }
    },
  });
}
