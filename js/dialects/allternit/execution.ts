// One `host` serves calls that overlap, so each of its members asks which call it is running for.

import { AsyncLocalStorage } from "node:async_hooks";
import type { Call } from "../../runtime/wire.ts";
import type { ExecutionContext } from "../../sdk/allternit/types.ts";

interface Execution {
  call: Call;
  functionName: string;
  params: Record<string, unknown>;
}

const running = new AsyncLocalStorage<{ execution?: Execution }>();

/** Nothing during `initialize`, or in a timer that outlives its call. */
export function current(): Execution | undefined {
  return running.getStore()?.execution;
}

export async function within<T>(execution: Execution, run: () => Promise<T>): Promise<T> {
  const slot: { execution?: Execution } = { execution };
  try {
    return await running.run(slot, run);
  } finally {
    slot.execution = undefined;
  }
}

export function createContext(metadata: Record<string, unknown>): ExecutionContext {
  return { executionId: crypto.randomUUID(), startedAt: new Date(), metadata };
}
