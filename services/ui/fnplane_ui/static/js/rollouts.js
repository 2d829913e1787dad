// Plans, starts and shows rollouts, through which the control plane deploys, rolls back and undeploys a function.

import { api, get, ifAllowed, nvcf } from "./api.js";
import { h } from "./dom.js";
import { clock, humanize, secondsOf, shortId } from "./format.js";
import { confirm, dialog, fieldRow, formDialog, numberInput } from "./forms.js";
import { href, navigate } from "./router.js";
import { badge, button, card, failureDetails, notice, padded, relativeTime, table, toast } from "./widgets.js";

const IN_PROGRESS = ["RUNNING", "CANARY", "UNDOING"];

export const loadRollouts = async (id) => (await ifAllowed(get(nvcf(`/rollouts?functionId=${id}`))))?.rollouts ?? [];

/** Returns what a rollout would do. Throws if another one must end first. */
export async function planRollout(request) {
  const { plan } = await api("POST", nvcf("/rollouts/plan"), request);
  if (plan.blockedBy)
    throw new Error(`Rollout ${shortId(plan.blockedBy)} is in progress. Wait for it to end, or abandon it.`);
  return plan;
}

/** Starts a rollout, and goes to its function's page. A repeat with the same `key` starts no second one. */
export async function startRollout(request, key) {
  const { rollout } = await api("POST", nvcf("/rollouts"), request, key && { "idempotency-key": key });
  const page = href(`/functions/${rollout.functionId}`);
  if (location.pathname + location.search !== page) navigate(page);
}

/** Opens a dialog that shows a plan, and starts the rollout if the user agrees. `warning` marks it as dangerous. */
export function planDialog(title, label, request, plan, warning) {
  // crypto.randomUUID is missing over plain HTTP.
  const key = crypto.getRandomValues(new Uint32Array(4)).join("-");
  const content = [
    warning && notice("bad", warning),
    plan.changes.length > 0 && h("p.muted", `Changed: ${plan.changes.join(", ")}.`),
    plan.steps.length
      ? h(
          "ol.steps",
          plan.steps.map((step) => h("li", step)),
        )
      : h("p.muted", plan.message),
    plan.warnings.map((text) => notice("warn", text)),
  ];
  formDialog(title, content, label, () => startRollout(request, key), warning ? "primary.danger" : "primary");
}

const reviewRollout = (title, label, request, warning) =>
  planRollout(request).then(
    (plan) => planDialog(title, label, request, plan, warning),
    (error) => toast(error.message),
  );

export const rollbackDialog = (fn) =>
  reviewRollout(`Roll back ${fn.name}?`, "Roll back", { action: "ROLLBACK", functionId: fn.id });

export const undeployDialog = (fn) =>
  reviewRollout(
    `Undeploy ${fn.name}?`,
    "Undeploy",
    { action: "UNDEPLOY", functionId: fn.id },
    `${fn.name} stops serving: its running calls finish, and new calls are refused until it is deployed again.`,
  );

/** Returns the fields for a canary, which is optional unless `options` are those of one on trial. */
export const canaryFields = ({ canary, auto } = {}) =>
  fieldRow(
    numberInput("Canary percent", "canary", canary, 1, {
      max: 99,
      required: Boolean(canary),
      hint: `${canary ? "" : "Optional. "}It gets only this share until it is promoted.`,
    }),
    numberInput("Promote after minutes", "auto", auto && secondsOf(auto) / 60, 0, {
      step: "any",
      required: false,
      hint: "Optional. A canary that is clearly worse is abandoned.",
    }),
  );

export const canaryFrom = ({ canary, auto }) => ({
  canary: canary ? Number(canary) : undefined,
  auto: auto ? `PT${Math.round(60 * auto)}S` : undefined,
});

/** Changes a canary's share. The request has no specifications, as the canary now runs with a reduced minimum. */
const shareDialog = ({ functionId, versionId, options }) =>
  formDialog("Change the canary's share", canaryFields(options), "Save", (values) =>
    startRollout({ functionId, versionId, ...canaryFrom(values) }),
  );

/** Returns a card with the function's latest rollout. Once it has succeeded, its events are only in the history. */
export function rolloutCard(rollouts) {
  const [latest] = rollouts;
  if (!latest) return null;
  const history = button("History", () => historyDialog(rollouts), { look: "small" });
  return card(
    "Rollout",
    padded(report(latest), latest.status !== "SUCCEEDED" && eventTable(latest.events)),
    h("div.row", history, decisionButtons(latest)),
  );
}

function report(rollout) {
  const tone = { FAILED: "bad", UNDOING: "warn" }[rollout.status];
  const message = failureDetails(rollout.message);
  const isWaiting = IN_PROGRESS.includes(rollout.status) && rollout.waitingFor;
  return [
    h(
      "div.row",
      badge(rollout.status),
      h("strong", title(rollout)),
      h("small", relativeTime(rollout.createdAt), `, by ${rollout.startedBy}`),
    ),
    tone ? notice(tone, message) : h("p", { role: "status" }, message),
    isWaiting ? h("p.muted", { role: "status" }, `Waiting: ${rollout.waitingFor}`) : null,
    rollout.warnings?.map((text) => notice("warn", text)),
  ];
}

const historyDialog = (rollouts) =>
  dialog("Rollouts of the last week", (close) =>
    h(
      "div.stack",
      rollouts.map((it) => [report(it), h("details", h("summary", "Events"), eventTable(it.events))]),
      h("div.submit", button("Close", close)),
    ),
  );

const title = ({ action, versionId }) => humanize(action) + (versionId ? ` of ${shortId(versionId)}` : "");

function decisionButtons(rollout) {
  async function decide(decision) {
    await api("POST", nvcf(`/rollouts/${rollout.id}/${decision}`));
  }
  const promote = () =>
    formDialog(
      "Promote the canary?",
      h("p.muted", "It gets all calls, and the old version is undeployed."),
      "Promote",
      () => decide("promote"),
    );
  const abandon = () =>
    confirm("Abandon this rollout?", "The versions that served before it get their calls back.", "Abandon", () =>
      decide("abandon"),
    );
  const mayAbandon = ["RUNNING", "CANARY"].includes(rollout.status) && rollout.action !== "UNDEPLOY";
  return [
    rollout.status === "CANARY" && [
      button("Change share", () => shareDialog(rollout), { look: "small" }),
      button("Promote", promote, { look: "primary.small" }),
    ],
    mayAbandon && button("Abandon", abandon, { look: "small" }),
  ];
}

const eventTable = (events) =>
  events.length > 0 &&
  table(
    events.toReversed(),
    [
      ["Time", (it) => h("time", { title: new Date(it.time).toLocaleString() }, clock(it.time))],
      ["Event", (it) => it.reason],
      ["Message", (it) => failureDetails(it.message), "prose"],
    ],
    { short: true },
  );
