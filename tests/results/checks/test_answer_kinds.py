"""Checks and comparisons of several answers, turns, tool calls and prompt log-probabilities."""

import pytest
from cell_runner import cell_config

from matrixrun.cell import outputs
from matrixrun.cell.outputs import Answer
from matrixrun.core.config import CellConfig
from matrixrun.results.checks.comparison import compare_answers
from matrixrun.results.checks.evaluate import run_checks

CALL = {"name": "tide", "arguments": '{"port": "Brest"}'}
WANTS_CALL = [{"prompt": "a", "expected": {"name": "tide", "arguments": {"port": "Cork"}}}]
TWO = {"sampling": {"n": 2}}


def config(**workload):
    return CellConfig(cell_config(workload={"task": "chat", "data": ["a"], **workload}))


@pytest.mark.parametrize(
    ("workload", "answers", "problem"),
    [
        (TWO, [{"text": "x"}, {"text": "y", "index": 1}], None),
        (
            TWO,
            [{"text": "x"}, {"text": "x"}],
            "count: expected n answers for each of 1 rows, found 2: too few",
        ),
        (TWO, [{"text": "x"}, {"index": 1}], "non_empty"),
        ({}, [{"tool_calls": [CALL]}], None),
        ({}, [{"text": "x", "tool_calls": [{**CALL, "arguments": "[1]"}]}], "tool_calls: row 1"),
        ({"data": WANTS_CALL}, [{"tool_calls": [CALL]}], "expected: row 1"),
        (
            {"data": [{"prompt": "a", "response_format": {"type": "json_object"}}]},
            [{"text": "x"}],
            "structure",
        ),
        ({"data": [{"prompt": "a", "expected": "b"}], "score": "exact"}, [{"text": ""}], None),
    ],
)
def test_the_default_checks(tmp_path, workload, answers, problem):
    outputs.append(tmp_path, [Answer(row=1, **fields) for fields in answers], phase=1, replica=0)
    cause = run_checks(config(**workload), tmp_path, {}, tmp_path)
    assert (cause and cause.message[: len(problem or "")]) == problem


def test_each_of_several_answers_is_compared():
    first = Answer(row=1, text="x")
    assert "found 'z'" in compare_answers(
        config(**TWO), [Answer(row=1, text="z"), Answer(row=1, index=1)], [first, Answer(row=1, index=1)]
    )


def test_tool_calls_are_compared_by_their_values():
    def compare(arguments):
        own = Answer(row=1, tool_calls=[{**CALL, "arguments": arguments}])
        return compare_answers(config(), [own], [Answer(row=1, tool_calls=[CALL])])

    assert compare('{"port":"Brest"}') is None
    assert "the tool calls differ" in compare('{"port":"Cork"}')


def test_a_turn_is_not_compared_after_answers_that_split_at_a_near_tie():
    def conversation(token, reply):
        first = Answer(row=1, text=str(token), token_ids=[token], top_logprobs=[[[1, -0.7], [2, -0.7]]])
        return [first, Answer(row=2, text=reply)]

    turns = config(data=[{"turns": ["a", "b"]}])
    assert compare_answers(turns, conversation(1, "x"), conversation(2, "y")) is None
    assert "row 2" in compare_answers(turns, conversation(1, "x"), conversation(1, "y"))


@pytest.mark.parametrize(
    ("own", "problem"),
    [
        ([-2.05] * 200, None),
        ([-2.0] * 100 + [-3.0] * 16 + [-2.0] * 84, "a mean difference of 1 over tokens 102 to 117"),
        ([-2.0] * 199 + [None], "finite log-probability of prompt token 201"),
        ([-2.0] * 199, "one of 200"),
        (None, "none from the cell"),
    ],
)
def test_prompt_logprobs_show_a_fault_in_one_part_of_a_long_prompt(own, problem):
    actual = Answer(row=1, prompt_logprobs=own and [None, *own])
    expected = Answer(row=1, prompt_logprobs=[None] + [-2.0] * 200)
    found = compare_answers(config(checks={"prompt_logprobs": True}), [actual], [expected])
    assert problem in found if problem else found is None
