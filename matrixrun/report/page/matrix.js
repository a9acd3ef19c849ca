// The matrix: filters, a grid over two axes, and the list of the cells that are left.

const MOST_GRID_ROWS = 50, MOST_GRID_COLUMNS = 30, MOST_OPTIONS = 500, PAGE = 10, MORE = 200, MOST_AXIS_COLUMNS = 6;
const NO_AXIS = -1;

const view = {
  rows: run.grid[0] ?? NO_AXIS,
  columns: run.grid[1] ?? NO_AXIS,
  hidden: new Set(),
  wanted: new Map(),
  words: [],
  square: null,
  listed: PAGE,
};

// An axis's value is its index among the axis's values. A cell without the axis has -1.
const valueOf = (cell, axis) => cell.axes[axis] ?? -1;
const valueName = (axis, value) => (axis === NO_AXIS ? "all" : run.axes[axis].values[value] ?? "(unset)");
const squareOf = (cell) => `${valueOf(cell, view.rows)},${valueOf(cell, view.columns)}`;

function chooser(label, options, chosen, onChoice) {
  const select = make(
    "select",
    { "aria-label": label, onchange: () => { onChoice(Number(select.value)); showMatrix(); } },
    options.map(([value, name]) => make("option", { value }, name)),
  );
  select.value = chosen;
  return make("label", {}, make("span", { class: "soft" }, label), select);
}

function axisChoosers() {
  const options = [...run.axes.map((axis, index) => [index, axis.key]), [NO_AXIS, "(none)"]];
  return run.axes.length > 0 && [
    chooser("Rows", options, view.rows, (axis) => { view.rows = axis; }),
    chooser("Columns", options, view.columns, (axis) => { view.columns = axis; }),
  ];
}

function searchBox() {
  const oninput = (event) => {
    view.words = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
    showMatrix();
  };
  return make("input", { type: "search", placeholder: "Search ids and causes", "aria-label": "Search", oninput });
}

function verdictFilter([look]) {
  const onchange = (event) => {
    view.hidden[event.target.checked ? "delete" : "add"](look);
    showMatrix();
  };
  return make("label", {}, make("input", { type: "checkbox", checked: "", onchange }), badge(look));
}

function axisFilter(axis, index) {
  const options = [[-1, "any"], ...axis.values.slice(0, MOST_OPTIONS).map((name, value) => [value, name])];
  return chooser(axis.key, options, -1, (value) => (value < 0 ? view.wanted.delete(index) : view.wanted.set(index, value)));
}

function passesFilters(cell) {
  if (view.hidden.has(cell.look)) return false;
  for (const [axis, value] of view.wanted) if (valueOf(cell, axis) !== value) return false;
  return view.words.every((word) => (cell.sought ??= `${cell.name} ${textAt(cell.reason)}`.toLowerCase()).includes(word));
}

function showMatrix() {
  const cells = run.cells.filter(passesFilters);
  view.square = null;
  view.listed = PAGE;
  showGrid(cells);
  showList(cells);
}

// The values on one side of the grid. Where they are too many, those with the worst cells stay.
function sideOf(cells, axis, most) {
  const values = [...new Set(cells.map((cell) => valueOf(cell, axis)))];
  return { values: values.slice(0, most).sort((a, b) => a - b), cut: values.length > most };
}

function showGrid(cells) {
  const squares = new Map();
  for (const cell of cells) {
    const key = squareOf(cell);
    if (!squares.has(key)) squares.set(key, []);
    squares.get(key).push(cell);
  }
  const rows = sideOf(cells, view.rows, MOST_GRID_ROWS), columns = sideOf(cells, view.columns, MOST_GRID_COLUMNS);
  const buttons = rows.values.map((row) => columns.values.map((column) => {
    const members = squares.get(`${row},${column}`);
    return members && square(members, cells);
  }));
  const body = rows.values.map((row, y) => make(
    "tr",
    {},
    make("th", { scope: "row", title: valueName(view.rows, row) }, valueName(view.rows, row)),
    buttons[y].map((button) => make("td", { class: "soft" }, button ?? "·")),
  ));
  const headings = columns.values.map((value) => make("th", { scope: "col" }, valueName(view.columns, value)));
  const head = make(
    "thead",
    {},
    run.axes[view.columns] && make("tr", {}, make("td"), make("th", { class: "axis", colspan: headings.length }, run.axes[view.columns].key)),
    make("tr", {}, make("th", { class: "axis" }, run.axes[view.rows]?.key), headings),
  );
  fill(
    byId("grid"),
    cells.length && make("table", {}, head, make("tbody", {}, body)),
    (rows.cut || columns.cut) && make("p", { class: "soft" }, "The grid has room only for the values with the worst cells. Filter to see others."),
  );
  moveByArrows(byId("grid"), buttons);
}

function square(members, cells) {
  const [worst] = members, counts = tally(members);
  if (members.length === 1) {
    const onclick = () => { location.hash = `cell-${worst.number}`; };
    return make("button", { class: worst.look.tone, title: worst.name, onclick }, `${worst.look.mark} ${worst.look.word}`);
  }
  const words = counts.map(([look, count]) => `${number(count)} ${look.word}`).join(", ");
  const onclick = (event) => {
    view.square = view.square === squareOf(worst) ? null : squareOf(worst);
    view.listed = PAGE;
    byId("grid").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", false);
    event.currentTarget.setAttribute("aria-pressed", view.square !== null);
    showList(cells);
  };
  return make(
    "button",
    { class: worst.look.tone, title: words, "aria-label": words, "aria-pressed": false, onclick },
    `${worst.look.mark} ${number(counts[0][1])} ${worst.look.word}`,
    counts.length > 1 && [make("span", { class: "of" }, ` of ${number(members.length)}`), shares(counts)],
  );
}

// Values in columns are quicker to compare than ids, while they fit and every cell has them all.
const listsByAxis = run.axes.length > 0 && run.axes.length <= MOST_AXIS_COLUMNS && run.cells.every((cell) => !cell.axes.includes(-1));

function listRow(cell) {
  const link = make("a", { href: `#cell-${cell.number}`, title: cell.name, "aria-label": `${cell.look.word}: ${cell.name}` }, badge(cell.look));
  const onclick = (event) => { if (!event.target.closest("a") && getSelection().isCollapsed) link.click(); };
  return make(
    "tr",
    { onclick },
    make("td", { class: "tight" }, link),
    listsByAxis
      ? cell.axes.map((value, axis) => make("td", { class: "id" }, make("div", { class: "value" }, valueName(axis, value))))
      : make("td", { class: "half id cell" }, idParts(cell.name)),
    make("td", { class: "why soft", title: textAt(cell.reason) }, textAt(cell.reason).slice(0, 200)),
    make("td", { class: "tight soft" }, cell.attempts.length && duration(cell.attempts.reduce((sum, each) => sum + each.seconds, 0))),
  );
}

function showList(filtered) {
  const cells = view.square ? filtered.filter((cell) => squareOf(cell) === view.square) : filtered;
  const rows = cells.slice(0, view.listed).map(listRow);
  const names = listsByAxis ? run.axes.map((axis) => axis.key.split(/(?<=\.)/).map((part) => [part, make("wbr")])) : ["Cell"];
  const more = () => {
    const first = view.listed;
    view.listed += MORE;
    showList(filtered);
    byId("cells").querySelectorAll("a")[first].focus();
  };
  byId("count").textContent = `${number(cells.length)} of ${plural(run.cells.length, "cell")}${view.square ? ", in the chosen square" : ""}`;
  fill(
    byId("cells"),
    rows.length && table("list", ["Verdict", ...names, "Why", "Time"], rows),
    cells.length > rows.length && make("button", { type: "button", onclick: more }, "Show more"),
  );
}

fill(
  byId("filters"),
  make("div", { class: "row" }, axisChoosers(), searchBox()),
  make("div", { class: "row", role: "group", "aria-label": "Verdicts" }, tally(run.cells).map(verdictFilter)),
  run.axes.length && make("details", {}, make("summary", {}, "Filter by axis"), make("div", { class: "row" }, run.axes.map(axisFilter))),
);
showMatrix();
