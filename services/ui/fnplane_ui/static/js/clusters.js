// The clusters that are open to the account, as far as its credential may see them.

import { get, nvcf, ofAccount } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { may } from "./session.js";
import { meter } from "./widgets.js";

/** Only a manager's have a `status` and `gpuUsage`. Null if the credential sees none. */
export async function loadClusters() {
  if (may("cluster-management")) return get(`/v1${ofAccount()}/clusters?includeAuthorizedClusters=true`);
  if (!may("list_cluster_groups")) return null;
  const { clusterGroups } = await get(nvcf("/clusterGroups"));
  return clusterGroups.map((group) => ({ clusterName: group.name, ncaId: group.ncaId, gpus: group.gpus }));
}

/** One entry for each kind of GPU, with the CPU last. */
export function capacityOf(clusters) {
  const all = clusters.flatMap((cluster) => cluster.gpus.map(({ name }) => ({ name, ...cluster.gpuUsage?.[name] })));
  const total = (alike, field) => alike.reduce((sum, it) => sum + it[field], 0);
  return [...Map.groupBy(all, (it) => it.name)]
    .map(([name, alike]) => ({ name, allocated: total(alike, "allocated"), capacity: total(alike, "capacity") }))
    .sort((a, b) => (a.name === "CPU") - (b.name === "CPU") || a.name.localeCompare(b.name));
}

export const capacityMeters = (clusters) =>
  capacityOf(clusters).map(({ name, allocated, capacity }) =>
    Number.isNaN(capacity)
      ? h("div.row.apart", h("strong", name), h("small", "On offer"))
      : meter(name, allocated / capacity, `${number(allocated)} of ${number(capacity)} in use`),
  );
