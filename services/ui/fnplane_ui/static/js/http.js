// Sends requests to the console's server, which adds the user's credential and forwards them to the API.

export class HttpError extends Error {
  constructor(status, detail, body) {
    super(detail);
    Object.assign(this, { status, body });
  }
}

// The session cookie is valid only with this proof. Other ports of the host get the cookie, but not localStorage.
const PROOF_HEADER = "fnplane-console";

export const forgetProof = () => localStorage.removeItem(PROOF_HEADER);

export async function send(path, { headers, ...options } = {}) {
  headers = { ...headers, [PROOF_HEADER]: localStorage.getItem(PROOF_HEADER) ?? "none" };
  const response = await fetch(`/ui${path}`, { ...options, headers }).catch((error) => {
    throw options.signal?.aborted ? error : new HttpError(0, "fnplane cannot be reached.");
  });
  if (response.headers.has(PROOF_HEADER)) localStorage.setItem(PROOF_HEADER, response.headers.get(PROOF_HEADER));
  return response;
}

export async function requireOk(response) {
  if (response.ok) return response;
  const body = await response.json().catch(() => null);
  throw new HttpError(response.status, body?.detail ?? `The response had status ${response.status}.`, body);
}

const THROTTLED_RETRIES = 5;

/**
 * Sends a JSON request with the function `through`, and returns the parsed response or throws an HttpError.
 * A request that is throttled is sent again after the pause that the server asks for, and a random extra.
 */
export async function requestJson(method, path, { body, headers, through = send } = {}) {
  const options = { method, body: JSON.stringify(body), headers: { ...headers, "content-type": "application/json" } };
  let response = await through(path, options);
  for (let retry = 0; retry < THROTTLED_RETRIES && response.status === 429; retry++) {
    const seconds = (Number(response.headers.get("retry-after")) || 1) * (1 + Math.random());
    await new Promise((resolve) => setTimeout(resolve, seconds * 1000));
    response = await through(path, options);
  }
  const text = await (await requireOk(response)).text();
  return text ? JSON.parse(text) : null;
}
