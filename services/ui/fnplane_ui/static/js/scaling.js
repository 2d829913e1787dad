// The bounds of a deployment: their fields, and the dialog that changes them.

import { api, nvcf } from "./api.js";
import { h } from "./dom.js";
import { secondsOf } from "./format.js";
import { beside, formDialog, whole } from "./forms.js";
import { hardwareName } from "./functions.js";

/** `suffix` tells apart the specifications of one deployment. */
export const boundsFields = ({ minInstances = 0, maxInstances = 1, scaleToZeroAfter = "PT30M" } = {}, suffix = "") =>
  beside(
    whole("Min instances", `min${suffix}`, minInstances, 0, { hint: "At 0, a call wakes it." }),
    whole("Max instances", `max${suffix}`, maxInstances, 1),
    whole("Idle seconds", `idle${suffix}`, secondsOf(scaleToZeroAfter), 1, {
      step: "any",
      hint: "Before it scales to zero.",
    }),
  );

export const boundsFrom = (values, suffix = "") => ({
  minInstances: Number(values[`min${suffix}`]),
  maxInstances: Number(values[`max${suffix}`]),
  scaleToZeroAfter: `PT${Number(values[`idle${suffix}`])}S`,
});

export function scaleDialog({ name, deployment }) {
  const specs = deployment.deploymentSpecifications;
  const fields = specs.map((spec, index) =>
    h("fieldset", h("legend.muted", `On ${hardwareName(spec)}`), boundsFields(spec, index)),
  );
  formDialog(`Scale ${name}`, fields, "Save", async (values) => {
    for (const [index, spec] of specs.entries()) {
      const path = `/deployments/${deployment.deploymentId}/gpu-specifications/${spec.gpuSpecificationId}`;
      await api("PATCH", nvcf(path), boundsFrom(values, index));
    }
    return "The bounds are saved.";
  });
}
