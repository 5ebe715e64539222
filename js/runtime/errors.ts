// Errors as they cross the wire: whatever a plugin throws becomes a `Failure`.

import { inspect } from "node:util";
import type { ErrorCode, Failure } from "./generated.ts";
import { isObject, type Json, toJson } from "./values.ts";

export type { ErrorCode, Failure } from "./generated.ts";

/** An error whose code reaches the caller as it is: the host's refusals, and the adapters' own. */
export class CellError extends Error {
  override name = "CellError";
  readonly code: ErrorCode;
  readonly failure: Failure;

  constructor(code: ErrorCode, message: string, rest: Partial<Failure> = {}) {
    super(rest.help ? `${message}${HELP}${rest.help}` : message);
    this.code = code;
    this.failure = { ...rest, code, message };
  }
}

const HELP = "\nhelp: ";
const MAX_CAUSES = 8;
const ALLOCATION_FAILED =
  /^(Array buffer allocation failed|WebAssembly\.\w+.*(allocate|Unable to grow|[Oo]ut of memory))/;
/** A frame of the runtime, which says nothing to a plugin's author. */
const OUR_FRAME = /^\s+at (.*\()?(async )?(ext:|node:|plugcell:|<anonymous>|index \d)/;

/** An author's subclass often leaves `name` as it inherited it. */
function className(error: Error): string {
  const name = String(error.name);
  return name === "Error" ? error.constructor?.name || name : name;
}

function codeOf(error: Error, fallback: ErrorCode): ErrorCode {
  if (error instanceof Deno.errors.NotCapable) return "permission_denied";
  if (error instanceof RangeError && ALLOCATION_FAILED.test(error.message)) return "out_of_memory";
  return fallback;
}

function causeOf(error: Error, depth: number): Json | undefined {
  const { cause } = error;
  if (cause === undefined || depth >= MAX_CAUSES) return undefined;
  if (!(cause instanceof Error)) return printable(cause);
  const { status } = cause as { status?: unknown };
  return toJson({ name: className(cause), message: cause.message, status, cause: causeOf(cause, depth + 1) });
}

/** The value as JSON, or else as `console.log` would show it. */
export function printable(value: unknown): Json {
  try {
    return toJson(value);
  } catch {
    return inspect(value);
  }
}

export function messageOf(thrown: unknown): string {
  if (typeof thrown === "string") return thrown;
  return isObject(thrown) && typeof thrown.message === "string" ? thrown.message : inspect(thrown);
}

export function toFailure(thrown: unknown, fallback: ErrorCode = "plugin_error"): Failure {
  try {
    if (!(thrown instanceof Error)) return { code: fallback, message: messageOf(thrown) };
    const stack = String(thrown.stack ?? "")
      .split("\n")
      .filter((line) => !OUR_FRAME.test(line))
      .join("\n");
    if (thrown instanceof CellError) return { stack, ...thrown.failure };
    const code = codeOf(thrown, fallback);
    const whole = String(thrown.message);
    const [message = whole, help] = code === "permission_denied" ? whole.split(HELP) : [];
    const { status } = thrown as { status?: unknown };
    return {
      code,
      message,
      help,
      stack,
      name: className(thrown),
      status: Number.isInteger(status) ? (status as number) : undefined,
      cause: causeOf(thrown, 0),
    };
  } catch {
    return { code: fallback, message: "the plugin threw a value that cannot be read" };
  }
}

export function fromFailure({ code, message, ...rest }: Failure): CellError {
  return new CellError(code, message, rest);
}
