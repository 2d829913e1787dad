// The console's entry point: loads the session, and shows the page for the current URL.

import { h } from "./dom.js";
import { href, onNavigation } from "./router.js";
import { loadSession, sessionStatus } from "./session.js";
import { loadAccounts, shell } from "./shell.js";
import { button, card, emptyState, errorState, heading } from "./widgets.js";

// Each page's URL pattern, module and navigation section. A page receives an abort signal and the ids in the URL.
const PAGES = [
  ["/", "overview", "/"],
  ["/functions", "functions", "/functions"],
  ["/functions/ID", "function", "/functions"],
  ["/functions/ID/versions/ID", "version", "/functions"],
  ["/deploy", "deploy", "/functions"],
  ["/playground", "playground", "/playground"],
  ["/tasks", "tasks", "/tasks"],
  ["/tasks/ID", "task", "/tasks"],
  ["/clusters", "clusters", "/clusters"],
  ["/keys", "keys", "/keys"],
  ["/usage", "usage", "/usage"],
].map(([path, module, section]) => ({
  module,
  section,
  pattern: RegExp(`^/ui${path.replaceAll("ID", "([0-9a-f-]{36})")}/?$`),
}));

const app = document.getElementById("app");
let accounts, pageAbort;

async function show() {
  const isFirst = !pageAbort;
  const wasSwitching = document.activeElement?.name === "account";
  pageAbort?.abort();
  const { signal } = (pageAbort = new AbortController());
  document.querySelectorAll("dialog").forEach((it) => it.close());
  const page = PAGES.find(({ pattern }) => pattern.test(location.pathname));
  const main = h("main.stack", { tabindex: -1 }, h("p.loading", "Loading…"));
  app.replaceChildren(shell(main, page?.section ?? "/", accounts));
  if (!isFirst) (wasSwitching ? app.querySelector("[name=account]") : main).focus({ preventScroll: true });
  main.replaceChildren(h("div.stack", await contentOf(page, signal).catch((error) => card(null, errorState(error)))));
}

async function contentOf(page, signal) {
  if (!page) {
    const home = button("Go to the overview", href("/"));
    return [
      heading("Not found"),
      card(null, emptyState("alert", "There is no such page", "Its address may be mistyped.", home)),
    ];
  }
  const ids = location.pathname.match(page.pattern).slice(1);
  return (await import(`./pages/${page.module}.js`)).default(signal, ...ids);
}

try {
  await loadSession();
  if (sessionStatus.caller) {
    accounts = await loadAccounts();
    onNavigation(show);
    await show();
  } else {
    app.replaceChildren((await import("./pages/login.js")).default());
  }
} catch (error) {
  app.replaceChildren(
    h(
      "main.login",
      h(
        "div.card.stack",
        errorState(error),
        button("Try again", () => location.reload()),
      ),
    ),
  );
}
