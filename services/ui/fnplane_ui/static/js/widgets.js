// The components that the pages are built from.

import { h } from "./dom.js";
import { fromNow, humanize } from "./format.js";
import { icon } from "./icons.js";

const TONES = {
  good: ["ACTIVE", "READY", "RUNNING", "COMPLETED", "HEALTHY", "IDLE", "SUCCEEDED"],
  info: ["DEPLOYING", "STARTING", "QUEUED", "LAUNCHED", "CANARY"],
  warn: ["DEGRADING", "NOT_READY", "SUSPENDED", "CORDON", "CORDON_AND_DRAIN", "WAITING_FOR_GPUS", "UNKNOWN", "UNDOING"],
  idle: ["INACTIVE", "CANCELED", "EXPIRED", "TERMINATING", "SHARED", "NOT_DEPLOYED", "ABANDONED", "SUPERSEDED"],
};

export function badge(status) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "bad";
  return h(`span.badge.${tone}`, humanize(status));
}

/** Returns a page's heading. `trail` is its breadcrumbs, as pairs of a name and a URL. */
export function heading(title, { trail = [], status, about, actions } = {}) {
  document.title = `${title} · fnplane`;
  const above = trail.map(([name, href]) => h("a", { href }, name));
  return h(
    "header.heading",
    h(
      "div",
      above.length > 0 && h("nav.trail", { "aria-label": "Breadcrumbs" }, above),
      h("div.row", h("h1", title), status && badge(status)),
      about ? h("p.muted", about) : null,
    ),
    h("div.row", actions),
  );
}

export const card = (title, content, headerExtra) =>
  h("section.card", title && h("header", h("h2", title), headerExtra), content);
export const padded = (...content) => h("div.padded.stack", content);
export const tile = (name, value, detail) =>
  h("div.card.tile", h("span", name), h("strong", value), h("small", detail));
export const notice = (tone, ...text) => h(`p.notice.${tone}`, { role: tone === "bad" && "alert" }, text);
export const relativeTime = (time) =>
  h("time", { datetime: time, title: new Date(time).toLocaleString() }, fromNow(time));
export const emptyState = (symbol, title, advice, next) =>
  h("div.empty", icon(symbol), h("h3", title), h("p", advice), next);

/** Returns the first line of a failure message, without the instance's log lines that may follow it. */
export const headline = (text) => text.split("\n")[0].replace(/ Last log lines:$/, "");

/** Returns a notice with the message of a function's or a version's summary, unless all is well. */
export function summaryNotice({ state, call, message }) {
  if (state === "ACTIVE" || state === "IDLE" || !message) return null;
  const isExpected = state === "STARTING" || state === "NOT_DEPLOYED";
  return notice(isExpected ? "info" : call === "REFUSED" || state === "START_FAILED" ? "bad" : "warn", message);
}

export function failureDetails(text) {
  const rest = text.split("\n").slice(1).join("\n");
  return [headline(text), rest && h("span.last-lines", h("code", rest))];
}

export const missingScope = (scope, what) =>
  emptyState("lock", "Permission denied", [
    `${what} needs the scope `,
    h("code", scope),
    ". Sign in with one that has it.",
  ]);

export function errorState(error) {
  if (error.status === 403) return emptyState("lock", "Permission denied", error.message);
  return emptyState("alert", error.status === 404 ? "Not found" : "This could not be loaded", error.message);
}

/** Returns a button, or a link if `action` is a URL. `look` holds CSS classes, such as "primary.small". */
export function button(label, action, { look = "", symbol } = {}) {
  const [tag, properties] =
    typeof action === "string" ? ["a", { href: action }] : ["button", { type: "button", onclick: action }];
  return h(`${tag}.button.${look}`, properties, symbol && icon(symbol), label);
}

export const iconButton = (label, symbol, onclick) =>
  h("button.button.bare", { type: "button", "aria-label": label, title: label, onclick }, icon(symbol));

/**
 * Returns a table. Each column is a title, a function that renders a cell, and an optional class: "number" or "prose".
 */
export function table(rows, columns, { short = false } = {}) {
  columns = columns.filter(Boolean);
  const titles = columns.map(([title, , look = ""]) => h(`th.${look}`, title || h("span.unseen", "Actions")));
  const cells = (row) => columns.map(([, show, look = ""]) => h(`td.${look}`, show(row)));
  return h(
    short ? "div.scrolls.short" : "div.scrolls",
    { tabindex: short && 0 },
    h(
      "table",
      h("thead", h("tr", titles)),
      h(
        "tbody",
        rows.map((row) => h("tr", cells(row))),
      ),
    ),
  );
}

/** Returns a definition list of the entries that have a value. */
export const definitionList = (values) =>
  h(
    "dl.facts",
    Object.entries(values).map(([name, value]) => (value ? [h("dt", name), h("dd", value)] : null)),
  );

export const code = (text) => (text ? h("code", text) : null);

export const meter = (name, fraction, detail) =>
  h(
    "div.meter",
    h("div.row.apart", name && h("strong", name), h("small", detail)),
    h("div.bar.accent", h("div", { style: `width: ${Math.min(100, 100 * fraction || 0)}%` })),
  );

export function snippet(text) {
  async function copy({ currentTarget }) {
    getSelection().selectAllChildren(currentTarget.previousSibling);
    if (!isSecureContext) return toast("Selected. Copy it with your keyboard."); // Plain HTTP has no clipboard.
    await navigator.clipboard.writeText(text);
    toast("Copied.");
  }
  return h("div.snippet", h("pre", text), iconButton("Copy", "copy", copy));
}

export function toast(text) {
  const element = h("p", text);
  document.getElementById("toasts").append(element);
  setTimeout(() => element.remove(), 4000);
}

/** Shortens an instance id, which is its workload's UUID followed by its slot and generation. */
export const instanceName = (id) => h("code", { title: id }, id.slice(0, 4) + id.slice(36));
