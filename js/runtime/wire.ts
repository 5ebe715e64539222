// Requests in both directions over the cell's one channel. `src/transport/` has the other half.

import { core, op_cell_send } from "node:plugcell";
import { CellError, type Failure, fromFailure, toFailure } from "./errors.ts";
import type { Notices, Progress, Requests } from "./protocol.ts";
import { decode, encode, type Json } from "./values.ts";

const Kind = { request: 0, notice: 1, reply: 2, failure: 3, cancel: 4, progress: 5 } as const;

let onBeforeSend = (): void => {};

/** Sets what runs before each reply, and before each request to call a tool. */
export function beforeSend(listener: () => void): void {
  onBeforeSend = listener;
}

function send(kind: number, id: number, method: string, body: unknown): void {
  if (kind === Kind.reply || kind === Kind.failure || method === "tools.call") onBeforeSend();
  const texts: string[] = [];
  const json = encode(body, texts);
  const refusal = op_cell_send(kind, id, method, json, texts.length > 0 ? texts : null);
  if (refusal !== null) throw new CellError("limit_exceeded", refusal, { help: "raise it with --max-message" });
}

/** One request of the host that is being served. */
export class Call {
  #controller?: AbortController;
  readonly id: number;
  /** The agent's session, if the caller named one. */
  session: string | null = null;
  /** For a tool, the id under which hooks see this call. */
  toolCall?: string;

  constructor(id: number) {
    this.id = id;
  }

  /** Fires at the deadline, or when the caller gives up. */
  get signal(): AbortSignal {
    this.#controller ??= new AbortController();
    return this.#controller.signal;
  }

  /** Reaches the caller in order, and before the result. */
  progress(progress: Progress): void {
    send(Kind.progress, this.id, "", progress);
  }

  abort(reason: DOMException): void {
    this.#controller ??= new AbortController();
    this.#controller.abort(reason);
  }
}

export interface RequestOptions {
  signal?: AbortSignal;
  onProgress?(progress: Progress): void;
}

interface Waiter {
  resolve(value: unknown): void;
  reject(reason: unknown): void;
  onProgress?(progress: Progress): void;
}

type Handler = (params: never, call: Call) => unknown;

const handlers = new Map<string, Handler>();
const serving = new Map<number, Call>();
const waiting = new Map<number, Waiter>();
/** Ids above this belong to the cell's Rust side. */
const MAX_ID = 2 ** 30;
let lastId = 0;

/** Serves the host's requests and notices of this name. */
export function handle<Params>(method: string, handler: (params: Params, call: Call) => unknown): void {
  handlers.set(method, handler);
}

export function notify<M extends keyof Notices>(method: M, params: Notices[M]): void {
  send(Kind.notice, 0, method, params);
}

/** Asks the host. Its refusal is a rejection with a `CellError`. */
export function request<M extends keyof Requests>(
  method: M,
  params: Requests[M][0],
  { signal, onProgress }: RequestOptions = {},
): Promise<Requests[M][1]> {
  return new Promise((resolve, reject) => {
    signal?.throwIfAborted();
    lastId = (lastId % MAX_ID) + 1;
    const id = lastId;
    send(Kind.request, id, method, params);
    const cancel = (): void => {
      waiting.delete(id);
      send(Kind.cancel, id, "", null);
      reject(signal?.reason);
    };
    const settling =
      <T>(settle: (value: T) => void) =>
      (value: unknown): void => {
        waiting.delete(id);
        signal?.removeEventListener("abort", cancel);
        settle(value as T);
      };
    signal?.addEventListener("abort", cancel, { once: true });
    waiting.set(id, { resolve: settling(resolve), reject: settling(reject), onProgress });
  });
}

const { getAsyncContext, setAsyncContext } = core;
/** A key of V8's async context. `AsyncLocalStorage` preserves it, and would itself cost far more for each call. */
const CURRENT_CALL = Symbol("current call");

/** The request whose handler started the running code, through any `await` or timer. */
export function getCurrentCall(): Call | undefined {
  return getAsyncContext()?.[CURRENT_CALL] as Call | undefined;
}

function runHandler(handler: Handler, params: Json, call: Call): unknown {
  const previous = getAsyncContext();
  setAsyncContext({ [CURRENT_CALL]: call });
  try {
    return handler(params as never, call);
  } finally {
    setAsyncContext(previous);
  }
}

async function serve(id: number, method: string, params: Json): Promise<void> {
  const call = new Call(id);
  serving.set(id, call);
  try {
    const handler = handlers.get(method) as Handler;
    send(Kind.reply, id, "", await runHandler(handler, params, call));
  } catch (thrown) {
    const failure = toFailure(thrown);
    try {
      send(Kind.failure, id, "", failure);
    } catch (unsendable) {
      send(Kind.failure, id, "", toFailure(unsendable));
    }
  } finally {
    serving.delete(id);
  }
}

/** Rust calls this with each message from the host. */
export function receive(kind: number, id: number, method: string, json: string, texts?: string[]): void {
  const body = decode(json, texts);
  switch (kind) {
    case Kind.request:
      void serve(id, method, body);
      break;
    case Kind.notice:
      handlers.get(method)?.(body as never, new Call(0));
      break;
    case Kind.reply:
      waiting.get(id)?.resolve(body);
      break;
    case Kind.failure:
      waiting.get(id)?.reject(fromFailure(body as unknown as Failure));
      break;
    case Kind.progress:
      waiting.get(id)?.onProgress?.(body as Progress);
      break;
    case Kind.cancel:
      serving
        .get(id)
        ?.abort(
          body === "timeout"
            ? new DOMException("The call passed its deadline", "TimeoutError")
            : new DOMException("The call was cancelled", "AbortError"),
        );
      break;
  }
}
