// The official TypeScript SDK, serving the tool that `plugcell mcp` serves.

import { McpServer } from "@modelcontextprotocol/sdk/server/mcp.js";
import { StdioServerTransport } from "@modelcontextprotocol/sdk/server/stdio.js";
import { z } from "zod";
import plugin from "../plugins/greet.ts";

const server = new McpServer({ name: "greet", version: "1.0.0" });
server.registerTool("greet", { inputSchema: { name: z.string() } }, (input) => ({
  content: [{ type: "text", text: plugin.capabilities.greet(input) }],
}));
await server.connect(new StdioServerTransport());
