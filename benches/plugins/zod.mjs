import { z } from "zod";

const Name = z.string().min(1).max(99);

export default { capabilities: { run: (name) => `Hello, ${Name.parse(name)}` } };
