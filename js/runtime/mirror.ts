// The cell's copy of a map that the host stores, so that reading it needs no message.

import { decode, encode, type Json, type JsonObject } from "./values.ts";

/** The parameters of `state.write`. `src/storage/state.rs` has the other half. */
export interface StateWrite {
  key: string;
  /** The value's JSON text, or null to remove the key. */
  json: string | null;
  /** Set if the value may derive from a read. The host refuses the write if another process changed the key since. */
  baseRevision: number | null;
  sequence: number;
}

/** What other processes changed, or at activation the whole state. */
export interface StateChanges {
  revision: number;
  entries: [key: string, json: string | null][];
  /** `entries` are newer than the writes up to this sequence number, whose replies may still be in transit. */
  lastSequence?: number;
}

interface PendingWrites {
  /** Oldest first. */
  writes: Set<StateWrite>;
  latest: StateWrite;
}

/** The revisions at which one call read the state. */
interface CallReads {
  /** Null for a key whose write has since been refused. */
  keys: Map<string, number | null>;
  /** The revision for all other keys, or null if they were not read. */
  others: number | null;
}

/** How many more keys than the mirror has values are tracked individually as read. */
const MAX_ABSENT_KEYS = 65_536;

/**
 * Reads are synchronous and see pending writes. A write's promise resolves when the host has stored it, and a write
 * that the host refuses is no longer readable. Values are kept as JSON text, so a caller cannot mutate the mirror.
 */
export class Mirror {
  readonly #confirmed = new Map<string, string>();
  /** The unanswered writes of each key. No entry is empty. */
  readonly #pending = new Map<string, PendingWrites>();
  /** Whether each key has been read since another process last changed it. Other keys have `#hasReadAll`. */
  readonly #isRead = new Map<string, boolean>();
  #hasReadAll = false;
  #revision = 0;
  #sequence = 0;
  readonly #store: (write: StateWrite) => Promise<unknown>;
  readonly #getCall: (() => object | undefined) | undefined;
  /** A change that arrives while a call awaits resets `#isRead`, but that call still has the old value. */
  readonly #callReads = new WeakMap<object, CallReads>();

  /** `getCall` identifies the running call, so that its writes are checked against its own reads. */
  constructor(store: (write: StateWrite) => Promise<unknown>, getCall?: () => object | undefined) {
    this.#store = store;
    this.#getCall = getCall;
  }

  /** Takes `values` as confirmed, without storing them. */
  fill(values: JsonObject): void {
    for (const [key, value] of Object.entries(values)) this.#confirmed.set(key, encode(value));
  }

  /** Discards all values and pending writes, and takes `values` as confirmed. */
  replace(values: JsonObject): void {
    for (const map of [this.#confirmed, this.#pending, this.#isRead]) map.clear();
    this.#hasReadAll = false;
    this.fill(values);
  }

  apply({ revision, entries, lastSequence = 0 }: StateChanges): void {
    this.#revision = revision;
    for (const [key, json] of entries) {
      this.#confirm(key, json);
      this.#setRead(key, false);
      for (const write of this.#pending.get(key)?.writes ?? []) {
        if (write.sequence <= lastSequence) this.#removePending(write);
      }
    }
  }

  has(key: string): boolean {
    this.#recordRead(key);
    return this.#getJson(key) !== null;
  }

  get(key: string): Json | undefined {
    this.#recordRead(key);
    const json = this.#getJson(key);
    return json === null ? undefined : decode(json, undefined);
  }

  keys(): string[] {
    const candidates = new Set([...this.#confirmed.keys(), ...this.#pending.keys()]);
    return [...candidates].filter((key) => this.#getJson(key) !== null);
  }

  all(): JsonObject {
    this.#hasReadAll = true;
    this.#isRead.clear();
    const call = this.#getCall?.();
    if (call) this.#callReads.set(call, { keys: new Map(), others: this.#revision });
    return Object.fromEntries(this.keys().map((key) => [key, this.get(key) as Json]));
  }

  async set(key: string, value: unknown): Promise<void> {
    await this.#write(String(key), encode(value));
  }

  async delete(key: string): Promise<void> {
    await this.#write(String(key), null);
  }

  async #write(key: string, json: string | null): Promise<void> {
    const pending = this.#pending.get(key);
    const isRead = this.#isRead.get(key) ?? this.#hasReadAll;
    // A value derived from a pending write is as outdated as that write is.
    const sharedRevision = pending?.latest.baseRevision ?? (isRead ? this.#revision : null);
    const call = this.#getCall?.();
    const reads = call && this.#callReads.get(call);
    const readRevision = (reads?.keys.has(key) ? reads.keys.get(key) : reads?.others) ?? null;
    const baseRevision =
      readRevision === null ? sharedRevision : Math.min(readRevision, sharedRevision ?? readRevision);
    const write: StateWrite = { key, json, baseRevision, sequence: ++this.#sequence };
    this.#pending.set(key, { writes: (pending?.writes ?? new Set<StateWrite>()).add(write), latest: write });
    try {
      await this.#store(write);
      if (this.#pending.get(key)?.writes.has(write)) this.#confirm(key, json);
    } catch (thrown) {
      // Otherwise a timer that read `key` once could never overwrite it again.
      if (reads && (reads.keys.get(key) ?? reads.others) === readRevision) reads.keys.set(key, null);
      throw thrown;
    } finally {
      this.#removePending(write);
    }
  }

  #getJson(key: string): string | null {
    const pending = this.#pending.get(key);
    return pending ? pending.latest.json : (this.#confirmed.get(key) ?? null);
  }

  #confirm(key: string, json: string | null): void {
    if (json === null) this.#confirmed.delete(key);
    else this.#confirmed.set(key, json);
  }

  #removePending(write: StateWrite): void {
    const pending = this.#pending.get(write.key);
    if (!pending?.writes.delete(write)) return;
    if (pending.writes.size === 0) this.#pending.delete(write.key);
    // Replies come in order, so this is rare: the write could not be sent.
    else if (pending.latest === write) pending.latest = [...pending.writes].at(-1) as StateWrite;
  }

  #recordRead(key: string): void {
    this.#setRead(key, true);
    const call = this.#getCall?.();
    if (!call) return;
    let reads = this.#callReads.get(call);
    if (!reads) {
      reads = { keys: new Map(), others: null };
      this.#callReads.set(call, reads);
    } else if (reads.keys.size > this.#confirmed.size + MAX_ABSENT_KEYS) {
      // As in `#setRead`: every key counts as read, at the oldest revision.
      const revisions = [...reads.keys.values(), reads.others];
      reads.others = revisions.reduce<number>((oldest, next) => Math.min(oldest, next ?? oldest), this.#revision);
      reads.keys.clear();
    }
    reads.keys.set(key, this.#pending.get(key)?.latest.baseRevision ?? this.#revision);
  }

  #setRead(key: string, isRead: boolean): void {
    // Lookups of absent keys must not grow the map without bound. Counting every key as read is the safe side.
    if (this.#isRead.size > this.#confirmed.size + MAX_ABSENT_KEYS) {
      this.#isRead.clear();
      this.#hasReadAll = true;
    }
    if (isRead === this.#hasReadAll) this.#isRead.delete(key);
    else this.#isRead.set(key, isRead);
  }
}
