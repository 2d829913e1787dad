// The page that lists, creates and revokes API keys.

import { api, get } from "../api.js";
import { h } from "../dom.js";
import { checkbox, confirm, dialog, fieldRow, form, formDialog, input, select } from "../forms.js";
import { live } from "../live.js";
import { currentUrlWith, navigate, query } from "../router.js";
import { account, hasScope, may } from "../session.js";
import {
  badge,
  button,
  card,
  code,
  emptyState,
  heading,
  missingScope,
  relativeTime,
  snippet,
  table,
} from "../widgets.js";

// The services that a key can be used with. A key has one policy for each service that it is valid for.
const SERVICES = [
  {
    title: "Functions",
    id: "nvidia-cloud-functions-ncp-service-id-aketm",
    resources: ["account-functions", "authorized-functions"],
    scopes: [
      "invoke_function",
      "list_functions",
      "list_functions_details",
      "queue_details",
      "register_function",
      "deploy_function",
      "update_function",
      "delete_function",
      "update_secrets",
      "authorize_clients",
      "manage_telemetries",
    ],
  },
  {
    title: "Tasks",
    id: "nvidia-cloud-tasks-ncp-service-id-nvcttasks",
    resources: ["account-tasks"],
    scopes: ["launch_task", "list_tasks", "task_details", "list_events", "list_results", "cancel_task", "delete_task"],
  },
];
const LIFETIMES = [
  ["1", "1 day"],
  ["7", "7 days"],
  ["30", "30 days"],
  ["90", "90 days"],
  ["364", "1 year"],
];
const SHARED_OWNER = "svc@nvcf-api.local"; // The same default owner as in `fnplane key`.

const owner = () => query("owner") || SHARED_OWNER;
const headers = (issuer) => ({ "Key-Issuer-Id": issuer, "Key-Owner-Id": owner(), "Key-Owner-Account": account() });
const newButton = () => button("New key", newDialog, { look: "primary", symbol: "plus" });

async function load() {
  const lists = await Promise.all(SERVICES.map(({ id }) => get("/v1/keys", headers(id))));
  return lists.flatMap((it) => it.keys).sort((a, b) => new Date(b.created_at) - new Date(a.created_at));
}

export default function keys(signal) {
  const top = heading("API keys", {
    about: "Credentials for programs, each with only the scopes that it needs.",
    actions: may("manage_keys") && newButton(),
  });
  if (!may("manage_keys")) return [top, card(null, missingScope("manage_keys", "Managing keys"))];
  const field = input("Owner", "owner", {
    value: owner(),
    required: true,
    maxlength: 256,
    pattern: "[ -~]+",
    title: "Plain letters, digits and signs",
  });
  const ofOwner = form(field, "Show", ({ owner }) => navigate(currentUrlWith({ owner })), { look: "" });
  ofOwner.className = "toolbar";
  const none = () =>
    emptyState(
      "keys",
      "No keys yet",
      "This owner has none here. Make one for each program that calls a function.",
      newButton(),
    );
  return [top, ofOwner, live(signal, 15, load, (keys) => card(null, keys.length ? keyTable(keys) : none()))];
}

const keyTable = (keys) =>
  table(keys, [
    ["Name", (it) => h("strong", it.description)],
    ["Key", (it) => code(it.value)],
    ["Status", (it) => badge(it.status)],
    ["Created", (it) => relativeTime(it.created_at)],
    ["Expires", (it) => relativeTime(it.expires_at)],
    ["", (it) => button("Revoke", () => revokeDialog(it), { look: "small.danger" }), "number"],
  ]);

const revokeDialog = (key) =>
  confirm(`Revoke ${key.description}?`, "Whatever uses this key is refused from then on.", "Revoke", async () => {
    await api("DELETE", `/v1/keys/${key.id}`, undefined, headers(key.issuer_service_id));
    return "The key is revoked.";
  });

function newDialog() {
  const fields = [
    fieldRow(
      input("Name", "description", {
        required: true,
        maxlength: 64,
        pattern: "[\\w \\-]+",
        hint: "Letters, digits, spaces and hyphens.",
      }),
      select("Expires after", "days", LIFETIMES, { value: "90" }),
    ),
    SERVICES.filter((it) => it.scopes.some(hasScope)).map(({ title, scopes }) =>
      h(
        "fieldset",
        h("legend", title),
        h(
          "div.checks",
          scopes
            .filter(hasScope)
            .map((value) => checkbox(code(value), "scope", { value, checked: value === "invoke_function" })),
        ),
      ),
    ),
  ];
  formDialog("New API key", fields, "Make key", async ({ description, days }, data) => {
    const policies = SERVICES.map(({ id, resources, scopes }) => ({
      aud: id,
      resources: resources.map((type) => ({ type, id: "*" })),
      scopes: scopes.filter((scope) => data.getAll("scope").includes(scope)),
    })).filter((it) => it.scopes.length);
    if (!policies.length) throw new Error("Choose at least one scope.");
    const body = {
      description,
      expires_at: new Date(Date.now() + days * 864e5),
      authorizations: { policies },
      audience_service_ids: policies.map((it) => it.aud),
    };
    const { value } = await api("POST", "/v1/keys", body, headers(policies[0].aud));
    dialog("Copy your key now", (close) =>
      h(
        "div.stack",
        h("p.muted", "It is never shown again."),
        snippet(value),
        h("div.submit", button("Done", close, { look: "primary" })),
      ),
    );
  });
}
