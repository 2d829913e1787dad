// Who is signed in, which account they are looking at, and what they may do there.

import { ask, forgetProof, Refusal, send } from "./http.js";
import { query } from "./router.js";

export let standing;
let renewal;

export async function loadSession() {
  const refusal = location.pathname === "/ui/oidc/callback" && (await returnFromProvider());
  standing = await ask("GET", "/session");
  if (standing.renewable && (await renew())) standing = await ask("GET", "/session");
  if (refusal) standing.refusal = refusal;
}

/** Finishes a sign-in with the provider's answer, which is in the address. Returns why it failed, if it did. */
async function returnFromProvider() {
  const body = Object.fromEntries(new URLSearchParams(location.search));
  history.replaceState(null, "", "/ui/");
  try {
    history.replaceState(null, "", (await ask("POST", "/oidc/callback", { body })).url);
  } catch (refusal) {
    return refusal.message;
  }
}

/** Requests that fail together share one renewal, as a refresh token may be good for only one. */
function renew() {
  renewal ??= ask("PUT", "/session")
    .then(
      () => true,
      (refusal) => (refusal.status === 401 || refusal.status === 403 ? false : Promise.reject(refusal)),
    )
    .finally(() => (renewal = null));
  return renewal;
}

/** As `send`, across the expiry of a token. A 401 that has a request id is a function's own answer. */
export async function sendSignedIn(path, options) {
  const response = await send(path, options);
  if (response.status !== 401 || response.headers.has("nvcf-reqid")) return response;
  if (await renew()) return send(path, options);
  if ((await ask("GET", "/session")).caller) return response;
  // The login page takes this one's place, unless that would lose what the user has typed.
  if ((options?.method ?? "GET") === "GET" && !document.querySelector("dialog")) location.reload();
  throw new Refusal(401, "Your session has ended. Sign in again in another tab, and then try again here.");
}

export async function signIn(credential) {
  await ask("POST", "/session", { body: { credential } });
  location.reload();
}

export async function signInAtProvider() {
  const backTo = encodeURIComponent(location.pathname + location.search);
  location.assign((await ask("POST", `/oidc?backTo=${backTo}`)).url);
}

export async function signOut() {
  await ask("DELETE", "/session");
  forgetProof();
  location.assign("/ui/");
}

export const mayRoam = () => standing.caller.scopes.some((scope) => scope.startsWith("admin:"));
export const account = () => (mayRoam() && query("account")) || standing.caller.ncaId;
export const isAway = () => account() !== standing.caller.ncaId;
export const holds = (scope) => standing.caller.scopes.includes(scope);

/** Whether any of these scopes counts in the account. In another's, it takes the scope's `admin:` form. */
export const may = (...scopes) =>
  scopes.some((scope) =>
    isAway() ? holds(`admin:${scope}`) || (holds("account_setup") && holds(scope)) : holds(scope),
  );
