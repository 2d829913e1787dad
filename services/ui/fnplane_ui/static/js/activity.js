// The live charts of a function, or of one version.

import { get, nvcf } from "./api.js";
import { chart } from "./chart.js";
import { h, patch } from "./dom.js";
import { milliseconds, sum } from "./format.js";
import { refresh, repeat } from "./live.js";
import { here, query } from "./router.js";
import { failure } from "./widgets.js";

const MINUTES = [1, 5, 15];

export const minutes = () => MINUTES.find((it) => `${it}` === query("minutes")) ?? 5;
export const loadStats = (id) => get(nvcf(`/stats/functions/${id}?seconds=${60 * minutes()}`));

/** Percentiles do not add up, so of several versions the slowest is shown. */
function together(parts) {
  const slowest = (field) =>
    parts
      .map((it) => it[field])
      .filter((it) => it != null)
      .sort((a, b) => b - a)[0];
  const sums = ["calls", "errors", "queued", "inFlight", "instances"].map((field) => [field, sum(parts, field)]);
  return { ...Object.fromEntries(sums), p50Ms: slowest("p50Ms"), p95Ms: slowest("p95Ms") };
}

function pointsOf(versions) {
  const byTime = Map.groupBy(
    versions.flatMap((it) => it.points),
    (point) => Date.parse(point.time),
  );
  return [...byTime].map(([time, parts]) => ({ time, ...together(parts) })).sort((a, b) => a.time - b.time);
}

function spanChoice() {
  const element = h("div.choices", { role: "group", "aria-label": "Time span" });
  function choose(chosen) {
    history.replaceState(null, "", here({ minutes: chosen }));
    draw();
    refresh();
  }
  const option = (it) => h("button", { "aria-pressed": `${it === minutes()}`, onclick: () => choose(it) }, `${it} min`);
  const draw = () => patch(element, MINUTES.map(option));
  draw();
  return element;
}

export function activity(signal, id, versionId) {
  const series = (name, field, tone) => ({ name, field, tone });
  const charts = [
    chart("Calls", [series("Calls", "calls", "accent"), series("Errors", "errors", "bad")]),
    chart("Latency", [series("p50", "p50Ms", "accent"), series("p95", "p95Ms", "warn")], { format: milliseconds }),
    chart("Queue", [series("Waiting", "queued", "warn"), series("Running", "inFlight", "info")]),
    chart("Instances", [series("Ready", "instances", "good")], { shape: "steps" }),
  ];
  const [grid, trouble, step] = [
    h(
      "div.columns",
      charts.map((it) => it.element),
    ),
    h("div.card", { hidden: true }),
    h("small"),
  ];
  repeat(signal, 2, async () => {
    try {
      const stats = await loadStats(id);
      const versions = stats.versions.filter((it) => !versionId || it.functionVersionId === versionId);
      const points = pointsOf(versions);
      const { calls, errors, p50Ms, p95Ms } = together(versions);
      const resting = { ...points.at(-1), calls, errors, p50Ms, p95Ms };
      // The last step is under way, so its count of calls would always seem to fall.
      charts.forEach((each, index) => each.show(index ? points : points.slice(0, -1), resting));
      patch(step, `Live, in steps of ${stats.stepSeconds} s`);
      [grid.hidden, trouble.hidden] = [false, true];
    } catch (error) {
      patch(trouble, failure(error));
      [grid.hidden, trouble.hidden] = [true, false];
    }
  });
  return h("section.stack", h("div.row.apart", h("div.row", h("h2", "Activity"), step), spanChoice()), trouble, grid);
}
