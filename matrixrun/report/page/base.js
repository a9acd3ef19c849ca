// The run's data, and the few ways in which the other scripts make elements.
// The scripts are joined into one module. Text reaches the page only as text nodes, never as markup.

const run = JSON.parse(document.getElementById("data").textContent);
const byId = (id) => document.getElementById(id);
const number = new Intl.NumberFormat("en-US").format;
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

// A text that many cells share is stored once, and named by its index.
const textAt = (index) => run.texts[index];

// The cells come with the worst first, which the other scripts rely on.
run.cells.forEach((cell) => { cell.look = run.looks[cell.look]; });

function make(tag, attributes = {}, ...children) {
  const element = document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else element.setAttribute(name, value);
  }
  element.append(...present(children));
  return element;
}

function fill(element, ...children) {
  element.replaceChildren(...present(children));
}

function present(children) {
  return children.flat(Infinity).filter(Boolean);
}

function duration(seconds) {
  if (seconds < 9.95) return `${seconds.toFixed(1)}s`;
  const whole = Math.round(seconds), minutes = Math.floor(whole / 60);
  const padded = (value) => String(value % 60).padStart(2, "0");
  if (!minutes) return `${whole}s`;
  return minutes < 60 ? `${minutes}m${padded(whole)}s` : `${Math.floor(minutes / 60)}h${padded(minutes)}m`;
}

function badge(look) {
  return make("span", { class: `badge ${look.tone}`, title: look.meaning }, `${look.mark} ${look.word}`);
}

// An id with its keys set back, since it is the values that tell cells apart. Lines break between axes.
function idParts(name) {
  return name.split(/((?:^|,)[\w.:-]+=)/).map((part, index) => {
    if (index % 2 === 0) return part && make("b", {}, part);
    return part.startsWith(",") ? [",", make("wbr"), part.slice(1)] : part;
  });
}

function cellLink(cell) {
  return make("a", { class: "id cell", href: `#cell-${cell.number}` }, idParts(cell.name));
}

// How many of these cells have each look, the worst first.
function tally(cells) {
  const counts = new Map();
  for (const { look } of cells) counts.set(look, (counts.get(look) ?? 0) + 1);
  return [...counts];
}

function shares(counts) {
  return make("span", { class: "shares", "aria-hidden": true }, counts.map(([look, count]) => {
    const share = make("span", { class: look.tone });
    share.style.flexGrow = count;
    return share;
  }));
}

function table(kind, headings, rows) {
  const head = make("tr", {}, headings.map((heading) => make("th", { scope: "col" }, heading)));
  return make("table", { class: kind }, make("thead", {}, head), make("tbody", {}, rows));
}

function copyable(text) {
  return withCopyButton(make("div", { class: "copyable" }, make("pre", {}, text)));
}

function withCopyButton(box) {
  const button = make("button", { type: "button", "aria-live": "polite", onclick: copy }, "Copy");
  async function copy() {
    try {
      await navigator.clipboard.writeText(box.firstElementChild.textContent);
      button.textContent = "Copied";
    } catch {
      // A page that is served over plain HTTP has no clipboard.
      getSelection().selectAllChildren(box.firstElementChild);
      button.textContent = "Selected";
    }
    setTimeout(() => { button.textContent = "Copy"; }, 1500);
  }
  box.append(button);
  return box;
}

// Makes rows of elements one stop for Tab, with the arrow keys moving inside. A row may have gaps.
function moveByArrows(container, rows) {
  const steps = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] };
  const all = present(rows);
  all.forEach((element, index) => { element.tabIndex = index ? -1 : 0; });
  container.onkeydown = (event) => {
    let y = rows.findIndex((row) => row.includes(event.target));
    if (y < 0 || !steps[event.key] || event.altKey) return;
    event.preventDefault();
    const [down, across] = steps[event.key];
    let x = rows[y].indexOf(event.target);
    while (rows[y += down] && (x += across) >= 0 && (down || x < rows[y].length)) {
      const next = rows[y][Math.min(x, rows[y].length - 1)];
      if (!next) continue;
      all.forEach((element) => { if (!element.tabIndex) element.tabIndex = -1; });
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
fill(byId("shares"), shares(tally(run.cells)));
document.querySelectorAll("a.cell").forEach((link) => fill(link, idParts(link.textContent)));
document.querySelectorAll(".copyable").forEach(withCopyButton);
document.querySelectorAll(".scripted").forEach((element) => { element.hidden = false; });
byId("unscripted").remove();
