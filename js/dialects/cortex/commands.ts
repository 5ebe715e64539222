// The manifest's `cliCommands`, each bound to the export that handles it.

import type { Command } from "../../runtime/catalog.ts";
import type { Exports } from "../../runtime/dialect.ts";
import { CellError } from "../../runtime/errors.ts";
import type { ContextOf } from "./context.ts";

const camelCase = (name: string): string => name.replace(/[-_:]+(.)/g, (_, letter: string) => letter.toUpperCase());

export function adaptCommand(declared: Omit<Command, "run">, exports: Exports, contextOf: ContextOf): Command {
  const { name } = declared;
  return {
    ...declared,
    async run({ values }, call) {
      const handler = [exports[camelCase(name)], exports[name], exports.default].find((f) => typeof f === "function");
      if (typeof handler !== "function") {
        throw new CellError("not_found", `the manifest lists the command "${name}", but no export handles it`, {
          help: `export a function named ${camelCase(name)}`,
        });
      }
      return { value: await handler(values, contextOf(call)) };
    },
  };
}
