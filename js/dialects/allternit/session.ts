// `host.session`: the caller's session, with the messages that the embedding agent has emitted in it.

import { listen } from "../../runtime/catalog.ts";
import { CellError } from "../../runtime/errors.ts";
import { surroundings } from "../../runtime/services.ts";
import { isObject } from "../../runtime/values.ts";
import type { Message, PluginHost } from "../../sdk/allternit/types.ts";
import { current } from "./execution.ts";

/** The session of calls that name none. */
const DEFAULT = "default";
/** Beyond these, the oldest is forgotten. */
const MAX_SESSIONS = 256;
const MAX_MESSAGES = 1000;

interface Session {
  startedAt: Date;
  metadata: Record<string, unknown>;
  history: Message[];
}

const sessions = new Map<string, Session>();
let following = false;

function sessionNamed(id: string): Session {
  const session = sessions.get(id) ?? { startedAt: new Date(), metadata: {}, history: [] };
  // Entered again, so that the map's first is the one that has been idle longest.
  sessions.delete(id);
  sessions.set(id, session);
  if (sessions.size > MAX_SESSIONS) sessions.delete(sessions.keys().next().value as string);
  return session;
}

const active = (): string => current()?.call.session ?? DEFAULT;

/** The text of a message, which may be a string, a list of blocks, or an object around either. */
function textIn(data: unknown): string {
  if (Array.isArray(data)) return data.map(textIn).join("");
  if (isObject(data)) return textIn(data.message ?? data.content ?? data.text);
  return typeof data === "string" ? data : "";
}

/** Listening would ask for the `calls` grant, and few plugins read history: only one that has it listens. */
export function followSessions(): void {
  following = surroundings.services.includes("calls");
  if (!following) return;
  listen("session:start", ({ session, ...metadata }) => Object.assign(sessionNamed(session).metadata, metadata));
  listen("session:end", ({ session }) => sessions.delete(session));
  listen("session:event", ({ session, type, data }) => {
    const role = type.match(/^(user|assistant|system)\/message$/)?.[1] as Message["role"] | undefined;
    if (role === undefined) return;
    const { history } = sessionNamed(session);
    if (history.push({ role, content: textIn(data), timestamp: new Date() }) > MAX_MESSAGES) history.shift();
  });
}

export const session: PluginHost["session"] = {
  get id() {
    return active();
  },
  get startedAt() {
    return sessionNamed(active()).startedAt;
  },
  get metadata() {
    return sessionNamed(active()).metadata;
  },

  async getHistory() {
    if (following || active() === DEFAULT) return structuredClone(sessionNamed(active()).history);
    throw new CellError("permission_denied", "the plugin may not read the session's history", {
      help: "pass --allow=calls",
    });
  },
};
