// The fields that say what to run and on what, which a function and a task have in common.

import { loadClusters } from "./clusters.js";
import { beside, input, select, textarea } from "./forms.js";
import { hardwareName } from "./functions.js";
import { holds } from "./session.js";

export const nameField = (value) =>
  input("Name", "name", {
    value,
    required: true,
    maxlength: 128,
    pattern: "[A-Za-z0-9][\\w\\-]*",
    hint: "Letters, digits, hyphens and underscores.",
  });

/** `earlier` is a definition to start from. One that runs a chart or only models needs no image. */
export const programFields = (earlier) => [
  input("Image", "containerImage", {
    value: earlier?.containerImage,
    required: !earlier,
    placeholder: "registry.example.com/team/model:1.0",
    hint:
      holds("run_process") &&
      "Or process:// and a directory on the cluster's machine, to run the arguments there as a command.",
  }),
  input("Arguments", "containerArgs", {
    value: earlier?.containerArgs,
    hint: "Optional. Split as a shell would, but not run by one.",
  }),
];

const spansLines = ({ value }) => /[\r\n]/.test(value);

export const variableFields = (earlier) =>
  beside(
    textarea("Environment", "environment", {
      value: earlier?.containerEnvironment
        ?.filter((it) => !spansLines(it))
        .map((it) => `${it.key}=${it.value}`)
        .join("\n"),
      hint: `NAME=value, one to a line.${earlier?.containerEnvironment?.some(spansLines) ? " Values of several lines are kept." : ""}`,
    }),
    textarea("Secrets", "secrets", {
      value: earlier?.secrets?.map((name) => `${name}=`).join("\n"),
      autocomplete: "off",
      hint: "NAME=value, one to a line. They are never shown again, so a new version needs them anew.",
    }),
  );

/** A refusal names the line, and never shows it. */
function pairs(label, text) {
  return text.split("\n").flatMap((line, index) => {
    if (!line.trim()) return [];
    const [, name, value] = line.match(/^\s*([^=\s]+)=(.*)$/s) ?? [];
    if (!name || (label === "Secrets" && !value)) throw new Error(`${label}, line ${index + 1}: write NAME=value.`);
    return [[name, value]];
  });
}

export function programOf({ containerImage, containerArgs, environment, secrets }, earlier) {
  const kept = earlier?.containerEnvironment?.filter(spansLines).map((it) => [it.key, it.value]) ?? [];
  return {
    containerImage: containerImage.trim(),
    containerArgs,
    containerEnvironment: [...kept, ...pairs("Environment", environment)].map(([key, value]) => ({ key, value })),
    secrets: pairs("Secrets", secrets).map(([name, value]) => ({ name, value })),
  };
}

/** A choice of what is on offer. A credential that cannot list that must name it. */
export async function hardwareField(earlier) {
  const gpus = (await loadClusters())?.flatMap((cluster) => cluster.gpus) ?? [];
  const offers = gpus.flatMap((gpu) => gpu.instanceTypes.map((type) => ({ gpu: gpu.name, instanceType: type.name })));
  const { gpu, instanceType } = earlier ?? { gpu: "CPU", instanceType: "NCP.CPU_1x" };
  if (!offers.length) {
    return beside(
      input("GPU", "gpu", { value: gpu, required: true }),
      input("Instance type", "instanceType", { value: instanceType, required: true }),
    );
  }
  if (earlier) offers.push({ gpu, instanceType }); // Or a new version would move, were its own not on offer just now.
  const named = new Map(offers.map((it) => [JSON.stringify(it), `${hardwareName(it)} (${it.instanceType})`]));
  return select("Hardware", "hardware", [...named], { value: JSON.stringify({ gpu, instanceType }) });
}

export const hardwareFrom = ({ hardware, gpu, instanceType }) =>
  hardware ? JSON.parse(hardware) : { gpu, instanceType };
