// The functions of Deno's `std/assert`, so that tests need no download.

import { stripVTControlCharacters } from "node:util";
import { diff, show } from "./diff.ts";
import { equal, isReference, isTextual, keysOf } from "./equal.ts";

export { equal };

type Class<T = unknown> = abstract new (...args: never[]) => T;

export class AssertionError extends Error {
  override name = "AssertionError";
}

/** The words are made only on failure, since showing a large value is slow. */
function check(holds: unknown, fault: () => string, message?: string, details?: () => string): asserts holds {
  if (holds) return;
  const headline = message ? `${fault()}: ${message}` : `${fault()}.`;
  throw new AssertionError(details ? `${headline}\n\n${details()}` : headline);
}

export function assert(value: unknown, message = "Expected a truthy value."): asserts value {
  if (!value) throw new AssertionError(message);
}

export function assertFalse(value: unknown, message = "Expected a falsy value."): void {
  assert(!value, message);
}

export function assertEquals<T>(actual: T, expected: T, message?: string): void {
  const details = (): string => diff(actual, expected);
  check(equal(actual, expected), () => "Values are not equal", message, details);
}

export function assertNotEquals<T>(actual: T, expected: T, message?: string): void {
  check(!equal(actual, expected), () => `Expected something other than ${show(expected)}`, message);
}

export function assertStrictEquals<T>(actual: unknown, expected: T, message?: string): asserts actual is T {
  const details = (): string => diff(actual, expected);
  check(Object.is(actual, expected), () => "Values are not strictly equal", message, details);
}

export function assertNotStrictEquals<T>(actual: T, expected: T, message?: string): void {
  check(!Object.is(actual, expected), () => `Expected something other than this very ${show(expected)}`, message);
}

export function assertAlmostEquals(actual: number, expected: number, tolerance?: number, message?: string): void {
  const allowed = tolerance ?? Math.max(Math.abs(expected) * 1e-7, expected === 0 ? 1e-7 : 0);
  const isClose = Object.is(actual, expected) || (Number.isFinite(expected) && Math.abs(actual - expected) <= allowed);
  check(isClose, () => `Expected ${actual} to be within ${allowed} of ${expected}`, message);
}

export function assertExists<T>(actual: T, message?: string): asserts actual is NonNullable<T> {
  check(actual !== undefined && actual !== null, () => `Expected a value, and got ${actual}`, message);
}

function ordering(relation: string, holds: <T>(actual: T, expected: T) => boolean) {
  return <T>(actual: T, expected: T, message?: string): void =>
    check(holds(actual, expected), () => `Expected ${show(actual)} ${relation} ${show(expected)}`, message);
}

export const assertGreater = ordering(">", (actual, expected) => actual > expected);
export const assertGreaterOrEqual = ordering(">=", (actual, expected) => actual >= expected);
export const assertLess = ordering("<", (actual, expected) => actual < expected);
export const assertLessOrEqual = ordering("<=", (actual, expected) => actual <= expected);

const classOf = (value: unknown): string => (isReference(value) ? (value.constructor?.name ?? "Object") : show(value));

export function assertInstanceOf<T>(actual: unknown, type: Class<T>, message?: string): asserts actual is T {
  check(actual instanceof type, () => `Expected an instance of ${type.name}, and got ${classOf(actual)}`, message);
}

export function assertNotInstanceOf(actual: unknown, type: Class, message?: string): void {
  check(!(actual instanceof type), () => `Expected no instance of ${type.name}`, message);
}

export function assertStringIncludes(actual: string, expected: string, message?: string): void {
  check(actual?.includes(expected), () => `Expected ${show(actual)} to contain ${show(expected)}`, message);
}

export function assertMatch(actual: string, expected: RegExp, message?: string): void {
  check(expected.test(actual), () => `Expected ${show(actual)} to match ${expected}`, message);
}

export function assertNotMatch(actual: string, expected: RegExp, message?: string): void {
  check(!expected.test(actual), () => `Expected ${show(actual)} not to match ${expected}`, message);
}

export function assertArrayIncludes<T>(actual: ArrayLike<T>, expected: ArrayLike<T>, message?: string): void {
  const items = Array.from(actual);
  const missing = Array.from(expected).filter((expectedItem) => !items.some((item) => equal(item, expectedItem)));
  const details = (): string => `Missing: ${show(missing)}\nActual: ${show(actual)}`;
  check(missing.length === 0, () => "The list lacks expected items", message, details);
}

/** Whether `value` is compared as a whole, since its contents are not its properties. */
function isOpaque(value: object): boolean {
  const classes = [Date, Error, Map, Set, Array, ArrayBuffer, WeakRef, Headers, Number, String, Boolean];
  return isTextual(value) || ArrayBuffer.isView(value) || classes.some((type) => value instanceof type);
}

/** Returns the parts of `actual` that `pattern` names. Class instances become plain objects. */
function project(actual: unknown, pattern: unknown, open = new Set<unknown>()): unknown {
  if (!isReference(actual) || !isReference(pattern) || open.has(pattern)) return actual;
  const part = (value: unknown, expected: unknown): unknown => project(value, expected, new Set(open).add(pattern));
  if (actual instanceof Set && pattern instanceof Set) return new Set([...actual].filter((item) => pattern.has(item)));
  if (actual instanceof Map && pattern instanceof Map) {
    const shared = [...actual].filter(([key]) => pattern.has(key));
    return new Map(shared.map(([key, value]) => [key, part(value, pattern.get(key))]));
  }
  if (Array.isArray(actual) && Array.isArray(pattern)) {
    return actual.slice(0, pattern.length).map((item, index) => part(item, pattern[index]));
  }
  const keys = keysOf(pattern);
  if (isOpaque(pattern) || (keys.length === 0 && isOpaque(actual))) return actual;
  return Object.fromEntries(keys.filter((key) => key in actual).map((key) => [key, part(actual[key], pattern[key])]));
}

export function assertObjectMatch(actual: object, expected: Record<PropertyKey, unknown>, message?: string): void {
  const pattern = { ...expected };
  assertEquals(project(actual, pattern), project(pattern, pattern), message);
}

export function assertIsError<E extends Error = Error>(
  error: unknown,
  type?: Class<E>,
  words?: string | RegExp,
  message?: string,
): asserts error is E {
  check(error instanceof Error, () => `Expected an Error, and got ${show(error)}`, message);
  const got = (): string => `${classOf(error)}: ${error.message}`;
  check(type === undefined || error instanceof type, () => `Expected a ${type?.name}, and got ${got()}`, message);
  if (words === undefined) return;
  const text = stripVTControlCharacters(error.message);
  const fits = typeof words === "string" ? text.includes(stripVTControlCharacters(words)) : words.test(text);
  check(fits, () => `Expected the error's message to include ${show(words)}, and got ${show(text)}`, message);
}

/** After the function comes a message alone, or a class, words of the error, and a message. */
type Expectation = [message?: string] | [type: Class<Error> | undefined, words?: string, message?: string];

function judge(caught: { thrown: unknown } | undefined, verb: string, [first, words, last]: Expectation): unknown {
  const [type, message] = typeof first === "string" ? [undefined, first] : [first, last];
  check(caught !== undefined, () => `Expected function to ${verb}`, message);
  if (type !== undefined || words !== undefined) assertIsError(caught.thrown, type, words, message);
  return caught.thrown;
}

export function assertThrows(fn: () => unknown, ...expected: Expectation): unknown {
  try {
    fn();
  } catch (thrown) {
    return judge({ thrown }, "throw", expected);
  }
  return judge(undefined, "throw", expected);
}

export async function assertRejects(fn: () => PromiseLike<unknown>, ...expected: Expectation): Promise<unknown> {
  let pending: PromiseLike<unknown>;
  try {
    pending = fn();
  } catch (cause) {
    throw new AssertionError("Expected function to reject, and it threw before giving a promise.", { cause });
  }
  try {
    await pending;
  } catch (thrown) {
    return judge({ thrown }, "reject", expected);
  }
  return judge(undefined, "reject", expected);
}

export function fail(message?: string): never {
  throw new AssertionError(message ? `Failed assertion: ${message}` : "Failed assertion.");
}

export function unimplemented(message?: string): never {
  throw new AssertionError(message ? `Unimplemented: ${message}` : "Unimplemented.");
}

export function unreachable(message?: string): never {
  throw new AssertionError(message ? `Unreachable: ${message}` : "Unreachable.");
}
