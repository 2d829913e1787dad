// Loads and summarises the clusters that the account can use, as far as the credential may see them.

import { accountPath, get, nvcf } from "./api.js";
import { h } from "./dom.js";
import { number } from "./format.js";
import { may } from "./session.js";
import { meter } from "./widgets.js";

/** Returns the clusters, or null if not allowed. `status` and `gpuUsage` need the scope cluster-management. */
export async function loadClusters() {
  if (may("cluster-management")) return get(`/v1${accountPath()}/clusters?includeAuthorizedClusters=true`);
  if (!may("list_cluster_groups")) return null;
  const { clusterGroups } = await get(nvcf("/clusterGroups"));
  return clusterGroups.map((group) => ({ clusterName: group.name, ncaId: group.ncaId, gpus: group.gpus }));
}

/** Returns the allocated and total capacity of each GPU model, with the CPU last. */
export function capacityOf(clusters) {
  const all = clusters.flatMap((cluster) => cluster.gpus.map(({ name }) => ({ name, ...cluster.gpuUsage?.[name] })));
  const total = (group, field) => group.reduce((sum, it) => sum + it[field], 0);
  return [...Map.groupBy(all, (it) => it.name)]
    .map(([name, group]) => ({ name, allocated: total(group, "allocated"), capacity: total(group, "capacity") }))
    .sort((a, b) => (a.name === "CPU") - (b.name === "CPU") || a.name.localeCompare(b.name));
}

export const capacityMeters = (clusters) =>
  capacityOf(clusters).map(({ name, allocated, capacity }) =>
    Number.isNaN(capacity)
      ? h("div.row.apart", h("strong", name), h("small", "On offer"))
      : meter(name, allocated / capacity, `${number(allocated)} of ${number(capacity)} in use`),
  );
