export { PlugcellError } from "./connection.ts";
export { Host, Plugin } from "./host.ts";
export { findProgram } from "./program.ts";
export type * from "./types.ts";
