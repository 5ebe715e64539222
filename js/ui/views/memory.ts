// The agent's memory, as plugins with the grant see it.

import { ask } from "../api.ts";
import { empty, fill, h, messageOf, table } from "../dom.ts";
import type { MemoryEntry } from "../types.ts";

const SHOWN_ENTRIES = 100;

function row({ text, type, tags, created_at }: MemoryEntry): HTMLElement[] {
  const labels = h("div.chips", {}, ...[type, ...tags].map((label) => h("span.chip", {}, label)));
  return [h("div.prose", {}, text), labels, h("div.figure.muted", {}, new Date(created_at).toLocaleString())];
}

export function memoryView(): HTMLElement {
  const search = h("input", { type: "search", placeholder: "Search", ariaLabel: "Search the agent's memory" });
  const results = h("div");
  search.oninput = async () => {
    const text = search.value.trim();
    const advice = ["Plugins with the memory grant add to it, and so does ", h("code", {}, "plugcell memory"), "."];
    const none = text ? empty("Nothing matches") : empty("The agent remembers nothing yet", ...advice);
    const view = await ask<MemoryEntry[]>("memory.find", { text: text || null, limit: SHOWN_ENTRIES }).then(
      (entries) => (entries.length > 0 ? table(["Entry", "Labels", "Stored"], entries.map(row)) : none),
      (error) => empty("The memory cannot be read", messageOf(error)),
    );
    if (text === search.value.trim()) fill(results, view);
  };
  search.dispatchEvent(new Event("input"));
  return h("div.page", {}, h("h1", {}, "Agent memory"), search, results);
}
