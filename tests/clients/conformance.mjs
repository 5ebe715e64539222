// The official conformance suite's command. It imports `globSync`, which Node has only from 22 on,
// and which running scenarios never calls.

import fs from "node:fs";
import { register } from "node:module";

const asModule = (source) => `data:text/javascript,${encodeURIComponent(source)}`;

if (!fs.globSync) {
  const url = asModule(`export * from "node:fs"; export const globSync = undefined;`);
  register(
    asModule(`export const resolve = (specifier, context, next) =>
      specifier === "fs" && context.parentURL.includes("/conformance/")
        ? { url: ${JSON.stringify(url)}, shortCircuit: true }
        : next(specifier, context);`),
  );
}
await import("./node_modules/@modelcontextprotocol/conformance/dist/index.js");
