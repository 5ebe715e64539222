// `@timps-ai/plugin-sdk`, and `@timps/plugin-sdk` as it was called before.

import { existsSync, readFileSync } from "node:fs";
import { isObject } from "../../runtime/values.ts";
import { locate, mainExport } from "../import.ts";
import { assertDeclaredPermissions } from "./permissions.ts";
import type { Plugin } from "./types.ts";

export {
  assertDeclaredPermissions,
  deriveToolRisk,
  invalidPermissions,
  type PermissionScanResult,
  scanForPermissions,
  VALID_PERMISSIONS,
} from "./permissions.ts";
export { PluginRegistry } from "./registry.ts";
export type * from "./types.ts";

/** The plugin runs with the caller's grants. The scan only tells whether TIMPS would refuse it. */
export async function loadPlugin(
  specifier: string | URL,
  { enforcePermissions = true }: { enforcePermissions?: boolean } = {},
): Promise<Plugin> {
  const url = locate(specifier);
  const found = mainExport(await import(url.href));
  if (!isObject(found) || !found.manifest) {
    throw new Error(`"${specifier}" does not export a valid Plugin: that is an object with a manifest`);
  }
  const plugin = found as unknown as Plugin;
  if (enforcePermissions && existsSync(url)) assertDeclaredPermissions(plugin, readFileSync(url, "utf8"));
  return plugin;
}
