// Exports tables as CSV.

import { h } from "./dom.js";

/** Quotes a value. Text that starts like a formula gets an apostrophe, so that a spreadsheet does not run it. */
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
