// What plugcell builds in, for editors. Nothing here is needed at run time.

declare module "plugcell/testing" {
  type Reply = Response | Error | string | number | boolean | object | null;
  type Responder = (request: Request) => Reply | Promise<Reply>;

  export interface Options {
    /** Settings, over the manifest's defaults. */
    config?: Record<string, unknown>;
    /** What the plugin has stored before it starts. */
    state?: Record<string, unknown>;
    /** What the agent remembers. */
    memory?: (string | { text: string; id?: string; type?: string; importance?: number; tags?: string[] })[];
    /** Replies by the start of a URL, perhaps after a method. With this, no request leaves the cell. */
    fetch?: Record<string, Reply | Responder> | Responder;
    /** Stand-ins for other plugins' tools. */
    tools?: Record<string, (input: never) => unknown>;
  }

  export interface Harness extends AsyncDisposable {
    /** Gives what the tool returned, or rejects with what it threw. */
    call<T = unknown>(tool: string, input?: unknown, options?: { signal?: AbortSignal; session?: string }): Promise<T>;
    /** Runs a command, with its words or with the values of its options. */
    run<T = unknown>(command: string, args?: string[] | Record<string, unknown>): Promise<T>;
    emit(event: string, payload?: unknown): Promise<unknown>;
    tick(): Promise<void>;
    close(): Promise<void>;
    readonly state: Record<string, unknown>;
    readonly config: Record<string, unknown>;
    readonly requests: Request[];
  }

  /** Starts a plugin, given as its export, its module or its path. */
  export function testPlugin(plugin: unknown, options?: Options): Promise<Harness>;
}

declare module "@std/assert" {
  type Class<T> = abstract new (...args: never[]) => T;
  export class AssertionError extends Error {}
  export function assert(value: unknown, message?: string): asserts value;
  export function assertFalse(value: unknown, message?: string): void;
  export function assertExists<T>(actual: T, message?: string): asserts actual is NonNullable<T>;
  export function assertEquals<T>(actual: T, expected: T, message?: string): void;
  export function assertNotEquals<T>(actual: T, expected: T, message?: string): void;
  export function assertStrictEquals<T>(actual: unknown, expected: T, message?: string): asserts actual is T;
  export function assertNotStrictEquals<T>(actual: T, expected: T, message?: string): void;
  export function assertAlmostEquals(actual: number, expected: number, tolerance?: number, message?: string): void;
  export function assertGreater<T>(actual: T, expected: T, message?: string): void;
  export function assertGreaterOrEqual<T>(actual: T, expected: T, message?: string): void;
  export function assertLess<T>(actual: T, expected: T, message?: string): void;
  export function assertLessOrEqual<T>(actual: T, expected: T, message?: string): void;
  export function assertInstanceOf<T>(actual: unknown, type: Class<T>, message?: string): asserts actual is T;
  export function assertNotInstanceOf(actual: unknown, type: Class<unknown>, message?: string): void;
  export function assertStringIncludes(actual: string, expected: string, message?: string): void;
  export function assertArrayIncludes<T>(actual: ArrayLike<T>, expected: ArrayLike<T>, message?: string): void;
  export function assertMatch(actual: string, expected: RegExp, message?: string): void;
  export function assertNotMatch(actual: string, expected: RegExp, message?: string): void;
  export function assertObjectMatch(actual: object, expected: Record<PropertyKey, unknown>, message?: string): void;
  export function assertIsError<E extends Error>(error: unknown, type?: Class<E>, words?: string | RegExp): asserts error is E;
  export function assertThrows<E extends Error>(fn: () => unknown, type?: Class<E>, words?: string): E;
  export function assertRejects<E extends Error>(fn: () => PromiseLike<unknown>, type?: Class<E>, words?: string): Promise<E>;
  export function equal(a: unknown, b: unknown): boolean;
  export function fail(message?: string): never;
  export function unimplemented(message?: string): never;
  export function unreachable(message?: string): never;
}

// For the rest of `Deno` and for `node:` modules, install @types/deno and @types/node, and delete this.
declare namespace Deno {
  interface TestContext {
    name: string;
    step(name: string, fn: (t: TestContext) => unknown): Promise<boolean>;
  }
  interface Register {
    (name: string, fn: (t: TestContext) => unknown): void;
    (test: { name: string; fn(t: TestContext): unknown; ignore?: boolean; only?: boolean; timeout?: number }): void;
  }
  type Hooks = Record<"beforeAll" | "beforeEach" | "afterEach" | "afterAll", (fn: () => unknown) => void>;
  const test: Register & Hooks & { ignore: Register; only: Register };
  const env: { get(name: string): string | undefined };
}
