"""What JUnit is told about each cell: one case, with at most one verdict element."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matrixrun.core.attempt import Attempt
from matrixrun.core.plural import plural
from matrixrun.judge.run import CellRecord, Run
from matrixrun.judge.verdict import Judgement, Verdict
from matrixrun.report import account
from matrixrun.report.commands import rerun_command
from matrixrun.report.excerpt import excerpt
from matrixrun.report.text import clean, duration, printable, shorten

# junit-annotate has 1 MiB for all bodies, and GitLab 30 MB for a file, so many red cells get less each.
_BODY, _LEAST_BODY, _ALL_BODIES = 4096, 768, 2**19
_LOG, _LEAST_LOG, _ALL_LOGS = 32 * 1024, 512, 12 * 2**20
_MESSAGE = 400

# GitLab's parser treats `type` as a cast, so it only ever comes from this table.
_RED_TYPES: dict[Verdict, str] = {
    "failed": "fail",
    "timeout": "timeout",
    "xpassed": "xpass",
    "error": "error",
}
_SKIP_WORDS: dict[Verdict, str] = {"xfailed": "xfail", "skipped": "skipped", "not_run": "not-run"}


@dataclass(frozen=True, slots=True)
class Outcome:
    tag: Literal["failure", "error", "skipped", "flakyFailure", "rerunFailure"]
    type: str
    message: str
    body: str


@dataclass(frozen=True, slots=True)
class Case:
    """All text but `suite` is already fit for XML."""

    suite: str
    name: str
    seconds: float = 0.0
    outcome: Outcome | None = None
    retries: tuple[Outcome, ...] = ()
    output: str = ""

    @property
    def red(self) -> bool:
        return self.outcome is not None and self.outcome.tag != "skipped"

    @property
    def size(self) -> int:
        """At least the bytes that it takes in the file."""
        outcomes = (self.outcome, *self.retries) if self.outcome else self.retries
        text = "".join([self.suite, self.name, self.output, *(o.message + o.body for o in outcomes)])
        return _size(text) + 5 * text.count('"') + 150 * (1 + len(outcomes))


def cases_of(run: Run, judged: account.Judged, folder: Path) -> list[Case]:
    red = max(sum(judgement.red for _, judgement in judged), 1)
    body = max(min(_BODY, _ALL_BODIES // red), _LEAST_BODY)
    log = min(_LOG, _ALL_LOGS // red)
    cases = [_case(run, record, judgement, folder, body, log) for record, judgement in judged]
    not_run = account.count_verdicts(run, judged)["not_run"]
    if not_run or run.cut_short:
        # Skips alone would make a run that was cut short look green.
        reason = f"{run.cut_short or 'the run left cells out'}; {plural(not_run, 'cell')} did not run"
        outcome = Outcome("error", "aborted", _message(reason), _fit(f"aborted: {reason}", _BODY))
        cases.append(Case("matrixrun", "aborted", outcome=outcome))
    return cases


def _case(run: Run, record: CellRecord, judgement: Judgement, folder: Path, body: int, log: int) -> Case:
    cell, verdict, reason = record.cell, judgement.verdict, judgement.reason
    story = _story(record, judgement)
    outcome, output = None, ""
    if judgement.red:
        kind = _RED_TYPES[verdict]
        text = _fit(f"{kind}: {shorten(reason, body // 2)}\n{story}".rstrip(), body)
        text += f"\nrerun: {rerun_command(run, cell)}"
        outcome = Outcome("error" if verdict == "error" else "failure", kind, _message(reason), text)
        if judgement.attempt and log >= _LEAST_LOG:
            output = _log(judgement.attempt, folder, log)
    elif word := _SKIP_WORDS.get(verdict):
        links = "".join(f" ({rule.link})" for rule in judgement.rules if rule.link not in reason)
        found = f"\nfound: {shorten(str(judgement.cause), _MESSAGE)}" if judgement.cause else ""
        text = _fit(f"{word}: {reason}{links}{found}\n{story}".rstrip(), _BODY)
        outcome = Outcome("skipped", word, _message(f"{word}: {reason}{links}"), text)
    elif reason or any(attempt.leaks or attempt.notes or not attempt.counts for attempt in record.attempts):
        output = _fit(f"{verdict}: {reason}\n{story}" if reason else story, _BODY)
    name = printable(cell.id or cell.suite)
    return Case(cell.suite, name, account.seconds_of(record), outcome, _retries(record, judgement), output)


def _story(record: CellRecord, judgement: Judgement) -> str:
    if not record.attempts:
        return ""
    details = account.evidence(judgement, Path()) + account.leaks_of(record.attempts)
    lines = [f"{label}: {shorten(text, 1000)}" for label, text in details]
    return "\n".join(lines + [_attempt_line(record, attempt) for attempt in record.attempts])


def _attempt_line(record: CellRecord, attempt: Attempt) -> str:
    line = f"attempt {attempt.number}: {attempt.ending} after {duration(attempt.seconds)}"
    if attempt.ending != "passed":
        line += f" in phase {attempt.phase}"
    if where := account.place(attempt.node, attempt.gpus):
        line += f" on {where}"
    if retry := record.retries.get(attempt.number):
        line += f"; {'retried' if retry.again else 'not retried'}: {retry.reason}"
    return line


def _retries(record: CellRecord, judgement: Judgement) -> tuple[Outcome, ...]:
    if not (judgement.red or judgement.verdict == "flaky"):
        return ()
    outcomes = []
    for attempt in record.attempts:
        if attempt.counts and attempt.cause and attempt is not judgement.attempt:
            kind = attempt.ending if attempt.ending in ("timeout", "error") else "fail"
            lines = [f"{kind}: {shorten(str(attempt.cause), _MESSAGE)}", _attempt_line(record, attempt)]
            lines += [f"at: {attempt.cause.code}"] if attempt.cause.code else []
            lines += [f"{label}: {path}" for label, path in account.files_of(attempt, Path())]
            text, message = _fit("\n".join(lines), _BODY // 2), _message(str(attempt.cause))
            outcomes.append(Outcome("rerunFailure" if judgement.red else "flakyFailure", kind, message, text))
    return tuple(outcomes)


def _log(attempt: Attempt, folder: Path, limit: int) -> str:
    if attempt.log is None:
        return ""
    # Escapes grow the text. Reading less, unlike cutting afterwards, keeps the cause in the middle.
    read, line = limit, attempt.cause.line if attempt.cause else None
    while _size(text := excerpt(folder, attempt.log, line, read)) > limit:
        read = read * 3 // 4
    return _fit(text, limit)


def _message(text: str) -> str:
    return shorten(" ".join(clean(shorten(text, 4 * _MESSAGE)).split()), _MESSAGE)


def _fit(text: str, limit: int) -> str:
    # Jenkins and GitLab attach whatever file a line of this form names.
    text = clean(shorten(text, limit)).replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    while _size(text) > limit:
        text = shorten(text, len(text) * 7 // 8)
    return text


def _size(text: str) -> int:
    escapes = 4 * text.count("&") + 3 * (text.count("<") + text.count(">"))
    return len(text.encode(errors="surrogatepass")) + escapes
