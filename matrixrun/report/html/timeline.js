// The timeline view: one track for each GPU, and one on each node for cells that use no GPU.

const MAX_TRACKS = 128, MAX_LANES = 24, RESOLUTION = 1000, MAX_BARS = 6000;

function buildTracks() {
  const tracks = run.tracks.map((name) => ({ name, planned: [], actual: [] }));
  for (const cell of run.cells) {
    if (cell.slot) for (const index of cell.slot.tracks) tracks[index].planned.push({ ...cell.slot, cell });
    for (const attempt of cell.attempts) {
      // The deciding attempt shows the cell's verdict: an xfail is not red, but a wrong answer is.
      const status = attempt.number === cell.decidingAttempt ? cell.status : run.statuses[attempt.status];
      for (const index of attempt.tracks) tracks[index].actual.push({ start: attempt.start, seconds: attempt.seconds, cell, attempt, status });
    }
  }
  for (const track of tracks) for (const spans of [track.planned, track.actual]) spans.sort((a, b) => a.start - b.start);
  return tracks;
}

const spanEnd = (span) => span.start + span.seconds;
const lastEnd = (spans) => spans.reduce((last, span) => Math.max(last, spanEnd(span)), 0);

// Packs spans into as few non-overlapping lanes as possible. Neighbours with the same status are merged
// while they are shorter than `minSeconds`, so that a long run needs no more elements than can be seen.
function packLanes(spans, minSeconds) {
  const lanes = [];
  for (const span of spans) {
    let lane = lanes.find((candidate) => candidate.end <= span.start + 0.002);
    if (!lane && lanes.length < MAX_LANES) lanes.push(lane = { spans: [], end: 0 });
    lane ??= lanes.reduce((a, b) => (b.end < a.end ? b : a));
    lane.end = Math.max(lane.end, spanEnd(span));
    const last = lane.spans.at(-1);
    if (last && last.status === span.status && spanEnd(span) - last.start < minSeconds) {
      last.seconds = Math.max(last.seconds, spanEnd(span) - last.start);
      last.merged = (last.merged ?? 0) + 1;
    } else lane.spans.push({ ...span });
  }
  return lanes.map((lane) => lane.spans);
}

function busySeconds(spans) {
  let busy = 0, busyUntil = 0;
  for (const span of spans) {
    busy += Math.max(spanEnd(span) - Math.max(span.start, busyUntil), 0);
    busyUntil = Math.max(busyUntil, spanEnd(span));
  }
  return busy;
}

function position(node, { start, seconds }, length) {
  node.style.left = `${(100 * start) / length}%`;
  if (seconds !== undefined) node.style.width = `${(100 * seconds) / length}%`;
  return node;
}

function attemptBar({ cell, attempt, status, merged }) {
  const { retry } = attempt;
  const title = `${cell.name}: attempt ${attempt.number}, ${status.label} after ${formatDuration(attempt.seconds)}`
    + (cell.slot ? ` (planned: ${formatDuration(cell.slot.seconds)})` : "") + (merged ? `, and ${merged} more like it` : "");
  return element(
    "a",
    { class: `bar ${status.colour}${retry ? " retry" : ""}`, href: `#cell-${cell.number}`, title, "aria-label": title, "data-cell": cell.number },
    `${retry ? "↻" : ""}${status.icon}`,
    element("span", {}, ` ${cell.axes.flatMap((value, axis) => run.axes[axis].values[value] ?? []).join(" ") || cell.name}`),
  );
}

function timeAxis(length) {
  const step = [0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600].find((seconds) => length / seconds <= 8) ?? length / 4;
  const starts = Array.from({ length: Math.ceil((0.95 * length) / step) }, (_, index) => index * step);
  return element("div", { class: "lane ticks" }, starts.map((start) => position(element("span", {}, start ? formatDuration(start) : "0"), { start }, length)));
}

function showTimeline() {
  const allTracks = buildTracks(), tracks = allTracks.slice(0, MAX_TRACKS), bars = [];
  const actual = Math.max(0, ...allTracks.map((track) => lastEnd(track.actual)));
  const planned = Math.max(0, ...allTracks.map((track) => lastEnd(track.planned)));
  if (!actual) return setChildren(byId("tracks"), element("p", { class: "muted" }, "No cell had an attempt."));
  // Estimates can be far off, and the attempts matter more, so a much longer plan is clipped.
  const length = Math.min(Math.max(actual, planned), 1.5 * actual);
  const crowded = allTracks.reduce((sum, track) => sum + track.actual.length, 0) > MAX_BARS;
  const minSeconds = (crowded ? 10 : 1) * (length / RESOLUTION);
  const plannedBar = ({ start, seconds, cell }) => start < length && position(
    element("span", { title: `${cell.name}: planned at ${formatDuration(start)}`, "data-cell": cell.number }),
    { start, seconds: Math.min(seconds, length - start) },
    length,
  );
  const idleBar = () => position(element("span", { class: "idle" }), { start: 0, seconds: actual }, length);
  const rows = tracks.map((track) => {
    const lanes = packLanes(track.actual, minSeconds).map((lane) => lane.map((span) => position(attemptBar(span), span, length)));
    const idle = Math.max(actual - busySeconds(track.actual), 0);
    bars.push(...lanes);
    return element(
      "div",
      { class: "track" },
      element("div", {}, element("b", {}, track.name), " ", element("span", { class: "muted", title: formatDuration(idle) }, `${Math.round((100 * idle) / actual)}% idle`)),
      element(
        "div",
        {},
        packLanes(track.planned, minSeconds).map((lane) => element("div", { class: "lane planned" }, lane.map(plannedBar))),
        (lanes.length ? lanes : [[]]).map((lane) => element("div", { class: "lane" }, idleBar(), lane)),
      ),
    );
  });
  setChildren(
    byId("tracks"),
    element("p", {}, `Planned to take ${formatDuration(planned)}. The last attempt ended at ${formatDuration(actual)}.`),
    rows,
    allTracks.length > tracks.length && element("p", { class: "muted" }, `${formatNumber(allTracks.length - tracks.length)} more GPUs are not drawn.`),
    element("div", { class: "track" }, element("div"), timeAxis(length)),
  );
  enableArrowKeys(byId("tracks"), bars);
}

// Highlights all of one cell's bars: on its other GPUs, in its other attempts, and in the plan.
function highlightCell(event) {
  const tracks = byId("tracks"), cell = event.target.closest("[data-cell]")?.dataset.cell;
  tracks.querySelectorAll(".highlighted").forEach((node) => node.classList.remove("highlighted"));
  if (cell) tracks.querySelectorAll(`[data-cell="${cell}"]`).forEach((node) => node.classList.add("highlighted"));
}

showTimeline();
for (const eventType of ["mouseover", "mouseleave", "focusin"]) byId("tracks").addEventListener(eventType, highlightCell);
