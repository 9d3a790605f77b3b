// Builds elements. A string only ever becomes a text node or an attribute's value, so no name can become markup.

const DATA = JSON.parse(document.getElementById("data").textContent);

function filled(element, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (name === "style") for (const [key, each] of Object.entries(value)) element.style.setProperty(key, each);
    else if (value !== false && value != null) element.setAttribute(name, value === true ? "" : value);
  }
  return show(element, children);
}

/** Replace an element's children. Arrays are flattened, and null and false are left out. */
function show(element, ...children) {
  element.replaceChildren();
  for (const child of children.flat(Infinity)) if (child != null && child !== false) element.append(child);
  return element;
}

/** Rebuilds part of the page. If that takes the focused control away, the one that `heir` finds gets the focus. */
function keepingFocus(rebuild, heir) {
  const focused = document.activeElement;
  rebuild();
  if (!focused.isConnected) heir(focused)?.focus({ preventScroll: true });
}

/** `h("td.number.muted", {title}, ...children)`, where the attributes are optional. */
function h(selector, ...rest) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes);
  return filled(element, rest[0]?.constructor === Object ? rest.shift() : {}, rest);
}

function svg(tag, attributes, ...children) {
  return filled(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);
}

/** A header that starts with "#" is over a column of numbers. */
function table(headers, rows) {
  const header = (text) => (text.startsWith("#") ? h("th.number", text.slice(1)) : h("th", text));
  return h("div.scroll", h("table", h("thead", h("tr", headers.map(header))), h("tbody", rows)));
}

/** A menu that calls `choose` with the position of the chosen text. */
function menu(name, texts, chosen, choose) {
  const options = texts.map((text, index) => h("option", { value: index, selected: index === chosen }, text));
  return h("select", { "aria-label": name, onchange: (event) => choose(Number(event.target.value)) }, options);
}

function checkbox(text, checked, change) {
  return h("label.check", h("input", { type: "checkbox", checked, onchange: (e) => change(e.target.checked) }), text);
}

/** A `details` whose content is built when it is first opened. */
function lazily(selector, summary, build, open = false) {
  const details = h(selector, { open }, h("summary", summary));
  const fill = () => details.open && details.children.length === 1 && details.append(h("div.inside", build()));
  details.addEventListener("toggle", fill);
  fill();
  return details;
}

function card(id, title, tools, ...body) {
  return h("section.card", { id, "data-title": title }, h("div.heading", h("h2", title), h("div.tools", tools)), body);
}

function legend(entries) {
  return h(
    "div.legend",
    entries.map(([name, text]) => h("span", h("i", { class: name }), text)),
  );
}

const range = (count) => Array.from({ length: count }, (_, index) => index);
const sum = (numbers) => numbers.reduce((a, b) => a + b, 0);
const product = (numbers) => numbers.reduce((a, b) => a * b, 1);
const grouped = (count) => String(count).replace(/\B(?=(\d{3})+$)/g, ",");
const counted = (count, noun) => `${grouped(count)} ${noun}${count === 1 ? "" : "s"}`;

function bytes(count) {
  let unit = 0;
  for (; count >= 1024 && unit < 4; unit++) count /= 1024;
  return `${count >= 100 ? Math.round(count) : Number(count.toPrecision(3))} ${["B", "KiB", "MiB", "GiB", "TiB"][unit]}`;
}

/** Each rank's coordinates, by rank. */
const COORDINATES = [];
DATA.mesh.ranks.forEach((rank, position) => {
  const { shape } = DATA.mesh;
  COORDINATES[rank] = shape.map((size, axis) => Math.floor(position / product(shape.slice(axis + 1))) % size);
});

function rankName(rank) {
  const { names, shape } = DATA.mesh;
  const place = names.flatMap((name, axis) => (shape[axis] > 1 ? [`${name}=${COORDINATES[rank][axis]}`] : []));
  return place.length ? `rank ${rank} (${place.join(", ")})` : `rank ${rank}`;
}

function sourceLink(number) {
  if (number == null) return null;
  const { place } = DATA.sources[number];
  return h("button.link", { title: place, onclick: () => showSource(number) }, place.split(/[\\/](?=[^>]*$)/).pop());
}

function sourceText(number) {
  const source = DATA.sources[number];
  return source && h("code.line", source.lines[source.line - source.first]?.trim());
}

function showSource(number) {
  const { place, line, first, lines } = DATA.sources[number];
  const dialog = document.getElementById("source");
  const row = (text, index) => h(first + index === line ? "div.here" : "div", h("span.gutter", first + index), text);
  const close = h("button", { onclick: () => dialog.close() }, "Close");
  const body = lines.length ? h("pre", lines.map(row)) : h("p.muted", "This file could not be read.");
  show(dialog, h("div.heading", h("h2", place), close), body).showModal();
  dialog.onclick = (event) => event.target === dialog && dialog.close();
}
