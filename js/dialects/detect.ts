// Tells a module's dialect from the shape of its exports, without loading any adapter.

import { fileURLToPath } from "node:url";
import type { Exports } from "../runtime/dialect.ts";
import { CellError } from "../runtime/errors.ts";
import { isObject } from "../runtime/values.ts";

const isFunction = (value: unknown): value is (...args: never[]) => unknown => typeof value === "function";

/** The exports that can be a whole plugin. */
function candidates(exports: Exports): Record<string, unknown>[] {
  return [exports.default, exports.plugin, exports].filter(isObject);
}

function isClarkPlugin(value: unknown): boolean {
  return (
    isObject(value) &&
    typeof value.name === "string" &&
    typeof value.version === "string" &&
    !("capabilities" in value) &&
    ["actions", "onTick", "init", "cleanup"].some((key) => key in value)
  );
}

function isClarkFactory(name: string, value: unknown): boolean {
  if (!isFunction(value)) return false;
  // The other dialects' default functions can have such a name too.
  if (name === "default") return /^create.*Plugin$/.test(value.name) && /\b(actions|onTick)\b/.test(String(value));
  return /^create.*Plugin$/.test(name);
}

function isAllternitClass(value: unknown): boolean {
  const { execute, initialize } = (isFunction(value) && value.prototype) || {};
  return isFunction(execute) && isFunction(initialize);
}

const SHAPES: Record<string, (exports: Exports) => boolean> = {
  cortex: (exports) =>
    candidates(exports).some((plugin) => isObject(plugin.capabilities) || isFunction(plugin.onLoad)) ||
    (Array.isArray(exports.tools) && !("manifest" in exports)) ||
    ["providers", "middlewarePre", "middlewarePost", "preMiddleware", "postMiddleware"].some((key) => key in exports),
  timps: (exports) =>
    candidates(exports).some(
      (plugin) =>
        isObject(plugin.manifest) &&
        !["execute", "run", "apply", "onLoad", "capabilities"].some((key) => key in plugin),
    ) && !isAllternitClass(exports.default),
  allternit: (exports) =>
    isAllternitClass(exports.default) ||
    candidates(exports).some(
      (plugin) => isObject(plugin.manifest) && (isFunction(plugin.execute) || isFunction(plugin.run)),
    ),
  clarkos: (exports) => [exports, ...Object.values(exports)].some(isClarkPlugin),
  dsh: (exports) =>
    candidates(exports).some((plugin) => isFunction(plugin.apply)) ||
    (isFunction(exports.default) && ("inject" in exports.default || "inject" in exports || "Config" in exports)),
};

/** Exports that tell the dialect only where no shape fits, as any plugin may have such a helper. */
const HINTS: Record<string, (name: string, value: unknown) => boolean> = {
  allternit: (_, value) => isAllternitClass(value) || isAllternitClass(isObject(value) && value.constructor),
  clarkos: isClarkFactory,
};

/** An SDK module sets this when a script starts its plugin by itself and exports nothing. */
let claimed: string | undefined;

export function claim(dialect: string): void {
  claimed = dialect;
}

export function detect(exports: Exports, entryUrl: string): string {
  const [dialect, other] = Object.keys(SHAPES).filter((name) => SHAPES[name]?.(exports));
  if (other !== undefined) {
    throw new CellError("load_failed", `${fileURLToPath(entryUrl)} could be a ${dialect} or a ${other} plugin`, {
      help: `pass --dialect ${dialect} or --dialect ${other}`,
    });
  }
  const hinted = (name: string): boolean => Object.entries(exports).some((named) => HINTS[name]?.(...named));
  const found = dialect ?? claimed ?? Object.keys(HINTS).find(hinted);
  if (found !== undefined) return found;
  // A bare function is a cortex factory, or a Cordis plugin if it takes a context.
  if (isFunction(exports.default)) return exports.default.length > 0 ? "dsh" : "cortex";
  const names = Object.keys(exports);
  throw new CellError(
    "load_failed",
    `${fileURLToPath(entryUrl)} is not a plugin of any dialect: it exports ${names.length > 0 ? names.join(", ") : "nothing"}`,
    { help: "export default a definition with `capabilities`, or export `tools`; `plugcell new` writes an example" },
  );
}
