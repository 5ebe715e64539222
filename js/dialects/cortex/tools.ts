// The `tools` export and a definition's capabilities, as tools of the catalog.

import type * as catalog from "../../runtime/catalog.ts";
import { CellError, messageOf } from "../../runtime/errors.ts";
import type { Output } from "../../runtime/protocol.ts";
import { isObject } from "../../runtime/values.ts";
import type { ContextOf } from "./context.ts";
import { paramsSchema, signatureOf } from "./schemas.ts";
import type { Capability, Tool, ToolResult } from "./types.ts";

function toOutput(value: ToolResult): Output {
  if (!isObject(value)) return { value };
  const text = typeof value.output === "string" ? value.output : undefined;
  if (value.success !== false) return { value, text };
  throw new CellError("plugin_error", messageOf(value.error || text || "the tool reported failure"), {
    value,
    stack: undefined,
  });
}

export function adaptTool(tool: Tool, contextOf: ContextOf): catalog.Tool {
  if (typeof tool?.definition?.name !== "string" || typeof tool.execute !== "function") {
    throw new CellError(
      "load_failed",
      `a tool needs a definition with a name, and execute(): got ${Deno.inspect(tool)}`,
    );
  }
  const { name, description, params } = tool.definition;
  return {
    name,
    description,
    inputSchema: paramsSchema(Array.isArray(params) ? params : []),
    run: async (input, call) => toOutput(await tool.execute(input, contextOf(call))),
  };
}

/** A capability is a function, or an object with a `handler` and perhaps an `input` schema. */
export function adaptCapability(name: string, owner: Record<string, unknown>, contextOf: ContextOf): catalog.Tool {
  const capability = owner[name];
  const handler = isObject(capability) ? (capability.handler ?? capability.execute) : capability;
  if (typeof handler !== "function") {
    throw new CellError("load_failed", `the capability "${name}" is not a function: got ${Deno.inspect(capability)}`);
  }
  const self = isObject(capability) ? capability : owner;
  return {
    name,
    ...signatureOf(name, capability as object, handler as Capability),
    run: async (input, call) => ({ value: await handler.call(self, input, contextOf(call)) }),
  };
}
