// Arranges attempts for the timeline: one track for each GPU, and one on each node for parts that use no GPU.
// A span has a start and a length, in seconds. A track has several lanes if attempts share it.

const MAX_LANES = 24;

const spanEnd = (span) => span.start + span.seconds;
const lastEnd = (spans) => spans.reduce((last, span) => Math.max(last, spanEnd(span)), 0);

function attemptSpans(cell, attempt) {
  // The deciding attempt shows the cell's verdict: an xfail is not red, but a wrong answer is.
  const status = attempt.number === cell.decidingAttempt ? cell.status : run.statuses[attempt.status];
  const span = { start: attempt.start, seconds: attempt.seconds, cell, attempt, status };
  return (attempt.parts ?? [attempt]).map((part) => ({
    ...span,
    tracks: part.tracks,
    role: part.role,
    // If one part had the cause, the others show their own endings, so that the red bar is where it began.
    status: attempt.parts?.some((each) => each.hadCause) && !part.hadCause ? run.statuses[part.status] : status,
  }));
}

function buildTracks() {
  const tracks = run.tracks.map(({ name, order }) => ({ name, order, planned: [], actual: [] }));
  for (const cell of run.cells) {
    for (const index of cell.slot?.tracks ?? []) tracks[index].planned.push({ ...cell.slot, cell });
    for (const span of cell.attempts.flatMap((attempt) => attemptSpans(cell, attempt))) {
      for (const index of span.tracks) tracks[index].actual.push(span);
    }
  }
  for (const track of tracks) for (const spans of [track.planned, track.actual]) spans.sort((a, b) => a.start - b.start);
  return tracks.sort((a, b) => a.order - b.order);
}

// Packs spans into as few non-overlapping lanes as possible.
function packLanes(spans) {
  const lanes = [];
  for (const span of spans) {
    let lane = lanes.find((candidate) => candidate.end <= span.start + 0.002);
    if (!lane && lanes.length < MAX_LANES) lanes.push(lane = { spans: [], end: 0 });
    lane ??= lanes.reduce((a, b) => (b.end < a.end ? b : a));
    lane.end = Math.max(lane.end, spanEnd(span));
    lane.spans.push(span);
  }
  return lanes.map((lane) => lane.spans);
}

// Merges neighbours with the same status while they are shorter than `minSeconds`, so that a long run needs
// no more elements than can be seen.
function mergeShortSpans(lane, minSeconds) {
  const spans = [];
  for (const span of lane) {
    const last = spans.at(-1);
    if (last && last.status === span.status && spanEnd(span) - last.start < minSeconds) {
      last.seconds = Math.max(last.seconds, spanEnd(span) - last.start);
      last.merged = (last.merged ?? 0) + 1;
    } else spans.push({ ...span });
  }
  return spans;
}

// Returns the times between `start` and `end` at which none of the spans, in any lane, is running.
function idleSpans(spans, start, end) {
  const idle = [];
  let busyUntil = start;
  for (const span of [...spans, { start: end, seconds: 0 }]) {
    if (span.start > busyUntil) idle.push({ start: busyUntil, seconds: span.start - busyUntil });
    busyUntil = Math.max(busyUntil, spanEnd(span));
  }
  return idle;
}
