// The plugin that `exercise.ts` loads. It does nothing, in each of the ways that most plugins do.

import { join } from "node:path";

interface Context {
  config: { get(key: string): unknown };
  logger: { info(message: string): void };
  host: { unregisterTool(name: string): void };
}

export default { capabilities: { capability: () => [{ text: join("a", "b") }] } };

export const tools = [
  { definition: { name: "tool", params: [{ name: "p" }] }, execute: () => ({ success: true, output: "" }) },
];

export const onLoad = (ctx: Context): void => ctx.logger.info(String(ctx.config.get("key")));
export const onUnload = (ctx: Context): void => ["capability", "tool"].forEach(ctx.host.unregisterTool);
