// Makes a denied or failed start of a subprocess look as it does on Node.

import { errorMonitor } from "node:events";
import { core } from "node:plugcell";

const UV_EACCES = -13;

interface SpawnOptions {
  file: string;
  /** Starts with `argv[0]`. */
  args?: string[];
}

interface ChildProcess extends NodeJS.EventEmitter {
  pid?: number;
  exitCode: number | null;
  spawn(options: SpawnOptions): void;
}

interface ChildProcessInternals {
  ChildProcess: { prototype: ChildProcess };
  spawnSync(options: SpawnOptions): { pid?: number; error?: Error };
}

/** Adds the fields of Node's system errors that `error` lacks. A denial keeps its class and its help. */
function toSystemError(error: NodeJS.ErrnoException, syscall: string, { file, args = [] }: SpawnOptions) {
  return Object.assign(error, {
    code: error.code ?? "EACCES",
    errno: error.errno ?? UV_EACCES,
    syscall: `${syscall} ${file}`,
    path: file,
    spawnargs: args.slice(1),
  });
}

/** Deno closes a child that never started with the exit code null, which libraries take for a success. */
function patchSpawn(prototype: ChildProcess): void {
  const { spawn } = prototype;
  prototype.spawn = function (options) {
    spawn.call(this, options);
    if (this.pid !== undefined) return;
    Object.assign(this, { ref() {}, unref() {} });
    this.once(errorMonitor, (error: Error) => {
      this.exitCode = toSystemError(error, "spawn", options).errno;
    });
  };
}

/** Deno's `spawnSync` discards every error but ENOENT, and returns an empty result. */
function patchSpawnSync(internals: ChildProcessInternals, getLastDenial: () => Error | undefined): void {
  const { spawnSync } = internals;
  internals.spawnSync = (options) => {
    const earlierDenial = getLastDenial();
    const result = spawnSync(options);
    if (result.pid !== undefined) return result;
    const denial = getLastDenial() === earlierDenial ? undefined : getLastDenial();
    const cause = result.error ?? denial ?? new Error(`spawnSync ${options.file} EACCES`);
    return { error: toSystemError(cause, "spawnSync", options), status: null, signal: null, output: null, pid: 0 };
  };
}

/** `getLastDenial` returns the most recently constructed `NotCapable` error. */
export function patchChildProcess(getLastDenial: () => Error | undefined): void {
  const internals = core.loadExtScript("ext:deno_node/internal/child_process.ts").default as ChildProcessInternals;
  patchSpawn(internals.ChildProcess.prototype);
  patchSpawnSync(internals, getLastDenial);
}
