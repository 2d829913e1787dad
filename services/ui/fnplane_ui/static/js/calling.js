// How a version is called: from the playground, and from a terminal.

const CHAT = "/v1/chat/completions";
const OF_OPENAI = [CHAT, "/v1/completions", "/v1/responses", "/v1/embeddings"];

const pexecOf = (fn) => `/v2/nvcf/pexec/functions/${encodeURIComponent(fn.id)}`;
const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The request to begin with. An LLM is called at OpenAI's routes, which name the function in `model`. */
export function sampleCall(version) {
  if (version.functionType !== "LLM") {
    // Only its owner sees a function's own path, to which `pexec` leads.
    return { method: "POST", path: version.inferenceUrl?.replace(/^\/?/, "/") ?? pexecOf(version), body: "{}" };
  }
  const { name = "MODEL", llmConfig } = version.models?.[0] ?? {};
  const path = !llmConfig || llmConfig.uris.includes(CHAT) ? CHAT : llmConfig.uris[0];
  const prompt = "Say hello in five words.";
  const asked = {
    [CHAT]: { messages: [{ role: "user", content: prompt }], stream: true },
    "/v1/completions": { prompt, stream: true },
  }[path] ?? { input: prompt };
  return { method: "POST", path, body: JSON.stringify({ model: `${version.id}/${name}`, ...asked }, null, 2) };
}

/** The API's own route for a call, or null if the call goes straight to a path of the function. */
function doorOf(fn, { path, versionId }) {
  if (path === pexecOf(fn)) return versionId ? `${path}/versions/${versionId}` : path;
  return fn.functionType === "LLM" && !versionId && OF_OPENAI.includes(path) ? path : null;
}

export const isChat = ({ path }) => path === CHAT;

export function routeOf(fn, call) {
  const door = doorOf(fn, call);
  if (door) return `/api${door}`;
  // Dots are resolved within the path, or the browser would follow them out of the function and into the API.
  const { pathname, search } = new URL(location.origin + call.path);
  return `/call/${encodeURIComponent(fn.id)}${call.versionId ? `.${call.versionId}` : ""}${pathname}${search}`;
}

export function curlOf(fn, call) {
  const { method, path, body, versionId } = call;
  const door = doorOf(fn, call);
  return [
    `curl -N -X ${method} ${quoted(location.origin + (door ?? path))}`,
    '-H "Authorization: Bearer $API_KEY"',
    !door && `-H ${quoted(`function-id: ${fn.id}`)}`,
    !door && versionId && `-H 'function-version-id: ${versionId}'`,
    body && `-H ${quoted(`Content-Type: ${call.type || "application/json"}`)} --data-raw ${quoted(body)}`,
  ]
    .filter(Boolean)
    .join(" \\\n  ");
}
