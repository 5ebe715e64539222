import { definePlugin } from "@convex-agent/core";

export default definePlugin({
  name: "my-plugin",
  version: "0.1.0",
  description: "Greets people",
  actions: {
    async greet({ name }) {
      if (typeof name !== "string") throw new TypeError("name must be a string");
      return `Hello, ${name}!`;
    },
  },
});
