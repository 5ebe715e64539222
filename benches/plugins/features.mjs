// One tool for each feature in the wide table, and for the `subprocess` row. Each throws unless the work was done.

function expect(actual, expected) {
  if (actual !== expected) throw new Error(`expected ${expected}, and got ${actual}`);
  return actual;
}

export default {
  capabilities: {
    echo: (input) => input,

    async state({ writes, writerCount = 1, prefix = "" }, { state }) {
      const note = prefix.padEnd(200, "x");
      const write = async (_, first) => {
        for (let n = first; n < writes; n += writerCount) await state.set(`key ${n}`, { n, note });
      };
      await Promise.all(Array.from({ length: writerCount }, write));
      return expect((await state.get(`key ${writes - 1}`)).n, writes - 1);
    },

    search: async ({ text }, { memory }) => expect((await memory.search(text, { limit: 10 })).length, 10),

    fetch: async ({ url, size }) => expect((await (await fetch(url)).text()).length, size),

    async files({ count }, { sandbox }) {
      for (let n = 0; n < count; n++) {
        await sandbox.writeFile(`${n}.txt`, "x".repeat(10_000));
        expect((await sandbox.readFile(`${n}.txt`)).length, 10_000);
      }
      return count;
    },

    /** Returns the milliseconds from the spawn to the exit. */
    async subprocess({ command: [program, ...args], expectedOutput }) {
      const start = performance.now();
      const { code, stdout, stderr } = await new Deno.Command(program, { args }).output();
      const elapsedMs = performance.now() - start;
      const [output, errors] = [stdout, stderr].map((bytes) => new TextDecoder().decode(bytes));
      if (code === 0 && output.includes(expectedOutput)) return elapsedMs;
      throw new Error(`${program} exited with ${code}, and was expected to print "${expectedOutput}": ${errors}`);
    },
  },
};
