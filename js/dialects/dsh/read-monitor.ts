// A guard that cannot read its rules, or the file that a call would change, usually catches the error and allows the
// call. This records such a denial, so that the gate fails closed instead.

import { AsyncLocalStorage } from "node:async_hooks";
import { relative, resolve, sep } from "node:path";
import process from "node:process";
import { denialListeners, takeDeniedProbes } from "../../runtime/globals.ts";

const DENIED_READ = /^Requires read access to "(.*)", run again with/s;

function isWithin(directory: string, path: string): boolean {
  return relative(directory, path).split(sep)[0] !== "..";
}

/** The strings at any depth of `value` that may be paths outside the working directory. `seen` breaks cycles. */
function listPaths(value: unknown, seen = new Set<unknown>()): string[] {
  if (typeof value === "string") {
    return /^(~|\.\.)?\/./.test(value) ? [resolve(value.replace(/^~/, () => process.env.HOME ?? "~"))] : [];
  }
  if (typeof value !== "object" || value === null || seen.has(value)) return [];
  seen.add(value);
  return Object.values(value).flatMap((item) => listPaths(item, seen));
}

/** Records the reads that are denied to the code that it runs. */
export class ReadMonitor {
  static readonly #current = new AsyncLocalStorage<ReadMonitor>();
  static readonly #configuredPaths = new Set<string>();
  /**
   * A denial applies to every later call if the whole directory is unreadable, or if a config names the path: a guard
   * may cache "no rules". Other denials at activation do not, since libraries probe for optional files.
   */
  static #persistentDenial: string | undefined;
  readonly #directory: string;
  #denial: string | undefined;

  static {
    denialListeners.add((original, explained) => {
      const monitor = ReadMonitor.#current.getStore();
      const path = DENIED_READ.exec(original)?.[1];
      if (monitor !== undefined && path !== undefined) monitor.#record(resolve(path), explained);
    });
  }

  /** Registers the paths in a row's `config`, any of which may be that of the rules. */
  static addConfig(config: unknown): void {
    for (const path of listPaths(config)) ReadMonitor.#configuredPaths.add(path);
  }

  constructor(directory: string) {
    this.#directory = directory;
  }

  /** The message and help of the first denial. */
  get denial(): string | undefined {
    return this.#denial ?? ReadMonitor.#persistentDenial;
  }

  run<T>(action: () => T): Promise<Awaited<T>> {
    takeDeniedProbes();
    return ReadMonitor.#current.run(this, async (): Promise<Awaited<T>> => {
      const result = await action();
      // `existsSync` reports a denied path as missing. The same access through `stat` raises the denial.
      await Promise.allSettled(takeDeniedProbes().map(async (path) => Deno.statSync(path)));
      return result;
    });
  }

  #record(path: string, message: string): void {
    this.#denial ??= message;
    const isPersistent = isWithin(this.#directory, path)
      ? Deno.permissions.querySync({ name: "read", path: this.#directory }).state !== "granted"
      : [...ReadMonitor.#configuredPaths].some((configured) => isWithin(configured, path));
    if (isPersistent) ReadMonitor.#persistentDenial ??= message;
  }
}
