"""Decides whether a try is good, bad or skipped. Only the cause of the bad end is bad."""

import dataclasses
import re
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Literal

from matrixrun.core.cause import Cause
from matrixrun.core.pytest_result import SEVERAL_FAILURES, PytestResult
from matrixrun.diagnose.signature import signature
from matrixrun.report.text import shorten
from matrixrun.results.verdict import Judgement
from matrixrun.triage.bisect.search import Tally
from matrixrun.triage.bisect.state import Trial, Try

Outcome = Literal["good", "bad", "skipped"]
_MAX_PROBLEM = 300
_SITE_PACKAGES = re.compile(r"(?<![\w.-])/[^\s'\"()]*/(?:site|dist)-packages/")


def read_try(judgement: Judgement, restore_paths: Callable[[str], str]) -> Try:
    """Describe a finished cell. `restore_paths` removes the checkout's own path from a text."""
    if judgement.verdict in ("passed", "xpassed"):
        return Try()
    cause = judgement.cause
    problem = shorten(" ".join(restore_paths(str(cause or judgement.reason)).split()), _MAX_PROBLEM)
    if cause is None or (judgement.verdict == "error" and not _is_due_to_code(cause)):
        return Try(problem=problem or judgement.verdict)
    if cause.kind == "regression" and judgement.gates:
        broken = (gate.metric for gate in judgement.gates if gate.state == "failed")
        return Try(problem=problem, signatures=tuple(f"{cause.type}: {metric}" for metric in broken))
    signatures = (
        test + _signature(dataclasses.replace(each, message=restore_paths(each.message)))
        for test, each in _causes_by_test(cause, judgement.attempt.tests if judgement.attempt else ())
    )
    return Try(problem=problem, signatures=tuple(signatures))


def _causes_by_test(cause: Cause, tests: Sequence[PytestResult]) -> list[tuple[str, Cause]]:
    """Return each failure of a pytest cell with its test's name, or else the cause with no name."""
    failures = []
    for test in tests:
        # The folder of a test differs from one checkout to the next.
        path, colons, rest = test.title.partition("::")
        if test.outcome == "failed":
            failures += [(f"{Path(path).name}{colons}{rest}: ", each) for each in test.causes]
    is_from_tests = cause.type == SEVERAL_FAILURES or any(each.type == cause.type for _, each in failures)
    return failures if failures and is_from_tests else [("", cause)]


def _is_due_to_code(cause: Cause) -> bool:
    """Whether an `error` is a failure to search for, as when the engine no longer takes an argument."""
    return cause.kind not in ("network", "resources", "access") and cause.type != "BuildFailed"


def _signature(cause: Cause) -> str:
    # These messages quote the model's answers, which one fault may change at every point.
    if cause.type == "CheckFailed":
        return f"{cause.type}: {cause.message.partition(':')[0]}"
    if cause.type == "Mismatch":
        return cause.type
    # Each point has an environment of its own.
    return signature(dataclasses.replace(cause, message=_SITE_PACKAGES.sub("", cause.message)))


def sought_failure(trials: Iterable[Trial], bad_end: str) -> Try | None:
    """Return a try with the commonest cause of the first trial that failed at the bad end."""
    for trial in trials:
        failed = [each for each in trial.tries if each.signatures]
        if trial.at == bad_end and failed:
            commonest, _ = Counter(each.signatures[0] for each in failed).most_common(1)[0]
            example = next(each for each in failed if each.signatures[0] == commonest)
            return dataclasses.replace(example, signatures=(commonest,))
    return None


def outcome_of_try(each: Try, sought: Try | None) -> Outcome:
    if each.problem is None:
        return "good"
    return "bad" if sought and sought.signatures[0] in each.signatures else "skipped"


def tally(trials: Sequence[Trial], sought: Try | None) -> Tally:
    counts = Counter(outcome_of_try(each, sought) for trial in trials for each in trial.tries)
    return Tally(counts["good"], counts["bad"], counts["skipped"], len(trials))


def outcome_of_trial(trial: Trial, sought: Try | None) -> Outcome:
    counts = tally([trial], sought)
    return "bad" if counts.bad else "skipped" if counts.is_skipped else "good"
