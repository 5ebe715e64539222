import { assertEquals } from "@std/assert";
import { testPlugin } from "plugcell/testing";
import * as plugin from "./index.ts";

Deno.test("greets by name", async () => {
  const harness = await testPlugin(plugin);
  assertEquals(await harness.call("greet", { name: "Ada" }), { success: true, content: "Hello, Ada!" });
});
