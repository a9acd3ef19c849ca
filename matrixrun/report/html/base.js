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

const cellsByNumber = new Map(run.cells.map((cell) => [cell.number, cell]));

function element(tag, attributes = {}, ...children) {
  const node = document.createElement(tag);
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
  return name.split(/((?:^|,)[\w.:-]+=)/).map((part, index) => {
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
  return element("table", { class: className }, element("thead", {}, head), element("tbody", {}, rows));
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
function enableArrowKeys(container, rows) {
  const steps = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
  const items = flatten(rows);
  items.forEach((item, index) => { item.tabIndex = index ? -1 : 0; });
  container.onkeydown = (event) => {
    let y = rows.findIndex((row) => row.includes(event.target));
    if (y < 0 || !steps[event.key] || event.altKey) return;
    event.preventDefault();
    const [down, across] = steps[event.key];
    let x = rows[y].indexOf(event.target);
    while (rows[y += down] && (x += across) >= 0 && (down || x < rows[y].length)) {
      const next = rows[y][Math.min(x, rows[y].length - 1)];
      if (!next) continue;
      items.forEach((item) => { if (!item.tabIndex) item.tabIndex = -1; });
      next.tabIndex = 0;
      next.focus();
      return;
    }
  };
}

byId("theme").addEventListener("click", () => {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
});
setChildren(byId("verdict-bar"), verdictBar(countByStatus(run.cells)));
document.querySelectorAll("a.cell").forEach((link) => setChildren(link, renderId(link.textContent)));
document.querySelectorAll(".copyable").forEach(withCopyButton);
document.querySelectorAll(".needs-js").forEach((section) => { section.hidden = false; });
byId("no-js-notice").remove();
