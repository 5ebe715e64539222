// `@convex-agent/core`, and the framework's own files where a plugin imports them by a path that is missing.

export { Agent, type AgentOptions, createAgent } from "./agent.ts";
export { ConvexBackend, createMemoryBackend, MemoryBackend } from "./backends.ts";
export { type AgentConfig, createConfig } from "./config.ts";
export { definePlugin, getPluginMeta, loadPlugin, sortPluginsByDependencies, validatePlugin } from "./plugins.ts";
export { createKnowledgeStore, createMemoryStore, type KnowledgeStore, type MemoryStore } from "./stores.ts";
export { calculateHealthDrift, calculateRoutine } from "./tick.ts";
export type * from "./types.ts";
