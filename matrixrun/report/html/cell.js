// The dialog with one cell's details. The URL's fragment opens it, so that a link to a cell can be shared.

const dialog = byId("cell");

function definitionList(pairs) {
  return element("dl", {}, pairs.filter(([, value]) => value).map(([label, value]) => [element("dt", {}, label), element("dd", { class: label === "at" ? "multiline mono" : "multiline" }, value)]));
}

// Each path segment is encoded, so that the link can only lead to a file under the page's folder.
function fileLink(path) {
  const parts = path.split("/").filter((part) => part && part !== "..").map(encodeURIComponent);
  return element("a", { class: "mono", href: `./${parts.join("/")}` }, path);
}

function logBox({ first, lines, cause }) {
  const line = (text, index) => element(first + index === cause ? "mark" : "span", { "data-line": first + index }, text);
  return element("pre", { class: "log", tabindex: 0, role: "region", "aria-label": "Log" }, lines.map(line));
}

function attemptSection(attempt, cell) {
  const where = getString(attempt.location);
  return element(
    "section",
    {},
    element("h3", {}, `Attempt ${attempt.number} `, badge(run.statuses[attempt.status]), element("span", { class: "muted" }, ` ${formatDuration(attempt.seconds)}${where && ` on ${where}`}`)),
    definitionList([
      ...(attempt.details ?? []).filter(([, text]) => text !== cell.reason).map(([label, text]) => [label, getString(text)]),
      ["log", attempt.log && fileLink(attempt.log)],
      ["stacks", attempt.stacks && fileLink(attempt.stacks)],
    ]),
    attempt.excerpt && logBox(attempt.excerpt),
    attempt.dump && element("details", { open: "" }, element("summary", {}, "Stacks"), element("pre", {}, attempt.dump)),
  );
}

// Highlights the text from the first character at which it differs from the other text.
function highlightDifference(text, other) {
  if (text === null) return "(no answer)";
  if (other === null || text === other) return text;
  const chars = [...text], otherChars = [...other];
  const split = chars.findIndex((char, index) => char !== otherChars[index]);
  return split < 0 ? text : [chars.slice(0, split).join(""), element("mark", {}, chars.slice(split).join(""))];
}

function answersSection({ rows, total, compared }) {
  const body = rows.map(([row, actual, expected]) => element(
    "tr",
    {},
    element("td", { class: "narrow" }, `${row}${compared && actual !== expected ? " ≠" : ""}`),
    element("td", {}, highlightDifference(actual, expected)),
    compared && element("td", {}, highlightDifference(expected, actual)),
  ));
  return [
    element("h3", {}, "Answers"),
    table("list answers", compared ? ["Row", "This cell", "Baseline"] : ["Row", "This cell"], body),
    total > rows.length && element("p", { class: "muted" }, `${rows.length} of ${plural(total, "row")}${compared ? ", those that differ first" : ""}.`),
  ];
}

function turnedWrongSection({ rows, total }) {
  const body = rows.map(([row, ...texts]) => element("tr", {}, element("td", { class: "narrow" }, `${row}`), texts.map((text) => element("td", {}, getString(text)))));
  return [
    element("h3", {}, "Rows that turned wrong"),
    table("list answers", ["Row", "Prompt", "Expected", "This cell"], body),
    total > rows.length && element("p", { class: "muted" }, `${rows.length} of ${plural(total, "row")}. The numbers of all are in results.json.`),
  ];
}

function showCell(cell) {
  const baseline = cellsByNumber.get(cell.baseline);
  const rerun = cell.rerun.map(getString).join(" ");
  const config = Object.values({ ...run.config, ...cell.config }).map(getString).filter(Boolean).join("\n");
  setChildren(
    dialog,
    element("header", {}, badge(cell.status), element("h2", { id: "cell-name", class: "cell" }, renderId(cell.name)), element("button", { type: "button", autofocus: "", onclick: () => dialog.close() }, "Close")),
    definitionList([
      ["why", getString(cell.reason)],
      ...(cell.details ?? []).map(([label, text]) => [label, getString(text)]),
      ["baseline", baseline && cellLink(baseline)],
      ["rerun", copyable(rerun)],
      ["debug", copyable(rerun.replace("matrixrun", "matrixrun debug"))],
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
  for (const log of dialog.querySelectorAll(".log")) {
    const cause = log.querySelector("mark");
    log.scrollTop = cause ? cause.offsetTop - 0.7 * log.clientHeight : log.scrollHeight;
  }
  [...dialog.querySelectorAll(".log mark")].at(-1)?.scrollIntoView({ block: "nearest" });
}

function syncDialogWithUrl() {
  const cell = cellsByNumber.get(Number(location.hash.match(/^#cell-(\d+)$/)?.[1]));
  if (cell) showCell(cell);
  else dialog.close();
}

// Following a link moves the focus away from it, so the focus is restored here when the dialog closes.
let opener = null;
document.addEventListener("click", (event) => {
  if (!dialog.open) opener = event.target.closest("a, button");
  else if (event.target === dialog && event.clientX < dialog.offsetLeft) dialog.close();
}, true);
dialog.addEventListener("close", () => {
  if (dialog.open) return;
  if (location.hash.startsWith("#cell-")) location.replace("#-");
  opener?.focus();
});
addEventListener("hashchange", syncDialogWithUrl);
syncDialogWithUrl();
