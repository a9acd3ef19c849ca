"""Reads what lm-evaluation-harness wrote, and stores its rows as the attempt's scores."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from matrixrun.cell import score_file
from matrixrun.cell.driver import Metrics
from matrixrun.cell.drivers.openai.command import flag_value
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.cell.score_file import ScoredRow
from matrixrun.core.cell import digest

Sample = Mapping[str, Any]  # One line of a samples file: a row's result under one filter.


def record(folder: Path, out: Path, metric: str | None, filter: str | None) -> Metrics:
    """Score each row by this metric and filter, or else by its task's first. Return the cell's metrics."""
    files = sorted(folder.rglob("results_*.json"))
    results = json.loads(files[-1].read_bytes()) if files else {}
    scored: list[ScoredRow] = []
    scorers, hashes, samplings = [], [], {}
    for task, settings in sorted(results.get("configs", {}).items()):
        path = files[-1].with_name(f"samples_{task}_{files[-1].stem.removeprefix('results_')}.jsonl")
        with path.open("rb") as file:
            samples, chosen = _choose(task, [json.loads(line) for line in file], metric, filter)
        scorers.append(f"{chosen},{samples[0]['filter']}")
        samplings[task] = settings.get("generation_kwargs")
        for sample in sorted(samples, key=lambda sample: sample["doc_id"]):
            hashes.append((task, sample["doc_hash"], sample["prompt_hash"], sample["target_hash"]))
            scored.append(_to_row(len(scored) + 1, sample, chosen))
    if not scored:
        raise WorkloadError("workload.lm_eval.tasks", "the harness scored no row")
    scorer = "lm_eval:" + " ".join(sorted(set(scorers)))
    accuracy = score_file.write(out, scored, rows=digest(hashes), scorer=scorer, sampling=digest(samplings))
    return {**dict(_figures(results["results"])), "accuracy": accuracy}


def _choose(
    task: str, samples: Sequence[Sample], metric: str | None, filter: str | None
) -> tuple[list[Sample], str]:
    """Return the samples of one filter, and the metric that scores them."""
    if not (filters := list(dict.fromkeys(sample["filter"] for sample in samples))):
        raise WorkloadError("workload.lm_eval.tasks", f"{task} has no rows")
    if filter is not None and filter not in filters:
        raise WorkloadError("workload.lm_eval.filter", f"{task} has the filters {', '.join(filters)}")
    kept = [sample for sample in samples if sample["filter"] == (filter or filters[0])]
    # A row of another metric, such as BLEU or perplexity, is not right or wrong.
    usable = [name for name in kept[0]["metrics"] if all(_is_share(sample.get(name)) for sample in kept)]
    if not usable or (metric is not None and metric not in usable):
        problem = f"a row's score must be from 0 to 1, and of such metrics {task} has"
        raise WorkloadError("workload.lm_eval.metric", f"{problem} {', '.join(usable) or 'none'}")
    return kept, metric or usable[0]


def _is_share(value: Any) -> bool:
    return isinstance(value, int | float) and 0 <= value <= 1


def _to_row(number: int, sample: Sample, metric: str) -> ScoredRow:
    answers = sample["filtered_resps"]
    return ScoredRow(
        row=number,
        prompt=flag_value(sample["arguments"]["gen_args_0"]["arg_0"]),
        expected=flag_value(sample["target"]),
        answer=flag_value(answers[0] if len(answers) == 1 else answers),
        share=float(sample[metric]),
    )


def _figures(results: Mapping[str, Mapping[str, Any]]) -> Iterator[tuple[str, float]]:
    """Yield the harness's own figures. It names each `METRIC,FILTER`, and a gate's key holds one word."""
    for task, figures in results.items():
        for name, value in figures.items():
            if "," in name and "_stderr," not in name and isinstance(value, int | float):
                yield re.sub(r"\W+", "_", f"{task}_{name.removesuffix(',none')}"), value
