// `globalEventBus` of `cortex/plugins`, fed by the host's events.

import { listen } from "../../runtime/catalog.ts";
import type { Hooks } from "../../runtime/protocol.ts";
import { report } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import { toToolResult } from "./middleware.ts";

type Event = { type: string } & Record<string, unknown>;
type Listener = (event: Event) => unknown;

const listeners = new Map<string, { all: Set<Listener>; stop(): void }>();

async function deliver(event: Event): Promise<void> {
  for (const listener of [...(listeners.get(event.type)?.all ?? [])]) {
    try {
      await listener(event);
    } catch (thrown) {
      report(`a listener of ${event.type} failed`, thrown);
    }
  }
}

function subscribe(type: string): () => void {
  const called = ({ tool, input, session }: Hooks["tool:before"][0]): Event => ({
    type,
    toolName: tool,
    args: input,
    sessionId: session,
  });
  switch (type) {
    case "tool:pre-execute":
      return listen("tool:before", (call) => deliver(called(call)));
    case "tool:post-execute":
      return listen("tool:after", (call) =>
        deliver({ ...called(call), result: toToolResult(call.tool, call.outcome) }),
      );
    default:
      return listen(type, (payload) =>
        deliver(isObject(payload) ? { sessionId: payload.session, ...payload, type } : { payload, type }),
      );
  }
}

export const globalEventBus = {
  on(type: string, listener: Listener): () => void {
    const entry = listeners.get(type) ?? { all: new Set(), stop: subscribe(type) };
    listeners.set(type, entry);
    entry.all.add(listener);
    return () => globalEventBus.off(type, listener);
  },

  off(type: string, listener: Listener): void {
    const entry = listeners.get(type);
    if (!entry?.all.delete(listener) || entry.all.size > 0) return;
    entry.stop();
    listeners.delete(type);
  },

  /** Reaches this plugin's own listeners only. */
  emit: deliver,
};
