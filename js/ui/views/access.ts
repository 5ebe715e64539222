// What a plugin may touch, what it waits for, and what it was refused.

import { type Child, count, fill, h } from "../dom.ts";
import { history, news } from "../store.ts";
import type { Plugin } from "../types.ts";

function item(tone: "good" | "warn" | "bad", words: string, code = ""): HTMLElement {
  return h(`li.${tone}`, {}, h("span.grow", {}, words), code && h("code.chip", {}, code));
}

function card(title: string, note: string, items: Child[]): HTMLElement | false {
  const list = h("ul.grants", {}, ...items);
  return items.length > 0 && h("section.card", {}, h("h2", {}, title), h("p.muted", {}, note), list);
}

export function accessView(plugin: Plugin, signal: AbortSignal): HTMLElement {
  const denials = h("div.contents");
  news.watch(() => {
    const times = new Map<string, number>();
    for (const event of history) {
      if (event.event !== "audit" || event.allowed || event.plugin !== plugin.name) continue;
      times.set(event.access, (times.get(event.access) ?? 0) + 1);
    }
    const items = [...times].map(([access, number]) => item("bad", access, count(number, "time")));
    fill(denials, card("Denied lately", "It tried these without a grant.", items));
  }, signal);

  const facts = {
    Entry: plugin.entry,
    "Listens to": plugin.hooks.join(", "),
    "Depends on": Object.entries(plugin.dependencies).flat().join(" "),
    "Waits for": plugin.unmet.join(", "),
  };
  const rows = Object.entries(facts).flatMap(([label, text]) => (text ? [h("dt", {}, label), h("dd", {}, text)] : []));
  return h(
    "div.stack",
    {},
    card("Granted", "Everything else is refused.", [
      item("good", "read its own package, and use its own data and temp folders"),
      ...plugin.granted.map(({ deed, permission }) => item("good", deed, permission)),
    ]),
    card(
      "Withheld",
      "It asks for these, and they need your consent. Start the server with these flags, or with --yes.",
      plugin.withheld.map(({ deed, flag }) => item("warn", deed, flag)),
    ),
    denials,
    h("dl.card.facts", {}, ...rows),
  );
}
