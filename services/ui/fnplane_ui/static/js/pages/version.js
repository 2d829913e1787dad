// The page of one function version: its definition, deployment, logs, events and activity.

import { activity } from "../activity.js";
import { get, ifAllowed, nvcf } from "../api.js";
import { h } from "../dom.js";
import { clock, duration, shortId } from "../format.js";
import { boundsOf, errorOf, hardwareOf, isDeployed, loadSummary, pathOf, versionSummary } from "../functions.js";
import { live } from "../live.js";
import { logs } from "../logs.js";
import { programEntries } from "../program.js";
import { deleteVersion, undeployVersion } from "../removal.js";
import { href } from "../router.js";
import { may } from "../session.js";
import {
  badge,
  button,
  card,
  code,
  definitionList,
  emptyState,
  failureDetails,
  heading,
  instanceName,
  missingScope,
  notice,
  padded,
  relativeTime,
  summaryNotice,
  table,
} from "../widgets.js";
import { changeButtons, tryButton } from "./function.js";

const EVENTS = 200;

export default async function page(signal, id, versionId) {
  const path = pathOf({ id, versionId });
  async function load() {
    const [{ function: version }, summary] = await Promise.all([get(nvcf(path)), loadSummary(id)]);
    const canSee = may("deploy_function") && isDeployed(version) && !version.ownedByDifferentAccount;
    const deployed = canSee && (await ifAllowed(get(nvcf(`/deployments${path}`))));
    return { ...version, ...deployed, summary: versionSummary(summary, version) };
  }
  const top = () =>
    live(signal, 2, load, (version) => [
      heading(`${version.name} ${shortId(versionId)}`, {
        trail: [
          ["Functions", href("/functions")],
          [version.name, href(`/functions/${id}`)],
        ],
        status: version.summary.state,
        actions: actions(version),
      }),
      errorOf(version)
        ? notice(version.status === "ERROR" ? "bad" : "warn", failureDetails(errorOf(version)))
        : summaryNotice(version.summary),
      h("div.columns", card("Definition", padded(definition(version))), card("Deployment", deployment(version))),
    ]);
  if ((await load()).ownedByDifferentAccount) return top();
  if (!may("list_functions_details", "deploy_function")) {
    return [
      top(),
      activity(signal, id, versionId),
      card("Logs and events", missingScope("list_functions_details", "Reading these")),
    ];
  }
  return [
    top(),
    logs(signal, nvcf(`/logs${path}`)),
    live(
      signal,
      3,
      () => get(nvcf(`/events${path}`)),
      ({ events }) => card("Events", eventTable(events)),
    ),
    activity(signal, id, versionId),
  ];
}

function actions(version) {
  const undeploy = () => undeployVersion(version);
  const remove = () => deleteVersion(version);
  const isOwn = !version.ownedByDifferentAccount;
  return [
    isDeployed(version) && tryButton(version, version.versionId),
    isOwn && may("deploy_function") && [changeButtons(version), isDeployed(version) && button("Undeploy", undeploy)],
    isOwn && may("delete_function") && button("Delete", remove, { look: "danger" }),
  ];
}

const definition = (version) =>
  definitionList({
    "Function id": code(version.id),
    "Version id": code(version.versionId),
    Created: relativeTime(version.createdAt),
    ...programEntries(version),
    Path: code(version.inferenceUrl),
    "Health path": code(version.healthUri),
    Models: version.models?.map((it) => it.name).join(", "),
    Environment: code(version.containerEnvironment?.map((it) => it.key).join(", ")),
    Secrets: code(version.secrets?.join(", ")),
    Tags: version.tags?.join(", "),
  });

function deployment(version) {
  if (version.ownedByDifferentAccount)
    return emptyState("lock", `Shared by ${version.ncaId}`, "Only its owner sees how it is deployed.");
  if (!isDeployed(version))
    return emptyState("functions", "Not deployed", "It has no instances, and takes no calls until it is deployed.");
  const spec = version.deployment?.deploymentSpecifications[0];
  const instances = version.activeInstances;
  if (!spec && !instances) return missingScope("deploy_function", "Seeing a deployment");
  return [
    padded(
      definitionList({
        Hardware: spec && hardwareOf([version]),
        Instances: spec && boundsOf([version]),
        "Calls at once": spec && `${spec.maxRequestConcurrency} for each instance`,
        "Scales to zero": spec?.minInstances === 0 && `after ${duration(spec.scaleToZeroAfter)} idle`,
        "Kept warm":
          version.deployment?.warmUntil && `until ${new Date(version.deployment.warmUntil).toLocaleString()}`,
        Running:
          instances?.length === 0 && (version.summary.state === "IDLE" ? "None. The next call starts one." : "None"),
      }),
    ),
    instances?.length > 0 &&
      table(
        instances,
        [
          ["Instance", (it) => instanceName(it.instanceId)],
          ["State", (it) => badge(it.instanceStatus)],
          ["Cluster", (it) => it.backend],
          ["Started", (it) => relativeTime(it.instanceCreatedAt), "number"],
        ],
        { short: true },
      ),
  ];
}

function eventTable(events) {
  if (!events.length)
    return emptyState(
      "lines",
      "No events yet",
      "Each start, stop and failure of an instance is noted here for 7 days.",
    );
  return table(
    events.slice(-EVENTS).reverse(),
    [
      [
        "Time",
        (it) =>
          h(
            "time",
            { title: new Date(it.time).toLocaleString() },
            Date.now() - new Date(it.time) < 864e5 ? clock(it.time) : relativeTime(it.time),
          ),
      ],
      ["Instance", (it) => it.instanceId && instanceName(it.instanceId)],
      ["Reason", (it) => it.reason],
      ["Message", (it) => failureDetails(it.message), "prose"],
    ],
    { short: true },
  );
}
