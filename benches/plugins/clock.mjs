import fs from "node:fs";

// When the new cell set its clock, and when this line ran, in milliseconds since 1970.
const times = [performance.timeOrigin, performance.timeOrigin + performance.now()];

export default { capabilities: { run: () => fs.existsSync && times } };
