// The page of one function: its versions, traffic split and activity.

import { activity, loadStats, minutes } from "../activity.js";
import { ifAllowed } from "../api.js";
import { curlCommand, sampleCall } from "../calling.js";
import { h } from "../dom.js";
import { milliseconds, number, shortId } from "../format.js";
import { boundsOf, errorOf, hardwareOf, isDeployed, loadFunction, loadTraffic, pathOf } from "../functions.js";
import { live } from "../live.js";
import { href } from "../router.js";
import { scaleDialog } from "../scaling.js";
import { may } from "../session.js";
import { isSplit, rollbackDialog, sharesOf, splitDialog } from "../traffic.js";
import {
  badge,
  button,
  card,
  heading,
  headline,
  meter,
  notice,
  padded,
  relativeTime,
  snippet,
  table,
} from "../widgets.js";

export const tryButton = (version, versionId) =>
  may("invoke_function") &&
  button("Try it", href("/playground", { function: version.id, version: versionId }), { symbol: "play" });

export default async function page(signal, id) {
  const first = await loadFunction(id);
  const isOwn = !first.ownedByDifferentAccount;
  const load = () =>
    Promise.all([
      loadFunction(id),
      isOwn ? loadTraffic(id) : null,
      isOwn ? ifAllowed(loadStats(id)).catch(() => null) : null,
    ]);
  return [
    live(signal, 2, load, ([fn, traffic, stats]) => [
      heading(fn.name, {
        trail: [["Functions", href("/functions")]],
        status: fn.status,
        about: isOwn ? fn.description !== fn.name && fn.description : `Shared by ${fn.ncaId}.`,
        actions: [
          tryButton(fn),
          isOwn &&
            may("register_function") &&
            may("deploy_function") &&
            button("New version", href("/deploy", { function: id }), { look: "primary", symbol: "plus" }),
        ],
      }),
      card(
        "Versions",
        versionTable(fn, traffic, stats),
        may("deploy_function") && traffic && trafficButtons(fn, traffic),
      ),
      fn.versions
        .filter(errorOf)
        .map((it) =>
          notice("warn", h("a", { href: href(pathOf(it)) }, shortId(it.versionId)), ": ", headline(errorOf(it))),
        ),
    ]),
    isOwn && activity(signal, id),
    card("Call it", padded(snippet(curlCommand(first, sampleCall(first))))),
  ];
}

const trafficButtons = (fn, traffic) =>
  h(
    "div.row",
    traffic.previous && button("Roll back", () => rollbackDialog(fn, traffic), { look: "small" }),
    (isSplit(traffic) || fn.versions.filter(isDeployed).length > 1) &&
      button("Split traffic", () => splitDialog(fn, traffic), { look: "small" }),
  );

function versionTable(fn, traffic, stats) {
  const shares = sharesOf(fn, traffic);
  const share = ({ versionId }) => meter(null, shares[versionId] / 100, `${shares[versionId] ?? 0}%`);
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
    ["Status", (it) => badge(it.status)],
    traffic && ["Traffic", share],
    mayDeploy && ["Hardware", (it) => hardwareOf([it])],
    mayDeploy && ["Instances", (it) => boundsOf([it])],
    stats && [`Calls, ${minutes()} min`, (it) => number(statsOf(it).calls), "number"],
    stats && ["Errors", (it) => number(statsOf(it).errors), "number"],
    stats && ["p95", (it) => milliseconds(statsOf(it).p95Ms), "number"],
    mayDeploy && ["", (it) => changeButton(it, "small"), "number"],
  ]);
}

export const changeButton = (version, look) =>
  isDeployed(version)
    ? version.deployment && button("Scale", () => scaleDialog(version), { look })
    : button("Deploy", href("/deploy", { function: version.id, version: version.versionId }), { look });
