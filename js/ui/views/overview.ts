// Every plugin at a glance.

import { count, empty, fill, h, route, size, table } from "../dom.ts";
import { plugins, statuses } from "../store.ts";
import type { Plugin, Status } from "../types.ts";

const SHOWN_GRANTS = 3;

/** A plugin without a cell is idle: its next call starts one. */
export const healthOf = (status?: Status): string => (status?.running ? "running" : "idle");

export function health(status?: Status): HTMLElement {
  const title = status?.running ? `Process ${status.pid}` : "It has no cell. The next call starts one.";
  return h("span.health", { title }, h(`span.dot.${healthOf(status)}`), healthOf(status));
}

export function stat(label: string, value: Node | string): HTMLElement {
  return h("div.stat", {}, h("dt", {}, label), h("dd", {}, value));
}

function grants({ name, granted, withheld }: Plugin): HTMLElement {
  const chips = granted
    .slice(0, SHOWN_GRANTS)
    .map(({ permission, deed }) => h("code.chip", { title: deed }, permission));
  return h(
    "a.chips",
    { href: route("plugins", name, "access") },
    ...chips,
    granted.length === 0 && h("span.muted", {}, "its own folders"),
    granted.length > SHOWN_GRANTS && h("span.chip", {}, `+${granted.length - SHOWN_GRANTS}`),
    withheld.length > 0 && h("span.chip.warn", {}, `${withheld.length} withheld`),
  );
}

export function overview(signal: AbortSignal): HTMLElement {
  const totals = h("dl.stats.cards");
  const listing = h("div");
  const cells = new Map<string, HTMLElement[]>();

  function showStatuses(): void {
    const all = [...statuses.value.values()];
    const sum = (of: (status: Status) => number | null): number => all.reduce((n, status) => n + (of(status) ?? 0), 0);
    fill(
      totals,
      stat("Running", `${sum(({ running }) => Number(running))} of ${all.length}`),
      stat("Memory", size(sum(({ memory }) => memory))),
      stat("Calls", sum(({ calls }) => calls).toLocaleString()),
      stat("Failures", sum(({ failures }) => failures).toLocaleString()),
      stat("Restarts", sum(({ restarts }) => restarts).toLocaleString()),
    );
    for (const [name, row] of cells) {
      const status = statuses.value.get(name);
      const failed = !!status?.failures && h("small.bad", {}, `${status.failures} failed`);
      const values = [[health(status)], [size(status?.memory)], [(status?.calls ?? 0).toLocaleString(), failed]];
      for (const [index, cell] of row.entries()) fill(cell, ...(values[index] ?? []));
    }
  }

  plugins.watch((all = []) => {
    cells.clear();
    const rows = all.map((plugin) => {
      const live = [h("div"), h("div.figure"), h("div.figure")];
      cells.set(plugin.name, live);
      const about = h("small", {}, `${plugin.dialect} · ${plugin.version} · ${count(plugin.tools.length, "tool")}`);
      return [h("a.title", { href: route("plugins", plugin.name) }, plugin.name, about), grants(plugin), ...live];
    });
    const advice = ["Name some with ", h("code", {}, "plugcell serve PLUGIN…"), ", or install one first."];
    const headers = ["Plugin", "Grants", "Status", "Memory", "Calls"];
    fill(listing, rows.length > 0 ? table(headers, rows) : empty("No plugin is loaded", ...advice));
    showStatuses();
  }, signal);
  statuses.onChange(showStatuses, signal);
  return h("div.page", {}, h("h1", {}, "Overview"), totals, listing);
}
