// The metrics view: latency against throughput over a sweep of the load, and each metric over history.

const CURVES_PER_CHART = 6;
const { charts } = run;

function svgElement(tag, attributes = {}, ...children) {
  const node = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) node.setAttribute(name, value);
  node.append(...flatten(children));
  return node;
}

function formatMetric(name, value) {
  const unit = charts.units[name];
  if (unit === "B" && Math.abs(value) >= 2 ** 20) return `${formatNumber(Number((value / 2 ** 20).toPrecision(4)))} MiB`;
  const number = value.toLocaleString("en-US", { maximumSignificantDigits: 4 });
  return unit === "s" ? `${number} s` : number;
}

// Returns round values that span these, at most five steps apart.
function roundTicks(values) {
  let low = Math.min(...values), high = Math.max(...values);
  if (low === high) [low, high] = [low - (Math.abs(low) / 10 || 1), high + (Math.abs(high) / 10 || 1)];
  const magnitude = 10 ** Math.floor(Math.log10((high - low) / 4));
  const step = magnitude * [1, 2, 5, 10].find((factor) => (high - low) / (magnitude * factor) <= 4.001);
  const first = Math.floor(low / step + 1e-9), last = Math.ceil(high / step - 1e-9);
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * step);
}

// Draws lines of points {x, y, title, label, href, red}. An axis is a list of [value, text], from low to high.
function lineChart({ width, height, name, xAxis, yAxis, lines }) {
  const scale = (axis, from, to) => (value) => from + ((to - from) * (value - axis[0][0])) / (axis.at(-1)[0] - axis[0][0]);
  const left = 14 + 7 * Math.max(...yAxis.map(([, text]) => text.length));
  const x = scale(xAxis, left, width - 24), y = scale(yAxis, height - 26, 18);
  const marker = (point) => svgElement(
    point.href ? "a" : "g",
    point.href ? { href: point.href } : {},
    svgElement("title", {}, point.title),
    svgElement("circle", { class: point.red ? "red" : "", cx: x(point.x), cy: y(point.y), r: point.red ? 5.5 : 3.5 }),
    point.label && svgElement("text", { x: x(point.x) - 6, y: y(point.y) - 7, "text-anchor": "end" }, point.label),
  );
  return svgElement(
    "svg",
    { class: "chart", viewBox: `0 0 ${width} ${height}`, role: "group", "aria-label": name },
    yAxis.map(([value, text]) => [
      svgElement("line", { x1: left, x2: width - 24, y1: y(value), y2: y(value) }),
      svgElement("text", { x: left - 8, y: y(value) + 4, "text-anchor": "end" }, text),
    ]),
    xAxis.map(([value, text]) => svgElement("text", { x: x(value), y: height - 6, "text-anchor": "middle" }, text)),
    lines.map((points, index) => svgElement(
      "g",
      { class: `series series-${index}` },
      svgElement("polyline", { points: points.map((point) => `${x(point.x)},${y(point.y)}`).join(" ") }),
      points.map(marker),
    )),
  );
}

function metricAxis(name, values) {
  return roundTicks(values).map((value) => [value, formatMetric(name, value)]);
}

function chooser(label, options, onchange) {
  const select = element("select", { "aria-label": label, onchange }, options.map((text, index) => element("option", { value: index }, text)));
  return [select, element("label", {}, element("span", { class: "muted" }, label), select)];
}

function sweepChart(curves, latency, throughput) {
  const lines = curves.map(({ name, points }) => points.filter(({ metrics }) => latency in metrics && throughput in metrics).map(({ cell, load, metrics }) => ({
    x: metrics[throughput],
    y: metrics[latency],
    label: load,
    href: `#cell-${cell}`,
    red: cellsByNumber.get(cell)?.status.colour === "red",
    title: `${name} ${load}: ${latency} ${formatMetric(latency, metrics[latency])} at ${throughput} ${formatMetric(throughput, metrics[throughput])}`,
  })));
  const points = lines.flat();
  return points.length > 0 && element(
    "figure",
    {},
    lineChart({
      width: byId("sweeps").clientWidth - 38,
      height: 340,
      name: `${latency} against ${throughput}`,
      xAxis: metricAxis(throughput, [0, ...points.map((point) => point.x)]),
      yAxis: metricAxis(latency, [0, ...points.map((point) => point.y)]),
      lines,
    }),
    element("figcaption", { class: "row" }, curves.map(({ name }, index) => element("span", { class: `key mono series-${index}` }, name))),
  );
}

function showSweeps() {
  const figures = element("div");
  const [latency, latencyLabel] = chooser("Latency", charts.latencies, draw);
  const [throughput, throughputLabel] = chooser("Throughput", charts.throughputs, draw);
  function draw() {
    const starts = charts.curves.map((_, index) => index).filter((index) => index % CURVES_PER_CHART === 0);
    setChildren(figures, starts.map((start) => sweepChart(charts.curves.slice(start, start + CURVES_PER_CHART), charts.latencies[latency.value], charts.throughputs[throughput.value])));
  }
  draw();
  onWidthChange(draw);
  setChildren(
    byId("sweeps"),
    element("div", { class: "row" }, element("h3", {}, "Latency against throughput"), latencyLabel, throughputLabel),
    figures,
    element("p", { class: "muted" }, "Throughput is across and latency is up. Each point is a cell, labelled with its load. A ring marks a red cell."),
    charts.omittedCurves > 0 && element("p", { class: "muted" }, `${plural(charts.omittedCurves, "more curve")} are not drawn.`),
  );
}

// Runs are spaced evenly, since nightly runs and a burst of reruns would not fit one axis of time.
function historyChart(name, runs) {
  const day = (past) => new Date(1000 * past.time).toISOString().slice(5, 10);
  const points = runs.flatMap((past, index) => (name in past.metrics
    ? { x: index, y: past.metrics[name], red: past.red, title: `${past.run}: ${formatMetric(name, past.metrics[name])}${past.red ? ", red" : ""}` }
    : []));
  return element(
    "figure",
    {},
    element("figcaption", { class: "mono" }, name, " ", element("b", {}, formatMetric(name, points.at(-1).y))),
    lineChart({
      width: 340,
      height: 150,
      name: `${name} over ${plural(runs.length, "run")}`,
      xAxis: [[0, day(runs[0])], [runs.length - 1, day(runs.at(-1))]],
      yAxis: metricAxis(name, points.map((point) => point.y)),
      lines: [points],
    }),
  );
}

function showHistories() {
  // The page's cells are sorted worst first, so the first history is the one most worth seeing.
  const byCell = new Map(charts.histories.map(({ cell, runs }) => [cell, runs]));
  const cells = run.cells.filter((cell) => byCell.has(cell.number));
  const figures = element("div", { class: "small-charts" });
  const [choice, label] = chooser("Cell", cells.map((cell) => cell.name), draw);
  function draw() {
    const cell = cells[choice.value], runs = byCell.get(cell.number);
    const names = new Set([...(cell.gated ?? []), ...Object.keys(runs.at(-1).metrics)]);
    setChildren(figures, [...names].filter((name) => runs.some((past) => name in past.metrics)).map((name) => historyChart(name, runs)));
  }
  if (cells.length) draw();
  setChildren(byId("histories"), element("div", { class: "row" }, element("h3", {}, "Over history"), label), figures, element("p", { class: "muted" }, "Each point is a run. A ring marks one in which the cell was red."));
}

if (charts.curves.length) showSweeps();
if (charts.histories.length) showHistories();
