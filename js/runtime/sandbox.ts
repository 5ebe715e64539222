// `ctx.sandbox`: files and the network. Each method is one of the runtime's Rust ops, so it
// passes the same checks as `Deno.*`, `node:*` and `fetch`.

export interface FileEntry {
  name: string;
  isFile: boolean;
  isDirectory: boolean;
  isSymlink: boolean;
}

export interface FileInfo extends Omit<FileEntry, "name"> {
  size: number;
  mtime: Date | null;
}

/** A relative path is always in the workspace. The plugin's own files are under `ctx.pluginDir`. */
export interface Sandbox {
  readFile(path: string | URL): Promise<string>;
  readBytes(path: string | URL): Promise<Uint8Array>;
  readFileStream(path: string | URL): ReadableStream<Uint8Array>;
  writeFile(path: string | URL, data: string | Uint8Array, options?: { append?: boolean }): Promise<void>;
  readDir(path: string | URL): Promise<FileEntry[]>;
  stat(path: string | URL): Promise<FileInfo>;
  mkdir(path: string | URL, options?: { recursive?: boolean }): Promise<void>;
  remove(path: string | URL, options?: { recursive?: boolean }): Promise<void>;
  fetch: typeof fetch;
}

export function createSandbox(): Sandbox {
  return {
    readFile: async (path) => await Deno.readTextFile(path),
    readBytes: async (path) => await Deno.readFile(path),
    readFileStream: (path) => Deno.openSync(path).readable,
    writeFile: (path, data, options) =>
      typeof data === "string" ? Deno.writeTextFile(path, data, options) : Deno.writeFile(path, data, options),
    readDir: async (path) => await Array.fromAsync(Deno.readDir(path)),
    async stat(path) {
      const { isFile, isDirectory, isSymlink, size, mtime } = await Deno.stat(path);
      return { isFile, isDirectory, isSymlink, size, mtime };
    },
    mkdir: (path, options) => Deno.mkdir(path, { recursive: true, ...options }),
    remove: (path, options) => Deno.remove(path, options),
    fetch: (input, init) => fetch(input, init),
  };
}
