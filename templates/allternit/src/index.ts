import type { ExecutionResult, PluginHost } from "@allternit/plugin-sdk";
import manifest from "../manifest.json" with { type: "json" };

export { manifest };

export async function execute(host: PluginHost, params: { name: string }): Promise<ExecutionResult> {
  return { success: true, content: `${host.config.greeting ?? "Hello"}, ${params.name}!` };
}
