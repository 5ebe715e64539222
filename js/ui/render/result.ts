// What a call gave.

import { fill, h, isFields, messageOf, parseJson, switcher, textOf, toast } from "../dom.ts";
import type { Fields, Result } from "../types.ts";
import { markdownView } from "./markdown.ts";
import { imageView, jsonView, textView } from "./text.ts";

/** Text that holds JSON or Markdown is shown as that. */
function readable(text: string): HTMLElement {
  const value = parseJson(text);
  if (isFields(value) || Array.isArray(value)) return jsonView(value);
  return /^(?:#{1,6} \S|```|\|[-: |]+\|$)/m.test(text) ? markdownView(text) : textView(text);
}

function blockView(block: Fields): HTMLElement {
  if (block.type === "image")
    return imageView(`data:${block.mimeType};base64,${block.data}`, "A picture in the result");
  return block.type === "text" ? readable(textOf(block.text)) : jsonView(block);
}

function bodyOf(result: Result): HTMLElement[] {
  if (result.ok) return result.content ? result.content.filter(isFields).map(blockView) : [readable(result.text)];
  const { message, help, stack } = result.error;
  const trace = stack && h("details", {}, h("summary", {}, "Stack"), textView(stack));
  return [h("div.failure", {}, h("strong.prose", {}, message), help && h("p.prose", {}, help), trace)];
}

async function copy(text: string): Promise<void> {
  try {
    await navigator.clipboard.writeText(text);
    toast("good", "Copied");
  } catch (error) {
    toast("bad", "The browser would not copy it", messageOf(error));
  }
}

/** A line about the result, and the result. */
export function resultView(result: Result, elapsedMs: number): [HTMLElement, HTMLElement] {
  const body = h("div.contents.result", {}, ...bodyOf(result));
  let isRaw = false;
  const modes = switcher(["Result", "Raw"], (mode) => {
    isRaw = mode === "Raw";
    fill(body, ...(isRaw ? [jsonView(result)] : bodyOf(result)));
  });
  const onclick = (): Promise<void> => copy(result.ok && !isRaw ? result.text : JSON.stringify(result, null, 2));
  const verdict = result.ok ? h("span.chip.good", {}, "ok") : h("span.chip.bad", {}, result.error.code);
  const time = elapsedMs < 1000 ? `${Math.ceil(elapsedMs)} ms` : `${(elapsedMs / 1000).toFixed(1)} s`;
  // Browsers have a clipboard only on loopback and under TLS.
  const copier = isSecureContext && h("button.small", { type: "button", onclick }, "Copy");
  return [h("div.row", { role: "status" }, verdict, h("small.grow", {}, time), modes, copier), body];
}
