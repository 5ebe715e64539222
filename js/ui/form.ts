// A form for a JSON Schema. The host checks the input; the form only helps to write it.

import { h, isFields, listOf, messageOf, parseJson, textOf } from "./dom.ts";
import type { Fields } from "./types.ts";

/** Deeper objects, and so recursive ones, are written as JSON. */
const MAX_DEPTH = 3;

export interface Field {
  element: HTMLElement;
  /** `undefined` for a field that was left alone. */
  read(): unknown;
}

interface Caption {
  label: string;
  description?: string;
  hint?: string;
  required?: boolean;
}

let controls = 0;

export function labelled(control: HTMLElement, { label, description, hint, required }: Caption): HTMLElement {
  control.id = `control-${++controls}`;
  const note = description && h("small.prose", { id: `${control.id}-note` }, description);
  if (note) control.setAttribute("aria-describedby", note.id);
  const marks = [required && h("span.required", {}, "required"), hint && h("span.hint", {}, hint)];
  return h("div.field", {}, h("div.row", {}, h("label", { htmlFor: control.id }, label), ...marks), control, note);
}

/** It grows with its text. Enter submits unless it is for several lines; then Ctrl+Enter does. */
function textarea(value: string, lines = 1): HTMLTextAreaElement {
  const element = h(lines > 1 ? "textarea.mono.tall" : "textarea", { value, rows: lines, spellcheck: false });
  element.onkeydown = (event) => {
    const submits = lines > 1 ? event.ctrlKey || event.metaKey : !event.shiftKey;
    if (event.key !== "Enter" || !submits || event.isComposing) return;
    event.preventDefault();
    element.form?.requestSubmit();
  };
  return element;
}

export function jsonField(initial: unknown, acceptsText = false): Field {
  const element = textarea(JSON.stringify(initial, null, 2) ?? "", 3);
  element.ariaLabel = "Input as JSON";
  element.oninput = () => {
    try {
      if (element.value.trim() && !acceptsText) JSON.parse(element.value);
      element.setCustomValidity("");
    } catch (error) {
      element.setCustomValidity(messageOf(error));
    }
  };
  const read = (): unknown => {
    const value = parseJson(element.value);
    return value === undefined && element.value.trim() ? element.value : value;
  };
  return { element, read };
}

export function choiceField(choices: { label: string; value: unknown }[], initial: unknown): Field {
  const options = choices.map(({ label }, index) => h("option", { value: String(index) }, label));
  const element = h("select", {}, h("option", { value: "" }, "–"), ...options);
  element.selectedIndex = 1 + choices.findIndex(({ value }) => JSON.stringify(value) === JSON.stringify(initial));
  return { element, read: () => choices[element.selectedIndex - 1]?.value };
}

export function numberField(initial: unknown, { type, minimum, maximum }: Fields = {}): Field {
  const step = type === "integer" ? "1" : "any";
  const element = h("input", { type: "number", step, min: textOf(minimum), max: textOf(maximum) });
  element.value = typeof initial === "number" ? String(initial) : "";
  return { element, read: () => (element.value === "" ? undefined : element.valueAsNumber) };
}

export function booleanField(initial: unknown, isRequired: boolean): Field {
  const element = h("input", { type: "checkbox", checked: initial === true });
  let isGiven = isRequired || typeof initial === "boolean";
  element.onchange = () => {
    isGiven = true;
  };
  return { element, read: () => (isGiven ? element.checked : undefined) };
}

function stringField(schema: Fields): Field {
  const initial = textOf(schema.default ?? "");
  const element = schema.format === "password" ? h("input", { type: "password" }) : textarea(initial);
  element.placeholder = textOf(listOf(schema.examples)[0] ?? schema.format);
  return { element, read: () => element.value || undefined };
}

function linesField(initial: unknown, areNumbers: boolean, isRequired: boolean): Field {
  const element = textarea(listOf(initial).map(textOf).join("\n"), 2);
  const read = (): unknown => {
    const lines = element.value.split("\n").filter((line) => line.trim());
    const items = lines.map((line) => (areNumbers ? (parseJson(line) ?? line) : line));
    return items.length > 0 || isRequired ? items : undefined;
  };
  return { element, read };
}

/** Follows a reference within the schema, and looks through "or null". */
function simplify(given: unknown, root: unknown): Fields {
  let schema = isFields(given) ? given : {};
  const branches = listOf(schema.anyOf ?? schema.oneOf).filter(isFields);
  const real = branches.filter(({ type }) => type !== "null");
  if (real.length === 1) schema = { ...real[0], ...schema };
  else if (real.length > 1 && real.every((branch) => "const" in branch)) {
    schema = { ...schema, enum: real.map((branch) => branch.const) };
  }
  if (typeof schema.$ref === "string" && schema.$ref.startsWith("#/")) {
    const steps = schema.$ref.split("/").slice(1);
    const target = steps.reduce((at: unknown, step) => (isFields(at) ? at[step] : undefined), root);
    schema = { ...(isFields(target) && target), ...schema };
  }
  const types = [schema.type].flat().filter((type) => type !== "null");
  return { ...schema, type: types.length === 1 ? types[0] : undefined };
}

/** The control for one value, and a hint at how to fill it. */
function control(schema: Fields, root: unknown, isRequired: boolean): [Field, string] {
  const { type, default: initial } = schema;
  const choices = "const" in schema ? [schema.const] : listOf(schema.enum);
  const options = choices.map((value) => ({ label: textOf(value), value }));
  if (options.length > 0) return [choiceField(options, initial), ""];
  if (type === "boolean") return [booleanField(initial, isRequired), ""];
  if (type === "number" || type === "integer") return [numberField(initial, schema), type];
  if (type === "string") return [stringField(schema), ""];
  const items = type === "array" ? simplify(schema.items, root).type : undefined;
  if (items === "string" || items === "number" || items === "integer") {
    return [linesField(initial, items !== "string", isRequired), "one per line"];
  }
  return [jsonField(initial, type === undefined), type === undefined ? "JSON or text" : `JSON ${textOf(type)}`];
}

function valueField(name: string, schema: Fields, root: unknown, required: boolean, depth: number): Field {
  const caption = { label: name, description: textOf(schema.description ?? schema.title), required };
  if (isFields(schema.properties) && Object.keys(schema.properties).length > 0 && depth < MAX_DEPTH) {
    const { element, read } = objectField(schema, root, required, depth + 1);
    const note = caption.description && h("small.prose", {}, caption.description);
    return { element: h("fieldset", {}, h("legend", {}, name), note, element), read };
  }
  const [{ element, read }, hint] = control(schema, root, required);
  // An empty list and an unticked box are values.
  const needsFilling = required && hint !== "one per line" && schema.type !== "boolean";
  element.toggleAttribute("required", needsFilling);
  element.ariaLabel = null;
  return { element: labelled(element, { ...caption, hint }), read };
}

/** What an optional object requires is not asked for, since all of it may be left out. */
function objectField(schema: Fields, root: unknown, isRequired: boolean, depth: number): Field {
  const fields = Object.entries(schema.properties as Fields).map(([name, property]) => {
    const required = isRequired && listOf(schema.required).includes(name);
    return [name, valueField(name, simplify(property, root), root, required, depth)] as const;
  });
  const values = (): [string, unknown][] => fields.map(([name, field]) => [name, field.read()]);
  const untouched = JSON.stringify(values());
  const read = (): unknown => {
    const now = values();
    return isRequired || JSON.stringify(now) !== untouched ? Object.fromEntries(now) : undefined;
  };
  return { element: h("div.fields", {}, ...fields.map(([, field]) => field.element)), read };
}

export function schemaField(root: unknown): Field {
  const schema = simplify(root, root);
  if (!isFields(schema.properties)) return valueField("input", schema, root, false, 0);
  if (Object.keys(schema.properties).length > 0) return objectField(schema, root, true, 0);
  return { element: h("p.muted", {}, "It takes no input."), read: () => ({}) };
}
