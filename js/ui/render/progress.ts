// What a call shows while it runs.

import { fill, h, isFields, listOf, textOf } from "../dom.ts";
import type { Fields, Progress } from "../types.ts";
import { chartView } from "./chart.ts";
import { markdownView } from "./markdown.ts";
import { imageView, jsonView, SHOWN_CHARACTERS, tableView, textView } from "./text.ts";

const SHOWN_ITEMS = 200;

function formView({ title, fields }: Fields): HTMLElement {
  const names = listOf(fields).map((field) => textOf(isFields(field) ? field.name : field));
  const words = `It asked for ${names.join(", ")}, and took the answers from its input, or their defaults.`;
  return h("p.note", {}, h("strong", {}, title ? `${textOf(title)}: ` : ""), words);
}

function itemView(kind: string, given: unknown): HTMLElement {
  const data = isFields(given) ? given : { text: given };
  switch (kind) {
    case "markdown":
      return markdownView(textOf(data.text));
    case "code":
      return h("figure", {}, h("small", {}, textOf(data.filename ?? data.language ?? "")), textView(textOf(data.text)));
    case "image":
      return imageView(data.url, data.alt);
    case "table":
      return tableView(data);
    case "chart":
      return chartView(data.type, data.data);
    case "form":
      return formView(data);
    case "panel": {
      const content = isFields(data.content) ? (data.content.content ?? data.content) : data.content;
      const body = typeof content === "string" ? markdownView(content) : jsonView(content);
      return h("section.card", {}, h("h3", {}, textOf(data.title)), body);
    }
    default:
      return jsonView(given);
  }
}

export class ProgressView {
  readonly #bar = h("progress");
  readonly #message = h("small");
  readonly #meter = h("div.meter", { hidden: true }, this.#bar, this.#message);
  readonly #items = h("div.contents");
  readonly #panels = new Map<unknown, HTMLElement>();
  /** The streamed text that the next chunk continues. */
  #stream?: Text;
  readonly element = h("div.contents", {}, this.#meter, this.#items);

  add(news: Progress): void {
    if (news.type === "progress") this.#advance(news);
    else if (news.type === "chunk") this.#write(news.text);
    else if (news.kind === "clear") this.#clear();
    else if (news.kind === "panel" && isFields(news.data)) this.#showPanel(news.data);
    else this.#append(itemView(news.kind, news.data));
  }

  #advance({ progress, total, message }: Progress & { type: "progress" }): void {
    this.#meter.hidden = false;
    // With no total there is nothing to fill, and only the words are shown.
    this.#bar.hidden = !total;
    if (total) this.#bar.value = progress / total;
    fill(this.#message, [total && `${Math.round((progress / total) * 100)}%`, message].filter(Boolean).join(" · "));
  }

  #write(text: string): void {
    if (!this.#stream) {
      const stream = new Text();
      this.#append(h("pre", {}, stream));
      this.#stream = stream;
    }
    this.#stream.appendData(text);
    if (this.#stream.length > 2 * SHOWN_CHARACTERS)
      this.#stream.data = `…${this.#stream.data.slice(-SHOWN_CHARACTERS)}`;
  }

  #showPanel(data: Fields): void {
    const old = this.#panels.get(data.id);
    if (data.closed) {
      old?.remove();
      this.#panels.delete(data.id);
      return;
    }
    const panel = itemView("panel", data);
    this.#panels.set(data.id, panel);
    if (old?.parentNode) old.replaceWith(panel);
    else this.#append(panel);
  }

  #append(item: HTMLElement): void {
    this.#stream = undefined;
    this.#items.append(item);
    if (this.#items.children.length > SHOWN_ITEMS) this.#items.firstElementChild?.remove();
  }

  #clear(): void {
    this.#stream = undefined;
    fill(this.#items);
  }
}
