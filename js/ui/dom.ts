// Builds elements. A string only ever becomes a text node, so nothing that a plugin says is markup.

import type { Fields } from "./types.ts";

export type Child = Node | string | false | null | undefined;
type Tags = HTMLElementTagNameMap;
type Properties<Tag extends keyof Tags> = Partial<Omit<Tags[Tag], "innerHTML" | "outerHTML" | "style">>;

const present = (children: Child[]): (Node | string)[] => children.filter((child) => !!child) as (Node | string)[];

/** `h("p.muted", {}, "text")`: a tag with its classes, its properties and its children. */
export function h<Tag extends keyof Tags>(
  selector: Tag | `${Tag}.${string}`,
  properties: Properties<Tag> = {},
  ...children: Child[]
): Tags[Tag] {
  const [tag, ...classes] = selector.split(".");
  const element = Object.assign(document.createElement(tag as Tag), properties);
  element.classList.add(...classes);
  element.append(...present(children));
  return element;
}

export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren(...present(children));
}

export function table(headers: Child[], rows: Child[][]): HTMLElement {
  const row = (tag: "th" | "td", cells: Child[]): HTMLElement => h("tr", {}, ...cells.map((cell) => h(tag, {}, cell)));
  const body = h("tbody", {}, ...rows.map((cells) => row("td", cells)));
  return h("div.table", {}, h("table", {}, h("thead", {}, row("th", headers)), body));
}

export function empty(title: string, ...advice: Child[]): HTMLElement {
  return h("div.empty", {}, h("strong", {}, title), h("p.muted", {}, ...advice));
}

/** Buttons of which one is pressed, at first the first. */
export function switcher<Name extends string>(names: Name[], choose: (name: Name) => void): HTMLElement {
  const buttons = names.map((name, index) => {
    const onclick = (): void => {
      choose(name);
      for (const button of buttons) button.ariaPressed = String(button === buttons[index]);
    };
    return h("button", { type: "button", ariaPressed: String(index === 0), onclick }, name);
  });
  return h("div.switcher", { role: "group" }, ...buttons);
}

/** Marks the link that leads to where the reader is. */
export function markCurrent(links: Iterable<HTMLAnchorElement>, hash: string): void {
  for (const link of links) link.ariaCurrent = link.getAttribute("href") === hash ? "page" : null;
}

export const route = (...parts: string[]): string => `#/${parts.map(encodeURIComponent).join("/")}`;

const MAX_TOASTS = 4;
export const toasts = h("div.toasts", { role: "status" });

export function toast(tone: "good" | "bad" | "info", title: string, message = ""): void {
  const element = h(`div.toast.${tone}`, {}, h("strong", {}, title), message.slice(0, 400));
  toasts.append(element);
  if (toasts.children.length > MAX_TOASTS) toasts.firstElementChild?.remove();
  setTimeout(() => element.remove(), tone === "bad" ? 9000 : 4000);
}

export const isFields = (value: unknown): value is Fields =>
  typeof value === "object" && value !== null && !Array.isArray(value);

export const listOf = (value: unknown): unknown[] => (Array.isArray(value) ? value : []);

export const textOf = (value: unknown): string => (typeof value === "string" ? value : (JSON.stringify(value) ?? ""));

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

export const count = (number: number, noun: string): string => `${number} ${noun}${number === 1 ? "" : "s"}`;

export function size(bytes: number | null | undefined): string {
  return bytes ? `${(bytes / 2 ** 20).toFixed(bytes < 100 * 2 ** 20 ? 1 : 0)} MiB` : "–";
}

/** The value, or `undefined` if the text is not JSON. */
export function parseJson(text: string): unknown {
  try {
    return JSON.parse(text);
  } catch {
    return undefined;
  }
}
