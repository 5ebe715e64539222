// Logs, denials and crashes as they happen, the newest first.

import { empty, fill, h, route, switcher, textOf } from "../dom.ts";
import { history, news } from "../store.ts";
import type { HostEvent } from "../types.ts";

const SHOWN_LINES = 500;

const FILTERS = {
  All: () => true,
  Problems: (label: string) => ["warn", "error", "denied", "crashed"].includes(label),
  Denials: (label: string) => label === "denied",
};

/** A word for its kind, and what it says. */
function describe(event: HostEvent): [string, string] {
  switch (event.event) {
    case "log":
      return [event.level, event.fields === undefined ? event.message : `${event.message} ${textOf(event.fields)}`];
    case "audit":
      return [event.allowed ? "allowed" : "denied", event.access];
    case "crashed":
      return ["crashed", event.error.message];
    case "message":
      return ["message", `${event.kind}: ${textOf(event.content)}`];
    case "changed":
      return ["changed", "it started, stopped, or changed what it offers"];
  }
}

export function activityView(signal: AbortSignal, plugin?: string): HTMLElement {
  const search = h("input.grow", { type: "search", placeholder: "Filter", ariaLabel: "Filter the activity" });
  const pause = h("button", { type: "button" }, "Pause");
  const lines = h("ol.log", { ariaLabel: "Activity" });
  const nothing = empty("Nothing to show", "Logs, denials and crashes appear here as they happen.");
  let filter: keyof typeof FILTERS = "All";
  let isPaused = false;

  function line(event: HostEvent): HTMLElement[] {
    const [label, text] = describe(event);
    const isWanted = (plugin === undefined || [plugin, ""].includes(event.plugin)) && FILTERS[filter](label);
    if (!isWanted || !`${event.plugin} ${text}`.toLowerCase().includes(search.value.toLowerCase())) return [];
    const time = h("time", { dateTime: event.time }, new Date(event.time).toLocaleTimeString("en-GB"));
    const owner = plugin === undefined && h("a", { href: route("plugins", event.plugin) }, event.plugin);
    return [h(`li.${label}`, {}, time, h("span.level", {}, label), owner, h("span.text", {}, text))];
  }

  function add(events: HostEvent[]): void {
    lines.prepend(...events.flatMap(line).slice(-SHOWN_LINES).reverse());
    while (lines.children.length > SHOWN_LINES) lines.lastElementChild?.remove();
    nothing.hidden = lines.children.length > 0;
  }

  function showAll(): void {
    fill(lines);
    add(history);
  }

  const filters = switcher(Object.keys(FILTERS) as (typeof filter)[], (chosen) => {
    filter = chosen;
    showAll();
  });
  search.oninput = showAll;
  pause.onclick = () => {
    isPaused = !isPaused;
    fill(pause, isPaused ? "Resume" : "Pause");
    if (!isPaused) showAll();
  };
  showAll();
  news.onChange((events) => isPaused || add(events), signal);
  return h("div.activity", {}, h("div.row", {}, filters, search, pause), h("div.card.flush", {}, lines, nothing));
}
