// Splits a function's traffic between its versions.

import { api, nvcf } from "./api.js";
import { h, patch } from "./dom.js";
import { fromNow, humanize, shortId } from "./format.js";
import { checkbox, formDialog } from "./forms.js";
import { isDeployed, takesCalls } from "./functions.js";

const pathOf = (fn) => nvcf(`/traffic/functions/${fn.id}`);

export const isSplit = (traffic) => Object.keys(traffic?.weights ?? {}).length > 0;

/** Returns each version's percentage: the configured split, or else equal shares for the versions that take calls. */
export function sharesOf(fn, traffic) {
  if (isSplit(traffic)) return traffic.weights;
  const serving = fn.versions.filter(takesCalls);
  return Object.fromEntries(serving.map((it, index) => [it.versionId, Math.floor((100 + index) / serving.length)]));
}

export const putSplit = (fn, weights) => api("PUT", pathOf(fn), { weights });
export const removeSplit = (fn) => api("DELETE", pathOf(fn));

export function splitDialog(fn, traffic) {
  const shares = sharesOf(fn, traffic);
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
      h("div", h("code", name), h("small", `${humanize(version.status)}, ${fromNow(version.createdAt)}`)),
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
    if (remove) await removeSplit(fn);
    else await putSplit(fn, Object.fromEntries(Object.entries(percents).map(([id, percent]) => [id, Number(percent)])));
    return remove ? "The split is removed." : "The split is saved.";
  });
}

export function rollbackDialog(fn, { previous }) {
  const shares = Object.entries(previous)
    .filter(([, percent]) => percent)
    .map(([id, percent]) => `${percent}% to ${shortId(id)}`);
  const before = h("p.muted", `Calls will go as they did before: ${shares.join(", ") || "to every deployed version"}.`);
  formDialog("Roll back the split", before, "Roll back", async () => {
    await api("POST", `${pathOf(fn)}/rollback`);
    return "The split is rolled back.";
  });
}
