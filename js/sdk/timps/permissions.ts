// The SDK's helpers for permissions. The host uses no text scan: it checks each operation.

import type { Permission, Plugin } from "./types.ts";

const RISKS: Record<Permission, "low" | "medium" | "high"> = {
  network: "high",
  "memory:read": "low",
  "memory:write": "low",
  "fs:read": "medium",
  "fs:write": "high",
  "env:read": "medium",
  "process:spawn": "high",
};

export const VALID_PERMISSIONS = Object.keys(RISKS) as readonly Permission[];

export function declaredBy(plugin: Plugin | undefined): Permission[] {
  return plugin?.manifest.timps?.permissions ?? [];
}

export function invalidPermissions(permissions: Permission[]): Permission[] {
  return permissions.filter((permission) => !Object.hasOwn(RISKS, permission));
}

export function assertKnownPermissions(plugin: Plugin): void {
  const declared = declaredBy(plugin);
  const unknown = Array.isArray(declared) ? invalidPermissions(declared) : [JSON.stringify(declared)];
  if (unknown.length === 0) return;
  throw new Error(
    `plugin "${plugin.manifest.name}" declares unknown permissions: ${unknown.join(", ")}; ` +
      `manifest.timps.permissions is a list of ${VALID_PERMISSIONS.join(", ")}`,
  );
}

export function deriveToolRisk(permissions: Permission[] = []): "low" | "medium" | "high" {
  const risks = permissions.map((permission) => RISKS[permission]);
  return (["high", "medium"] as const).find((risk) => risks.includes(risk)) ?? "low";
}

export interface PermissionScanResult {
  required: Set<Permission>;
  /** The source makes code from strings. */
  unverifiable: boolean;
}

/** Guesses from a module's text which permissions it needs. */
export function scanForPermissions(source: string): PermissionScanResult {
  const specifiers = source.matchAll(/\b(?:from|import|require)\s*(?:\(\s*)?["'`](?:node:)?(\w+)(?:\/promises)?["'`]/g);
  const modules = new Set(Array.from(specifiers, ([, name]) => name));
  const imports = (...names: string[]): boolean => names.some((name) => modules.has(name));
  const calls = (names: string): boolean => new RegExp(`\\b(?:${names})(?:Sync)?\\s*\\(`).test(source);
  const usesFiles = imports("fs") || /\bfs\.\w/.test(source);
  const evidence: [Permission, boolean][] = [
    ["fs:read", usesFiles],
    ["fs:write", usesFiles && calls("(?:write|append|copy)File|createWriteStream|mkdir|rename|rm|truncate|unlink")],
    ["process:spawn", imports("child_process")],
    ["network", imports("http", "https", "http2", "net", "tls", "dns", "dgram") || calls("fetch|WebSocket")],
    ["env:read", /\bprocess\.(?:env|get[ug]id)\b/.test(source)],
  ];
  return {
    required: new Set(evidence.filter(([, found]) => found).map(([permission]) => permission)),
    unverifiable: calls("eval|new\\s+Function"),
  };
}

export function assertDeclaredPermissions(
  plugin: Plugin,
  source: string,
  { allowUnverifiable = false }: { allowUnverifiable?: boolean } = {},
): void {
  const { name } = plugin.manifest;
  const { required, unverifiable } = scanForPermissions(source);
  if (unverifiable && !allowUnverifiable) {
    throw new Error(`plugin "${name}" uses eval() or new Function(), so its permissions cannot be verified`);
  }
  const missing = [...required.difference(new Set(declaredBy(plugin)))];
  if (missing.length > 0) {
    throw new Error(`plugin "${name}" needs ${missing.join(", ")}, which manifest.timps.permissions does not list`);
  }
}
