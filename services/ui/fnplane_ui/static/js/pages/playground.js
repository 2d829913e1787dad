import { curlOf, isChat, routeOf, sampleCall } from "../calling.js";
import { following, h, patch } from "../dom.js";
import { compact, milliseconds, shortId } from "../format.js";
import { beside, form, input, options, select, textarea } from "../forms.js";
import { isDeployed, loadFunctions } from "../functions.js";
import { here, href, query } from "../router.js";
import { account, isAway, may, sendSignedIn } from "../session.js";
import { piecesOf, speechOf, tidy } from "../streams.js";
import { button, card, empty, heading, lacking, notice, padded, snippet } from "../widgets.js";
import { deployButton, mayList } from "./functions.js";

const METHODS = ["POST", "GET", "PUT", "PATCH", "DELETE"];
const MOST_SHOWN = 200_000;
const TEXT = /^$|^text\/|json|xml|javascript|urlencoded/;

export default async function playground(signal) {
  const top = heading("Playground", { about: "Call a function, and watch its answer arrive." });
  const instead = (content) => [top, card(null, content)];
  if (isAway()) {
    const why = `A call is always made as your own account. To call the functions of ${account()}, sign in with one of its keys.`;
    return instead(
      empty("lock", "Not for another account", why, may("manage_keys") && button("Make a key", href("/keys"))),
    );
  }
  if (!may("invoke_function")) return instead(lacking("invoke_function", "Calling"));
  const functions = mayList() ? (await loadFunctions()).filter(isDeployed) : null;
  if (functions?.length === 0)
    return instead(empty("play", "Nothing to call yet", "Deploy a function, and try it here.", deployButton()));

  const answer = answerCard(signal);
  const command = h("div");
  const functionOf = (id) => functions?.find((it) => it.id === id) ?? { id, versions: [] };
  const request = form(fields(functions), "Send", (values) => answer.call(functionOf(values.function), callOf(values)));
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
    patch(command, snippet(curlOf(functionOf(values.function), callOf(values))));
  }

  elements.function.onchange = () => {
    history.replaceState(null, "", here({ function: elements.function.value, version: null }));
    choose();
  };
  request.oninput = describe;
  request.onkeydown = (event) =>
    event.key === "Enter" && (event.ctrlKey || event.metaKey) ? request.requestSubmit() : undefined;
  choose(query("version"));
  return [
    top,
    h("div.columns", card("Request", padded(request)), answer.element),
    card("The same call from a terminal", padded(command)),
  ];
}

const callOf = (values) => ({ ...values, body: values.method === "GET" ? undefined : values.body });

const fields = (functions) => [
  beside(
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

function answerCard(signal) {
  const [status, extra] = [h("div.row", { role: "status" }), h("div")];
  const output = h("pre.output", { tabindex: 0, "aria-label": "Answer", hidden: true });
  patch(
    extra,
    empty("play", "No answer yet", "Send the request. A function that is at zero first starts an instance."),
  );

  async function call(fn, asked) {
    const [began, stop] = [performance.now(), new AbortController()];
    const elapsed = () => milliseconds(performance.now() - began);
    const stopButton = () => button("Stop", () => stop.abort(), { look: "small" });
    let response, first;
    const report = (more) =>
      patch(status, response && h(`span.badge.${response.ok ? "good" : "bad"}`, `${response.status}`), more);
    const ended = () => h("small", `${first ? `Began in ${first}, ended` : "Ended"} in ${elapsed()}`);
    report(stopButton());
    patch(extra, h("p.loading", "Waiting for the function…"));
    output.hidden = true;
    try {
      const headers = { "content-type": asked.type };
      const { method, body } = asked;
      response = await sendSignedIn(routeOf(fn, asked), {
        method,
        body,
        headers,
        signal: AbortSignal.any([signal, stop.signal]),
      });
      first = elapsed();
      report(stopButton());
      await show(response, asked);
      report(ended());
    } catch (error) {
      report(ended());
      patch(
        extra,
        padded(
          stop.signal.aborted
            ? notice("idle", "Stopped.")
            : notice("bad", `The answer did not come whole: ${error.message}`),
        ),
      );
    }
  }

  async function show(response, asked) {
    const type = response.headers.get("content-type") ?? "";
    if (!TEXT.test(type)) {
      const bytes = new Blob([await response.blob()], { type: "application/octet-stream" }); // So that it never opens as a page.
      const save = h(
        "a.button",
        { href: URL.createObjectURL(bytes), download: `answer.${type.match(/\/(\w+)/)?.[1] ?? "bin"}` },
        "Save it",
      );
      return patch(extra, empty("download", "The answer is not text", `${compact(bytes.size)} bytes of ${type}`, save));
    }
    let [text, isCut] = ["", false];
    output.hidden = false;
    patch(output);
    patch(extra);
    for await (const piece of (isChat(asked) && type.startsWith("text/event-stream") ? speechOf : piecesOf)(response)) {
      isCut ||= text.length + piece.length > MOST_SHOWN;
      text = (text + piece).slice(-MOST_SHOWN);
      following(output, () => patch(output, text));
    }
    if (isCut) patch(extra, padded(notice("idle", `Only the last ${compact(MOST_SHOWN)} characters are shown.`)));
    else if (type.includes("json")) patch(output, tidy(text));
  }

  return { element: card("Answer", [output, extra], status), call };
}
