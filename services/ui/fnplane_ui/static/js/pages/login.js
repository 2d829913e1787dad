// The sign-in page.

import { h } from "../dom.js";
import { form, input } from "../forms.js";
import { sessionStatus, signIn, signInAtProvider } from "../session.js";
import { brand } from "../shell.js";
import { notice } from "../widgets.js";

export default function login() {
  document.title = "Sign in · fnplane";
  const { openAdmin, provider, refusal } = sessionStatus;
  const credential = input("Token or API key", "credential", {
    type: "password",
    required: true,
    autofocus: !openAdmin && !provider,
    hint: "An admin can give the bootstrap secret instead.",
  });
  const methods = [
    provider && form(null, `Continue with ${provider}`, signInAtProvider),
    openAdmin && form(null, "Continue as local admin", () => signIn(), { look: provider ? "" : "primary" }),
  ].filter(Boolean);
  return h(
    "main.login",
    brand(),
    h(
      "div.card.stack",
      h("div", h("h1", "Sign in"), h("p.muted", "Deploy, watch and call your GPU functions.")),
      refusal && notice("bad", refusal),
      methods,
      methods.length > 0 && h("div.or", "or"),
      form(credential, "Sign in", (values) => signIn(values.credential), { look: methods.length ? "" : "primary" }),
    ),
  );
}
