// The pieces that pages are made of.

import { h } from "./dom.js";
import { fromNow, words } from "./format.js";
import { icon } from "./icons.js";

const TONES = {
  good: ["ACTIVE", "READY", "RUNNING", "COMPLETED", "HEALTHY"],
  info: ["DEPLOYING", "STARTING", "QUEUED", "LAUNCHED"],
  warn: ["DEGRADING", "NOT_READY", "SUSPENDED", "CORDON", "CORDON_AND_DRAIN"],
  idle: ["INACTIVE", "CANCELED", "EXPIRED", "TERMINATING", "SHARED"],
};

export function badge(status) {
  const tone = Object.keys(TONES).find((tone) => TONES[tone].includes(status)) ?? "bad";
  return h(`span.badge.${tone}`, words(status));
}

/** `trail` leads here, as pairs of a name and an address. */
export function heading(title, { trail = [], status, about, actions } = {}) {
  document.title = `${title} · fnplane`;
  const above = trail.map(([name, href]) => h("a", { href }, name));
  return h(
    "header.heading",
    h(
      "div",
      above.length > 0 && h("nav.trail", { "aria-label": "Above this page" }, above),
      h("div.row", h("h1", title), status && badge(status)),
      about ? h("p.muted", about) : null,
    ),
    h("div.row", actions),
  );
}

export const card = (title, content, beside) =>
  h("section.card", title && h("header", h("h2", title), beside), content);
export const padded = (...content) => h("div.padded.stack", content);
export const tile = (name, value, detail) =>
  h("div.card.tile", h("span", name), h("strong", value), h("small", detail));
export const notice = (tone, ...text) => h(`p.notice.${tone}`, { role: tone === "bad" && "alert" }, text);
export const when = (time) => h("time", { datetime: time, title: new Date(time).toLocaleString() }, fromNow(time));
export const empty = (symbol, title, advice, next) =>
  h("div.empty", icon(symbol), h("h3", title), h("p", advice), next);

/** The plane's account of a failure is a sentence, and may go on with an instance's last lines. */
export const headline = (text) => text.split("\n")[0].replace(/ Last log lines:$/, "");

export function report(text) {
  const rest = text.split("\n").slice(1).join("\n");
  return [headline(text), rest && h("span.last-lines", h("code", rest))];
}

export const lacking = (scope, what) =>
  empty("lock", "Not with this credential", [
    `${what} needs the scope `,
    h("code", scope),
    ". Sign in with one that has it.",
  ]);

export function failure(error) {
  if (error.status === 403) return empty("lock", "Not with this credential", error.message);
  return empty("alert", error.status === 404 ? "Not found" : "This could not be loaded", error.message);
}

/** A link if `action` is an address. `look` has classes, such as "primary.small". */
export function button(label, action, { look = "", symbol } = {}) {
  const [tag, properties] =
    typeof action === "string" ? ["a", { href: action }] : ["button", { type: "button", onclick: action }];
  return h(`${tag}.button.${look}`, properties, symbol && icon(symbol), label);
}

export const iconButton = (label, symbol, onclick) =>
  h("button.button.bare", { type: "button", "aria-label": label, title: label, onclick }, icon(symbol));

/** Each column is its title, what it shows of a row, and perhaps a class: "number" or "prose". */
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

/** Leaves out what has no value. */
export const facts = (values) =>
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

/** An instance's id is its workload's, then its slot and its generation. */
export const instanceName = (id) => h("code", { title: id }, id.slice(0, 4) + id.slice(36));
