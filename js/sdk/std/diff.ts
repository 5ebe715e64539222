// Shows how two values differ, line by line.

/** Unchanged lines shown on each side of a change. */
const CONTEXT = 3;
/** Beyond this many pairs of lines, the differing parts are shown whole instead of aligned. */
const MAX_PAIRS = 4_000_000;

export function show(value: unknown): string {
  const whole = Number.POSITIVE_INFINITY;
  return Deno.inspect(value, {
    depth: whole,
    iterableLimit: whole,
    strAbbreviateSize: whole,
    sorted: true,
    trailingComma: true,
    compact: false,
    getters: true,
    colors: false,
  });
}

const marked = (mark: string, lines: string[]): string[] => lines.map((line) => `${mark} ${line}`);

/** Keeps a longest common subsequence, and marks the rest. */
function align(a: string[], b: string[]): string[] {
  if (a.length * b.length > MAX_PAIRS) return [...marked("-", a), ...marked("+", b)];
  const width = b.length + 1;
  const table = new Uint32Array((a.length + 1) * width);
  const common = (i: number, j: number): number => table[i * width + j] ?? 0;
  for (let i = a.length - 1; i >= 0; i--) {
    for (let j = b.length - 1; j >= 0; j--) {
      table[i * width + j] = a[i] === b[j] ? common(i + 1, j + 1) + 1 : Math.max(common(i + 1, j), common(i, j + 1));
    }
  }
  const lines: string[] = [];
  for (let i = 0, j = 0; i < a.length || j < b.length;) {
    if (a[i] === b[j]) {
      lines.push(`  ${a[i++]}`);
      j++;
    } else if (j === b.length || (i < a.length && common(i + 1, j) >= common(i, j + 1))) lines.push(`- ${a[i++]}`);
    else lines.push(`+ ${b[j++]}`);
  }
  return lines;
}

function abridge(lines: string[]): string[] {
  const isNear = (index: number): boolean =>
    lines.slice(Math.max(0, index - CONTEXT), index + CONTEXT + 1).some((line) => !line.startsWith(" "));
  return lines.flatMap((line, index) => {
    if (isNear(index)) return [line];
    return index === 0 || isNear(index - 1) ? ["  …"] : [];
  });
}

export function diff(actual: unknown, expected: unknown): string {
  const isProse = [actual, expected].every((value) => typeof value === "string" && value.includes("\n"));
  const [a = [], b = []] = [actual, expected].map((value) => (isProse ? String(value) : show(value)).split("\n"));
  const shorter = Math.min(a.length, b.length);
  let head = 0;
  while (head < shorter && a[head] === b[head]) head++;
  if (head === a.length && head === b.length) return `Both print as:\n\n${a.join("\n")}`;
  let tail = 0;
  while (tail < shorter - head && a.at(-1 - tail) === b.at(-1 - tail)) tail++;
  const lines = [
    ...marked(" ", a.slice(0, head)),
    ...align(a.slice(head, a.length - tail), b.slice(head, b.length - tail)),
    ...marked(" ", a.slice(a.length - tail)),
  ];
  return ["- actual, + expected", "", ...abridge(lines)].join("\n");
}
