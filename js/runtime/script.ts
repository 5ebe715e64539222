// Node's command line, in a subprocess that was started through `process.execPath`.

import { readFileSync } from "node:fs";
import Module, { builtinModules, createRequire } from "node:module";
import { dirname, extname, join, resolve } from "node:path";
import { internals } from "node:plugcell";
import process from "node:process";
import { pathToFileURL } from "node:url";
import { pointAtNode, stopReportingErrors } from "./globals.ts";

/** The options that take the next argument as their value, with the long name of each. */
const VALUE_OPTIONS: Record<string, string> = {
  "-e": "--eval",
  "-p": "--print",
  "-pe": "--print",
  "-r": "--require",
  "-C": "--conditions",
  ...Object.fromEntries(
    ["eval", "print", "require", "import", "input-type", "conditions", "loader", "experimental-loader", "title"].map(
      (name) => [`--${name}`, `--${name}`],
    ),
  ),
};

interface CommandLine {
  execArgv: string[];
  /** Each option's values, by its long name. Options that only tune Node or V8 have no effect. */
  options: Map<string, string[]>;
  operands: string[];
}

function parseCommandLine(args: string[]): CommandLine {
  const operands = [...args];
  const options = new Map<string, string[]>();
  while (/^-./.test(operands[0] ?? "")) {
    const word = operands.shift() ?? "";
    if (word === "--") break;
    const [, written = word, inlineValue] = /^(--[^=]+)=(.*)$/s.exec(word) ?? [];
    const name = VALUE_OPTIONS[written];
    const takesNext = name !== undefined && !(name === "--print" && /^(-e|--eval)$/.test(operands[0] ?? ""));
    const value = inlineValue ?? (takesNext ? operands.shift() : undefined);
    options.set(name ?? written, [...(options.get(name ?? written) ?? []), ...(value === undefined ? [] : [value])]);
  }
  const execArgv = args.slice(0, args.length - operands.length).filter((word) => word !== "--");
  return { execArgv, options, operands };
}

/** The `type` in the nearest `package.json` at or above `directory`, which ends the search where it is unreadable. */
function findPackageType(directory: string): unknown {
  const require = createRequire(join(directory, "package.json"));
  try {
    return JSON.parse(readFileSync(require.resolve("./package.json"), "utf8")).type;
  } catch {
    return directory === dirname(directory) ? undefined : findPackageType(dirname(directory));
  }
}

function isEsModule(path: string): boolean {
  const extension = extname(path);
  if (/^\.[cm][jt]s$/.test(extension)) return extension.startsWith(".m");
  return (
    /^\s*(import[\s{"'*]|export\s)/m.test(readFileSync(path, "utf8")) || findPackageType(dirname(path)) === "module"
  );
}

/** Runs the code of `--eval` or of standard input, where the built-in modules are globals. */
function evaluateScript(code: string, shouldPrint: boolean): void {
  const filename = resolve("[eval]");
  const [require, module] = [createRequire(filename), new Module(filename)];
  for (const name of builtinModules.filter((name) => /^[a-z]\w*$/.test(name) && !(name in globalThis))) {
    const set = (value: unknown) => Object.defineProperty(globalThis, name, { value, writable: true });
    Object.defineProperty(globalThis, name, { get: () => require(name), set, configurable: true });
  }
  Object.assign(globalThis, { require, module, exports: module.exports, __filename: "[eval]", __dirname: "." });
  const result = require("node:vm").runInThisContext(code, { filename });
  if (shouldPrint) console.log(result);
}

/**
 * Runs what `command`, JSON with `execPath` and `args`, names. If that is an ES module, this only returns its URL,
 * for Rust to evaluate as the main module. Otherwise it returns an empty string.
 */
export async function startScript(command: string): Promise<string> {
  const { execPath, args } = JSON.parse(command) as { execPath: string; args: string[] };
  const { execArgv, options, operands } = parseCommandLine(args);
  stopReportingErrors();
  pointAtNode(execPath);
  process.execArgv.splice(0, Infinity, ...execArgv);
  process.argv.splice(1, Infinity, ...operands);
  internals.__setupChildProcessIpcChannel();
  if (options.has("--version") || options.has("-v")) {
    console.log(process.version);
    return "";
  }

  const require = createRequire(resolve("[eval]"));
  for (const specifier of options.get("--require") ?? []) require(specifier);
  for (const specifier of options.get("--import") ?? []) {
    await import(URL.canParse(specifier) ? specifier : pathToFileURL(require.resolve(specifier)).href);
  }
  const [script = "-"] = operands;
  const inlineCode = options.get("--eval")?.at(-1) ?? options.get("--print")?.at(-1);
  const code = inlineCode ?? (script === "-" ? await new Response(Deno.stdin.readable).text() : undefined);
  if (code !== undefined) {
    if (options.get("--input-type")?.at(-1) === "module") return `data:text/javascript,${encodeURIComponent(code)}`;
    evaluateScript(code, options.has("--print"));
    return "";
  }
  process.argv[1] = resolve(script);
  const path = require.resolve(process.argv[1]);
  if (isEsModule(path)) return pathToFileURL(path).href;
  Module.runMain();
  return "";
}
