// JSON Schemas for tools' `params`, and for capabilities, which declare none.

import { isObject } from "../../runtime/values.ts";
import type { Capability, Param } from "./types.ts";

const JSON_TYPES = new Set(["string", "number", "integer", "boolean", "object", "array"]);

function paramSchema(param: Param): Record<string, unknown> {
  const choices = param.enum ?? param.options;
  return {
    type: JSON_TYPES.has(String(param.type)) ? param.type : undefined,
    description: param.description,
    enum:
      Array.isArray(choices) && choices.length > 0 && param.type !== "array"
        ? choices.map((choice) => (isObject(choice) ? choice.value : choice))
        : undefined,
    default: param.default ?? param.defaultValue,
  };
}

export function paramsSchema(params: Param[]): Record<string, unknown> {
  const required = params.filter((param) => param.required).map((param) => param.name);
  return {
    type: "object",
    properties: Object.fromEntries(params.map((param) => [param.name, paramSchema(param)])),
    required: required.length > 0 ? [...new Set(required)] : undefined,
  };
}

/** What `src/cell/loader/signatures` read from a function's source. */
interface Signature {
  description?: string;
  /** From the type of its first parameter. */
  schema?: unknown;
  /** The Zod schema that it parses that parameter with. */
  validator?(): unknown;
  /** The function itself, where the end of its module can reach it. Otherwise it is known by its capability's name. */
  of?: unknown;
}

const signatures = new Map<unknown, Signature>();

// Compiled modules end with a call of this.
Object.defineProperty(globalThis, Symbol.for("plugcell.signatures"), {
  value(found: Record<string, Signature>): void {
    for (const [name, signature] of Object.entries(found)) signatures.set(signature.of ?? name, signature);
  },
});

interface StandardSchema {
  "~standard"?: { jsonSchema?: { input(options: object): Record<string, unknown> } };
}

/** Zod 4 and other Standard Schema libraries convert themselves. */
function validatorSchema(validator: () => unknown): unknown {
  try {
    const standard = (validator() as StandardSchema | undefined)?.["~standard"];
    const options = { target: "draft-2020-12", libraryOptions: { unrepresentable: "any" } };
    const schema = standard?.jsonSchema?.input(options);
    return schema && { ...schema, $schema: undefined };
  } catch {
    // Not every schema has a JSON form. The capability still checks its own input.
    return undefined;
  }
}

export function signatureOf(
  name: string,
  capability: object,
  handler: Capability,
): { description?: string; inputSchema?: unknown } {
  const { description, input, inputSchema, schema } = capability as Record<string, unknown>;
  const declared = input ?? inputSchema ?? schema;
  const read = { ...signatures.get(handler), ...signatures.get(name) };
  return {
    description: typeof description === "string" ? description : read.description,
    inputSchema:
      isObject(declared) && !("~standard" in declared)
        ? declared
        : (validatorSchema(() => declared ?? read.validator?.()) ?? read.schema),
  };
}
