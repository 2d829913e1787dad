// Splits a function's traffic between its versions.

import { api, nvcf } from "./api.js";
import { h, patch } from "./dom.js";
import { fromNow, humanize, shortId } from "./format.js";
import { checkbox, formDialog } from "./forms.js";
import { isDependable, isDeployed, loadSummary, versionSummary } from "./functions.js";

const pathOf = (fn) => nvcf(`/traffic/functions/${fn.id}`);

export const isSplit = (traffic) => Object.keys(traffic?.weights ?? {}).length > 0;

/** Returns the percentages to start from: the stored split, or else the shares in effect, which are equal. */
function initialShares(fn, traffic) {
  if (isSplit(traffic)) return traffic.weights;
  const serving = fn.versions.filter((it) => it.summary.share > 0);
  return Object.fromEntries(serving.map((it, index) => [it.versionId, Math.floor((100 + index) / serving.length)]));
}

/** Saves a split, unless it takes all calls away from the versions that are known to work. */
async function saveSplit(fn, weights) {
  const summary = await loadSummary(fn.id);
  const weighted = Object.keys(weights).filter((id) => weights[id] > 0);
  const keepsOne = weighted.some((versionId) => isDependable(versionSummary(summary, { versionId })));
  if (summary.versions.some(isDependable) && !keepsOne)
    throw new Error(
      "No version with a share is ready. Deploy that version instead, which checks it before calls move.",
    );
  await api("PUT", pathOf(fn), { weights });
}

export function splitDialog(fn, traffic) {
  const shares = initialShares(fn, traffic);
  const versions = fn.versions.filter((it) => isDeployed(it) || shares[it.versionId]);
  const total = h("p.muted", { role: "status" });
  const rows = versions.map((version, index) => {
    const common = {
      min: 0,
      max: 100,
      value: shares[version.versionId] ?? 0,
      oninput: ({ target }) => onShareInput(index, target),
    };
    const name = shortId(version.versionId);
    return h(
      "div.share",
      h("div", h("code", name), h("small", `${humanize(version.summary.state)}, ${fromNow(version.createdAt)}`)),
      h("input", { ...common, type: "range", "aria-label": `Share of ${name}` }),
      h("input", {
        ...common,
        type: "number",
        name: version.versionId,
        required: true,
        "aria-label": `Percent for ${name}`,
      }),
    );
  });

  /** Syncs a row's slider and number. If there are exactly two versions, the other one gets the remainder. */
  function onShareInput(index, control) {
    const set = (row, value) => row.querySelectorAll("input").forEach((it) => it !== control && (it.value = value));
    set(rows[index], control.value);
    if (rows.length === 2 && control.validity.valid) set(rows[1 - index], 100 - control.value);
    updateTotal();
  }

  function updateTotal() {
    const sum = rows.reduce((sum, row) => sum + Number(row.lastChild.value), 0);
    patch(
      total,
      sum === 100
        ? "Calls that name no version are shared in these percentages."
        : `These add up to ${sum}%, and must add up to 100%.`,
    );
  }

  updateTotal();
  const undo = isSplit(traffic) && checkbox("Remove the split, so that every deployed version takes calls", "remove");
  formDialog("Split traffic", [total, rows, undo], "Save", async ({ remove, ...percents }) => {
    if (remove) await api("DELETE", pathOf(fn));
    else
      await saveSplit(fn, Object.fromEntries(Object.entries(percents).map(([id, percent]) => [id, Number(percent)])));
    return remove ? "The split is removed." : "The split is saved.";
  });
}
