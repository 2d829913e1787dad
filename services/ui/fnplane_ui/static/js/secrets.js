// Lists, sets and removes a function's secrets.

import { api, get, ifAllowed, nvcf } from "./api.js";
import { h } from "./dom.js";
import { confirm, formDialog, input, textarea } from "./forms.js";
import { may } from "./session.js";
import { button, card, code, padded, table } from "./widgets.js";

const pathOf = (id) => nvcf(`/secrets/functions/${id}`);

/** Resolves to the names and uses of a function's secrets, or to null if the user may not list them. */
export const loadSecrets = async (id) =>
  may("list_functions_details", "update_secrets") ? ((await ifAllowed(get(pathOf(id))))?.secrets ?? null) : null;

function setDialog(id, name) {
  const fields = [
    input("Name", "name", { value: name, required: true, readonly: Boolean(name) }),
    textarea("Value", "value", {
      required: true,
      autocomplete: "off",
      hint: "It is never shown again. If the secret is a variable, the instances are replaced one at a time.",
    }),
  ];
  formDialog("Set a secret", fields, "Save", async (secret) => {
    await api("PUT", pathOf(id), { secrets: [secret] });
    return "The secret is set.";
  });
}

const removeDialog = (id, name) =>
  confirm(`Remove the secret ${name}?`, "Running instances lose it. This cannot be undone.", "Remove", async () => {
    await api("DELETE", `${pathOf(id)}/names/${encodeURIComponent(name)}`);
    return "The secret is removed.";
  });

const usage = ({ isVariable, versionIds }) =>
  isVariable
    ? "A variable, and in the secrets file"
    : versionIds.length
      ? "In the secrets file"
      : "Kept for a rollback";

export function secretsCard(id, secrets) {
  const mayChange = may("update_secrets");
  const buttons = ({ name }) => [
    button("Change", () => setDialog(id, name), { look: "small" }),
    " ",
    button("Remove", () => removeDialog(id, name), { look: "small" }),
  ];
  return card(
    "Secrets",
    secrets.length
      ? table(secrets, [["Name", (it) => code(it.name)], ["Use", usage], mayChange && ["", buttons, "number"]])
      : padded(h("p.muted", "This function has no secrets.")),
    mayChange && button("Set a secret", () => setDialog(id), { look: "small" }),
  );
}
