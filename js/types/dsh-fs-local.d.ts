// Installing this package for its types would bring a native addon that only Windows uses.

declare module "@deepseek-ai/dsh-fs-local" {
  export class LocalFileSystem {
    static Config(given: { cwd: string }): object;
    constructor(ctx: import("@deepseek-ai/cordis").Context, config: object);
  }
}
