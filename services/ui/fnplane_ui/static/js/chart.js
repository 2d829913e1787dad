// A time-series chart. The pointer or the arrow keys select a point, whose values the legend then shows.

import { h, patch } from "./dom.js";
import { clock, compact } from "./format.js";

/**
 * Creates a chart. Each series has a `name`, a `tone` and the `field` of a point to draw; a null value leaves a gap.
 * The `shape` is "line", "steps" or "bars".
 * `show` takes the points, each with a `time`, and the values by field that the legend shows when none is selected.
 */
export function chart(title, series, { format = compact, label = clock, shape = "line" } = {}) {
  let [points, summary, selected] = [[], {}, null];
  const [legend, values, times] = [h("div.legend"), h("div.values"), h("div.times")];
  const plot = h("div.plot", {
    tabindex: 0,
    role: "img",
    onpointermove: ({ clientX }) =>
      selectPoint(((clientX - plot.getBoundingClientRect().left) / plot.clientWidth) * (points.length - 1)),
    onkeydown: ({ key }) =>
      /^Arrow(Left|Right)$/.test(key) && selectPoint((selected ?? points.length) + (key === "ArrowLeft" ? -1 : 1)),
    onpointerleave: () => selectPoint(null),
    onblur: () => selectPoint(null),
  });

  function selectPoint(index) {
    selected = index === null ? null : Math.max(0, Math.min(points.length - 1, Math.round(index)));
    draw();
  }

  function draw() {
    const top = roundUp(Math.max(2, ...points.flatMap((point) => series.map(({ field }) => point[field] ?? 0))));
    const x = (index) => (100 * index) / Math.max(1, points.length - 1);
    const position = (value, index) => (value == null ? null : [x(index), 100 - (100 * value) / top]);
    const positionsOf = (field) => points.map((point, index) => position(point[field], index));
    const lines = series.map(({ field, tone }, index) =>
      shape === "bars"
        ? bars(positionsOf(field), tone)
        : line(positionsOf(field), tone, shape === "steps", index === 0),
    );
    const selectedPoint = points[selected];
    patch(
      plot,
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        lines.reverse(),
        selectedPoint && h("path.cursor", { d: `M${x(selected)} 0V100` }),
      ),
    );
    const entries = series.map((it) => ({ ...it, value: format((selectedPoint ?? summary)[it.field]) }));
    patch(
      legend,
      selectedPoint && label(selectedPoint.time),
      entries.map((it) => h(`span.${it.tone}`, `${it.name} `, h("strong", it.value))),
    );
    plot.ariaLabel = `${title}: ${entries.map((it) => `${it.name} ${it.value}`).join(", ")}`;
    patch(
      values,
      [format(top), format(top / 2), "0"].map((text) => h("span", text)),
    );
    patch(
      times,
      [0, points.length >> 1, -1].map((index) => points.at(index) && h("span", label(points.at(index).time))),
    );
  }

  draw();
  return {
    element: h("figure.card.chart", h("figcaption", h("h3", title), legend), h("div.axes", values, plot, times)),
    show(...args) {
      [points, summary] = args;
      draw();
    },
  };
}

/** Rounds up to a round number whose half is also round, for the axis labels. */
function roundUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((times) => times * unit >= value);
}

function bars(positions, tone) {
  const half = Math.min(2, 35 / positions.length);
  return h(`path.bars.${tone}`, { d: positions.map(([x, y]) => `M${x - half} 100V${y}h${2 * half}V100Z`).join("") });
}

function line(positions, tone, stepped, filled) {
  const runs = [[]];
  for (const position of positions) position ? runs.at(-1).push(position) : runs.push([]);
  const pathThrough = (run) =>
    run.map(([x, y], index) => (!index ? `M${x} ${y}` : stepped ? `H${x}V${y}` : `L${x} ${y}`)).join("");
  const long = runs.filter((run) => run.length > 1);
  return [
    filled && h(`path.area.${tone}`, { d: long.map((run) => `${pathThrough(run)}V100H${run[0][0]}Z`).join("") }),
    h(`path.line.${tone}`, { d: long.map(pathThrough).join("") }),
    h(`path.dots.${tone}`, { d: runs.map((run) => (run.length === 1 ? `${pathThrough(run)}h0` : "")).join("") }),
  ];
}
