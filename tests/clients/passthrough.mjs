// Uses every feature of fixtures/mcp/features with the official MCP client, and asserts what arrives.
// Its argument is {revision, url or command and args, isPrefixed}. The server's label is "first".

import assert from "node:assert/strict";
import { Client, StreamableHTTPClientTransport } from "@modelcontextprotocol/client";
import { StdioClientTransport } from "@modelcontextprotocol/client/stdio";

const { revision, url, command, args, isPrefixed } = JSON.parse(process.argv[2]);
const isStateless = revision === "2026-07-28";
const publish = (name) => (isPrefixed ? `features__${name.replace(".", "_")}` : name);

const client = new Client(
  { name: "tests", version: "1.0.0" },
  {
    capabilities: { roots: {}, sampling: {}, elicitation: {} },
    versionNegotiation: { mode: isStateless ? { pin: revision } : "legacy" },
  },
);
const roots = { roots: [{ uri: "file:///nonexistent", name: "root" }] };
const sample = { role: "assistant", model: "test", content: { type: "text", text: "sampled" } };
const elicited = { action: "accept", content: { name: "Ada" } };
client.setRequestHandler("roots/list", () => roots);
client.setRequestHandler("sampling/createMessage", () => sample);
client.setRequestHandler("elicitation/create", () => elicited);

const notifications = [];
for (const method of ["message", "resources/updated", "tools/list_changed"]) {
  client.setNotificationHandler(`notifications/${method}`, ({ params }) => void notifications.push({ method, params }));
}

async function waitUntil(description, check) {
  for (const deadline = Date.now() + 20_000; Date.now() < deadline; await new Promise((wake) => setTimeout(wake, 20))) {
    const result = await check();
    if (result) return result;
  }
  assert.fail(`timed out waiting for ${description}`);
}

const findNotification = (method) => notifications.find((notification) => notification.method === method);
const callTool = (name, input = {}, options = {}, _meta = undefined) =>
  client.callTool({ name: publish(name), arguments: input, _meta }, options);
const callJson = async (...parameters) => JSON.parse((await callTool(...parameters)).content[0].text);

await client.connect(
  url ? new StreamableHTTPClientTransport(new URL(url)) : new StdioClientTransport({ command, args, env: process.env }),
);
assert.equal(client.getNegotiatedProtocolVersion(), revision);
assert.equal(client.getServerVersion().name, isPrefixed ? "plugcell" : "features-server");
assert.match(client.getInstructions(), /Instructions of first\./);

const { tools } = await client.listTools();
assert.equal(tools.find(({ name }) => name === publish("get.state")).title, "GET.STATE");
const state = await callJson("get.state", {}, {}, { "example.com/trace": "abc" });
assert.deepEqual([state.args, state.meta["example.com/trace"]], [["first"], "abc"]);
assert.ok(state.clientCapabilities.sampling);
if (!url) assert.deepEqual(state.initialRoots, roots);
assert.deepEqual((await callTool("blocks")).structuredContent, { label: "first" });
assert.equal((await callTool("fail")).isError, true);
await assert.rejects(callTool("reject"), { code: -32050, data: { reason: 1 } });

const requestedSchema = { type: "object", properties: { name: { type: "string" } } };
const requests = [
  { method: "roots/list" },
  { method: "sampling/createMessage", params: { messages: [{ role: "user", content: sample.content }], maxTokens: 5 } },
  { method: "elicitation/create", params: { message: "Your name?", requestedSchema } },
];
assert.deepEqual(await callJson("ask", { requests }), [roots, sample, elicited]);

const greeting = await client.getPrompt({ name: publish("greet"), arguments: { who: "Ada" } });
assert.equal(greeting.messages[0].content.text, "greet Ada from first");
const argument = { name: "who", value: "A" };
for (const [ref, expected] of [
  [{ type: "ref/prompt", name: publish("greet") }, "greet"],
  [{ type: "ref/resource", uri: "note://first/{id}" }, "note://first/{id}"],
]) {
  assert.deepEqual((await client.complete({ ref, argument })).completion.values, [expected, "A", "first"]);
}
assert.equal((await client.listResources()).resources[0].uri, "note://shared");
assert.equal((await client.listResourceTemplates()).resourceTemplates[0].uriTemplate, "note://first/{id}");
assert.equal((await client.readResource({ uri: "note://first/7" })).contents[0].text, "read by first");

if (!isStateless) await client.setLoggingLevel("info");
const logMeta = isStateless ? { "io.modelcontextprotocol/logLevel": "info" } : undefined;
await callTool("report", {}, {}, logMeta);
const { params: log } = await waitUntil("a log message", () => findNotification("message"));
assert.deepEqual([log.level, log.logger, log.data], ["warning", "features", { label: "first" }]);

const controller = new AbortController();
await assert.rejects(callTool("hang", {}, { signal: controller.signal, onprogress: () => controller.abort() }));
await waitUntil("the cancellation", async () => (await callJson("get.state")).cancelledIds.length === 1);

const uri = "note://shared";
const subscription = isStateless
  ? await client.listen({ toolsListChanged: true, resourceSubscriptions: [uri] })
  : await client.subscribeResource({ uri });
const update = await waitUntil(
  "an update",
  async () => (await callTool("update")) && findNotification("resources/updated"),
);
assert.equal(update.params.uri, uri);
await callTool("grow");
await waitUntil("a list change", () => findNotification("tools/list_changed"));
assert.equal(await callJson("added"), "added");
await (isStateless ? subscription.close() : client.unsubscribeResource({ uri }));
await waitUntil("the unsubscription", async () => (await callJson("get.state")).subscriptions.length === 0);
await client.close();
