// `PluginRegistry`: a set of plugins inside one cell, for authors' tests and plugins that bundle others.

import { assertKnownPermissions, declaredBy } from "./permissions.ts";
import type {
  CommandHandler,
  HookHandler,
  HookName,
  Permission,
  Plugin,
  PluginManifest,
  ToolHandler,
  ToolSpec,
} from "./types.ts";

interface Tool {
  spec: ToolSpec;
  handler: ToolHandler;
}

/** A tool needs both an entry in the manifest and a function. */
export function toolsOf({ manifest, tools }: Plugin): Tool[] {
  return (manifest.tools ?? []).flatMap((spec) => {
    const handler = tools?.[spec.name];
    return typeof handler === "function" ? [{ spec, handler }] : [];
  });
}

export class PluginRegistry {
  readonly #plugins = new Map<string, Plugin>();

  register(plugin: Plugin): void {
    const { name } = plugin.manifest;
    if (this.has(name)) throw new Error(`Plugin "${name}" is already registered`);
    assertKnownPermissions(plugin);
    this.#plugins.set(name, plugin);
  }

  unregister(name: string): boolean {
    return this.#plugins.delete(name);
  }

  get(name: string): Plugin | undefined {
    return this.#plugins.get(name);
  }

  has(name: string): boolean {
    return this.#plugins.has(name);
  }

  size(): number {
    return this.#plugins.size;
  }

  list(): PluginManifest[] {
    return this.#collect((plugin) => [plugin.manifest]);
  }

  permissionsOf(name: string): Permission[] {
    return declaredBy(this.get(name));
  }

  allTools(): (Tool & { pluginName: string; permissions: Permission[] })[] {
    return this.#collect((plugin) =>
      toolsOf(plugin).map((tool) => ({ pluginName: plugin.manifest.name, permissions: declaredBy(plugin), ...tool })),
    );
  }

  resolveCommand(command: string): { plugin: Plugin; handler: CommandHandler }[] {
    return this.#resolve((plugin) => plugin.commands?.[command]);
  }

  resolveHooks(event: HookName): { plugin: Plugin; handler: HookHandler }[] {
    return this.#resolve((plugin) => plugin.hooks?.[event]);
  }

  #resolve<Handler>(handlerOf: (plugin: Plugin) => Handler | undefined): { plugin: Plugin; handler: Handler }[] {
    return this.#collect((plugin) => {
      const handler = handlerOf(plugin);
      return handler ? [{ plugin, handler }] : [];
    });
  }

  #collect<T>(from: (plugin: Plugin) => T[]): T[] {
    return [...this.#plugins.values()].flatMap(from);
  }
}
