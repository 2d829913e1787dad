// One form for a new function, a new version of one (?function=), and a version that exists (&version=).

import { api, get, nvcf } from "../api.js";
import { h } from "../dom.js";
import { shortId } from "../format.js";
import { beside, checkbox, form, input, whole } from "../forms.js";
import { loadFunction, loadTraffic, pathOf, takesCalls } from "../functions.js";
import { hardwareField, hardwareFrom, nameField, programFields, programOf, variableFields } from "../program.js";
import { go, href, query } from "../router.js";
import { boundsFields, boundsFrom } from "../scaling.js";
import { may } from "../session.js";
import { isSplit, putSplit, removeSplit, sharesOf } from "../traffic.js";
import { button, card, heading, lacking, padded } from "../widgets.js";

export default async function deploy() {
  const fn = query("function") && (await loadFunction(encodeURIComponent(query("function"))));
  const existing = fn?.versions?.find((it) => it.versionId === query("version"));
  const trail = [["Functions", href("/functions")], fn && [fn.name, href(`/functions/${fn.id}`)]].filter(Boolean);
  const top = heading(
    existing ? `Deploy version ${shortId(existing.versionId)}` : fn ? "Deploy a new version" : "Deploy a function",
    { trail },
  );
  const missing = ["deploy_function", !existing && "register_function"].find((scope) => scope && !may(scope));
  if (missing) return [top, card(null, lacking(missing, "Deploying"))];

  const earlier = fn && !existing ? (await get(nvcf(pathOf(fn)))).function : null;
  const [spec, ...otherSpecs] = fn?.versions?.find((it) => it.deployment)?.deployment.deploymentSpecifications ?? [];
  const traffic = fn && (await loadTraffic(fn.id));
  const mayPin = traffic && !isSplit(traffic) && fn.versions.some(takesCalls);

  async function submit(values) {
    const version = existing ?? (await register(values, earlier));
    try {
      if (values.pin) await putSplit(fn, sharesOf(fn, traffic));
      const own = { ...hardwareFrom(values), ...boundsFrom(values), maxRequestConcurrency: Number(values.concurrency) };
      await api("POST", nvcf(`/deployments${pathOf(version)}`), {
        deploymentSpecifications: [{ ...spec, ...own }, ...otherSpecs],
      });
    } catch (error) {
      // Otherwise each try would leave a version behind, and a split that starves those made later.
      if (values.pin) await removeSplit(fn).catch(() => null);
      if (!existing && may("delete_function")) await api("DELETE", nvcf(pathOf(version))).catch(() => null);
      throw error;
    }
    go(href(pathOf(version)));
  }

  const content = [
    !existing && card("What to run", padded(definitionFields(earlier))),
    card(
      "Where, and how many",
      padded(
        beside(
          await hardwareField(spec),
          whole("Calls at once", "concurrency", spec?.maxRequestConcurrency ?? 1, 1, {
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

const definitionFields = (earlier) => [
  nameField(earlier?.name),
  programFields(earlier),
  beside(
    input("Path", "inferenceUrl", {
      value: earlier?.inferenceUrl ?? "/",
      required: true,
      hint: "Where it takes calls.",
    }),
    input("Health path", "healthUri", {
      value: earlier?.healthUri ?? "/v2/health/ready",
      required: true,
      hint: "Answers 200 when ready.",
    }),
    whole("Port", "inferencePort", earlier?.inferencePort ?? 8000, 1, {
      max: 65535,
      hint: "Where the container listens.",
    }),
  ),
  h(
    "details",
    { open: Boolean(earlier?.containerEnvironment || earlier?.secrets) },
    h("summary", "Environment and secrets"),
    variableFields(earlier),
  ),
];

/** A new version keeps all that the form does not show, such as models and rate limits. */
async function register(values, earlier) {
  const { name, inferenceUrl, healthUri } = values;
  const inferencePort = Number(values.inferencePort);
  const hasOwnPort = earlier && earlier.health.port !== (earlier.inferencePort ?? 8000);
  const health = earlier && {
    ...earlier.health,
    uri: healthUri,
    port: hasOwnPort ? earlier.health.port : inferencePort,
  };
  const definition = {
    ...earlier,
    annotations: null,
    ...programOf(values, earlier),
    name,
    inferenceUrl,
    inferencePort,
    healthUri,
    health,
  };
  return (await api("POST", nvcf(earlier ? `/functions/${earlier.id}/versions` : "/functions"), definition)).function;
}
