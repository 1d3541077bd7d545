// Building elements. Strings become text nodes and never markup, so text from DICOM tags stays text.

/** An element: `el("p.dim", {title: "…", onclick}, ...children)`. Empty children are left out. */
export function el(selector, attributes = {}, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return fill(element, ...children);
}

export function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(Boolean));
  return element;
}

export const button = (text, onclick, kind = "") => el(`button${kind}`, { type: "button", onclick }, text);

/** A link to one of the page's screens. Empty parameters are left out. */
export const address = (screen, parameters = {}) =>
  `#${screen}?${new URLSearchParams(Object.entries(parameters).filter(([, value]) => value))}`;

/** A list of [term, value, note]. Rows without a value are left out. */
export function definitions(rows, kind = "") {
  const row = ([term, value, note]) =>
    value && el("div", {}, el("dt", {}, term), el("dd", {}, value, note && el("small", {}, note)));
  return el(`dl${kind}`, {}, rows.filter(Boolean).map(row));
}

/** A table whose rows become cards on a phone, where each cell shows its column's name. */
export function table(columns, rows) {
  const heading = (name) => el("th", { scope: "col" }, name);
  const cell = (content, index) => el("td", { "data-column": columns[index] }, content);
  const body = rows.map((cells) => el("tr", {}, cells.map(cell)));
  return el("table", {}, el("thead", {}, el("tr", {}, columns.map(heading))), el("tbody", {}, body));
}

export const clamp = (value, low, high) => Math.min(high, Math.max(low, value));
