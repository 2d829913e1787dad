// The frame around every page: the navigation, the account switcher and the user's menu.

import { get } from "./api.js";
import { h } from "./dom.js";
import { formDialog, input, select } from "./forms.js";
import { icon } from "./icons.js";
import { href, navigate } from "./router.js";
import { account, canSwitchAccounts, hasScope, sessionStatus, signOut } from "./session.js";
import { button, iconButton, toast } from "./widgets.js";

const SECTIONS = [
  ["Overview", "/", "overview"],
  ["Functions", "/functions", "functions"],
  ["Playground", "/playground", "play"],
  ["Tasks", "/tasks", "tasks"],
  ["Clusters", "/clusters", "clusters"],
  ["API keys", "/keys", "keys"],
  ["Usage", "/usage", "usage"],
];

export const brand = () =>
  h("a.brand", { href: href("/") }, h("img", { src: "/ui/static/icon.svg", alt: "" }), "fnplane");

export async function loadAccounts() {
  return hasScope("account_setup") ? (await get("/v2/nvcf/accounts").catch(() => null))?.cloudAccounts : null;
}

export function shell(main, section, accounts) {
  const links = SECTIONS.map(([name, path, symbol]) =>
    h("a", { href: href(path), "aria-current": path === section && "page" }, icon(symbol), name),
  );
  const name =
    sessionStatus.name ??
    (hasScope("account_setup") && sessionStatus.caller.subject === "ncp" ? "Admin" : sessionStatus.caller.subject);
  return h(
    "div.shell",
    button("Skip to the page", () => main.focus(), { look: "skip" }),
    h(
      "aside.side",
      h(
        "div",
        brand(),
        accountSwitcher(section, accounts),
        h("nav", { "aria-label": "Sections" }, links),
        h(
          "div.user",
          h("span", { title: name }, name),
          iconButton("Switch between light and dark", "theme", switchTheme),
          iconButton("Sign out", "leave", () => signOut().catch((error) => toast(error.message))),
        ),
      ),
    ),
    main,
  );
}

function accountSwitcher(section, accounts) {
  const own = sessionStatus.caller.ncaId;
  const switchTo = (id) => navigate(href(section, { account: id === own ? null : id }));
  if (accounts) {
    const ids = [...new Set([own, account(), ...accounts.map((it) => it.ncaId).sort()])];
    return select(
      "Account",
      "account",
      ids.map((id) => [id, id]),
      { value: account(), onchange: ({ target }) => switchTo(target.value) },
    );
  }
  const shown = h("div.account", h("small", "Account"), account());
  if (!canSwitchAccounts()) return shown;
  // This credential can access every account, but cannot list them.
  const field = () => input("Account id", "id", { value: account(), required: true });
  return [
    shown,
    button("Switch account", () => formDialog("Switch account", field(), "Switch", ({ id }) => switchTo(id.trim())), {
      look: "small",
    }),
  ];
}

/** Toggles the theme. Switching to the system's theme makes the console follow the system again. */
function switchTheme() {
  const { dataset } = document.documentElement;
  const system = matchMedia("(prefers-color-scheme: dark)").matches ? "dark" : "light";
  dataset.theme = (dataset.theme || system) !== system ? "" : system === "dark" ? "light" : "dark";
  localStorage.setItem("fnplane-theme", dataset.theme);
}
