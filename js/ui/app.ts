// The frame of the page, and which view fills it.

import { empty, fill, h, markCurrent, route, toasts } from "./dom.ts";
import { connection, follow, plugins, statuses } from "./store.ts";
import { activityView } from "./views/activity.ts";
import { memoryView } from "./views/memory.ts";
import { healthOf, overview } from "./views/overview.ts";
import { PluginView } from "./views/plugin.ts";

const TROUBLES = {
  live: "",
  lost: "The server does not answer. Trying again…",
  "signed out": "The server wants its token again: open /?token=TOKEN",
};

const filter = h("input", { type: "search", placeholder: "Find a plugin or tool", ariaLabel: "Find a plugin or tool" });
const list = h("nav.links.plugins", { ariaLabel: "Plugins" });
const banner = h("div.banner", { role: "alert" });
const main = h("main");
const sidebar = h(
  "aside",
  {},
  h("a.brand", { href: "#" }, h("img", { src: "/console/assets/icon.svg", alt: "" }), "plugcell"),
  h(
    "nav.links",
    { ariaLabel: "Host" },
    h("a", { href: route() }, "Overview"),
    h("a", { href: route("activity") }, "Activity"),
    h("a", { href: route("memory") }, "Agent memory"),
  ),
  filter,
  list,
);

/** A plugin's view outlives navigation, so that its forms and running calls do. */
const views = new Map<string, PluginView>();
const dots = new Map<string, HTMLElement>();
let leaving = new AbortController();

function place(): string[] {
  try {
    return location.hash.split("/").slice(1).map(decodeURIComponent);
  } catch {
    return [];
  }
}

function showList(): void {
  const words = filter.value.trim().toLowerCase();
  const found = (plugins.value ?? []).filter((plugin) =>
    [plugin, ...plugin.tools].some(({ name }) => name.toLowerCase().includes(words)),
  );
  dots.clear();
  const links = found.map(({ name, tools }) => {
    dots.set(name, h("span.dot"));
    const total = tools.length > 0 && h("small", {}, String(tools.length));
    return h("a", { href: route("plugins", name), title: name }, dots.get(name), h("span.name", {}, name), total);
  });
  fill(list, ...links, words && links.length === 0 && h("p.muted", {}, "Nothing matches."));
  showHealth();
  markPlace();
}

function showHealth(): void {
  for (const [name, dot] of dots) dot.className = `dot ${healthOf(statuses.value.get(name))}`;
}

function markPlace(): void {
  markCurrent(sidebar.querySelectorAll<HTMLAnchorElement>("nav a"), route(...place().slice(0, 2)));
}

function pluginView(name: string, rest: string[]): HTMLElement {
  const plugin = plugins.value?.find((plugin) => plugin.name === name);
  if (!plugin) return empty("There is no such plugin", `"${name}" is not loaded.`);
  const view = views.get(name) ?? new PluginView(plugin);
  views.set(name, view);
  view.show(rest);
  return view.element;
}

function showPlace(): void {
  if (!plugins.value) return;
  leaving.abort();
  leaving = new AbortController();
  const [page, name = "", ...rest] = place();
  let view: HTMLElement;
  if (page === "plugins") view = pluginView(name, rest);
  else if (page === "activity") view = h("div.page", {}, h("h1", {}, "Activity"), activityView(leaving.signal));
  else if (page === "memory") view = memoryView();
  else view = overview(leaving.signal);
  // A frame that is attached again would load again.
  if (main.firstChild !== view) fill(main, view);
  document.title = page === "plugins" ? `${name} · plugcell` : "plugcell";
  markPlace();
}

plugins.onChange((all) => {
  for (const [name, view] of views) {
    if (view.describes(all?.find((plugin) => plugin.name === name))) continue;
    view.close();
    views.delete(name);
  }
  showList();
  if (!main.firstChild || place()[0] === "plugins") showPlace();
});
statuses.onChange(showHealth);
connection.watch((state) => {
  banner.hidden = state === "live";
  if (banner.textContent !== TROUBLES[state]) fill(banner, TROUBLES[state]);
});
filter.oninput = showList;
filter.onkeydown = ({ key }) => key !== "Enter" || list.querySelector("a")?.click();
addEventListener("hashchange", showPlace);
addEventListener("keydown", (event) => {
  if (event.key !== "/" || (event.target as Element).matches("input, textarea, select")) return;
  event.preventDefault();
  filter.select();
});

document.body.append(sidebar, h("div.content", {}, banner, main), toasts);
void follow();
