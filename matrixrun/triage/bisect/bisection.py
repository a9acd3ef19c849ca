"""Runs the trials that the search asks for, stores each result, and reports the progress."""

import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from matrixrun.core.baseline import GateBaseline
from matrixrun.core.plural import plural
from matrixrun.storage.baseline_file import read_baseline
from matrixrun.triage.bisect import outcomes, search
from matrixrun.triage.bisect.points import Point
from matrixrun.triage.bisect.processes import log_path, run_trials
from matrixrun.triage.bisect.search import Found, Probe, Tally, WrongEnd
from matrixrun.triage.bisect.state import State, Trial, Try, write_state
from matrixrun.triage.bisect.trial import TrialSpec


@dataclass(kw_only=True)
class Bisection:
    """A bisection in its locked folder. Every step follows from `state`, so it can go on after any trial."""

    points: Sequence[Point]
    spec: TrialSpec  # What all the trials share.
    state: State
    folder: Path
    cwd: Path
    slots: int
    log: Callable[[str], None]

    @property
    def sought(self) -> Try | None:
        """The failure of the bad end, once it has failed."""
        return outcomes.sought_failure(self.state.trials, self.points[-1].name)

    def tallies(self) -> list[Tally]:
        trials, sought = defaultdict(list), self.sought
        for trial in self.state.trials:
            trials[trial.at].append(trial)
        return [outcomes.tally(trials[point.name], sought) for point in self.points]

    def use_good_end_as_baseline(self) -> bool:
        """Measure the good end, to judge the gates of all later trials by. Return whether it passed."""
        good = self.points[0]
        if not self.state.trials:
            self.log("The cell has no baseline, so the good end is measured to be one.")
            self._run([Probe(0, 1)])
        first = self.state.trials[0]
        if first.tries[0].problem is not None:
            return False
        suite, _, id = self.spec.cell.partition(":")
        measurements = read_baseline(self.folder / first.folder)[suite][id]
        self.spec = replace(self.spec, baseline=GateBaseline(source=good.title, measurements=measurements))
        return True

    def search(self) -> Found | WrongEnd:
        while isinstance(step := search.next_step(tallies := self.tallies(), self.slots), list):
            self.log(self._describe_step(step, tallies))
            self._run(step)
        return step

    def _run(self, probes: Sequence[Probe]) -> None:
        folders = (self.folder / f"trial-{number}" for number in itertools.count(1))
        unused = (folder for folder in folders if not log_path(folder).exists())
        specs = [
            replace(
                self.spec,
                point=self.points[probe.point],
                tries=probe.tries,
                until_failure=probe.until_failure,
                folder=str(next(unused)),
            )
            for probe in probes
        ]
        run_trials(specs, self.cwd, self._record)

    def _record(self, trial: Trial) -> None:
        self.state.trials.append(trial)
        write_state(self.folder, self.state)
        title = next(point.title for point in self.points if point.name == trial.at)
        sought = self.sought
        outcome, tally = outcomes.outcome_of_trial(trial, sought), outcomes.tally([trial], sought)
        word = "failed" if outcome == "skipped" and not sought and trial.tries[0].signatures else outcome
        counted = tally.bad if outcome == "bad" else tally.good if outcome == "good" else tally.skipped
        count = f", in {counted} of {len(trial.tries)} tries" if len(trial.tries) > 1 else ""
        self.log(f"{word:>9}  {title}  ({trial.folder}{count})")
        others = (each.problem for each in trial.tries if outcomes.outcome_of_try(each, sought) == "skipped")
        if problem := next(others, None):
            self.log(f"{'':11}{problem}")

    def _describe_step(self, probes: Sequence[Probe], tallies: Sequence[Tally]) -> str:
        points = {probe.point for probe in probes}
        last = len(self.points) - 1
        if points <= {0, last} and not any(tally.trials for tally in tallies[1:last]):
            if points == {last} and tallies[last].trials:
                return "Measuring how often the bad end fails."
            ends = {0: "the good end", last: "the bad end"}
            return f"Checking {' and '.join(ends[point] for point in sorted(points))}."
        if all(tallies[point].trials for point in points):
            return f"Confirming {plural(len(points), 'result')}."
        left = [point for point in search.suspects(tallies) if not tallies[point].is_skipped]
        steps = next(count for count in itertools.count(1) if (len(points) + 1) ** count >= len(left))
        return f"{plural(len(left), 'suspect')} left, about {plural(steps, 'step')}. Trying {len(points)}."
