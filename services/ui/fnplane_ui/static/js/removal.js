// Undeploys or deletes one version, unless that would stop its function from serving without the user's knowing.

import { api, nvcf } from "./api.js";
import { h } from "./dom.js";
import { confirm, dialog } from "./forms.js";
import { isDependable, loadSummary, pathOf } from "./functions.js";
import { undeployDialog } from "./rollouts.js";
import { href, navigate } from "./router.js";
import { button, toast } from "./widgets.js";

const othersOf = (summary, { versionId }) =>
  summary.versions.filter((it) => it.versionId !== versionId && it.status !== "INACTIVE");

/** Returns why the version must stay for now, or null if the function does without it. */
function obstacle(summary, version) {
  if (summary.rollout) return "A rollout of this function is in progress. Wait for it to end, or abandon it.";
  const getsCalls = summary.versions.some((it) => it.versionId === version.versionId && it.share > 0);
  const hasSubstitute = othersOf(summary, version).some((it) => it.weight !== 0 && isDependable(it));
  if (!getsCalls || hasSubstitute) return null;
  return (
    "This version serves the function's calls, and no other is ready to take them. " +
    "Deploy another version, roll back, or undeploy the function first."
  );
}

function explain(title, text, version) {
  const toFunction = button("Go to the function", href(`/functions/${version.id}`), { look: "primary" });
  dialog(title, (close) => h("div.stack", h("p.muted", text), h("div.submit", button("Close", close), toFunction)));
}

/** Asks before running `remove`. The check is repeated afterwards, as the function can change while a dialog is open. */
function confirmRemoval(summary, version, label, warning, remove) {
  const reason = obstacle(summary, version);
  if (reason) return explain("This version is in use", reason, version);
  confirm(`${label} this version?`, warning, label, async () => {
    const reason = obstacle(await loadSummary(version.id), version);
    if (reason) throw new Error(reason);
    return remove();
  });
}

const withSummary = (act) => (version) =>
  loadSummary(version.id).then(
    (summary) => act(summary, version),
    (error) => toast(error.message),
  );

export const undeployVersion = withSummary((summary, version) => {
  if (!summary.rollout && !othersOf(summary, version).length) return undeployDialog(version);
  const warning = "Its calls finish, and then its instances stop. It can be deployed again.";
  confirmRemoval(summary, version, "Undeploy", warning, async () => {
    await api("DELETE", nvcf(`/deployments${pathOf(version)}?graceful=true`));
    return "The version is undeployed.";
  });
});

export const deleteVersion = withSummary((summary, version) => {
  const warning = "Its deployment is deleted too, and no rollback can return to it. This cannot be undone.";
  confirmRemoval(summary, version, "Delete", warning, async () => {
    await api("DELETE", nvcf(pathOf(version)));
    navigate(href("/functions"));
    return "The version is deleted.";
  });
});
