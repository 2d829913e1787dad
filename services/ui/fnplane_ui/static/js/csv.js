// Tables for a spreadsheet.

import { h } from "./dom.js";

/** A spreadsheet runs text that begins like a formula, unless an apostrophe comes first. */
function cell(value) {
  if (typeof value === "number") return value;
  const text = (value ?? "").replace(/^(?=\s*[=+\-@＝＋－＠]|[\t\r\n])/, "'");
  return `"${text.replaceAll('"', '""')}"`;
}

export const csv = (rows) => rows.map((row) => `${row.map(cell).join(",")}\r\n`).join("");

export function saveCsv(name, rows) {
  const href = URL.createObjectURL(new Blob([csv(rows)], { type: "text/csv" }));
  h("a", { href, download: name }).click();
  URL.revokeObjectURL(href);
}
