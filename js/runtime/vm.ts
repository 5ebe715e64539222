// Gives each `node:vm` context its own random numbers.
//
// V8 seeds every context's `Math.random` from one flag, which is set once for each cell, so all of a cell's contexts
// would produce the same sequence. They draw from the main context's generator instead.

import { core } from "node:plugcell";
import type { Context, Module, Script } from "node:vm";

/** Evaluates to the function that patches a context. A `Math` that the context's creator supplied is left alone. */
const INSTALLER_SOURCE = `(next) => {
  if (({}).constructor.prototype.isPrototypeOf(Math)) Math.random = { random: () => next() }.random;
}`;

export function patchVmRandom(): void {
  const vm = core.loadExtScript("ext:deno_node/vm.js") as { Script: typeof Script; Module: typeof Module };
  const { runInContext } = vm.Script.prototype;
  const { evaluate } = vm.Module.prototype;
  const { random } = Math;
  const patchedContexts = new WeakSet<Context>();

  const patchContext = (context: Context | undefined): void => {
    if (!context || patchedContexts.has(context)) return;
    runInContext.call(new vm.Script(INSTALLER_SOURCE), context)(random);
    patchedContexts.add(context);
  };
  vm.Script.prototype.runInContext = function (context, options) {
    patchContext(context);
    return runInContext.call(this, context, options);
  };
  vm.Module.prototype.evaluate = function (options) {
    patchContext(this.context);
    return evaluate.call(this, options);
  };
}
