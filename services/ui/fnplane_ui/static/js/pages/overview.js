// The home page: totals, GPU capacity, health and the latest functions.

import { get, ifAllowed, nvcf, nvct } from "../api.js";
import { capacityMeters, capacityOf, loadClusters } from "../clusters.js";
import { h } from "../dom.js";
import { compact, count, hours, humanize, number, shortId, sum } from "../format.js";
import { loadSummarized, needsAttention, pathOf } from "../functions.js";
import { live } from "../live.js";
import { href } from "../router.js";
import { account, may } from "../session.js";
import { badge, card, emptyState, heading, headline, missingScope, padded, tile } from "../widgets.js";
import { noClusters } from "./clusters.js";
import { deployButton, functionTable, mayList, mayWatch, noFunctions } from "./functions.js";

const LATEST = 6;

/** Loads the page's data. A part is null if its service is down, so that the page can still say which one. */
async function load() {
  const nullIfDown = (request) => request.catch((error) => (error.status >= 500 ? null : Promise.reject(error)));
  const [health, functions, clusters, tasks, usage] = await Promise.all([
    get("/health").catch((error) => error.body ?? Promise.reject(error)),
    mayList() ? nullIfDown(loadSummarized()) : null,
    nullIfDown(loadClusters()),
    may("list_tasks") ? nullIfDown(get(nvct("/tasks?status=RUNNING&limit=1000"))) : null,
    mayWatch() ? nullIfDown(ifAllowed(get(nvcf("/usage")))) : null,
  ]);
  return { health, functions, clusters, tasks: tasks?.tasks, usage: usage && [...usage.usage, ...usage.tasks] };
}

export default (signal) => [
  heading("Overview", { about: `What the account ${account()} runs, and on what.`, actions: deployButton() }),
  live(signal, 4, load, (all) => [
    tiles(all),
    h("div.columns", card("GPUs", gpus(all), h("a", { href: href("/clusters") }, "Clusters")), health(all)),
    card("Latest functions", latest(all), h("a", { href: href("/functions") }, "All functions")),
  ]),
];

const isActive = ({ summary }) => summary.call === "SERVED" || summary.state === "IDLE";

function tiles({ functions, clusters, tasks, usage }) {
  const gpus = capacityOf(clusters ?? []).filter((it) => it.name !== "CPU" && !Number.isNaN(it.capacity));
  const all = [
    functions && tile("Active functions", number(functions.filter(isActive).length), `of ${number(functions.length)}`),
    gpus.length > 0 && tile("GPUs in use", number(sum(gpus, "allocated")), `of ${number(sum(gpus, "capacity"))}`),
    tasks && tile("Running tasks", number(tasks.length), "now"),
    usage && tile("Calls", compact(sum(usage, "requests")), "this month"),
    usage && tile("GPU-hours", hours(sum(usage, "gpuSeconds")), "this month"),
  ].filter(Boolean);
  return all.length > 0 && h("div.tiles", all);
}

const unavailable = () => emptyState("alert", "Unavailable", "The service that provides this is down.");

function gpus({ clusters }) {
  if (!may("cluster-management", "list_cluster_groups")) return missingScope("list_cluster_groups", "Seeing GPUs");
  return !clusters ? unavailable() : clusters.length ? padded(capacityMeters(clusters)) : noClusters();
}

function latest({ functions }) {
  if (!mayList()) return missingScope("list_functions", "Seeing functions");
  return !functions ? unavailable() : functions.length ? functionTable(functions.slice(0, LATEST)) : noFunctions();
}

function health({ health, functions, clusters }) {
  const issue = (name, status, reason) =>
    h("li", h("div.row.apart", name, badge(status)), h("small", reason && headline(reason)));
  const link = (name, path) => h("a", { href: href(path) }, h("strong", name));
  const down = health.services ?? (health.status === "UP" ? {} : { gateway: health.detail });
  const troubled = functions?.filter((it) => needsAttention(it.summary)) ?? [];
  // A function can serve well while a version that gets no calls has failed.
  const others = functions?.filter((it) => !needsAttention(it.summary)) ?? [];
  const versions = others.flatMap((it) => it.versions).filter((it) => needsAttention(it.summary));
  const unready = clusters?.filter((it) => it.trouble || (it.status && it.status !== "READY")) ?? [];
  const issues = [
    ...Object.entries(down).map(([name, reason]) => issue(h("strong", `The ${name} service`), "DOWN", reason)),
    ...unready.map((it) =>
      issue(
        link(it.clusterName, "/clusters"),
        it.status,
        it.trouble ?? `This cluster is ${humanize(it.status).toLowerCase()}.`,
      ),
    ),
    ...troubled.map((it) => issue(link(it.name, `/functions/${it.id}`), it.summary.state, it.summary.message)),
    ...versions.map((it) =>
      issue(link(`${it.name} ${shortId(it.versionId)}`, pathOf(it)), it.summary.state, it.summary.message),
    ),
  ];
  if (!issues.length)
    return card(
      "Health",
      emptyState("check", "All is well", "Every service is ready, and nothing that you can see needs attention."),
      badge("HEALTHY"),
    );
  return card("Health", padded(h("ul.issues", issues)), h("span.badge.warn", count(issues.length, "issue")));
}
