// Deep equality as Deno's tests expect it: `0` equals `-0`, and an object without a prototype equals a plain one.

type Fields = Record<PropertyKey, unknown>;

export const isReference = (value: unknown): value is Fields => typeof value === "object" && value !== null;

/** The kinds of object that are equal if their text is. */
export const isTextual = (value: object): boolean =>
  value instanceof RegExp ||
  value instanceof URL ||
  value instanceof URLSearchParams ||
  /^(Temporal\.|Intl\.Locale)/.test(String(Reflect.get(value, Symbol.toStringTag)));

function sameKind(a: object, b: object): boolean {
  const kind = (value: object): unknown => Object.getPrototypeOf(value) ?? Object.prototype;
  return kind(a) === kind(b);
}

export function keysOf(value: object): PropertyKey[] {
  return Reflect.ownKeys(value).filter((key) => Object.prototype.propertyIsEnumerable.call(value, key));
}

/** A class may keep its data private, and show it through getters. */
function gettersOf(value: object): PropertyKey[] {
  const prototype = Object.getPrototypeOf(value);
  if (prototype === null || prototype === Object.prototype) return [];
  const own = Reflect.ownKeys(prototype).filter((key) => Object.getOwnPropertyDescriptor(prototype, key)?.get);
  return [...own, ...gettersOf(prototype)];
}

function bytesOf(value: ArrayBufferLike | DataView): Uint8Array {
  return value instanceof DataView
    ? new Uint8Array(value.buffer, value.byteOffset, value.byteLength)
    : new Uint8Array(value);
}

class Comparison {
  /** The pairs being compared, which are taken as equal when a cycle comes back to them. */
  readonly #open = new Map<object, Set<object>>();

  equal(a: unknown, b: unknown): boolean {
    if (a === b || Object.is(a, b)) return true;
    if (!isReference(a) || !isReference(b) || !sameKind(a, b)) return false;
    const partners = this.#open.get(a) ?? new Set();
    if (partners.has(b)) return true;
    this.#open.set(a, partners.add(b));
    try {
      return this.#alike(a, b);
    } finally {
      partners.delete(b);
    }
  }

  #alike<T extends Fields>(a: T, b: T): boolean {
    if (isTextual(a)) return String(a) === String(b);
    if (a instanceof WeakMap || a instanceof WeakSet) throw new TypeError("weak collections cannot be compared");
    if (a instanceof WeakRef && b instanceof WeakRef) return this.equal(a.deref(), b.deref());
    if (a instanceof Map && b instanceof Map) return this.#sameMembers(a, b);
    if (a instanceof Set && b instanceof Set) return this.#sameMembers(a, b);
    if (a instanceof ArrayBuffer || a instanceof DataView) return this.equal(bytesOf(a), bytesOf(b as typeof a));
    if (ArrayBuffer.isView(a) || a instanceof Headers) {
      return this.equal([...(a as unknown as Iterable<unknown>)], [...(b as unknown as Iterable<unknown>)]);
    }
    if (Array.isArray(a) && a.length !== b.length) return false;
    if (a instanceof Error && (a.message !== b.message || !this.equal(a.cause, b.cause))) return false;
    if ([Date, Number, String, Boolean].some((box) => a instanceof box)) return this.equal(a.valueOf(), b.valueOf());
    const keys = new Set([...keysOf(a), ...keysOf(b), ...gettersOf(a)]);
    return [...keys].every((key) => key in a === key in b && this.equal(a[key], b[key]));
  }

  /** In any order. Members with the same key are tried first, so that the usual case is not quadratic. */
  #sameMembers(a: Map<unknown, unknown> | Set<unknown>, b: typeof a): boolean {
    if (a.size !== b.size) return false;
    const left = new Map<unknown, unknown>(b.entries());
    return [...a.entries()].every(([key, value]) => {
      if (left.has(key) && this.equal(value, left.get(key))) return left.delete(key);
      const match = [...left].find((other) => this.equal([key, value], other));
      return match !== undefined && left.delete(match[0]);
    });
  }
}

export function equal(a: unknown, b: unknown): boolean {
  return new Comparison().equal(a, b);
}
