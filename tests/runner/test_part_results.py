"""The dispatcher's orders to the parts of an attempt, and its choice among their faults."""

import pytest

from matrixrun.cell.parts import PartAddress
from matrixrun.core.cause import Cause
from matrixrun.core.parts import Part
from matrixrun.node.messages import TaskRequest, TaskResult
from matrixrun.node.part_messages import EndPart, PartReady, PartSilence, PartSpec, StartPart
from matrixrun.runner.part_results import combine_results
from matrixrun.runner.parts import RunningPart, RunningParts


def make_parts(*companions):
    parts = [
        RunningPart(
            Part(role=f"r{n}", node=f"n{n}"),
            TaskRequest(id=n, task="attempt", config={}, path_prefix=f"p{n}", part=PartSpec(companion=flag)),
        )
        for n, flag in enumerate(companions or (False, False))
    ]
    return RunningParts(parts, parts[0], sent_at=100.0)


def result(id, ending="passed", at=110.0, type=None, kind="bug", **fields):
    cause = type and Cause(type=type, message="m", kind=kind)
    return TaskResult(id=id, start=100, end=130, ending=ending, cause=cause, decided_at=at, **fields)


def outcome(parts, *results):
    for one in results:
        parts.on_result(one)
    combined = combine_results(parts)
    return combined.ending, combined.cause and (combined.cause.type, combined.cause.part)


def ready(id, time=100.5):
    return PartReady(id, PartAddress(port=id), time)


def test_no_part_starts_until_all_are_ready():
    parts = make_parts()

    assert parts.on_ready(ready(1), 101) == []
    orders = parts.on_ready(ready(0), 101)
    assert [(node, type(order), [a.port for a in order.addresses]) for node, order in orders] == [
        ("n0", StartPart, [0, 1]),
        ("n1", StartPart, [0, 1]),
    ]


def test_no_part_starts_after_one_has_failed():
    parts = make_parts()
    parts.on_ready(ready(0), 101)

    assert parts.on_result(result(0, "error", type="NodeLost")) == [("n1", EndPart(1, "failure"))]
    assert parts.on_ready(ready(1), 101) == []


def test_silence_ends_the_attempt_only_when_all_running_parts_are_silent():
    parts = make_parts(False, False, False)

    assert parts.on_silence(PartSilence(0, True)) + parts.on_silence(PartSilence(1, True)) == []
    assert parts.on_result(result(2)) == [("n0", EndPart(0, "silence")), ("n1", EndPart(1, "silence"))]


def test_a_node_that_does_not_answer_ends_the_others_after_the_grace():
    parts = make_parts()

    assert parts.on_unresponsive("n1", 14) + parts.on_unresponsive("other", 60) == []
    assert ("n0", EndPart(0, "failure")) in parts.on_unresponsive("n1", 16)
    assert outcome(parts, result(0, "interrupted", None), result(1, "interrupted", None)) == (
        "error",
        ("NodeLost", "r1 on n1"),
    )


@pytest.mark.parametrize(
    ("first", "second", "blamed"),
    [
        (result(0, "failed", 112, "A"), result(1, "failed", 111, "B"), ("failed", ("B", "r1 on n1"))),
        (
            result(0, "failed", 110, "Reset", cause_class="symptom"),
            result(1, "failed", 111, "B"),
            ("failed", ("B", "r1 on n1")),
        ),
        (
            result(0, "failed", 110, "Reset", cause_class="symptom"),
            result(1, "interrupted", 111, "Logged"),
            ("failed", ("Logged", "r1 on n1")),
        ),
        (
            result(0, "failed", 112, "A"),
            result(1, "interrupted", 111, "Handled"),
            ("failed", ("A", "r0 on n0")),
        ),
        (
            result(0, "failed", 110, "A"),
            result(1, "error", 115, "NodeLost"),
            ("error", ("NodeLost", "r1 on n1")),
        ),
        (result(0, "interrupted", 111), result(1, "failed", 110, "A"), ("interrupted", None)),
        (result(0, "failed", 110, "A"), result(1, "interrupted", 111), ("interrupted", None)),
        (result(0, "failed", 110, "A"), result(1, "interrupted", None), ("failed", ("A", "r0 on n0"))),
        (result(0), result(1, "failed", 120, "B"), ("failed", ("B", "r1 on n1"))),
        (result(0, "skipped"), result(1, "failed", 111, "B"), ("failed", ("B", "r1 on n1"))),
        (result(0, "skipped"), result(1, "timeout", 111, "B"), ("timeout", ("B", "r1 on n1"))),
        (
            result(0, "skipped"),
            result(1, "failed", 111, "EngineDead", cause_class="wrapper"),
            ("failed", ("EngineDead", "r1 on n1")),
        ),
        (result(0, "skipped"), result(1, "failed", 111, "Reset", cause_class="symptom"), ("skipped", None)),
        (result(0, "skipped"), result(1, "interrupted", None), ("skipped", None)),
    ],
)
def test_the_fault_that_explains_the_others_is_the_cause(first, second, blamed):
    assert outcome(make_parts(), first, second) == blamed


def test_a_clock_that_is_behind_does_not_make_its_fault_the_first():
    parts = make_parts()
    parts.on_ready(ready(0), 101)
    parts.on_ready(ready(1, time=40), 101)

    assert outcome(parts, result(0, "failed", 110, "A"), result(1, "failed", 55, "B"))[1][0] == "A"


@pytest.mark.parametrize(("failed_at", "ending"), [(109, "failed"), (111, "passed")])
def test_a_companion_may_fail_once_the_work_is_done(failed_at, ending):
    results = result(1, "failed", failed_at, "B"), result(0, at=110)

    assert outcome(make_parts(False, True), *results)[0] == ending


@pytest.mark.parametrize("kind", ["config", "dependency"])
def test_a_companion_that_could_not_start_fails_the_cell_however_late_that_shows(kind):
    results = result(0, at=110), result(1, "failed", 111, "B", kind)

    assert outcome(make_parts(False, True), *results) == ("failed", ("B", "r1 on n1"))


@pytest.mark.parametrize(("phase", "blamed"), [("load", "r1 on n1"), ("run", "r0 on n0")])
@pytest.mark.parametrize("companion_at", [109, 111])
def test_a_companion_is_blamed_for_a_timeout_only_if_it_never_got_ready(phase, blamed, companion_at):
    leader = result(0, "timeout", 110, "Timeout", phase="load")
    companion = result(1, "timeout", companion_at, "Timeout", phase=phase)

    assert outcome(make_parts(False, True), leader, companion) == ("timeout", ("Timeout", blamed))
