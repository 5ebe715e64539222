// Which process this is. A fork changes that, and Deno would remember the template's answer.

import { op_bootstrap_pid } from "node:plugcell";
import process from "node:process";

export let pid = 0;
export let ppid = 0;

export function refreshIdentity(): void {
  pid = op_bootstrap_pid();
  ppid = Deno.ppid;
}

export function patchIdentity(): void {
  refreshIdentity();
  for (const owner of [Deno, process]) Object.defineProperty(owner, "pid", { get: () => pid });
}
