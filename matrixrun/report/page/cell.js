// One cell, in a dialog that the address opens, so that a link to a cell can be passed on.

const cellsByNumber = new Map(run.cells.map((cell) => [cell.number, cell]));
const dialog = byId("cell");

function facts(pairs) {
  return make("dl", {}, pairs.filter(([, value]) => value).map(([label, value]) => [make("dt", {}, label), make("dd", { class: label === "at" ? "lines id" : "lines" }, value)]));
}

// Each part is encoded, so that a path can only ever lead to a file beside the page.
function fileLink(path) {
  const parts = path.split("/").filter((part) => part && part !== "..").map(encodeURIComponent);
  return make("a", { class: "id", href: `./${parts.join("/")}` }, path);
}

function logBox({ first, lines, cause }) {
  const line = (text, index) => make(first + index === cause ? "mark" : "span", { "data-line": first + index }, text);
  return make("pre", { class: "log", tabindex: 0, role: "region", "aria-label": "Log" }, lines.map(line));
}

function attemptSection(attempt, cell) {
  const where = textAt(attempt.place);
  return make(
    "section",
    {},
    make("h3", {}, `Attempt ${attempt.number} `, badge(run.looks[attempt.look]), make("span", { class: "soft" }, ` ${duration(attempt.seconds)}${where && ` on ${where}`}`)),
    facts([
      ...(attempt.details ?? []).filter(([, text]) => text !== cell.reason).map(([label, text]) => [label, textAt(text)]),
      ["log", attempt.log && fileLink(attempt.log)],
      ["stacks", attempt.stacks && fileLink(attempt.stacks)],
    ]),
    attempt.excerpt && logBox(attempt.excerpt),
    attempt.dump && make("details", { open: "" }, make("summary", {}, "Stacks"), make("pre", {}, attempt.dump)),
  );
}

// The text, marked from where it parts from the other.
function parted(text, other) {
  if (text === null) return "(no answer)";
  if (other === null || text === other) return text;
  const ours = [...text], theirs = [...other];
  const at = ours.findIndex((character, index) => character !== theirs[index]);
  return at < 0 ? text : [ours.slice(0, at).join(""), make("mark", {}, ours.slice(at).join(""))];
}

function answersSection({ rows, total, compared }) {
  const body = rows.map(([row, ours, theirs]) => make(
    "tr",
    {},
    make("td", { class: "tight" }, `${row}${compared && ours !== theirs ? " ≠" : ""}`),
    make("td", {}, parted(ours, theirs)),
    compared && make("td", {}, parted(theirs, ours)),
  ));
  return [
    make("h3", {}, "Answers"),
    table("list answers", compared ? ["Row", "This cell", "Baseline"] : ["Row", "This cell"], body),
    total > rows.length && make("p", { class: "soft" }, `${rows.length} of ${plural(total, "row")}${compared ? ", those that differ first" : ""}.`),
  ];
}

function showCell(cell) {
  const baseline = cellsByNumber.get(cell.baseline);
  const config = Object.values({ ...run.config, ...cell.config }).map(textAt).filter(Boolean).join("\n");
  fill(
    dialog,
    make("header", {}, badge(cell.look), make("h2", { id: "cell-name", class: "cell" }, idParts(cell.name)), make("button", { type: "button", autofocus: "", onclick: () => dialog.close() }, "Close")),
    facts([
      ["why", textAt(cell.reason)],
      ...(cell.details ?? []).map(([label, text]) => [label, textAt(text)]),
      ["baseline", baseline && cellLink(baseline)],
      ["rerun", copyable(cell.rerun.map(textAt).join(" "))],
    ]),
    cell.answers && answersSection(cell.answers),
    cell.attempts.map((attempt) => attemptSection(attempt, cell)),
    make("h3", {}, "Config"),
    make("pre", {}, config),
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

function followAddress() {
  const cell = cellsByNumber.get(Number(location.hash.match(/^#cell-(\d+)$/)?.[1]));
  if (cell) showCell(cell);
  else dialog.close();
}

// Following a link takes the focus from it, so the dialog cannot give the focus back by itself.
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
addEventListener("hashchange", followAddress);
followAddress();
