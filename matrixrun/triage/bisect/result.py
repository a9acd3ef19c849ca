"""The result of a bisection, as text and as JSON."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from matrixrun.core.errors import ExitCode
from matrixrun.core.plural import plural
from matrixrun.report.terminal.lines import relative_to_cwd
from matrixrun.triage.bisect import outcomes, repository
from matrixrun.triage.bisect.bisection import Bisection
from matrixrun.triage.bisect.points import Point
from matrixrun.triage.bisect.processes import log_path
from matrixrun.triage.bisect.search import Found, WrongEnd

FORMAT = 1
_MAX_CANDIDATES = 30


@dataclass(frozen=True)
class BisectResult:
    """A bisection that has ended. `root` is its repository, if it searched commits."""

    bisection: Bisection
    ending: Found | WrongEnd
    root: Path | None

    @property
    def candidates(self) -> list[Point]:
        indexes = self.ending.candidates if isinstance(self.ending, Found) else ()
        return [self.bisection.points[index] for index in indexes]

    @property
    def exit_code(self) -> ExitCode:
        return ExitCode.OK if len(self.candidates) == 1 else ExitCode.RED

    def to_json(self) -> dict[str, Any]:
        bisection, sought = self.bisection, self.bisection.sought
        answer = self.candidates[0] if len(self.candidates) == 1 else None
        return {
            "format": FORMAT,
            "first_bad": answer and (answer.commit or answer.packages.get(answer.package or "", answer.name)),
            "package": answer and answer.package,
            "candidates": [point.name for point in self.candidates],
            "cause": sought and sought.problem,
            "summary": self.to_text(),
            "folder": str(bisection.folder),
            "trials": [
                {
                    "at": trial.at,
                    "outcome": outcomes.outcome_of_trial(trial, sought),
                    "folder": trial.folder,
                    "tries": [outcomes.outcome_of_try(each, sought) for each in trial.tries],
                }
                for trial in bisection.state.trials
            ],
        }

    def to_text(self) -> str:
        if isinstance(self.ending, Found):
            return "\n".join(self._found_lines(self.ending))
        return "\n".join(self._wrong_end_lines(self.ending.point))

    def _found_lines(self, found: Found) -> Iterator[str]:
        bisection, candidates = self.bisection, self.candidates
        noun = "commit" if self.root else "release"
        if len(candidates) == 1:
            yield f"The first bad {noun} is {candidates[0].title}"
        else:
            yield f"The first bad {noun} is one of these {len(candidates):,}. Only the last could be tested."
            yield from (f"  {point.title}" for point in candidates[-_MAX_CANDIDATES:])
            if len(candidates) > _MAX_CANDIDATES:
                yield f"  and {len(candidates) - _MAX_CANDIDATES:,} before them, which --json lists"
        tallies, sought = bisection.tallies(), bisection.sought
        assert sought
        parent, last = found.candidates[0] - 1, found.candidates[-1]
        yield f"  cause   {sought.problem}"
        yield f"  log     {self._log(last)}"
        times = plural(tallies[parent].good, "time")
        yield f"  good    {bisection.points[parent].title}, which passed {times}"
        if passes := sum(tally.good for tally in tallies[last:]):
            failures = sum(tally.bad for tally in tallies[last:])
            rate = f"it failed in {failures} of {failures + passes} tries from there on"
            yield f"  flaky   {rate}, which makes the answer {min(found.confidence, 0.99):.0%} likely"
        commit = candidates[-1].commit
        if self.root and commit and len(parents := repository.parents_of(self.root, commit)) > 1:
            good = bisection.points[parent].name
            merged = next(other for other in reversed(parents) if other != good)
            yield f"It is a merge. To search its branch, use --good {good[:12]} --bad {merged[:12]}"

    def _wrong_end_lines(self, end: int) -> Iterator[str]:
        bisection, sought = self.bisection, self.bisection.sought
        point, tally = bisection.points[end], bisection.tallies()[end]
        subject = f"The {'bad' if end else 'good'} end, {point.title},"
        tries = [each for trial in bisection.state.trials if trial.at == point.name for each in trial.tries]
        if tally.is_skipped:
            problem = next(each.problem for each in reversed(tries) if each.problem)
            yield f"{subject} could not be tested: {problem}"
        elif not end:
            assert sought
            yield f"{subject} fails as the bad end does: {sought.problem}"
        else:
            found = f"failed in only {tally.bad} of" if tally.bad else "did not fail in"
            yield f"{subject} {found} {len(tries)} tries. For a rare failure, add repeat=10."
        yield f"  log     {self._log(end)}"

    def _log(self, index: int) -> Path:
        """Return the log of a point's latest trial, or of its latest bad one."""
        bisection, sought = self.bisection, self.bisection.sought
        trials = [trial for trial in bisection.state.trials if trial.at == bisection.points[index].name]
        trial = max(reversed(trials), key=lambda trial: outcomes.outcome_of_trial(trial, sought) == "bad")
        return relative_to_cwd(log_path(bisection.folder / trial.folder))
