// DOM helpers and shared components. Strings always become text nodes, so user input is never parsed as HTML.

/**
 * Create an element, by the hyperscript convention: `h("a.button", { href }, "Open")`.
 * Attributes and children that are false, null or undefined are omitted.
 */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  if (classes.length) element.className = classes.join(" ");
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [key, value] of Object.entries(attributes)) {
    if (value === false || value == null) continue;
    if (key === "style")
      for (const [property, propertyValue] of Object.entries(value)) element.style.setProperty(property, propertyValue);
    else if (key.startsWith("on")) element.addEventListener(key.slice(2), value);
    else element.setAttribute(key, value === true ? "" : value);
  }
  return setChildren(element, children);
}

/** Replace the children of `element` and return it. Arrays are flattened, and false, null and undefined are omitted. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child !== false && child != null));
  return element;
}

/** Like `setChildren`, but replace only the nodes that differ, which preserves focus, selection and scroll position. */
export function patchChildren(element, ...children) {
  reconcileChildren(element, setChildren(document.createDocumentFragment(), children));
}

function reconcileChildren(oldParent, newParent) {
  const newNodes = [...newParent.childNodes];
  while (oldParent.childNodes.length > newNodes.length) oldParent.lastChild.remove();
  newNodes.forEach((newNode, index) => {
    const oldNode = oldParent.childNodes[index];
    if (!oldNode) oldParent.append(newNode);
    else if (oldNode.isEqualNode(newNode)) return;
    // Event listeners cannot be compared, so a button that differs in any way is replaced.
    else if (newNode.nodeType === Node.TEXT_NODE || newNode.nodeName === "BUTTON") oldNode.replaceWith(newNode);
    else if (oldNode.cloneNode().isEqualNode(newNode.cloneNode())) reconcileChildren(oldNode, newNode);
    else oldNode.replaceWith(newNode);
  });
}

let fieldCount = 0;

export function renderField(label, control, hint) {
  control.id = `field-${++fieldCount}`;
  if (hint) control.setAttribute("aria-describedby", `${control.id}-hint`);
  return h(
    "div.field",
    h("label", { for: control.id }, label),
    control,
    hint && h("small", { id: `${control.id}-hint` }, hint),
  );
}

/** `options` is an array of `[value, text]` pairs. */
export function renderSelect(options, selectedValue, onChange) {
  return h(
    "select",
    { onchange: onChange },
    options.map(([value, text]) => h("option", { value, selected: value === selectedValue }, text)),
  );
}

export const renderHeading = (title, subtitle, ...controls) =>
  h(
    "div.heading",
    h("div", h("h1", { tabindex: -1 }, title), subtitle && h("p", subtitle)),
    controls.length > 0 && h("div.row", controls),
  );

export const renderCard = (title, ...children) => h("section.card", title && h("h2", title), children);

export const renderError = (error) => h("p.error-message", { role: "alert" }, error.message);

export const renderEmptyState = (...children) => h("p.empty-state", children);

/** `variant` is "secondary", "accent", "success", "warning" or "danger". */
export const renderBadge = (text, variant = "secondary") => h(`span.badge.${variant}`, text);

/** Render `[name, value]` pairs as a description list, omitting falsy entries. */
export const renderStatistics = (...entries) =>
  h(
    "dl.statistics",
    entries.filter(Boolean).map(([name, value]) => h("div", h("dt", name), h("dd", value))),
  );

/** On narrow screens, style.css hides the header row and labels each cell with its `data-name`. */
export function renderTable(columnNames, rows) {
  const renderCells = (row) => row.map((cell, index) => h("td", { "data-name": columnNames[index] }, h("div", cell)));
  return h(
    "table.data-table",
    h(
      "thead",
      h(
        "tr",
        columnNames.map((name) => h("th", { scope: "col" }, name)),
      ),
    ),
    h(
      "tbody",
      rows.map((row) => h("tr", renderCells(row))),
    ),
  );
}

/** Show `message` in a banner until it is dismissed or replaced. A null `message` clears the banner. */
export function showNotice(message, variant = "secondary") {
  const container = document.querySelector("#notices");
  setChildren(
    container,
    message &&
      h(
        `div.notice.${variant}`,
        h("p", message),
        h("button.borderless", { onclick: () => setChildren(container) }, "Dismiss"),
      ),
  );
}
