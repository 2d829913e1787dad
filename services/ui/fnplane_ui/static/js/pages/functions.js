// The page that lists the account's functions.

import { h } from "../dom.js";
import { number } from "../format.js";
import { boundsOf, hardwareOf, loadSummarized } from "../functions.js";
import { live, refresh } from "../live.js";
import { href } from "../router.js";
import { may } from "../session.js";
import { badge, button, card, emptyState, heading, missingScope, relativeTime, table } from "../widgets.js";

export const mayList = () => may("list_functions", "list_functions_details");
export const mayWatch = () => mayList() || may("deploy_function");

export const deployButton = () =>
  may("register_function") &&
  may("deploy_function") &&
  button("Deploy a function", href("/deploy"), { look: "primary", symbol: "plus" });

export const noFunctions = () =>
  deployButton()
    ? emptyState(
        "functions",
        "No functions yet",
        ["Deploy any container that serves HTTP. In a terminal, ", h("code", "fnplane init"), " writes a starter."],
        deployButton(),
      )
    : emptyState(
        "functions",
        "No functions yet",
        "They appear here once a teammate deploys one, or shares one with this account.",
      );

const subtitle = (fn) =>
  fn.ownedByDifferentAccount ? `Shared by ${fn.ncaId}` : fn.description !== fn.name && fn.description;

export const functionTable = (functions) =>
  table(functions, [
    ["Name", (it) => [h("a", { href: href(`/functions/${it.id}`) }, it.name), h("small", subtitle(it))]],
    ["Status", (it) => h("span", { title: it.summary.message }, badge(it.summary.state))],
    may("deploy_function") && ["Hardware", (it) => hardwareOf(it.versions)],
    may("deploy_function") && ["Instances", (it) => boundsOf(it.versions)],
    ["Versions", (it) => number(it.versions.length), "number"],
    ["Latest version", (it) => relativeTime(it.createdAt), "number"],
  ]);

export default function functions(signal) {
  const top = heading("Functions", { about: "They scale with their calls, down to zero.", actions: deployButton() });
  if (!mayList()) return [top, card(null, missingScope("list_functions", "Seeing functions"))];
  const label = "Filter by name, tag or id";
  const filter = h("input", { type: "search", placeholder: label, "aria-label": label, oninput: refresh });
  const matches = (fn) =>
    [fn.name, fn.id, ...(fn.tags ?? [])].join(" ").toLowerCase().includes(filter.value.trim().toLowerCase());
  return [
    top,
    filter,
    live(signal, 4, loadSummarized, (all) => {
      const shown = all.filter(matches);
      if (shown.length) return card(null, functionTable(shown));
      return card(
        null,
        all.length ? emptyState("functions", "No function matches", "Try a shorter filter.") : noFunctions(),
      );
    }),
  ];
}
