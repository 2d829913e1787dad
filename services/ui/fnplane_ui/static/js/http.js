// Requests to the console's own server, which adds the credential and passes them on.

export class Refusal extends Error {
  constructor(status, detail, body) {
    super(detail);
    Object.assign(this, { status, body });
  }
}

// The cookie counts only with the proof that a sign-in gives. Other ports of this host get the cookie, but not this.
const PROOF = "fnplane-console";

export const forgetProof = () => localStorage.removeItem(PROOF);

export async function send(path, { headers, ...options } = {}) {
  headers = { ...headers, [PROOF]: localStorage.getItem(PROOF) ?? "none" };
  const response = await fetch(`/ui${path}`, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new Refusal(0, "fnplane cannot be reached.");
  });
  if (response.headers.has(PROOF)) localStorage.setItem(PROOF, response.headers.get(PROOF));
  return response;
}

export async function checked(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new Refusal(response.status, body?.detail ?? `The answer had status ${response.status}.`, body);
}

/** `through` sends the request. */
export async function ask(method, path, { body, headers, through = send } = {}) {
  const options = { method, body: JSON.stringify(body), headers: { ...headers, "content-type": "application/json" } };
  const text = await (await checked(await through(path, options))).text();
  return text ? JSON.parse(text) : null;
}
