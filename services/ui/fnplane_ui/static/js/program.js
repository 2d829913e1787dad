// The form fields and details that functions and tasks share: the program to run, and its hardware.

import { loadClusters } from "./clusters.js";
import { h } from "./dom.js";
import { checkbox, fieldRow, input, select, textarea } from "./forms.js";
import { hardwareName } from "./functions.js";
import { hasScope } from "./session.js";
import { code } from "./widgets.js";

/** Returns the entries of a definition list that say what a version or a task runs. */
export function programEntries({ bundle, containerImage, containerArgs, helmChart }) {
  if (!bundle) return { Image: code(containerImage), Chart: code(helmChart), Arguments: code(containerArgs) };
  const isProcess = containerImage === "process://";
  return {
    Bundle: code(bundle.digest.slice(0, 12)),
    Runtime: isProcess ? "Process" : "Container",
    "Base image": isProcess ? null : code(containerImage),
    Python: bundle.environment?.python,
    Command: code(containerArgs),
  };
}

/** Returns the field for a name. An existing function's name is part of its URL, and so cannot be edited. */
export const nameField = (existing) =>
  input("Name", "name", {
    value: existing,
    readonly: Boolean(existing),
    required: true,
    maxlength: 128,
    pattern: "[A-Za-z0-9][\\w.\\-]*",
    hint: !existing && "Letters, digits, dots, hyphens and underscores.",
  });

/**
 * Returns the image and argument fields, prefilled from `previous`, which needs no image if it has a chart or models.
 */
export const programFields = (previous) => [
  input(previous?.bundle ? "Base image" : "Image", "containerImage", {
    value: previous?.containerImage,
    required: !previous,
    placeholder: "registry.example.com/team/model:1.0",
    hint: previous?.bundle
      ? "The new version runs the same uploaded folder. To change its files, use fnplane deploy."
      : hasScope("run_process") &&
        "Or process:// and a directory on the cluster's machine, to run the arguments there as a command.",
  }),
  argumentsField(previous),
];

const spansLines = ({ value }) => /[\r\n]/.test(value);

function argumentsField(previous) {
  const properties = {
    value: previous?.containerArgs,
    hint: `${previous?.bundle ? "" : "Optional. "}Split as a shell would, but not run by one.`,
  };
  const field = spansLines(properties) ? textarea : input; // An <input> drops line breaks from its value.
  return field(previous?.bundle ? "Command" : "Arguments", "containerArgs", properties);
}

export const variableFields = (previous) =>
  h(
    "div.stack",
    fieldRow(
      textarea("Environment", "environment", {
        value: previous?.containerEnvironment
          ?.filter((it) => !spansLines(it))
          .map((it) => `${it.key}=${it.value}`)
          .join("\n"),
        hint: `NAME=value, one to a line.${previous?.containerEnvironment?.some(spansLines) ? " Values of several lines are kept." : ""}`,
      }),
      textarea("Secrets", "secrets", {
        autocomplete: "off",
        hint: previous?.secrets
          ? `NAME=value, one to a line, for new values only. It keeps ${previous.secrets.join(", ")}.`
          : "NAME=value, one to a line. They are never shown again.",
      }),
    ),
    !previous?.helmChart &&
      checkbox("Also set these secrets as environment variables", "asVariables", { checked: true }),
  );

/** Parses NAME=value lines. An error gives the line's number but never its text, which may be a secret. */
function parsePairs(label, text) {
  return text.split("\n").flatMap((line, index) => {
    if (!line.trim()) return [];
    const [, name, value] = line.match(/^\s*([^=\s]+)=(.*)$/s) ?? [];
    if (!name || (label === "Secrets" && !value)) throw new Error(`${label}, line ${index + 1}: write NAME=value.`);
    return [[name, value]];
  });
}

/** Returns the variables in `text`, and those of `previous` that the form cannot show, each in its old position. */
function environmentOf(text, previous = []) {
  const variables = parsePairs("Environment", text).map(([key, value]) => ({ key, value }));
  for (const [position, old] of previous.entries())
    if (spansLines(old) && !variables.some((it) => it.key === old.key)) variables.splice(position, 0, old);
  return variables;
}

export function programOf({ containerImage, containerArgs, environment, secrets, asVariables }, previous) {
  const given = parsePairs("Secrets", secrets).map(([name, value]) => ({ name, value }));
  const variables = asVariables ? given.map((it) => it.name) : [];
  return {
    containerImage: containerImage.trim(),
    containerArgs,
    containerEnvironment: environmentOf(environment, previous?.containerEnvironment),
    secrets: given,
    secretEnvironment: [...new Set([...(previous?.secretEnvironment ?? []), ...variables])],
  };
}

/** Returns a list of the available hardware, or text inputs if the credential cannot list it. */
export async function hardwareField(previous) {
  const gpus = (await loadClusters())?.flatMap((cluster) => cluster.gpus) ?? [];
  const offers = gpus.flatMap((gpu) => gpu.instanceTypes.map((type) => ({ gpu: gpu.name, instanceType: type.name })));
  const { gpu, instanceType } = previous ?? { gpu: "CPU", instanceType: "NCP.CPU_1x" };
  if (!offers.length) {
    return fieldRow(
      input("GPU", "gpu", { value: gpu, required: true }),
      input("Instance type", "instanceType", { value: instanceType, required: true }),
    );
  }
  if (previous) offers.push({ gpu, instanceType }); // Keep the previous hardware selectable, even if unavailable.
  const named = new Map(offers.map((it) => [JSON.stringify(it), `${hardwareName(it)} (${it.instanceType})`]));
  return select("Hardware", "hardware", [...named], { value: JSON.stringify({ gpu, instanceType }) });
}

export const hardwareFrom = ({ hardware, gpu, instanceType }) =>
  hardware ? JSON.parse(hardware) : { gpu, instanceType };
