// Shows the latest log lines of a function version or a task.

import { getLines } from "./api.js";
import { h, keepScrolledToEnd, patch } from "./dom.js";
import { clock } from "./format.js";
import { repeat } from "./live.js";
import { card, code, emptyState, errorState, instanceName } from "./widgets.js";

const TAIL = 500;
const TERMINAL_CODES = /\x1b\[[0-?]*[ -/]*[@-~]/g;

/**
 * Returns a log card that polls. A stream for each tab would use up the browser's six connections and delay restarts.
 */
export function logs(signal, path) {
  let [lines, error] = [null, null];
  const filter = h("input", {
    type: "search",
    placeholder: "Filter lines",
    "aria-label": "Filter lines",
    oninput: draw,
  });
  const output = h("pre.output", {
    tabindex: 0,
    role: "log",
    "aria-live": "off",
    "aria-label": "Log lines",
    hidden: true,
  });
  const placeholder = h("div", h("p.loading", "Loading…"));

  function draw() {
    const shown = (lines ?? []).filter((it) => it.line.toLowerCase().includes(filter.value.toLowerCase()));
    output.hidden = !shown.length;
    keepScrolledToEnd(output, () => patch(output, shown.map(row)));
    if (error) patch(placeholder, errorState(error));
    else if (lines?.length === 0)
      patch(placeholder, emptyState("lines", "No lines yet", "What an instance prints appears here as it runs."));
    else if (lines)
      patch(
        placeholder,
        output.hidden && emptyState("lines", "No line matches", `The filter looks at the latest ${TAIL}.`),
      );
  }

  repeat(signal, 2, async () => {
    try {
      [lines, error] = [await getLines(`${path}?tail=${TAIL}`), null];
    } catch (requestError) {
      error = requestError;
    }
    if (getSelection().isCollapsed || !output.contains(getSelection().anchorNode)) draw();
  });
  return card("Logs", [output, placeholder], filter);
}

const row = ({ time, instanceId, source, line }) =>
  h(
    "span",
    h("time", { datetime: time }, clock(time)),
    instanceName(instanceId),
    code(source),
    line.replace(TERMINAL_CODES, ""),
  );
