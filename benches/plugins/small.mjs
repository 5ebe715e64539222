import { Buffer } from "node:buffer";
import fs from "node:fs";
import path from "node:path";

export default {
  capabilities: {
    run: (name) => path.join("a", name) + typeof fs.existsSync,
    echo: (value) => value,
    // JSON carries bytes as base64, so a plugin that wants them has to decode them.
    bytes: (bytes) => (typeof bytes === "string" ? Buffer.from(bytes, "base64") : bytes),
  },
};
