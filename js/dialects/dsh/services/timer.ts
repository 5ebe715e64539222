// `ctx.timeout`, `ctx.interval` and their kin, which stop when their plugin does.

import { TimerService } from "@deepseek-ai/cordis-plugin-timer";
import type { Harness } from "../harness.ts";

export function mountTimer({ root }: Harness): void {
  new TimerService(root);
}
