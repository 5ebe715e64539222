// `ctx.settings` and `ctx.credentials`, kept by the host with the plugin's state and config.

import process from "node:process";
import {
  type CredentialInfo,
  CredentialProvider,
  type CredentialRef,
  type ResolvedCredential,
} from "@deepseek-ai/dsh-credentials";
import { type SettingsNamespace, SettingsProvider, type SettingsScope } from "@deepseek-ai/dsh-settings";
import { config, state } from "../../../runtime/services.ts";
import type { Harness } from "../harness.ts";

const PREFIX = "settings/";

function readSections(): Record<string, unknown> {
  const keys = state.keys().filter((key) => key.startsWith(PREFIX));
  return Object.fromEntries(keys.map((key) => [key.slice(PREFIX.length), state.get(key)]));
}

/**
 * `SettingsProvider` caches its document, so each access first publishes what another process has stored since.
 * Cordis calls a service through proxies, which rules out `#private` members.
 */
class Settings extends SettingsProvider {
  readonly writable = true;
  private readonly cache = { json: "", pendingWrites: 0 };

  private refresh(): void {
    // `state` shows a pending write, which the host may still refuse.
    if (this.cache.pendingWrites > 0) return;
    const sections = readSections();
    const json = JSON.stringify(sections);
    if (json !== this.cache.json) {
      this.cache.json = json;
      this.publish(sections);
    }
  }

  override register<T>(...args: Parameters<typeof SettingsProvider.prototype.register<T>>): SettingsScope<T> {
    this.refresh();
    const scope = super.register(...args);
    const get = (): T => {
      this.refresh();
      return scope.get();
    };
    return { ...scope, get };
  }

  override get(namespace: SettingsNamespace): unknown {
    this.refresh();
    return super.get(namespace);
  }

  override update(...args: Parameters<SettingsProvider["update"]>): Promise<void> {
    this.refresh();
    return super.update(...args);
  }

  override mutate(...args: Parameters<SettingsProvider["mutate"]>): Promise<void> {
    this.refresh();
    return super.mutate(...args);
  }

  protected async load(): Promise<Record<string, unknown>> {
    return readSections();
  }

  protected async persist(namespace: string, section: Record<string, unknown>): Promise<void> {
    this.cache.pendingWrites++;
    await state.set(PREFIX + namespace, section).finally(() => this.cache.pendingWrites--);
  }
}

/** A reference names a granted environment variable, or else one of the plugin's settings. */
class Credentials extends CredentialProvider {
  async resolve(ref: CredentialRef): Promise<ResolvedCredential | undefined> {
    const inherited = process.env[ref];
    if (inherited) return { value: inherited, source: "env" };
    const stored = config.get(ref);
    return typeof stored === "string" && stored !== "" ? { value: stored, source: "config" } : undefined;
  }

  async describe(ref: CredentialRef): Promise<CredentialInfo> {
    const source = (await this.resolve(ref))?.source;
    return { configured: source !== undefined, ...(source && { source }), writable: source !== "env" };
  }

  async set(ref: CredentialRef, value: string): Promise<void> {
    if (process.env[ref]) throw new Error(`the credential ${ref} comes from the environment, and cannot be changed`);
    await config.set(ref, value);
    this.notifyUpdated(ref);
  }

  unset(ref: CredentialRef): Promise<void> {
    return this.set(ref, "");
  }
}

export function mountSettings({ root }: Harness): void {
  new Settings(root);
}

export function mountCredentials({ root }: Harness): void {
  new Credentials(root);
}
