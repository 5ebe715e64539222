import { type CapabilityContext, definePlugin, PluginError } from "@cortexprism/plugin-sdk";

interface GreetInput {
  /** Whom to greet. */
  name: string;
}

export default definePlugin({
  name: "my-plugin",
  version: "0.1.0",
  description: "Greets people",
  capabilities: {
    /** Greets someone by name. */
    async greet({ name }: GreetInput, ctx: CapabilityContext) {
      if (name.trim() === "") throw new PluginError("the name is empty");
      return `${ctx.config.greeting ?? "Hello"}, ${name}!`;
    },
  },
});
