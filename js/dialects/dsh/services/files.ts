// `ctx.fs` and `ctx.sandboxPolicy`: the harness's own, on `node:fs`, where the cell's grants apply.

import { LocalFileSystem } from "@deepseek-ai/dsh-fs-local";
import { SandboxPolicyService } from "@deepseek-ai/dsh-sandbox-policy";
import type { Harness } from "../harness.ts";

export function mountFiles({ builtIn, workspace }: Harness): void {
  new LocalFileSystem(builtIn, LocalFileSystem.Config({ cwd: workspace }));
}

/** The mode tells plugins where to work. What they may really touch is up to their grants. */
export function mountSandboxPolicy({ builtIn, workspace }: Harness): void {
  new SandboxPolicyService(builtIn, { mode: "workspace-write", workspaceRoot: workspace });
}
