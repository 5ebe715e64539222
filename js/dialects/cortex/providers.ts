// The `providers` export, as providers of the host's LLM service.

import type * as catalog from "../../runtime/catalog.ts";
import type { JsonObject } from "../../runtime/values.ts";
import type { Provider } from "./types.ts";

export function adaptProvider(
  name: string,
  create: (config: JsonObject) => Provider,
  settings: JsonObject,
): catalog.Provider {
  const provider = create(settings);
  return {
    name,
    defaultModel: provider.defaultModel,
    async complete({ stream, system, ...request }, call) {
      const model = request.model ?? provider.defaultModel ?? name;
      const options = { ...request, model, systemPrompt: system ?? undefined, signal: call.signal };
      if (!stream || provider.stream === undefined) {
        const reply = await provider.complete(options);
        if (stream) call.progress({ type: "chunk", text: reply.content });
        return { ...reply, model: reply.model ?? model };
      }
      let content = "";
      let tokens = {};
      for await (const { delta, tokensIn, tokensOut } of provider.stream(options)) {
        if (tokensIn !== undefined || tokensOut !== undefined) tokens = { tokensIn, tokensOut };
        if (!delta) continue;
        content += delta;
        call.progress({ type: "chunk", text: delta });
      }
      return { content, model, ...tokens };
    },
  };
}
