"""What is learned from runs, and what it does to a plan."""

import pytest
from builders import GIB, START, attempt, cause, cell, node, rule, run, tried

from matrixrun.api.planning import make_plan
from matrixrun.core.machine import Facts
from matrixrun.core.settings import Settings
from matrixrun.history import learning
from matrixrun.history.encoding import decode, encode
from matrixrun.history.records import History
from matrixrun.history.trends import flaky_cells, staying_red
from matrixrun.matrix.expand import Matrix

ONE = cell()


def after(*runs):
    """Each run is a list of a cell and its attempts. The history goes through its file's format each time."""
    history = History()
    for day, cells in enumerate(runs):
        story = run([each[0] for each in cells], *(tried(*each) for each in cells), time=START + day)
        history = decode(encode(learning.with_run(history, story, f"run-{day}")))
    return history


def runs_of(one, *attempts):
    return [[(one, *(each if isinstance(each, tuple) else [each]))] for each in attempts]


def plan(history, *cells, machine=None, **settings):
    nodes = (machine or node(),)
    return make_plan(Matrix((), cells), Settings(device="cpu", **settings), nodes, history).schedule


def job(history, one=ONE, **options):
    return plan(history, one, **options).jobs[one.key]


def under(vllm, ending):
    return attempt(ending, facts=Facts(versions={"vllm": vllm, "torch": "2.8"}))


def test_the_estimate_is_the_median_of_the_last_passes():
    took = [attempt(seconds=each) for each in (900, 900, 900, 30, 50, 40)]
    history = after(*runs_of(ONE, *took, attempt("failed", seconds=1)))

    assert job(history).estimate == 50
    assert job(history, repeat=3).estimate == 150


def test_history_goes_by_what_a_cell_does_and_not_by_its_name():
    history = after(*runs_of(ONE, attempt(seconds=77)))
    renamed = cell(id="other", suite="else", set={"estimate": 5, "timeout.total": 99, "retry.attempts": 1})

    assert job(history, renamed).estimate == 77
    assert job(history, cell(set={"engine.seed": 1, "estimate": 5})).estimate == 5


def test_a_secret_is_neither_stored_nor_part_of_a_cells_name():
    old, new = (cell(set={"env.HF_TOKEN": token}) for token in ("first-secret", "second-secret"))
    history = after(*runs_of(old, attempt("failed", seconds=77, cause=cause("bad token first-secret"))))

    assert b"first-secret" not in encode(history)
    assert job(history, new).estimate == 77


@pytest.mark.parametrize(
    ("stated", "peak", "booked"),
    [(None, 10 * GIB, 12 * GIB), (GIB, 10 * GIB, GIB), (None, 2**20, 0), (None, 60 * GIB, 64 * GIB)],
)
def test_peak_memory_is_booked_unless_the_suite_says_and_never_beyond_the_node(stated, peak, booked):
    one = cell(set={"resources.memory": stated})
    history = after(*runs_of(one, attempt(metrics={"peak_memory": peak})))

    assert job(history, one).demand.memory == booked


def test_an_automatic_gpu_budget_is_learned_and_dropped_when_it_proves_too_small():
    auto, whole = (cell(set={"resources.gpus": 1, "resources.gpu_memory": each}) for each in ("auto", None))
    measured = attempt(metrics={"peak_gpu_memory": 5 * GIB})
    ran_out = attempt("failed", cause=cause("CUDA out of memory", kind="oom"))

    def budget(one, *attempts):
        return job(after(*runs_of(one, *attempts)), one, machine=node(gpus=1)).demand.gpu_memory

    assert budget(auto, measured) == 6 * GIB
    assert budget(auto, measured, ran_out) is None
    assert budget(whole, measured) is None


def test_a_cell_that_failed_starts_first_where_that_costs_nothing():
    cells = [cell({"vars.n": n}) for n in range(4)]

    def start_and_makespan(ending):
        took = [attempt(seconds=10), attempt(seconds=10), attempt(seconds=5), attempt(ending, seconds=5)]
        schedule = plan(after(list(zip(cells, took, strict=True))), *cells, machine=node(cpus=2))
        return schedule.slots[cells[-1].key].start, schedule.makespan

    assert start_and_makespan("passed") == (10, 15)
    assert start_and_makespan("failed") == (0, 15)


def test_a_resumed_run_counts_once_and_an_unfinished_cell_not_at_all():
    other = cell({"vars.n": 2})
    cut = run([ONE, other], tried(ONE, "passed"), tried(other, "interrupted", finished=False))
    whole = run([ONE, other], tried(ONE, "passed"), tried(other, "interrupted", "passed"))

    history = learning.with_run(History(), cut, "run")
    assert [each.id for each in history.cells.values()] == [ONE.id]
    assert [len(each.outcomes) for each in learning.with_run(history, whole, "run").cells.values()] == [1, 1]


def test_a_rule_keeps_its_last_outcome():
    known = cell(rules=(rule(),))
    history = after(*runs_of(known, "failed", "passed"), *runs_of(cell({"vars.n": 2}), "passed"))

    outcome = history.of_rule("demo", "known_bug")
    assert (outcome.run, outcome.verdicts) == ("run-1", {"xpassed": 1})


@pytest.mark.parametrize(
    ("attempts", "found"),
    [
        (["passed", ("failed", "passed"), "passed", "passed", "error"], [(1, 4)]),
        (["passed", "failed", "passed", "failed", "passed"], [(2, 5)]),
        (["passed", "failed", "failed", "passed"], []),
        ([("error", "passed")], []),
        ([under("1", "failed"), under("2", "passed")] * 2, []),
    ],
    ids=["retried", "comes-and-goes", "broken-and-mended", "lost-node", "by-version"],
)
def test_flaky_cells_have_their_rates(attempts, found):
    history = after(*runs_of(ONE, *attempts))

    assert [(each.flaky_runs, each.runs) for each in flaky_cells(history)] == found
    assert flaky_cells(history, keys=["demo:other"]) == []


def test_a_cell_that_stays_red_keeps_what_changed_however_long_ago():
    reds = [under("0.32", "failed")] * (learning.MOST_PER_CELL + 5)
    history = after(*runs_of(ONE, under("0.30", "passed"), under("0.31", "passed"), *reds))

    (red,) = staying_red(history)
    assert (red.before.run, red.since.run, red.changed) == ("run-1", "run-2", {"vllm": ("0.31", "0.32")})
    assert (red.config_changed, red.cause.type) == (False, "IndexError")
    assert len(red.cell.outcomes) == learning.MOST_PER_CELL


def test_a_cell_that_turned_red_with_its_config_says_so_and_a_mended_one_is_not_named():
    changed = cell(set={"engine.seed": 1})
    runs = [*runs_of(ONE, "passed"), *runs_of(changed, "failed", "failed")]

    (red,) = staying_red(after(*runs))
    assert (red.before.run, red.config_changed) == ("run-0", True)
    assert staying_red(after(*runs[:2])) == staying_red(after(*runs, *runs_of(ONE, "passed"))) == []


def test_the_cells_that_ran_longest_ago_are_forgotten(monkeypatch):
    monkeypatch.setattr(learning, "MOST_CELLS", 2)
    history = after(*([(cell({"vars.n": n}), "passed")] for n in (1, 2, 1, 3)))

    assert sorted(each.id for each in history.cells.values()) == ["vars.n=1", "vars.n=3"]
