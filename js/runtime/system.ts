// What `process` reports about the machine, where confinement hides Deno's source for it.

import { op_cell_get_libc_version } from "node:plugcell";
import process from "node:process";

/** V8 counts array buffers together with the other memory outside its heap, which is little. */
export const memoryUsage = Object.assign(
  function memoryUsage(): NodeJS.MemoryUsage {
    const usage = Deno.memoryUsage();
    return { ...usage, arrayBuffers: usage.external };
  },
  { rss: (): number => Deno.memoryUsage().rss },
);

/** Addon loaders choose a binary by the report's glibc version, which Deno hard-codes. */
function patchReport(): void {
  const { report } = process;
  const { getReport } = report;
  report.getReport = (error) => {
    const result = getReport(error) as { header: object };
    const header = { ...result.header, glibcVersionRuntime: op_cell_get_libc_version(), osRelease: Deno.osRelease() };
    return { ...result, header, sharedObjects: [] };
  };
}

export function patchSystemInformation(): void {
  process.memoryUsage = memoryUsage;
  patchReport();
}
