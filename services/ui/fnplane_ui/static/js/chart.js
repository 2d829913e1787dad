// A chart. The pointer or the arrow keys pick a moment, whose values the legend then gives.

import { h, patch } from "./dom.js";
import { clock, compact } from "./format.js";

/**
 * Each series has a `name`, a `tone`, and the `field` of a point that it draws; a null there leaves a gap.
 * The `shape` is "line", "steps" or "bars".
 * `show` takes the points, each with a `time`, and by field what the legend says while no moment is picked.
 */
export function chart(title, series, { format = compact, label = clock, shape = "line" } = {}) {
  let [points, resting, picked] = [[], {}, null];
  const [legend, values, times] = [h("div.legend"), h("div.values"), h("div.times")];
  const plot = h("div.plot", {
    tabindex: 0,
    role: "img",
    onpointermove: ({ clientX }) =>
      pick(((clientX - plot.getBoundingClientRect().left) / plot.clientWidth) * (points.length - 1)),
    onkeydown: ({ key }) =>
      /^Arrow(Left|Right)$/.test(key) && pick((picked ?? points.length) + (key === "ArrowLeft" ? -1 : 1)),
    onpointerleave: () => pick(null),
    onblur: () => pick(null),
  });

  function pick(index) {
    picked = index === null ? null : Math.max(0, Math.min(points.length - 1, Math.round(index)));
    draw();
  }

  function draw() {
    const top = roundedUp(Math.max(2, ...points.flatMap((point) => series.map(({ field }) => point[field] ?? 0))));
    const x = (index) => (100 * index) / Math.max(1, points.length - 1);
    const place = (value, index) => (value == null ? null : [x(index), 100 - (100 * value) / top]);
    const placesOf = (field) => points.map((point, index) => place(point[field], index));
    const lines = series.map(({ field, tone }, index) =>
      shape === "bars" ? bars(placesOf(field), tone) : line(placesOf(field), tone, shape === "steps", index === 0),
    );
    const moment = points[picked];
    patch(
      plot,
      h(
        "svg",
        { viewBox: "0 0 100 100", preserveAspectRatio: "none" },
        h("path.grid", { d: "M0 0H100M0 50H100M0 100H100" }),
        lines.reverse(),
        moment && h("path.cursor", { d: `M${x(picked)} 0V100` }),
      ),
    );
    const said = series.map((it) => ({ ...it, value: format((moment ?? resting)[it.field]) }));
    patch(
      legend,
      moment && label(moment.time),
      said.map((it) => h(`span.${it.tone}`, `${it.name} `, h("strong", it.value))),
    );
    plot.ariaLabel = `${title}: ${said.map((it) => `${it.name} ${it.value}`).join(", ")}`;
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
    show(...given) {
      [points, resting] = given;
      draw();
    },
  };
}

/** To a number whose half is round too. */
function roundedUp(value) {
  const unit = 10 ** Math.floor(Math.log10(value));
  return unit * [1, 2, 4, 6, 8, 10].find((times) => times * unit >= value);
}

function bars(places, tone) {
  const half = Math.min(2, 35 / places.length);
  return h(`path.bars.${tone}`, { d: places.map(([x, y]) => `M${x - half} 100V${y}h${2 * half}V100Z`).join("") });
}

function line(places, tone, stepped, filled) {
  const runs = [[]];
  for (const place of places) place ? runs.at(-1).push(place) : runs.push([]);
  const through = (run) =>
    run.map(([x, y], index) => (!index ? `M${x} ${y}` : stepped ? `H${x}V${y}` : `L${x} ${y}`)).join("");
  const long = runs.filter((run) => run.length > 1);
  return [
    filled && h(`path.area.${tone}`, { d: long.map((run) => `${through(run)}V100H${run[0][0]}Z`).join("") }),
    h(`path.line.${tone}`, { d: long.map(through).join("") }),
    h(`path.dots.${tone}`, { d: runs.map((run) => (run.length === 1 ? `${through(run)}h0` : "")).join("") }),
  ];
}
