// The session: who is signed in, which account is selected, and what the user may do in it.

import { forgetProof, HttpError, requestJson, send } from "./http.js";
import { query } from "./router.js";

export let sessionStatus;
let renewal;

export async function loadSession() {
  const error = location.pathname === "/ui/oidc/callback" && (await returnFromProvider());
  sessionStatus = await requestJson("GET", "/session");
  if (sessionStatus.renewable && (await renew())) sessionStatus = await requestJson("GET", "/session");
  if (error) sessionStatus.refusal = error;
}

/** Finishes a single sign-on with the provider's response in the URL. Returns the error message if it fails. */
async function returnFromProvider() {
  const body = Object.fromEntries(new URLSearchParams(location.search));
  history.replaceState(null, "", "/ui/");
  try {
    history.replaceState(null, "", (await requestJson("POST", "/oidc/callback", { body })).url);
  } catch (error) {
    return error.message;
  }
}

/** Renews the session. Concurrent requests share one renewal, because a refresh token may be single-use. */
function renew() {
  renewal ??= requestJson("PUT", "/session")
    .then(
      () => true,
      (error) => (error.status === 401 || error.status === 403 ? false : Promise.reject(error)),
    )
    .finally(() => (renewal = null));
  return renewal;
}

/** Sends a request, renewing an expired token once. A 401 with a request id is the function's own response. */
export async function sendSignedIn(path, options) {
  const response = await send(path, options);
  if (response.status !== 401 || response.headers.has("nvcf-reqid")) return response;
  if (await renew()) return send(path, options);
  if ((await requestJson("GET", "/session")).caller) return response;
  // Reload to show the sign-in page, unless that would lose the user's input.
  if ((options?.method ?? "GET") === "GET" && !document.querySelector("dialog")) location.reload();
  throw new HttpError(401, "Your session has ended. Sign in again in another tab, and then try again here.");
}

export async function signIn(credential) {
  await requestJson("POST", "/session", { body: { credential } });
  location.reload();
}

export async function signInAtProvider() {
  const backTo = encodeURIComponent(location.pathname + location.search);
  location.assign((await requestJson("POST", `/oidc?backTo=${backTo}`)).url);
}

export async function signOut() {
  await requestJson("DELETE", "/session");
  forgetProof();
  location.assign("/ui/");
}

export const canSwitchAccounts = () => sessionStatus.caller.scopes.some((scope) => scope.startsWith("admin:"));
export const account = () => (canSwitchAccounts() && query("account")) || sessionStatus.caller.ncaId;
export const isOtherAccount = () => account() !== sessionStatus.caller.ncaId;
export const hasScope = (scope) => sessionStatus.caller.scopes.includes(scope);

/**
 * Returns whether the user has any of these scopes in the selected account. Another account needs the `admin:` form, or
 * the scope together with account_setup.
 */
export const may = (...scopes) =>
  scopes.some((scope) =>
    isOtherAccount() ? hasScope(`admin:${scope}`) || (hasScope("account_setup") && hasScope(scope)) : hasScope(scope),
  );
