// `ctx.systemPrompt`: the harness's own registry, whose sections answer the host's `prompt` hook.

import {
  PERSONA_SECTION,
  renderPrompt,
  type PromptSection as Section,
  SystemPrompt,
} from "@deepseek-ai/dsh-system-prompt";
import { listen } from "../../../runtime/catalog.ts";
import type { PromptSection } from "../../../runtime/protocol.ts";
import type { Harness } from "../harness.ts";

/** At home, runtime context is a message that follows the whole prompt. */
const CONTEXT_ORDER = 1_000_000;

export function mountPrompt({ root, agents }: Harness): void {
  /** An assembly keeps only names and texts, but the host must order sections across plugins. */
  const placements = new Map<string, Pick<Section, "order" | "complete">>();

  class Prompt extends SystemPrompt {
    override section(section: Section): () => void {
      // The constructor would take the persona's name for a deployment, which a cell is not.
      if (section.name === PERSONA_SECTION && section.text === "") return () => {};
      placements.set(section.name, { order: section.order, complete: section.complete });
      return super.section(section);
    }
  }

  const prompt = new Prompt(root, { includeHarnessIdentity: false });

  listen("prompt", async ({ session }, { signal }) => {
    const agent = agents.of(session);
    const assembly = await prompt.assemble({ agent: agent as never, scope: agent, signal });
    const { provider, model } = agent.options;
    const variables = { provider, model, cwd: agent.session.header.cwd, ...assembly.variables };
    const sections: PromptSection[] = [];
    for (const { name, text } of assembly.sections) {
      // A section that an `assemble` listener added stays behind the one before it.
      sections.push({ name, text, ...(placements.get(name) ?? { order: sections.at(-1)?.order ?? 0 }) });
    }
    const contexts = assembly.contexts.map(({ name, text }, index) => ({ name, text, order: CONTEXT_ORDER + index }));
    return [...sections, ...contexts]
      .map((section) => ({ ...section, text: renderPrompt({ ...assembly, sections: [section], variables }) }))
      .filter(({ text }) => text !== "");
  });
}
