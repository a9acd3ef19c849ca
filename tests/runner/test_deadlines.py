"""Every attempt ends and every requeue is bounded, whatever a node sends or fails to send."""

import builders
import pytest
from simulated_cluster import SimulatedCluster, dispatch

from matrixrun.cluster.interface import GpusLeased, NodeJoined, NodeLost
from matrixrun.core.attempt import Attempt
from matrixrun.runner.interruptions import EndedAttempts

NODE = builders.node(gpus=1)
NEVER = 1e9


def simulate(outcome, **settings):
    """Run one cell, and return its attempts. `outcome(request, cluster)` decides each task."""
    cluster = SimulatedCluster([NODE], lambda request, node: outcome(request, cluster))
    cell = builders.cell({"vars.n": 1}, set={"timeout.total": 10, "retry.attempts": 2})
    return dispatch([cell], [NODE], cluster, **settings).records[cell.key].attempts


def silent_attempt(request, cluster):
    return (NEVER if request.task == "attempt" else 1), {}


def test_an_attempt_that_is_never_answered_is_an_error():
    (attempt,) = simulate(silent_attempt)
    assert (attempt.ending, attempt.cause.type) == ("error", "ResultTimeout")


def test_the_budget_ends_a_run_whose_node_does_not_stop():
    (attempt,) = simulate(silent_attempt, budget=5)
    assert attempt.ending == "interrupted" and attempt.seconds < 70


@pytest.mark.parametrize("task", ["attempt", "environment"])
def test_an_interruption_that_the_runner_did_not_ask_for_spends_a_retry(task):
    attempts = simulate(
        lambda request, cluster: (1, {"ending": "interrupted"} if request.task == task else {})
    )
    assert [(attempt.ending, attempt.cause.type) for attempt in attempts] == [("error", "SupervisorLost")] * 2


def test_a_prefetch_that_kills_its_node_is_not_started_without_end():
    def kills_node(request, cluster):
        for event in (NodeLost(NODE.name, "it died"), NodeJoined(NODE), GpusLeased(NODE)):
            cluster.later(1, event)
        return NEVER, {}

    assert [attempt.cause.type for attempt in simulate(kills_node)] == ["NodeLost"] * 2


@pytest.mark.parametrize(
    ("type", "stop", "ending"),
    [
        ("NodeLost", "terminated", "interrupted"),
        ("SIGTERM", "terminated", "interrupted"),
        ("EngineDeadError", "terminated", "interrupted"),
        ("EngineDeadError", "budget", "failed"),
        ("SIGTERM", None, "failed"),
    ],
)
def test_a_failure_just_before_the_runners_own_signal_does_not_count(type, stop, ending):
    ended = EndedAttempts()
    attempt = Attempt(number=1, start=0, end=1, ending="failed", cause=builders.cause("", type=type))
    ended.add(builders.cell({}), attempt, now=1)
    if type != "EngineDeadError":
        assert ended.take(1.5, None) == []
    assert [attempt.ending for _, attempt in ended.take(3, stop)] == [ending]
