// Reads the host's memory in pages, for filters and totals that a `MemoryQuery` cannot express.

import { CellError } from "../runtime/errors.ts";
import type { MemoryEntry, MemoryQuery } from "../runtime/protocol.ts";
import { encode } from "../runtime/values.ts";
import { request } from "../runtime/wire.ts";

const MAX_PAGE_SIZE = 2000;
/** After this many consecutive pages that end with the same entry, the backend is assumed to ignore `offset`. */
const MAX_REPEATED_PAGES = 4;

/** An embedder's read-only memory need not assign ids. */
const getKey = (entry: MemoryEntry): string => entry.id || encode(entry);

/**
 * Yields the entries that match `query` in batches, each entry once.
 *
 * Concurrent writes shift the offsets. So each page is requested to start with the last entry of the previous one.
 * If it starts with an unseen entry instead, deletions may have moved others before it, and the scan steps back.
 * Insertions only repeat entries. A backend that supports `anchor` seeks to that entry, which makes the scan linear.
 */
async function* readBatches(query: MemoryQuery, firstPageSize: number): AsyncGenerator<MemoryEntry[]> {
  const seenKeys = new Set<string>();
  let [offset, limit, stepBack, repeatCount] = [0, Math.min(firstPageSize, MAX_PAGE_SIZE), 1, 0];
  let previous: MemoryEntry | undefined;
  while (repeatCount < MAX_REPEATED_PAGES) {
    const anchor = previous && { id: previous.id, created_at: previous.created_at, importance: previous.importance };
    const page = await request("memory.find", { ...query, limit, offset, anchor });
    const [first, last] = [page[0], page.at(-1)];
    if (offset > 0 && !(first && seenKeys.has(getKey(first)))) {
      [offset, stepBack, previous] = [Math.max(0, offset - stepBack), stepBack * 2, undefined];
      continue;
    }
    const batch = page.filter((entry) => !seenKeys.has(getKey(entry)) && seenKeys.add(getKey(entry)));
    yield batch;
    // A short page alone is not the end, since a backend may have a lower maximum. A long one is not paginated.
    const isRepeated = last && previous && getKey(last) === getKey(previous);
    if (!last || page.length > limit || (page.length < limit && isRepeated)) return;
    repeatCount = isRepeated ? repeatCount + 1 : 0;
    [offset, limit, stepBack, previous] = [offset + page.length - 1, Math.min(limit * 4, MAX_PAGE_SIZE), 1, last];
  }
  throw new CellError("unavailable", "the memory backend returns the same page for every `offset`");
}

/** Returns the first `limit` entries that `predicate` accepts, in the query's order. `limit` may be infinite. */
export async function scanEntries(
  query: MemoryQuery,
  limit: number,
  predicate: (entry: MemoryEntry) => boolean = () => true,
): Promise<MemoryEntry[]> {
  const maxCount = Math.floor(limit);
  if (!(maxCount > 0)) return [];
  const entries: MemoryEntry[] = [];
  for await (const batch of readBatches(query, maxCount)) {
    for (const entry of batch) if (predicate(entry) && entries.push(entry) === maxCount) return entries;
  }
  return entries;
}

/** Returns `time` in ISO 8601, or the current time if it is not a valid time. */
export function toIsoTime(time: unknown): string {
  const date = new Date(time as string);
  return (time === null || Number.isNaN(date.getTime()) ? new Date() : date).toISOString();
}

export function toStrings(list: unknown): string[] {
  return Array.isArray(list) ? list.map(String) : [];
}
