// `Deno.test`, in all its spellings. `node:test` and `std/testing/bdd` register through it.

import { format } from "node:util";
import { isObject } from "../../runtime/values.ts";

export interface TestContext {
  name: string;
  origin: string;
  parent?: TestContext;
  step(...args: unknown[]): Promise<boolean>;
}

export interface Definition {
  name: string;
  fn(context: TestContext): unknown;
  ignore?: boolean;
  only?: boolean;
  /** False where `only` is no reason to fail the run, as in `node:test`. */
  sanitizeOnly?: boolean;
  /** Its own deadline, in milliseconds. */
  timeout?: number;
  /** Only `"inherit"` is supported. */
  permissions?: unknown;
}

type Hook = () => unknown;

export const registered: Definition[] = [];
export const around: Record<"beforeAll" | "beforeEach" | "afterEach" | "afterAll", Hook[]> = {
  beforeAll: [],
  beforeEach: [],
  afterEach: [],
  afterAll: [],
};

let closed = false;

/** The host has the list of tests, so none can be added. */
export function closeRegistry(): void {
  closed = true;
}

/** A name, options and a function, each of which is optional but must be given somehow. */
export function define(args: unknown[]): Definition {
  const options: Partial<Definition> = args.find(isObject) ?? {};
  const fn = args.find((arg) => typeof arg === "function") ?? options.fn;
  if (typeof fn !== "function") throw new TypeError("a test needs a function");
  const name = typeof args[0] === "string" ? args[0] : (options.name ?? fn.name);
  if (typeof name !== "string" || name === "") throw new TypeError("a test needs a name");
  return { ...options, name, fn: fn as Definition["fn"] };
}

/** Fills `%s` and the like from a row that is a list, and `$key` from one that is an object. */
function nameOfRow(template: string, row: unknown, index: number): string {
  const numbered = template.replaceAll("%#", String(index));
  const slots = numbered.match(/%[sdifjoO]/g)?.length ?? 0;
  const filled = format(numbered, ...(Array.isArray(row) ? row : [row]).slice(0, slots));
  return filled.replace(/\$(\w+)/g, (whole, key: string) => (isObject(row) && key in row ? String(row[key]) : whole));
}

/** Tests share their cell's grants. Ignoring `permissions` would let a test of a denial pass or fail wrongly. */
function rejectPermissions(): never {
  throw new TypeError(
    'the `permissions` option must be "inherit" or absent: all tests have the same grants, which --allow and --deny set',
  );
}

function registrar(overrides: Partial<Definition>): (...args: unknown[]) => void {
  const register = (definition: Definition): void => {
    if (closed) throw new Error("a test cannot be registered while tests are running: use `t.step()`");
    const { fn, permissions = "inherit" } = definition;
    registered.push({ ...definition, ...overrides, fn: permissions === "inherit" ? fn : rejectPermissions });
  };
  const each =
    (rows: unknown[]) =>
    (...args: unknown[]): void => {
      const { name, fn, ...options } = define(args);
      for (const [index, row] of rows.entries()) {
        const values = Array.isArray(row) ? row : [row];
        const run = (context: TestContext): unknown => Reflect.apply(fn, undefined, [...values, context]);
        register({ ...options, name: nameOfRow(name, row, index), fn: run });
      }
    };
  return Object.assign((...args: unknown[]) => register(define(args)), { each });
}

export function installDenoTest(): void {
  const hooks = Object.entries(around).map(([name, list]) => [name, (hook: Hook) => void list.push(hook)]);
  const test = Object.assign(registrar({}), Object.fromEntries(hooks), {
    ignore: registrar({ ignore: true }),
    only: registrar({ only: true }),
    // Leaked timers and files end with the cell, and are not looked for.
    sanitizer: () => {},
  });
  Object.defineProperty(Deno, "test", { value: test, writable: true, configurable: true });
}
