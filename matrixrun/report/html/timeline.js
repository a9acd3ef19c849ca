// The timeline view: draws the part of the tracks that is within the zoomed range.

const MAX_TRACKS = 128, RESOLUTION = 1000, MAX_BARS = 6000, MIN_RANGE_SECONDS = 0.5, CHARACTER_WIDTH = 6.2;

const allTracks = buildTracks(), tracks = allTracks.slice(0, MAX_TRACKS);
const firstStart = allTracks.reduce((first, track) => Math.min(first, track.actual[0]?.start ?? Infinity), Infinity);
const actualEnd = allTracks.reduce((last, track) => Math.max(last, lastEnd(track.actual)), 0);
const plannedEnd = allTracks.reduce((last, track) => Math.max(last, lastEnd(track.planned)), 0);
// Estimates can be far off, and the attempts matter more, so a much longer plan is clipped.
const wholeSeconds = Math.min(Math.max(actualEnd, plannedEnd), 1.5 * actualEnd);
const startUp = { start: 0, seconds: firstStart };
const range = { start: 0, seconds: wholeSeconds };

const isInRange = (span) => span.start <= spanEnd(range) && spanEnd(span) >= range.start;
const visibleShare = (span) => (Math.min(spanEnd(span), spanEnd(range)) - Math.max(span.start, range.start)) / range.seconds;

function position(node, span) {
  node.style.left = `${(100 * Math.max(span.start - range.start, 0)) / range.seconds}%`;
  if (span.seconds !== undefined) node.style.width = `${100 * visibleShare(span)}%`;
  return node;
}

// Puts the most telling values first, since a bar cuts the end: names, then numbers, then switches.
// The last two mean nothing alone, so they keep the end of their keys.
function shortName(name) {
  const [prefix, ...parts] = name.split(AXIS_IN_ID), names = [], numbers = [], switches = [];
  for (let index = 0; index < parts.length; index += 2) {
    const key = parts[index].split(/[.,]/).at(-1), value = parts[index + 1];
    if (["true", "false", "null"].includes(value)) switches.push(key + value);
    else if (Number.isNaN(Number(value))) names.push(value);
    else numbers.push(key + value);
  }
  return flatten([prefix, names, numbers, switches]).join(" ");
}

function barName(cell, role, pixels) {
  const [long, short] = [cell.name, shortName(cell.name)].map((name) => (role ? `${role}: ${name}` : name));
  return (long.length + 4) * CHARACTER_WIDTH <= pixels ? long : short;
}

function attemptBar(span, laneWidth) {
  const { cell, attempt, role, status, merged } = span;
  const marks = [attempt.retry && "↻", attempt.engineOf !== undefined && "⇢", status.icon, attempt.leaked && LEAK.icon];
  const title = flatten([
    `${cell.name}: attempt ${attempt.number}`,
    role,
    `${status.label} after ${formatDuration(attempt.seconds)}${cell.slot ? ` (planned: ${formatDuration(cell.slot.seconds)})` : ""}`,
    attempt.engineOf !== undefined && "on an earlier cell's engine",
    attempt.leaked && "with a leak",
    merged && `and ${formatNumber(merged)} more like it`,
  ]).join(", ");
  return position(element(
    "a",
    { class: `bar ${status.colour}${attempt.retry ? " retry" : ""}`, href: `#cell-${cell.number}`, title, "aria-label": title, "data-cell": cell.number },
    `${flatten(marks).join("")} ${merged ? plural(merged + 1, "attempt") : barName(cell, role, laneWidth * visibleShare(span))}`,
  ), span);
}

function plannedBar(span) {
  return position(element("span", { title: `${span.cell.name}: planned at ${formatDuration(span.start)}`, "data-cell": span.cell.number }), span);
}

function timeAxis(laneWidth) {
  const steps = [0.1, 0.2, 0.5, 1, 2, 5, 10, 30, 60, 120, 300, 600, 1800, 3600, 7200, 21600];
  const step = steps.find((seconds) => range.seconds / seconds <= Math.min(laneWidth / 70, 8)) ?? range.seconds / 4;
  const ticks = [];
  for (let index = Math.ceil(range.start / step); index * step < spanEnd(range) - (60 * range.seconds) / laneWidth; index += 1) {
    ticks.push(position(element("span", {}, formatTick(index * step, step)), { start: index * step }));
  }
  return element("div", { class: "lane ticks" }, ticks);
}

// `formatDuration` rounds long times, so the ticks of a zoomed range would all read the same.
function formatTick(seconds, step) {
  if (!seconds) return "0";
  if (step >= 60 || (step >= 1 && seconds < 3600)) return formatDuration(seconds);
  const tenths = Math.round(10 * seconds), minutes = Math.floor(tenths / 600);
  return `${minutes ? `${minutes}m` : ""}${((tenths % 600) / 10).toFixed(step < 1 ? 1 : 0)}s`;
}

function trackRow(track, lanes, minSeconds) {
  const idleSeconds = track.idle.reduce((sum, span) => sum + span.seconds, 0);
  const idleShare = Math.round((100 * idleSeconds) / (actualEnd - firstStart || 1));
  const background = [
    firstStart > 0 && isInRange(startUp) && position(element("span", { class: "start-up", title: "Start-up" }), startUp),
    track.idle.filter((span) => isInRange(span) && span.seconds >= minSeconds).map((span) => position(element("span", { class: "idle" }), span)),
  ];
  return element(
    "div",
    { class: "track" },
    element("div", {}, element("b", {}, track.name), " ", element("span", { class: "muted", title: formatDuration(idleSeconds) }, `${idleShare}% idle`)),
    element(
      "div",
      {},
      track.plannedLanes.map((lane) => element("div", { class: "lane planned" }, mergeShortSpans(lane.filter(isInRange), minSeconds).map(plannedBar))),
      element("div", { class: "lanes" }, background, (lanes.length ? lanes : [[]]).map((lane) => element("div", { class: "lane" }, lane))),
    ),
  );
}

const laneBox = () => byId("time-axis").getBoundingClientRect();

function drawTracks() {
  const laneWidth = laneBox().width;
  const visible = tracks.map((track) => track.lanes.map((lane) => lane.filter(isInRange)));
  const crowded = visible.flat().reduce((sum, lane) => sum + lane.length, 0) > MAX_BARS;
  const minSeconds = (crowded ? 10 : 1) * (range.seconds / RESOLUTION);
  const bars = visible.map((lanes) => lanes.map((lane) => mergeShortSpans(lane, minSeconds).map((span) => attemptBar(span, laneWidth))));
  setChildren(
    byId("tracks"),
    tracks.map((track, index) => trackRow(track, bars[index], minSeconds)),
    allTracks.length > tracks.length && element("p", { class: "muted" }, `${formatNumber(allTracks.length - tracks.length)} more GPUs are not drawn.`),
  );
  setChildren(byId("time-axis"), timeAxis(laneWidth));
  enableArrowKeys(byId("tracks"), bars.flat());
}

function showRange(start, seconds) {
  range.seconds = seconds;
  range.start = Math.min(Math.max(start, 0), wholeSeconds - seconds);
  Object.assign(byId("pan"), { max: wholeSeconds - seconds, step: (wholeSeconds - seconds) / 1000 || 1, value: range.start, disabled: seconds === wholeSeconds });
  drawTracks();
}

// The time at `anchor`, a share of the range's width, stays where it is.
function zoom(factor, anchor = 0.5) {
  const seconds = Math.min(Math.max(range.seconds / factor, MIN_RANGE_SECONDS), wholeSeconds);
  showRange(range.start + anchor * (range.seconds - seconds), seconds);
}

// Browsers report a pinch on a touchpad as the wheel with Ctrl.
function onWheel(event) {
  const { left, width } = laneBox();
  if (event.ctrlKey) zoom(2 ** (-event.deltaY / 100), Math.max((event.clientX - left) / width, 0));
  else if (Math.abs(event.deltaX) > Math.abs(event.deltaY)) showRange(range.start + (range.seconds * event.deltaX) / width, range.seconds);
  else return;
  event.preventDefault();
}

// Highlights all of one cell's bars: on its other GPUs, in its other attempts, and in the plan.
// The caption repeats the bar's tooltip, which a browser does not show for the keyboard's focus.
function highlightCell(event) {
  const bar = event.target.closest("[data-cell]");
  byId("tracks").querySelectorAll(".highlighted").forEach((node) => node.classList.remove("highlighted"));
  if (!bar) return;
  byId("tracks").querySelectorAll(`[data-cell="${bar.dataset.cell}"]`).forEach((node) => node.classList.add("highlighted"));
  byId("bar-caption").textContent = bar.title;
}

function showSummary() {
  setChildren(
    byId("timeline-summary"),
    element("p", {}, plannedEnd > 0 && `Planned to take ${formatDuration(plannedEnd)}. `, `The last attempt ended at ${formatDuration(actualEnd)}.`),
    firstStart >= 0.05 && element(
      "p",
      { class: "muted" },
      `The first ${formatDuration(firstStart)} were start-up, which does not count as idle: before the first attempt, matrixrun starts or joins Ray, and prepares the environment and the model.`,
    ),
    run.startUpNotices.map(([time, text]) => element("p", { class: "muted" }, `At ${formatDuration(time)}: ${getString(text)}`)),
  );
  const attempts = run.cells.flatMap((cell) => cell.attempts);
  byId("legend-engine").hidden = !attempts.some((attempt) => attempt.engineOf !== undefined);
  byId("legend-leak").hidden = !attempts.some((attempt) => attempt.leaked);
}

function showTimeline() {
  for (const track of tracks) {
    Object.assign(track, { lanes: packLanes(track.actual), plannedLanes: packLanes(track.planned), idle: idleSpans(track.actual, firstStart, actualEnd) });
  }
  showSummary();
  showRange(0, wholeSeconds);
  byId("zoom-in").onclick = () => zoom(2);
  byId("zoom-out").onclick = () => zoom(0.5);
  byId("zoom-reset").onclick = () => showRange(0, wholeSeconds);
  byId("pan").oninput = (event) => showRange(event.target.valueAsNumber, range.seconds);
  byId("tracks").addEventListener("wheel", onWheel, { passive: false });
  for (const eventType of ["mouseover", "mouseleave", "focusin"]) byId("tracks").addEventListener(eventType, highlightCell);
  onWidthChange(drawTracks);
}

if (actualEnd) showTimeline();
else setChildren(byId("timeline").querySelector(".card"), element("p", { class: "muted" }, "No cell had an attempt."));
