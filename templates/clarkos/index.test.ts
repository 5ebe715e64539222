import { assertEquals } from "@std/assert";
import { testPlugin } from "plugcell/testing";
import plugin from "./index.ts";

Deno.test("greets by name", async () => {
  const harness = await testPlugin(plugin);
  assertEquals(await harness.call("greet", { name: "Ada" }), "Hello, Ada!");
});
