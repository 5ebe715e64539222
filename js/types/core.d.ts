// What the runtime takes from deno_core, and the ops that `runtime-snapshot/src/ops.rs` adds to it.

declare module "ext:core/mod.js" {
  export const core: {
    createLazyLoader(specifier: string): () => Record<string, unknown>;
    loadExtScript(specifier: string): Record<string, unknown>;
    getAsyncContext(): Record<symbol, unknown> | undefined;
    setAsyncContext(context: Record<symbol, unknown> | undefined): void;
    unrefOpPromise(promise: Promise<unknown>): void;
    NotCapable: ErrorConstructor;
  };
  export const internals: {
    __nodeBootstrapArgs?: unknown;
    __nodeProcessBootstrapped: boolean;
    __setupChildProcessIpcChannel(): void;
    __bootstrapNodeProcess(argv0: string, args: string[], versions: object, debug: string): void;
  };
}

declare module "ext:core/ops" {
  export function op_bootstrap_pid(): number;
  export function op_cell_send(
    kind: number,
    id: number,
    method: string,
    json: string,
    texts: string[] | null,
  ): string | null;
  export function op_cell_prepare(entry: string, others: string[]): Promise<void>;
  export function op_cell_refused(message: string): string;
  export function op_cell_prepare_fetch(): void;
  export function op_cell_check_watch(path: string, recursive: boolean): void;
  export function op_cell_take_denied_probes(): string[];
  export function op_cell_builtin(specifier: string): string | null;
  export function op_cell_package(specifier: string): string | null;
  export function op_cell_find_path(request: string, directories: string, extensions: string): string | null;
  export function op_cell_resolve_as_import(request: string, parent: string): string | null;
  export function op_import_sync(url: string): Record<string, unknown>;

  // From `runtime-snapshot/src/system.rs`.
  export function op_cell_get_denial_properties(message: string): { code: string; errno: number; path?: string } | null;
  export function op_cell_stat_known_directory(
    path: string,
  ): { realPath: string; dev: number; ino: number; mode: number; uid: number; gid: number } | null;
  export function op_cell_get_libc_version(): string;
  export function op_cell_has_proxy(): boolean;
  export function op_cell_is_proxied(host: string, port: number, isSecure: boolean): boolean;
  export function op_cell_connect_through_proxy(host: string, port: number, isSecure: boolean): Promise<number>;
  export function op_cell_publish_notify(): void;
  export function op_cell_wait_for_notify(seenCount: number, timeout: number): Promise<number>;
  export function op_cell_run_platform_tasks(): void;
}

// Imported only to be evaluated.
declare module "ext:deno_node/*";
declare module "ext:deno_web/*";
declare module "plugcell:///runtime/fork.ts";
declare module "node:_stream_*";
