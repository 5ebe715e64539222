// A plugin's own page, in a frame with no origin, and this side of its `window.Cortex` bridge.
// A message is known by the frame that sent it, and never by a name inside it.

import { ApiError, ask, call } from "../api.ts";
import { empty, fill, h, isFields, messageOf, parseJson, textOf, toast } from "../dom.ts";
import { news } from "../store.ts";
import type { Fields, Panel, Plugin, ToPanel } from "../types.ts";
import { MASK } from "./settings.ts";

const TONES = new Map([
  ["success", "good"],
  ["error", "bad"],
] as const);

/** What one of a plugin's panels emits, all of them hear. */
const emitted = new EventTarget();

function hasMask(value: unknown): boolean {
  return value === MASK || (typeof value === "object" && value !== null && Object.values(value).some(hasMask));
}

/** All that a panel can reach. */
async function serve({ name: plugin, tools }: Plugin, method: string, path: string, body: unknown): Promise<unknown> {
  const [, resource, tool] = path.match(/^\/?(config|tools)(?:\/([^?#]+))?\/?(?:[?#]|$)/) ?? [];
  const input = typeof body === "string" && body ? parseJson(body) : {};
  if (input === undefined) throw new ApiError("the body is not JSON", 400);
  switch (`${method} ${resource}${tool ? "/" : ""}`) {
    case "GET config":
      return await ask("settings", { plugin });
    case "PUT config": {
      if (!isFields(input)) throw new ApiError("the body must be an object of settings", 400);
      // Writing back what was read must not replace a secret with its mask.
      const changes = Object.fromEntries(Object.entries(input).filter(([, value]) => !hasMask(value)));
      return await ask("panel.configure", { plugin, changes });
    }
    case "GET tools":
      return tools;
    case "POST tools/":
      return await call("call", { plugin, tool: decodeURIComponent(tool ?? ""), input });
    default:
      throw new ApiError(
        `a panel has GET and PUT /config, GET /tools and POST /tools/NAME, not ${method} ${path}`,
        404,
      );
  }
}

/** Whether this browser can keep a panel from every other server. It asks a page of ours, within `parent`. */
function canConfine(parent: HTMLElement, signal: AbortSignal): Promise<boolean> {
  const probe = h("iframe", { hidden: true, src: "/panels/probe" });
  probe.sandbox.add("allow-scripts");
  parent.append(probe);
  return new Promise((resolve) => {
    addEventListener("message", ({ source, data }) => source === probe.contentWindow && resolve(data === true), {
      signal,
    });
  });
}

export function panelView(plugin: Plugin, panel: Panel, signal: AbortSignal): HTMLElement {
  const frame = h("iframe", { title: panel.title || panel.id, referrerPolicy: "no-referrer" });
  frame.sandbox.add("allow-scripts", "allow-forms");
  const post = (message: ToPanel): void => frame.contentWindow?.postMessage(message, "*");

  async function receive(message: Fields): Promise<void> {
    if (message.type === "cortex-request") {
      const reply = await serve(plugin, textOf(message.method), textOf(message.path), message.body).then(
        (body) => ({ status: 200, body }),
        (error) => ({ status: error instanceof ApiError ? error.status : 502, body: { error: messageOf(error) } }),
      );
      post({ type: "cortex-response", id: Number(message.id), ...reply });
    } else if (message.type === "cortex-notification" && isFields(message.notification)) {
      const { msg, type } = message.notification;
      toast(TONES.get(type as "success") ?? "info", `${plugin.name} says`, textOf(msg));
    } else if (message.type === "cortex-event") {
      const detail: ToPanel = { type: "cortex-event", event: textOf(message.event), data: message.data };
      emitted.dispatchEvent(new CustomEvent(plugin.name, { detail }));
    }
  }

  const isOurs = ({ source, data }: MessageEvent): boolean =>
    !!source && source === frame.contentWindow && isFields(data);
  addEventListener("message", (event) => isOurs(event) && receive(event.data), { signal });
  emitted.addEventListener(plugin.name, (event) => post((event as CustomEvent<ToPanel>).detail), { signal });
  news.onChange((events) => {
    for (const data of events) if (data.plugin === plugin.name) post({ type: "cortex-event", event: data.event, data });
  }, signal);

  const element = h("div.card.flush.panel");
  const show = (address: string, reach: string): void => {
    frame.src = address;
    fill(element, h("small", {}, `This page is ${plugin.name}'s own. ${reach}`), frame);
  };
  const hold = (address: string): void => {
    const onclick = (): void => show(address, "This browser cannot keep it from other servers.");
    const why = `It has no Connection-Allowlist, so the page could send out whatever ${plugin.name} knows. `;
    fill(
      element,
      empty("This browser cannot confine a panel", why, h("button", { type: "button", onclick }, "Open anyway")),
    );
  };
  Promise.all([ask<string>("panel.open", { plugin: plugin.name, panel: panel.id }), canConfine(element, signal)]).then(
    ([address, isConfined]) => (isConfined ? show(address, "It can reach that plugin alone.") : hold(address)),
    (error) => fill(element, empty("This panel cannot be shown", messageOf(error))),
  );
  return element;
}
