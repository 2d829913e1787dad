// Fields, forms and dialogs. A form whose submission fails shows the error and keeps the user's input.

import { h, patch } from "./dom.js";
import { refresh } from "./live.js";
import { button, notice, toast } from "./widgets.js";

let fieldCount = 0;

function field(label, control, hint) {
  control.id = `field-${++fieldCount}`;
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

export const numberInput = (label, name, value, min, properties) =>
  input(label, name, { type: "number", value, min, required: true, ...properties });

export const textarea = (label, name, { hint, value, ...properties } = {}) =>
  field(label, h("textarea", { name, rows: 3, spellcheck: "false", ...properties }, value), hint);

/** Creates <option> elements from pairs of a value and a label. */
export const options = (pairs, chosen) =>
  pairs.map(([value, text]) => h("option", { value, selected: value === chosen }, text));

export const select = (label, name, pairs, { hint, value, ...properties } = {}) =>
  field(label, h("select", { name, ...properties }, options(pairs, value)), hint);

export const checkbox = (label, name, properties) =>
  h("label.check", h("input", { type: "checkbox", name, ...properties }), label);
export const fieldRow = (...fields) => h("div.fields", fields);

/** Creates a form. `submit` receives the values by name, and the FormData. */
export function form(content, label, submit, { look = "primary", others } = {}) {
  const errorBox = h("div", { hidden: true });
  const submitButton = h(`button.button.${look}`, label);
  async function onsubmit(event) {
    event.preventDefault();
    if (submitButton.ariaDisabled) return;
    [submitButton.ariaDisabled, errorBox.hidden] = ["true", true]; // A disabled button would lose the focus.
    try {
      const data = new FormData(event.target);
      await submit(Object.fromEntries(data), data);
    } catch (error) {
      errorBox.hidden = false;
      patch(errorBox, notice("bad", error.message));
      errorBox.scrollIntoView({ block: "nearest" });
    }
    submitButton.ariaDisabled = null;
  }
  return h("form.stack", { onsubmit }, content, errorBox, h("div.submit", others, submitButton));
}

/** Opens a modal dialog. `content` receives a function that closes it. */
export function dialog(title, content) {
  const element = h("dialog", { "aria-label": title, onclose: () => element.remove() }, h("h2", title));
  element.append(content(() => element.close()));
  document.body.append(element);
  element.showModal();
}

/** Opens a dialog with a form, and refreshes the page's data after it. `submit` may return a message for a toast. */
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
