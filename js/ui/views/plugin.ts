// One plugin: how it is doing, and a tab for each side of it.

import { ask } from "../api.ts";
import { fill, h, markCurrent, messageOf, route, size, toast } from "../dom.ts";
import { statuses } from "../store.ts";
import type { Plugin } from "../types.ts";
import { accessView } from "./access.ts";
import { activityView } from "./activity.ts";
import { health, stat } from "./overview.ts";
import { panelView } from "./panel.ts";
import { settingsView } from "./settings.ts";
import { ToolsView } from "./tools.ts";

interface Tab {
  id: string;
  title: string;
  create(): HTMLElement;
  pane?: HTMLElement;
}

export class PluginView {
  readonly element: HTMLElement;
  readonly #plugin: Plugin;
  readonly #closed = new AbortController();
  readonly #tools: ToolsView;
  readonly #tabs: Tab[];
  readonly #bar: HTMLElement;

  constructor(plugin: Plugin) {
    const { signal } = this.#closed;
    this.#plugin = plugin;
    this.#tools = new ToolsView(plugin);
    this.#tabs = [
      { id: "tools", title: "Tools", create: () => this.#tools.element },
      ...plugin.panels.map((panel) => ({
        id: `panel:${panel.id}`,
        title: panel.title || panel.id,
        create: () => panelView(plugin, panel, signal),
      })),
      { id: "access", title: "Access", create: () => accessView(plugin, signal) },
      { id: "settings", title: "Settings", create: () => settingsView(plugin, signal) },
      { id: "activity", title: "Activity", create: () => activityView(signal, plugin.name) },
    ];
    const links = this.#tabs.map(({ id, title }) => h("a", { href: route("plugins", plugin.name, id) }, title));
    this.#bar = h("nav.tabs", { ariaLabel: "Sections" }, ...links);
    this.element = h("div.page", {}, header(plugin, signal), this.#bar);
  }

  /** Whether a reload has left everything that this view shows as it was. */
  describes(plugin?: Plugin): boolean {
    return JSON.stringify(plugin) === JSON.stringify(this.#plugin);
  }

  show([id, item]: string[]): void {
    const chosen = this.#tabs.find((tab) => tab.id === id) ?? (this.#tabs[0] as Tab);
    chosen.pane ??= this.element.appendChild(chosen.create());
    for (const { pane } of this.#tabs) pane?.toggleAttribute("hidden", pane !== chosen.pane);
    if (chosen.id === "tools") this.#tools.show(item);
    markCurrent(this.#bar.querySelectorAll("a"), route("plugins", this.#plugin.name, chosen.id));
  }

  close(): void {
    this.#closed.abort();
  }
}

function header({ name, version, dialect, description }: Plugin, signal: AbortSignal): HTMLElement {
  const stats = h("dl.stats");
  statuses.watch((all) => {
    const status = all.get(name);
    const counts = { Calls: status?.calls, Failures: status?.failures, Restarts: status?.restarts };
    const figures = Object.entries(counts).map(([label, value = 0]) => stat(label, value.toLocaleString()));
    fill(stats, stat("Status", health(status)), stat("Memory", size(status?.memory)), ...figures);
  }, signal);

  const reload = h("button", { type: "button", title: "Read its files again, keeping its state" }, "Reload");
  reload.onclick = async () => {
    reload.disabled = true;
    await ask("reload", { plugin: name }).then(
      () => toast("good", `Reloaded ${name}`),
      (error) => toast("bad", "The old version stays", messageOf(error)),
    );
    reload.disabled = false;
  };
  const title = h("div.row", {}, h("h1", {}, name), h("span.chip", {}, version), h("span.chip", {}, dialect));
  return h("header", {}, h("div.about", {}, title, description && h("p.muted", {}, description)), stats, reload);
}
