// The services that a plugin can inject. Any other name stays unmet, and is reported.

import { importSync } from "../../../runtime/globals.ts";
import type { Harness } from "../harness.ts";
import { mountTools } from "./tools.ts";

type Mount = (harness: Harness) => void;

/** `ctx.get` is synchronous, so a service's module is too. Most plugins never need it. */
function from(file: string, name: string): Mount {
  return (harness) => (importSync(new URL(file, import.meta.url).href)[name] as Mount)(harness);
}

export const SERVICES: Record<string, Mount> = {
  tools: mountTools,
  systemPrompt: from("./prompt.ts", "mountPrompt"),
  commands: from("./commands.ts", "mountCommands"),
  skills: from("./skills.ts", "mountSkills"),
  agents: from("./agents.ts", "mountAgents"),
  sessions: from("./agents.ts", "mountSessions"),
  approval: from("./agents.ts", "mountApproval"),
  settings: from("./settings.ts", "mountSettings"),
  credentials: from("./settings.ts", "mountCredentials"),
  timer: from("./timer.ts", "mountTimer"),
  fs: from("./files.ts", "mountFiles"),
  sandboxPolicy: from("./files.ts", "mountSandboxPolicy"),
  storage: from("./storage.ts", "mountStorage"),
  storageDomain: from("./storage.ts", "mountStorageDomain"),
  subprocess: from("./subprocess.ts", "mountSubprocess"),
  shell: from("./subprocess.ts", "mountShell"),
  llm: from("./llm.ts", "mountLlm"),
  agentDefaultModel: from("./llm.ts", "mountDefaultModel"),
  web: from("./web.ts", "mountWeb"),
};
