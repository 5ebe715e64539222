// `ctx.subprocess` on `node:child_process`, and the harness's own `ctx.shell` on top of it.

import { Buffer } from "node:buffer";
import { type IOType, spawn } from "node:child_process";
import { access, constants } from "node:fs/promises";
import { delimiter, resolve } from "node:path";
import process from "node:process";
import type { Readable } from "node:stream";
import { LocalBashExecutor } from "@deepseek-ai/dsh-bash-local";
import {
  type SubprocessHandle,
  type SubprocessOutcome,
  type SubprocessOutputMode,
  type SubprocessOutputRead,
  SubprocessRuntime,
  type SubprocessSpawnSpec,
  scrubbedParentEnv,
} from "@deepseek-ai/dsh-subprocess";
import { CellError } from "../../../runtime/errors.ts";
import type { Harness } from "../harness.ts";
import { ProcessGroup } from "./process-group.ts";

/** A cell that may run nothing has no `PATH`. With this one, it is told which grant it lacks. */
const DEFAULT_PATH = "/usr/local/bin:/usr/bin:/bin";

/** The end of a stream's output, at most `maxBytes` of it. */
class Tail {
  readonly #maxBytes: number;
  #chunks: Buffer[] = [];
  #kept = 0;
  #total = 0;

  constructor(stream: Readable, maxBytes: number) {
    this.#maxBytes = maxBytes;
    stream.on("data", (chunk: Buffer) => {
      this.#chunks.push(chunk);
      this.#kept += chunk.length;
      this.#total += chunk.length;
      if (this.#kept > 2 * maxBytes) this.#trim();
    });
  }

  readFrom(offset: number): SubprocessOutputRead {
    const bytes = this.#trim();
    const first = this.#total - bytes.length;
    return {
      text: bytes.toString("utf8", Math.max(offset - first, 0)),
      nextOffset: this.#total,
      lossy: offset < first,
    };
  }

  #trim(): Buffer {
    const bytes = Buffer.concat(this.#chunks).subarray(Math.max(this.#kept - this.#maxBytes, 0));
    this.#chunks = [bytes];
    this.#kept = bytes.length;
    return bytes;
  }
}

const toStdioMode = (mode: IOType | object): IOType => (typeof mode === "string" ? mode : "pipe");

function collectTail(stream: Readable | null, mode: SubprocessOutputMode): Tail | undefined {
  return stream && typeof mode === "object" ? new Tail(stream, mode.maxBytes) : undefined;
}

function selectPipe<Stream>(stream: Stream | null, mode: unknown): Stream | undefined {
  return stream && mode === "pipe" ? stream : undefined;
}

class Subprocesses extends SubprocessRuntime {
  async resolveExecutable(command: string, env?: Readonly<Record<string, string>>): Promise<string> {
    const directories = command.includes("/") ? ["."] : (env?.PATH ?? process.env.PATH ?? "").split(delimiter);
    for (const directory of directories.filter(Boolean)) {
      const path = resolve(directory, command);
      try {
        await access(path, constants.X_OK);
        return path;
      } catch {
        // Perhaps it is in the next directory.
      }
    }
    throw new Error(`no executable "${command}" was found: the plugin may lack the grant --allow-run=${command}`);
  }

  spawn({ argv, cwd, stdio, graceMs, signal, env }: SubprocessSpawnSpec): SubprocessHandle {
    signal?.throwIfAborted();
    const [program, ...args] = argv;
    if (!program) throw new TypeError("subprocess.spawn() needs a program in argv[0]");
    const child = spawn(program, args, {
      cwd,
      detached: true,
      env: { PATH: DEFAULT_PATH, ...scrubbedParentEnv(), ...env },
      stdio: [toStdioMode(stdio.stdin), toStdioMode(stdio.stdout), toStdioMode(stdio.stderr)],
    });
    // A program may exit without reading its input.
    if (typeof stdio.stdin === "object") child.stdin?.on("error", () => {}).end(stdio.stdin.data);

    const group = new ProcessGroup(child, graceMs);
    const terminate = (): void => group.terminate();
    signal?.addEventListener("abort", terminate, { once: true });
    let drainTimer: ReturnType<typeof setTimeout> | undefined;
    const done = new Promise<SubprocessOutcome>((resolve, reject) => {
      child.on("error", reject);
      child.on("close", (exitCode, signal) => resolve({ exitCode, signal }));
      // A descendant that outlives the program may keep its pipes open.
      child.on("exit", (exitCode, signal) => {
        drainTimer = setTimeout(() => resolve({ exitCode, signal }), graceMs);
      });
    }).finally(() => {
      signal?.removeEventListener("abort", terminate);
      clearTimeout(drainTimer);
    });
    // A caller need not await `done`.
    done.catch(() => {});

    return {
      pid: child.pid ?? -1,
      stdin: selectPipe(child.stdin, stdio.stdin),
      stdout: selectPipe(child.stdout, stdio.stdout),
      stderr: selectPipe(child.stderr, stdio.stderr),
      collected: { stdout: collectTail(child.stdout, stdio.stdout), stderr: collectTail(child.stderr, stdio.stderr) },
      done,
      terminate,
      waitForExit: (signal) => group.waitForExit(signal),
    };
  }

  async spawnTerminal(): Promise<never> {
    throw new CellError("unavailable", "subprocess.spawnTerminal() is not available: a cell has no terminal");
  }
}

export function mountSubprocess({ builtIn }: Harness): void {
  new Subprocesses(builtIn);
}

export function mountShell({ builtIn, workspace }: Harness): void {
  new LocalBashExecutor(builtIn, LocalBashExecutor.Config({ cwd: workspace }));
}
