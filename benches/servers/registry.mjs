// A loopback npm registry that serves the packages of one tree that npm has installed.

import { createHash } from "node:crypto";
import { once } from "node:events";
import { existsSync, readFileSync } from "node:fs";
import { createServer } from "node:http";
import { homedir } from "node:os";
import { join } from "node:path";
import process from "node:process";
import { createDirectory, run } from "../support.mjs";

const readJson = (path) => JSON.parse(readFileSync(path, "utf8"));

/** The published tarball from npm's cache, or else one made of the installed files in `directory`. */
async function readTarball(directory, integrity = "") {
  const [algorithm, digest = ""] = integrity.split("-");
  const hex = Buffer.from(digest, "base64").toString("hex");
  const cache = process.env.npm_config_cache ?? join(homedir(), ".npm");
  let path = join(cache, "_cacache/content-v2", algorithm, hex.slice(0, 2), hex.slice(2, 4), hex.slice(4));
  if (!hex || !existsSync(path)) {
    path = join(createDirectory(), "package.tgz");
    await run(["tar", "czf", path, "--exclude=./node_modules", "--transform=s,^\\.,package,", "-C", directory, "."]);
  }
  return readFileSync(path);
}

/** Serves the packages in the `package-lock.json` of `root`. Each has only the versions that are installed there. */
export async function startRegistry(root) {
  const bodies = new Map();
  const server = createServer((request, response) => {
    const body = bodies.get(decodeURIComponent(request.url.slice(1)));
    if (Buffer.isBuffer(body)) return void response.end(body);
    response.writeHead(body ? 200 : 404, { "content-type": "application/json" }).end(JSON.stringify(body ?? {}));
  });
  await once(server.listen(0, "127.0.0.1"), "listening");
  const url = `http://127.0.0.1:${server.address().port}/`;
  for (const [path, { integrity, inBundle }] of Object.entries(readJson(join(root, "package-lock.json")).packages)) {
    const directory = join(root, path);
    if (path === "" || inBundle || !existsSync(join(directory, "package.json"))) continue;
    const manifest = readJson(join(directory, "package.json"));
    const { name, version } = manifest;
    const [tarball, file] = [await readTarball(directory, integrity), `${name}/-/${version}.tgz`];
    const dist = { tarball: url + file, integrity: `sha512-${createHash("sha512").update(tarball).digest("base64")}` };
    const packument = bodies.get(name) ?? { name, "dist-tags": { latest: version }, versions: {} };
    packument.versions[version] = { ...manifest, dist };
    bodies.set(name, packument).set(file, tarball);
  }
  return { url, [Symbol.dispose]: () => server.close().closeAllConnections() };
}
