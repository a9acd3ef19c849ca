"""What is refused of `workload.lm_eval`, and how the harness's files are read."""

import json

import pytest

from matrixrun.cell import score_file
from matrixrun.cell.drivers.openai.harness_results import record
from matrixrun.cell.mistakes import WorkloadError
from matrixrun.core.errors import ConfigError
from matrixrun.runner.request import RunRequest


@pytest.fixture
def folder(tmp_path):
    figures = {
        "alias": "sums",
        "exact_match,strict": 0.5,
        "exact_match_stderr,strict": 0.1,
        "bleu,none": 31.0,
    }
    results = {"results": {"sums": figures}, "configs": {"sums": {}}}
    (tmp_path / "results_2025-01-01T00-00-00.json").write_text(json.dumps(results))
    samples = [
        {
            **dict.fromkeys(("doc_hash", "prompt_hash", "target_hash", "target"), str(row)),
            "doc_id": row,
            "arguments": {"gen_args_0": {"arg_0": "question"}},
            "filtered_resps": ["answer"],
            "filter": filter,
            "metrics": ["bleu", "exact_match"],
            "bleu": ["reference", "answer"],
            "exact_match": float(row == 0 or filter == "loose"),
        }
        for filter in ("strict", "loose")
        for row in (1, 0)
    ]
    (tmp_path / "samples_sums_2025-01-01T00-00-00.jsonl").write_text("\n".join(map(json.dumps, samples)))
    return tmp_path


def test_a_row_counts_once_under_the_first_filter_or_the_chosen_one(folder):
    metrics = record(folder, folder, None, None)
    first = score_file.read_scores(folder)
    assert metrics == {"accuracy": 0.5, "sums_exact_match_strict": 0.5, "sums_bleu": 31.0}
    assert first.results() == [True, False]
    assert record(folder, folder, None, "loose")["accuracy"] == 1
    assert "another scorer" in score_file.read_scores(folder).differs_from(first)


@pytest.mark.parametrize(
    ("metric", "filter", "words"), [("bleu", None, "sums has exact_match"), (None, "lose", "strict, loose")]
)
def test_a_metric_or_filter_that_cannot_score_the_rows_is_an_error(folder, metric, filter, words):
    with pytest.raises(WorkloadError, match=words):
        record(folder, folder, metric, filter)


def test_no_results_are_no_pass(tmp_path):
    with pytest.raises(WorkloadError, match="scored no row"):
        record(tmp_path, tmp_path, None, None)


@pytest.mark.parametrize(
    ("override", "words"),
    [
        ("driver=vllm", "vllm would ignore it"),
        ("workload.lm_eval.tasks=null", "needs tasks"),
        ("workload.lm_eval.num_fewshots=1", "unknown key 'num_fewshots'"),
        ("workload.lm_eval.model_args.base_url=x", "the cell sets it"),
        ("workload.rows=3", "workload.rows: it has no effect"),
        ("workload.checks.contains=a", "workload.checks.contains: it has no effect"),
        ("workload.task=embed", "generate or chat"),
    ],
)
def test_what_the_harness_would_not_use_is_refused(tmp_path, override, words):
    cell = ["driver=vllm_serve", "model=smollm", "workload.lm_eval.tasks=a", "workload.lm_eval.limit=1"]
    with pytest.raises(ConfigError, match=words):
        RunRequest(overrides=[*cell, override], cwd=tmp_path).matrix("cpu")
