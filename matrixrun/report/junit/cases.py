"""Converts each cell to one JUnit test case, with at most one verdict element."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from matrixrun.core.attempt import Attempt
from matrixrun.core.baseline import GateResult
from matrixrun.core.plural import plural
from matrixrun.report import describe
from matrixrun.report.changes import change_details
from matrixrun.report.commands import cell_commands
from matrixrun.report.log_excerpt import read_excerpt
from matrixrun.report.text import clean_text, format_duration, printable, shorten
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement, Verdict

# Limits in bytes. Red cells share a budget: junit-annotate allows 1 MiB of bodies, GitLab 30 MB a file.
_MAX_BODY, _MIN_BODY, _BODY_BUDGET = 4096, 768, 2**19
_MAX_LOG, _MIN_LOG, _LOG_BUDGET = 32 * 1024, 512, 12 * 2**20
_MAX_MESSAGE = 400
_MAX_TESTS = 2**20

# GitLab's parser treats `type` as a cast, so only these fixed values are ever written there.
_FAILURE_TYPES: dict[Verdict, str] = {
    "failed": "fail",
    "timeout": "timeout",
    "xpassed": "xpass",
    "error": "error",
}
_SKIP_PREFIXES: dict[Verdict, str] = {"xfailed": "xfail", "skipped": "skipped", "not_run": "not-run"}


@dataclass(frozen=True, slots=True)
class CaseResult:
    """A child element of a test case, such as `<failure>`."""

    tag: Literal["failure", "error", "skipped", "flakyFailure", "rerunFailure"]
    type: str
    message: str
    body: str


@dataclass(frozen=True, slots=True)
class JUnitCase:
    """One `<testcase>`. All text except `suite` is already safe for XML."""

    suite: str
    name: str
    seconds: float = 0.0
    outcome: CaseResult | None = None
    retries: tuple[CaseResult, ...] = ()
    output: str = ""
    properties: tuple[tuple[str, str], ...] = ()  # Names and values.

    @property
    def red(self) -> bool:
        return self.outcome is not None and self.outcome.tag != "skipped"

    @property
    def size(self) -> int:
        """An upper bound on the bytes that this case takes in the file."""
        outcomes = (self.outcome, *self.retries) if self.outcome else self.retries
        children = "".join(outcome.message + outcome.body for outcome in outcomes)
        properties = "".join(self.name + name + value for name, value in self.properties)
        text = self.suite + self.name + self.output + children + properties
        return _xml_size(text) + 5 * text.count('"') + 150 * (1 + len(outcomes)) + 50 * len(self.properties)


def build_cases(run: Run, judged: describe.JudgedCells, folder: Path) -> list[JUnitCase]:
    red_cells = max(sum(judgement.red for _, judgement in judged), 1)
    body_limit = max(min(_MAX_BODY, _BODY_BUDGET // red_cells), _MIN_BODY)
    log_limit = min(_MAX_LOG, _LOG_BUDGET // red_cells)
    cases = [
        _build_case(run, record, judgement, folder, body_limit, log_limit) for record, judgement in judged
    ]
    not_run = describe.count_verdicts(run, judged)["not_run"]
    if not_run or run.cut_short:
        # Add an error, since skipped cases alone would make an aborted run look green.
        reason = f"{run.cut_short or 'the run left cells out'}; {plural(not_run, 'cell')} did not run"
        outcome = CaseResult("error", "aborted", _one_line(reason), _fit_xml(f"aborted: {reason}", _MAX_BODY))
        cases.append(JUnitCase("matrixrun", "aborted", outcome=outcome))
    return cases


def _build_case(
    run: Run, record: CellRecord, judgement: Judgement, folder: Path, body_limit: int, log_limit: int
) -> JUnitCase:
    cell, verdict, reason = record.cell, judgement.verdict, judgement.reason
    details = _details_text(record, judgement)
    outcome, output = None, ""
    if judgement.red:
        kind = _FAILURE_TYPES[verdict]
        text = _fit_xml(f"{kind}: {shorten(reason, body_limit // 2)}\n{details}".rstrip(), body_limit)
        # A command that names many packages is left out where the red cases have little room each.
        for label, detail in change_details(run, [record]):
            text += f"\n{label}: {_fit_xml(detail, _MAX_TESTS)}" if len(detail) <= body_limit else ""
        text += "".join(
            f"\n{label}: {command}" for label, command in reversed(cell_commands(run, cell).items())
        )
        outcome = CaseResult("error" if verdict == "error" else "failure", kind, _one_line(reason), text)
        if judgement.attempt and log_limit >= _MIN_LOG:
            output = _log_excerpt(judgement.attempt, folder, log_limit)
    elif prefix := _SKIP_PREFIXES.get(verdict):
        headline = f"{prefix}: {describe.reason_with_links(judgement)}"
        cause_line = f"\nfound: {shorten(str(judgement.cause), _MAX_MESSAGE)}" if judgement.cause else ""
        text = _fit_xml(f"{headline}{cause_line}\n{details}".rstrip(), _MAX_BODY)
        outcome = CaseResult("skipped", prefix, _one_line(headline), text)
    elif reason or any(attempt.leaks or attempt.notes or not attempt.counts for attempt in record.attempts):
        output = _fit_xml(f"{verdict}: {reason}\n{details}" if reason else details, _MAX_BODY)
    # The schema allows no properties and no nested results in a test case.
    if judgement.attempt and (tests := describe.pytest_details(judgement.attempt)):
        lines = "\n".join(f"{label}: {shorten(text, 1000)}" for label, text in tests)
        output = f"{_fit_xml(lines, _MAX_TESTS)}\n{output}".rstrip()
    if judgement.attempt and (engine := describe.engine_details(judgement.attempt)):
        output = f"{_fit_xml(': '.join(engine[0]), _MAX_BODY)}\n{output}".rstrip()
    name = printable(cell.id or cell.suite)
    retries = _retry_outcomes(record, judgement)
    properties = tuple(item for gate in judgement.gates for item in _gate_properties(gate))
    return JUnitCase(cell.suite, name, describe.total_seconds(record), outcome, retries, output, properties)


def _gate_properties(gate: GateResult) -> Iterator[tuple[str, str]]:
    """Yield the gate's numbers without units or rounding, since programs read them."""
    values = {
        "": gate.value,
        ".baseline": gate.baseline,
        ".limits": ", ".join(gate.limits) or None,
        ".smallest_drop": gate.smallest_drop,
        ".state": gate.state,
    }
    for suffix, value in values.items():
        if value is not None:
            yield printable(gate.metric) + suffix, str(value)


def _details_text(record: CellRecord, judgement: Judgement) -> str:
    if not record.attempts:
        return ""
    details = describe.verdict_details(judgement, Path()) + describe.leak_details(record.attempts)
    lines = [f"{label}: {shorten(text, 1000)}" for label, text in details]
    return "\n".join(lines + [_attempt_line(record, attempt) for attempt in record.attempts])


def _attempt_line(record: CellRecord, attempt: Attempt) -> str:
    line = f"attempt {attempt.number}: {attempt.ending} after {format_duration(attempt.seconds)}"
    if attempt.ending != "passed":
        line += f" in phase {attempt.phase}"
    if where := describe.format_parts(attempt.parts) or describe.format_location(attempt.node, attempt.gpus):
        line += f" on {where}"
    if retry := record.retries.get(attempt.number):
        line += f"; {'retried' if retry.again else 'not retried'}: {retry.reason}"
    return line


def _retry_outcomes(record: CellRecord, judgement: Judgement) -> tuple[CaseResult, ...]:
    """Return an element for each failed attempt other than the one that decided the verdict."""
    if not (judgement.red or judgement.verdict == "flaky"):
        return ()
    outcomes = []
    deciding = judgement.attempt and judgement.attempt.number
    for attempt in record.compared_attempts:
        if attempt.counts and attempt.cause and attempt.number != deciding:
            kind = attempt.ending if attempt.ending in ("timeout", "error") else "fail"
            lines = [f"{kind}: {shorten(str(attempt.cause), _MAX_MESSAGE)}", _attempt_line(record, attempt)]
            lines += [f"at: {attempt.cause.code}"] if attempt.cause.code else []
            details = describe.part_details(attempt.cause) + describe.file_details(attempt, Path())
            lines += [f"{label}: {detail}" for label, detail in details]
            text, message = _fit_xml("\n".join(lines), _MAX_BODY // 2), _one_line(str(attempt.cause))
            outcomes.append(
                CaseResult("rerunFailure" if judgement.red else "flakyFailure", kind, message, text)
            )
    return tuple(outcomes)


def _log_excerpt(attempt: Attempt, folder: Path, limit: int) -> str:
    if attempt.log is None:
        return ""
    # Escaping makes the text longer. Read less instead of cutting it, which could remove the cause.
    read_limit, line = limit, attempt.cause.line if attempt.cause else None
    while _xml_size(text := read_excerpt(folder, attempt.log, line, read_limit)) > limit:
        read_limit = read_limit * 3 // 4
    return _fit_xml(text, limit)


def _one_line(text: str) -> str:
    return shorten(" ".join(clean_text(shorten(text, 4 * _MAX_MESSAGE)).split()), _MAX_MESSAGE)


def _fit_xml(text: str, limit: int) -> str:
    """Clean the text, and shorten it to at most `limit` bytes once escaped."""
    # Jenkins and GitLab would attach any file that such a marker names.
    text = clean_text(shorten(text, limit)).replace("[[ATTACHMENT|", "[[ATTACHMENT\\|")
    while _xml_size(text) > limit:
        text = shorten(text, len(text) * 7 // 8)
    return text


def _xml_size(text: str) -> int:
    escapes = 4 * text.count("&") + 3 * (text.count("<") + text.count(">"))
    return len(text.encode(errors="surrogatepass")) + escapes
