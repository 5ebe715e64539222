// The six hooks, fed by the host's events. They observe: nothing that they do changes a call.

import { listen } from "../../runtime/catalog.ts";
import type { Outcome } from "../../runtime/protocol.ts";
import { log, report } from "../../runtime/services.ts";
import type { HookName, Plugin, PluginContext, ToolResult } from "../../sdk/timps/types.ts";
import { textOf } from "../outcome.ts";
import { runInMemoryScope } from "./facts.ts";

const NAMES: HookName[] = ["before:run", "after:run", "before:tool", "after:tool", "on:error", "on:session:end"];

function toResult(outcome: Outcome): ToolResult {
  return outcome.ok ? { output: textOf(outcome) } : { output: "", error: outcome.error.message };
}

export function installHooks(hooks: NonNullable<Plugin["hooks"]>, ctx: PluginContext): void {
  for (const name of Object.keys(hooks) as HookName[]) {
    if (!NAMES.includes(name)) log.warn(`the hook "${name}" never fires: the hooks are ${NAMES.join(", ")}`);
  }

  const has = (name: HookName): boolean => typeof hooks[name] === "function";
  const fire = async (name: HookName, payload: object): Promise<void> => {
    try {
      await runInMemoryScope(() => hooks[name]?.(name, payload, ctx));
    } catch (thrown) {
      report(`the hook ${name} failed`, thrown);
    }
  };

  if (has("before:run")) listen("agent:turn-start", ({ input }) => fire("before:run", { input }));
  if (has("after:run")) listen("agent:turn-end", ({ input, output }) => fire("after:run", { input, output }));
  if (has("on:error")) listen("agent:error", ({ message }) => fire("on:error", { message }));
  if (has("on:session:end")) listen("session:end", () => fire("on:session:end", {}));
  if (has("before:tool")) listen("tool:before", ({ tool, input }) => fire("before:tool", { tool, params: input }));
  if (has("after:tool") || has("on:error")) {
    listen("tool:after", async ({ tool, input, outcome }) => {
      await fire("after:tool", { tool, params: input, result: toResult(outcome) });
      if (!outcome.ok) await fire("on:error", { message: outcome.error.message, tool });
    });
  }
}
