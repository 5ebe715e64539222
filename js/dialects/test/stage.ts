// A cell has one catalog, one state and one config, and a test file may start its plugin many
// times. Each start is a scene, and the stage holds one scene at a time.

import { commands, hooks, providers, tools } from "../../runtime/catalog.ts";
import type { MemoryEntry, Setup } from "../../runtime/protocol.ts";
import { config, state } from "../../runtime/services.ts";
import type { JsonObject } from "../../runtime/values.ts";
import { request } from "../../runtime/wire.ts";
import type { CannedNetwork } from "./fetch.ts";

declare module "../../runtime/protocol.ts" {
  /** `src/host/rehearsal.rs` serves these, to test files only. */
  interface Requests {
    /** Makes a memory with these entries, and gives its number. */
    "test.seed": [Partial<MemoryEntry>[], number];
    /** Makes that memory the one that the cell sees. */
    "test.recall": [number, null];
    /** Checks and records a URL as `fetch` would. */
    "test.fetch": [string, null];
  }
}

/** The command that belongs to the test file, whatever the scene. */
export const RUNNER = "plugcell:test";

export interface Scene {
  config: JsonObject;
  state: JsonObject;
  memory: number;
  network?: CannedNetwork;
  /** Each puts back something that the scene had in the catalog. */
  restore: (() => void)[];
  close(): Promise<void>;
}

interface Shelf<T> {
  list(): T[];
  add(item: T): unknown;
  remove(name: string): void;
}

function clear<T extends { name: string }>(shelf: Shelf<T>): (() => void)[] {
  const items = shelf.list().filter(({ name }) => name !== RUNNER);
  for (const { name } of items) shelf.remove(name);
  return items.map((item) => () => void shelf.add(item));
}

class Stage {
  /** Undefined outside `plugcell test`. */
  setup?: Setup;
  /** The manifest's defaults, under the command line's settings. */
  settings: JsonObject = {};
  current?: Scene;
  readonly scenes = new Set<Scene>();
  readonly #playing = new Set<Promise<unknown>>();
  #pending = 0;
  #queue: Promise<unknown> = Promise.resolve();

  open(setup: Setup): void {
    this.setup = setup;
    this.settings = config.all();
  }

  get isBusy(): boolean {
    return this.#pending > 0;
  }

  /** Counts work that a script which does not await it must still be given time for. */
  async track<T>(work: Promise<T>): Promise<T> {
    this.#pending++;
    try {
      return await work;
    } finally {
      this.#pending--;
    }
  }

  /** Work in one scene overlaps. Work in another waits until that is done. */
  async play<T>(scene: Scene, work: () => Promise<T>): Promise<T> {
    const begun = this.#queue.then(async () => {
      if (this.current !== scene) await this.#change(scene);
      const playing = work();
      const leave = (): boolean => this.#playing.delete(playing);
      this.#playing.add(playing);
      playing.then(leave, leave);
      return { playing };
    });
    this.#queue = begun.catch(() => {});
    return await this.track(begun.then(({ playing }) => playing));
  }

  async #change(next: Scene): Promise<void> {
    await Promise.allSettled(this.#playing);
    const restore = [...clear(tools), ...clear(commands), ...clear(hooks), ...clear(providers)];
    if (this.current) Object.assign(this.current, { restore, config: config.all(), state: state.all() });
    this.current = next;
    config.replace(next.config);
    state.replace(next.state);
    for (const putBack of next.restore) putBack();
    await request("test.recall", next.memory);
  }

  async closeAll(): Promise<void> {
    for (const scene of [...this.scenes].reverse()) await scene.close();
  }
}

export const stage = new Stage();
