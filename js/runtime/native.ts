// The runtime's one way to Deno's internals and to Rust. The other files import it as
// `node:plugcell`, since only a `node:` module may import these. No plugin can.

import { core } from "ext:core/mod.js";

export { core, internals } from "ext:core/mod.js";
export {
  op_bootstrap_pid,
  op_cell_builtin,
  op_cell_check_watch,
  op_cell_connect_through_proxy,
  op_cell_find_path,
  op_cell_get_denial_properties,
  op_cell_get_libc_version,
  op_cell_has_proxy,
  op_cell_is_proxied,
  op_cell_package,
  op_cell_prepare,
  op_cell_prepare_fetch,
  op_cell_publish_notify,
  op_cell_refused,
  op_cell_resolve_as_import,
  op_cell_run_platform_tasks,
  op_cell_send,
  op_cell_stat_known_directory,
  op_cell_take_denied_probes,
  op_cell_wait_for_notify,
  op_import_sync,
} from "ext:core/ops";

type Copy = (from: string, to: string, options: object) => unknown;

/** What stands in for Deno's `fs.cp`. `copy.ts` fills it in. */
export const copying: Record<string, Copy> = {};

// `node:fs` takes these two functions as it loads, so `warm.ts` evaluates this module before it.
for (const [script, name] of Object.entries({ cp: "cpFn", cp_sync: "cpSyncFn" })) {
  const standIn: Copy = (from, to, options) => copying[name]?.(from, to, options);
  core.loadExtScript(`ext:deno_node/_fs/cp/${script}.ts`)[name] = standIn;
}

// `node:process` fixes its `pid` for good, unless the property is there before, and configurable.
// `process` is the first emitter to be made.
const { EventEmitter } = core.loadExtScript("ext:deno_node/_events.mjs") as { EventEmitter: { init(): void } };
const { init } = EventEmitter;
EventEmitter.init = function () {
  EventEmitter.init = init;
  init.call(Object.defineProperty(this, "pid", { configurable: true }));
};
