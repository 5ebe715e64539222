// Stand-ins for the plugins of other cells, whatever their dialect: each of their tools is an action.

import { CellError, fromFailure } from "../../runtime/errors.ts";
import type { Peer } from "../../runtime/protocol.ts";
import { surroundings } from "../../runtime/services.ts";
import { request } from "../../runtime/wire.ts";
import { getPluginMeta } from "../../sdk/clarkos/plugins.ts";
import type { Plugin } from "../../sdk/clarkos/types.ts";

/** Members that code probes for on any plugin, or on any object. */
const PROBED = new Set(["init", "cleanup", "onTick", "then", "toJSON"]);

/** A stand-in stays the same object while its plugin is reloaded or gains tools. */
const standIns = new Map<string, { fields: Plugin; plugin: Plugin }>();

/** The callee runs with its own grants and its own agent, so only the parameters travel. */
export async function callPeer(plugin: string, tool: string, input: unknown = {}): Promise<unknown> {
  const outcome = await request("tools.call", { plugin, tool, input });
  if (outcome.ok) return outcome.value;
  const error = fromFailure(outcome.error);
  error.name = outcome.error.name ?? error.name;
  throw error;
}

function guard(fields: Plugin): Plugin {
  const refuse = (key: string | symbol): never => {
    throw new CellError(
      "unavailable",
      `"${fields.name}" runs in another cell, so its \`${String(key)}\` is out of reach`,
      {
        help: "offer it as an action, and call that with agent.executeAction",
      },
    );
  };
  return new Proxy(fields, {
    get: (_, key) =>
      typeof key === "symbol" || key in fields || PROBED.has(key) ? Reflect.get(fields, key) : refuse(key),
    set: (_, key) => refuse(key),
  });
}

function standIn(peer: Peer): Plugin {
  const fields = getPluginMeta(peer);
  const known = standIns.get(peer.name) ?? { fields, plugin: guard(fields) };
  standIns.set(peer.name, known);
  const actions = peer.tools.map(({ name }) => [name, (params: unknown) => callPeer(peer.name, name, params)]);
  Object.assign(known.fields, fields, { actions: Object.fromEntries(actions) });
  return known.plugin;
}

let current: { peers: Peer[]; plugins: Plugin[] } | undefined;

/** In load order. */
export function otherPlugins(): Plugin[] {
  const { peers } = surroundings;
  if (current?.peers !== peers) current = { peers, plugins: peers.map(standIn) };
  return current.plugins;
}
