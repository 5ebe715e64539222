// Runs the chosen rows, and prints each as it ends. Start it with benches/run.

import { availableParallelism, cpus, release } from "node:os";
import process from "node:process";
import { parseArgs } from "node:util";
import { rows as pluginRows } from "./rows.mjs";
import { measureServers } from "./servers/mod.mjs";
import { run, spell } from "./support.mjs";
import { features, interfaces, timeFeature } from "./wide.mjs";

const rows = { ...pluginRows, servers: measureServers };

const print = (...cells) => console.log(`| ${cells.join(" | ")} |`);

function printLine({ what, unit, ours, peer, theirs, atMost, atLeast, under }) {
  const ratio = ours / theirs;
  const targets = [
    [atMost, `≤ ${atMost} ×`, ratio <= atMost],
    [atLeast, `≥ ${atLeast} ×`, ratio >= atLeast],
    [under, `< ${under} ${unit}`, ours < under],
  ];
  const [, target = "", isMet] = targets.find(([bound]) => bound !== undefined) ?? [];
  const against = peer ? [peer, `${spell(theirs)} ${unit}`, `${ratio.toFixed(2)} ×`] : ["", "", ""];
  print(what, `${spell(ours)} ${unit}`, ...against, target, target && (isMet ? "yes" : "**no**"));
}

/** A row that fails says why, and does not stop the rest. */
async function printTable(headings, names, printRow) {
  if (names.length === 0) return;
  console.log();
  print(...headings);
  print(...headings.map(() => "---"));
  for (const name of names) {
    await printRow(name).catch((error) => {
      print(name, "failed");
      console.error(error);
      process.exitCode = 1;
    });
  }
}

function refuse(message) {
  console.error(
    `error: ${message}\nusage: benches/run [--corpus DIRECTORY] [--servers DIRECTORY] [ROW...]\nrows: ${known.join(" ")}`,
  );
  process.exit(2);
}

function readArguments() {
  try {
    return parseArgs({ options: { corpus: { type: "string" }, servers: { type: "string" } }, allowPositionals: true });
  } catch (error) {
    refuse(error.message);
  }
}

const known = [...Object.keys(rows), "wide", ...Object.keys(features).map((name) => `wide:${name}`)];
const { values, positionals } = readArguments();
for (const name of positionals) if (!known.includes(name)) refuse(`there is no row "${name}"`);
const isChosen = (...names) => positionals.length === 0 || names.some((name) => positionals.includes(name));

const deno = (await run(["deno", "-V"])).trim();
console.log(
  `${availableParallelism()} cores of ${cpus()[0].model}, Linux ${release()}, Node ${process.version}, ${deno}`,
);

await printTable(
  ["Measure", "plugcell", "Peer", "Peer's", "Ratio", "Target", "Met"],
  Object.keys(rows).filter((name) => isChosen(name)),
  async (name) => {
    const option = name === "servers" ? "servers" : "corpus";
    if (rows[name].length > 0 && !values[option]) return print(name, `needs \`--${option}\``);
    for (const line of [await rows[name](values[option])].flat(2)) printLine(line);
  },
);

await printTable(
  ["Feature, in ms", ...Object.keys(interfaces)],
  Object.keys(features).filter((name) => isChosen("wide", `wide:${name}`)),
  async (name) => {
    for (const [label, figures] of await timeFeature(name))
      print(label, ...figures.map((ms) => (ms ? spell(ms) : "–")));
  },
);
