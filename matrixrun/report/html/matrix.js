// The matrix view: a grid over two axes, and the list of the cells that pass the filters.

const MAX_GRID_ROWS = 50, MAX_GRID_COLUMNS = 30, INITIAL_ROWS = 10, ROWS_PER_CLICK = 200, MAX_AXIS_COLUMNS = 6;

const squareKey = (cell) => `${valueIndex(cell, view.rows)},${valueIndex(cell, view.columns)}`;
const leakMark = (cells) => cells.some((cell) => cell.leaks) && [" ", element("span", { class: "leak-mark", title: LEAK.description }, `${LEAK.icon} leak`)];

function showMatrix() {
  const cells = filteredCells();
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
    const onclick = () => openCell(worst);
    return element("button", { class: worst.status.colour, title: worst.name, onclick }, `${worst.status.icon} ${worst.status.label}`, leakMark(members));
  }
  const leaking = members.filter((cell) => cell.leaks).length;
  const summary = counts.map(([status, count]) => `${formatNumber(count)} ${status.label}`).join(", ") + (leaking ? `; ${formatNumber(leaking)} with a leak` : "");
  const onclick = (event) => {
    view.selectedSquare = view.selectedSquare === squareKey(worst) ? null : squareKey(worst);
    byId("grid").querySelector("[aria-pressed=true]")?.setAttribute("aria-pressed", false);
    event.currentTarget.setAttribute("aria-pressed", view.selectedSquare !== null);
    showList(cells);
  };
  return element(
    "button",
    { class: worst.status.colour, title: summary, "aria-label": summary, "aria-pressed": view.selectedSquare === squareKey(worst), onclick },
    `${worst.status.icon} ${formatNumber(counts[0][1])} ${worst.status.label}`,
    counts.length > 1 && [element("span", { class: "total" }, ` of ${formatNumber(members.length)}`), verdictBar(counts)],
    leakMark(members),
  );
}

// One column per axis is easier to scan than ids, if the columns fit and every cell has every axis.
const showAxisColumns = run.axes.length > 0 && run.axes.length <= MAX_AXIS_COLUMNS && run.cells.every((cell) => !cell.axes.includes(UNSET))
  // Two cells may differ only in whether they set a value or have it by default, which only their ids show.
  && new Set(run.cells.map((cell) => cell.axes.join())).size === run.cells.length;

function listRow(cell) {
  const link = element("a", { href: `#cell-${cell.number}`, title: cell.name, "aria-label": `${cell.status.label}: ${cell.name}` }, badge(cell.status));
  const onclick = (event) => { if (!event.target.closest("a") && getSelection().isCollapsed) link.click(); };
  const why = [cell.reason, cell.leaks].filter(Boolean).map(getString).join("; ");
  return element(
    "tr",
    { onclick },
    element("td", { class: "narrow verdict" }, link, leakMark([cell])),
    showAxisColumns
      ? cell.axes.map((value, axis) => element("td", { class: "mono axis" }, element("div", { class: "value" }, valueName(axis, value))))
      : element("td", { class: "half mono cell" }, renderId(cell.name)),
    element("td", { class: "reason muted", title: why }, why.slice(0, 200)),
    element("td", { class: "narrow time muted" }, cell.attempts.length && formatDuration(cell.attempts.reduce((sum, attempt) => sum + attempt.seconds, 0))),
  );
}

function showList(filtered, visibleRows = INITIAL_ROWS) {
  const cells = view.selectedSquare ? filtered.filter((cell) => squareKey(cell) === view.selectedSquare) : filtered;
  const rows = cells.slice(0, visibleRows).map(listRow);
  const names = showAxisColumns ? run.axes.map((axis) => axis.key.split(/(?<=\.)/).map((part) => [part, element("wbr")])) : ["Cell"];
  const showMore = () => {
    showList(filtered, visibleRows + ROWS_PER_CLICK);
    byId("cells").querySelectorAll("a")[visibleRows].focus();
  };
  saveView();
  byId("clear-filters").disabled = !hasFilters();
  byId("count").textContent = `${formatNumber(cells.length)} of ${plural(run.cells.length, "cell")}${view.selectedSquare ? ", in the chosen square" : ""}`;
  setChildren(
    byId("cells"),
    rows.length && table("list", ["Verdict", ...names, "Why", "Time"], rows),
    cells.length > rows.length && element("button", { type: "button", onclick: showMore }, "Show more"),
  );
}

byId("clear-filters").onclick = clearFilters;
showFilters();
showMatrix();
