// Signals a subprocess together with its descendants.

import { type ChildProcess, spawnSync } from "node:child_process";
import process from "node:process";
import { setTimeout as sleep } from "node:timers/promises";

const POLL_INTERVAL_MS = 100;

function canRun(command?: string): boolean {
  return Deno.permissions.querySync({ name: "run", command }).state === "granted";
}

/** The process group of a child that was spawned with `detached`. */
export class ProcessGroup {
  readonly #leader: ChildProcess;
  readonly #graceMs: number;
  #termination?: Promise<void>;
  /** Once the group is empty its ID may be reused, so it is never signalled again. */
  #isEmpty = false;

  constructor(leader: ChildProcess, graceMs: number) {
    this.#leader = leader;
    this.#graceMs = graceMs;
  }

  /** Sends SIGTERM, and SIGKILL to whatever remains after the grace period. */
  terminate(): void {
    this.#termination ??= this.#escalate();
  }

  /** Resolves to true when the group is empty, or to false if `signal` aborts first. */
  async waitForExit(signal?: AbortSignal): Promise<boolean> {
    while (this.#sendSignal(0)) {
      if (signal?.aborted) return false;
      await sleep(POLL_INTERVAL_MS);
    }
    return true;
  }

  async #escalate(): Promise<void> {
    this.#sendSignal("SIGTERM");
    if (await this.waitForExit(AbortSignal.timeout(this.#graceMs))) return;
    this.#sendSignal("SIGKILL");
    // What remains can only be zombies that await their reaper.
    this.#isEmpty = true;
  }

  /** Returns whether the group has a member. Signal 0 only tests for that. */
  #sendSignal(signal: NodeJS.Signals | 0): boolean {
    const { pid } = this.#leader;
    this.#isEmpty ||= pid === undefined || !this.#signalGroup(pid, signal);
    return !this.#isEmpty;
  }

  /** `process.kill` needs the grant to run every program. `ctx.shell` needs only bash, whose builtin does the same. */
  #signalGroup(pid: number, signal: NodeJS.Signals | 0): boolean {
    if (canRun()) {
      try {
        return process.kill(-pid, signal);
      } catch {
        return false;
      }
    }
    const status = canRun("bash") ? spawnSync("bash", ["-c", `kill -s ${signal} -- -${pid}`]).status : null;
    if (status !== null) return status === 0;
    const isRunning = this.#leader.exitCode === null && this.#leader.signalCode === null;
    return isRunning && (signal === 0 || this.#leader.kill(signal));
  }
}
