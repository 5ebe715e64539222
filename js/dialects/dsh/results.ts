// Converts a tool's result between the harness's shape and the host's.

import { isDeepStrictEqual } from "node:util";
import { type ContentBlock, deepFreeze, HarnessError } from "@deepseek-ai/dsh-llm";
import { snapshotJsonValue } from "@deepseek-ai/dsh-session";
import {
  type JsonValue,
  type ToolDefinition,
  type ToolErrorInfo,
  type ToolExecutionResult,
  ToolOutputError,
  validateJsonSchemaValue,
} from "@deepseek-ai/dsh-tools/published";
import { CellError, type ErrorCode, type Failure, toFailure } from "../../runtime/errors.ts";
import type { Content, Outcome, Output } from "../../runtime/protocol.ts";
import { encode, isObject } from "../../runtime/values.ts";
import { textOf as getOutputText } from "../outcome.ts";

/** A tool of the early contract has no `output`, and returns content blocks. */
export type Definition = Omit<ToolDefinition, "output"> & Partial<Pick<ToolDefinition, "output">>;

type Blocks = readonly ContentBlock[];

/** What a `Failure` has no field for. It crosses the host as `value.dsh`, to reach the hooks of any cell. */
interface FailureDetails {
  info?: ToolErrorInfo;
  /** Present unless the content is one text block. */
  content?: Blocks;
}

/** The harness's error codes that have an equivalent in the host. */
const CODES: [harness: string, host: ErrorCode][] = [
  ["INVALID_ARGS", "invalid_input"],
  ["UNKNOWN_TOOL", "not_found"],
  ["TOOL_TIMEOUT", "timeout"],
  ["ABORTED", "cancelled"],
];
const ERROR_PREFIX = /^Error: /;

function toHostCode(code: string | undefined): ErrorCode | undefined {
  return CODES.find(([harnessCode]) => harnessCode === code)?.[1];
}

export function toTextBlocks(text: string): ContentBlock[] {
  return [{ type: "text", text }];
}

/** Joins `blocks` with newlines. A block that is not text appears as its JSON. */
export function joinBlocks(blocks: Blocks | string): string {
  if (!Array.isArray(blocks)) return typeof blocks === "string" ? blocks : encode(blocks);
  return blocks.map((block: ContentBlock) => (block?.type === "text" ? block.text : encode(block))).join("\n");
}

/** Whether `joinBlocks(blocks)` loses a block's type or the boundary between two blocks. */
function isStructured(blocks: Blocks): boolean {
  return Array.isArray(blocks) && (blocks.length > 1 || blocks.some((block) => block?.type !== "text"));
}

export function createOutput(value: unknown, blocks: Blocks): Output {
  return { value, text: joinBlocks(blocks), content: isStructured(blocks) ? (blocks as Content[]) : undefined };
}

/** Validates `returned` against the output schema of `tool`, and renders it. */
export function renderOutput(tool: Definition, args: unknown, returned: unknown): Output {
  if (tool.output === undefined) return createOutput(returned, (returned ?? []) as Blocks);
  const value = snapshotJsonValue(returned as JsonValue);
  if (value === undefined) throw new ToolOutputError(tool.name, ["value is not lossless JSON"]);
  const violations = validateJsonSchemaValue(tool.output.schema, value, "value");
  if (violations.length > 0) throw new ToolOutputError(tool.name, violations);
  return createOutput(value, tool.output.render(args, value));
}

function attachDetails(failure: Failure, details: FailureDetails): Failure {
  return details.info || details.content ? { ...failure, value: { dsh: details } } : failure;
}

function getErrorInfo({ code, name = "Error", value }: Failure): ToolErrorInfo | undefined {
  const harnessCode = CODES.find(([, hostCode]) => hostCode === code)?.[0];
  return getDetails(value).info ?? (harnessCode === undefined ? undefined : { name, code: harnessCode });
}

function getDetails(value: unknown): FailureDetails {
  return isObject(value) && isObject(value.dsh) ? value.dsh : {};
}

/** A permission denial keeps its code and its help, even when a service has wrapped it. */
export function convertError(thrown: unknown): Failure {
  if (!(thrown instanceof HarnessError)) return toFailure(thrown);
  const { cause, name, code } = thrown;
  const isDenial = cause instanceof Deno.errors.NotCapable || cause instanceof CellError;
  return attachDetails(isDenial ? toFailure(cause) : toFailure(thrown, toHostCode(code)), { info: { name, code } });
}

/** A failure with only `blocks` as its text: no stack, cause or value that could repeat a redacted message. */
export function createFailure(code: ErrorCode, blocks: Blocks, info?: ToolErrorInfo): Outcome {
  const [message = "", ...help] = joinBlocks(blocks).replace(ERROR_PREFIX, "").split("\nhelp: ");
  const failure = { code, message, help: help.join("\nhelp: ") || undefined, name: info?.name };
  return { ok: false, error: attachDetails(failure, { info, content: isStructured(blocks) ? blocks : undefined }) };
}

/** The content blocks that hooks see for `outcome`. */
function getBlocks(outcome: Outcome): ContentBlock[] {
  if (outcome.ok) return (outcome.content as ContentBlock[] | undefined) ?? toTextBlocks(getOutputText(outcome));
  const { message, help, value } = outcome.error;
  const text = help ? `Error: ${message}\nhelp: ${help}` : `Error: ${message}`;
  return [...(getDetails(value).content ?? toTextBlocks(text))];
}

/** The result is deeply frozen, so a hook that edits it in place fails instead of having no effect. */
export function toResult(outcome: Outcome): ToolExecutionResult {
  const content = getBlocks(outcome);
  if (outcome.ok) return deepFreeze({ isError: false, value: outcome.value as JsonValue, content });
  const info = getErrorInfo(outcome.error);
  return deepFreeze({ isError: true, error: { message: outcome.error.message, ...(info && { info }) }, content });
}

/** Converts a failed result that a plugin created. In the early contract it has no `error`. */
export function convertFailedResult({ content, error }: ToolExecutionResult, fallback: ErrorCode): Outcome {
  const blocks = content?.length ? content : toTextBlocks(error?.message ?? "the call failed");
  return createFailure(toHostCode(error?.info?.code) ?? fallback, blocks, error?.info);
}

/** Replaces the content of `outcome` with `blocks`, and keeps the value of a success. */
export function replaceContent(outcome: Outcome, blocks: Blocks): Outcome {
  if (isDeepStrictEqual(blocks, getBlocks(outcome))) return outcome;
  if (outcome.ok) return { ok: true, ...createOutput(outcome.value, blocks) };
  return createFailure(outcome.error.code, blocks, getErrorInfo(outcome.error));
}

/**
 * Replaces the content of `outcome` with `blocks` from a hook. In the harness only the content reaches the model,
 * but here callers get the value too. So unless all of the old content is retained, the value is derived from the new content.
 */
export function redactContent(outcome: Outcome, blocks: Blocks): Outcome {
  const replaced = replaceContent(outcome, blocks);
  if (!outcome.ok || !replaced.ok) return replaced;
  const text = joinBlocks(blocks);
  const isRetained = (block: ContentBlock): boolean =>
    block?.type === "text"
      ? text.includes(block.text)
      : Array.isArray(blocks) && blocks.some((other) => isDeepStrictEqual(block, other));
  if (getBlocks(outcome).every(isRetained)) return replaced;
  const wasJson = isDeepStrictEqual(parseJson(getOutputText(outcome)), outcome.value);
  return { ...replaced, value: (wasJson ? parseJson(text) : undefined) ?? text };
}

function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
