// Text, JSON, tables and pictures from a plugin.

import { type Child, h, listOf, table, textOf } from "../dom.ts";
import type { Fields } from "../types.ts";

/** Laying out more would stall the page. */
export const SHOWN_CHARACTERS = 100_000;
const COLOURED_CHARACTERS = 20_000;
const SHOWN_ROWS = 500;
const JSON_TOKEN = /("(?:[^"\\]|\\.)*":?|-?\d[\d.eE+-]*|true|false|null)/;

export function textView(text: string): HTMLElement {
  const rest = text.length - SHOWN_CHARACTERS;
  const note = rest > 0 && h("span.muted", {}, `\n… and ${rest.toLocaleString()} more characters`);
  return h("pre", {}, text.slice(0, SHOWN_CHARACTERS), note);
}

export function jsonView(value: unknown): HTMLElement {
  const kindOf = (token: string): string => (token.endsWith(":") ? "key" : token[0] === '"' ? "string" : "literal");
  const colour = (part: string, index: number): Child => (index % 2 ? h(`span.${kindOf(part)}`, {}, part) : part);
  const text = JSON.stringify(value ?? null, null, 2);
  return text.length > COLOURED_CHARACTERS ? textView(text) : h("pre", {}, ...text.split(JSON_TOKEN).map(colour));
}

export function tableView({ headers, rows }: Fields): HTMLElement {
  const texts = (cells: unknown): string[] => listOf(cells).slice(0, SHOWN_ROWS).map(textOf);
  const rest = listOf(rows).length - SHOWN_ROWS;
  const note = rest > 0 && h("small", {}, `… and ${rest.toLocaleString()} more rows`);
  return h("div", {}, table(texts(headers), listOf(rows).slice(0, SHOWN_ROWS).map(texts)), note);
}

export function link(address: string, text: string): Child {
  return /^https?:\/\//i.test(address)
    ? h("a", { href: address, title: address, target: "_blank", rel: "noreferrer" }, text)
    : text;
}

/** A picture from elsewhere is only linked: loading it would give the plugin a way out. */
export function imageView(address: unknown, alt: unknown): HTMLElement {
  const url = textOf(address);
  if (url.startsWith("data:image/")) return h("img", { src: url, alt: textOf(alt) });
  return h("p.muted", {}, "A picture at ", link(url, url.slice(0, 200)));
}
