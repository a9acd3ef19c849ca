"""Rounds, retries and comparisons on a simulated cluster, with real journals, answers and masking."""

import random
from collections import Counter

import builders
import pytest
from simulated_cluster import SimulatedCluster

from matrixrun.cell import outputs
from matrixrun.core import events
from matrixrun.core.config import CellConfig
from matrixrun.core.masking import Masker, Secrets
from matrixrun.core.secrets import find_secrets
from matrixrun.core.settings import Settings
from matrixrun.node.masking import mask_files
from matrixrun.report.junit.cases import build_cases
from matrixrun.results.checks import prompts
from matrixrun.results.run import Run
from matrixrun.runner.dispatcher import Dispatcher
from matrixrun.scheduler.demand import compute_demand
from matrixrun.scheduler.job import Job
from matrixrun.storage.journal import JOURNAL, Journal, read_run

MODEL = {"driver": "vllm", "model.id": "org/model", "workload.data": ["p"], "retry.backoff": 0}
PASSWORD = {"DB_PASSWORD": "postgres"}
NODES = (builders.node(),)
FAILURES = {
    "bug": {"ending": "failed", "cause": builders.cause()},
    "known": {"ending": "failed", "cause": builders.cause("the postgres driver is too old")},
    "port": {"ending": "failed", "cause": builders.cause("Address already in use", kind="port")},
    "load": {"ending": "failed", "cause": builders.cause("wrong shape"), "phase": "load"},
    "hang": {"ending": "timeout", "cause": builders.cause("no output", kind="hang")},
    "lost": {"ending": "error", "cause": builders.cause("it is gone", type="NodeLost", kind="network")},
    "skip": {"ending": "skipped"},
}
FLAKY_MISMATCH = builders.rule("unsteady", action="flaky", kind="mismatch", error="the baseline is")
KNOWN = builders.rule("old_driver", error="postgres driver")


def model_cell(n, baseline=None, rules=(), **keys):
    baseline = None if baseline is None else f"demo:vars.n={baseline}"
    return builders.cell({"vars.n": n}, set={**MODEL, **keys}, baseline=baseline, rules=tuple(rules))


def execute(folder, cells, scripts, *, environ=PASSWORD, steps=None, **settings):
    """Start a run, or resume the one in the folder. With `steps`, interrupt it after that many.

    A cell's script has one item for each of its attempts: the name of a failure, or else the answer's text.
    The last item repeats.
    """
    secrets, masker = Secrets(cells=cells, environ=environ), Masker(find_secrets(environ))
    if (folder / JOURNAL).exists():
        run, opening = read_run(folder), [events.RunResumed(time=builders.START, nodes=NODES)]
    else:
        opening = builders.make_events(
            cells, ended=False, nodes=NODES, settings=Settings(device="cpu", **settings)
        )
        run = Run(opening[0])

    def outcome(request, node):
        if request.task != "attempt":
            return 0.1, {}
        script = scripts[request.config["vars"]["n"]]
        item = script[min(sum(a.counts for a in run.records[request.cell].attempts), len(script) - 1)]
        if item in FAILURES:
            return 0.1, masker.mask({"phase": "run", **FAILURES[item]})
        out = folder / request.path_prefix
        out.mkdir(parents=True, exist_ok=True)
        (out / outputs.FILE).unlink(missing_ok=True)
        outputs.append(out, [outputs.Answer(row=1, text=item, finish_reason="length")], phase=1, replica=0)
        mask_files(str(out), find_secrets(environ))
        return 0.1, {"phase": "run", "has_out": True}

    cluster = SimulatedCluster(NODES, outcome)
    with Journal(folder) as journal:

        def emit(event):
            event = secrets.mask_event(event)
            run.on_event(event)
            journal(event)

        for event in opening:
            emit(event)
        todo = {cell.key: cell for cell in cells if not run.records[cell.key].finished}
        jobs = {key: Job(key, compute_demand(CellConfig(cell.config)), 1.0, 0) for key, cell in todo.items()}
        dispatcher = Dispatcher(
            run, todo, run.started.settings, jobs, cluster, folder, emit, lambda: cluster.now, environ
        )
        for _ in range(steps or 1000):
            if not dispatcher.done:
                dispatcher.step()
        assert steps or dispatcher.done
        dispatcher.abandon()
        emit(events.RunEnded(time=cluster.now, stop=None if dispatcher.done else "interrupted"))
    return read_run(folder)


def verdicts(run):
    return [run.judgement(record).verdict for record in run.records.values()]


def summary(run):
    return run.exit_code, [
        (
            (judgement := run.judgement(record)).verdict,
            judgement.red,
            judgement.cause,
            [(attempt.round, attempt.ending, attempt.warm) for attempt in record.attempts if attempt.counts],
        )
        for record in run.records.values()
    ]


def random_run(seed):
    rng = random.Random(seed)
    rules = [KNOWN, FLAKY_MISMATCH, builders.rule("lax", kind="mismatch", strict=False)]
    cells = [
        model_cell(
            n,
            baseline=rng.randrange(n) if n else None,
            rules=[rule for rule in rules if rng.random() < 0.3],
            **{"retry.attempts": rng.randint(1, 3)},
        )
        for n in range(3)
    ]
    items = [*FAILURES, *["use postgres"] * 12, *["use sqlite"] * 4]
    return cells, [rng.choices(items, k=9) for _ in cells], rng.randint(1, 3)


@pytest.mark.parametrize("seed", range(16))
def test_a_run_that_is_killed_after_any_event_and_resumed_has_the_same_verdicts(tmp_path, seed):
    cells, scripts, repeat = random_run(seed)
    expected = summary(execute(tmp_path, cells, scripts, repeat=repeat))
    lines = (tmp_path / JOURNAL).read_bytes().splitlines(keepends=True)
    # The latest stop comes first, so that a resumed run overwrites no answers that the next one needs.
    for count in range(len(lines), len(cells), -1):
        (tmp_path / JOURNAL).write_bytes(b"".join(lines[:count]))
        assert summary(execute(tmp_path, cells, scripts)) == expected, lines[count - 1]


@pytest.mark.parametrize("seed", range(16))
def test_a_run_that_is_interrupted_again_and_again_has_the_same_verdicts(tmp_path_factory, seed):
    cells, scripts, repeat = random_run(seed)
    expected = summary(execute(tmp_path_factory.mktemp("whole"), cells, scripts, repeat=repeat))
    folder, rng = tmp_path_factory.mktemp("stopped"), random.Random(seed)
    for _ in range(6):
        execute(folder, cells, scripts, steps=rng.randint(2, 7), repeat=repeat)
    assert summary(execute(folder, cells, scripts)) == expected


@pytest.mark.parametrize(
    ("baseline", "own", "expected"),
    [
        (["a"], ["a"], ["passed", "passed"]),
        (["a"], ["b", "a"], ["passed", "failed"]),
        (["a"], ["a", "b", "a"], ["passed", "failed"]),
        (["b", "a"], ["a"], ["passed", "failed"]),
        (["bug", "a"], ["a"], ["failed", "passed"]),
        (["a", "a", "bug"], ["a", "a", "b"], ["failed", "failed"]),
        (["bug"], ["a"], ["failed", "error"]),
        (["bug"], ["bug", "a"], ["failed", "failed"]),
    ],
)
def test_every_round_is_compared(tmp_path, baseline, own, expected):
    run = execute(tmp_path, [model_cell(0), model_cell(1, baseline=0)], [baseline, own], repeat=3)
    assert verdicts(run) == expected


def test_an_expected_failure_in_one_round_does_not_hide_a_mismatch_in_another(tmp_path):
    cells = [model_cell(0), model_cell(1, baseline=0, rules=[KNOWN])]
    assert verdicts(execute(tmp_path, cells, [["a"], ["b", "known"]], repeat=2)) == ["passed", "failed"]


@pytest.mark.parametrize(
    ("options", "script", "verdict", "rounds"),
    [
        ({}, ["b", "a"], "failed", [1, 2]),
        ({"rules": [FLAKY_MISMATCH]}, ["b", "a"], "flaky", [1, 2, 1]),
        ({"rules": [FLAKY_MISMATCH], "retry.attempts": 1}, ["b"], "failed", [1, 2, 1, 2]),
        ({"rules": [builders.rule(kind="mismatch"), FLAKY_MISMATCH]}, ["b"], "xfailed", [1, 2]),
        ({"retry.kinds": ["mismatch"]}, ["a", "b", "a"], "flaky", [1, 2, 2]),
    ],
)
def test_a_mismatch_is_retried_like_any_other_failure(tmp_path, options, script, verdict, rounds):
    run = execute(tmp_path, [model_cell(0), model_cell(1, baseline=0, **options)], [["a"], script], repeat=2)
    record = run.records["demo:vars.n=1"]
    judgement = run.judgement(record)
    assert (judgement.verdict, [attempt.round for attempt in record.attempts]) == (verdict, rounds)
    if verdict == "flaky":
        (case,) = build_cases(run, [(record, judgement)], tmp_path)[:1]
        assert ["Mismatch" in retry.message for retry in case.retries] == [True]


def test_a_resumed_run_still_does_not_retry_what_most_cells_fail_with(tmp_path):
    cells, scripts = [model_cell(n, **{"resources.cpus": 8}) for n in range(30)], [["port"]] * 30
    first = execute(tmp_path, cells, scripts, steps=25)
    unstarted = [key for key, record in first.records.items() if not record.last_number]
    resumed = execute(tmp_path, cells, scripts)
    assert Counter(len(resumed.records[key].attempts) for key in unstarted).keys() == {1}


@pytest.mark.parametrize(
    ("secret", "checks", "verdict"),
    [
        ("postgres", {"contains": "postgres"}, "passed"),
        ("postgres", {"regex": "^(?!.*postgres)"}, "failed"),
        ("postgres", {"contains": "PASSWORD"}, "failed"),
        ('say "hi"', {"contains": 'say "hi"'}, "passed"),
        ("length", {"finish_reason": "length"}, "passed"),
        ("format", {}, "passed"),
    ],
)
def test_checks_read_the_real_answer(tmp_path, secret, checks, verdict):
    cells = [model_cell(0, **{"workload.checks": checks})]
    run = execute(tmp_path, cells, [['postgres can say "hi"']], environ={"DB_PASSWORD": secret})
    assert verdicts(run) == [verdict]


@pytest.mark.parametrize("padding", [0, 45, 290])
def test_a_quoted_answer_is_masked_before_it_is_cut(tmp_path, padding):
    secret = "Zq8" * 10
    cells = [model_cell(0), model_cell(1, baseline=0), model_cell(2, **{"workload.checks.contains": "no"})]
    scripts = [[f"{secret}{'.' * padding}a"], [f"{secret}{'.' * padding}b"], ["." * padding + secret]]
    run = execute(tmp_path, cells, scripts, environ={"API_KEY": secret})
    assert verdicts(run) == ["passed", "failed", "failed"]
    assert "Zq8" not in (tmp_path / JOURNAL).read_text()


def test_a_rule_matches_a_secret_in_a_failed_check_and_in_a_mismatch(tmp_path):
    rules = [builders.rule(error="/found 'use postgres'/")]
    cells = [
        model_cell(0),
        model_cell(1, 0, rules),
        model_cell(2, None, rules, **{"workload.checks.regex": "x"}),
    ]
    run = execute(tmp_path, cells, [["a"], ["use postgres"], ["use postgres"]])
    assert verdicts(run) == ["passed", "xfailed", "xfailed"]


def test_a_rule_matches_a_secret_in_its_url_encoding(tmp_path, monkeypatch):
    monkeypatch.setitem(FAILURES, "url", {"ending": "failed", "cause": builders.cause("no db://p%40ssword")})
    cells = [model_cell(0, rules=[builders.rule(error="db://p%40ssword")])]
    assert verdicts(execute(tmp_path, cells, [["url"]], environ={"DB_PASSWORD": "p@ssword"})) == ["xfailed"]


def test_the_prompts_of_checked_answers_are_stored_without_secrets(tmp_path):
    cell = model_cell(1, **{"workload.data": [{"prompt": "Log in with postgres", "expected": "done"}]})
    (record,) = execute(tmp_path, [cell], {1: ["refused"]}).records.values()
    attempt = record.attempts[0]

    assert attempt.cause.type == "CheckFailed"
    assert prompts.read(tmp_path / attempt.out / prompts.FILE) == {
        1: ("Log in with ***DB_PASSWORD***", "done", 1)
    }
