"""Real engines that several cells use in turn."""

import pytest

from matrixrun.cell import outputs

pytestmark = pytest.mark.engine

# Each cell sends the same long prompt once, so a hit in the prefix cache can only come from an earlier cell.
SUITE = """
defaults: [_cpu, _self_]
set:
  model: smollm
  share_engine: true
  retry.attempts: 1
  workload: {data: {generator: tokens, length: 200, vocabulary: 1000}, rows: 1}
  workload.sampling: {ignore_eos: true, temperature: 0}
matrix:
  workload.sampling.max_tokens: [2, 4, 6]
"""


@pytest.mark.parametrize("driver", ["vllm", "vllm_serve", "transformers"])
def test_one_load_serves_every_workload_with_an_empty_prefix_cache(workplace, driver):
    workplace.write("suites/s.yaml", SUITE)
    run = workplace.run("suite=s", f"driver={driver}")
    attempts = [attempt for cell in run.cells.values() for attempt in cell["attempts"]]
    assert [(each["ending"], each["leaks"]) for each in attempts] == [("passed", [])] * 3, run.output
    assert ["load_seconds" in each["metrics"] for each in attempts] == [True, False, False]
    short, middle, long = (outputs.read(run.folder / each["out"])[0].token_ids for each in attempts)
    assert (short, middle, len(long)) == (long[:2], long[:4], 6)
    if driver != "transformers":
        counted = [
            (each["metrics"]["prefix_cache_queries"], each["metrics"]["prefix_cache_hits"])
            for each in attempts
        ]
        assert counted == [(200, 0)] * 3


ADAPTERS = """
defaults: [_cpu, _self_]
set:
  model: smollm
  share_engine: true
  engine: {enable_lora: true, max_lora_rank: 8, max_loras: 3}
  workload: {task: chat, sampling.max_tokens: 8}
cases:
  first: {set: {workload.data: [{prompt: Tell me a story., adapter: random-1}]}}
  other: {set: {workload.data: [{prompt: Tell me a story., adapter: random-2}]}}
  first_again: {set: {workload.data: [{prompt: Tell me a story., adapter: random-1}]}}
"""


@pytest.mark.slow
def test_a_later_cell_gets_its_own_adapter(workplace):
    workplace.write("suites/s.yaml", ADAPTERS)
    run = workplace.run("suite=s")
    attempts = [attempt for cell in run.cells.values() for attempt in cell["attempts"]]
    assert [(each["ending"], each["shared_engine"]["position"]) for each in attempts] == [
        ("passed", position) for position in (1, 2, 3)
    ], run.output
    first, other, first_again = (
        [a.text for a in outputs.read(run.folder / each["out"])] for each in attempts
    )
    assert first == first_again != other
