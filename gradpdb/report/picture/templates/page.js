"use strict";
// Text from the program enters the page only as text nodes: nothing here parses markup.

const { entries, shared, start } = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const views = all(".view");
let view = views[0];

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children.filter(Boolean));
  return element;
}

function makeShape(tag, attributes) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  return element;
}

// The details

const CELLS = { n: ["cell-nan", "NaN"], "+": ["cell-plus", "+inf"], "-": ["cell-minus", "-inf"] };

function badMap({ rows, caption }, description) {
  const [width, height] = [rows[0].length, rows.length];
  const side = Math.max(4, Math.min(12, Math.floor(260 / width), Math.floor(110 / height)));
  const svg = makeShape("svg", {
    viewBox: `0 0 ${width} ${height}`,
    width: width * side,
    height: Math.max(height * side, 10),
    preserveAspectRatio: "none",
    role: "img",
    "aria-label": description,
  });
  svg.append(makeShape("rect", { width, height, class: "cell-finite" }));
  rows.forEach((row, y) => {
    for (const { 0: run, index: x } of row.matchAll(/n+|\++|-+/g)) {
      svg.append(makeShape("rect", { x, y, width: run.length, height: 1, class: CELLS[run[0]][0] }));
    }
  });
  const present = Object.keys(CELLS).filter((code) => rows.some((row) => row.includes(code)));
  const key = present.map((code) => make("b", ...CELLS[code]));
  return make("figure", "", svg, make("figcaption", "", make("div", "", ...key), caption));
}

const tableRow = (name, ...cells) => make("tr", "", make("th", "", make("span", "", name)), ...cells);

function valueTable(rows) {
  const row = ([name, index, note]) => {
    const { text, alarm, facts, bad, map } = shared[index];
    const cell = make(
      "td",
      "",
      make("span", alarm && "bad", text),
      bad && make("div", "bad", bad),
      facts && make("span", "soft", facts),
      note && make("div", "note", note),
      map && badMap(map, bad),
    );
    return tableRow(name, cell);
  };
  return make("table", "", ...rows.map(row));
}

function source(rows) {
  if (!rows.length) return make("p", "soft", "The source is not available.");
  const row = ([number, now, before, running, after]) =>
    make(
      "div",
      now && "now",
      make("span", "number", String(number)),
      before,
      running && make("mark", "", running),
      after,
    );
  return make("div", "source", ...rows.map(row));
}

// A run of other people's frames is one row, until it is clicked, so that the user's own show.
function foldLibraries(rows, frames) {
  const folded = [];
  for (let at = 0; at < rows.length; ) {
    let end = at + 1;
    const isLibrary = (place) => place > 0 && frames[place]?.own === false;
    while (isLibrary(at) && isLibrary(end)) end++;
    const run = rows.slice(at, end);
    if (run.length > 1) {
      const opener = make("button", "row frame soft", `\u25b8 ${run.length} frames of libraries`);
      opener.onclick = () => {
        opener.replaceWith(...run);
        run[0].focus();
      };
      folded.push(opener);
    } else folded.push(...run);
    at = end;
  }
  return folded;
}

function stackParts({ stack = [], omitted }) {
  if (omitted) return [make("p", "soft", "Its stack and values are left out, to keep the page small.")];
  if (!stack.length) return [make("p", "soft", "No stack was recorded here.")];
  const [code, locals] = [make("div"), make("div", "locals")];
  const frames = stack.map((index) => shared[index]);
  const rows = frames.map((frame, at) => {
    if (!frame) return make("p", "frame soft", `${-stack[at]} not shown`);
    const name = make("span", "soft", frame.function);
    const button = make("button", `row frame${frame.own ? " own" : ""}`, make("span", "", frame.where), name);
    button.onclick = () => {
      setCurrent(rows, [button]);
      const variables = shared[frame.locals];
      code.replaceChildren(make("h3", "", "Source"), source(shared[frame.source]));
      locals.replaceChildren(
        make("h3", "", "Locals"),
        variables.length ? valueTable(variables) : make("p", "soft", "None were kept."),
      );
    };
    return button;
  });
  rows[0].onclick();
  const list = make("div", "frames", ...foldLibraries(rows, frames));
  return [make("div", "", code, make("h3", "", "Stack, innermost first"), list), locals];
}

function contents(rows) {
  const row = ([times, name, where]) =>
    tableRow(times, make("td", "", name), make("td", "soft", where));
  return make("div", "", make("h3", "", "Nodes in this fold"), make("table", "", ...rows.map(row)));
}

function showDetails(entry) {
  const [place, locals] = stackParts(entry);
  const opener = entry.opens && make("button", "tool", "Open this fold");
  if (opener) opener.onclick = () => openFold(entry);
  const groups = (entry.groups ?? []).flatMap(([name, rows]) => [make("h3", "", name), valueTable(rows)]);
  const parts = [
    make("h2", "", entry.title),
    entry.about && make("p", "soft", entry.about),
    opener,
    place,
    ...groups,
    locals,
    entry.contents && contents(entry.contents),
  ];
  byId("details").replaceChildren(...parts.filter(Boolean));
  byId("details").parentElement.scrollTop = 0;
}

// On a narrow screen the details lie below the rest, where a tap would seem to do nothing.

let pendingScroll;
const isNarrow = () => getComputedStyle(byId("details").parentElement).position === "static";
const scrollPageTo = (element) => scrollBy(0, element.getBoundingClientRect().top - 8);

function revealDetails() {
  const from = scrollY;
  byId("return").hidden = false;
  byId("return").onclick = () => scrollTo(0, from);
  scrollPageTo(byId("details").parentElement);
}

function choose(element) {
  select(element.dataset.entry, { centre: !element.matches(".box") });
  clearTimeout(pendingScroll);
  if (!isNarrow()) return;
  // A fold stays under the pointer for the second half of a double click.
  if (entryOf(element).opens) pendingScroll = setTimeout(revealDetails, 400);
  else revealDetails();
}

// The graph

const boxOf = (index) => document.querySelector(`.box[data-entry="${index}"]`);
const entryOf = (element) => entries[element.dataset.entry];

function centreOf(element) {
  const { x, y, width, height } = element.getBoundingClientRect();
  return [x + width / 2, y + height / 2];
}

function setCurrent(elements, chosen) {
  for (const element of elements) element.ariaCurrent = chosen.includes(element) ? "true" : null;
}

// Not scrollIntoView, which would also scroll the page, or the notebook around it.
function centreOn(box) {
  const [[x, y], [viewX, viewY]] = [centreOf(box), centreOf(view)];
  view.scrollBy(x - viewX, y - viewY);
}

function makeTabStop(box) {
  for (const other of all(".box", view)) other.tabIndex = other === box ? 0 : -1;
}

function select(index, { centre = false } = {}) {
  const entry = entries[index];
  const box = boxOf(entry.box ?? index);
  setCurrent(all("[data-entry]"), [box, ...all(`[data-entry="${index}"]`)]);
  showDetails(entry);
  if (!box) return;
  showView(box.closest(".view"));
  makeTabStop(box);
  if (centre) centreOn(box);
}

function visit(box, options) {
  select(box.dataset.entry, options);
  box.focus({ preventScroll: Boolean(options) });
}

function showView(next) {
  if (next === view) return;
  view.hidden = true;
  view = next;
  view.hidden = false;
  byId("back").hidden = view === views[0];
  byId("view-title").textContent = view === views[0] ? overviewTitle : `inside ${view.dataset.title}`;
  fitWidth();
}

function openFold(entry) {
  if (!entry.opens) return;
  showView(views[entry.opens]);
  const higher = (a, b) => (centreOf(b)[1] < centreOf(a)[1] ? b : a);
  const red = all(".box.path", view);
  visit((red.length ? red : all(".box", view)).reduce(higher), { centre: true });
  clearTimeout(pendingScroll);
  if (isNarrow()) scrollPageTo(byId("graph"));
}

function closeFold() {
  const index = entries.findIndex((entry) => entry.opens === views.indexOf(view));
  if (index >= 0) visit(boxOf(index), { centre: true });
}

// Down and up go row by row, left and right along a row, so that every box can be reached.
function move(from, [dx, dy]) {
  const [x, y] = centreOf(from);
  const cost = (box) => {
    const [toX, toY] = centreOf(box);
    const sameRow = Math.abs(toY - y) < 4;
    if (dx) return sameRow && (toX - x) * dx > 0 ? Math.abs(toX - x) : Infinity;
    if (sameRow || (toY - y) * dy < 0) return Infinity;
    return Math.round(Math.abs(toY - y) / 8) * 1e5 + Math.abs(toX - x);
  };
  const next = all(".box", view).reduce((best, box) => (cost(box) < cost(best) ? box : best), from);
  visit(next);
}

function zoom(scaleFrom) {
  const svg = view?.querySelector("svg");
  if (!svg) return;
  const { width, height } = svg.viewBox.baseVal;
  const old = svg.getAttribute("width") / width;
  const scale = Math.min(3, Math.max(0.05, scaleFrom(old, width, height)));
  svg.setAttribute("width", width * scale);
  svg.setAttribute("height", height * scale);
  const current = view.querySelector("[aria-current]");
  if (current) centreOn(current);
}

const zoomIn = () => zoom((old) => old * 1.25);
const zoomOut = () => zoom((old) => old / 1.25);
const fitWidth = () => zoom((_, width) => Math.max(0.7, Math.min(1, (view.clientWidth - 2) / width)));
const fitAll = () =>
  zoom((_, width, height) => {
    const room = parseFloat(getComputedStyle(view).maxHeight) - 4;
    return Math.min(1, (view.clientWidth - 2) / width, room / height);
  });

// The graph ends where the screen does, so that its middle, the culprit, is on the screen.
// A plot of a gradient that explodes or vanishes gets a share, if there is enough to share.
function fitHeight() {
  if (!view || !innerHeight || isNarrow()) return document.body.style.removeProperty("--room");
  const { top, bottom } = view.getBoundingClientRect();
  const legend = byId("graph").getBoundingClientRect().bottom - bottom;
  const room = innerHeight - (top + scrollY) - legend - 12;
  const share = room - (document.querySelector(".plot.steep")?.offsetHeight ?? 0) - 14;
  document.body.style.setProperty("--room", `${share >= 260 ? share : Math.max(room, 240)}px`);
}

// The plots

function read(plot, point) {
  const reading = plot.querySelector(".reading");
  reading.textContent = point?.ariaLabel ?? reading.dataset.caption;
}

function choosePoint(point) {
  for (const other of all(".point", point.parentElement)) other.tabIndex = other === point ? 0 : -1;
  if (point.dataset.entry) select(point.dataset.entry, { centre: true });
  setCurrent(all(".point"), [point]);
  read(point.closest(".plot"), point);
  point.focus({ preventScroll: true });
}

function stepFrom(point, [dx]) {
  const points = all(".point", point.parentElement);
  choosePoint(points[points.indexOf(point) + dx] ?? point);
}

function switchTheme() {
  const root = document.documentElement;
  root.dataset.theme = getComputedStyle(root).colorScheme === "dark" ? "light" : "dark";
}

// Wiring

const overviewTitle = byId("view-title")?.textContent;
const DIRECTIONS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };
const KEYS = { "+": zoomIn, "=": zoomIn, "-": zoomOut, 0: fitAll, t: switchTheme, Escape: closeFold };
const TOOLS = { theme: switchTheme, back: closeFold, "zoom-in": zoomIn, "zoom-out": zoomOut, "zoom-fit": fitAll };

for (const [id, action] of Object.entries(TOOLS)) byId(id)?.addEventListener("click", action);
for (const element of all("[data-entry]")) {
  element.onclick = () => choose(element);
  element.ondblclick = () => openFold(entryOf(element));
}
for (const plot of all(".plot")) {
  plot.onclick = ({ target }) => target.matches(".point") && choosePoint(target);
  plot.onmouseover = ({ target }) => read(plot, target.closest(".point") ?? plot.querySelector("[aria-current]"));
  plot.onmouseleave = () => read(plot, plot.querySelector("[aria-current]"));
}
addEventListener("resize", fitHeight);

document.addEventListener("keydown", (event) => {
  if (event.ctrlKey || event.metaKey || event.altKey) return;
  const box = event.target.closest(".box");
  const point = event.target.closest(".point");
  if (point && ["ArrowLeft", "ArrowRight", "Enter", " "].includes(event.key)) {
    stepFrom(point, DIRECTIONS[event.key] ?? [0]);
  } else if (box && event.key in DIRECTIONS) move(box, DIRECTIONS[event.key]);
  else if (box && (event.key === "Enter" || event.key === " ")) {
    select(box.dataset.entry);
    openFold(entryOf(box));
  } else if (event.key in KEYS) KEYS[event.key]();
  else return;
  event.preventDefault();
});

if (view) {
  const first = view.querySelector(".named") ?? all(".box", view).at(-1);
  fitHeight();
  fitWidth();
  makeTabStop(first);
  centreOn(first);
}
if (entries.length) select(start, { centre: true });
else byId("details").parentElement.hidden = true;
