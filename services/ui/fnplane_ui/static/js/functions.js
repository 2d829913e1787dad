// Loads functions with their versions, deployments and summaries, which come from several routes.

import { get, ifAllowed, nvcf } from "./api.js";
import { sum } from "./format.js";
import { may } from "./session.js";

export const pathOf = (version) => `/functions/${version.id}/versions/${version.versionId}`;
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
  const groups = Map.groupBy(versions, (version) => version.id).values();
  return [...groups].map((versions) => ({ ...versions[0], versions }));
}

export const loadSummary = async (id) => (await get(nvcf(`/summaries/functions/${id}`))).summary;

/** Loads functions as `loadFunctions` does, and gives each function and each version its `summary`. */
export async function loadSummarized(id) {
  const [functions, summaries] = await Promise.all([
    loadFunctions(id),
    id ? loadSummary(id).then((it) => [it]) : get(nvcf("/summaries/functions")).then((it) => it.summaries),
  ]);
  const byId = new Map(summaries.map((it) => [it.functionId, it]));
  return functions
    .filter((fn) => byId.has(fn.id)) // A function can be created or deleted between the requests.
    .map((fn) => ({ ...fn, summary: byId.get(fn.id) }))
    .map((fn) => ({ ...fn, versions: fn.versions.map((it) => ({ ...it, summary: versionSummary(fn.summary, it) })) }));
}

/** Returns a version's part of its function's summary, which leaves out most versions that are not deployed. */
export const versionSummary = (summary, { versionId }) =>
  summary.versions.find((it) => it.versionId === versionId) ?? { state: "NOT_DEPLOYED", share: 0 };

/** Returns whether a function's or a version's summary has a cause that its owner should read. */
export const needsAttention = ({ state }) => !["ACTIVE", "IDLE", "STARTING", "NOT_DEPLOYED"].includes(state);

/** Returns whether a version's summary shows that it can be trusted with calls: it is ready, or already gets them. */
export const isDependable = ({ call, state, share }) => call === "SERVED" || (state === "IDLE" && share > 0);

/**
 * Returns the version that is meant to get the most calls, even if it is down, or else the newest deployed one, or the
 * newest. One that is still being rolled out, such as a canary, comes last.
 */
export function mainVersion(fn) {
  const percent = ({ summary }) => summary.weight ?? summary.share;
  const order = (a, b) =>
    isRollingOut(fn, a) - isRollingOut(fn, b) || percent(b) - percent(a) || isDeployed(b) - isDeployed(a);
  return fn.versions.toSorted(order)[0];
}

export const isRollingOut = (fn, version) => fn.summary.rollout?.versionId === version.versionId;

export const loadFunction = async (id) => (await loadSummarized(id))[0];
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
