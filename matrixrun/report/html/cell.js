// The dialog with one cell's details.

const dialog = byId("cell");

function definitionList(pairs) {
  return element("dl", {}, pairs.filter(([, value]) => value).map(([label, value]) => [element("dt", {}, label), element("dd", { class: label === "at" ? "multiline mono" : "multiline" }, value)]));
}

function logBox({ first, lines, cause }) {
  const line = (text, index) => element(first + index === cause ? "mark" : "span", { "data-line": first + index }, text);
  return element("pre", { class: "log", tabindex: 0, role: "region", "aria-label": "Log" }, lines.map(line));
}

// The page's data has a name, a tab and a value on each line.
function valueList(lines) {
  return element("ul", { class: "unstyled values mono" }, lines.split("\n").map((line) => {
    const [name, value] = line.split("\t");
    return element("li", {}, element("span", { class: "muted" }, name), " ", value);
  }));
}

// These two take an attempt, or one part of an attempt that has several.
function fileLinks({ log, stacks }) {
  return [["log", log && fileLink(log)], ["stacks", stacks && fileLink(stacks)]];
}

function fileExcerpts({ excerpt, dump }) {
  return [
    excerpt && logBox(excerpt),
    dump && element("details", { open: "" }, element("summary", {}, "Stacks"), element("pre", {}, dump)),
  ];
}

function partSection(part) {
  const summary = element("summary", {}, element("b", {}, part.role), ` on ${getString(part.location)} `, badge(run.statuses[part.status]), part.hadCause && " had the cause");
  return element("details", { class: "part", ...(part.hadCause && { open: "" }) }, summary, definitionList(fileLinks(part)), fileExcerpts(part));
}

function attemptSection(attempt, cell) {
  const where = attempt.parts ? ` in ${plural(attempt.parts.length, "part")}` : attempt.location ? ` on ${getString(attempt.location)}` : "";
  const engineOwner = cellsByNumber.get(attempt.engineOf);
  return element(
    "section",
    {},
    element("h3", {}, `Attempt ${attempt.number} `, badge(run.statuses[attempt.status]), element("span", { class: "muted" }, ` ${formatDuration(attempt.seconds)}${where}`)),
    definitionList([
      ...(attempt.details ?? []).filter(([, text]) => text !== cell.reason && !cell.details?.some(([, shown]) => shown === text)).map(([label, text]) => [label, getString(text)]),
      ["started by", engineOwner && cellLink(engineOwner)],
      ["metrics", attempt.metrics && valueList(getString(attempt.metrics))],
      ["versions", getString(attempt.versions)],
      ...fileLinks(attempt),
    ]),
    fileExcerpts(attempt),
    attempt.parts?.map(partSection),
  );
}

function scrollLogToCause(log) {
  const cause = log.querySelector("mark");
  log.scrollTop = cause ? cause.offsetTop - 0.7 * log.clientHeight : log.scrollHeight;
}

function showCell(cell) {
  const baseline = cellsByNumber.get(cell.baseline);
  const rerun = cell.rerun.map(getString).join(" ");
  const config = Object.values({ ...run.config, ...cell.config }).map(getString).filter(Boolean).join("\n");
  setChildren(
    dialog,
    element("header", {}, badge(cell.status), cell.leaks && badge(LEAK), element("h2", { id: "cell-name", class: "cell" }, renderId(cell.name)), element("button", { type: "button", autofocus: "", onclick: closeCell }, "Close")),
    definitionList([
      ["why", getString(cell.reason)],
      ...(cell.details ?? []).map(([label, text]) => [label, getString(text)]),
      ["baseline", baseline && cellLink(baseline)],
      ["rerun", copyable(rerun)],
      ["debug", copyable(rerun.replace("matrixrun", "matrixrun debug"))],
      ...(cell.bisect ?? []).map((options) => ["bisect", copyable(`${rerun.replace("matrixrun", "matrixrun bisect")} ${getString(options)}`)]),
    ]),
    cell.turnedWrong && turnedWrongSection(cell.turnedWrong),
    cell.answers && answersSection(cell.answers),
    cell.attempts.map((attempt) => attemptSection(attempt, cell)),
    element("h3", {}, "Config"),
    element("pre", {}, config),
  );
  if (!dialog.open) dialog.showModal();
  dialog.querySelector("button").focus();
  dialog.scrollTop = 0;
  dialog.querySelectorAll(".log").forEach(scrollLogToCause);
  [...dialog.querySelectorAll(".log mark")].at(-1)?.scrollIntoView({ block: "nearest" });
}

// A log inside a closed part has no height, so it can be scrolled only once the part is opened.
dialog.addEventListener("toggle", (event) => event.target.querySelectorAll(".log").forEach(scrollLogToCause), true);
