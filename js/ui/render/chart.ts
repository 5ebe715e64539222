// `{labels, datasets: [{label, data}]}` as labelled bars for a bar chart, or else as a table.
// Data of another shape is shown as it is.

import { h, isFields, listOf, textOf } from "../dom.ts";
import { jsonView, tableView } from "./text.ts";

const MAX_BARS = 200;
const COLOURS = 4;

export function chartView(type: unknown, data: unknown): HTMLElement {
  const { labels, datasets } = isFields(data) ? data : {};
  const series = listOf(datasets).filter(isFields);
  const values = series.flatMap(({ data }) => listOf(data));
  const isDrawable = values.length <= MAX_BARS && values.every((value) => typeof value === "number" && value >= 0);
  if (values.length === 0) return jsonView(data);

  const longest = series.reduce((length, { data }) => Math.max(length, listOf(data).length), 0);
  if (type !== "bar" || !isDrawable) {
    const columns = series.map(({ data }) => listOf(data));
    const createRow = (_: unknown, index: number): unknown[] => [
      listOf(labels)[index] ?? index + 1,
      ...columns.map((column) => column[index] ?? ""),
    ];
    const headers = ["", ...series.map(({ label }) => label ?? "")];
    const caption = h("figcaption", {}, h("small", {}, `The data of a chart of the type ${textOf(type)}`));
    return h("figure", {}, tableView({ headers, rows: Array.from({ length: longest }, createRow) }), caption);
  }

  const largest = Math.max(...(values as number[])) || 1;
  const rows = Array.from({ length: longest }, (_, index) => {
    const bars = series.map(({ data }, colour) => {
      const value = listOf(data)[index] as number | undefined;
      const bar = h(`span.bar.series-${colour % COLOURS}`);
      bar.style.width = `${((value ?? 0) / largest) * 85}%`;
      return h("div.row", {}, bar, h("small", {}, value?.toLocaleString()));
    });
    return [h("span", {}, textOf(listOf(labels)[index] ?? index + 1)), h("div", {}, ...bars)];
  });
  const keys = series.map(({ label }, colour) =>
    h("small", {}, h(`span.dot.series-${colour % COLOURS}`), textOf(label)),
  );
  return h("figure", {}, h("div.chart", {}, ...rows.flat()), h("figcaption.row", {}, ...keys));
}
