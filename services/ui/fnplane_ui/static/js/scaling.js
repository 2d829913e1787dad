// The form fields and the dialog for a deployment's scaling limits.

import { api, nvcf } from "./api.js";
import { h } from "./dom.js";
import { secondsOf } from "./format.js";
import { fieldRow, formDialog, numberInput } from "./forms.js";
import { hardwareName } from "./functions.js";

/** Returns the scaling fields. `suffix` keeps their names distinct if a deployment has several specifications. */
export const boundsFields = ({ minInstances = 0, maxInstances = 1, scaleToZeroAfter = "PT30M" } = {}, suffix = "") =>
  fieldRow(
    numberInput("Min instances", `min${suffix}`, minInstances, 0, { hint: "At 0, a call starts an instance." }),
    numberInput("Max instances", `max${suffix}`, maxInstances, 1),
    numberInput("Idle seconds", `idle${suffix}`, secondsOf(scaleToZeroAfter), 1, {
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
