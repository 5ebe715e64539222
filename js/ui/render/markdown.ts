// The common part of Markdown, built as elements. HTML in it stays text.

import { type Child, h, table } from "../dom.ts";
import { link, SHOWN_CHARACTERS, textView } from "./text.ts";

const SPAN = /(`[^`\n]+`|\*\*[^*\n]+\*\*|\*[^*\s][^*\n]*\*|\[[^[\]\n]+\]\([^()\s]+\))/;
const HEADING = /^(#{1,6}) +/;
const ITEM = /^ *(?:[-*+]|(\d+)[.)]) +/;
const STARTS_BLOCK = /^(?:#{1,6} |```|>|\||\s*$)/;

function spans(text: string): Child[] {
  return text.split(SPAN).map((part, index) => {
    if (index % 2 === 0) return part;
    if (part.startsWith("`")) return h("code", {}, part.slice(1, -1));
    if (part.startsWith("**")) return h("strong", {}, part.slice(2, -2));
    if (part.startsWith("*")) return h("em", {}, part.slice(1, -1));
    const [label = "", address = ""] = part.slice(1, -1).split("](");
    return link(address, label);
  });
}

function cells(line: string): HTMLElement[] {
  const texts = line
    .trim()
    .replace(/^\||\|$/g, "")
    .split("|");
  return texts.map((text) => h("span", {}, ...spans(text.trim())));
}

export function markdownView(text: string): HTMLElement {
  if (text.length > SHOWN_CHARACTERS) return textView(text);
  const lines = text.split(/\r?\n/);
  const blocks = h("div.markdown");
  let at = 0;

  /** The line just read, and those after it that continue it. */
  function gather(continues: (line: string) => boolean): string[] {
    const start = at - 1;
    while (at < lines.length && continues(lines[at] as string)) at++;
    return lines.slice(start, at);
  }

  function block(line: string): HTMLElement {
    if (line.startsWith("```")) {
      const code = gather((next) => !next.startsWith("```")).slice(1);
      at++;
      return textView(code.join("\n"));
    }
    const level = line.match(HEADING)?.[1]?.length;
    if (level) return h(level === 1 ? "h3" : "h4", {}, ...spans(line.replace(HEADING, "")));
    if (/^-{3,}$/.test(line)) return h("hr");
    if (line.startsWith("|")) {
      const [headers = [], ...rows] = gather((next) => next.startsWith("|"))
        .filter((row) => /[^-|: ]/.test(row))
        .map(cells);
      return table(headers, rows);
    }
    if (line.startsWith(">")) {
      const quoted = gather((next) => next.startsWith(">")).map((row) => row.slice(1));
      return h("blockquote", {}, ...spans(quoted.join("\n")));
    }
    if (ITEM.test(line)) {
      const items = gather((next) => ITEM.test(next)).map((row) => h("li", {}, ...spans(row.replace(ITEM, ""))));
      return h(line.match(ITEM)?.[1] ? "ol" : "ul", {}, ...items);
    }
    return h("p", {}, ...spans(gather((next) => !STARTS_BLOCK.test(next) && !ITEM.test(next)).join("\n")));
  }

  while (at < lines.length) {
    const line = lines[at++] as string;
    if (line.trim()) blocks.append(block(line));
  }
  return blocks;
}
