// `ctx.storage` and `ctx.storageDomain`: the harness's own, as JSON files in the plugin's data directory.

import { mkdir } from "node:fs/promises";
import { join } from "node:path";
import { dshHomePath } from "@deepseek-ai/dsh-home-paths";
import {
  type KvUnit,
  type KvUnitDescriptor,
  Storage,
  type StorageBackend,
  StorageError,
  storageBackendServiceKey,
} from "@deepseek-ai/dsh-storage";
import { type Domain, DomainFacility, type DomainSpec } from "@deepseek-ai/dsh-storage-domain";
import { JsonStorageBackend } from "@deepseek-ai/dsh-storage-json";
import { CellError } from "../../../runtime/errors.ts";
import type { Harness } from "../harness.ts";

/** A record's table and key. Both are empty for the unit's global value. */
type RecordId = [table: string, key: string];
type Snapshot = Awaited<ReturnType<KvUnit["loadAll"]>>;

const GLOBAL_ID: RecordId = ["", ""];

/** For each domain's name, replaces a cached record with the stored `value`, which is undefined if there is none. */
const cacheUpdaters = new Map<string, (id: RecordId, value: unknown) => void>();

function getRecord({ tables, global }: Snapshot, [table, key]: RecordId): unknown {
  if (table === "") return global ?? undefined;
  const records = tables[table] ?? {};
  return Object.hasOwn(records, key) ? records[key] : undefined;
}

/** Maps the JSON of each record's id to the JSON of its value. */
function encodeRecords(snapshot: Snapshot): Map<string, string | undefined> {
  const ids = Object.entries(snapshot.tables).flatMap(([table, records]) =>
    Object.keys(records).map((key): RecordId => [table, key]),
  );
  return new Map([GLOBAL_ID, ...ids].map((id) => [JSON.stringify(id), JSON.stringify(getRecord(snapshot, id))]));
}

/**
 * The harness's JSON backend rewrites a whole file from memory, which would erase another process's records.
 * This one rereads the file for each operation, under a lock, and refuses to overwrite a record that has changed since
 * `loadAll` returned it.
 */
class SharedJsonBackend implements StorageBackend {
  readonly kv = { open: (descriptor: KvUnitDescriptor) => this.#openUnit(descriptor) };
  readonly #directory: string;
  readonly #files: JsonStorageBackend;
  #queue: Promise<unknown> = Promise.resolve();

  constructor(directory: string) {
    this.#directory = directory;
    this.#files = new JsonStorageBackend(directory);
  }

  async close(): Promise<void> {
    await this.#queue;
    await this.#files.close();
  }

  async #openUnit(descriptor: KvUnitDescriptor): Promise<KvUnit> {
    let isClosed = false;
    const read = async <T>(operation: (unit: KvUnit) => Promise<T>): Promise<T> => {
      const unit = await this.#files.kv.open(descriptor);
      return await operation(unit).finally(() => unit.close());
    };
    const enqueue = async <T>(task: () => Promise<T>): Promise<T> => {
      if (isClosed) throw new StorageError("closed", `unit '${descriptor.name}' is closed`);
      const result = this.#queue.then(task);
      this.#queue = result.catch(() => {});
      return await result;
    };
    /** The records as the unit's user last saw them. Undefined until it has read any. */
    let knownRecords: Map<string, string | undefined> | undefined;
    const write = (id: RecordId, value: unknown, operation: (unit: KvUnit) => Promise<void>): Promise<void> => {
      const checkAndWrite = async (unit: KvUnit): Promise<void> => {
        const [encodedId, stored] = [JSON.stringify(id), getRecord(await unit.loadAll(), id)];
        if (knownRecords && knownRecords.get(encodedId) !== JSON.stringify(stored)) {
          cacheUpdaters.get(descriptor.name)?.(id, stored);
          knownRecords.set(encodedId, JSON.stringify(stored));
          const record = id === GLOBAL_ID ? "the global value" : `the record "${id.join("/")}"`;
          throw new CellError("unavailable", `another process changed ${record} of "${descriptor.name}"`, {
            help: "read it again, and retry",
          });
        }
        await operation(unit);
        knownRecords?.set(encodedId, JSON.stringify(value));
      };
      return enqueue(() => this.#runLocked(() => read(checkAndWrite)));
    };
    // A malformed file, or one of another version, must fail `open`.
    await enqueue(() => read((unit) => unit.loadAll()));
    return {
      loadAll: () =>
        enqueue(async () => {
          const snapshot = await read((unit) => unit.loadAll());
          knownRecords = encodeRecords(snapshot);
          return snapshot;
        }),
      putRecord: (table, key, value) => write([table, key], value, (unit) => unit.putRecord(table, key, value)),
      deleteRecord: (table, key) => write([table, key], undefined, (unit) => unit.deleteRecord(table, key)),
      setGlobal: (value) => write(GLOBAL_ID, value ?? undefined, (unit) => unit.setGlobal(value)),
      close: async () => {
        isClosed = true;
        await this.#queue;
      },
    };
  }

  async #runLocked(action: () => Promise<void>): Promise<void> {
    await mkdir(this.#directory, { recursive: true, mode: 0o700 });
    const file = await Deno.open(join(this.#directory, ".lock"), { create: true, write: true });
    try {
      await file.lock(true);
      await action();
    } finally {
      file.close();
    }
  }
}

/** The private members of the harness's `DomainImpl`, which has no method to reload a record. */
interface DomainCache {
  globalValue: unknown;
  tables: Map<string, { records: Map<string, unknown> }>;
}

/** Updates a domain's cached record when a write to it is refused, so that a retry starts from the stored value. */
class SharedDomainFacility extends DomainFacility {
  override async open<S extends DomainSpec>(spec: S): Promise<Domain<S>> {
    const domain = await super.open(spec);
    const cache = domain as unknown as DomainCache;
    cacheUpdaters.set(spec.name, ([table, key], value) => {
      const records = cache.tables.get(table)?.records;
      if (table === "")
        cache.globalValue = value === undefined ? spec.global?.initial : spec.global?.schema.parse(value);
      else if (value === undefined) records?.delete(key);
      else records?.set(key, spec.tables[table]?.valueSchema.parse(value));
    });
    return domain;
  }
}

export function mountStorage({ root }: Harness): void {
  new Storage(root);
  const backend = new SharedJsonBackend(dshHomePath("storages"));
  root.effect(() => () => backend.close());
  root.effect(() => root.storage.backend.register("json", backend));
  root.provide(storageBackendServiceKey("json"), backend);
}

export function mountStorageDomain({ root }: Harness): void {
  const facility = new SharedDomainFacility(root, { backend: "json" });
  root.effect(() => root.storage.mount("domain", facility));
  root.effect(() => () => facility.closeAll());
  root.provide("storageDomain", facility);
}
