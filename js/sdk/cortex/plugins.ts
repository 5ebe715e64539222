// `cortex/plugins`: all types, but for this.

export { globalEventBus } from "../../dialects/cortex/events.ts";
