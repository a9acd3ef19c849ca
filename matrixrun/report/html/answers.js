// The tables of a cell's answers, in its dialog.

const remark = (text) => element("i", { class: "muted" }, text);

// The stylesheet draws a mark for each line break, which would otherwise be invisible at the end of a text.
function withLineBreaks(text) {
  return text.split(/(\n)/).map((part) => (part === "\n" ? element("span", { class: "line-break" }, part) : part));
}

// Renders an answer, highlighted from the first character at which it differs from the other one.
function renderAnswer(text, other = null) {
  if (text === null) return remark("no answer");
  if (!text) return remark("empty");
  if (!text.trim()) return [remark("only white space: "), JSON.stringify(text)];
  const chars = [...text], otherChars = [...other ?? text];
  const split = chars.findIndex((char, index) => char !== otherChars[index]);
  if (split < 0) return withLineBreaks(text);
  return [withLineBreaks(chars.slice(0, split).join("")), element("mark", {}, withLineBreaks(chars.slice(split).join("")))];
}

function differenceRow({ agrees, reason }, columns) {
  const label = element("span", { class: `badge ${agrees ? "green" : "red"}` }, agrees ? "≈ agrees" : "≠ disagrees");
  return element("tr", { class: "difference" }, element("td"), element("td", { colspan: columns }, label, " ", reason));
}

function answersSection({ rows, total, compared, file }) {
  const columns = [
    rows.some((row) => "prompt" in row) && ["Prompt", (row) => row.prompt],
    rows.some((row) => row.expected) && ["Expected", (row) => row.expected],
    ["This cell", (row) => renderAnswer(row.answer, row.baseline)],
    compared && ["Baseline", (row) => renderAnswer(row.baseline, row.answer)],
  ].filter(Boolean);
  const body = rows.map((row) => [
    element("tr", {}, element("td", {}, row.number), columns.map(([, render]) => element("td", {}, render(row)))),
    row.difference && differenceRow(row.difference, columns.length),
  ]);
  return [
    element("h3", {}, "Answers"),
    table("list answers", ["Row", ...columns.map(([heading]) => heading)], body),
    total > rows.length && element("p", { class: "muted" }, `${rows.length} of ${plural(total, "answer")}${compared ? ", those that differ first" : ""}. All are in `, fileLink(file), "."),
  ];
}

function turnedWrongSection({ rows, total }) {
  const body = rows.map(([row, prompt, expected, answer]) => element(
    "tr",
    {},
    [`${row}`, getString(prompt), getString(expected), renderAnswer(getString(answer))].map((content) => element("td", {}, content)),
  ));
  return [
    element("h3", {}, "Rows that turned wrong"),
    table("list answers", ["Row", "Prompt", "Expected", "This cell"], body),
    total > rows.length && element("p", { class: "muted" }, `${rows.length} of ${plural(total, "row")}. The numbers of all are in results.json.`),
  ];
}
