// The live charts of a function, or of one version.

import { get, nvcf } from "./api.js";
import { chart } from "./chart.js";
import { h, patch } from "./dom.js";
import { milliseconds, sum } from "./format.js";
import { refresh, repeat } from "./live.js";
import { currentUrlWith, query } from "./router.js";
import { errorState } from "./widgets.js";

const MINUTES = [1, 5, 15];

export const minutes = () => MINUTES.find((it) => `${it}` === query("minutes")) ?? 5;
export const loadStats = (id) => get(nvcf(`/stats/functions/${id}?seconds=${60 * minutes()}`));

/** Combines several versions' stats. Counts are summed; percentiles cannot be, so the highest is used. */
function combineStats(parts) {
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
  return [...byTime].map(([time, parts]) => ({ time, ...combineStats(parts) })).sort((a, b) => a.time - b.time);
}

function timeSpanPicker() {
  const element = h("div.choices", { role: "group", "aria-label": "Time span" });
  function choose(chosen) {
    history.replaceState(null, "", currentUrlWith({ minutes: chosen }));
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
  const [grid, errorCard, stepLabel] = [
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
      const { calls, errors, p50Ms, p95Ms } = combineStats(versions);
      const summary = { ...points.at(-1), calls, errors, p50Ms, p95Ms };
      // The calls chart omits the last interval, which is incomplete and would always look like a drop.
      charts.forEach((view, index) => view.show(index ? points : points.slice(0, -1), summary));
      patch(stepLabel, `Live, in steps of ${stats.stepSeconds} s`);
      [grid.hidden, errorCard.hidden] = [false, true];
    } catch (error) {
      patch(errorCard, errorState(error));
      [grid.hidden, errorCard.hidden] = [true, false];
    }
  });
  return h(
    "section.stack",
    h("div.row.apart", h("div.row", h("h2", "Activity"), stepLabel), timeSpanPicker()),
    errorCard,
    grid,
  );
}
