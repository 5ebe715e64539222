// `node:module`, as the npm packages inside the program see it. Node's own `createRequire` takes
// only `file:` URLs, and these packages use it to read their `package.json`.

import { importSync } from "../runtime/globals.ts";

export function createRequire(parent: string | URL): (specifier: string) => unknown {
  return (specifier) => {
    const url = specifier.startsWith(".") ? new URL(specifier, parent).href : import.meta.resolve(specifier);
    const exports = importSync(url);
    return url.endsWith(".json") ? exports.default : exports;
  };
}
