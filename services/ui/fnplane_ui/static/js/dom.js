// Creates and updates DOM elements. A string always becomes a text node, so user input can never become markup.

const SVG_TAGS = new Set(["svg", "path"]);

/** Creates an element: h("a.button", { href, onclick }, "Text", child). Properties and children are optional. */
export function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = SVG_TAGS.has(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  const properties = rest[0]?.constructor === Object ? rest.shift() : {};
  element.classList.add(...classes.filter(Boolean));
  if (!classes.length) element.removeAttribute("class");
  element.handlers = {};
  for (const [name, value] of Object.entries(properties)) {
    if (name.startsWith("on")) element[name] = element.handlers[name] = value;
    else if (isShown(value)) setAttribute(element, name, value === true ? "" : value);
  }
  element.append(...nodes(rest));
  return element;
}

const isShown = (value) => value !== false && value !== null && value !== undefined;

const nodes = (children) =>
  children
    .flat(Infinity)
    .filter(isShown)
    .map((child) => (child instanceof Node ? child : new Text(child)));

function setAttribute(element, name, value) {
  if (name === "style")
    element.style.cssText = value; // The Content Security Policy forbids the style attribute.
  else element.setAttribute(name, value);
}

/** Updates `parent` to have these children, changing only what differs so that focus, selection and scroll are kept. */
export function patch(parent, ...children) {
  const fresh = nodes(children);
  const old = [...parent.childNodes];
  old.slice(fresh.length).forEach((node) => node.remove());
  fresh.forEach((node, at) => (old[at] ? morph(old[at], node) : parent.append(node)));
}

function morph(old, fresh) {
  if (old.nodeName !== fresh.nodeName) return old.replaceWith(fresh);
  if (old instanceof Text) {
    if (old.data !== fresh.data) old.data = fresh.data;
    return;
  }
  for (const name of old.getAttributeNames()) if (!fresh.hasAttribute(name)) old.removeAttribute(name);
  for (const { name, value } of fresh.attributes) if (old.getAttribute(name) !== value) setAttribute(old, name, value);
  for (const name in { ...old.handlers, ...fresh.handlers }) old[name] = fresh.handlers[name] ?? null;
  old.handlers = fresh.handlers;
  patch(old, ...fresh.childNodes);
}

/** Runs `change`, and keeps the element scrolled to its end unless the user has scrolled up. */
export function keepScrolledToEnd(element, change) {
  const atEnd = element.scrollHeight - element.scrollTop - element.clientHeight < 24;
  change();
  if (atEnd) element.scrollTop = element.scrollHeight;
}
