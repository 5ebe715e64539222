import type { Context } from "@deepseek-ai/cordis";
import { defineTool } from "@deepseek-ai/dsh-tools";

export const name = "my-plugin";
export const inject = ["tools"];

export function apply(ctx: Context, config: { greeting?: string }): void {
  ctx.tools.register(
    defineTool({
      name: "greet",
      description: "Greets someone by name.",
      parameters: { name: { type: "string", description: "Whom to greet.", required: true } },
      output: { schema: { type: "string" }, render: (_args, text) => [{ type: "text", text }] },
      execute: async (args) => `${config.greeting ?? "Hello"}, ${args.name}!`,
    }),
  );
}
