declare module "@convex-agent/core" {
  export interface AgentState {
    mood: string;
    health: number;
    routine: string;
    counters: { ticks: number; feeds: number };
  }

  export interface Memory {
    id: string;
    content: string;
    type: string;
    importance: number;
    tags: string[];
  }

  export interface Agent {
    getState(): Promise<AgentState>;
    executeAction(plugin: string, action: string, params?: Record<string, unknown>): Promise<unknown>;
    memory: {
      store(memory: Partial<Memory> & { content: string }): Promise<Memory>;
      get(filter?: { limit?: number; type?: string; tags?: string[] }): Promise<Memory[]>;
      search(filter: { query: string; limit?: number; type?: string }): Promise<Memory[]>;
    };
  }

  export interface TickContext {
    state: AgentState;
    memories: Memory[];
    agent: Agent;
  }

  export interface Plugin {
    name: string;
    version: string;
    description?: string;
    dependencies?: string[];
    init?(agent: Agent): void | Promise<void>;
    cleanup?(agent: Agent): void | Promise<void>;
    onTick?(context: TickContext): void | Promise<void>;
    actions?: Record<string, (params: Record<string, unknown>, agent: Agent) => Promise<unknown>>;
  }

  export function definePlugin(plugin: Plugin): Plugin;
}
