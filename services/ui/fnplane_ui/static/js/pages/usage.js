// The page that reports an account's usage, and exports it as CSV.

import { get, nvcf, nvct } from "../api.js";
import { chart } from "../chart.js";
import { saveCsv } from "../csv.js";
import { h } from "../dom.js";
import { compact, hours, number, shortId, sum } from "../format.js";
import { form, input } from "../forms.js";
import { loadFunctions } from "../functions.js";
import { currentUrlWith, href, navigate, query } from "../router.js";
import { account, may } from "../session.js";
import { button, card, code, emptyState, errorState, heading, table, tile } from "../widgets.js";
import { mayList } from "./functions.js";

const USAGE_FIELDS = ["requests", "gpuSeconds", "inputTokens", "outputTokens"];
const [HOUR, DAY] = [3600e3, 86400e3];

const dayOf = (time) => new Date(time).toISOString().slice(0, 10);
const totals = (rows) => Object.fromEntries(USAGE_FIELDS.map((field) => [field, sum(rows, field)]));

export default async function usage() {
  const today = dayOf(Date.now());
  const dayParameter = (name) => !Number.isNaN(Date.parse(query(name))) && dayOf(query(name));
  const [from, to] = [dayParameter("from") || `${today.slice(0, 8)}01`, dayParameter("to") || today];
  const [start, end] = [Date.parse(from), Date.parse(to) + DAY];
  const date = (label, name, value) => input(label, name, { type: "date", value, required: true });
  const period = form(
    [date("From", "from", from), date("To", "to", to)],
    "Show",
    (days) => navigate(currentUrlWith(days)),
    {
      look: "",
    },
  );
  period.className = "toolbar";
  const top = (actions) => [
    heading("Usage", { about: "What this account's functions and tasks have used. Days are in UTC.", actions }),
    period,
  ];

  let used, functions, tasks;
  try {
    const parameters = new URLSearchParams({
      from: new Date(start).toISOString(),
      to: new Date(end).toISOString(),
      by: "hour",
    });
    [used, functions, { tasks }] = await Promise.all([
      get(nvcf(`/usage?${parameters}`)),
      mayList() ? loadFunctions() : [],
      may("list_tasks") ? get(nvct("/tasks?limit=1000")) : { tasks: [] },
    ]);
  } catch (error) {
    return [top(), card(null, errorState(error))];
  }
  const rows = [...used.usage, ...used.tasks];
  if (!rows.length) {
    return [
      top(),
      card(
        null,
        emptyState(
          "usage",
          "Nothing used in these days",
          "Calls, GPU time and tokens are counted here within seconds. Call a function, or choose other days.",
        ),
      ),
    ];
  }
  const names = new Map([...functions, ...tasks].map((it) => [it.id, it.name]));
  const all = totals(rows);
  const save = () =>
    saveCsv(`usage-${account()}-${from}-${to}.csv`, [
      ["hour", "name", "functionId", "functionVersionId", "taskId", ...USAGE_FIELDS],
      ...rows.map((it) => [
        it.hour,
        names.get(it.functionId ?? it.taskId),
        it.functionId,
        it.functionVersionId,
        it.taskId,
        ...USAGE_FIELDS.map((field) => it[field] ?? 0),
      ]),
    ]);
  return [
    top(button("Export CSV", save, { symbol: "download" })),
    h(
      "div.tiles",
      tile("Calls", number(all.requests)),
      tile("GPU-hours", hours(all.gpuSeconds)),
      tile("Input tokens", compact(all.inputTokens)),
      tile("Output tokens", compact(all.outputTokens)),
    ),
    charts(rows, Date.parse(dayOf(used.from)), Math.min(end, Date.now())), // Start at the oldest retained day.
    used.usage.length > 0 && card("Functions", versionTable(used.usage, names)),
    used.tasks.length > 0 && card("Tasks", taskTable(used.tasks, names)),
  ];
}

function charts(rows, start, end) {
  const step = end - start > 3 * DAY ? DAY : HOUR;
  const steps = Map.groupBy(rows, (it) => Math.floor((Date.parse(it.hour) - start) / step));
  const chartValues = (rows) => ({ requests: sum(rows, "requests"), gpuHours: sum(rows, "gpuSeconds") / 3600 });
  const points = Array.from({ length: Math.ceil((end - start) / step) }, (_, at) => ({
    time: start + at * step,
    ...chartValues(steps.get(at) ?? []),
  }));
  const formatTime = (time) =>
    new Date(time).toLocaleString("en-GB", {
      timeZone: "UTC",
      day: "numeric",
      month: "short",
      ...(step === HOUR && { hour: "2-digit", minute: "2-digit" }),
    });
  return h(
    "div.columns",
    [
      ["Calls", "requests", "accent"],
      ["GPU-hours", "gpuHours", "good"],
    ].map(([name, field, tone]) => {
      const { element, show } = chart(`${name} by ${step === DAY ? "day" : "hour"}`, [{ name, field, tone }], {
        label: formatTime,
        shape: "bars",
      });
      show(points, chartValues(rows));
      return element;
    }),
  );
}

const totalsBy = (rows, id) =>
  [...Map.groupBy(rows, (it) => it[id]).values()]
    .map((group) => ({ ...group[0], ...totals(group) }))
    .sort((a, b) => b.gpuSeconds - a.gpuSeconds || b.requests - a.requests);

/** Returns a link to a function or a task, or only its id if it has been deleted. */
const named = (id, section, names) =>
  names.has(id) ? h("a", { href: href(`/${section}/${id}`) }, names.get(id)) : code(id);

const taskTable = (rows, names) =>
  table(totalsBy(rows, "taskId"), [
    ["Task", (it) => named(it.taskId, "tasks", names)],
    ["GPU-hours", (it) => hours(it.gpuSeconds), "number"],
  ]);

const versionTable = (rows, names) =>
  table(totalsBy(rows, "functionVersionId"), [
    ["Function", (it) => named(it.functionId, "functions", names)],
    ["Version", (it) => code(shortId(it.functionVersionId))],
    ["Calls", (it) => number(it.requests), "number"],
    ["GPU-hours", (it) => hours(it.gpuSeconds), "number"],
    ["Input tokens", (it) => number(it.inputTokens), "number"],
    ["Output tokens", (it) => number(it.outputTokens), "number"],
  ]);
