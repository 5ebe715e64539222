// What plugins import as `node:process`. Deno's own has the template's ids, and lacks some exports.

// @ts-expect-error: Node's types describe it as CommonJS.
export * from "node:process";
export { default } from "node:process";
export { pid, ppid } from "./identity.ts";
export {
  binding,
  config,
  exitCode,
  features,
  getgroups,
  hasUncaughtExceptionCaptureCallback,
  release,
  setSourceMapsEnabled,
  setUncaughtExceptionCaptureCallback,
  title,
  uptime,
} from "./process-exports.ts";
export { memoryUsage } from "./system.ts";
