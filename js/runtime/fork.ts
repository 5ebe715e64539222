// `child_process.fork`. Deno's rewrites the arguments for its own command line, and starts its own program.
// `node:child_process` takes the function as it loads, so `warm.ts` evaluates this module before it.

import type { ChildProcess, ForkOptions, SpawnOptions, StdioOptions } from "node:child_process";
import { core } from "node:plugcell";
import process from "node:process";
import { fileURLToPath } from "node:url";

const childProcess = core.loadExtScript("ext:deno_node/child_process.ts") as {
  fork: typeof fork;
  spawn(file: string, args: string[], options: SpawnOptions): ChildProcess;
};
const { spawn } = childProcess;
const errors = core.loadExtScript("ext:deno_node/internal/errors.ts") as {
  ERR_CHILD_PROCESS_IPC_REQUIRED: new (name: string) => Error;
  ERR_INVALID_ARG_TYPE: new (name: string, expected: string, actual: unknown) => Error;
};

function addIpcChannel({ stdio, silent }: ForkOptions): StdioOptions {
  if (!Array.isArray(stdio)) {
    const mode = stdio ?? (silent ? "pipe" : "inherit");
    return [mode, mode, mode, "ipc"];
  }
  if (!stdio.includes("ipc")) throw new errors.ERR_CHILD_PROCESS_IPC_REQUIRED("options.stdio");
  return stdio;
}

/** `process.execArgv` without the code of `--eval`, which would otherwise run again in each child. */
function getInheritedExecArgv(): string[] {
  const isEval = (word: string | undefined) => /^(-e|-p|-pe|--eval|--print)(=|$)/.test(word ?? "");
  return process.execArgv.filter((word, index, all) => !isEval(word) && !isEval(all[index - 1]));
}

function fork(modulePath: string | URL, args?: string[] | ForkOptions | null, options?: ForkOptions | null) {
  const path = modulePath instanceof URL ? fileURLToPath(modulePath) : modulePath;
  if (typeof path !== "string") throw new errors.ERR_INVALID_ARG_TYPE("modulePath", "string", path);
  const settings = (Array.isArray(args) ? options : (args ?? options)) ?? {};
  if (typeof settings !== "object") throw new errors.ERR_INVALID_ARG_TYPE("options", "object", settings);
  const words = [...(settings.execArgv ?? getInheritedExecArgv()), path, ...(Array.isArray(args) ? args : [])];
  return spawn(settings.execPath || process.execPath, words.map(String), {
    ...settings,
    stdio: addIpcChannel(settings),
    shell: false,
  });
}

childProcess.fork = fork;
