// Whatever a function returns, as a Result and then as the host's Output.

import { Buffer } from "node:buffer";
import { CellError, messageOf } from "../../runtime/errors.ts";
import type { Content, Output } from "../../runtime/protocol.ts";
import { isObject } from "../../runtime/values.ts";
import type { Artifact, ExecutionError, ExecutionResult } from "../../sdk/allternit/types.ts";
import { textOf } from "../outcome.ts";

const MIME_SUBTYPES: Record<string, string> = { jpg: "jpeg", svg: "svg+xml" };

function payload(value: unknown): Partial<ExecutionResult> {
  if (value === undefined) return {};
  return typeof value === "string" ? { content: value } : { data: value };
}

function toError(error: unknown, content: unknown): ExecutionError {
  const message = messageOf(error || content || "the function reported failure");
  return { code: "EXECUTION_FAILED", retryable: false, ...(isObject(error) && error), message };
}

/** Also takes a bare value, and the scaffold's form: `result`, with `error` as a string. */
export function normalise(returned: unknown): ExecutionResult {
  if (!isObject(returned) || (typeof returned.success !== "boolean" && typeof returned.content !== "string")) {
    return { success: true, ...payload(returned) };
  }
  const { result, error, success = !error, ...rest } = returned;
  const fields = { ...payload(result), ...rest };
  return success ? { success: true, ...fields } : { success: false, ...fields, error: toError(error, fields.content) };
}

/** An image is bytes, base64, a data URL, SVG source or an address. */
function imageBlock({ format = "png", content }: Artifact): Content {
  const mimeType = format.includes("/") ? format : `image/${MIME_SUBTYPES[format] ?? format}`;
  if (typeof content !== "string") return { type: "image", data: content, mimeType };
  const [prefix, declared] = content.match(/^data:([^;,]+);base64,/) ?? [];
  if (prefix && declared) return { type: "image", data: content.slice(prefix.length), mimeType: declared };
  if (/^\s*</.test(content)) return { type: "image", data: Buffer.from(content), mimeType };
  return /^[a-z]+:/.test(content) ? { type: "text", text: content } : { type: "image", data: content, mimeType };
}

/** The fence is longer than any run of backticks in the code. */
function fenced({ format = "", content }: Artifact): string {
  const code = typeof content === "string" ? content : new TextDecoder().decode(content);
  const fence = "`".repeat((code.match(/`+/g) ?? []).reduce((length, run) => Math.max(length, run.length + 1), 3));
  return `${fence}${format}\n${code}\n${fence}`;
}

/** `content`, or else `data`. */
export function summarise({ content, data }: ExecutionResult): string {
  const value = content || (data ?? "");
  return textOf({ value });
}

export function toOutput(result: ExecutionResult): Output {
  if (result.error) throw new CellError("plugin_error", result.error.message, { value: result, stack: undefined });
  const artifacts = Array.isArray(result.artifacts) ? result.artifacts : [];
  const ofType = (type: string): Artifact[] => artifacts.filter((item) => item?.type === type && item.content);
  const text = [summarise(result), ...ofType("code").map(fenced)].filter(Boolean).join("\n\n");
  const images = ofType("image").map(imageBlock);
  const words: Content[] = text === "" ? [] : [{ type: "text", text }];
  return { value: result, text: text || undefined, content: images.length > 0 ? [...words, ...images] : undefined };
}
