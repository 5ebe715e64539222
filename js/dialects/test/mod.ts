// A test file as a plugin. Its one command is how `src/author/test/file.rs` runs its tests.
//
// The file is evaluated by that command and not at loading, so that a plain script finds the
// host's services ready.

import process from "node:process";
import { commands } from "../../runtime/catalog.ts";
import type { Adapter } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import { prepare } from "../../runtime/lifecycle.ts";
import type { Setup } from "../../runtime/protocol.ts";
import { interceptFetch } from "./fetch.ts";
import { around, closeRegistry, type Definition, installDenoTest, registered } from "./registry.ts";
import { pause, type Result, runTest, takeStrays, watchForStrays } from "./run.ts";
import { RUNNER, stage } from "./stage.ts";

type Order = { step: "collect"; filter: string | null } | { step: "run"; index: number } | { step: "finish" };

// Tests replace these with fakes.
const { clearInterval, setInterval } = globalThis;

/** A line, outside a comment, that can fail a script. */
const CHECK = /^(?!\s*(\/\/|\/?\*)).*(\b(assert\w*|expect|testPlugin)\s*[.(]|\bthrow\b)/m;

/** As in Deno: part of a name, or a regular expression between slashes. */
function matcher(filter: string | null): (name: string) => boolean {
  const pattern = filter?.match(/^\/(.+)\/$/s)?.[1];
  if (pattern === undefined) return (name) => name.includes(filter ?? "");
  try {
    const expression = new RegExp(pattern);
    return (name) => expression.test(name);
  } catch (thrown) {
    throw new CellError("invalid_input", `--filter: ${(thrown as Error).message}`);
  }
}

/** A script may call its `main()` without awaiting it. */
async function quiet(): Promise<void> {
  const isBusy = (): boolean =>
    stage.isBusy || process.getActiveResourcesInfo().some((kind) => /^(Timeout|Immediate|FSReq)/.test(kind));
  for (let calm = 0; calm < 2; calm = isBusy() ? 0 : calm + 1) await pause(1);
}

class TestFile {
  readonly #setup: Setup;
  #evaluated?: Promise<Result>;
  #ready?: Promise<void>;

  constructor(setup: Setup) {
    this.#setup = setup;
  }

  /** The result of the file's own top level. */
  #evaluate(): Promise<Result> {
    const fn = async (): Promise<void> => {
      // With no timer, Deno takes a top-level `await` of the host's answer for one that can never end.
      const waiting = setInterval(() => {}, 2 ** 30);
      await import(this.#setup.entry).finally(() => clearInterval(waiting));
      if (registered.length === 0) await quiet();
    };
    this.#evaluated ??= this.#run({ name: this.#setup.name, fn }).finally(closeRegistry);
    return this.#evaluated;
  }

  async #run(definition: Definition): Promise<Result> {
    return await runTest(definition, this.#setup.entry);
  }

  async collect(filter: string | null): Promise<unknown> {
    const matches = matcher(filter);
    const own = await this.#evaluate();
    if (own.status === "failed") return { own, tests: [] };
    if (registered.length === 0) {
      const isScript = matches(own.name) && CHECK.test(await Deno.readTextFile(new URL(this.#setup.entry)));
      return { own: isScript ? own : null, tests: [] };
    }
    const focused = registered.filter((test) => test.only);
    const tests = registered
      .map(({ name, only, timeout }, index) => ({ name, index, only, timeout: Math.ceil(timeout ?? 0) || null }))
      .filter(({ name, only }) => matches(name) && (only || focused.length === 0));
    return { tests, focused: focused.some((test) => test.sanitizeOnly !== false) };
  }

  /** After a test that hung or crashed, this is a new cell, which evaluates the file again. */
  async run(index: number): Promise<Result> {
    const own = await this.#evaluate();
    const test = registered[index];
    if (test === undefined) return { ...own, status: "failed" };
    const fn: Definition["fn"] = async (context) => {
      this.#ready ??= inTurn(around.beforeAll);
      await this.#ready;
      try {
        await inTurn(around.beforeEach);
        await test.fn(context);
      } finally {
        await inTurn(around.afterEach.toReversed());
      }
    };
    return await this.#run({ ...test, fn });
  }

  /** What failed after or between the tests. */
  async finish(): Promise<Result> {
    const fn = async (): Promise<void> => {
      if (this.#ready) await inTurn(around.afterAll.toReversed());
      await stage.closeAll();
    };
    const result = await this.#run({ name: this.#setup.name, fn });
    const errors = [...takeStrays(), ...result.errors];
    return { ...result, errors, status: errors.length > 0 ? "failed" : "passed" };
  }
}

async function inTurn(hooks: (() => unknown)[]): Promise<void> {
  for (const hook of hooks) await hook();
}

export async function open(setup: Setup): Promise<Adapter> {
  await prepare(setup.entry);
  const file = new TestFile(setup);
  const obey = (order: Order): Promise<unknown> => {
    if (order.step === "collect") return file.collect(order.filter);
    return order.step === "run" ? file.run(order.index) : file.finish();
  };

  return {
    declared: {},

    async activate() {
      installDenoTest();
      watchForStrays();
      interceptFetch(() => stage.current?.network);
      stage.open(setup);
      commands.add({ name: RUNNER, run: async ({ argv }) => ({ value: await obey(JSON.parse(String(argv[0]))) }) });
    },

    async deactivate() {},
  };
}
