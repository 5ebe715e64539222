// `@deepseek-ai/dsh-tools` as published, with a `defineTool` that also takes the early contract.

import * as published from "@deepseek-ai/dsh-tools/published";
import { isObject } from "../../runtime/values.ts";

export * from "@deepseek-ai/dsh-tools/published";
export { default } from "@deepseek-ai/dsh-tools/published";

type Options = Parameters<typeof published.defineTool>[0];

/** The early contract let an object leave out `additionalProperties`, which is now required. */
function completeSpec(spec: unknown): unknown {
  if (!isObject(spec)) return spec;
  return {
    ...(spec.type === "object" && { additionalProperties: true }),
    ...spec,
    ...(isObject(spec.properties) && { properties: completeSpecs(spec.properties) }),
    ...(isObject(spec.items) && { items: completeSpec(spec.items) }),
  };
}

function completeSpecs(specs: object): object {
  return Object.fromEntries(Object.entries(specs).map(([name, spec]) => [name, completeSpec(spec)]));
}

/** An early tool has no `output`: its `execute` returns content blocks. */
export function defineTool(options: Options): Partial<published.ToolDefinition> {
  if (options.output !== undefined) return published.defineTool(options);
  const { output: _, ...tool } = published.defineTool({
    ...options,
    parameters: completeSpecs(options.parameters ?? {}) as Options["parameters"],
    output: { schema: { type: "json" }, render: () => [] },
  });
  return tool;
}
