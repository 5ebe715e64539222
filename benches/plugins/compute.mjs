// Four kinds of work, of a few tenths of a second each. Each gives a checksum.

const work = {
  json() {
    let rows = Array.from({ length: 5000 }, (_, id) => ({ id, name: `row ${id}`, tags: ["a", "b"], score: id / 7 }));
    for (let round = 0; round < 50; round++) rows = JSON.parse(JSON.stringify(rows));
    return rows.length;
  },

  numeric() {
    const n = 400;
    const [a, b, c] = [7, 11, 1].map((period) => Float64Array.from({ length: n * n }, (_, i) => i % period));
    for (let i = 0; i < n; i++) {
      for (let k = 0; k < n; k++) for (let j = 0; j < n; j++) c[i * n + j] += a[i * n + k] * b[k * n + j];
    }
    return c.reduce((sum, cell) => sum + cell);
  },

  // Many functions, each just hot enough to be optimised. The seed keeps V8 from reusing earlier code.
  jit(seed) {
    let sum = 0;
    for (let n = 0; n < 200; n++) {
      const step = new Function("p", `/*${seed}*/ return (p.x * ${n + 3} + Math.max(p.y, ${n})) % 1009`);
      const loop = new Function(
        "step",
        `/*${seed} ${n}*/ let y = 0; for (let x = 0; x < 500; x++) y = step({ x, y }); return y`,
      );
      for (let round = 0; round < 200; round++) sum += loop(step);
    }
    return sum;
  },

  // Trees that live long enough to reach the old generation, and then die.
  collection() {
    const tree = (depth) => (depth === 0 ? null : { left: tree(depth - 1), right: tree(depth - 1) });
    const kept = new Map();
    for (let n = 0; n < 1500; n++) kept.set(n % 200, tree(12));
    return kept.size;
  },
};

export default { capabilities: { run: ({ kind, seed }) => work[kind](seed) } };
