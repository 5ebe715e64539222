// `ctx.skills`: the harness's own registry, whose skills answer the host's `skills` hook.

import { SkillRegistry } from "@deepseek-ai/dsh-skill";
import { listen } from "../../../runtime/catalog.ts";
import type { Harness } from "../harness.ts";

export function mountSkills({ builtIn, agents }: Harness): void {
  const skills = new SkillRegistry(builtIn);
  listen("skills", async ({ session }, { signal }) => {
    const agent = agents.of(session);
    const view = { scope: agent, cwd: agent.session.header.cwd, signal };
    const loaded = await Promise.all((await skills.list(view)).map(({ name }) => skills.get(name, view)));
    return loaded
      .filter((skill) => skill !== undefined)
      .map(({ name, description, content }) => ({ name, description, content }));
  });
}
