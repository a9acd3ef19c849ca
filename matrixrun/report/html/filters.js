// What the matrix view shows, and the controls that change it.

const MAX_OPTIONS = 500;
const NO_AXIS = -1, UNSET = -1, ANY = -2;

const noFilters = () => ({ hiddenStatuses: new Set(), axisFilters: new Map(), search: "", selectedSquare: null });

// The history keeps the view while a log is open. A link such as `latest` may lead to another run by then.
const view = history.state?.view?.run === run.id
  ? history.state.view
  : { run: run.id, rows: run.gridAxes[0] ?? NO_AXIS, columns: run.gridAxes[1] ?? NO_AXIS, ...noFilters() };

function saveView() {
  history.replaceState({ ...history.state, view }, "");
}

// A cell stores each axis as an index into that axis's values, or UNSET if it has no value there.
const valueIndex = (cell, axis) => cell.axes[axis] ?? UNSET;
const valueName = (axis, value) => (axis === NO_AXIS ? "all" : run.axes[axis].values[value] ?? "(unset)");
const hasFilters = () => Boolean(view.hiddenStatuses.size || view.axisFilters.size || view.search || view.selectedSquare);

function changeView(change) {
  change();
  view.selectedSquare = null;
  showMatrix();
}

function dropdown(label, options, chosen, onSelect) {
  const select = element(
    "select",
    { "aria-label": label, onchange: () => changeView(() => onSelect(Number(select.value))) },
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
  const oninput = (event) => changeView(() => { view.search = event.target.value; });
  return element("input", { type: "search", value: view.search, placeholder: "Search ids, verdicts, errors, leaks", "aria-label": "Search", oninput });
}

function verdictFilter([status]) {
  const onchange = () => changeView(() => view.hiddenStatuses[box.checked ? "delete" : "add"](status.label));
  const box = element("input", { type: "checkbox", onchange });
  box.checked = !view.hiddenStatuses.has(status.label);
  return element("label", {}, box, badge(status));
}

function axisFilter(axis, index) {
  const options = [[ANY, "any"], ...axis.values.slice(0, MAX_OPTIONS).map((name, value) => [value, name])];
  if (run.cells.some((cell) => valueIndex(cell, index) === UNSET)) options.push([UNSET, valueName(index, UNSET)]);
  const onSelect = (value) => (value === ANY ? view.axisFilters.delete(index) : view.axisFilters.set(index, value));
  return dropdown(axis.key, options, view.axisFilters.get(index) ?? ANY, onSelect);
}

function showFilters() {
  setChildren(
    byId("filters"),
    element("div", { class: "row" }, axisDropdowns(), searchBox()),
    element("div", { class: "row", role: "group", "aria-label": "Verdicts" }, countByStatus(run.cells).map(verdictFilter)),
    run.axes.length && element(
      "details",
      view.axisFilters.size ? { open: "" } : {},
      element("summary", {}, "Filter by axis"),
      element("div", { class: "row" }, run.axes.map(axisFilter)),
    ),
  );
}

function clearFilters() {
  changeView(() => Object.assign(view, noFilters()));
  showFilters();
  byId("filters").querySelector("[type=search]").focus({ preventScroll: true });
}

// Cells share their long strings, so each is put in lower case once.
const lowerCaseStrings = [];

function searchableTexts(cell) {
  const details = [cell, ...cell.attempts].flatMap((owner) => owner.details ?? []);
  const places = cell.attempts.flatMap((attempt) => (attempt.parts ?? [attempt]).map((part) => part.location));
  const shared = [cell.reason, ...details.map(([, text]) => text), ...places];
  const axes = cell.axes.flatMap((value, axis) => (value === UNSET ? [] : `${run.axes[axis].key}=${valueName(axis, value)}`));
  return [
    [cell.name, cell.status.label, cell.leaks ? "leaked leaks" : "", ...axes].join(" ").toLowerCase(),
    ...shared.map((index) => (lowerCaseStrings[index] ??= getString(index).toLowerCase())),
  ];
}

function filteredCells() {
  const words = view.search.toLowerCase().split(/\s+/).filter(Boolean), axisFilters = [...view.axisFilters];
  return run.cells.filter((cell) => !view.hiddenStatuses.has(cell.status.label)
    && axisFilters.every(([axis, value]) => valueIndex(cell, axis) === value)
    && words.every((word) => (cell.searchableTexts ??= searchableTexts(cell)).some((text) => text.includes(word))));
}
