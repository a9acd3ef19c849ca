"""Tests of what the history records, and how it changes a plan."""

import pytest
from builders import GIB, START, attempt, attempt_events, cause, cell, node, rule, run

from matrixrun.core.machine import Facts
from matrixrun.core.settings import Settings
from matrixrun.matrix.expand import Matrix
from matrixrun.runner.planning import make_plan
from matrixrun.storage.history import update
from matrixrun.storage.history.encoding import decode, encode
from matrixrun.storage.history.records import History
from matrixrun.storage.history.trends import flaky_cells, persistent_failures

CELL = cell()


def history_after(*runs):
    """Build a history from runs, each a list of (cell, *attempts). It is encoded and decoded after each."""
    history = History()
    for day, cells in enumerate(runs):
        finished = run(
            [entry[0] for entry in cells], *(attempt_events(*entry) for entry in cells), time=START + day
        )
        history = decode(encode(update.with_run(history, finished, f"run-{day}")))
    return history


def single_cell_runs(target, *attempts):
    return [[(target, *(spec if isinstance(spec, tuple) else [spec]))] for spec in attempts]


def plan(history, *cells, machine=None, **settings):
    nodes = (machine or node(),)
    return make_plan(Matrix((), cells), Settings(device="cpu", **settings), nodes, history).schedule


def planned_job(history, target=CELL, **options):
    return plan(history, target, **options).jobs[target.key]


def attempt_on_vllm(vllm, ending):
    return attempt(ending, facts=Facts(versions={"vllm": vllm, "torch": "2.8"}))


def test_the_estimate_is_the_median_of_the_last_passes():
    passes = [attempt(seconds=seconds) for seconds in (900, 900, 900, 30, 50, 40)]
    history = history_after(*single_cell_runs(CELL, *passes, attempt("failed", seconds=1)))

    assert planned_job(history).estimate == 50
    assert planned_job(history, repeat=3).estimate == 150


def test_history_is_keyed_by_config_and_not_by_cell_id():
    history = history_after(*single_cell_runs(CELL, attempt(seconds=77)))
    renamed = cell(id="other", suite="else", set={"estimate": 5, "timeout.total": 99, "retry.attempts": 1})

    assert planned_job(history, renamed).estimate == 77
    assert planned_job(history, cell(set={"engine.seed": 1, "estimate": 5})).estimate == 5


def test_a_secret_is_not_part_of_the_history_key():
    old, new = (cell(set={"env.HF_TOKEN": token}) for token in ("first-secret", "second-secret"))
    history = history_after(*single_cell_runs(old, attempt("failed", seconds=77)))

    assert b"first-secret" not in encode(history)
    assert planned_job(history, new).estimate == 77


@pytest.mark.parametrize(
    ("configured", "peak", "expected"),
    [(None, 10 * GIB, 12 * GIB), (GIB, 10 * GIB, GIB), (None, 2**20, 0), (None, 60 * GIB, 64 * GIB)],
)
def test_peak_memory_is_reserved_unless_configured_and_is_capped_by_the_node(configured, peak, expected):
    target = cell(set={"resources.memory": configured})
    history = history_after(*single_cell_runs(target, attempt(metrics={"peak_memory": peak})))

    assert planned_job(history, target).demand.memory == expected


def test_an_automatic_gpu_budget_is_learned_and_dropped_when_it_proves_too_small():
    auto, whole = (
        cell(set={"resources.gpus": 1, "resources.gpu_memory": setting}) for setting in ("auto", None)
    )
    measured = attempt(metrics={"peak_gpu_memory": 5 * GIB})
    ran_out = attempt("failed", cause=cause("CUDA out of memory", kind="oom"))

    def budget(target, *attempts):
        return planned_job(
            history_after(*single_cell_runs(target, *attempts)), target, machine=node(gpus=1)
        ).demand.gpu_memory

    assert budget(auto, measured) == 6 * GIB
    assert budget(auto, measured, ran_out) is None
    assert budget(whole, measured) is None
    timed = {"driver": "vllm", "device": "cuda", "workload.checks.min_tokens_per_second": 1}
    assert budget(cell(set={**timed, "resources.gpu_memory": "auto"}), measured) is None


def test_a_cell_that_failed_starts_first_where_that_costs_nothing():
    cells = [cell({"vars.n": n}) for n in range(4)]

    def start_and_makespan(ending):
        attempts = [attempt(seconds=10), attempt(seconds=10), attempt(seconds=5), attempt(ending, seconds=5)]
        schedule = plan(history_after(list(zip(cells, attempts, strict=True))), *cells, machine=node(cpus=2))
        return schedule.slots[cells[-1].key].start, schedule.makespan

    assert start_and_makespan("passed") == (10, 15)
    assert start_and_makespan("failed") == (0, 15)


def test_a_resumed_run_counts_once_and_an_unfinished_cell_not_at_all():
    other = cell({"vars.n": 2})
    cut = run(
        [CELL, other], attempt_events(CELL, "passed"), attempt_events(other, "interrupted", finished=False)
    )
    whole = run([CELL, other], attempt_events(CELL, "passed"), attempt_events(other, "interrupted", "passed"))

    history = update.with_run(History(), cut, "run")
    assert [recorded.id for recorded in history.cells.values()] == [CELL.id]
    assert [len(recorded.outcomes) for recorded in update.with_run(history, whole, "run").cells.values()] == [
        1,
        1,
    ]


def test_a_rule_keeps_its_last_outcome():
    known = cell(rules=(rule(),))
    history = history_after(
        *single_cell_runs(known, "failed", "passed"), *single_cell_runs(cell({"vars.n": 2}), "passed")
    )

    outcome = history.rule_outcome("demo", "known_bug")
    assert (outcome.run, outcome.verdicts) == ("run-1", {"xpassed": 1})


@pytest.mark.parametrize(
    ("attempts", "expected"),
    [
        (["passed", ("failed", "passed"), "passed", "passed", "error"], [(1, 4)]),
        (["passed", "failed", "passed", "failed", "passed"], [(2, 5)]),
        (["passed", "failed", "failed", "passed"], []),
        ([("error", "passed")], []),
        ([attempt_on_vllm("1", "failed"), attempt_on_vllm("2", "passed")] * 2, []),
    ],
    ids=["retried", "comes-and-goes", "broken-and-fixed", "lost-node", "by-version"],
)
def test_flaky_cells_have_their_rates(attempts, expected):
    history = history_after(*single_cell_runs(CELL, *attempts))

    assert [(flaky.flaky_runs, flaky.runs) for flaky in flaky_cells(history)] == expected
    assert flaky_cells(history, keys=["demo:other"]) == []


def test_a_long_red_streak_keeps_the_version_change_that_began_it():
    reds = [attempt_on_vllm("0.32", "failed")] * (update.MAX_OUTCOMES_PER_CELL + 5)
    history = history_after(
        *single_cell_runs(CELL, attempt_on_vllm("0.30", "passed"), attempt_on_vllm("0.31", "passed"), *reds)
    )

    (failure,) = persistent_failures(history)
    assert (failure.before.run, failure.since.run, failure.version_changes) == (
        "run-1",
        "run-2",
        {"vllm": ("0.31", "0.32")},
    )
    assert (failure.config_changed, failure.cause.type) == (False, "IndexError")
    assert len(failure.cell.outcomes) == update.MAX_OUTCOMES_PER_CELL


def test_a_persistent_failure_notes_a_config_change_and_ends_when_fixed():
    changed = cell(set={"engine.seed": 1})
    runs = [*single_cell_runs(CELL, "passed"), *single_cell_runs(changed, "failed", "failed")]

    (failure,) = persistent_failures(history_after(*runs))
    assert (failure.before.run, failure.config_changed) == ("run-0", True)
    assert (
        persistent_failures(history_after(*runs[:2]))
        == persistent_failures(history_after(*runs, *single_cell_runs(CELL, "passed")))
        == []
    )


def test_the_least_recently_run_cells_are_evicted(monkeypatch):
    monkeypatch.setattr(update, "MAX_CELLS", 2)
    history = history_after(*([(cell({"vars.n": n}), "passed")] for n in (1, 2, 1, 3)))

    assert sorted(recorded.id for recorded in history.cells.values()) == ["vars.n=1", "vars.n=3"]
