// `fs.cp`. Deno's reads each directory above the target, which no grant of a subtree allows.

import fs from "node:fs";
import { dirname, join, resolve } from "node:path";
import { copying } from "node:plugcell";

/** Complete, since `node:fs` has checked them and filled in the defaults. */
type Options = fs.CopyOptions;

function refuse(code: string, message: string, path: string): never {
  throw Object.assign(new Error(`${message}: ${path}`), { code, path, syscall: "cp" });
}

function check(from: string, source: fs.Stats, to: string, target: fs.Stats | undefined, options: Options): void {
  if (target?.ino === source.ino && target.dev === source.dev) {
    refuse("ERR_FS_CP_EINVAL", "src and dest cannot be the same", to);
  }
  if (!source.isDirectory()) {
    if (target?.isDirectory()) refuse("ERR_FS_CP_NON_DIR_TO_DIR", "cannot overwrite a directory with a file", to);
    if (source.isFIFO() || source.isSocket()) refuse("ERR_FS_CP_UNKNOWN", "cannot copy a pipe or a socket", from);
    return;
  }
  if (!options.recursive) refuse("ERR_FS_EISDIR", "a directory is copied only with `recursive`", from);
  if (target?.isDirectory() === false)
    refuse("ERR_FS_CP_DIR_TO_NON_DIR", "cannot overwrite a file with a directory", to);
  let existing = resolve(to);
  while (!fs.existsSync(existing) && existing !== "/") existing = dirname(existing);
  if (`${fs.realpathSync(existing)}/`.startsWith(`${fs.realpathSync(from)}/`)) {
    refuse("ERR_FS_CP_EINVAL", "cannot copy a directory into itself", to);
  }
}

/** Yields each answer of the filter, so that one caller can await it and the other need not. */
function* copy(from: string, to: string, options: Options): Generator<unknown, void, unknown> {
  if (options.filter && !(yield options.filter(from, to))) return;
  const stat = options.dereference ? fs.statSync : fs.lstatSync;
  const [source, target] = [stat(from), stat(to, { throwIfNoEntry: false })];
  check(from, source, to, target, options);
  if (source.isDirectory()) {
    fs.mkdirSync(to, { recursive: true });
    for (const name of fs.readdirSync(from)) yield* copy(join(from, name), join(to, name), options);
    if (target === undefined) fs.chmodSync(to, source.mode & 0o7777);
  } else if (source.isSymbolicLink()) {
    const linkTarget = fs.readlinkSync(from);
    if (target === undefined) fs.mkdirSync(dirname(to), { recursive: true });
    else if (target.isSymbolicLink()) fs.unlinkSync(to);
    fs.symlinkSync(options.verbatimSymlinks ? linkTarget : resolve(dirname(from), linkTarget), to);
  } else if (target === undefined || options.force) {
    if (target === undefined) fs.mkdirSync(dirname(to), { recursive: true });
    else fs.unlinkSync(to);
    fs.copyFileSync(from, to, options.mode);
    if (options.preserveTimestamps) fs.utimesSync(to, source.atime, source.mtime);
  } else if (options.errorOnExist) {
    refuse("ERR_FS_CP_EEXIST", "it exists already", to);
  }
}

export function replaceCopying(): void {
  copying.cpSyncFn = (from, to, options) => {
    const steps = copy(from, to, options);
    for (let step = steps.next(); !step.done; step = steps.next(step.value)) {
      if (step.value instanceof Promise) throw new TypeError("the filter of cpSync cannot return a promise");
    }
  };
  copying.cpFn = async (from, to, options) => {
    const steps = copy(from, to, options);
    for (let step = steps.next(); !step.done;) step = steps.next(await step.value);
  };
}
