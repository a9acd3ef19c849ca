// The run's data, and DOM helpers for the other scripts.
// All scripts are concatenated into one module. They insert text only as text nodes, never as markup.

const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const formatNumber = new Intl.NumberFormat("en-US").format;
const plural = (count, noun) => `${formatNumber(count)} ${noun}${count === 1 ? "" : "s"}`;

// The data stores each string once, and refers to it by index.
const getString = (index) => run.strings[index];

// The other scripts rely on the cells being sorted worst first.
run.cells.forEach((cell) => { cell.status = run.statuses[cell.status]; });

const LEAK = run.statuses.find((status) => status.label === "leak");
const AXIS_IN_ID = /((?:^|,)[\w.:-]+=)/;
const cellsByNumber = new Map(run.cells.map((cell) => [cell.number, cell]));

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
  // Otherwise Back gives a control an earlier value without an event, and the page no longer matches it.
  if (tag === "input" || tag === "select") node.autocomplete = "off";
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) node.addEventListener(name.slice(2), value);
    else node.setAttribute(name, value);
  }
  node.append(...flatten(children));
  return node;
}

function setChildren(parent, ...children) {
  parent.replaceChildren(...flatten(children));
}

function flatten(children) {
  return children.flat(Infinity).filter(Boolean);
}

function formatDuration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(1)}s`;
  const rounded = Math.round(seconds), minutes = Math.floor(rounded / 60);
  const padded = (value) => String(value % 60).padStart(2, "0");
  if (!minutes) return `${rounded}s`;
  return minutes < 60 ? `${minutes}m${padded(rounded)}s` : `${Math.floor(minutes / 60)}h${padded(minutes)}m`;
}

function badge(status) {
  return element("span", { class: `badge ${status.colour}`, title: status.description }, `${status.icon} ${status.label}`);
}

// Renders a cell's id with its values in bold, since they distinguish the cells. It wraps between axes.
function renderId(name) {
  return name.split(AXIS_IN_ID).map((part, index) => {
    if (index % 2 === 0) return part && element("b", {}, part);
    return part.startsWith(",") ? [",", element("wbr"), part.slice(1)] : part;
  });
}

function cellLink(cell) {
  return element("a", { class: "mono cell", href: `#cell-${cell.number}` }, renderId(cell.name));
}

// Returns [status, count] pairs, worst first.
function countByStatus(cells) {
  const counts = new Map();
  for (const { status } of cells) counts.set(status, (counts.get(status) ?? 0) + 1);
  return [...counts];
}

function verdictBar(counts) {
  return element("span", { class: "verdict-bar", "aria-hidden": true }, counts.map(([status, count]) => {
    const segment = element("span", { class: status.colour });
    segment.style.flexGrow = count;
    return segment;
  }));
}

function table(className, headings, rows) {
  const head = element("tr", {}, headings.map((heading) => element("th", { scope: "col" }, heading)));
  return withColumnLabels(element("table", { class: className }, element("thead", {}, head), element("tbody", {}, rows)));
}

// On a narrow screen the stylesheet stacks a row's fields, and puts each one's heading before it.
function withColumnLabels(node) {
  const [head, ...rows] = node.rows;
  for (const row of rows.filter(({ cells }) => cells.length === head.cells.length)) {
    for (const field of row.cells) field.dataset.label = head.cells[field.cellIndex].textContent;
  }
  return node;
}

// Each path segment is encoded, so that the link can only lead to a file under the page's folder.
function fileLink(path) {
  const parts = path.split("/").filter((part) => part && part !== "..").map(encodeURIComponent);
  return element("a", { class: "mono", href: `./${parts.join("/")}` }, path);
}

function onWidthChange(draw) {
  let width = innerWidth;
  addEventListener("resize", () => {
    // A phone also reports a resize when its address bar hides.
    if (width !== innerWidth) draw();
    width = innerWidth;
  });
}

function copyable(text) {
  return withCopyButton(element("div", { class: "copyable" }, element("pre", {}, text)));
}

function withCopyButton(box) {
  const button = element("button", { type: "button", "aria-live": "polite", onclick: copy }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(box.firstElementChild.textContent);
      button.textContent = "Copied";
    } catch {
      // The clipboard API is unavailable over plain HTTP.
      getSelection().selectAllChildren(box.firstElementChild);
      button.textContent = "Selected";
    }
    setTimeout(() => { button.textContent = "Copy"; }, 1500);
  }
  box.append(button);
  return box;
}

// Makes a grid of elements one Tab stop, with arrow keys moving focus inside it. A row may have gaps.
// Left and Right go on into the next row, so they reach every element, however sparse the grid is.
function enableArrowKeys(container, rows) {
  const items = flatten(rows), filledRows = rows.map(flatten).filter((row) => row.length);
  let tabStop = items[0];
  items.forEach((item) => { item.tabIndex = item === tabStop ? 0 : -1; });
  const middle = (item) => { const { left, right } = item.getBoundingClientRect(); return (left + right) / 2; };
  const nearestInRow = (from, step) => {
    const distance = (item) => Math.abs(middle(item) - middle(from));
    return filledRows[filledRows.findIndex((row) => row.includes(from)) + step]?.reduce((a, b) => (distance(b) < distance(a) ? b : a));
  };
  const moves = {
    ArrowLeft: (from) => items[items.indexOf(from) - 1],
    ArrowRight: (from) => items[items.indexOf(from) + 1],
    ArrowUp: (from) => nearestInRow(from, -1),
    ArrowDown: (from) => nearestInRow(from, 1),
    Home: () => items[0],
    End: () => items.at(-1),
  };
  container.onkeydown = (event) => {
    if (!items.includes(event.target) || !moves[event.key] || event.altKey) return;
    event.preventDefault();
    const next = moves[event.key](event.target) ?? event.target;
    tabStop.tabIndex = -1;
    tabStop = next;
    next.tabIndex = 0;
    next.focus();
  };
}

byId("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
});
setChildren(byId("verdict-bar"), verdictBar(countByStatus(run.cells)));
document.querySelectorAll("a.cell").forEach((link) => setChildren(link, renderId(link.textContent)));
document.querySelectorAll("table.list").forEach(withColumnLabels);
document.querySelectorAll(".copyable").forEach(withCopyButton);
document.querySelectorAll(".needs-js").forEach((section) => { section.hidden = false; });
byId("no-js-notice").remove();
