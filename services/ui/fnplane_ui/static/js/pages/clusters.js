// The page that lists the account's clusters and their capacity.

import { capacityMeters, loadClusters } from "../clusters.js";
import { h } from "../dom.js";
import { hardwareName } from "../functions.js";
import { live } from "../live.js";
import { account, may } from "../session.js";
import {
  badge,
  card,
  code,
  definitionList,
  emptyState,
  heading,
  missingScope,
  notice,
  padded,
  relativeTime,
  snippet,
} from "../widgets.js";

const register = () => snippet(`fnplane cluster register NAME --account ${account()} --server ${location.origin}`);

export const noClusters = () =>
  may("cluster-management")
    ? emptyState(
        "clusters",
        "No clusters yet",
        "Register a machine or a Kubernetes cluster, or share another account's cluster with this one.",
        register(),
      )
    : emptyState(
        "clusters",
        "No clusters yet",
        "Ask an admin to share one with this account. Until then, nothing can be deployed.",
      );

export default function clusters(signal) {
  const top = heading("Clusters", { about: "The machines that this account's functions and tasks can run on." });
  if (!may("cluster-management", "list_cluster_groups"))
    return [top, card(null, missingScope("list_cluster_groups", "Seeing clusters"))];
  return [
    top,
    live(signal, 4, loadClusters, (all) => [
      all.length
        ? all.toSorted((a, b) => a.clusterName.localeCompare(b.clusterName)).map(clusterCard)
        : card(null, noClusters()),
      all.length > 0 &&
        may("cluster-management") &&
        card(
          "Add a cluster",
          padded(
            h("p.muted", "This prints the command that starts its agent, which makes only outbound connections."),
            register(),
          ),
        ),
    ]),
  ];
}

const sizesOf = (gpu) =>
  gpu.instanceTypes.map((it) => hardwareName({ gpu: gpu.name, instanceType: it.name })).join(", ");

function clusterCard(cluster) {
  const attributes = [...(cluster.attributes ?? []), ...(cluster.customAttributes ?? [])];
  const about = definitionList({
    Description: cluster.clusterDescription,
    Id: code(cluster.clusterId),
    Owner: cluster.ncaId !== account() && cluster.ncaId,
    Region: cluster.region,
    Runtimes: cluster.runtimes?.join(", "),
    Agent: cluster.nvcaVersion,
    Kubernetes: cluster.k8sVersion,
    "Last heartbeat":
      cluster.status &&
      (cluster.nvcaLastConnected ? relativeTime(cluster.nvcaLastConnected) : "Never. Start its agent."),
    "Open to": cluster.authorizedNCAIds?.map((id) => (id === "*" ? "every account" : id)).join(", "),
    Attributes: attributes.join(", "),
    "Instance types": cluster.gpus.length > 0 && cluster.gpus.map((gpu) => h("div", sizesOf(gpu))),
  });
  const capacity = cluster.gpus.length ? capacityMeters([cluster]) : h("p.muted", "Its agent has reported no GPUs.");
  const content = padded(
    cluster.trouble && notice("warn", cluster.trouble),
    h("div.columns", about, h("div.stack", capacity)),
  );
  return card(cluster.clusterName, content, cluster.status && badge(cluster.status));
}
