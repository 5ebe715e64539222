// `ctx.memory`, on the host's memory service.

import type { MemoryEntry } from "../../runtime/protocol.ts";
import { request } from "../../runtime/wire.ts";
import type { EpisodicEntry, MemoryAPI } from "../../sdk/timps/types.ts";
import { scanEntries, toIsoTime, toStrings } from "../memory.ts";
import { loadFacts, saveFacts } from "./facts.ts";

function toEpisode({ text, tags, metadata, created_at }: MemoryEntry): EpisodicEntry {
  return {
    ts: toIsoTime(created_at),
    summary: text,
    outcome: (metadata.outcome ?? "success") as EpisodicEntry["outcome"],
    tags,
    toolsUsed: toStrings(metadata.toolsUsed),
    filesChanged: toStrings(metadata.filesChanged),
    durationMs: Number(metadata.durationMs ?? 0),
  };
}

export const memory: MemoryAPI = {
  loadSemantic: loadFacts,
  saveSemantic: (_, facts) => saveFacts(facts),

  async loadEpisodes(_, count = 10) {
    return (await scanEntries({ types: ["episodic"] }, count)).reverse().map(toEpisode);
  },

  async appendEpisode(_, episode) {
    if (typeof episode?.summary !== "string") {
      throw new TypeError("appendEpisode takes a project path and an entry with a string `summary`");
    }
    const { ts, summary, tags, outcome, toolsUsed, filesChanged, durationMs } = episode;
    await request("memory.put", {
      type: "episodic",
      text: summary,
      tags: toStrings(tags),
      created_at: toIsoTime(ts),
      metadata: { outcome, toolsUsed, filesChanged, durationMs },
    });
  },
};
