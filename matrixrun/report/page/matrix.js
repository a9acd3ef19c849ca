// The matrix: filters, a grid over two axes, and the list of the cells that are left.

const MOST_GRID_ROWS = 50, MOST_GRID_COLUMNS = 30, MOST_OPTIONS = 500, PAGE = 12, MORE = 200;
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

function verdictFilter(look) {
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
  const corner = present([[view.rows, "↓"], [view.columns, "→"]].map(([axis, arrow]) => run.axes[axis] && `${run.axes[axis].key} ${arrow}`));
  fill(
    byId("grid"),
    cells.length && table("", [corner.join(" · "), ...columns.values.map((value) => valueName(view.columns, value))], body),
    (rows.cut || columns.cut) && make("p", { class: "soft" }, "The grid has room only for the values with the worst cells. Filter to see others."),
  );
  moveByArrows(byId("grid"), buttons);
}

function square(members, cells) {
  const [worst] = members, counts = new Map();
  for (const { look } of members) counts.set(look, (counts.get(look) ?? 0) + 1);
  if (members.length === 1) {
    const onclick = () => { location.hash = `cell-${worst.number}`; };
    return make("button", { class: worst.look.tone, title: worst.name, onclick }, `${worst.look.mark} ${worst.look.word}`);
  }
  const words = [...counts].map(([look, count]) => `${number(count)} ${look.word}`).join(", ");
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
    [...counts].map(([look, count]) => make("span", { class: look.tone }, `${look.mark} ${number(count)}`)),
  );
}

function showList(filtered) {
  const cells = view.square ? filtered.filter((cell) => squareOf(cell) === view.square) : filtered;
  const rows = cells.slice(0, view.listed).map((cell) => make(
    "tr",
    {},
    make("td", { class: "tight" }, badge(cell.look)),
    make("td", { class: "half" }, cellLink(cell)),
    make("td", { class: "soft" }, textAt(cell.reason).slice(0, 140)),
    make("td", { class: "tight soft" }, cell.attempts.length && duration(cell.attempts.reduce((sum, each) => sum + each.seconds, 0))),
  ));
  const more = () => {
    const first = view.listed;
    view.listed += MORE;
    showList(filtered);
    byId("cells").querySelectorAll("a")[first].focus();
  };
  byId("count").textContent = `${number(cells.length)} of ${plural(run.cells.length, "cell")}${view.square ? ", in the chosen square" : ""}`;
  fill(
    byId("cells"),
    rows.length && table("list", ["Verdict", "Cell", "Why", "Time"], rows),
    cells.length > rows.length && make("button", { type: "button", onclick: more }, "Show more"),
  );
}

// The worst first, which the grid and the list both rely on.
run.cells.sort((a, b) => a.look.rank - b.look.rank);
fill(
  byId("filters"),
  make("div", { class: "row" }, axisChoosers(), searchBox()),
  make("div", { class: "row", role: "group", "aria-label": "Verdicts" }, [...new Set(run.cells.map((cell) => cell.look))].map(verdictFilter)),
  run.axes.length && make("details", {}, make("summary", {}, "Filter by axis"), make("div", { class: "row" }, run.axes.map(axisFilter))),
);
showMatrix();
