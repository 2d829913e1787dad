// The public API, for the account that is being looked at.

import { h } from "./dom.js";
import { ask, checked } from "./http.js";
import { account, isAway, sendSignedIn } from "./session.js";
import { toast } from "./widgets.js";

export const api = (method, path, body, headers) =>
  ask(method, `/api${path}`, { body, headers, through: sendSignedIn });
export const get = (path, headers) => api("GET", path, undefined, headers);

export const ofAccount = () => `/accounts/${encodeURIComponent(account())}`;
export const nvcf = (path) => `/v2/nvcf${isAway() ? ofAccount() : ""}${path}`;
export const nvct = (path) => `/v1/nvct${isAway() ? ofAccount() : ""}${path}`;

export async function getLines(path) {
  const text = await (await checked(await sendSignedIn(`/api${path}`))).text();
  return text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
}

/** Has the browser save a task's result, which may be too large to fetch into memory. */
export const download = (path, name) =>
  ask("POST", "/downloads", { body: { path: `/ui/api${path}` }, through: sendSignedIn }).then(
    ({ url }) => h("a", { href: url, download: name }).click(),
    (error) => toast(error.message),
  );

/** For what a page can do without: null if it is refused or is not there. */
export const ifAllowed = (request) =>
  request.catch((error) => (error.status === 403 || error.status === 404 ? null : Promise.reject(error)));
