// The named exports of `node:process` that Deno has only as properties.

import process from "node:process";

export let binding: unknown;
export let config: unknown;
export let exitCode: unknown;
export let features: unknown;
export let getgroups: unknown;
export let hasUncaughtExceptionCaptureCallback: unknown;
export let release: unknown;
export let setSourceMapsEnabled: unknown;
export let setUncaughtExceptionCaptureCallback: unknown;
export let title: unknown;
export let uptime: unknown;

/** Sets the exports. Runs once Node's side has started, since the snapshot has no values for some. */
export function initializeProcessExports(): void {
  ({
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
  } = process as unknown as Record<string, unknown>);
}
