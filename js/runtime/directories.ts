// `stat`, `realpath` and `mkdir -p` at the edge of the grants. `node:fs` calls these members of `Deno` too.
// Rust decides what is visible: see `src/cell/fs/known_directories.rs`.

import { existsSync } from "node:fs";
import { op_cell_stat_known_directory } from "node:plugcell";
import { fileURLToPath } from "node:url";
import { markAsMissing } from "./denials.ts";

type PathArgument = string | URL;
type Query = (path: PathArgument) => unknown;
type KnownDirectory = NonNullable<ReturnType<typeof op_cell_stat_known_directory>>;

function findKnownDirectory(path: PathArgument): KnownDirectory | null {
  if (path instanceof URL && path.protocol === "file:") return op_cell_stat_known_directory(fileURLToPath(path));
  return typeof path === "string" ? op_cell_stat_known_directory(path) : null;
}

function toFileInfo({ dev, ino, mode, uid, gid }: KnownDirectory): Deno.FileInfo {
  const kinds = { isFile: false, isDirectory: true, isSymlink: false };
  const specialKinds = { isBlockDevice: false, isCharDevice: false, isFifo: false, isSocket: false };
  const times = { mtime: new Date(0), atime: new Date(0), birthtime: new Date(0), ctime: new Date(0) };
  const sizes = { size: 0, blocks: 0, blksize: 4096, nlink: 1, rdev: 0 };
  return { ...kinds, ...specialKinds, ...times, ...sizes, dev, ino, mode, uid, gid };
}

function patchQueries(): void {
  const functions = Deno as unknown as Record<string, Query>;
  const converters = { stat: toFileInfo, lstat: toFileInfo, realPath: ({ realPath }: KnownDirectory) => realPath };
  for (const [name, convert] of Object.entries(converters)) {
    const [query, querySync] = [functions[name], functions[`${name}Sync`]] as [Query, Query];
    functions[name] = async (path) => {
      try {
        const directory = findKnownDirectory(path);
        return directory === null ? await query(path) : convert(directory);
      } catch (thrown) {
        throw markAsMissing(thrown);
      }
    };
    functions[`${name}Sync`] = (path) => {
      try {
        const directory = findKnownDirectory(path);
        return directory === null ? querySync(path) : convert(directory);
      } catch (thrown) {
        throw markAsMissing(thrown);
      }
    };
  }
}

/** A recursive `mkdir` of an existing directory writes nothing, and so needs no write grant. */
function patchMkdir(): void {
  const { mkdir, mkdirSync, statSync } = Deno;
  const isDirectory = (path: PathArgument): boolean => existsSync(path) && statSync(path).isDirectory;
  Deno.mkdirSync = (path, options) => {
    if (!options?.recursive || !isDirectory(path)) mkdirSync(path, options);
  };
  Deno.mkdir = async (path, options) => {
    if (!options?.recursive || !isDirectory(path)) await mkdir(path, options);
  };
}

export function patchDirectories(): void {
  patchQueries();
  patchMkdir();
}
