// The plugin's tools, guards and restrictions: those for every agent, under those for one.

import type { Context } from "@deepseek-ai/cordis";
import { AnonymousEntries, NamedEntries, ScopedLayers, type ScopeKey } from "@deepseek-ai/dsh-scope";
import type { ToolExecution, ToolGuard } from "@deepseek-ai/dsh-tools/published";
import type { Definition } from "./results.ts";

class Layer {
  readonly tools = new NamedEntries<Definition>((name) => new Error(`tool "${name}" is already registered`));
  readonly guards = new AnonymousEntries<ToolGuard>();
  /** Each says whether the agent may use a tool of that name. */
  readonly restrictions = new AnonymousEntries<(name: string) => boolean>();

  isEmpty(): boolean {
    return this.tools.isEmpty() && this.guards.isEmpty() && this.restrictions.isEmpty();
  }
}

export class Registry {
  readonly #layers = new ScopedLayers(
    () => new Layer(),
    () => {},
  );

  /** Changes the layer of the caller's scope, until the caller is disposed or undoes it. */
  add(ctx: Context, label: string, change: (layer: Layer) => () => void, hold: () => () => void): () => void {
    const apply = (layer: Layer): (() => void) => {
      const undo = change(layer);
      const release = hold();
      return () => {
        undo();
        release();
      };
    };
    return this.#layers.effect(ctx, apply, { label, notify: false });
  }

  get(name: string, agent?: ScopeKey): Definition | undefined {
    const scoped = this.#layers.peek(agent)?.tools.get(name);
    return scoped ?? (this.admits(name, agent) ? this.#layers.global.tools.get(name) : undefined);
  }

  names(agent?: ScopeKey): string[] {
    return [...this.#layers.merge(agent, (layer) => layer.tools).keys()];
  }

  admits(name: string, agent?: ScopeKey): boolean {
    const layer = this.#layers.peek(agent);
    return !layer || layer.tools.has(name) || [...layer.restrictions.values()].every((admits) => admits(name));
  }

  /** Why the call may not run, if a restriction or a guard objects. */
  findObjection(exec: ToolExecution): string | undefined {
    if (!this.admits(exec.name, exec.agent)) return `the tool "${exec.name}" is not available to this agent`;
    for (const layer of [this.#layers.global, ...this.#layers.chainLayers(exec.agent)]) {
      for (const guard of layer.guards.values()) {
        const reason = guard(exec);
        if (reason !== undefined) return reason;
      }
    }
    return undefined;
  }
}
