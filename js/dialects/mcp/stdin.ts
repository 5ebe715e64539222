// `process.stdin`, read in the event loop. Deno's own reads on another thread, which every request would wait for.

import { Buffer } from "node:buffer";
import process from "node:process";
import { Readable } from "node:stream";

interface PipeHandle {
  onread(bytes: ArrayBuffer | Uint8Array, count?: number): void;
  open(descriptor: number): number;
  readStart(): number;
  readStop(): number;
  ref(): void;
  unref(): void;
}

interface Bindings {
  pipe_wrap: { Pipe: new (type: number) => PipeHandle; constants: { SOCKET: number } };
  stream_wrap: { streamBaseState: Int32Array; kReadBytesOrError: number; kArrayBufferOffset: number };
}

function getBinding<Name extends keyof Bindings>(name: Name): Bindings[Name] {
  return (process as unknown as { binding(name: Name): Bindings[Name] }).binding(name);
}

/** Returns `undefined` if descriptor 0 cannot be opened as a pipe. A `net.Socket` would cost loading `node:net`. */
function openStdin(): Readable | undefined {
  const { Pipe, constants } = getBinding("pipe_wrap");
  const { streamBaseState, kReadBytesOrError, kArrayBufferOffset } = getBinding("stream_wrap");
  const handle = new Pipe(constants.SOCKET);
  if (handle.open(0) !== 0) return undefined;
  let isReading = false;
  const setReading = (shouldRead: boolean): void => {
    if (isReading === shouldRead) return;
    isReading = shouldRead;
    if (shouldRead) handle.readStart();
    else handle.readStop();
  };
  const stream = new Readable({
    read: () => setReading(true),
    destroy(error, callback) {
      setReading(false);
      callback(error);
    },
  });
  handle.onread = (bytes, count = streamBaseState[kReadBytesOrError] ?? 0) => {
    if (count === 0) return;
    const buffer = bytes instanceof Uint8Array ? bytes.buffer : bytes;
    const chunk = count < 0 ? null : Buffer.from(buffer, streamBaseState[kArrayBufferOffset], count);
    if (!stream.push(chunk)) setReading(false);
  };
  // A paused stream neither keeps the process alive nor takes input from a subprocess.
  stream.on("pause", () => process.nextTick(() => stream.readableFlowing || setReading(false)));
  stream.on("resume", () => setReading(stream.readable));
  const setReference = (method: "ref" | "unref") => (): Readable => {
    handle[method]();
    return stream;
  };
  return Object.assign(stream, { fd: 0, ref: setReference("ref"), unref: setReference("unref") });
}

/** Opening the pipe makes it non-blocking for subprocesses too, so it waits for the first use, as on Node. */
export function replaceStdin(): void {
  const original = Object.getOwnPropertyDescriptor(process, "stdin");
  let stream: unknown;
  Object.defineProperty(process, "stdin", {
    configurable: true,
    enumerable: true,
    get: () => (stream ??= openStdin() ?? original?.get?.call(process)),
    set(replacement) {
      stream = replacement;
    },
  });
}
