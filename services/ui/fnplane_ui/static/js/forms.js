// Fields, forms and dialogs. A refused form shows why, and keeps all that was typed.

import { h, patch } from "./dom.js";
import { refresh } from "./live.js";
import { button, notice, toast } from "./widgets.js";

let made = 0;

function field(label, control, hint) {
  control.id = `field-${++made}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div.field",
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

export const input = (label, name, { hint, ...properties } = {}) =>
  field(label, h("input", { name, autocomplete: "off", spellcheck: "false", ...properties }), hint);

export const whole = (label, name, value, min, more) =>
  input(label, name, { type: "number", value, min, required: true, ...more });

export const textarea = (label, name, { hint, value, ...properties } = {}) =>
  field(label, h("textarea", { name, rows: 3, spellcheck: "false", ...properties }, value), hint);

/** Each option is a value and what is shown for it. */
export const options = (pairs, chosen) =>
  pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text));

export const select = (label, name, pairs, { hint, value, ...properties } = {}) =>
  field(label, h("select", { name, ...properties }, options(pairs, value)), hint);

export const checkbox = (label, name, properties) =>
  h("label.check", h("input", { type: "checkbox", name, ...properties }), label);
export const beside = (...fields) => h("div.fields", fields);

/** `submit` gets the values by name, and the FormData. */
export function form(content, label, submit, { look = "primary", others } = {}) {
  const refusal = h("div", { hidden: true });
  const go = h(`button.button.${look}`, label);
  async function onsubmit(event) {
    event.preventDefault();
    if (go.ariaDisabled) return;
    [go.ariaDisabled, refusal.hidden] = ["true", true]; // A disabled button would lose the focus.
    try {
      const data = new FormData(event.target);
      await submit(Object.fromEntries(data), data);
    } catch (error) {
      refusal.hidden = false;
      patch(refusal, notice("bad", error.message));
      refusal.scrollIntoView({ block: "nearest" });
    }
    go.ariaDisabled = null;
  }
  return h("form.stack", { onsubmit }, content, refusal, h("div.submit", others, go));
}

/** `content` is given the function that closes the dialog. */
export function dialog(title, content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", title));
  element.append(content(() => element.close()));
  document.body.append(element);
  element.showModal();
}

/** A dialog whose form changes something. `submit` may return words to confirm it with. */
export function formDialog(title, content, label, submit, look) {
  dialog(title, (close) => {
    async function change(...values) {
      const done = await submit(...values);
      close();
      refresh();
      if (done) toast(done);
    }
    return form(content, label, change, { look, others: button("Cancel", close) });
  });
}

export const confirm = (title, warning, label, submit) =>
  formDialog(title, h("p.muted", warning), label, submit, "primary.danger");
