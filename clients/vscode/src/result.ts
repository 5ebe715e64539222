// Shows a result beside the editor, in a page that runs no script and loads nothing.

import * as vscode from "vscode";
import { PlugcellError } from "../../typescript/src/index.ts";
import type { Fields, Output, Progress } from "../../typescript/src/types.ts";

const HEAD = `<!doctype html>
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">
<style>
  pre { white-space: pre-wrap; overflow-wrap: anywhere; font-family: var(--vscode-editor-font-family); }
  .failed { color: var(--vscode-errorForeground); }
</style>`;

let panel: vscode.WebviewPanel | undefined;

const escaped = (text: unknown): string => String(text).replace(/[&<>"']/g, (mark) => `&#${mark.charCodeAt(0)};`);

function block(value: unknown): string {
  return `<pre>${escaped(typeof value === "string" ? value : JSON.stringify(value, null, 2))}</pre>`;
}

function progressHtml(progress: Progress[]): string {
  const streamed = progress.map((news) => (news.type === "chunk" ? news.text : "")).join("");
  const items = progress.flatMap((news) => (news.type === "ui" ? [(news.data ?? {}) as Fields] : []));
  const html = (data: Fields): string =>
    typeof data.url === "string"
      ? `<img src="${escaped(data.url)}" alt="${escaped(data.alt ?? "")}">`
      : block(data.text ?? data);
  return items.map(html).join("") + (streamed && block(streamed));
}

function outputHtml({ value, text, content }: Output): string {
  const html = (part: Fields): string =>
    part.type === "image"
      ? `<img src="data:${escaped(part.mimeType)};base64,${escaped(part.data)}">`
      : block(part.text ?? part);
  return content?.map(html).join("") ?? block(text === JSON.stringify(value) ? value : text);
}

export function showResult(title: string, progress: Progress[], result: Output | PlugcellError): void {
  if (!panel) {
    panel = vscode.window.createWebviewPanel("plugcell.result", title, vscode.ViewColumn.Beside, {
      localResourceRoots: [],
    });
    panel.onDidDispose(() => {
      panel = undefined;
    });
  }
  const body =
    result instanceof PlugcellError
      ? `<h3 class="failed">${escaped(result.code)}</h3>${block(result.message)}`
      : outputHtml(result);
  panel.title = title;
  panel.webview.html = `${HEAD}<h2>${escaped(title)}</h2>${progressHtml(progress)}${body}`;
  panel.reveal(undefined, true);
}
