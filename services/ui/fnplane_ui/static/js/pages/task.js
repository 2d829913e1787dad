// The page of one task: its definition, events, results and logs.

import { api, download, get, nvct } from "../api.js";
import { h } from "../dom.js";
import { duration } from "../format.js";
import { confirm } from "../forms.js";
import { hardwareName } from "../functions.js";
import { live } from "../live.js";
import { logs } from "../logs.js";
import { programEntries } from "../program.js";
import { href, navigate } from "../router.js";
import { may } from "../session.js";
import {
  button,
  card,
  code,
  definitionList,
  emptyState,
  failureDetails,
  heading,
  missingScope,
  notice,
  padded,
  relativeTime,
  table,
} from "../widgets.js";
import { progress } from "./tasks.js";

const isOver = (task) => !["QUEUED", "LAUNCHED", "RUNNING"].includes(task.status);

export default async function page(signal, id) {
  const path = nvct(`/tasks/${id}`);
  await get(path);
  const load = () =>
    Promise.all([
      get(path),
      may("list_events") && get(`${path}/events?limit=1000`),
      may("list_results") && get(`${path}/results?limit=1000`),
    ]);
  return [
    live(signal, 2, load, ([{ task }, { events }, { results }]) => [
      heading(task.name, {
        trail: [["Tasks", href("/tasks")]],
        status: task.status,
        about: task.description,
        actions: actions(task, path),
      }),
      task.healthInfo && notice(isOver(task) ? "bad" : "warn", failureDetails(task.healthInfo.error)),
      isOver(task) && task.resultsPending && notice("warn", "Its last files are still to be stored."),
      task.resultsError && notice(task.resultsPending ? "warn" : "bad", failureDetails(task.resultsError)),
      h(
        "div.columns",
        card("Definition", padded(definition(task))),
        card("Events", events ? eventTable(events) : missingScope("list_events", "Seeing events")),
      ),
      card("Results", results ? resultTable(results) : missingScope("list_results", "Seeing results")),
    ]),
    logs(signal, nvct(`/tasks/${id}/logs`)),
  ];
}

function actions(task, path) {
  const cancel = () =>
    confirm(
      "Cancel this task?",
      "It is asked to stop, and cannot be resumed. Its results are kept.",
      "Cancel task",
      async () => {
        await api("POST", `${path}/cancel`);
        return "The task is canceled.";
      },
    );
  const remove = () =>
    confirm(
      "Delete this task?",
      "It is stopped, and its events, results and secrets are deleted.",
      "Delete",
      async () => {
        await api("DELETE", path);
        navigate(href("/tasks"));
        return "The task is deleted.";
      },
    );
  return [
    may("cancel_task") && !isOver(task) && button("Cancel task", cancel),
    may("delete_task") && button("Delete", remove, { look: "danger" }),
  ];
}

const definition = (task) =>
  definitionList({
    Progress: task.percentComplete != null && progress(task),
    Id: code(task.id),
    Launched: relativeTime(task.createdAt),
    Hardware: hardwareName(task.gpuSpecification),
    ...programEntries(task),
    "Time limit": task.maxRuntimeDuration && duration(task.maxRuntimeDuration),
    Secrets: code(task.secrets?.join(", ")),
  });

const eventTable = (events) =>
  events.length
    ? table(
        events.toReversed(),
        [
          ["Time", (it) => relativeTime(it.createdAt)],
          ["Message", (it) => failureDetails(it.message), "prose"],
        ],
        { short: true },
      )
    : emptyState("lines", "No events yet", "The task is waiting for free capacity on a cluster.");

const titleOf = ({ name, part }) => name.replace(/_[0-9a-f-]{36}$/, "") + (part ? `, part ${part}` : "");

const resultTable = (results) =>
  results.length
    ? table(
        results.toReversed(),
        [
          ["Name", (it) => h("span", { title: it.name }, titleOf(it))],
          ["Reported", (it) => relativeTime(it.createdAt)],
          [
            "Metadata",
            (it) =>
              code(
                Object.entries(it.metadata)
                  .map(([name, value]) => `${name}: ${JSON.stringify(value)}`)
                  .join(", "),
              ),
            "prose",
          ],
          [
            "",
            (it) =>
              it.downloadUrl && button("Download", () => download(it.downloadUrl, `${it.name}.zip`), { look: "small" }),
          ],
        ],
        { short: true },
      )
    : emptyState("download", "No results", "A task reports each one in its progress file.");
