// Runs one test with its steps, and charges it with whatever else goes wrong meanwhile.

import { format } from "node:util";
import { type Failure, toFailure } from "../../runtime/errors.ts";
import { type Definition, define, type TestContext } from "./registry.ts";

/** `src/author/test/results.rs` reads this. */
export interface Result {
  name: string;
  status: "passed" | "failed" | "ignored";
  durationMs: number;
  errors: Failure[];
  steps: Result[];
}

// Tests replace these with fakes.
const { setTimeout } = globalThis;
const now = performance.now.bind(performance);

/** The failures of each running test and step, the innermost last, after those that belong to none. */
const charged: Failure[][] = [[]];

function charge(thrown: unknown): void {
  charged.at(-1)?.push(toFailure(thrown));
}

/** Takes the failures that happened while no test ran. */
export function takeStrays(): Failure[] {
  return charged[0]?.splice(0) ?? [];
}

/** A failed `console.assert` and an error that nobody catches fail a test, without stopping it. */
export function watchForStrays(): void {
  console.assert = (holds?: unknown, ...words: unknown[]): void => {
    if (holds) return;
    const error = new Error(words.length > 0 ? `console.assert failed: ${format(...words)}` : "console.assert failed");
    charge(Object.assign(error, { name: "AssertionError" }));
  };
  addEventListener("error", (event) => charge(event.error ?? event.message));
  addEventListener("unhandledrejection", (event) => charge(event.reason));
}

export function pause(milliseconds: number): Promise<void> {
  return new Promise((resolve) => setTimeout(resolve, milliseconds));
}

export async function runTest(definition: Definition, origin: string, parent?: TestContext): Promise<Result> {
  const { name, fn, ignore } = definition;
  const result: Result = { name, status: "ignored", durationMs: 0, errors: [], steps: [] };
  if (ignore) return result;

  const steps: Promise<Result>[] = [];
  const context: TestContext = {
    name,
    origin,
    parent,
    async step(...args) {
      const step = runTest(define(args), origin, context);
      steps.push(step);
      return (await step).status === "passed";
    },
  };
  const started = now();
  charged.push(result.errors);
  try {
    await fn(context);
  } catch (thrown) {
    result.errors.push(toFailure(thrown));
  }
  // A step that was not awaited still counts, and can start others.
  for (const step of steps) result.steps.push(await step);
  charged.splice(charged.indexOf(result.errors), 1);
  result.durationMs = now() - started;
  const failed = result.errors.length > 0 || result.steps.some((step) => step.status === "failed");
  return { ...result, status: failed ? "failed" : "passed" };
}
