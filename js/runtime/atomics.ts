// Settles the promises of `Atomics.waitAsync`. V8 does that in a platform task, and without `--threaded` nothing
// wakes an isolate for one. So while a wait is pending, this runs those tasks after each `Atomics.notify`.

import { core, op_cell_publish_notify, op_cell_run_platform_tasks, op_cell_wait_for_notify } from "node:plugcell";

/** Bounds the delay after WebAssembly's `memory.atomic.notify`, which JavaScript does not see. */
const POLL_INTERVAL_MS = 50;

/** The time at which each pending wait times out. */
const pendingWaits = new Set<{ deadline: number }>();
let isPolling = false;
let notifyCount = 0;

async function pollPlatformTasks(): Promise<void> {
  isPolling = true;
  while (pendingWaits.size > 0) {
    const now = performance.now();
    const timeout = pendingWaits
      .values()
      .reduce((min, { deadline }) => Math.min(min, deadline - now), POLL_INTERVAL_MS);
    const notified = op_cell_wait_for_notify(notifyCount, Math.max(1, Math.ceil(timeout)));
    // As on Node, a wait does not keep a Worker alive.
    core.unrefOpPromise(notified);
    notifyCount = await notified;
    op_cell_run_platform_tasks();
    // Lets the settled waits remove themselves.
    await undefined;
  }
  isPolling = false;
}

export function patchAtomics(): void {
  const { notify, waitAsync } = Atomics;
  Object.assign(Atomics, {
    notify(array: Int32Array, index: number, count?: number): number {
      const wokenCount = notify(array, index, count);
      if (wokenCount > 0) op_cell_publish_notify();
      return wokenCount;
    },
    waitAsync(array: Int32Array, index: number, value: number, timeout?: number) {
      const result = waitAsync(array, index, value, timeout);
      if (!result.async) return result;
      const wait = { deadline: performance.now() + (Number(timeout) || Infinity) };
      pendingWaits.add(wait);
      void result.value.then(() => pendingWaits.delete(wait));
      if (!isPolling) void pollPlatformTasks();
      return result;
    },
  });
}
