// Functions and their versions, put together from several routes.

import { get, ifAllowed, nvcf } from "./api.js";
import { sum } from "./format.js";
import { may } from "./session.js";

const BY_INTEREST = ["DEGRADING", "ACTIVE", "DEPLOYING", "DEGRADED", "ERROR", "INACTIVE"];

export const pathOf = (version) => `/functions/${version.id}/versions/${version.versionId}`;
export const takesCalls = (version) => ["ACTIVE", "DEGRADING"].includes(version.status);
export const isDeployed = (version) => version.status !== "INACTIVE";

/** Every function, or only one. Each has the fields of its newest version, and `versions`, newest first. */
export async function loadFunctions(id) {
  const [{ functions }, deployed] = await Promise.all([
    get(nvcf(id ? `/functions/${id}/versions` : "/functions")),
    may("deploy_function") ? get(nvcf("/deployments")) : null,
  ]);
  const deployments = new Map(deployed?.deployments.map((it) => [it.functionVersionId, it]));
  const versions = functions
    .map((version) => ({ ...version, deployment: deployments.get(version.versionId) }))
    .sort((a, b) => new Date(b.createdAt) - new Date(a.createdAt));
  return [...Map.groupBy(versions, (version) => version.id).values()].map((versions) => ({
    ...versions[0],
    status: BY_INTEREST.find((status) => versions.some((it) => it.status === status)),
    versions,
  }));
}

export const loadFunction = async (id) => (await loadFunctions(id))[0];
export const loadTraffic = (id) => ifAllowed(get(nvcf(`/traffic/functions/${id}`)));

const specsOf = (versions) => versions.flatMap((it) => it.deployment?.deploymentSpecifications ?? []);

/** "NCP.GPU.H100_2x" becomes "2 × H100". */
export function hardwareName({ gpu, instanceType }) {
  const [, each, nodes = 1] = instanceType.match(/_(\d+)x(?:\.x(\d+))?$/i) ?? [];
  return gpu === "CPU" ? gpu : each ? `${each * nodes} × ${gpu}` : instanceType;
}

export const hardwareOf = (versions) => [...new Set(specsOf(versions).map(hardwareName))].join(", ") || "–";

export function boundsOf(versions) {
  const specs = specsOf(versions);
  const [least, most] = [sum(specs, "minInstances"), sum(specs, "maxInstances")];
  return !specs.length ? "–" : least === most ? `${most}` : `${least} to ${most}`;
}

export const troubleOf = (version) => version.deployment?.healthInfo?.map((it) => it.error).join("\n");
