// A client of the public API, for the selected account.

import { h } from "./dom.js";
import { requestJson, requireOk } from "./http.js";
import { account, isOtherAccount, sendSignedIn } from "./session.js";
import { toast } from "./widgets.js";

export const api = (method, path, body, headers) =>
  requestJson(method, `/api${path}`, { body, headers, through: sendSignedIn });
export const get = (path, headers) => api("GET", path, undefined, headers);

export const accountPath = () => `/accounts/${encodeURIComponent(account())}`;
export const nvcf = (path) => `/v2/nvcf${isOtherAccount() ? accountPath() : ""}${path}`;
export const nvct = (path) => `/v1/nvct${isOtherAccount() ? accountPath() : ""}${path}`;

export async function getLines(path) {
  const text = await (await requireOk(await sendSignedIn(`/api${path}`))).text();
  return text
    .split("\n")
    .filter(Boolean)
    .map((line) => JSON.parse(line));
}

/** Makes the browser download a task's result by a link, because it may be too large to hold in memory. */
export const download = (path, name) =>
  requestJson("POST", "/downloads", { body: { path: `/ui/api${path}` }, through: sendSignedIn }).then(
    ({ url }) => h("a", { href: url, download: name }).click(),
    (error) => toast(error.message),
  );

/** Resolves an optional request to null if it gets a 403 or a 404. */
export const ifAllowed = (request) =>
  request.catch((error) => (error.status === 403 || error.status === 404 ? null : Promise.reject(error)));
