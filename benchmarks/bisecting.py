"""Measures `matrixrun bisect`: by simulation, on planted faults, and on real releases under vLLM."""

import json
import subprocess
import sys
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from statistics import mean

from measuring import MATRIXRUN, Row
from planted_history import FAILS, FAILS_HALF_OF_THE_TIME, plant_fault
from simulated_bisection import simulate_many

from matrixrun.triage.bisect.search import Found

_MAX_WRONG = 0.05
_COMMITS, _FIRST_BAD = 100, 63
# The installed Transformers must be one that refuses tokenizers 1.0, as 5.19 does.
_TOKENIZERS = {"good": "0.23.1", "bad": "1.0.1", "first_bad": "1.0.0"}
_VLLM_SUITE = """
defaults: [_cpu, _self_]
set: {model: distilgpt2, workload: generate, workload.rows: 2, workload.sampling.max_tokens: 4}
"""


def measure_search(quick: bool) -> Iterator[Row]:
    count = 200 if quick else 2000
    for rate, slots in ((1.0, 1), (1.0, 7), (0.9, 1), (0.5, 1), (0.2, 1)):
        results = list(simulate_many(count, slots, _COMMITS + 1, rate=rate))
        answered = [(history, result) for history, result in results if isinstance(result.ending, Found)]
        wrong = mean(result.is_wrong(history) for history, result in answered)
        several = mean(len(result.ending.candidates) > 1 for _, result in answered)
        yield Row(
            work=f"{count:,} simulated searches, a failure rate of {rate:.0%}, {slots} at once",
            against="The planted commit",
            target=f"under {_MAX_WRONG:.0%} wrong",
            found=f"{wrong:.1%}",
            met=wrong < _MAX_WRONG,
            detail=f"{mean(len(result.steps) for _, result in answered):.1f} steps,"
            f" {mean(result.tries for _, result in answered):.0f} tries;"
            f" {several:.1%} had several candidates,"
            f" and {1 - len(answered) / count:.1%} gave up at the bad end",
        )


def measure_planted(quick: bool) -> Iterator[Row]:
    faults = {
        "with commits 45 to 59 broken": (FAILS, range(45, 60), ["--jobs=2"]),
        "that strikes half of the time": (FAILS_HALF_OF_THE_TIME, range(0), []),
    }
    for name, (fault, broken, flags) in faults.items():
        with tempfile.TemporaryDirectory() as temp:
            folder = Path(temp, "project")
            commits = plant_fault(folder, _COMMITS + 1, _FIRST_BAD, broken, fault)
            found = _bisect(folder, "--good", commits[0], "--bad", commits[-1], *flags)
        answer = found["first_bad"] and f"commit {commits.index(found['first_bad'])}"
        yield _row(f"A fault among {_COMMITS} commits, {name}", f"commit {_FIRST_BAD}", answer, found)


def measure_releases(quick: bool) -> Iterator[Row]:
    good, bad, first_bad = _TOKENIZERS.values()
    with tempfile.TemporaryDirectory() as temp:
        Path(temp, "suites").mkdir()
        Path(temp, "suites/s.yaml").write_text(_VLLM_SUITE)
        found = _bisect(Path(temp), "--package", "tokenizers", "--good", good, "--bad", bad)
    yield _row(f"tokenizers {good} to {bad}, under vLLM", first_bad, found["first_bad"], found)


def _bisect(folder: Path, *arguments: str) -> dict:
    command = [*MATRIXRUN, "bisect", "suite=s", *arguments, "--json"]
    done = subprocess.run(command, cwd=folder, stdout=subprocess.PIPE, text=True, check=False)
    if not done.stdout:
        raise RuntimeError(f"{' '.join(command)} exited with {done.returncode}")
    found = json.loads(done.stdout)
    print(found["summary"], file=sys.stderr)
    return found


def _row(work: str, expected: str, answer: str | None, found: dict) -> Row:
    tries = Counter(outcome for trial in found["trials"] for outcome in trial["tries"])
    counts = ", ".join(f"{tries[outcome]} {outcome}" for outcome in ("good", "bad", "skipped"))
    return Row(
        work=work,
        against="The known answer",
        target=expected,
        found=answer or "no single answer",
        met=answer == expected,
        detail=f"{len(found['trials'])} trials, whose tries were {counts}",
    )
