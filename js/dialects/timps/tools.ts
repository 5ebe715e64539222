// A plugin's tools, in the current form and the early one, as tools of the catalog.

import type { Tool } from "../../runtime/catalog.ts";
import { CellError, messageOf } from "../../runtime/errors.ts";
import type { Output } from "../../runtime/protocol.ts";
import { log } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import { toolsOf } from "../../sdk/timps/registry.ts";
import type { Plugin, PluginContext, ToolSpec } from "../../sdk/timps/types.ts";
import { runInMemoryScope } from "./facts.ts";

type Handler = (params: Record<string, unknown>, ctx: PluginContext) => unknown;

/** Early plugins list whole tools in an array. They return `content`, as text or in blocks. */
type ListedTool = ToolSpec & { execute: Handler };

function fromListed(result: unknown): unknown {
  if (!isObject(result) || !("content" in result)) return result;
  const { content, isError } = result;
  const text = Array.isArray(content) ? content.map((block) => block?.text ?? "").join("\n") : content;
  return isError ? { output: "", error: text } : { output: text };
}

function toOutput(value: unknown): Output {
  if (!isObject(value)) return { value };
  const text = typeof value.output === "string" ? value.output : undefined;
  if (!value.error) return { value, text };
  const message = [messageOf(value.error), text].filter(Boolean).join("\n");
  throw new CellError("plugin_error", message, { value, stack: undefined });
}

function handlersOf(plugin: Plugin): { spec: ToolSpec; handler: Handler }[] {
  if (Array.isArray(plugin.tools)) {
    return plugin.tools.map((spec: ListedTool) => ({
      spec,
      handler: async (params, ctx) => fromListed(await spec.execute(params, ctx)),
    }));
  }
  const paired = toolsOf(plugin);
  const names = new Set([...Object.keys(plugin.tools ?? {}), ...(plugin.manifest.tools ?? []).map(({ name }) => name)]);
  for (const { spec } of paired) names.delete(spec.name);
  for (const name of names) log.warn(`the tool "${name}" is left out: it must be in both manifest.tools and tools`);
  return paired;
}

export function adaptTools(plugin: Plugin, ctx: PluginContext): Tool[] {
  return handlersOf(plugin).map(({ spec, handler }) => ({
    name: spec.name,
    description: spec.description,
    inputSchema: { type: "object", ...spec.parameters },
    run: async (input) => toOutput(await runInMemoryScope(() => handler(input as Record<string, unknown>, ctx))),
  }));
}
