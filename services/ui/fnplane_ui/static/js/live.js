// Parts of a page that keep themselves up to date.

import { h, patch } from "./dom.js";
import { failure, notice } from "./widgets.js";

const sleepers = new Set();

/** Have every part load again now, as after a change. */
export const refresh = () => sleepers.forEach((wake) => wake());
document.addEventListener("visibilitychange", refresh);

/** Run `step` every so often until `signal` says that the page is left. A hidden tab rests. */
export async function repeat(signal, seconds, step) {
  for (let first = true; !signal.aborted; first = false) {
    const { promise: woken, resolve: wake } = Promise.withResolvers();
    sleepers.add(wake);
    if (first || !document.hidden) await step();
    setTimeout(wake, seconds * 1000);
    await woken;
    sleepers.delete(wake);
  }
}

/** An element that shows `render(await load())`. Through an outage it keeps what it had, and says so. */
export function live(signal, seconds, load, render) {
  const warning = h("div", { hidden: true });
  const content = h("div.stack", h("p.loading", "Loading…"));
  let hasShown = false;
  repeat(signal, seconds, async () => {
    try {
      const loaded = await load();
      if (!signal.aborted) patch(content, render(loaded));
      hasShown = warning.hidden = true;
    } catch (error) {
      if (error.status === undefined) reportError(error);
      hasShown &&= error.status === 0 || error.status >= 500;
      warning.hidden = !hasShown;
      if (hasShown) patch(warning, notice("warn", `This is out of date. ${error.message}`));
      else patch(content, h("div.card", failure(error)));
    }
  });
  return h("div.stack", warning, content);
}
