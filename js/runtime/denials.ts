// Gives each of Deno's denials plugcell's message and Node's error code. Rust decides both, and records the denial.

import { core, op_cell_get_denial_properties, op_cell_refused } from "node:plugcell";

let lastDenial: Error | undefined;

/** Each is called for every denial, caught or not, with Deno's message and with the one that the plugin sees. */
export const denialListeners = new Set<(original: string, explained: string) => void>();

/** Returns the most recently constructed `NotCapable` error. */
export function getLastDenial(): Error | undefined {
  return lastDenial;
}

const { NotFound } = core.loadExtScript("ext:runtime/01_errors.js").errors as typeof Deno.errors;
const missingDenialPrototype: object = Object.create(NotFound.prototype, { constructor: { value: core.NotCapable } });

/**
 * `throwIfNoEntry: false` looks for `NotFound.prototype` in an error's chain, so this puts it there if `thrown` is
 * a denial with the code ENOENT. To `instanceof`, that error is still only a `NotCapable`.
 */
export function markAsMissing(thrown: unknown): unknown {
  const isMissing = thrown instanceof core.NotCapable && (thrown as NodeJS.ErrnoException).code === "ENOENT";
  return isMissing ? Object.setPrototypeOf(thrown, missingDenialPrototype) : thrown;
}

function hasInstance(this: unknown, value: object): boolean {
  if (Object.prototype.isPrototypeOf.call(missingDenialPrototype, value)) return this === core.NotCapable;
  return Function.prototype[Symbol.hasInstance].call(this, value);
}

/**
 * Every denial of Deno's becomes a `NotCapable`. Giving that class a parent of ours lets Rust
 * record each one, caught or not, and say which grant would allow it. Plugins cannot undo this.
 */
export function explainDenials(): void {
  class Denial extends Error {
    constructor(message?: string, options?: ErrorOptions) {
      super(op_cell_refused(String(message)), options);
      Object.assign(this, op_cell_get_denial_properties(String(message)));
      lastDenial = this;
      for (const listener of denialListeners) listener(String(message), this.message);
    }
  }
  for (const errorClass of [core.NotCapable, NotFound]) {
    Object.defineProperty(errorClass, Symbol.hasInstance, { value: hasInstance });
  }
  Object.preventExtensions(Denial);
  Object.preventExtensions(Object.setPrototypeOf(core.NotCapable, Denial));
}
