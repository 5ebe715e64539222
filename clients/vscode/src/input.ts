// Asks for a tool's arguments, one property of its schema at a time.

import * as vscode from "vscode";
import type { Fields, ModelTool } from "../../typescript/src/types.ts";

interface Property {
  type?: unknown;
  description?: string;
  enum?: unknown[];
  default?: unknown;
}

/** The user's answer, which may leave the property out. There is none if they pressed Escape. */
type Answer = { value?: unknown } | undefined;

const show = (value: unknown): string => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

/** What is typed for a property with no type is JSON if it can be, and else text. */
function parse(text: string, { type }: Property): unknown {
  if (type === "string") return text;
  try {
    return JSON.parse(text);
  } catch {
    return typeof type === "string" ? undefined : text;
  }
}

async function ask(title: string, property: Property, isRequired: boolean): Promise<Answer> {
  const choices = property.enum ?? (property.type === "boolean" ? [true, false] : undefined);
  if (choices) {
    const items = choices.map((value) => ({ label: show(value), value }));
    const none = isRequired ? [] : [{ label: "(leave out)", value: undefined }];
    return await vscode.window.showQuickPick([...items, ...none], { title, placeHolder: property.description });
  }
  const text = await vscode.window.showInputBox({
    title,
    placeHolder: property.description,
    value: show(property.default),
    ignoreFocusOut: true,
    validateInput(text) {
      if (text === "") return isRequired ? "This is required." : undefined;
      return parse(text, property) === undefined ? `Write a JSON ${property.type}.` : undefined;
    },
  });
  if (text === undefined) return undefined;
  return text === "" ? {} : { value: parse(text, property) };
}

export async function askForArguments({ tool, parameters }: ModelTool): Promise<Fields | undefined> {
  const { properties = {}, required = [] } = parameters as {
    properties?: Record<string, Property>;
    required?: string[];
  };
  const answers: [string, unknown][] = [];
  for (const [name, property] of Object.entries(properties)) {
    const isRequired = required.includes(name);
    const answer = await ask(`${tool}: ${name}${isRequired ? "" : " (optional)"}`, property, isRequired);
    if (!answer) return undefined;
    answers.push([name, answer.value]);
  }
  return Object.fromEntries(answers);
}
