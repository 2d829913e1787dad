// The page that calls a function and streams its response.

import { curlCommand, isChat, routeOf, sampleCall } from "../calling.js";
import { h, keepScrolledToEnd, patch } from "../dom.js";
import { compact, milliseconds, shortId } from "../format.js";
import { fieldRow, form, input, options, select, textarea } from "../forms.js";
import { isDeployed, loadFunctions } from "../functions.js";
import { currentUrlWith, href, query } from "../router.js";
import { account, isOtherAccount, may, sendSignedIn } from "../session.js";
import { chatChunks, prettyJson, textChunks } from "../streams.js";
import { button, card, emptyState, heading, missingScope, notice, padded, snippet } from "../widgets.js";
import { deployButton, mayList } from "./functions.js";

const METHODS = ["POST", "GET", "PUT", "PATCH", "DELETE"];
const MAX_SHOWN_CHARS = 200_000;
const TEXT = /^$|^text\/|json|xml|javascript|urlencoded/;

export default async function playground(signal) {
  const top = heading("Playground", { about: "Call a function, and watch its response arrive." });
  const pageWith = (content) => [top, card(null, content)];
  if (isOtherAccount()) {
    const why = `A call is always made as your own account. To call the functions of ${account()}, sign in with one of its keys.`;
    return pageWith(
      emptyState("lock", "Not for another account", why, may("manage_keys") && button("Make a key", href("/keys"))),
    );
  }
  if (!may("invoke_function")) return pageWith(missingScope("invoke_function", "Calling"));
  const functions = mayList() ? (await loadFunctions()).filter((it) => it.versions.some(isDeployed)) : null;
  if (functions?.length === 0)
    return pageWith(emptyState("play", "Nothing to call yet", "Deploy a function, and try it here.", deployButton()));

  const responseView = responseCard(signal);
  const command = h("div");
  const functionOf = (id) => functions?.find((it) => it.id === id) ?? { id, versions: [] };
  const request = form(fields(functions), "Send", (values) =>
    responseView.call(functionOf(values.function), callOf(values)),
  );
  const { elements } = request;

  function choose(versionId) {
    const fn = functionOf(elements.function.value);
    const versions = fn.versions.filter(isDeployed).map((it) => [it.versionId, shortId(it.versionId)]);
    elements.versionId.replaceChildren(...options([["", "Any"], ...versions], versionId));
    for (const [name, value] of Object.entries(sampleCall(fn))) elements[name].value = value;
    describe();
  }

  function describe() {
    const values = Object.fromEntries(new FormData(request));
    patch(command, snippet(curlCommand(functionOf(values.function), callOf(values))));
  }

  elements.function.onchange = () => {
    history.replaceState(null, "", currentUrlWith({ function: elements.function.value, version: null }));
    choose();
  };
  request.oninput = describe;
  request.onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) ? request.requestSubmit() : undefined;
  choose(query("version"));
  return [
    top,
    h("div.columns", card("Request", padded(request)), responseView.element),
    card("The same call from a terminal", padded(command)),
  ];
}

const callOf = (values) => ({ ...values, body: values.method === "GET" ? undefined : values.body });

const fields = (functions) => [
  fieldRow(
    functions
      ? select(
          "Function",
          "function",
          functions.map((it) => [it.id, it.name]),
          { value: query("function") },
        )
      : input("Function id", "function", { value: query("function"), required: true, pattern: "[0-9a-f\\-]{36}" }),
    select("Version", "versionId", []),
  ),
  h(
    "div.request-line",
    select(
      "Method",
      "method",
      METHODS.map((it) => [it, it]),
    ),
    input("Path", "path", { required: true, pattern: "/.*", title: "A path that begins with /" }),
  ),
  input("Content type", "type", { value: "application/json" }),
  textarea("Body", "body", { rows: 9, hint: "Ctrl+Enter sends." }),
];

function responseCard(signal) {
  const [status, extra] = [h("div.row", { role: "status" }), h("div")];
  const output = h("pre.output", { tabindex: 0, "aria-label": "Response", hidden: true });
  patch(
    extra,
    emptyState("play", "No response yet", "Send the request. A function that is at zero first starts an instance."),
  );

  async function call(fn, request) {
    const [started, stop] = [performance.now(), new AbortController()];
    const elapsed = () => milliseconds(performance.now() - started);
    const stopButton = () => button("Stop", () => stop.abort(), { look: "small" });
    let response, first;
    const report = (more) =>
      patch(status, response && h(`span.badge.${response.ok ? "good" : "bad"}`, `${response.status}`), more);
    const ended = () => h("small", `${first ? `Began in ${first}, ended` : "Ended"} in ${elapsed()}`);
    report(stopButton());
    patch(extra, h("p.loading", "Waiting for the function…"));
    output.hidden = true;
    try {
      const headers = { "content-type": request.type };
      const { method, body } = request;
      response = await sendSignedIn(routeOf(fn, request), {
        method,
        body,
        headers,
        signal: AbortSignal.any([signal, stop.signal]),
      });
      first = elapsed();
      report(stopButton());
      await show(response, request);
      report(ended());
    } catch (error) {
      report(ended());
      patch(
        extra,
        padded(
          stop.signal.aborted
            ? notice("idle", "Stopped.")
            : notice("bad", `The response was incomplete: ${error.message}`),
        ),
      );
    }
  }

  async function show(response, request) {
    const type = response.headers.get("content-type") ?? "";
    if (!TEXT.test(type)) {
      // With this type, the browser never opens the download as a page.
      const bytes = new Blob([await response.blob()], { type: "application/octet-stream" });
      const save = h(
        "a.button",
        { href: URL.createObjectURL(bytes), download: `response.${type.match(/\/(\w+)/)?.[1] ?? "bin"}` },
        "Save it",
      );
      return patch(
        extra,
        emptyState("download", "The response is not text", `${compact(bytes.size)} bytes of ${type}`, save),
      );
    }
    let [text, isTruncated] = ["", false];
    output.hidden = false;
    patch(output);
    patch(extra);
    for await (const chunk of (isChat(request) && type.startsWith("text/event-stream") ? chatChunks : textChunks)(
      response,
    )) {
      isTruncated ||= text.length + chunk.length > MAX_SHOWN_CHARS;
      text = (text + chunk).slice(-MAX_SHOWN_CHARS);
      keepScrolledToEnd(output, () => patch(output, text));
    }
    if (isTruncated)
      patch(extra, padded(notice("idle", `Only the last ${compact(MAX_SHOWN_CHARS)} characters are shown.`)));
    else if (type.includes("json")) patch(output, prettyJson(text));
  }

  return { element: card("Response", [output, extra], status), call };
}
