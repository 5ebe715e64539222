// Lists and calls tools with the official MCP client, and prints what it got as JSON.
// Its argument is {revision, url or command and args, root?, calls: [{name, arguments}]}.

import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { revision, url, command, args, root, calls } = JSON.parse(process.argv[2]);

const client = new Client(
  { name: "tests", version: "1.0.0" },
  {
    capabilities: root ? { roots: {} } : {},
    versionNegotiation: { mode: revision === "2026-07-28" ? { pin: revision } : "legacy" },
  },
);
if (root) client.setRequestHandler("roots/list", () => ({ roots: [{ uri: root }] }));
await client.connect(
  url ? new StreamableHTTPClientTransport(new URL(url)) : new StdioClientTransport({ command, args, env: process.env }),
);

const { tools } = await client.listTools();
const results = [];
for (const call of calls) results.push(await client.callTool(call));
console.log(JSON.stringify({ revision: client.getNegotiatedProtocolVersion(), tools, results }));
await client.close();
