#!/usr/bin/env node
// The `plugcell` command of this package: it runs the program, and ends as that does.

import { spawn } from "node:child_process";
import { once } from "node:events";
import { constants } from "node:os";
import { findProgram } from "./program.ts";

try {
  const child = spawn(findProgram(), process.argv.slice(2), { stdio: "inherit" });
  for (const signal of ["SIGTERM", "SIGHUP"] as const) process.on(signal, () => child.kill(signal));
  // A terminal sends Ctrl-C to the program too, and a second one would cut its clean-up short.
  process.on("SIGINT", () => process.stdin.isTTY || child.kill("SIGINT"));
  const [code, signal] = (await once(child, "exit")) as [number | null, NodeJS.Signals];
  process.exit(code ?? 128 + constants.signals[signal]);
} catch (error) {
  console.error(`error: ${(error as Error).message}`);
  process.exit(2);
}
