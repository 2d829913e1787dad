// Formats numbers and times for display.

const NO_VALUE = "–";
const plain = new Intl.NumberFormat("en", { maximumFractionDigits: 2 });
const brief = new Intl.NumberFormat("en", { notation: "compact", maximumSignificantDigits: 3 });
const relative = new Intl.RelativeTimeFormat("en");
const UNITS = [
  ["day", 86400],
  ["hour", 3600],
  ["minute", 60],
];

export const number = (value) => (value == null ? NO_VALUE : plain.format(value));
export const compact = (value) => (value == null ? NO_VALUE : brief.format(value));
export const hours = (seconds) => (seconds > 0 && seconds < 36 ? "< 0.01" : number(seconds / 3600));
export const count = (value, noun) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const clock = (time) => new Date(time).toLocaleTimeString("en-GB");
export const shortId = (id) => id.slice(0, 8);
export const sum = (items, field) => items.reduce((total, item) => total + (item[field] ?? 0), 0);

export function milliseconds(value) {
  if (value == null) return NO_VALUE;
  return value < 1000 ? `${compact(value)} ms` : `${compact(value / 1000)} s`;
}

export function fromNow(time) {
  const seconds = (new Date(time) - Date.now()) / 1000;
  const [unit, length] = UNITS.find(([, length]) => Math.abs(seconds) >= length) ?? [];
  return unit ? relative.format(Math.round(seconds / length), unit) : "just now";
}

/** "NOT_READY" becomes "Not ready". */
export const humanize = (constant) =>
  constant[0] + constant.slice(1).toLowerCase().replaceAll("_", " ").replace("gpu", "GPU");

/** Converts one of the API's ISO 8601 durations to seconds. These never use months, and a year is 365 days. */
export function secondsOf(duration) {
  const lengths = { Y: 365 * 86400, D: 86400, H: 3600, M: 60, S: 1 };
  return [...duration.matchAll(/([\d.]+)([YDHMS])/g)].reduce((total, [, n, unit]) => total + n * lengths[unit], 0);
}

export function duration(iso) {
  const seconds = secondsOf(iso);
  const [unit, length] = UNITS.find(([, length]) => seconds % length === 0) ?? ["second", 1];
  return count(seconds / length, unit);
}
