// Parts of a page that reload their data periodically.

import { h, patch } from "./dom.js";
import { errorState, notice } from "./widgets.js";

const wakeCallbacks = new Set();

/** Makes every live part reload now, for example after a change. */
export const refresh = () => wakeCallbacks.forEach((wake) => wake());
document.addEventListener("visibilitychange", refresh);

/** Runs `step` every `seconds` until `signal` aborts when the user leaves the page. It pauses in a hidden tab. */
export async function repeat(signal, seconds, step) {
  for (let first = true; !signal.aborted; first = false) {
    const { promise: woken, resolve: wake } = Promise.withResolvers();
    wakeCallbacks.add(wake);
    if (first || !document.hidden) await step();
    setTimeout(wake, seconds * 1000);
    await woken;
    wakeCallbacks.delete(wake);
  }
}

/** Returns an element that shows `render(await load())`. During an outage it keeps the old content, with a warning. */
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
      else patch(content, h("div.card", errorState(error)));
    }
  });
  return h("div.stack", warning, content);
}
