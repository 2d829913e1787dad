// The page that lists and launches tasks.

import { api, get, nvct } from "../api.js";
import { h } from "../dom.js";
import { checkbox, formDialog } from "../forms.js";
import { hardwareName } from "../functions.js";
import { live } from "../live.js";
import { hardwareField, hardwareFrom, nameField, programFields, programOf, variableFields } from "../program.js";
import { currentUrlWith, href, navigate, query } from "../router.js";
import { may } from "../session.js";
import {
  badge,
  button,
  card,
  emptyState,
  heading,
  meter,
  missingScope,
  relativeTime,
  table,
  toast,
} from "../widgets.js";

export const progress = ({ percentComplete }) =>
  percentComplete == null ? "–" : meter(null, percentComplete / 100, `${percentComplete}%`);

const launchButton = () =>
  may("launch_task") &&
  button("Launch a task", () => launchDialog().catch((error) => toast(error.message)), {
    look: "primary",
    symbol: "plus",
  });

export default function tasks(signal) {
  const top = heading("Tasks", {
    about: "Batch jobs, which run once and keep their results.",
    actions: launchButton(),
  });
  if (!may("list_tasks")) return [top, card(null, missingScope("list_tasks", "Seeing tasks"))];
  const path = nvct(`/tasks?${new URLSearchParams({ limit: 50, cursor: query("cursor") ?? "" })}`);
  return [
    top,
    live(
      signal,
      3,
      () => get(path),
      ({ tasks, cursor }) => [
        card(
          null,
          tasks.length
            ? taskTable(tasks)
            : emptyState(
                "tasks",
                "No tasks yet",
                "Launch a container that does its work and exits, such as a fine-tuning run.",
                launchButton(),
              ),
        ),
        h(
          "div.submit",
          query("cursor") && button("Newest", currentUrlWith({ cursor: null })),
          cursor && button("Older", currentUrlWith({ cursor })),
        ),
      ],
    ),
  ];
}

const taskTable = (tasks) =>
  table(tasks, [
    ["Name", (it) => [h("a", { href: href(`/tasks/${it.id}`) }, it.name), h("small", it.description)]],
    ["Status", (it) => badge(it.status)],
    ["Progress", progress],
    ["Hardware", (it) => hardwareName(it.gpuSpecification)],
    ["Launched", (it) => relativeTime(it.createdAt), "number"],
  ]);

async function launchDialog() {
  const fields = [
    nameField(),
    programFields(),
    await hardwareField(),
    checkbox("Keep the files that it writes, for download", "upload", { checked: true }),
    h("details", h("summary", "Environment and secrets"), variableFields()),
  ];
  formDialog("Launch a task", fields, "Launch", async (values) => {
    const own = {
      name: values.name,
      gpuSpecification: hardwareFrom(values),
      resultHandlingStrategy: values.upload ? "UPLOAD" : "NONE",
    };
    const { task } = await api("POST", nvct("/tasks"), { ...programOf(values), ...own });
    if (may("task_details")) navigate(href(`/tasks/${task.id}`));
    return "The task is launched.";
  });
}
