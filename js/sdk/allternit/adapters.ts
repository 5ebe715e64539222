// The SDK's adapters. None listens by itself: each hands its plugin to the host, whose surface of
// the same kind serves it.

import { createContext } from "../../dialects/allternit/execution.ts";
import { host, VERSION } from "../../dialects/allternit/host.ts";
import { normalise, summarise } from "../../dialects/allternit/result.ts";
import { script } from "../../dialects/allternit/script.ts";
import { asPlugin } from "../../dialects/allternit/shapes.ts";
import { log } from "../../runtime/services.ts";
import type { Adapter, AdapterInstance, Plugin } from "./types.ts";

type Endpoint = ReturnType<AdapterInstance["getEndpoint"]>;

abstract class HostAdapter implements Adapter {
  abstract readonly name: string;
  readonly version = VERSION;
  protected abstract readonly endpoint: Endpoint;

  canActivate(): boolean {
    return true;
  }

  async initialize(plugin: Plugin): Promise<AdapterInstance> {
    const { name, endpoint } = this;
    const surface = endpoint.command?.join(" ") ?? "the embedding API";
    script.note(({ served }) => served.add(plugin));
    return {
      start: async () => log.debug(`the ${name} adapter is served by ${surface}, with that surface's own settings`),
      stop: async () => log.debug(`the ${name} adapter stops with ${surface}`),
      getEndpoint: () => endpoint,
    };
  }
}

export class McpAdapter extends HostAdapter {
  readonly name = "mcp";
  protected readonly endpoint: Endpoint = { type: "stdio", command: ["plugcell", "mcp"] };
}

export class HttpAdapter extends HostAdapter {
  readonly name = "http";
  protected readonly endpoint: Endpoint = { type: "http", command: ["plugcell", "serve"] };
}

export class CliAdapter extends HostAdapter {
  readonly name = "cli";
  protected readonly endpoint: Endpoint = { type: "stdio", command: ["plugcell", "call"] };
}

export class VSCodeAdapter extends HostAdapter {
  readonly name = "vscode";
  protected readonly endpoint: Endpoint = { type: "stdio", command: ["plugcell", "rpc"] };
}

export class NativeAdapter extends HostAdapter {
  readonly name = "allternit";
  protected readonly endpoint: Endpoint = { type: "custom" };
}

export class LangChainAdapter extends HostAdapter {
  readonly name = "langchain";
  protected readonly endpoint: Endpoint = { type: "stdio", command: ["plugcell", "rpc"] };

  override async initialize(plugin: Plugin): Promise<AdapterInstance & { tool: AllternitTool }> {
    return { ...(await super.initialize(plugin)), tool: new AllternitTool(plugin) };
  }
}

/** A plugin's first function in the shape of a LangChain tool, for code in the same cell. */
export class AllternitTool {
  readonly name: string;
  readonly description: string;
  readonly #plugin: Plugin;
  readonly #function: string;
  #initialized?: Promise<void>;

  constructor(plugin: Plugin) {
    const { id, description = "", provides } = plugin.manifest;
    const [first] = provides?.functions ?? [];
    this.name = id;
    this.description = `${description}\n\nInput schema: ${JSON.stringify(first?.parameters ?? {})}`.trim();
    this.#plugin = asPlugin(plugin);
    this.#function = first?.name ?? "execute";
  }

  async initialize(): Promise<void> {
    this.#initialized ??= this.#plugin.initialize?.(host);
    await this.#initialized;
  }

  async call(input: Record<string, unknown>): Promise<string> {
    await this.initialize();
    const result = normalise(await this.#plugin.execute(this.#function, input, createContext({ source: "langchain" })));
    if (result.error) throw new Error(result.error.message);
    return summarise(result);
  }
}
