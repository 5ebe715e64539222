// The row `servers`: MCP servers under plugcell and under Node, in a network namespace with only a loopback interface.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { resolve } from "node:path";
import process from "node:process";
import { text } from "node:stream/consumers";
import { here } from "../support.mjs";

/** Returns the row's lines. Each server's own figures go to stderr. */
export async function measureServers(directory) {
  const command = [process.execPath, here("servers/measure.mjs"), resolve(directory)];
  const script = 'ip link set lo up && exec "$@"';
  const child = spawn("unshare", ["-rn", "sh", "-c", script, "sh", ...command], {
    stdio: ["ignore", "pipe", "inherit"],
  });
  const [output, [code]] = await Promise.all([text(child.stdout), once(child, "close")]);
  if (code !== 0) throw new Error(`servers/measure.mjs exited with ${code}`);
  return JSON.parse(output);
}
