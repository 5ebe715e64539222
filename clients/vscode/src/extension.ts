// Keeps one host running, and a command registered for each of its tools.

import * as vscode from "vscode";
import { Host, type ModelTool, type Output, PlugcellError } from "../../typescript/src/index.ts";
import type { Fields, Progress } from "../../typescript/src/types.ts";
import { askForArguments } from "./input.ts";
import { showResult } from "./result.ts";

const log = vscode.window.createOutputChannel("plugcell");
let running: Promise<Host | undefined> = Promise.resolve(undefined);
let commands: vscode.Disposable[] = [];

const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));

/** Notifications turn `[text](command:…)` into a link, which a plugin's words must not become. */
const unlinked = (text: string): string => text.replaceAll("](", "] (");

async function confirm(question: string, detail: string): Promise<boolean> {
  return (await vscode.window.showWarningMessage(question, { modal: true, detail }, "Allow")) === "Allow";
}

async function start(): Promise<Host> {
  const settings = vscode.workspace.getConfiguration("plugcell");
  const host = await Host.start({
    program: settings.get<string>("program"),
    enabled: true,
    flags: [...settings.get<string[]>("flags", []), "--", ...settings.get<string[]>("plugins", [])],
    cwd: vscode.workspace.workspaceFolders?.[0]?.uri.fsPath,
    onStderr: (text) => log.append(text),
    onEvent: ({ event }) => event === "changed" && void registerTools(),
    consent: ({ plugin, deeds }) => confirm(`Allow the plugin "${plugin}" this, from now on?`, deeds.join("\n")),
    approve: ({ plugin, tool, reason }) => confirm(`The plugin "${plugin}" asks: may "${tool}" run?`, reason ?? ""),
  });
  for (const { source, error } of host.failed) {
    void vscode.window.showWarningMessage(unlinked(`plugcell cannot load ${source}: ${error.message}`));
  }
  return host;
}

/** Where plugcell is not used, its absence is told only to one who asks for a tool. */
async function restart(): Promise<void> {
  running = running
    .then((host) => host?.close())
    .catch((error) => log.appendLine(messageOf(error)))
    .then(start)
    .catch((error) => void log.appendLine(messageOf(error)));
  await registerTools();
}

async function listTools(): Promise<ModelTool[] | undefined> {
  return await (await running)?.tools().catch(() => undefined);
}

async function registerTools(): Promise<void> {
  const byId = new Map((await listTools())?.map((tool) => [`plugcell.${tool.plugin}.${tool.tool}`, tool]));
  for (const command of commands) command.dispose();
  commands = [...byId].map(([id, tool]) => vscode.commands.registerCommand(id, (args?: Fields) => run(tool, args)));
}

async function run(tool: ModelTool, given?: Fields): Promise<Output | undefined> {
  const [host, args] = [await running, given ?? (await askForArguments(tool))];
  if (!host || !args) return undefined;
  const title = `${tool.plugin}: ${tool.tool}`;
  const options = { title: unlinked(title), location: vscode.ProgressLocation.Notification, cancellable: true };
  return await vscode.window.withProgress(options, async (bar, cancellation) => {
    const controller = new AbortController();
    cancellation.onCancellationRequested(() => controller.abort());
    const shown: Progress[] = [];
    const onProgress = (news: Progress): void => {
      if (news.type === "progress") bar.report({ message: unlinked(news.message ?? "") });
      else if (news.type === "ui" && news.kind === "clear") shown.length = 0;
      else shown.push(news);
    };
    try {
      const output = await host.callTool(tool, args, { signal: controller.signal, onProgress });
      showResult(title, shown, output);
      return output;
    } catch (error) {
      if (!(error instanceof PlugcellError)) throw error;
      if (error.code !== "cancelled") showResult(title, shown, error);
      return undefined;
    }
  });
}

async function pickTool(): Promise<void> {
  if (!(await listTools())) await restart();
  const tools = await listTools();
  if (!tools) {
    log.show(true);
    return void vscode.window.showErrorMessage("plugcell did not start. Its output says why.");
  }
  const items = tools.map((tool) => ({ label: tool.tool, description: tool.plugin, detail: tool.description, tool }));
  const placeHolder = items.length > 0 ? "Choose a tool" : "No plugin has tools: see the setting plugcell.plugins";
  const picked = await vscode.window.showQuickPick(items, { placeHolder, matchOnDescription: true });
  if (picked) await run(picked.tool);
}

export async function activate(context: vscode.ExtensionContext): Promise<void> {
  context.subscriptions.push(
    log,
    vscode.commands.registerCommand("plugcell.run", pickTool),
    vscode.commands.registerCommand("plugcell.restart", restart),
    vscode.workspace.onDidChangeConfiguration((change) => change.affectsConfiguration("plugcell") && restart()),
  );
  await restart();
}

export async function deactivate(): Promise<void> {
  await (await running)?.close();
}
