// Node keeps some deprecation warnings quiet when a dependency causes them. Deno prints them all.

import process from "node:process";

/** The `punycode` module and `url.parse()`. */
const APPLICATION_ONLY_CODES: unknown[] = ["DEP0040", "DEP0169"];

/** Whether the nearest caller outside the runtime is in a package. */
function isCalledByDependency(): boolean {
  const { stackTraceLimit, prepareStackTrace } = Error;
  try {
    Object.assign(Error, { stackTraceLimit: 30, prepareStackTrace: undefined });
    const frames = String(new Error().stack).split("\n");
    return frames.find((frame) => /(\(|at )(file:\/\/)?\//.test(frame))?.includes("/node_modules/") ?? false;
  } finally {
    Object.assign(Error, { stackTraceLimit, prepareStackTrace });
  }
}

export function patchWarnings(): void {
  const emitWarning = process.emitWarning as (...args: unknown[]) => void;
  process.emitWarning = (...args: unknown[]) => {
    if (!APPLICATION_ONLY_CODES.includes(args[2]) || !isCalledByDependency()) emitWarning.apply(process, args);
  };
}
