"""Scores, several answers, turns, tool calls and prompt log-probabilities, on the real offline engines."""

import json
from importlib.util import find_spec

import pytest
from project import Project

from matrixrun.cell import outputs, score_file

pytestmark = pytest.mark.engine

CALL = '<tool_call>{"name": "tide_at", "arguments": {"port": "Brest"}}</tool_call>'
SUITE = """
defaults: [_cpu, _self_]
set: {model: smollm, retry.attempts: 1}
cases:
  few_shot:
    set:
      workload:
        data: capitals.csv
        columns: {expected: capital}
        template: "Country: {country}\\nCapital:"
        few_shot.rows: 2
        score: exact
        sampling.max_tokens: 8
        checks.prompt_logprobs: 0.01
      compare: {driver: transformers}
    matrix: {driver: [transformers, vllm, ray_data]}
  chat:
    set:
      workload: {task: chat, data: chats.jsonl, sampling.max_tokens: 10}
      engine.tool_call_parser: hermes
    matrix: {driver: [transformers, vllm]}
adjust:
  - when: {driver: ray_data}
    set:
      ray_data: {tokenize_stage: false, detokenize_stage: false}
      env.VLLM_ENABLE_V1_MULTIPROCESSING: "0"
  - when: {case: chat, driver: vllm}
    set: {workload.phases: [{}, {data: calls.jsonl}]}
"""
CAPITALS = "country,capital\nSpain,Madrid\nEgypt,Cairo\nFrance,Paris\nJapan,Tokyo\nItaly,Naples\n"
CHATS = [
    {"turns": ["What is the capital of France?", "And of Japan?"]},
    {"prompt": "Tell me a story.", "sampling": {"n": 3, "temperature": 2, "seed": 1, "max_tokens": 5}},
]
# This model makes no calls by itself, so its text is constrained to one.
CALLS = {
    "prompt": "When is high tide in Brest?",
    "tools": [{"name": "tide_at", "parameters": {"type": "object"}}],
    "sampling": {"structured_outputs": {"choice": [CALL]}, "max_tokens": 80},
    "expected": {"name": "tide_at", "arguments": {"port": "Brest"}},
}


@pytest.fixture(scope="module")
def outcome(tmp_path_factory):
    if not find_spec("vllm"):
        pytest.skip("needs vLLM")
    project = Project(tmp_path_factory.mktemp("scoring"))
    project.write("suites/scoring.yaml", SUITE)
    project.write("capitals.csv", CAPITALS)
    project.write("chats.jsonl", "\n".join(map(json.dumps, CHATS)))
    project.write("calls.jsonl", json.dumps(CALLS))
    return project.run("suite=scoring", "device=cpu", timeout=1200)


def passed_attempt(outcome, case, driver):
    (cell,) = (cell for cell in outcome.cells.values() if cell["axes"] == {"case": case, "driver": driver})
    assert cell["verdict"] == "passed", outcome.output
    return cell["attempts"][-1], outcome.folder / cell["attempts"][-1]["out"]


@pytest.mark.parametrize("driver", ["transformers", "vllm", "ray_data"])
def test_few_shot_answers_stop_before_the_next_question_and_are_scored(outcome, driver):
    attempt, out = passed_attempt(outcome, "few_shot", driver)
    answers = outputs.read(out)
    assert [answer.text.strip() for answer in answers] == ["Paris", "Tokyo", "Rome"]
    assert attempt["metrics"]["accuracy"] == pytest.approx(2 / 3)
    assert score_file.read_scores(out).results() == [True, True, False]
    for answer in answers:
        first, *others = answer.prompt_logprobs
        assert (first, len(others) + 1) == (None, answer.prompt_tokens)
        assert max(others) < 0


@pytest.mark.parametrize("driver", ["transformers", "vllm"])
def test_a_second_turn_follows_the_first_answer_and_a_row_may_ask_for_several(outcome, driver):
    answers = outputs.read(passed_attempt(outcome, "chat", driver)[1])
    first, second, *stories = answers[:5]
    assert ("Paris" in first.text, "Tokyo" in second.text) == (True, True)
    assert second.prompt_tokens > first.prompt_tokens + len(first.token_ids)
    assert [(answer.row, answer.index) for answer in stories] == [(3, 0), (3, 1), (3, 2)]
    assert len({answer.text for answer in stories}) == 3
    assert max(len(answer.token_ids) for answer in stories) == 5


def test_offline_vllm_parses_a_tool_call(outcome):
    answer = outputs.read(passed_attempt(outcome, "chat", "vllm")[1])[-1]
    assert (answer.text, answer.finish_reason) == ("", "tool_calls")
    assert answer.tool_calls == [{"name": "tide_at", "arguments": '{"port": "Brest"}'}]
