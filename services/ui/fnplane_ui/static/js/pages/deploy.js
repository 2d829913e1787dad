// The form that deploys a new function, a new version of one (?function=), or an existing version (&version=).

import { get, nvcf } from "../api.js";
import { h } from "../dom.js";
import { shortId } from "../format.js";
import { checkbox, fieldRow, form, input, numberInput } from "../forms.js";
import { loadFunction, pathOf, servingVersion } from "../functions.js";
import { hardwareField, hardwareFrom, nameField, programFields, programOf, variableFields } from "../program.js";
import { planDialog, planRollout, startRollout } from "../rollouts.js";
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
  const missing = ["deploy_function", !existing && "register_function"].find((scope) => scope && !may(scope));
  if (missing) return [top, card(null, missingScope(missing, "Deploying"))];

  const serving = fn && servingVersion(fn);
  const previous = fn && !existing ? (await get(nvcf(pathOf(serving)))).function : null;
  const deployed = fn && [existing, serving, ...fn.versions].find((it) => it?.deployment);
  const [spec, ...otherSpecs] = deployed?.deployment?.deploymentSpecifications ?? [];

  async function submit(values) {
    const own = { ...hardwareFrom(values), ...boundsFrom(values), maxRequestConcurrency: Number(values.concurrency) };
    const request = {
      functionId: fn?.id,
      ...(existing ? { versionId: existing.versionId } : { function: definitionOf(values, previous) }),
      keepSecrets: previous?.secrets,
      deploymentSpecifications: [{ ...spec, ...own }, ...otherSpecs],
      ...optionsOf(values),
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
    card(
      "Where, and how many",
      padded(
        fieldRow(
          await hardwareField(spec),
          numberInput("Calls at once", "concurrency", spec?.maxRequestConcurrency ?? 1, 1, {
            hint: "For each instance. Further calls wait.",
          }),
        ),
        boundsFields(spec),
      ),
    ),
    fn?.versions?.some((it) => it !== existing && it.summary.share > 0) &&
      card("How calls move", padded(optionFields())),
  ];
  return h("div.stack.narrow", top, form(content, "Deploy", submit, { others: button("Cancel", trail.at(-1)[1]) }));
}

const optionFields = () => [
  h("p.muted", "The current version serves until the new one is healthy, and stays if the new one fails to start."),
  fieldRow(
    numberInput("Canary percent", "canary", null, 1, {
      max: 99,
      required: false,
      hint: "Optional. It gets only this share until it is promoted.",
    }),
    numberInput("Promote after minutes", "auto", null, 0, {
      step: "any",
      required: false,
      hint: "Optional. A canary that is clearly worse is abandoned.",
    }),
  ),
  checkbox("If no GPUs are spare, stop the current version's instances one at a time, even its last", "replace"),
];

const optionsOf = ({ canary, auto, replace }) => ({
  canary: canary ? Number(canary) : undefined,
  auto: auto ? `PT${Math.round(60 * auto)}S` : undefined,
  replace: Boolean(replace),
});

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
