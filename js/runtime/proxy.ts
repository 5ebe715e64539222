// Makes the HTTP clients use the operator's proxy and certificates. Rust has the proxy's address, checks each
// destination, and returns a socket that leads there: see `src/cell/proxy.rs`.

import type { Socket, TcpSocketConnectOpts } from "node:net";
import {
  core,
  op_cell_connect_through_proxy,
  op_cell_has_proxy,
  op_cell_is_proxied,
  op_cell_prepare_fetch,
} from "node:plugcell";
import process from "node:process";
import { rethrowWithCode } from "./fetch-errors.ts";

interface ConnectRequest {
  oncomplete(status: number, handle: Handle, request: ConnectRequest, readable: boolean, writable: boolean): void;
}

interface Handle {
  /** The TCP handle under a TLS one. */
  _parent?: Handle;
  open(descriptor: number): number;
  close(): void;
  connect(request: ConnectRequest): number;
  connect6(request: ConnectRequest): number;
}

type ClientSocket = Socket & { encrypted?: boolean; _handle: Handle };
type ConnectOptions = TcpSocketConnectOpts & { path?: string; ALPNProtocols?: unknown };

/** `http.request` passes at least one of these to every agent and `createConnection`. */
const HTTP_OPTION_NAMES = ["_agentKey", "_defaultAgent", "defaultPort", "headers", "method"];

/** Sockets of other protocols, such as a database's, connect directly. */
function isHttpConnection(options: ConnectOptions): boolean {
  const { port, ALPNProtocols: protocols } = options;
  return (
    [80, 443].includes(Number(port)) ||
    HTTP_OPTION_NAMES.some((name) => name in options) ||
    (Array.isArray(protocols) && protocols.some((protocol) => protocol === "h2" || protocol === "http/1.1"))
  );
}

/** Makes `socket`, which is about to connect, adopt the descriptor that `openSocket` returns instead. */
function replaceConnect(socket: ClientSocket, openSocket: () => Promise<number>, createHandle: () => Handle): void {
  const handle = socket._handle;
  const connect = async (request: ConnectRequest): Promise<void> => {
    const descriptor = await openSocket();
    const isAbandoned = socket.destroyed || socket._handle !== handle;
    const owner = isAbandoned ? createHandle() : (handle._parent ?? handle);
    const status = owner.open(descriptor);
    if (isAbandoned) owner.close();
    else request.oncomplete(status, owner, request, true, true);
  };
  handle.connect = handle.connect6 = (request) => {
    connect(request).catch((error) => {
      socket.destroy(Object.assign(error, { code: error.code ?? "ECONNREFUSED", syscall: "connect" }));
    });
    return 0;
  };
}

/** Loads `node:net`, so it runs only once the cell is known to have a proxy. */
export function useProxy(): void {
  if (!op_cell_has_proxy()) return;
  const net = process.getBuiltinModule("node:net");
  const { _normalizeArgs } = net as unknown as { _normalizeArgs(args: unknown[]): [ConnectOptions, () => void] };
  const { TCP } = core.loadExtScript("ext:deno_node/internal_binding/tcp_wrap.ts") as { TCP: new (kind: 0) => Handle };

  // undici's plain sockets have no option that identifies them, but it announces each just before it connects.
  let undiciDestination: string | undefined;
  process.getBuiltinModule("node:diagnostics_channel").subscribe("undici:client:beforeConnect", (message) => {
    const { hostname, port } = (message as { connectParams: { hostname: string; port: string } }).connectParams;
    undiciDestination = `${hostname}:${port}`;
  });

  const { connect } = net.Socket.prototype as { connect(...args: unknown[]): Socket };
  net.Socket.prototype.connect = function (this: ClientSocket, ...args: unknown[]) {
    const [options, listener] = Array.isArray(args[0])
      ? (args[0] as [ConnectOptions, () => void])
      : _normalizeArgs(args);
    const [host, port] = [options.host || "localhost", Number(options.port)];
    const isUndici = undiciDestination === `${host}:${port}`;
    undiciDestination = undefined;
    const isSecure = this.encrypted === true || port === 443;
    const isTcp = !options.path && typeof host === "string" && port > 0 && port < 65536;
    if (!isTcp || !(isUndici || isHttpConnection(options)) || !op_cell_is_proxied(host, port, isSecure)) {
      return connect.apply(this, args);
    }
    // The proxy resolves the name.
    const lookup: ConnectOptions["lookup"] = (_host, _options, callback) => callback(null, "0.0.0.0", 4);
    const overrides = { lookup, autoSelectFamily: false, localAddress: undefined, localPort: undefined };
    connect.call(this, { ...options, ...overrides }, listener);
    replaceConnect(
      this,
      () => op_cell_connect_through_proxy(host, port, isSecure),
      () => new TCP(0),
    );
    return this;
  };
}

/** The client of the web APIs is built at the first request, with the host's proxy and certificates. */
export function patchWebClients(): void {
  const { fetch } = globalThis;
  globalThis.fetch = {
    fetch(input: string | URL | Request, init?: RequestInit): Promise<Response> {
      op_cell_prepare_fetch();
      return fetch(input, init).catch(rethrowWithCode);
    },
  }.fetch;
  for (const name of ["WebSocket", "EventSource"]) {
    // Deno loads each class at its first use.
    const descriptor = Object.getOwnPropertyDescriptor(globalThis, name);
    let wrapper: unknown;
    const createWrapper = (): unknown => {
      const original = descriptor?.get?.call(globalThis);
      original.prototype.constructor = new Proxy(original, {
        construct(target, args, newTarget) {
          op_cell_prepare_fetch();
          return Reflect.construct(target, args, newTarget);
        },
      });
      return original.prototype.constructor;
    };
    Object.defineProperty(globalThis, name, { ...descriptor, get: () => (wrapper ??= createWrapper()) });
  }
}
