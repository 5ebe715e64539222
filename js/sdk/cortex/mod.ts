// `@cortexprism/plugin-sdk`, for a module that does not import `z`. The others get `with-zod.ts`.

export function definePlugin<T>(definition: T): T {
  return definition;
}

export class PluginError extends Error {
  constructor(message?: string, cause?: unknown) {
    super(message, cause === undefined ? undefined : { cause });
    this.name = new.target.name;
  }
}

export class PermissionError extends PluginError {}

export class TimeoutError extends PluginError {}

/** The guide gives no signature, so the status may come first or second. */
export class HttpError extends PluginError {
  readonly status: number | undefined;

  constructor(first?: string | number, second?: string | number, cause?: unknown) {
    const [status, message] = typeof first === "number" ? [first, second] : [second, first];
    super(String(message ?? `HTTP ${status}`), cause ?? (typeof status === "number" ? undefined : status));
    this.status = typeof status === "number" ? status : undefined;
  }
}

// Types, which JavaScript and `verbatimModuleSyntax` import as if they were values.
export const CapabilityContext = undefined;
export const PluginContext = undefined;
