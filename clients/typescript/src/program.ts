// Where the `plugcell` program is.

import { accessSync, closeSync, constants, openSync, readSync } from "node:fs";
import { delimiter, isAbsolute, join } from "node:path";
import { fileURLToPath } from "node:url";

const ELF = Buffer.from("\x7fELF");

/** Packages put a script of the same name on PATH, which must not start itself for ever. */
function isNative(path: string): boolean {
  try {
    accessSync(path, constants.X_OK);
    const [file, start] = [openSync(path, "r"), Buffer.alloc(ELF.length)];
    try {
      readSync(file, start);
    } finally {
      closeSync(file);
    }
    return start.equals(ELF);
  } catch {
    return false;
  }
}

/** `explicit`, else `$PLUGCELL_PROGRAM`, else this package's own copy, else the one on PATH. */
export function findProgram(explicit?: string): string {
  const named = explicit || process.env.PLUGCELL_PROGRAM;
  if (named) return named;
  const carried = fileURLToPath(new URL("../bin/plugcell", import.meta.url));
  const folders = (process.env.PATH ?? "").split(delimiter).filter((folder) => isAbsolute(folder));
  const found = [carried, ...folders.map((folder) => join(folder, "plugcell"))].find(isNative);
  if (found) return found;
  throw new Error("the plugcell program is not in this package or on PATH: install it, or set PLUGCELL_PROGRAM");
}
