// JSON-RPC with a child process, in both directions.

import type { ChildProcess } from "node:child_process";
import type { ErrorCode, Failure, Fields, Progress, Serving } from "./types.ts";

/** Any failure of the host or of a plugin. */
export class PlugcellError extends Error {
  override readonly name = "PlugcellError";
  readonly code: ErrorCode;
  /** Set if the host was overloaded. The request did not run, and may be repeated after this delay. */
  readonly retryAfterMs?: number;

  /** `value` is what the plugin returned, when it reported the failure instead of throwing. */
  constructor(
    readonly failure: Failure,
    readonly value?: unknown,
  ) {
    super(failure.help ? `${failure.message}\nhelp: ${failure.help}` : failure.message);
    this.code = failure.code;
    this.retryAfterMs = failure.retryAfterMs;
  }
}

/** The protocol fixes the parameters of each method, so each handler names its own. */
export type Handler = (params: never, serving: Serving) => unknown;

interface Message {
  id?: number | null;
  method?: string;
  params?: Fields;
  result?: unknown;
  error?: { code: number; message: string; data?: Failure };
}

interface Waiter {
  resolve(result: unknown): void;
  reject(error: Error): void;
  onProgress?(progress: Progress): void;
}

const FAILED = -32000;

export class Connection {
  readonly handlers = new Map<string, Handler>();
  /** Resolves when the program has ended. */
  readonly ended: Promise<void>;
  readonly #child: ChildProcess;
  readonly #waiting = new Map<number, Waiter>();
  readonly #serving = new Map<number, AbortController>();
  #lastId = 0;
  #gone?: PlugcellError;

  constructor(child: ChildProcess) {
    this.#child = child;
    let unfinished = "";
    child.stdout?.setEncoding("utf8").on("data", (text: string) => {
      const lines = text.split("\n");
      lines[0] = unfinished + lines[0];
      unfinished = lines.pop() ?? "";
      // Each on its own, so that a listener that throws loses none of the others.
      for (const line of lines) queueMicrotask(() => this.#receive(JSON.parse(line)));
    });
    // A write fails only if the program has ended, which `close` reports.
    child.stdin?.on("error", () => {});
    this.ended = new Promise<string>((resolve) => {
      child.on("error", ({ message }) => resolve(`cannot start plugcell: ${message}`));
      child.on("close", (code, signal) => resolve(`plugcell has ended (${signal ?? `exit code ${code}`})`));
    }).then((message) => {
      this.#gone = new PlugcellError({ code: "unavailable", message });
      for (const { reject } of this.#waiting.values()) reject(this.#gone);
      for (const controller of this.#serving.values()) controller.abort();
    });
  }

  async request<Result>(
    method: string,
    params: object = {},
    { signal, onProgress }: { signal?: AbortSignal; onProgress?: Waiter["onProgress"] } = {},
  ): Promise<Result> {
    if (this.#gone) throw this.#gone;
    if (signal?.aborted) throw new PlugcellError({ code: "cancelled", message: "the call was cancelled" });
    const id = ++this.#lastId;
    const cancel = (): void => this.#send({ method: "cancel", params: { id } });
    this.#send({ id, method, params: params as Fields });
    signal?.addEventListener("abort", cancel);
    try {
      return (await new Promise((resolve, reject) => this.#waiting.set(id, { resolve, reject, onProgress }))) as Result;
    } finally {
      this.#waiting.delete(id);
      signal?.removeEventListener("abort", cancel);
    }
  }

  /** The program answers what it has been asked, and then ends. */
  async end(): Promise<void> {
    this.#child.stdin?.end();
    await this.ended;
  }

  #send(message: Message): void {
    this.#child.stdin?.write(`${JSON.stringify({ jsonrpc: "2.0", ...message })}\n`);
  }

  #receive({ id, method, params = {}, result, error }: Message): void {
    if (method === "progress") this.#waiting.get(params.id as number)?.onProgress?.(params.progress as Progress);
    else if (method === "cancel") this.#serving.get(params.id as number)?.abort();
    else if (method && typeof id === "number") void this.#serve(id, method, params);
    else if (method) (this.handlers.get(method) as ((params: Fields) => void) | undefined)?.(params);
    else if (error) this.#waiting.get(id as number)?.reject(new PlugcellError(error.data as Failure));
    else this.#waiting.get(id as number)?.resolve(result);
  }

  async #serve(id: number, method: string, params: Fields): Promise<void> {
    const controller = new AbortController();
    const chunk = (text: string): void =>
      this.#send({ method: "progress", params: { id, progress: { type: "chunk", text } } });
    this.#serving.set(id, controller);
    try {
      const handler = this.handlers.get(method);
      if (!handler) throw new Error(`this client does not supply ${method}`);
      this.#send({ id, result: (await handler(params as never, { signal: controller.signal, chunk })) ?? null });
    } catch (error) {
      const message = error instanceof Error ? error.message : String(error);
      this.#send({
        id,
        error: { code: FAILED, message, data: error instanceof PlugcellError ? error.failure : undefined },
      });
    } finally {
      this.#serving.delete(id);
    }
  }
}
