// `agent.config`.

export interface AgentConfig {
  name: string;
  verbose: boolean;
  tick: { interval: number; auto: boolean; maxRetries: number };
  memory: { consolidationThreshold: number; decayRate: number; maxShortTerm: number };
  backend: { type: string; url?: string };
}

export type ConfigOptions = { [Key in keyof AgentConfig]?: Partial<AgentConfig[Key]> };

const MIN_INTERVAL_MS = 1000;

export function createConfig({
  name = "Agent",
  verbose = false,
  tick,
  memory,
  backend,
}: ConfigOptions = {}): AgentConfig {
  const interval = tick?.interval ?? 60_000;
  if (!(interval >= MIN_INTERVAL_MS)) {
    throw new RangeError(`tick.interval must be at least ${MIN_INTERVAL_MS} ms: got ${interval}`);
  }
  return {
    name,
    verbose,
    tick: { auto: false, maxRetries: 3, ...tick, interval },
    memory: { consolidationThreshold: 100, decayRate: 0.1, maxShortTerm: 50, ...memory },
    // Without the tokens that ClarkOS keeps here: every plugin can read this object.
    backend: { type: backend?.type ?? "memory", url: backend?.url },
  };
}
