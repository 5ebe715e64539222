import { testPlugin } from "@cortexprism/plugin-sdk/testing";
import { assertEquals, assertRejects } from "@std/assert";
import plugin from "./mod.ts";

Deno.test("greets by name", async () => {
  const harness = await testPlugin(plugin);
  assertEquals(await harness.call("greet", { name: "Ada" }), "Hello, Ada!");
});

Deno.test("uses the configured greeting", async () => {
  const harness = await testPlugin(plugin, { config: { greeting: "Hei" } });
  assertEquals(await harness.call("greet", { name: "Ada" }), "Hei, Ada!");
});

Deno.test("refuses an empty name", async () => {
  const harness = await testPlugin(plugin);
  await assertRejects(() => harness.call("greet", { name: " " }), Error, "the name is empty");
});
