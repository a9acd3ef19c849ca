"""Runs that the release left unfinished can be resumed, and an audit writes what the release's did."""

import json

import pytest

pytestmark = pytest.mark.ray


def resume(project, folder):
    outcome = project.run("resume", folder)
    outcome.folder = folder
    return outcome


def test_a_run_that_was_cut_short_resumes_from_its_stored_configs(project, samples):
    (project.path / "suites/cut_short.yaml").unlink()
    project.env["SERVICE_TOKEN"] = "not-a-real-token"
    outcome = resume(project, samples / "cut_short")
    resumed = ("command", "secret", "model,engine.seed=1", "model,engine.seed=2")
    assert outcome.verdicts == {"first": "failed", **dict.fromkeys(resumed, "passed")}, outcome.output
    assert [len(cell["attempts"]) for cell in outcome.cells.values()] == [1] * 5
    assert (outcome.code, outcome.results["cut_short"]) == (1, None)
    assert '"CellCompared"' in (outcome.folder / "events.jsonl").read_text()


@pytest.mark.engine
def test_a_stored_vllm_cell_resumes(project, samples):
    project.env["VLLM_CPU_KVCACHE_SPACE"] = (
        "1"  # The stored cell sets no limit, so vLLM would want all memory.
    )
    outcome = resume(project, samples / "cut_short_vllm")
    assert outcome.verdicts == {"first": "failed", "vllm": "passed"}, outcome.output


def test_an_audit_has_the_same_fields_and_cell_ids(project, samples, assert_contains):
    outcome = project.run("audit", "suite=audited", "device=cpu")
    trials = json.loads((outcome.folder / "trials/results.json").read_text())
    ids = sorted(cell["id"] for cell in trials["cells"])
    assert ids == json.loads((samples / "audit_cell_ids.json").read_text())
    found, expected = (
        json.loads((folder / "audit.json").read_text()) for folder in (outcome.folder, samples)
    )
    assert_contains(found, expected, ignored=("summary", "with", "without"))
