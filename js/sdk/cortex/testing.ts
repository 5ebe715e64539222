// `@cortexprism/plugin-sdk/testing`, which is also `plugcell/testing`: it takes any dialect's plugin.

import { Harness, type Options } from "../../dialects/test/harness.ts";
import { stage } from "../../dialects/test/stage.ts";

/** Starts a plugin, given as its export, its module or its path, with a state and a memory of its own. */
export async function testPlugin(plugin: unknown, options: Options = {}): Promise<Harness> {
  return await stage.track(Harness.start(plugin, options));
}
