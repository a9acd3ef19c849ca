// The timeline: a track for each GPU, and one for each node's cells that use none.

const MOST_TRACKS = 128, MOST_LANES = 24, STEPS = 1000, MOST_BARS = 6000;

function tracksOfRun() {
  const tracks = run.tracks.map((name) => ({ name, planned: [], actual: [] }));
  for (const cell of run.cells) {
    if (cell.slot) for (const at of cell.slot.tracks) tracks[at].planned.push({ ...cell.slot, cell });
    for (const attempt of cell.attempts) {
      // An expected failure is not red, and an attempt that passed with a wrong answer is.
      const look = attempt.number === cell.decider ? cell.look : run.looks[attempt.look];
      for (const at of attempt.tracks) tracks[at].actual.push({ start: attempt.start, seconds: attempt.seconds, cell, attempt, look });
    }
  }
  for (const track of tracks) for (const spans of [track.planned, track.actual]) spans.sort((a, b) => a.start - b.start);
  return tracks;
}

const endOf = (span) => span.start + span.seconds;
const lastEnd = (spans) => spans.reduce((last, span) => Math.max(last, endOf(span)), 0);

// As few lanes as hold the spans without overlap. A span that would hide behind its neighbour is left out,
// unless it ended otherwise, so that a long run needs no more elements than the screen can show.
function lanesOf(spans, grain) {
  const lanes = [];
  for (const span of spans) {
    let lane = lanes.find((each) => each.end <= span.start + 0.002);
    if (!lane && lanes.length < MOST_LANES) lanes.push(lane = { spans: [], end: 0 });
    lane ??= lanes.reduce((a, b) => (b.end < a.end ? b : a));
    lane.end = Math.max(lane.end, endOf(span));
    const last = lane.spans.at(-1);
    if (last && last.look === span.look && endOf(span) - last.start < grain) {
      last.seconds = Math.max(last.seconds, endOf(span) - last.start);
      last.others = (last.others ?? 0) + 1;
    } else lane.spans.push({ ...span });
  }
  return lanes.map((lane) => lane.spans);
}

function busySeconds(spans) {
  let busy = 0, reached = 0;
  for (const span of spans) {
    busy += Math.max(endOf(span) - Math.max(span.start, reached), 0);
    reached = Math.max(reached, endOf(span));
  }
  return busy;
}

function placed(element, { start, seconds }, length) {
  element.style.left = `${(100 * start) / length}%`;
  if (seconds !== undefined) element.style.width = `${(100 * seconds) / length}%`;
  return element;
}

function bar({ cell, attempt, look, others }) {
  const { retry } = attempt;
  const title = `${cell.name}: attempt ${attempt.number}, ${look.word} after ${duration(attempt.seconds)}`
    + (cell.slot ? ` (planned: ${duration(cell.slot.seconds)})` : "") + (others ? `, and ${others} more like it` : "");
  return make(
    "a",
    { class: `bar ${look.tone}${retry ? " retry" : ""}`, href: `#cell-${cell.number}`, title, "aria-label": title, "data-cell": cell.number },
    `${retry ? "↻" : ""}${look.mark}`,
    make("span", {}, ` ${cell.axes.flatMap((value, axis) => run.axes[axis].values[value] ?? []).join(" ") || cell.name}`),
  );
}

function ticks(length) {
  const step = [0.1, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600].find((each) => length / each <= 8) ?? length / 4;
  const starts = Array.from({ length: Math.ceil((0.95 * length) / step) }, (_, index) => index * step);
  return make("div", { class: "lane ticks" }, starts.map((start) => placed(make("span", {}, start ? duration(start) : "0"), { start }, length)));
}

function showTimeline() {
  const all = tracksOfRun(), tracks = all.slice(0, MOST_TRACKS), bars = [];
  const actual = Math.max(0, ...all.map((track) => lastEnd(track.actual)));
  const planned = Math.max(0, ...all.map((track) => lastEnd(track.planned)));
  if (!actual) return fill(byId("tracks"), make("p", { class: "soft" }, "No cell had an attempt."));
  // Estimates can be far off, and the attempts matter more. A plan that is much longer is cut at the edge.
  const length = Math.min(Math.max(actual, planned), 1.5 * actual);
  const crowded = all.reduce((sum, track) => sum + track.actual.length, 0) > MOST_BARS;
  const grain = (crowded ? 10 : 1) * (length / STEPS);
  const plannedBar = ({ start, seconds, cell }) => start < length && placed(
    make("span", { title: `${cell.name}: planned at ${duration(start)}`, "data-cell": cell.number }),
    { start, seconds: Math.min(seconds, length - start) },
    length,
  );
  const idleBar = () => placed(make("span", { class: "idle" }), { start: 0, seconds: actual }, length);
  const rows = tracks.map((track) => {
    const lanes = lanesOf(track.actual, grain).map((lane) => lane.map((span) => placed(bar(span), span, length)));
    const idle = Math.max(actual - busySeconds(track.actual), 0);
    bars.push(...lanes);
    return make(
      "div",
      { class: "track" },
      make("div", {}, make("b", {}, track.name), " ", make("span", { class: "soft", title: duration(idle) }, `${Math.round((100 * idle) / actual)}% idle`)),
      make(
        "div",
        {},
        lanesOf(track.planned, grain).map((lane) => make("div", { class: "lane planned" }, lane.map(plannedBar))),
        (lanes.length ? lanes : [[]]).map((lane) => make("div", { class: "lane" }, idleBar(), lane)),
      ),
    );
  });
  fill(
    byId("tracks"),
    make("p", {}, `Planned to take ${duration(planned)}. The last attempt ended at ${duration(actual)}.`),
    rows,
    all.length > tracks.length && make("p", { class: "soft" }, `${number(all.length - tracks.length)} more GPUs are not drawn.`),
    make("div", { class: "track" }, make("div"), ticks(length)),
  );
  moveByArrows(byId("tracks"), bars);
}

// Picks out one cell wherever it is: on its other GPUs, in its other attempts, and in the plan.
function pickOut(event) {
  const tracks = byId("tracks"), cell = event.target.closest("[data-cell]")?.dataset.cell;
  tracks.querySelectorAll(".picked").forEach((element) => element.classList.remove("picked"));
  if (cell) tracks.querySelectorAll(`[data-cell="${cell}"]`).forEach((element) => element.classList.add("picked"));
}

showTimeline();
for (const kind of ["mouseover", "mouseleave", "focusin"]) byId("tracks").addEventListener(kind, pickOut);
