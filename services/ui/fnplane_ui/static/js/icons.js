import { h } from "./dom.js";

// The icons, as SVG stroke paths on a 24 by 24 grid.
const PATHS = {
  overview: "M4 4h6v8H4zM14 4h6v4h-6zM14 12h6v8h-6zM4 16h6v4H4z",
  functions: "M13 3 5 13.5h6L10.5 21 19 10h-6z",
  play: "M7 4.5v15L19 12z",
  tasks: "m3.5 7 2 2L9 5M3.5 17l2 2L9 15M13 7h8M13 17h8",
  clusters: "M4 4h16v6H4zM4 14h16v6H4zM8 7h.01M8 17h.01",
  keys: "M12 16a4 4 0 1 1-8 0 4 4 0 0 1 8 0zM11 13l9-9M17 7l3 3",
  usage: "M5 20v-7M12 20V4M19 20V9",
  plus: "M12 5v14M5 12h14",
  copy: "M9 9h11v11H9zM15 5V4H4v11h1",
  download: "M12 4v11M7 11l5 5 5-5M5 20h14",
  theme: "M20 14.5A8.5 8.5 0 0 1 9.5 4 8.5 8.5 0 1 0 20 14.5z",
  leave: "M10 4H5v16h5M15 8l4 4-4 4M19 12H9",
  lock: "M5 11h14v9H5zM8 11V8a4 4 0 0 1 8 0v3",
  alert: "M12 4 2.5 20h19zM12 10v4M12 17h.01",
  check: "m5 12.5 4.5 4.5L19 7",
  lines: "M4 6h16M4 12h11M4 18h14",
};

export const icon = (name) =>
  h("svg.icon", { viewBox: "0 0 24 24", "aria-hidden": "true" }, h("path", { d: PATHS[name] }));
