// Answers to `showForm` and `renderInteractive`. They come from the approver or the caller, never from a default.

import { CellError } from "../../runtime/errors.ts";
import { request } from "../../runtime/wire.ts";
import type { FormField, FormSchema } from "../../sdk/allternit/types.ts";
import { current } from "./execution.ts";

const CONFIRMATION_TYPES = new Set(["boolean", "button", "confirm"]);

/** A form without fields, or with one yes-or-no field, is a confirmation. */
function isConfirmation(fields: FormField[]): boolean {
  return fields.length <= 1 && fields.every(({ type }) => CONFIRMATION_TYPES.has(String(type)));
}

/** Returns the approver's decision, or null if there is no approver. */
async function requestApproval(question: string): Promise<boolean | null> {
  const execution = current();
  if (execution === undefined) return null;
  const { functionName: tool, call } = execution;
  return await request("approval.request", { tool, reason: question, session: call.session }, { signal: call.signal });
}

/** Returns the value of each field by name. Throws if any field is unanswered. */
export async function answerForm({ title, description, fields = [] }: FormSchema): Promise<Record<string, unknown>> {
  const question = [title, description, ...fields.map(({ label, name }) => label ?? name)].filter(Boolean).join(": ");
  const isApproved = isConfirmation(fields) ? await requestApproval(question) : null;
  if (isApproved === false && fields.length === 0) throw new CellError("vetoed", `"${question}" was not approved`);
  if (isApproved !== null) return Object.fromEntries(fields.map(({ name }) => [name, isApproved]));

  const params = current()?.params ?? {};
  const missingNames = fields.map(({ name }) => name).filter((name) => !Object.hasOwn(params, name));
  if (fields.length > 0 && missingNames.length === 0) {
    return Object.fromEntries(fields.map(({ name }) => [name, params[name]]));
  }
  throw new CellError("unavailable", `the plugin asks "${question}", and there is nobody to ask`, {
    help:
      missingNames.length > 0
        ? `answer in the call's input, with these parameters: ${missingNames.join(", ")}`
        : "run the plugin in a host that has an approver",
  });
}
