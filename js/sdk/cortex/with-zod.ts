// `@cortexprism/plugin-sdk` with its `z`.

export { z } from "zod";
export * from "./mod.ts";
