import type { Plugin } from "@timps-ai/plugin-sdk";

const plugin: Plugin = {
  manifest: {
    name: "my-plugin",
    version: "0.1.0",
    description: "Greets people",
    tools: [
      {
        name: "greet",
        description: "Greets someone by name.",
        parameters: {
          type: "object",
          properties: { name: { type: "string", description: "Whom to greet." } },
          required: ["name"],
        },
      },
    ],
    timps: { permissions: [] },
  },
  tools: {
    greet: async ({ name }) => ({ output: `Hello, ${name}!` }),
  },
};

export default plugin;
