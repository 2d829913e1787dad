// The page of one function: its status, rollouts, versions, traffic split, secrets and activity.

import { activity, loadStats, minutes } from "../activity.js";
import { ifAllowed } from "../api.js";
import { curlCommand, namedUrl, sampleCall } from "../calling.js";
import { h } from "../dom.js";
import { milliseconds, number, shortId } from "../format.js";
import {
  boundsOf,
  hardwareOf,
  isDeployed,
  loadFunction,
  loadFunctions,
  loadTraffic,
  mainVersion,
  pathOf,
} from "../functions.js";
import { live } from "../live.js";
import { loadRollouts, rollbackDialog, rolloutCard, undeployDialog } from "../rollouts.js";
import { href } from "../router.js";
import { scaleDialog } from "../scaling.js";
import { loadSecrets, secretsCard } from "../secrets.js";
import { may } from "../session.js";
import { isSplit, splitDialog } from "../traffic.js";
import {
  badge,
  button,
  card,
  code,
  definitionList,
  heading,
  meter,
  padded,
  relativeTime,
  snippet,
  summaryNotice,
  table,
} from "../widgets.js";

export const tryButton = (version, versionId) =>
  may("invoke_function") &&
  button("Try it", href("/playground", { function: version.id, version: versionId }), { symbol: "play" });

export default async function page(signal, id) {
  const [first, all] = await Promise.all([loadFunction(id), loadFunctions()]);
  const isOwn = !first.ownedByDifferentAccount;
  const hasTwin = all.some((it) => it.id !== id && it.name === first.name && it.ncaId === first.ncaId);
  const load = () =>
    Promise.all([
      loadFunction(id),
      isOwn ? loadTraffic(id) : null,
      isOwn ? ifAllowed(loadStats(id)).catch(() => null) : null,
      isOwn && may("deploy_function") ? loadRollouts(id) : [],
    ]);
  return [
    live(signal, 2, load, ([fn, traffic, stats, rollouts]) => [
      heading(fn.name, {
        trail: [["Functions", href("/functions")]],
        status: fn.summary.state,
        about: isOwn ? fn.description !== fn.name && fn.description : `Shared by ${fn.ncaId}.`,
        actions: [tryButton(fn), isOwn && may("deploy_function") && functionButtons(fn, rollouts)],
      }),
      // The wrapper keeps the cards in their places, and so keeps the focus, when the notice comes and goes.
      h("div", { hidden: !summaryNotice(fn.summary) }, summaryNotice(fn.summary)),
      card("Versions", versionTable(fn, stats), may("deploy_function") && traffic && splitButton(fn, traffic)),
      rolloutCard(rollouts),
    ]),
    isOwn && activity(signal, id),
    card("Call it", padded(callInstructions(mainVersion(first), first, hasTwin))),
    isOwn &&
      live(
        signal,
        30,
        () => loadSecrets(id),
        (secrets) => secrets && secretsCard(id, secrets),
      ),
  ];
}

function callInstructions(version, fn, hasTwin) {
  return [
    hasTwin
      ? h("p.muted", `Another function is also named ${fn.name}, so calls must give this one's id.`)
      : definitionList({ URL: code(namedUrl(fn)) }),
    snippet(curlCommand(fn, sampleCall(version), { byName: !hasTwin })),
  ];
}

/** Returns the buttons that start rollouts. While one is in progress, its own card has the buttons that end it. */
function functionButtons(fn, rollouts) {
  const { rollout } = fn.summary;
  const hasHistory = fn.versions.length > 1 || (rollouts.length > 0 && !fn.versions.some(isDeployed));
  return [
    !rollout && hasHistory && button("Roll back", () => rollbackDialog(fn)),
    !rollout && fn.versions.some(isDeployed) && button("Undeploy", () => undeployDialog(fn)),
    may("register_function") &&
      button("New version", href("/deploy", { function: fn.id }), { look: "primary", symbol: "plus" }),
  ];
}

const splitButton = (fn, traffic) =>
  !fn.summary.rollout &&
  (isSplit(traffic) || fn.versions.filter(isDeployed).length > 1) &&
  button("Split traffic", () => splitDialog(fn, traffic), { look: "small" });

function shareMeter({ summary: { share, weight } }) {
  const setting = weight === undefined || weight === share ? "" : `, set to ${weight}%`;
  return meter(null, share / 100, `${share}%${setting}`);
}

function versionTable(fn, stats) {
  const statsOf = (version) => stats.versions.find((it) => it.functionVersionId === version.versionId) ?? {};
  const mayDeploy = may("deploy_function") && !fn.ownedByDifferentAccount;
  return table(fn.versions, [
    [
      "Version",
      (it) => [
        h("a", { href: href(pathOf(it)) }, h("code", shortId(it.versionId))),
        h("small", relativeTime(it.createdAt)),
      ],
    ],
    ["Status", (it) => h("span", { title: it.summary.message }, badge(it.summary.state))],
    ["Traffic", shareMeter],
    mayDeploy && ["Hardware", (it) => hardwareOf([it])],
    mayDeploy && ["Instances", (it) => boundsOf([it])],
    stats && [`Calls, ${minutes()} min`, (it) => number(statsOf(it).calls), "number"],
    stats && ["Errors", (it) => number(statsOf(it).errors), "number"],
    stats && ["p95", (it) => milliseconds(statsOf(it).p95Ms), "number"],
    mayDeploy &&
      (!fn.summary.rollout || fn.summary.rollout.status === "CANARY") && [
        "",
        (it) => changeButtons(it, "small"),
        "number",
      ],
  ]);
}

/** Returns the buttons that scale a deployed version, and that deploy a version which gets no calls. */
export const changeButtons = (version, look) => [
  version.deployment && version.status !== "ERROR" && button("Scale", () => scaleDialog(version), { look }),
  " ",
  !version.summary.share &&
    button("Deploy", href("/deploy", { function: version.id, version: version.versionId }), { look }),
];
