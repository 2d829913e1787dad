// The form that deploys a new function, a new version of one (?function=), or an existing version (&version=).

import { get, nvcf } from "../api.js";
import { h } from "../dom.js";
import { shortId } from "../format.js";
import { checkbox, fieldRow, form, input, numberInput } from "../forms.js";
import { hardwareName, isRollingOut, loadFunction, mainVersion, pathOf } from "../functions.js";
import { hardwareField, hardwareFrom, nameField, programFields, programOf, variableFields } from "../program.js";
import { canaryFields, canaryFrom, planDialog, planRollout, startRollout } from "../rollouts.js";
import { href, query } from "../router.js";
import { boundsFields, boundsFrom } from "../scaling.js";
import { may } from "../session.js";
import { button, card, heading, missingScope, padded } from "../widgets.js";

export default async function deploy() {
  const fn = query("function") && (await loadFunction(encodeURIComponent(query("function"))));
  const existing = fn?.versions?.find((it) => it.versionId === query("version"));
  const trail = [["Functions", href("/functions")], fn && [fn.name, href(`/functions/${fn.id}`)]].filter(Boolean);
  const top = heading(
    existing ? `Deploy version ${shortId(existing.versionId)}` : fn ? "Deploy a new version" : "Deploy a function",
    { trail },
  );
  const copies = fn && !existing;
  // Without list_functions_details, the names of the secrets are hidden, and the copy would lose those secrets.
  const scopes = ["deploy_function", !existing && "register_function", copies && "list_functions_details"];
  const missing = scopes.find((scope) => scope && !may(scope));
  if (missing) return [top, card(null, missingScope(missing, "Deploying"))];

  const source = fn && (existing ?? mainVersion(fn));
  const previous = copies ? (await get(nvcf(pathOf(source)))).function : null;
  // Only the control plane knows how an undeployed version ran, or the bounds that a canary has once it is promoted.
  const isRecorded = Boolean(fn) && (!source.deployment || isRollingOut(fn, source));
  const deployed = fn && [source, mainVersion(fn), ...fn.versions].find((it) => it.deployment);
  const specs = deployed?.deployment.deploymentSpecifications ?? [];

  async function submit(values) {
    const request = {
      functionId: fn?.id,
      ...(existing ? { versionId: existing.versionId } : { function: definitionOf(values, previous) }),
      keepSecrets: previous?.secrets,
      deploymentSpecifications: values.asBefore ? undefined : specsFrom(values, specs),
      ...canaryFrom(values),
      replace: Boolean(values.replace),
    };
    const plan = await planRollout(request);
    // A rollout selects its function by name, so this form would otherwise replace that function.
    if (!fn && plan.functionId)
      throw new Error(`There is already a function named ${plan.name}. To change it, use New version on its page.`);
    if (fn || plan.warnings.length) planDialog(`Deploy ${plan.name}?`, "Start rollout", request, plan);
    else await startRollout(request);
  }

  const content = [
    !existing && card("What to run", padded(definitionFields(fn, previous))),
    card("Where, and how many", padded(await specFields(specs, isRecorded))),
    fn?.versions?.some((it) => it !== existing && it.summary.share > 0) &&
      card("How calls move", padded(optionFields())),
  ];
  return h("div.stack.narrow", top, form(content, "Deploy", submit, { others: button("Cancel", trail.at(-1)[1]) }));
}

/** Returns the fields of the first GPU specification. If `isRecorded`, they are hidden until the user asks for them. */
async function specFields([spec, ...others], isRecorded) {
  const concurrency = numberInput("Calls at once", "concurrency", spec?.maxRequestConcurrency ?? 1, 1, {
    hint: "For each instance. Further calls wait.",
  });
  const fields = h(
    "fieldset.stack",
    { hidden: isRecorded, disabled: isRecorded },
    fieldRow(await hardwareField(spec), concurrency),
    boundsFields(spec),
    others.length > 0 && h("p.muted", `It also runs on ${others.map(hardwareName).join(", ")}, as before.`),
  );
  const onchange = ({ target }) => (fields.hidden = fields.disabled = target.checked);
  const label = "Use the hardware, bounds and volumes of its last rollout";
  return [isRecorded && checkbox(label, "asBefore", { checked: true, onchange }), fields];
}

const specsFrom = (values, [spec, ...others]) => [
  { ...spec, ...hardwareFrom(values), ...boundsFrom(values), maxRequestConcurrency: Number(values.concurrency) },
  ...others,
];

const optionFields = () => [
  h("p.muted", "The current version serves until the new one is healthy, and stays if the new one fails to start."),
  canaryFields(),
  checkbox("If no GPUs are spare, stop the current version's instances one at a time, even its last", "replace"),
];

const definitionFields = (fn, previous) => [
  nameField(fn?.name),
  programFields(previous),
  fieldRow(
    input("Path", "inferenceUrl", {
      value: previous?.inferenceUrl ?? "/",
      required: true,
      hint: "The path that receives calls.",
    }),
    input("Health path", "healthUri", {
      value: previous?.healthUri ?? "/v2/health/ready",
      required: true,
      hint: "Returns 200 when ready.",
    }),
    numberInput("Port", "inferencePort", previous?.inferencePort ?? 8000, 1, {
      max: 65535,
      hint: "Where the container listens.",
    }),
  ),
  h(
    "details",
    { open: Boolean(previous?.containerEnvironment || previous?.secrets) },
    h("summary", "Environment and secrets"),
    variableFields(previous),
  ),
];

/** Returns the definition to deploy. A new version inherits what the form omits, such as its bundle and models. */
function definitionOf(values, previous) {
  const { name, inferenceUrl, healthUri } = values;
  const inferencePort = Number(values.inferencePort);
  const hasOwnPort = previous && previous.health.port !== (previous.inferencePort ?? 8000);
  const health = previous && {
    ...previous.health,
    uri: healthUri,
    port: hasOwnPort ? previous.health.port : inferencePort,
  };
  return {
    ...previous,
    annotations: null,
    ...programOf(values, previous),
    name,
    inferenceUrl,
    inferencePort: !previous?.inferencePort && inferencePort === 8000 ? undefined : inferencePort,
    healthUri,
    health,
  };
}
