import fs from "node:fs";
import path from "node:path";

export default {
  capabilities: {
    greet({ name }: { name: string }): string {
      return `Hello, ${path.join("a", name)} ${typeof fs.existsSync}`;
    },
  },
};
