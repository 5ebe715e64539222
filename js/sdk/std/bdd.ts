// `std/testing/bdd`: a suite is a `Deno.test`, and what it holds are its steps.

import { isObject } from "../../runtime/values.ts";

type Body = (this: object, context: Deno.TestContext) => unknown;
const HOOKS = ["beforeAll", "beforeEach", "afterEach", "afterAll"] as const;
type Hooks = Record<(typeof HOOKS)[number], Body[]>;

interface Member extends Partial<Record<keyof Hooks, Body | Body[]>> {
  name: string;
  fn?: Body;
  ignore?: boolean;
  only?: boolean;
  suite?: Suite;
}

class Suite {
  readonly members: (Member & { own?: Suite })[] = [];
  readonly hooks: Hooks = { beforeAll: [], beforeEach: [], afterEach: [], afterAll: [] };

  async #around(kind: "All" | "Each", self: object, t: Deno.TestContext, work: () => unknown): Promise<void> {
    for (const hook of this.hooks[`before${kind}`]) await hook.call(self, t);
    try {
      await work();
    } finally {
      for (const hook of this.hooks[`after${kind}`]) await hook.call(self, t);
    }
  }

  async run(t: Deno.TestContext, self: object, outer: Suite[]): Promise<void> {
    const chain = [...outer, this];
    const isFocused = this.members.some((member) => member.only);
    const runTest = (fn: Body | undefined, own: object, step: Deno.TestContext, depth = 0): unknown => {
      const suite = chain[depth];
      return suite ? suite.#around("Each", own, step, () => runTest(fn, own, step, depth + 1)) : fn?.call(own, step);
    };
    await this.#around("All", self, t, async () => {
      for (const { name, ignore, fn, own } of this.members.filter((member) => member.only || !isFocused)) {
        const run = async (step: Deno.TestContext): Promise<void> =>
          void (await (own ? own.run(step, { ...self }, chain) : runTest(fn, { ...self }, step)));
        await t.step({ name, ignore, fn: run });
      }
    });
  }
}

let describing: Suite | undefined;

function memberOf(args: unknown[], overrides: Partial<Member>): Member {
  const options: Partial<Member> = args.find((arg) => isObject(arg) && !(arg instanceof Suite)) ?? {};
  const fn = (args.find((arg) => typeof arg === "function") as Body | undefined) ?? options.fn;
  const name = args.find((arg) => typeof arg === "string") ?? options.name ?? fn?.name ?? "";
  const suite = args.find((arg) => arg instanceof Suite) ?? options.suite ?? describing;
  return { ...options, ...overrides, name, fn, suite };
}

function add(member: Member, own?: Suite): void {
  const { name, suite, ignore, fn } = member;
  const only = member.only || own?.members.some((inner) => inner.only);
  if (suite === undefined) {
    const run = async (t: Deno.TestContext): Promise<void> => void (await (own ? own.run(t, {}, []) : fn?.call({}, t)));
    Deno.test({ name, ignore, only, fn: run });
  } else {
    suite.members.push({ ...member, own, only });
  }
}

function addSuite(member: Member): Suite {
  const own = new Suite();
  for (const name of HOOKS) own.hooks[name].push(...[member[name] ?? []].flat());
  const outer = describing;
  describing = own;
  try {
    (member.fn as (() => unknown) | undefined)?.();
  } finally {
    describing = outer;
  }
  add(member, own);
  return own;
}

function withVariants<T>(register: (member: Member) => T) {
  const variant =
    (overrides: Partial<Member>) =>
    (...args: unknown[]): T =>
      register(memberOf(args, overrides));
  const ignore = variant({ ignore: true });
  return Object.assign(variant({}), { only: variant({ only: true }), ignore, skip: ignore });
}

/** Outside a suite, a hook is the whole file's. */
function hook(name: keyof Hooks): (body: Body) => void {
  return (body) => (describing ? void describing.hooks[name].push(body) : Deno.test[name](body as () => void));
}

export const describe = withVariants(addSuite);
export const it = withVariants((member) => add(member));
export const beforeAll = hook("beforeAll");
export const beforeEach = hook("beforeEach");
export const afterEach = hook("afterEach");
export const afterAll = hook("afterAll");
export { afterAll as after, beforeAll as before, it as test };
