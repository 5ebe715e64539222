// Installs the packaged extension in code-server, which is VS Code in a browser, and uses it.

import { execFileSync, spawn } from "node:child_process";
import { once } from "node:events";
import { mkdirSync, mkdtempSync, readdirSync, rmSync, writeFileSync } from "node:fs";
import { tmpdir } from "node:os";
import { join, resolve } from "node:path";
import { launch } from "./chromium.mjs";

const root = resolve(import.meta.dirname, "../..");
const scratch = mkdtempSync(join(tmpdir(), "plugcell-vscode-"));
const env = { ...process.env, XDG_CONFIG_HOME: scratch, XDG_DATA_HOME: scratch, PLUGCELL_HOME: `${scratch}/store` };
const user = {
  settings: {
    "plugcell.plugins": [`${root}/fixtures/console/forecast`],
    "chat.disableAIFeatures": true,
    "workbench.startupEditor": "none",
  },
  keybindings: [{ key: "f7", command: "plugcell.forecast.weather", args: { city: "Bergen" } }],
};
for (const folder of ["work", "code-server/User"]) mkdirSync(`${scratch}/${folder}`, { recursive: true });
for (const [name, json] of Object.entries(user))
  writeFileSync(`${scratch}/code-server/User/${name}.json`, JSON.stringify(json));
const vsix = readdirSync(`${root}/clients/vscode`).find((name) => name.endsWith(".vsix"));
env.EXTENSIONS_GALLERY = "{}";
execFileSync("code-server", ["--install-extension", `${root}/clients/vscode/${vsix}`], { env });

const off = ["telemetry", "update-check", "workspace-trust"].map((feature) => `--disable-${feature}`);
const options = { env, detached: true, stdio: ["ignore", "pipe", "inherit"] };
const server = spawn("code-server", ["--auth=none", "--bind-addr=127.0.0.1:0", ...off], options);
const address = await new Promise((resolve) => {
  server.stdout.on("data", (text) =>
    String(text)
      .match(/http:\/\/127\.0\.0\.1:\d+/)
      ?.forEach(resolve),
  );
});
const browser = await launch();
try {
  const page = await browser.newPage();
  const result = page.frameLocator("iframe.webview").frameLocator("#active-frame");
  const choose = async (words, shown) => {
    await page.keyboard.type(words);
    await page.locator(".quick-input-list .focused").getByText(shown).first().waitFor();
    await page.keyboard.press("Enter");
  };
  await page.goto(`${address}/?folder=${scratch}/work`);
  await page.getByText("read the environment variable FORECAST_REGION").first().waitFor({ timeout: 90_000 });
  await page.getByRole("button", { name: "Allow", exact: true }).click();

  await page.keyboard.press("F1");
  await choose("plugcell: Run Tool", "Run Tool");
  await page.getByPlaceholder("Choose a tool").waitFor();
  await choose("shout", "shout");
  await page.getByText("shout: input").waitFor();
  await page.keyboard.type("<b>hello</b>\n");
  await result.getByText("<B>HELLO</B>").waitFor();

  await page.locator(".statusbar").click();
  await page.keyboard.press("F7");
  await result.getByText('"temperature": 10').waitFor();
  console.log("ok");
} finally {
  await browser.close();
  process.kill(-server.pid);
  await once(server, "exit");
  rmSync(scratch, { recursive: true, maxRetries: 5 });
}
