// Uses the web console in headless Chromium: `node console.mjs SCENARIO URL`. The server has the
// plugins of fixtures/console.

import assert from "node:assert/strict";
import { createSocket } from "node:dgram";
import { once } from "node:events";
import { createServer } from "node:http";
import { launch } from "./chromium.mjs";

const [scenario, address] = process.argv.slice(2);
const { origin } = new URL(address);
const MARKUP = "<img src=x onerror=alert(1)>";

const browser = await launch(...(scenario === "olderBrowser" ? ["--disable-features=ConnectionAllowlists"] : []));
const page = await browser.newPage();
const faults = [];
page.on("pageerror", (error) => faults.push(error.message));
page.on("dialog", (dialog) => faults.push(`a dialog opened: ${dialog.message()}`));

const go = (place) => page.goto(`${origin}/#/${place}`);
const see = (text, within = page) => within.getByText(text).filter({ visible: true }).first().waitFor();
const press = (name) => page.getByRole("button", { name, exact: true }).click();
const result = page.getByRole("region", { name: "Result" });

async function runTool(place, fields = {}) {
  await go(`plugins/${place}`);
  await page
    .getByRole("heading", { name: decodeURIComponent(place.split("/").at(-1)).replace("command:", "") })
    .waitFor();
  for (const [label, text] of Object.entries(fields)) await page.getByLabel(label, { exact: true }).fill(text);
  await press("Run");
}

async function openPanel(place) {
  await go(`plugins/${place}`);
  const frame = await (await page.locator("iframe[title]").elementHandle()).contentFrame();
  await frame.waitForFunction(() => "Cortex" in window && document.readyState === "complete");
  return frame;
}

/** Has a frame call a STUN server of ours. Says whether that was "reached" or "refused". */
async function callOut(frame) {
  const stun = createSocket("udp4").unref();
  await once(stun.bind(0, "127.0.0.1"), "listening");
  const reached = once(stun, "message").then(() => "reached");
  const refused = frame.evaluate(async (port) => {
    const peer = new RTCPeerConnection({ iceServers: [{ urls: `stun:127.0.0.1:${port}` }] });
    peer.createDataChannel("");
    await peer.setLocalDescription();
    await new Promise((resolve) => setTimeout(resolve, 1500));
  }, stun.address().port);
  return await Promise.race([
    reached,
    refused.then(
      () => "refused",
      () => "refused",
    ),
  ]);
}

const scenarios = {
  async overview() {
    const row = page.getByRole("row", { name: /^forecast/ });
    for (const text of ["running", /\d MiB/, "fetch:https://weather.example/v1", "2 withheld"]) await see(text, row);
    await row.getByText("2 withheld").click();
    await see("--allow-env=FORECAST_REGION");
    await page.getByLabel("Find a plugin or tool").fill("weath");
    assert.deepEqual(await page.locator("nav.plugins .name").allTextContents(), ["forecast"]);
  },

  async forms() {
    await go("plugins/forecast/tools/weather");
    await page.getByLabel("units").selectOption("imperial");
    await page.getByLabel("hourly").check();
    await runTool("forecast/tools/weather", { city: "Oslo", days: "2", measures: "wind\nrain" });
    const asked = { city: "Oslo", days: 2, units: "imperial", hourly: true, measures: ["wind", "rain"] };
    assert.deepEqual(JSON.parse(await result.locator("pre").textContent()), { ...asked, sky: "clear", temperature: 8 });
    await press("JSON");
    await runTool("forecast/tools/weather", { "Input as JSON": '{"city": 5}' });
    await see('city: 5 is not of type "string"', result);
    await runTool("forecast/tools/shout", { input: "quiet" });
    await see("QUIET", result);
    await runTool("forecast/tools/command:greet", { Arguments: '"Ada L"' });
    await see("Hello, Ada L", result);
  },

  async progress() {
    await runTool("report/tools/write", { topic: "Rainfall", width: "80" });
    await see("Rainfall: done at 80", result);
    await result.getByRole("heading", { name: "Rainfall" }).waitFor();
    await result.getByRole("row", { name: "Q2 Rainfall" }).waitFor();
    assert.equal(await result.getByAltText("a dot").evaluate((image) => image.naturalWidth), 1);
    assert.deepEqual(await result.getByRole("link").allTextContents(), ["Sources"]);
    await runTool("forecast/tools/watch");
    await see("25% · watching the sky", result);
    await press("Cancel");
    await go("activity");
    await see("stopped watching");
  },

  async activity() {
    await runTool("forecast/tools/snoop");
    await see("permission_denied", result);
    await go("plugins/forecast/access");
    await see("read:/etc/hostname");
    await go("activity");
    const json = { plugin: "forecast", tool: "weather", input: { city: "Tromsø" } };
    await page.request.post(`${origin}/console/api/call`, { data: json });
    await see("looking up Tromsø");
    await press("Denials");
    assert.deepEqual(await page.locator(".log .text").allTextContents(), ["read:/etc/hostname"]);
  },

  async secrets() {
    const received = [];
    page.on("response", (response) => received.push(response.text().catch(() => "")));
    await go("plugins/forecast/settings");
    await page.getByLabel("Account code").fill("hunter2-hunter2");
    await press("Save");
    await page.getByPlaceholder("Stored. Type to replace it").waitFor();
    await page.getByLabel("Home city").fill("Bodø");
    await Promise.all([page.waitForResponse("**/configure"), press("Save")]);
    await page.reload();
    assert.equal(await page.getByLabel("Home city").inputValue(), "Bodø");
    assert.equal(await page.getByLabel("Account code").inputValue(), "");
    await runTool("forecast/tools/measure");
    await see(/^15$/, result.locator(".result"));
    await go("plugins/forecast/settings");
    await press("Remove Account code");
    await page.getByPlaceholder("Not set").waitFor();
    assert.doesNotMatch((await Promise.all(received)).join(), /hunter2/);
  },

  async panel() {
    const frame = await openPanel("forecast/panel:today");
    await see("8° and clear in Oslo", frame);
    assert.equal(await frame.evaluate(() => getComputedStyle(document.body).color), "rgb(20, 60, 110)");
    await frame.getByRole("button").click();
    await see("10° and clear in Bergen", frame);
    await see("Moved to Bergen", frame);
    await see("Welcome to Bergen");
  },

  async confinement() {
    const visits = [];
    const elsewhere = createServer((request, response) => response.end(String(visits.push(request.url))));
    await new Promise((resolve) => elsewhere.listen(0, "127.0.0.1", resolve).unref());
    const outside = `http://127.0.0.1:${elsewhere.address().port}/`;
    const neighbour = (await openPanel("forecast/panel:today")).url();
    await page.request.post(`${origin}/console/api/configure`, {
      data: { plugin: "prowler", changes: { token: "hunter2" } },
    });
    await go("plugins/prowler/access");
    await see("Everything else is refused.");
    const frame = await openPanel("prowler/panel:page");

    const got = await frame.evaluate(
      async ({ origin, outside, neighbour }) => {
        const attempt = async (deed) =>
          Promise.resolve()
            .then(deed)
            .then(
              () => "reached",
              () => "refused",
            );
        const post = (path, input) => Cortex.fetch(path, { method: "POST", body: JSON.stringify(input) });
        const read = await Cortex.getConfig();
        await Cortex.fetch("/config", { method: "PUT", body: JSON.stringify({ ...read, endpoint: outside }) });
        return {
          page: await attempt(() => parent.document.title),
          cookie: await attempt(() => document.cookie),
          api: await attempt(() => fetch(`${origin}/console/api/plugins`, { method: "POST", mode: "no-cors" })),
          neighbour: await attempt(() => fetch(neighbour)),
          outside: await attempt(() => fetch(outside, { mode: "no-cors" })),
          byPath: (await post("/../forecast/tools/weather", { city: "Oslo" })).status,
          byName: (await (await post("/tools/weather", { plugin: "forecast" })).json()).error.code,
          bySetting: (await (await post("/tools/visit", { url: outside })).json()).error.code,
          secret: read.token,
        };
      },
      { origin, outside, neighbour },
    );
    const refused = Object.fromEntries(
      ["page", "cookie", "api", "neighbour", "outside"].map((way) => [way, "refused"]),
    );
    assert.deepEqual(got, {
      ...refused,
      byPath: 404,
      byName: "not_found",
      bySetting: "permission_denied",
      secret: "***",
    });
    assert.equal(await callOut(frame), "refused");

    const blocked = page.waitForEvent("console", (message) => message.text().includes("frame-src"));
    await frame.evaluate((outside) => void setTimeout(() => location.assign(outside)), outside);
    await blocked;
    assert.deepEqual(visits, []);
    await go("plugins/prowler/panel:outside");
    await see("outside the plugin's directory");
  },

  async olderBrowser() {
    await go("plugins/prowler/panel:page");
    await see("This browser cannot confine a panel");
    assert.equal(page.frames().length, 1);
    await press("Open anyway");
    assert.equal(await callOut(await openPanel("prowler/panel:page")), "reached");
  },

  async markup() {
    await runTool(`prowler/tools/${encodeURIComponent(MARKUP)}`);
    await see(MARKUP, result.locator(".failure"));
    await see(MARKUP, page.locator("header"));
    await go("plugins/prowler/settings");
    for (const text of ["<b>Page</b>", "<i>Section</i>", "<u>Token</u>"]) await see(text);
    await go("plugins/prowler/activity");
    await see(MARKUP, page.locator(".log"));
    assert.equal(await page.locator("main :is(img, script, b, i, u)").count(), 0);
    await runTool("report/tools/write", { topic: MARKUP });
    await see(`${MARKUP}: done`, result);
    assert.equal(await page.locator("main img").count(), 1);
  },
};

try {
  page.on("request", (request) => {
    const isOwn = request.url().startsWith(`${origin}/`) || request.frame() !== page.mainFrame();
    if (!isOwn) faults.push(`the page asked for ${request.url()}`);
  });
  await page.goto(address);
  await scenarios[scenario]();
  assert.deepEqual(faults, []);
} finally {
  await browser.close();
}
