"""Facts about a run and its cells that several reports show, so that all use the same wording."""

import typing
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from matrixrun.core.attempt import Attempt
from matrixrun.core.baseline import WrongAnswer
from matrixrun.core.cause import Cause
from matrixrun.core.cell import Cell
from matrixrun.core.parts import Part
from matrixrun.core.pytest_result import PytestResult
from matrixrun.report.text import shorten
from matrixrun.results.run import CellRecord, Run
from matrixrun.results.verdict import Judgement, Verdict

JudgedCells = list[tuple[CellRecord, Judgement]]
Detail = tuple[str, str]  # A label and its text.
_MAX_WRONG_ANSWERS = 3
_MAX_FAILED_TESTS = 5
_MAX_OTHER_PARTS = 7
_MAX_LEAKS = 5


def judge_all(run: Run) -> JudgedCells:
    return [(record, run.judgement(record)) for record in run.records.values()]


def count_verdicts(run: Run, judged: JudgedCells) -> dict[Verdict, int]:
    """Count the cells for every verdict. Cells that a killed run never recorded count as not_run."""
    counts = Counter(judgement.verdict for _, judgement in judged)
    counts["not_run"] += max(run.started.cells - len(judged), 0)
    return {verdict: counts[verdict] for verdict in typing.get_args(Verdict)}


def display_name(run: Run, cell: Cell) -> str:
    """Return a cell's display name: its id, prefixed with the suite if the run has several."""
    return shorten(cell.key if len(run.started.suites) > 1 and cell.id else cell.id or cell.suite, 300)


def total_seconds(record: CellRecord) -> float:
    return sum(max(attempt.seconds, 0.0) for attempt in record.attempts)


def format_location(node: str, gpus: Iterable[str]) -> str:
    ids = ",".join(gpus)
    return f"{node} GPU {ids}".lstrip() if ids else node


def format_parts(parts: Iterable[Part]) -> str:
    return "; ".join(f"{format_location(part.node, part.gpus)} ({part.role})" for part in parts)


def reason_with_links(judgement: Judgement) -> str:
    """Return the verdict's reason, followed by each rule's link that it does not already hold."""
    links = (rule.link for rule in judgement.rules if rule.link not in judgement.reason)
    return judgement.reason + "".join(f" ({link})" for link in links)


def verdict_details(judgement: Judgement, folder: Path) -> list[Detail]:
    """Return what explains a verdict: source line, wrong rows, notes, rules, and files under `folder`."""
    details = []
    cause, attempt = judgement.cause, judgement.attempt
    if cause and cause.code and cause.message:
        details.append(("at", cause.code))
    details += part_details(cause)
    wrong = [answer for gate in judgement.gates for answer in gate.examples][:_MAX_WRONG_ANSWERS]
    details += [("wrong", _describe_wrong_answer(answer)) for answer in wrong]
    details += [("note", note) for note in (*judgement.notes, *(attempt.notes if attempt else ()))]
    if attempt and _has_several_results(attempt):
        failed = [test for test in attempt.tests if test.causes]
        details += [("test", _describe_test(test)) for test in failed[:_MAX_FAILED_TESTS]]
    shown = " ".join((judgement.reason, *judgement.notes))
    details += [("rule", str(rule)) for rule in judgement.rules if rule.link not in shown]
    details = [(label, text) for label, text in details if text != judgement.reason]
    return details + (file_details(attempt, folder) if attempt else [])


def pytest_details(attempt: Attempt) -> list[Detail]:
    """Return the properties that the attempt's tests recorded, and each result that its verdict hides."""
    has_several = _has_several_results(attempt)
    details = []
    for test in attempt.tests:
        details += [("test", _describe_test(test))] if has_several else []
        details += [("property", f"{name}={value}") for name, value in test.properties]
    return details


def _has_several_results(attempt: Attempt) -> bool:
    return sum(max(len(test.causes), 1) for test in attempt.tests) > 1


def _describe_test(test: PytestResult) -> str:
    why = "; ".join(map(str, test.causes)) or test.reason
    return f"{test.title} {test.outcome}" + (f": {why}" if why else "")


def _describe_wrong_answer(answer: WrongAnswer) -> str:
    return f"row {answer.row} ({answer.prompt!r}): expected {answer.expected!r}, found {answer.answer!r}"


def part_details(cause: Cause | None) -> list[Detail]:
    return [("part", cause.part)] if cause and cause.part else []


def file_details(attempt: Attempt, folder: Path) -> list[Detail]:
    """Return the log and the stacks of each part, beginning with the part that had the cause."""
    line = f":{attempt.cause.line}" if attempt.cause and attempt.cause.line else ""
    log = [("log", f"{folder / attempt.log}{line}")] if attempt.log else []
    others = [part for part in attempt.parts if part.log != attempt.log][:_MAX_OTHER_PARTS]
    files = [("stacks", attempt.stacks)]
    files += [file for part in others for file in (("log", part.log), ("stacks", part.stacks))]
    return log + [(label, str(folder / path)) for label, path in files if path]


def engine_details(attempt: Attempt) -> list[Detail]:
    """Say whose engine an attempt used, if not its own."""
    if not (attempt.follows_other_cells and (use := attempt.shared_engine)):
        return []
    return [
        ("engine", f"shared: turn {use.position} on the one that {use.cell} started in attempt {use.attempt}")
    ]


def leak_details(attempts: Iterable[Attempt]) -> list[Detail]:
    return [("leak", f"{leak.kind}: {leak.detail}") for attempt in attempts for leak in attempt.leaks]


def leak_summary(attempts: Iterable[Attempt]) -> str:
    """List what the attempts left behind. The first process may be only the shell that started the others."""
    leaks = [text for _, text in leak_details(attempts)]
    more = [f"and {len(leaks) - _MAX_LEAKS:,} more"] if len(leaks) > _MAX_LEAKS else []
    return "; ".join(leaks[:_MAX_LEAKS] + more)


def is_web_link(link: str) -> bool:
    """Whether the link is safe as a hyperlink. A run's folder is untrusted, and may hold `javascript:`."""
    return link.startswith(("https://", "http://"))
