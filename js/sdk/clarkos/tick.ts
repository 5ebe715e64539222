// How a tick changes the state of an author's own `Agent`. The host's agent ticks by the same rules.

import type { AgentState } from "./types.ts";

const ROUTINES = ["overnight", "morning", "day", "evening"] as const;
type Routine = (typeof ROUTINES)[number];

const DRIFT: Record<Routine, number> = { overnight: 1, morning: 0.5, day: -0.2, evening: -0.3 };
const RESTING_HEALTH = 75;
const PULL = 0.02;

/** Each routine lasts six hours, from midnight. */
export function calculateRoutine(hour: number): Routine {
  return ROUTINES[Math.floor(hour / 6)] ?? "overnight";
}

export function calculateHealthDrift(routine: Routine, health: number): number {
  return DRIFT[routine] + (RESTING_HEALTH - health) * PULL;
}

export function advance(state: AgentState, now: Date): AgentState {
  const routine = calculateRoutine(now.getHours());
  return {
    ...state,
    routine,
    health: Math.min(100, Math.max(0, state.health + calculateHealthDrift(routine, state.health))),
    counters: { ...state.counters, ticks: state.counters.ticks + 1 },
    lastTick: now.toISOString(),
  };
}
