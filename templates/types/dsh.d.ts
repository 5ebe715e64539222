// The parts that a tool needs. For the rest, install these two packages and delete this.

declare module "@deepseek-ai/cordis" {
  import type { ToolDefinition, ToolExecution } from "@deepseek-ai/dsh-tools";

  export interface Context {
    tools: {
      register(tool: ToolDefinition): () => void;
      /** A reason denies the call. */
      guard(check: (exec: ToolExecution) => string | undefined): () => void;
    };
    logger: Record<"debug" | "info" | "warn" | "error", (...parts: unknown[]) => void>;
    on(event: string, listener: (...args: never[]) => unknown): () => void;
    effect(start: () => () => unknown): () => void;
  }
}

declare module "@deepseek-ai/dsh-tools" {
  export interface ToolExecution {
    name: string;
    arguments: Record<string, unknown>;
    signal: AbortSignal;
  }

  export interface ToolDefinition {
    name: string;
    description: string;
  }

  export function defineTool<Key extends string, Value>(
    tool: ToolDefinition & {
      parameters: Record<Key, { type: string; description?: string; required?: boolean; enum?: unknown[] }>;
      execute(args: Record<Key, unknown>, exec: ToolExecution): Promise<Value>;
      output: { schema: object; render(args: Record<Key, unknown>, value: Value): { type: "text"; text: unknown }[] };
    },
  ): ToolDefinition;
}
