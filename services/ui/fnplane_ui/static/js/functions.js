// Loads functions with their versions and deployments, which come from several routes.

import { get, ifAllowed, nvcf } from "./api.js";
import { sum } from "./format.js";
import { may } from "./session.js";

const STATUS_PRIORITY = ["DEGRADING", "ACTIVE", "DEPLOYING", "DEGRADED", "ERROR", "INACTIVE"];

export const pathOf = (version) => `/functions/${version.id}/versions/${version.versionId}`;
export const takesCalls = (version) => ["ACTIVE", "DEGRADING"].includes(version.status);
export const isDeployed = (version) => version.status !== "INACTIVE";

/** Loads all functions, or the one with `id`. Each has its newest version's fields, and `versions`, newest first. */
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
    status: STATUS_PRIORITY.find((status) => versions.some((it) => it.status === status)),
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
  const [min, max] = [sum(specs, "minInstances"), sum(specs, "maxInstances")];
  return !specs.length ? "–" : min === max ? `${max}` : `${min} to ${max}`;
}

export const errorOf = (version) => version.deployment?.healthInfo?.map((it) => it.error).join("\n");
