"""Which attempts follow a failure that the compile cache or a warm start may have caused."""

import builders
import pytest
from simulated_cluster import SimulatedCluster, dispatch

MODEL = {"driver": "vllm", "model.id": "org/model", "device": "cuda", "compile_cache": "seeded"}


def run_cell(outcome, **config):
    nodes = [builders.node(gpus=1)]
    cluster = SimulatedCluster(
        nodes,
        lambda request, node: (1, outcome(request) if request.task == "attempt" else {}),
        has_cache=True,
    )
    run = dispatch([builders.cell(set={**MODEL, **config})], nodes, cluster)
    (record,) = run.records.values()
    return [(attempt.warm, attempt.seeded) for attempt in record.attempts], run.judgement(record)


def failure(message="it broke", phase="load", kind="bug"):
    return {"ending": "failed", "phase": phase, "cause": builders.cause(message, kind=kind)}


@pytest.mark.parametrize(
    ("attempts", "starts"),
    [
        (1, [(True, True)]),
        (2, [(True, True), (False, False)]),
        (3, [(True, True), (True, False), (False, False)]),
        (9, [(True, True), (True, False), (False, False)]),
    ],
)
def test_the_cache_and_then_the_warm_start_are_ruled_out_within_retry_attempts(attempts, starts):
    assert run_cell(lambda request: failure(), **{"retry.attempts": attempts})[0] == starts


@pytest.mark.parametrize(("kind", "count"), [("bug", 1), ("compile", 2)])
def test_a_failure_after_loading_is_retried_only_if_it_is_the_compilers(kind, count):
    assert len(run_cell(lambda request: failure(phase="run", kind=kind))[0]) == count


def test_a_failure_that_changes_without_the_cache_shows_both_causes():
    causes = {"seeded": "stale kernel", "rebuild": "no compiler"}
    _, judgement = run_cell(lambda request: failure(causes[request.compile_cache]))
    assert judgement.red and "no compiler" in judgement.reason
    (note,) = judgement.notes
    assert "empty compile cache" in note and "stale kernel" in note


def test_on_a_shared_gpu_one_cell_of_each_config_starts_in_the_first_wave():
    shared = {**MODEL, "resources.gpu_memory": 20 * 2**30, "retry.attempts": 1}
    cells = [
        builders.cell({"engine.enforce_eager": e, "engine.seed": n}, set=shared)
        for e in (False, True)
        for n in range(4)
    ]
    nodes = [builders.node(gpus=1)]
    cluster = SimulatedCluster(
        nodes, lambda request, node: (1, failure(phase="run") if request.task == "attempt" else {})
    )
    dispatch(cells, nodes, cluster)
    started = [
        request.config["engine"]["enforce_eager"] for request in cluster.requests if request.task == "attempt"
    ]
    assert started[:3] == [False, True, False]
