// What the page knows of the host, kept up to date.

import { ApiError, ask } from "./api.ts";
import type { HostEvent, Plugin, Status } from "./types.ts";

const KEPT_EVENTS = 1000;
/** The least time between two questions, so that a flood of logs arrives in batches. */
const PACE_MS = 200;
const STATUS_PACE_MS = 1000;
const RETRY_MS = 1500;

interface News {
  run: string;
  seen: number;
  lost: number;
  events: HostEvent[];
}

/** A value that views watch for as long as their signal lasts. */
class Watched<Value> {
  readonly #changes = new EventTarget();

  constructor(public value: Value) {}

  set(value: Value): void {
    this.value = value;
    this.#changes.dispatchEvent(new Event("change"));
  }

  onChange(show: (value: Value) => void, signal?: AbortSignal): void {
    this.#changes.addEventListener("change", () => show(this.value), { signal });
  }

  /** Shows it now too. */
  watch(show: (value: Value) => void, signal?: AbortSignal): void {
    show(this.value);
    this.onChange(show, signal);
  }
}

export const plugins = new Watched<Plugin[] | undefined>(undefined);
export const statuses = new Watched(new Map<string, Status>());
export const connection = new Watched<"live" | "lost" | "signed out">("live");
/** The events that came last. */
export const news = new Watched<HostEvent[]>([]);
export const history: HostEvent[] = [];

export async function refreshStatuses(): Promise<void> {
  statuses.set(new Map(Object.entries(await ask<Record<string, Status>>("statuses"))));
}

function record(events: HostEvent[]): void {
  history.push(...events);
  history.splice(0, history.length - KEPT_EVENTS);
  if (events.length > 0) news.set(events);
}

const sleep = (ms: number): Promise<void> => new Promise((resolve) => setTimeout(resolve, ms));

export async function follow(): Promise<never> {
  let position = { run: "", seen: 0 };
  let statusesAt = Number.NEGATIVE_INFINITY;
  for (;;) {
    try {
      const { run, seen, lost, events } = await ask<News>("activity", position);
      const hasChanged = run !== position.run || lost > 0 || events.some(({ event }) => event === "changed");
      if (hasChanged || (!document.hidden && performance.now() - statusesAt > STATUS_PACE_MS)) {
        await refreshStatuses();
        statusesAt = performance.now();
      }
      if (hasChanged) plugins.set(await ask<Plugin[]>("plugins"));
      position = { run, seen };
      const gap = { event: "log", level: "warn", plugin: "", time: new Date().toISOString() } as const;
      record(lost > 0 ? [{ ...gap, message: `${lost} events came too fast to show` }, ...events] : events);
      connection.set("live");
      await sleep(PACE_MS);
    } catch (error) {
      connection.set(error instanceof ApiError && error.status === 401 ? "signed out" : "lost");
      await sleep(RETRY_MS);
    }
  }
}
