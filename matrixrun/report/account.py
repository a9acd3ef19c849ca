"""What the reports say about a run and its cells, in the same words everywhere."""

import typing
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from matrixrun.core.attempt import Attempt
from matrixrun.judge.run import CellRecord, Run
from matrixrun.judge.verdict import Judgement, Verdict

Judged = list[tuple[CellRecord, Judgement]]
Detail = tuple[str, str]


def judge_all(run: Run) -> Judged:
    return [(record, run.judgement(record)) for record in run.records.values()]


def count_verdicts(run: Run, judged: Judged) -> dict[Verdict, int]:
    """Every verdict is a key. Cells that a killed run never got to record count as not run."""
    counts = Counter(judgement.verdict for _, judgement in judged)
    counts["not_run"] += max(run.started.cells - len(judged), 0)
    return {verdict: counts[verdict] for verdict in typing.get_args(Verdict)}


def seconds_of(record: CellRecord) -> float:
    return sum(max(attempt.seconds, 0.0) for attempt in record.attempts)


def place(node: str, gpus: Iterable[str]) -> str:
    ids = ",".join(gpus)
    return " ".join(filter(None, (node, ids and f"GPU {ids}")))


def evidence(judgement: Judgement, folder: Path) -> list[Detail]:
    """What explains a verdict, and where to look next, each with a label. Paths start with `folder`."""
    details = []
    cause, attempt = judgement.cause, judgement.attempt
    if cause and cause.code and cause.message:
        details.append(("at", cause.code))
    details += [("note", note) for note in (*judgement.notes, *(attempt.notes if attempt else ()))]
    said = " ".join((judgement.reason, *judgement.notes))
    details += [("rule", str(rule)) for rule in judgement.rules if rule.link not in said]
    details = [(label, text) for label, text in details if text != judgement.reason]
    return details + (files_of(attempt, folder) if attempt else [])


def files_of(attempt: Attempt, folder: Path) -> list[Detail]:
    line = f":{attempt.cause.line}" if attempt.cause and attempt.cause.line else ""
    log = [("log", f"{folder / attempt.log}{line}")] if attempt.log else []
    return log + ([("stacks", str(folder / attempt.stacks))] if attempt.stacks else [])


def leaks_of(attempts: Iterable[Attempt]) -> list[Detail]:
    return [("leak", f"{leak.kind}: {leak.detail}") for attempt in attempts for leak in attempt.leaks]


def is_web_link(link: str) -> bool:
    """A run's folder may come from anyone, so only these become links: `javascript:` is a URL too."""
    return link.startswith(("https://", "http://"))
