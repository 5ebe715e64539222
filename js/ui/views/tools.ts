// A plugin's tools and commands: a form for each, and what came of its last call.

import { call } from "../api.ts";
import { empty, fill, h, markCurrent, messageOf, parseJson, route, switcher } from "../dom.ts";
import { type Field, jsonField, labelled, schemaField } from "../form.ts";
import { ProgressView } from "../render/progress.ts";
import { resultView } from "../render/result.ts";
import { refreshStatuses } from "../store.ts";
import type { Command, Fields, Plugin, Result, Tool } from "../types.ts";

interface Item {
  id: string;
  title: string;
  create(): HTMLElement;
  pane?: HTMLElement;
}

export class ToolsView {
  readonly element: HTMLElement;
  readonly #plugin: string;
  readonly #items: Item[];
  readonly #detail = h("div");
  #chosen?: Item;

  constructor({ name: plugin, tools, commands, hooks }: Plugin) {
    this.#plugin = plugin;
    this.#items = [
      ...tools.map((tool) => ({ id: tool.name, title: tool.name, create: () => toolPane(plugin, tool) })),
      ...commands.map((command) => ({
        id: `command:${command.name}`,
        title: `/${command.name}`,
        create: () => commandPane(plugin, command),
      })),
    ];
    const links = this.#items.map((item) => h("a", { href: this.#link(item), title: item.title }, item.title));
    this.element =
      links.length > 0
        ? h("div.tools", {}, h("nav.links", { ariaLabel: "Tools" }, ...links), this.#detail)
        : empty("It has no tools or commands", hooks.length > 0 && `It listens to ${hooks.join(", ")}.`);
  }

  #link(item: Item): string {
    return route("plugins", this.#plugin, "tools", item.id);
  }

  show(id?: string): void {
    const item = this.#items.find((item) => item.id === id) ?? this.#chosen ?? this.#items[0];
    if (!item || item === this.#chosen) return;
    this.#chosen = item;
    item.pane ??= item.create();
    fill(this.#detail, item.pane);
    markCurrent(this.element.querySelectorAll<HTMLAnchorElement>(":scope > nav a"), this.#link(item));
  }
}

function toolPane(plugin: string, tool: Tool): HTMLElement {
  const form = schemaField(tool.inputSchema);
  const holder = h("div", {}, form.element);
  let field: Field = form;
  const modes = switcher(["Form", "JSON"], (mode) => {
    if (mode === "JSON" && field === form) field = jsonField(form.read() ?? {});
    else if (mode === "Form") field = form;
    fill(holder, field.element);
  });
  const input = (): unknown => {
    const value = field.read();
    return value === undefined ? {} : value;
  };
  return pane(tool, [modes, holder], "call", () => ({ plugin, tool: tool.name, input: input() }));
}

function commandPane(plugin: string, command: Command): HTMLElement {
  const line = h("input.mono", { placeholder: command.usage, spellcheck: false });
  const known = [
    ...command.args.map(({ name, description }) => `${name}  ${description}`),
    ...command.options.map(({ name, description }) => `--${name}  ${description}`),
  ];
  const field = labelled(line, { label: "Arguments", description: known.join("\n") });
  return pane(command, [undefined, field], "run", () => ({ plugin, command: command.name, args: split(line.value) }));
}

/** Words as a shell splits them, without its expansions. */
function split(line: string): string[] {
  const unquote = (part: string): string => (part[0] === '"' ? (parseJson(part) as string) : null) ?? part.slice(1, -1);
  const words = line.match(/(?:"(?:[^"\\]|\\.)*"|'[^']*'|\S)+/g) ?? [];
  return words.map((word) => word.replace(/"(?:[^"\\]|\\.)*"|'[^']*'/g, unquote));
}

function pane(
  { name, description }: Tool | Command,
  [modes, fields]: [HTMLElement | undefined, HTMLElement],
  method: "call" | "run",
  params: () => Fields,
): HTMLElement {
  const run = h("button.primary", { type: "submit" }, "Run");
  const cancel = h("button", { type: "button", hidden: true }, "Cancel");
  const output = h(
    "section.card.output",
    { ariaLabel: "Result" },
    empty("No result yet", "Run it to see what it gives."),
  );
  const form = h(
    "form.card",
    {},
    h("div.row", {}, h("h2.mono.grow", {}, name), modes),
    description && h("p.muted.prose", {}, description),
    fields,
    h("div.row", {}, run, cancel),
  );

  form.onsubmit = async (event) => {
    event.preventDefault();
    if (run.disabled) return;
    const [running, progress, started] = [new AbortController(), new ProgressView(), performance.now()];
    const waiting = h("div.row", {}, h("span.spinner"), h("span.muted", {}, "Running"));
    fill(output, waiting, progress.element);
    cancel.onclick = () => running.abort();
    [run.disabled, cancel.hidden] = [true, false];
    const result = await call(method, params(), (news) => progress.add(news), running.signal).catch((error): Result => {
      const cancelled = { code: "cancelled", message: "the call was cancelled" } as const;
      return {
        ok: false,
        error: running.signal.aborted ? cancelled : { code: "unavailable", message: messageOf(error) },
      };
    });
    [run.disabled, cancel.hidden] = [false, true];
    const [summary, body] = resultView(result, performance.now() - started);
    fill(output, summary, progress.element, body);
    await refreshStatuses().catch(() => {});
  };
  return h("div.tool", {}, form, output);
}
