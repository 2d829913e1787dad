// Builds the request that calls a function version, for the playground and as a curl command.

const CHAT = "/v1/chat/completions";
const OPENAI_PATHS = [CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings"];

const pexecPath = (fn) => `/v2/nvcf/pexec/functions/${encodeURIComponent(fn.id)}`;
const shellQuote = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** Returns a sample request for a version. An LLM is called at OpenAI's routes, with the function named in `model`. */
export function sampleCall(version) {
  if (version.functionType !== "LLM") {
    // Only the owner can see a function's inference path, so other accounts call it through `pexec`.
    return { method: "POST", path: version.inferenceUrl?.replace(/^\/?/, "/") ?? pexecPath(version), body: "{}" };
  }
  const { name = "MODEL", llmConfig } = version.models?.[0] ?? {};
  const path = !llmConfig || llmConfig.uris.includes(CHAT) ? CHAT : llmConfig.uris[0];
  const prompt = "Say hello in five words.";
  const fields = {
    [CHAT]: { messages: [{ role: "user", content: prompt }], stream: true },
    "/v1/completions": { prompt, stream: true },
  }[path] ?? { input: prompt };
  return { method: "POST", path, body: JSON.stringify({ model: `${version.id}/${name}`, ...fields }, null, 2) };
}

/** Returns the API route for a call, or null if the call goes directly to one of the function's own paths. */
function apiRouteOf(fn, { path, versionId }) {
  if (path === pexecPath(fn)) return versionId ? `${path}/versions/${versionId}` : path;
  return fn.functionType === "LLM" && !versionId && OPENAI_PATHS.includes(path) ? path : null;
}

export const isChat = ({ path }) => path === CHAT;

export function routeOf(fn, call) {
  const apiRoute = apiRouteOf(fn, call);
  if (apiRoute) return `/api${apiRoute}`;
  // Resolve ".." within the function's path, or the browser would follow it out of the function and into the API.
  const { pathname, search } = new URL(location.origin + call.path);
  return `/call/${encodeURIComponent(fn.id)}${call.versionId ? `.${call.versionId}` : ""}${pathname}${search}`;
}

/** Returns the URL at which a function is called by name. A function of another account is named with its owner. */
export const namedUrl = (fn) => `${location.origin}/f/${fn.name}${fn.ownedByDifferentAccount ? `@${fn.ncaId}` : ""}`;

/** Returns a curl command for a call. With `byName`, a direct call names its function in the URL, not in a header. */
export function curlCommand(fn, call, { byName = false } = {}) {
  const { method, path, body, versionId } = call;
  const apiRoute = apiRouteOf(fn, call);
  const url = apiRoute ? location.origin + apiRoute : (byName ? namedUrl(fn) : location.origin) + path;
  return [
    `curl -N -X ${method} ${shellQuote(url)}`,
    '-H "Authorization: Bearer $API_KEY"',
    !apiRoute && !byName && `-H ${shellQuote(`function-id: ${fn.id}`)}`,
    !apiRoute && versionId && `-H 'function-version-id: ${versionId}'`,
    body && `-H ${shellQuote(`Content-Type: ${call.type || "application/json"}`)} --data-raw ${shellQuote(body)}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
