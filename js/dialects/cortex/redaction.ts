// Keeps what a reviewer redacted from one field of a result out of its other fields.
//
// A result often holds the same data twice, as in `output` and `data`, and a reviewer that returns
// `{...result, output}` has cleaned only one copy.

import { encode, isObject } from "../../runtime/values.ts";

type Fields = Record<string, unknown>;

/** Fields that hold none of the tool's data. */
const METADATA_FIELDS = new Set(["toolName", "success", "durationMs"]);
/** A spread copies this property, and an object literal that names its fields does not have it. */
const INHERITS_FIELDS = Symbol("inheritsFields");

/** Returns a copy of `result` that the reviewer may mutate. */
export function copyForReview<Result extends object>(result: Result): Result {
  return { ...structuredClone(result), [INHERITS_FIELDS]: true };
}

/** Lists the words and numbers in the leaves of `value`. */
function listWords(value: unknown): string[] {
  if (Array.isArray(value) || isObject(value)) return Object.values(value).flatMap(listWords);
  return String(value ?? "").match(/[\p{L}\p{N}]+/gu) ?? [];
}

/**
 * Returns `reviewed` without the unchanged fields that could reveal what was removed from `original`.
 *
 * Once the reviewer has rewritten or deleted any field, an unchanged field is dropped if it shares a removed word, or
 * if the reviewer did not name it: it may hold the same data in another form. `output` and `error` need not be named.
 */
export function propagateRedactions(original: Fields, reviewed: Fields): Fields {
  const dataKeys = Object.keys(original).filter((key) => !METADATA_FIELDS.has(key));
  const changedKeys = dataKeys.filter((key) => encode(original[key]) !== encode(reviewed[key]));
  if (changedKeys.length === 0) return reviewed;
  const removedWords = new Set(
    changedKeys.flatMap((key) => [...new Set(listWords(original[key])).difference(new Set(listWords(reviewed[key])))]),
  );
  const isUnsafe = (key: string): boolean =>
    (INHERITS_FIELDS in reviewed && key !== "output" && key !== "error") ||
    listWords(reviewed[key]).some((word) => removedWords.has(word));
  const droppedKeys = new Set(dataKeys.filter((key) => !changedKeys.includes(key) && isUnsafe(key)));
  return Object.fromEntries(Object.entries(reviewed).filter(([key]) => !droppedKeys.has(key)));
}
