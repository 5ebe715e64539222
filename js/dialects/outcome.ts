// Results, as adapters read them.

import type { Output } from "../runtime/protocol.ts";
import { encode } from "../runtime/values.ts";

/** What a model should read. */
export function textOf({ text, value }: Output): string {
  return text ?? (typeof value === "string" ? value : encode(value));
}
