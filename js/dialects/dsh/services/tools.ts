// `ctx.tools`: the plugin's own tools go into the catalog, and every call goes through the host.

import { Service } from "@deepseek-ai/cordis";
import type { ToolSchema } from "@deepseek-ai/dsh-llm";
import { type ScopeKey, scopeOf } from "@deepseek-ai/dsh-scope";
import {
  assertSupportedJsonSchema,
  RUN_CODE_NAME,
  type ToolExecutionInput,
  type ToolExecutionResult,
  type ToolGuard,
  type ToolRestriction,
} from "@deepseek-ai/dsh-tools/published";
import { tools as catalog } from "../../../runtime/catalog.ts";
import { fromFailure, toFailure } from "../../../runtime/errors.ts";
import type { Outcome } from "../../../runtime/protocol.ts";
import { surroundings } from "../../../runtime/services.ts";
import { request } from "../../../runtime/wire.ts";
import { MAIN } from "../agents.ts";
import { Demand } from "../demand.ts";
import type { Harness } from "../harness.ts";
import { type Definition, toResult } from "../results.ts";

function check({ name, execute, output }: Definition): void {
  if (typeof name !== "string" || name === "") throw new TypeError("a tool needs a name");
  if (name === RUN_CODE_NAME) throw new Error(`the tool name "${name}" is reserved`);
  if (typeof execute !== "function") throw new TypeError(`the tool "${name}" needs execute(args, exec)`);
  if (output === undefined) return;
  if (typeof output?.render !== "function") throw new TypeError(`the tool "${name}" needs output.render(args, value)`);
  assertSupportedJsonSchema(output.schema);
}

function call(input: ToolExecutionInput): Promise<Outcome> {
  const { name: tool, agent, signal } = input;
  const session = agent === undefined || agent.id === MAIN ? null : agent.id;
  return request("tools.call", { tool, input: input.arguments, session }, { signal });
}

/** The tools of other plugins and of the embedding agent. */
function foreignTools(): Definition[] {
  return surroundings.peers.flatMap((peer) =>
    peer.tools.map(({ inputSchema, ...tool }) => ({
      ...tool,
      parameters: inputSchema,
      async execute(args, exec) {
        const outcome = await call({ ...exec, name: tool.name, arguments: args });
        if (outcome.ok) return outcome.value;
        throw fromFailure(outcome.error);
      },
    })),
  );
}

export function mountTools({ root, pipeline }: Harness): void {
  const { registry } = pipeline;
  /** The catalog has one entry for a name, however many agents have a tool by that name. */
  const listings = new Map<string, Demand>();

  function list({ name, description, parameters: inputSchema, timeoutMs }: Definition): () => void {
    const run = pipeline.run.bind(pipeline, name);
    const listed = listings.get(name);
    const listing = listed?.isHeld
      ? listed
      : new Demand(() => [
          catalog.add({ name, description, inputSchema, timeoutMs, run }),
          () => listings.delete(name),
        ]);
    listings.set(name, listing);
    const release = listing.hold();
    queueMicrotask(() => root.emit("tools/change"));
    return () => {
      release();
      root.emit("tools/change");
    };
  }

  class Tools extends Service {
    register(tool: Definition): () => void {
      check(tool);
      return registry.add(
        this.ctx,
        "tools.register()",
        (layer) => layer.tools.insert(tool.name, tool),
        () => {
          const releases = [list(tool), ...(tool.finalizeContent ? [pipeline.finalizer.hold()] : [])];
          return () => {
            for (const release of releases) release();
          };
        },
      );
    }

    guard(guard: ToolGuard): () => void {
      return registry.add(
        this.ctx,
        "tools.guard()",
        (layer) => layer.guards.append(guard),
        () => pipeline.gate.hold(),
      );
    }

    restrict({ allow, deny }: ToolRestriction): () => void {
      if (scopeOf(this.ctx) === undefined) throw new Error("tools.restrict() needs an agent's context, agent.ctx");
      const admits = (name: string): boolean => (allow?.includes(name) ?? true) && !deny?.includes(name);
      return registry.add(
        this.ctx,
        "tools.restrict()",
        (layer) => layer.restrictions.append(admits),
        () => pipeline.gate.hold(),
      );
    }

    get(name: string, agent?: ScopeKey): Definition | undefined {
      if (!registry.admits(name, agent)) return undefined;
      return registry.get(name, agent) ?? foreignTools().find((tool) => tool.name === name);
    }

    schemas(agent?: ScopeKey): ToolSchema[] {
      const own = registry.names(agent).flatMap((name) => registry.get(name, agent) ?? []);
      const schemas = new Map<string, ToolSchema>();
      for (const { name, description, parameters } of [...own, ...foreignTools()]) {
        if (schemas.has(name) || !registry.admits(name, agent)) continue;
        schemas.set(name, { name, description, parameters: structuredClone(parameters) });
      }
      return [...schemas.values()];
    }

    async execute(input: ToolExecutionInput): Promise<ToolExecutionResult> {
      const fallback = (): "cancelled" | undefined => (input.signal?.aborted ? "cancelled" : undefined);
      return toResult(await call(input).catch((thrown) => ({ ok: false, error: toFailure(thrown, fallback()) })));
    }
  }

  new Tools(root, "tools");
}
