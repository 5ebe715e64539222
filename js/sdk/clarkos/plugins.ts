// The framework's helpers for checking, loading and ordering plugins.

import { messageOf } from "../../runtime/errors.ts";
import { isObject } from "../../runtime/values.ts";
import { locate, mainExport } from "../import.ts";
import type { Plugin, PluginMeta } from "./types.ts";

/** Why the value is not a plugin, if it is not. */
export function faultOf(plugin: unknown): string | undefined {
  if (!isObject(plugin)) return "it must be an object";
  const blank = ["name", "version"].find((key) => typeof plugin[key] !== "string" || plugin[key] === "");
  if (blank !== undefined) return `\`${blank}\` must be a string that is not empty`;
  const { actions = {}, dependencies = [] } = plugin;
  if (!isObject(actions)) return "`actions` must be an object of functions";
  if (!Array.isArray(dependencies)) return "`dependencies` must be a list of plugins' names";
  const broken = [
    ...["init", "cleanup", "onTick"].filter((key) => plugin[key] !== undefined).map((key) => [key, plugin[key]]),
    ...Object.entries(actions).map(([name, action]) => [`actions.${name}`, action]),
  ].find(([, member]) => typeof member !== "function");
  return broken && `\`${broken[0]}\` must be a function`;
}

export function validatePlugin(plugin: unknown): plugin is Plugin {
  return faultOf(plugin) === undefined;
}

export function definePlugin<P extends Plugin>(plugin: P): P {
  const fault = faultOf(plugin);
  if (fault !== undefined) throw new TypeError(`Invalid plugin definition: ${fault}`);
  return plugin;
}

export function getPluginMeta({ name, version, description, dependencies }: PluginMeta): PluginMeta {
  return { name, version, description, dependencies };
}

export async function loadPlugin(path: string | URL): Promise<{ success: boolean; plugin?: Plugin; error?: string }> {
  try {
    return { success: true, plugin: definePlugin(mainExport(await import(locate(path).href)) as Plugin) };
  } catch (thrown) {
    return { success: false, error: `Failed to load plugin from "${path}": ${messageOf(thrown)}` };
  }
}

/** Each plugin comes after those that it depends on. A dependency that is not in the list is passed over. */
export function sortPluginsByDependencies(plugins: Plugin[]): Plugin[] {
  const named = new Map(plugins.map((plugin) => [plugin.name, plugin]));
  const sorted = new Set<Plugin>();
  const place = (plugin: Plugin | undefined, dependents: string[]): void => {
    if (plugin === undefined || sorted.has(plugin)) return;
    const chain = [...dependents, plugin.name];
    if (dependents.includes(plugin.name)) throw new Error(`Circular dependency detected: ${chain.join(" -> ")}`);
    for (const name of plugin.dependencies ?? []) place(named.get(name), chain);
    sorted.add(plugin);
  };
  for (const plugin of plugins) place(plugin, []);
  return [...sorted];
}
