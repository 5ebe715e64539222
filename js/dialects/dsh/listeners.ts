// Which of the host's hooks a Cordis listener needs. Every other event stays within the cell.

import type { EventOptions } from "@deepseek-ai/cordis";
import { log } from "../../runtime/services.ts";
import type { Demand } from "./demand.ts";
import type { Harness } from "./harness.ts";

function findDemand(event: string, harness: Harness): Demand | undefined {
  const { pipeline, feed } = harness;
  switch (event) {
    case "tools/pre-execute":
      return pipeline.gate;
    case "tools/execute":
      return pipeline.wrapper;
    case "tools/post-execute":
      return pipeline.reviewer;
    case "tools/result":
      return pipeline.observer;
    case "approval/request":
      return feed.approvals;
    case "session/event":
    case "agent/stream-chunk":
      return feed.everything;
    case "agent/request":
    case "agent/request-error":
      log.warn(`a listener of ${event} will never run: the embedding agent's model requests are not visible here`);
      return undefined;
    case "system-prompt/assemble":
      harness.mount("systemPrompt");
      return undefined;
    default:
      return /^(session|agent)\//.test(event) ? feed.sessions : undefined;
  }
}

export function watchListeners(harness: Harness): void {
  let isRegistering = false;
  harness.root.on("internal/listener", function (event, listener, options) {
    const demand = typeof event === "string" && !isRegistering ? findDemand(event, harness) : undefined;
    if (demand === undefined) return undefined;
    const register = (): (() => void) => {
      // `on` emits `internal/listener` again.
      isRegistering = true;
      try {
        return this.events.on(event, listener, options as unknown as EventOptions);
      } finally {
        isRegistering = false;
      }
    };
    // Cordis takes what this returns as the listener's disposer, and skips its own registration.
    return this.effect(function* () {
      yield demand.hold();
      yield register();
    }, `ctx.on("${event}")`);
  });
}
