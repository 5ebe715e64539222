// `@allternit/plugin-sdk`.

import { readdir, readFile } from "node:fs/promises";
import { join } from "node:path";
import { pathToFileURL } from "node:url";
import { script } from "../../dialects/allternit/script.ts";
import { CellError } from "../../runtime/errors.ts";
import { report } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import { mainExport } from "../import.ts";
import type {
  Adapter,
  AdapterEntry,
  ExecutionContext,
  ExecutionResult,
  Plugin,
  PluginHost,
  PluginManifest,
} from "./types.ts";

export * from "./adapters.ts";
export type * from "./types.ts";

export abstract class BasePlugin implements Plugin {
  abstract readonly manifest: PluginManifest;
  declare protected host: PluginHost;

  constructor() {
    script.note(({ made }) => made.add(this));
  }

  /** `src/cell/loader/subclasses.rs` calls this on the classes that a script keeps to itself. */
  static [Symbol.for("plugcell.declared")](this: new () => Plugin): void {
    // biome-ignore lint/complexity/noThisInStatic: it is the subclass that is wanted.
    script.note(({ declared }) => declared.add(this));
  }

  async initialize(host: PluginHost): Promise<void> {
    this.host = host;
    await this.onInit?.();
  }

  abstract execute(name: string, params: Record<string, unknown>, context: ExecutionContext): Promise<ExecutionResult>;

  /** Here so that an override can call `super.destroy()`. */
  async destroy(): Promise<void> {}

  protected onInit?(): Promise<void>;
}

export class PluginRegistry {
  readonly #plugins = new Map<string, Plugin>();

  /** Replaces any plugin of the same id. */
  register(plugin: Plugin): void {
    this.#plugins.set(plugin.manifest.id, plugin);
    script.note(({ made }) => made.add(plugin));
  }

  get(id: string): Plugin | undefined {
    return this.#plugins.get(id);
  }

  list(): Plugin[] {
    return [...this.#plugins.values()];
  }

  /** Constructs the default export of each subfolder's `index.js`. One that fails is logged. */
  async loadFromDirectory(directory: string): Promise<void> {
    const entries = await readdir(directory, { withFileTypes: true });
    const folders = entries.filter((entry) => entry.isDirectory()).map(({ name }) => name);
    for (const folder of folders.sort()) {
      const path = join(directory, folder, "index.js");
      try {
        const Class = mainExport(await import(pathToFileURL(path).href));
        if (typeof Class === "function") this.register(Reflect.construct(Class, []));
      } catch (thrown) {
        report(`${path} could not be loaded`, thrown);
      }
    }
  }
}

/** `start` hands the script's plugin to the host, which starts the adapters when it activates the plugin. */
export class PluginRuntime {
  readonly registry = new PluginRegistry();
  readonly #adapters: AdapterEntry[];

  constructor({ adapters = [], plugins = [] }: { adapters?: (AdapterEntry | Adapter)[]; plugins?: Plugin[] } = {}) {
    this.#adapters = adapters.map((entry) => ("adapter" in entry ? entry : { name: entry.name, adapter: entry }));
    for (const plugin of plugins) this.register(plugin);
  }

  register(plugin: Plugin): void {
    this.registry.register(plugin);
  }

  async start(): Promise<void> {
    script.note(({ adapters, served }) => {
      adapters.push(...this.#adapters);
      for (const plugin of this.registry.list()) served.add(plugin);
    });
  }
}

export const utils = {
  validateManifest(manifest: unknown): manifest is PluginManifest {
    return (
      isObject(manifest) &&
      isObject(manifest.provides) &&
      ["id", "name", "version", "runtime"].every((key) => typeof manifest[key] === "string")
    );
  },

  async loadManifest(path: string | URL): Promise<PluginManifest> {
    return JSON.parse((await readFile(path, "utf8")).replace(/^\uFEFF/, ""));
  },

  async packagePlugin(): Promise<void> {
    throw new CellError("unavailable", "utils.packagePlugin is not built in", { help: "run `plugcell pack`" });
  },
};
