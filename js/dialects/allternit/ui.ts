// `host.ui`: events that reach the caller in order, before the result. Each surface renders them.

import { Buffer } from "node:buffer";
import type { Progress } from "../../runtime/protocol.ts";
import { log } from "../../runtime/services.ts";
import type { ImageData, PluginHost } from "../../sdk/allternit/types.ts";
import { current } from "./execution.ts";
import { answerForm } from "./forms.ts";

/** With no caller to show it to, it goes to the log. */
function emit(progress: Progress): void {
  const call = current()?.call;
  if (call) call.progress(progress);
  else log.info("ui event outside a call", progress);
}

const show = (kind: string, data: unknown): void => emit({ type: "ui", kind, data });

function toUrl(image: ImageData): string {
  if (typeof image === "string") return image;
  if ("url" in image) return image.url;
  return `data:${image.mimeType};base64,${"base64" in image ? image.base64 : Buffer.from(image.buffer).toString("base64")}`;
}

let panels = 0;

export const ui: PluginHost["ui"] = {
  renderMarkdown: (text) => show("markdown", { text }),
  renderCode: (text, language, filename) => show("code", { text, language, filename }),
  renderImage: (image, alt) => show("image", { url: toUrl(image), alt }),
  renderChart: (type, data, options) => show("chart", { type, data, options }),
  renderTable: (headers, rows) => show("table", { headers, rows }),
  clear: () => show("clear", {}),

  progress(percent, message) {
    const progress = Number.isFinite(percent) ? percent : 0;
    emit({ type: "progress", progress, total: 100, message: message === undefined ? undefined : String(message) });
  },

  openPanel(title, content) {
    const id = `panel-${++panels}`;
    const update = (content: unknown): void => show("panel", { id, title, content });
    update(content);
    return { id, update, close: () => show("panel", { id, title, closed: true }) };
  },

  async showForm(schema) {
    show("form", schema);
    return await answerForm(schema);
  },

  async renderInteractive(component) {
    const answers = await ui.showForm({ fields: [{ ...component, name: component.id }] });
    return answers[component.id];
  },
};
