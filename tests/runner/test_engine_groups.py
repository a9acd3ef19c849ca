"""Which cells `share_engine` gives one engine, and how the plan counts them."""

from collections import defaultdict

import pytest

from matrixrun.runner.planning import plan_request
from matrixrun.runner.request import RunRequest

MACHINE = [
    "device=cuda",
    "cluster.gpus=2",
    "cluster.gpu_memory=80GiB",
    "cluster.cpus=16",
    "cluster.memory=200GiB",
]


@pytest.fixture
def plan(workplace):
    def plan(text, *overrides):
        workplace.write("suites/s.yaml", text)
        arguments = ["suite=s", "share_engine=true", "history=null", *MACHINE, *overrides]
        return plan_request(RunRequest(overrides=arguments, cwd=workplace.path))

    return plan


def engines(plan):
    """Return the positions in the matrix of the cells of each shared engine."""
    groups = defaultdict(list)
    for position, cell in enumerate(plan.cells):
        groups[plan.schedule.jobs[cell.key].engine].append(position)
    return [positions for engine, positions in groups.items() if engine]


def test_the_plan_counts_one_load_and_keeps_the_order_of_the_matrix(plan):
    suite = "{set: {model: llama_1b}, matrix: {workload.rows: [2, 10, 1]}}"
    shared = plan(suite)
    slots = [shared.schedule.slots[cell.key] for cell in shared.cells]
    alone = next(iter(plan(suite.replace("[2, 10, 1]", "[2]")).schedule.jobs.values())).estimate
    assert [slot.end - slot.start for slot in slots] == [alone, 15, 15]
    assert [slot.start for slot in slots] == [0, alone, alone + 15]
    assert len({slot.gpus for slot in slots}) == 1 and not shared.warnings


@pytest.mark.parametrize(
    ("axis", "expected"),
    [
        ("gates.tokens_per_second.min: [1, 2]", [[0, 1, 2, 3]]),
        ("timeout.total: [10, 20]", [[0, 1, 2, 3]]),
        ("vars.note: [a, b]", [[0, 1, 2, 3]]),
        ("workload.task: [generate, chat]", [[0, 1, 2, 3]]),
        ("workload.task: [generate, embed]", [[0, 1], [2, 3]]),
        ("engine.max_model_len: [512, 1024]", [[0, 1], [2, 3]]),
        ("env.A: [a, b]", [[0, 1], [2, 3]]),
        ("start: [warm, cold]", [[0, 1], [2, 3]]),
    ],
)
def test_cells_share_an_engine_only_if_it_would_start_the_same_for_each(plan, axis, expected):
    assert (
        engines(plan(f"{{set: {{model: llama_1b}}, matrix: {{{axis}, workload.rows: [1, 2]}}}}")) == expected
    )


def test_the_engine_gets_the_largest_budget_of_its_cells(plan):
    suite = """
        set: {model: llama_1b, resources.gpu_memory: auto, engine.max_model_len: 8192, workload.rows: 16}
        matrix: {workload.sampling.max_tokens: [8, 8000]}
        """
    small, large = sorted(
        job.demand.gpu_memory
        for job in plan(
            suite.replace("set: {", "set: {env.A: '${workload.sampling.max_tokens}', ")
        ).schedule.jobs.values()
    )
    assert small < large
    assert [job.demand.gpu_memory for job in plan(suite).schedule.jobs.values()] == [large, large]


@pytest.mark.parametrize(("budget", "expected"), [("auto", [[0, 1]]), ("20GiB", [])])
def test_a_timed_cell_keeps_its_gpu_whole_and_a_stated_budget_is_kept(plan, budget, expected):
    suite = "{set: {model: llama_1b}, cases: {a: {}, timed: {set: {gates.tokens_per_second.min: 1}}}}"
    planned = plan(suite, f"resources.gpu_memory={budget}")
    assert engines(planned) == expected
    budgets = [planned.schedule.jobs[cell.key].demand.gpu_memory for cell in planned.cells]
    assert budgets == [None if expected else 20 * 2**30, None]


@pytest.mark.parametrize(("driver", "expected"), [("vllm", [[0, 1, 2]]), ("vllm_serve", [[0, 2]])])
def test_a_server_knows_only_the_adapters_that_it_started_with(plan, driver, expected):
    suite = """
        set: {model: llama_1b, engine.enable_lora: true}
        cases:
          a: {set: {workload.data: [{prompt: a, adapter: random-1}]}}
          b: {set: {workload.data: [{prompt: b, adapter: random-2}]}}
          c: {set: {workload.data: [{prompt: c, adapter: random-1}]}}
        """
    planned = plan(suite, f"driver={driver}")
    assert engines(planned) == expected
    warning = "share_engine needs 1 more load, because the engine depends on the adapters that the rows name."
    assert list(planned.warnings) == [warning] * (driver == "vllm_serve")


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ("set: {model: llama_1b, driver: ray_data}", "the driver ray_data starts an engine for each cell"),
        ("set: {model.id: m, driver: openai, server.url: 'http://127.0.0.1:1/v1'}", "they load no model"),
        (
            "set: {model: llama_1b, gates.load_seconds.max: 60}",
            "they limit the time that the engine takes to load",
        ),
        (
            "set: {model: llama_1b},"
            " known_issues: {r: {issue: a/b#1, reason: r, error: Oops, when: {model: llama_1b}}}",
            "a rule expects them to fail, which would end the engine",
        ),
    ],
)
def test_cells_that_cannot_share_say_so_once(plan, settings, reason):
    planned = plan(f"{{{settings}, matrix: {{workload.rows: [1, 2]}}}}")
    assert engines(planned) == []
    assert planned.warnings == (f"share_engine has no effect on 2 cells, such as workload.rows=1: {reason}.",)
