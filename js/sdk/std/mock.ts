// `std/testing/mock`: spies and stubs.

import { AssertionError, assertEquals, assertIsError, assertRejects } from "./assert.ts";

type Fn = (this: unknown, ...args: unknown[]) => unknown;
type ErrorClass = new (...args: never[]) => Error;

export interface SpyCall {
  args: unknown[];
  self?: unknown;
  returned?: unknown;
  error?: unknown;
}

export interface Spy extends Fn, Disposable {
  original: Fn;
  calls: SpyCall[];
  restored: boolean;
  restore(): void;
}

export class MockError extends Error {
  override name = "MockError";
}

/** The spies on methods that have not been restored. */
const standing = new Set<Spy>();

function record(original: Fn, behave: Fn, undo?: () => void): Spy {
  const calls: SpyCall[] = [];
  function recorder(this: unknown, ...args: unknown[]): unknown {
    const call: SpyCall = this ? { args, self: this } : { args };
    calls.push(call);
    try {
      call.returned = new.target ? Reflect.construct(behave, args) : behave.apply(this, args);
      return call.returned;
    } catch (error) {
      call.error = error;
      throw error;
    }
  }
  const restore = (): void => {
    if (undo === undefined) throw new MockError("only a spy on a method can be restored");
    if (!standing.delete(made)) throw new MockError("the method has been restored already");
    made.restored = true;
    undo();
  };
  const dispose = (): void => void (standing.has(made) && restore());
  const made: Spy = Object.assign(recorder, { original, calls, restored: false, restore, [Symbol.dispose]: dispose });
  return made;
}

function replace(self: object, key: PropertyKey, fake?: Fn): Spy {
  const original: Fn = Reflect.get(self, key);
  if (standing.has(original as Spy)) throw new MockError(`${String(key)} is being spied on already`);
  if (typeof (fake ?? original) !== "function") throw new MockError(`${String(key)} is not a method`);
  const before = Object.getOwnPropertyDescriptor(self, key);
  const undo = (): unknown => (before ? Object.defineProperty(self, key, before) : Reflect.deleteProperty(self, key));
  const made = record(original, fake ?? original, undo);
  Object.defineProperty(self, key, { value: made, configurable: true, writable: true, enumerable: before?.enumerable });
  standing.add(made);
  return made;
}

export function spy(target: object = () => {}, key?: PropertyKey): Spy {
  return key === undefined ? record(target as Fn, target as Fn) : replace(target, key);
}

export function stub(self: object, key: PropertyKey, fake: Fn = () => {}): Spy & { fake: Fn } {
  return Object.assign(replace(self, key, fake), { fake });
}

/** For each open session, the spies that were active before it. A session's id is its index plus 1. */
const sessions: Set<Spy>[] = [];

/** Restores the spies that were created since session `id` began, by default the latest, and ends that session. */
export function restore(id = sessions.length): void {
  const [earlierSpies] = id > 0 ? sessions.splice(id - 1) : [];
  if (id > 0 && earlierSpies === undefined) return;
  for (const made of standing) if (!earlierSpies?.has(made)) made.restore();
}

/** Begins a session and returns its id, or returns a function that runs `action` in a session of its own. */
export function mockSession(): number;
export function mockSession(action: Fn): Fn;
export function mockSession(action?: Fn): number | Fn {
  if (action === undefined) return sessions.push(new Set(standing));
  return function (...args) {
    const id = mockSession();
    try {
      return action.apply(this, args);
    } finally {
      restore(id);
    }
  };
}

/** Returns a function that runs `action` in a session, which lasts until the promise of `action` settles. */
export function mockSessionAsync(action: Fn): Fn {
  return async function (...args) {
    const id = mockSession();
    try {
      return await action.apply(this, args);
    } finally {
      restore(id);
    }
  };
}

export function assertSpyCalls({ calls }: Spy, count: number): void {
  if (calls.length !== count) throw new AssertionError(`Expected ${count} calls of the spy, and got ${calls.length}.`);
}

function callOf({ calls }: Spy, index: number): SpyCall {
  const call = calls[index];
  if (call === undefined) throw new AssertionError(`Expected call ${index} of the spy, which had ${calls.length}.`);
  return call;
}

interface ExpectedCall extends Partial<SpyCall> {
  error?: { Class?: ErrorClass; msgIncludes?: string };
}

export function assertSpyCall(made: Spy, index: number, expected: ExpectedCall = {}): void {
  const call = callOf(made, index);
  for (const part of ["args", "self", "returned"] as const) {
    if (part in expected) assertEquals(call[part], expected[part], `${part} of call ${index}`);
  }
  if (expected.error) assertIsError(call.error, expected.error.Class, expected.error.msgIncludes);
}

export async function assertSpyCallAsync(made: Spy, index: number, expected: ExpectedCall = {}): Promise<void> {
  const { returned, error, ...rest } = expected;
  assertSpyCall(made, index, rest);
  const pending = Promise.resolve(callOf(made, index).returned);
  if (error) await assertRejects(() => pending, error.Class ?? Error, error.msgIncludes);
  if ("returned" in expected) assertEquals(await pending, await returned, `result of call ${index}`);
}

export function assertSpyCallArg(made: Spy, index: number, position: number, expected: unknown): unknown {
  const actual = callOf(made, index).args[position];
  assertEquals(actual, expected);
  return actual;
}

/** Before the expected arguments may come where they start, and where they end. */
export function assertSpyCallArgs(made: Spy, index: number, ...rest: [...number[], unknown[]]): unknown[] {
  const actual = callOf(made, index).args.slice(...(rest.slice(0, -1) as number[]));
  assertEquals(actual, rest.at(-1));
  return actual;
}

export function returnsThis(): Fn {
  return function (this: unknown): unknown {
    return this;
  };
}

export function returnsArg(position: number): Fn {
  return (...args) => args[position];
}

export function returnsArgs(start?: number, end?: number): Fn {
  return (...args) => args.slice(start, end);
}

function take({ done, value }: IteratorResult<unknown>): unknown {
  if (done) throw new MockError("the stub was called more often than it has values");
  if (value instanceof Error) throw value;
  return value;
}

export function returnsNext(values: Iterable<unknown>): Fn {
  const iterator = values[Symbol.iterator]();
  return () => take(iterator.next());
}

export function resolvesNext(values: Iterable<unknown> | AsyncIterable<unknown>): Fn {
  const iterator = (async function* () {
    yield* values;
  })();
  return async () => take(await iterator.next());
}
