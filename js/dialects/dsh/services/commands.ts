// `ctx.commands`: the harness's own registry of slash commands, mirrored into the catalog.

import type { Agent } from "@deepseek-ai/dsh-agent";
import { CommandRuntime } from "@deepseek-ai/dsh-commands";
import { type Command, commands as catalog } from "../../../runtime/catalog.ts";
import { CellError } from "../../../runtime/errors.ts";
import type { Harness } from "../harness.ts";

export function mountCommands({ root, builtIn, agents }: Harness): void {
  const commands = new CommandRuntime(builtIn);

  const runner =
    (name: string): Command["run"] =>
    async ({ argv }, { session, signal }) => {
      const agent = agents.of(session);
      const execution = await commands.execute(agent as unknown as Agent, [`/${name}`, ...argv].join(" "), [], signal);
      if (execution === undefined) throw new CellError("not_found", `the session "${agent.id}" has no /${name}`);
      const { result } = execution;
      if (result.kind === "success") return { value: result, text: result.text ?? "" };
      throw new CellError("plugin_error", result.text, { value: result, stack: undefined });
    };

  root.on("commands/change", () => {
    const listed = [undefined, ...agents.list()].flatMap((agent) => commands.list(agent as unknown as Agent));
    const names = new Set(listed.map(({ name }) => name));
    for (const { name } of catalog.list()) if (!names.has(name)) catalog.remove(name);
    for (const { name, description, input } of listed) {
      if (!catalog.has(name)) catalog.add({ name, description, usage: input?.hint, run: runner(name) });
    }
  });
}
