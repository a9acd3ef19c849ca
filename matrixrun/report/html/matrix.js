// The matrix view: filters, a grid over two axes, and the list of the matching cells.

const MAX_GRID_ROWS = 50, MAX_GRID_COLUMNS = 30, MAX_OPTIONS = 500, INITIAL_ROWS = 10, ROWS_PER_CLICK = 200, MAX_AXIS_COLUMNS = 6;
const NO_AXIS = -1;

const view = {
  rows: run.gridAxes[0] ?? NO_AXIS,
  columns: run.gridAxes[1] ?? NO_AXIS,
  hiddenStatuses: new Set(),
  axisFilters: new Map(),
  searchTerms: [],
  selectedSquare: null,
  visibleRows: INITIAL_ROWS,
};

// A cell stores each axis as an index into that axis's values, or -1 if it lacks the axis.
const valueIndex = (cell, axis) => cell.axes[axis] ?? -1;
const valueName = (axis, value) => (axis === NO_AXIS ? "all" : run.axes[axis].values[value] ?? "(unset)");
const squareKey = (cell) => `${valueIndex(cell, view.rows)},${valueIndex(cell, view.columns)}`;

function dropdown(label, options, chosen, onSelect) {
  const select = element(
    "select",
    { "aria-label": label, onchange: () => { onSelect(Number(select.value)); showMatrix(); } },
    options.map(([value, name]) => element("option", { value }, name)),
  );
  select.value = chosen;
  return element("label", {}, element("span", { class: "muted" }, label), select);
}

function axisDropdowns() {
  const options = [...run.axes.map((axis, index) => [index, axis.key]), [NO_AXIS, "(none)"]];
  return run.axes.length > 0 && [
    dropdown("Rows", options, view.rows, (axis) => { view.rows = axis; }),
    dropdown("Columns", options, view.columns, (axis) => { view.columns = axis; }),
  ];
}

function searchBox() {
  const oninput = (event) => {
    view.searchTerms = event.target.value.toLowerCase().split(/\s+/).filter(Boolean);
    showMatrix();
  };
  return element("input", { type: "search", placeholder: "Search ids and causes", "aria-label": "Search", oninput });
}

function verdictFilter([status]) {
  const onchange = (event) => {
    view.hiddenStatuses[event.target.checked ? "delete" : "add"](status);
    showMatrix();
  };
  return element("label", {}, element("input", { type: "checkbox", checked: "", onchange }), badge(status));
}

function axisFilter(axis, index) {
  const options = [[-1, "any"], ...axis.values.slice(0, MAX_OPTIONS).map((name, value) => [value, name])];
  return dropdown(axis.key, options, -1, (value) => (value < 0 ? view.axisFilters.delete(index) : view.axisFilters.set(index, value)));
}

function passesFilters(cell) {
  if (view.hiddenStatuses.has(cell.status)) return false;
  for (const [axis, value] of view.axisFilters) if (valueIndex(cell, axis) !== value) return false;
  return view.searchTerms.every((word) => (cell.searchText ??= `${cell.name} ${getString(cell.reason)}`.toLowerCase()).includes(word));
}

function showMatrix() {
  const cells = run.cells.filter(passesFilters);
  view.selectedSquare = null;
  view.visibleRows = INITIAL_ROWS;
  showGrid(cells);
  showList(cells);
}

// Returns the values for the grid's rows or columns. If there are too many, keeps those with the worst cells.
function gridValues(cells, axis, limit) {
  const values = [...new Set(cells.map((cell) => valueIndex(cell, axis)))];
  return { values: values.slice(0, limit).sort((a, b) => a - b), truncated: values.length > limit };
}

function showGrid(cells) {
  const squares = new Map();
  for (const cell of cells) {
    const key = squareKey(cell);
    if (!squares.has(key)) squares.set(key, []);
    squares.get(key).push(cell);
  }
  const rows = gridValues(cells, view.rows, MAX_GRID_ROWS), columns = gridValues(cells, view.columns, MAX_GRID_COLUMNS);
  const buttons = rows.values.map((row) => columns.values.map((column) => {
    const members = squares.get(`${row},${column}`);
    return members && gridSquare(members, cells);
  }));
  const body = rows.values.map((row, y) => element(
    "tr",
    {},
    element("th", { scope: "row", title: valueName(view.rows, row) }, valueName(view.rows, row)),
    buttons[y].map((button) => element("td", { class: "muted" }, button ?? "·")),
  ));
  const headings = columns.values.map((value) => element("th", { scope: "col" }, valueName(view.columns, value)));
  const head = element(
    "thead",
    {},
    run.axes[view.columns] && element("tr", {}, element("td"), element("th", { class: "axis", colspan: headings.length }, run.axes[view.columns].key)),
    element("tr", {}, element("th", { class: "axis" }, run.axes[view.rows]?.key), headings),
  );
  setChildren(
    byId("grid"),
    cells.length && element("table", {}, head, element("tbody", {}, body)),
    (rows.truncated || columns.truncated) && element("p", { class: "muted" }, "The grid has room only for the values with the worst cells. Filter to see others."),
  );
  enableArrowKeys(byId("grid"), buttons);
}

function gridSquare(members, cells) {
  const [worst] = members, counts = countByStatus(members);
  if (members.length === 1) {
    const onclick = () => { location.hash = `cell-${worst.number}`; };
    return element("button", { class: worst.status.colour, title: worst.name, onclick }, `${worst.status.icon} ${worst.status.label}`);
  }
  const summary = counts.map(([status, count]) => `${formatNumber(count)} ${status.label}`).join(", ");
  const onclick = (event) => {
    view.selectedSquare = view.selectedSquare === squareKey(worst) ? null : squareKey(worst);
    view.visibleRows = INITIAL_ROWS;
    byId("grid").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", false);
    event.currentTarget.setAttribute("aria-pressed", view.selectedSquare !== null);
    showList(cells);
  };
  return element(
    "button",
    { class: worst.status.colour, title: summary, "aria-label": summary, "aria-pressed": false, onclick },
    `${worst.status.icon} ${formatNumber(counts[0][1])} ${worst.status.label}`,
    counts.length > 1 && [element("span", { class: "total" }, ` of ${formatNumber(members.length)}`), verdictBar(counts)],
  );
}

// One column per axis is easier to scan than ids, if the columns fit and every cell has every axis.
const showAxisColumns = run.axes.length > 0 && run.axes.length <= MAX_AXIS_COLUMNS && run.cells.every((cell) => !cell.axes.includes(-1));

function listRow(cell) {
  const link = element("a", { href: `#cell-${cell.number}`, title: cell.name, "aria-label": `${cell.status.label}: ${cell.name}` }, badge(cell.status));
  const onclick = (event) => { if (!event.target.closest("a") && getSelection().isCollapsed) link.click(); };
  return element(
    "tr",
    { onclick },
    element("td", { class: "narrow" }, link),
    showAxisColumns
      ? cell.axes.map((value, axis) => element("td", { class: "mono" }, element("div", { class: "value" }, valueName(axis, value))))
      : element("td", { class: "half mono cell" }, renderId(cell.name)),
    element("td", { class: "reason muted", title: getString(cell.reason) }, getString(cell.reason).slice(0, 200)),
    element("td", { class: "narrow muted" }, cell.attempts.length && formatDuration(cell.attempts.reduce((sum, attempt) => sum + attempt.seconds, 0))),
  );
}

function showList(filtered) {
  const cells = view.selectedSquare ? filtered.filter((cell) => squareKey(cell) === view.selectedSquare) : filtered;
  const rows = cells.slice(0, view.visibleRows).map(listRow);
  const names = showAxisColumns ? run.axes.map((axis) => axis.key.split(/(?<=\.)/).map((part) => [part, element("wbr")])) : ["Cell"];
  const showMore = () => {
    const first = view.visibleRows;
    view.visibleRows += ROWS_PER_CLICK;
    showList(filtered);
    byId("cells").querySelectorAll("a")[first].focus();
  };
  byId("count").textContent = `${formatNumber(cells.length)} of ${plural(run.cells.length, "cell")}${view.selectedSquare ? ", in the chosen square" : ""}`;
  setChildren(
    byId("cells"),
    rows.length && table("list", ["Verdict", ...names, "Why", "Time"], rows),
    cells.length > rows.length && element("button", { type: "button", onclick: showMore }, "Show more"),
  );
}

setChildren(
  byId("filters"),
  element("div", { class: "row" }, axisDropdowns(), searchBox()),
  element("div", { class: "row", role: "group", "aria-label": "Verdicts" }, countByStatus(run.cells).map(verdictFilter)),
  run.axes.length && element("details", {}, element("summary", {}, "Filter by axis"), element("div", { class: "row" }, run.axes.map(axisFilter))),
);
showMatrix();
