// The form that deploys a new function, a new version of one (?function=), or an existing version (&version=).

import { api, get, nvcf } from "../api.js";
import { h } from "../dom.js";
import { shortId } from "../format.js";
import { checkbox, fieldRow, form, input, numberInput } from "../forms.js";
import { loadFunction, loadTraffic, pathOf, takesCalls } from "../functions.js";
import { hardwareField, hardwareFrom, nameField, programFields, programOf, variableFields } from "../program.js";
import { href, navigate, query } from "../router.js";
import { boundsFields, boundsFrom } from "../scaling.js";
import { may } from "../session.js";
import { isSplit, putSplit, removeSplit, sharesOf } from "../traffic.js";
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

  const previous = fn && !existing ? (await get(nvcf(pathOf(fn)))).function : null;
  const [spec, ...otherSpecs] = fn?.versions?.find((it) => it.deployment)?.deployment.deploymentSpecifications ?? [];
  const traffic = fn && (await loadTraffic(fn.id));
  const mayPin = traffic && !isSplit(traffic) && fn.versions.some(takesCalls);

  async function submit(values) {
    const version = existing ?? (await register(values, previous));
    try {
      if (values.pin) await putSplit(fn, sharesOf(fn, traffic));
      const own = { ...hardwareFrom(values), ...boundsFrom(values), maxRequestConcurrency: Number(values.concurrency) };
      await api("POST", nvcf(`/deployments${pathOf(version)}`), {
        deploymentSpecifications: [{ ...spec, ...own }, ...otherSpecs],
      });
    } catch (error) {
      // Roll back, or each failed attempt would leave a version behind, and a split that sends later versions no
      // traffic.
      if (values.pin) await removeSplit(fn).catch(() => null);
      if (!existing && may("delete_function")) await api("DELETE", nvcf(pathOf(version))).catch(() => null);
      throw error;
    }
    navigate(href(pathOf(version)));
  }

  const content = [
    !existing && card("What to run", padded(definitionFields(previous))),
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
        mayPin && checkbox("Send it no traffic until I split some to it", "pin", { checked: true }),
        isSplit(traffic) &&
          h("small", "Traffic is split, so this version gets only the share that the split gives it."),
      ),
    ),
  ];
  return h("div.stack.narrow", top, form(content, "Deploy", submit, { others: button("Cancel", trail.at(-1)[1]) }));
}

const definitionFields = (previous) => [
  nameField(previous?.name),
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

/**
 * Registers a function or a new version. A new version inherits what the form omits, such as models and rate limits.
 */
async function register(values, previous) {
  const { name, inferenceUrl, healthUri } = values;
  const inferencePort = Number(values.inferencePort);
  const hasOwnPort = previous && previous.health.port !== (previous.inferencePort ?? 8000);
  const health = previous && {
    ...previous.health,
    uri: healthUri,
    port: hasOwnPort ? previous.health.port : inferencePort,
  };
  const definition = {
    ...previous,
    annotations: null,
    ...programOf(values, previous),
    name,
    inferenceUrl,
    inferencePort,
    healthUri,
    health,
  };
  return (await api("POST", nvcf(previous ? `/functions/${previous.id}/versions` : "/functions"), definition)).function;
}
