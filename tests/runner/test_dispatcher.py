"""Tests of the dispatcher on a simulated cluster, for cases that need many cells or exact timing."""

import builders
import pytest
from simulated_cluster import SimulatedCluster, dispatch

from matrixrun.cluster.interface import NodeLost
from matrixrun.core import events

PORT = builders.cause("Address already in use", type="OSError", kind="port")
MODEL = {"driver": "vllm", "model.id": "org/model", "resources.gpus": 1}


def cells(count=1, **keys):
    return [builders.cell({"vars.n": n}, set={"resources.gpus": 1, **keys}) for n in range(count)]


def fails(cause=PORT, seconds=1, **fields):
    return seconds, {"ending": "failed", "cause": cause, **fields}


def simulate(planned, outcome, nodes=None, prefetch_outcome=lambda request, node: (1, {}), **options):
    nodes = nodes or [builders.node(gpus=2)]
    cluster = SimulatedCluster(
        nodes,
        lambda request, node: (outcome if request.task == "attempt" else prefetch_outcome)(request, node),
    )
    return dispatch(planned, nodes, cluster, **options), cluster


def verdicts(run):
    return [run.judgement(record).verdict for record in run.records.values()]


def attempts(run):
    return [record.attempts for record in run.records.values()]


def test_backoff_doubles():
    run, _ = simulate(cells(**{"retry.attempts": 4, "retry.backoff": 8}), lambda request, node: fails())
    (tries,) = attempts(run)
    waits = [later.start - earlier.end for earlier, later in zip(tries, tries[1:], strict=False)]  # noqa: RUF007
    assert [wait // 4 * 4 for wait in waits] == [8, 16, 32]


@pytest.mark.parametrize(
    ("type", "message", "kind", "count"),
    [
        ("HfHubHTTPError", "429 Too Many Requests", "network", 3),
        ("DistBackendError", "Watchdog caught collective operation timeout", "distributed", 3),
        ("DistBackendError", "NCCL error: invalid usage", "distributed", 1),
        ("ValueError", "max_model_len is too large", "config", 1),
    ],
)
def test_only_transient_failures_are_retried(type, message, kind, count):
    run, _ = simulate(cells(), lambda request, node: fails(builders.cause(message, type=type, kind=kind)))
    assert len(attempts(run)[0]) == count


def test_retries_stop_when_most_of_the_run_fails_the_same_way():
    reasons = []

    def listener(event):
        reasons.extend([event.reason] if isinstance(event, events.RetryDecided) else [])

    run, _ = simulate(cells(100, **{"retry.backoff": 0}), lambda request, node: fails(), listener=listener)
    assert set(verdicts(run)) == {"failed"}
    assert sum(map(len, attempts(run))) < 120 and "most of the run fails this way" in reasons[-1]


def test_retries_continue_while_they_succeed():
    run, _ = simulate(cells(100), lambda request, node: fails() if request.number == 1 else (1, {}))
    assert set(verdicts(run)) == {"flaky"}


def test_repeat_adds_attempts_and_one_failure_is_not_forgotten():
    assertion = builders.cause(type="AssertionError", kind="assertion")
    run, _ = simulate(
        cells(), lambda request, node: fails(assertion) if request.number == 2 else (1, {}), repeat=4
    )
    assert [attempt.round for attempt in attempts(run)[0]] == [1, 2, 3, 4]
    assert verdicts(run) == ["failed"]


@pytest.mark.parametrize(("phase", "warm"), [("load", [True, False]), ("run", [True])])
def test_only_a_warm_engine_that_fails_to_start_gets_one_cold_attempt(phase, warm):
    run, _ = simulate(cells(**MODEL), lambda request, node: fails(builders.cause(), phase=phase))
    assert ([attempt.warm for attempt in attempts(run)[0]], verdicts(run)) == (warm, ["failed"])


def test_a_lost_nodes_late_result_is_ignored():
    nodes = [builders.node("slow", gpus=1), builders.node("other", gpus=1)]

    def outcome(request, node):
        if request.task != "attempt":
            return (1 if node == "slow" else 2), {}
        return (10, {}) if node == "slow" else fails(builders.cause(), seconds=20)

    cluster = SimulatedCluster(nodes, outcome)
    cluster.later(5, NodeLost("slow", "it left the cluster"))
    run = dispatch(cells(), nodes, cluster)
    assert [(attempt.node, attempt.ending) for attempt in attempts(run)[0]] == [
        ("slow", "error"),
        ("other", "failed"),
    ]


def test_a_model_is_fetched_once_ahead_and_an_outage_is_an_error():
    outage = builders.cause("503 Service Unavailable", type="HfHubHTTPError", kind="network")

    def prefetch_outcome(request, node):
        return fails(outage) if request.task == "download" else (1, {})

    run, cluster = simulate(
        cells(5, **MODEL, **{"retry.attempts": 1}), None, prefetch_outcome=prefetch_outcome
    )
    assert verdicts(run) == ["error"] * 5
    assert [(request.task, request.gpus) for request in cluster.requests] == [
        ("environment", ()),
        ("download", ()),
    ]


def test_displacements_are_limited():
    oom = builders.cause("CUDA out of memory", kind="oom")
    run, _ = simulate(cells(), lambda request, node: fails(oom, foreign_fraction=0.9))
    assert [attempt.ending for attempt in attempts(run)[0]] == ["displaced"] * 3 + ["failed"]
