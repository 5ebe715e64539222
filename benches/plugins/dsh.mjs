import { defineTool } from "@deepseek-ai/dsh-tools";

export const inject = ["tools"];

export function apply(ctx) {
  ctx.tools.register(
    defineTool({
      name: "run",
      description: "Greets",
      parameters: { who: { type: "string", required: true } },
      output: { schema: { type: "string" }, render: (_args, text) => [{ type: "text", text }] },
      execute: async ({ who }) => `Hello, ${who}`,
    }),
  );
}
