import json
import random
import re
from dataclasses import replace
from decimal import Decimal

import pytest
from workloads import batches_of, validate

from matrixrun.cell import outputs, score_file
from matrixrun.cell.driver import Failed
from matrixrun.cell.drivers.transformers import tool_calls
from matrixrun.cell.outputs import Answer
from matrixrun.cell.score_file import ScoredRow
from matrixrun.cell.workload import sending
from matrixrun.cell.workload.scorers import SCORERS, find_letter, find_number
from matrixrun.cell.workload.scoring import score_answers
from matrixrun.core.errors import ConfigError
from matrixrun.core.scores import Scores

DATA = [{"prompt": "1+1?", "expected": 2}, {"prompt": "2+2?", "expected": 4}]
BREST = {"name": "tide", "arguments": {"port": "Brest", "days": 1}}
TOOLS = {"task": "chat", "data": [{"prompt": "a", "tools": [{"name": "tide"}]}]}


@pytest.mark.parametrize(
    ("text", "number"),
    [
        ("3 times 6 is $18.00.", "18"),
        ("It costs 1,234,567.5 in all", "1234567.5"),
        ("1,2,3", "3"),
        ("a loss of -$5", "-5"),
        ("x = \N{MINUS SIGN}2.5", "-2.5"),
        ("from 10-12", "12"),
        ("about .5", "0.5"),
        ("that is 3/4 of it", "0.75"),
        ("So 9.\n#### 18\n\nQuestion: 7 and 7?\n#### 14", "18"),
        ("#### 1. Add them\nThat makes 42", "42"),
        ("$\\boxed{\\$1{,}000}$ after 3 steps", "1000"),
        ("\\boxed{-\\frac{1}{2}}", "-0.5"),
        ("\\boxed{1\\,250\\,000}", "1250000"),
        ("\\boxed{1,\\!250}", "1250"),
        ("\\boxed{2\\frac{1}{2}}", "2.5"),
        ("\\boxed{-12 \\dfrac{3}{4}}", "-12.75"),
        ("\\boxed{5 \\text{ m}^2}", "5"),
        ("It covers 40 cm^{2}.", "40"),
        ("1/1,000", "0.001"),
        ("1/2.5", "0.4"),
        ("1/0.5", "2"),
        ("The share is 1/2.", "0.5"),
        ("12345678901234567890123456789012", "12345678901234567890123456789012"),
        ("I do not know.", None),
    ],
)
def test_the_number_that_an_answer_gives(text, number):
    assert find_number(text) == (number and Decimal(number))


@pytest.mark.parametrize(
    ("text", "letter"),
    [
        (" b", "B"),
        ("A", "A"),
        ("(C) Copper", "C"),
        ("A is wrong, so the answer is **D**.", "D"),
        ("Answer: c", "C"),
        ("The answer is A because it floats", "A"),
        ("\\boxed{\\text{E}}", "E"),
        (" B\n\nQuestion: more?\nAnswer: C", "B"),
        ("I think it is B", "B"),
        ("A bird, I think", None),
        ("The answer is a bird", None),
        ("B or C", None),
        ("A or C", None),
        ("The answer is A and that is it", "A"),
        ("The answer is A which is right", "A"),
    ],
)
def test_the_letter_that_an_answer_chooses(text, letter):
    assert find_letter(text) == letter


def call(name="tide", **arguments):
    return {"name": name, "arguments": json.dumps(arguments)}


@pytest.mark.parametrize(
    ("scorer", "expected", "answer", "result"),
    [
        ("exact", "Paris", " Paris\n", True),
        ("exact", "Paris", "Paris.", False),
        ("contains", ["red", "dark blue"], "Dark\nblue!", True),
        ("contains", "red", "coloured", False),
        ("number", "1,000", "1000.0", True),
        ("number", 2.5, "5", False),
        ("number", 7, "<think>7?</think> No idea.", None),
        ("number", 7, "<think>It may be 7", None),
        ("choice", "(b)", "B.", True),
        ("tool_call", BREST, [call(days=1.0, port="Brest")], True),
        ("tool_call", BREST, [call(days=True, port="Brest")], False),
        ("tool_call", BREST, [call(port="Brest")], False),
        ("tool_call", BREST, [call("moon", days=1, port="Brest")], False),
        ("tool_call", BREST, [call(days=1, port="Brest")] * 2, False),
        ("tool_call", ["tide", BREST], [call(days=1, port="Brest"), call()], True),
        ("tool_call", "tide", [{"name": "tide", "arguments": "{port"}], False),
        ("tool_call", BREST, "At noon.", None),
        ("tool_call", [], "Hello.", True),
        ("tool_call", [], [call()], False),
    ],
)
def test_a_scorer_judges_an_answer(scorer, expected, answer, result):
    (batch,) = batches_of(data=[{"prompt": "?", "expected": expected}], score=scorer)
    given = {"text": answer} if isinstance(answer, str) else {"tool_calls": answer}
    assert SCORERS[scorer](batch.rows[0], Answer(row=1, **given)) is result


def score(out, texts, scorer=SCORERS["number"], **workload):
    """Score the answers, which are given as a text, or a list of them, for each row."""
    (out / outputs.FILE).write_text("")
    answers = [
        Answer(row=row, index=index, text=text)
        for row, own in enumerate(texts, 1)
        for index, text in enumerate([own] if isinstance(own, str) else own)
    ]
    outputs.append(out, answers[::-1], phase=1, replica=0)
    name = "number" if scorer is SCORERS["number"] else "own:scorer"
    metrics = score_answers(name, scorer, batches_of(**{"data": DATA, "score": name, **workload}), out)
    return metrics, score_file.read_scores(out)


def test_copies_of_a_row_count_once_and_a_report_gets_its_texts_back(tmp_path):
    metrics, scores = score(tmp_path, ["2", "no idea", "2", "5", "2"], rows=5)
    assert (metrics, scores.results()) == ({"accuracy": 0.5, "no_answer_rate": 0.25}, [True, False])
    wrong = ScoredRow(row=2, prompt="2+2?", expected="4", answer="no idea", share=0)
    assert score_file.read_rows(tmp_path, [1]) == {1: wrong}


def test_several_answers_give_their_mean_and_a_row_goes_with_the_majority(tmp_path):
    metrics, scores = score(tmp_path, [["2", "2", "2", "0"], ["4", "4", "0", "0"]], sampling={"n": 4})
    assert (metrics["accuracy"], scores.results()) == (0.625, [True, False])


def test_the_base_models_extra_rows_are_not_scored(tmp_path):
    metrics, scores = score(tmp_path, ["2", "0"], data=[{**DATA[0], "adapter": "random"}])
    assert (metrics["accuracy"], scores.count) == (1, 1)


def test_a_missing_answer_is_not_a_wrong_one(tmp_path):
    with pytest.raises(Failed, match="row 2 has 0 answers"):
        score(tmp_path, ["2"])
    assert not (tmp_path / score_file.FILE).exists()


def test_a_users_scorer_must_return_a_result(tmp_path):
    assert score(tmp_path, ["a", "b"], lambda row, answer: row.number == 1 or 0.5)[0]["accuracy"] == 0.75
    for scorer, problem in (
        (lambda row, answer: None, "returned None"),
        (lambda row, answer: 100, "returned 100"),
        (lambda row, answer: 1 / 0, "raised ZeroDivisionError"),
    ):
        with pytest.raises(Failed, match=f"row 1 .* own:scorer {problem}"):
            score(tmp_path, ["a", "b"], scorer)


def test_scores_pair_only_with_those_of_the_same_rows_and_sampling(tmp_path):
    _, scores = score(tmp_path, ["2", "0"])
    # Baselines in users' repositories hold these hashes.
    assert scores == Scores(
        rows="2e25b9cabde7541bb219", scorer="number", sampling="910eb9014b61926bb2e2", count=2, right="AQ=="
    )
    for workload, difference in (
        ({"sampling": {"stream": True, "temperature": 0}}, "None"),
        ({"sampling": {"max_tokens": 9}}, "other sampling"),
        ({"data": DATA[::-1]}, "other rows (as many"),
        ({"template": "Q: {prompt}"}, "other rows (as many"),
        ({"data": DATA[:1]}, "other rows (2 against 1)"),
    ):
        assert str(scores.differs_from(score(tmp_path, ["0", "0"], **workload)[1])).startswith(difference)


def test_results_survive_their_packing():
    draw = random.Random(0)
    for count in (1, 7, 8, 9, 1319):
        results = [draw.random() < 0.7 for _ in range(count)]
        scores = Scores.of(results, rows="", scorer="", sampling="")
        assert scores.results() == results
    with pytest.raises(ValueError, match="cannot take"):
        replace(scores, count=8).results()


def test_a_conversation_stays_on_one_replica_and_each_turn_sees_the_answers_so_far():
    data = [{"turns": ["a", "b", "c"]}, "d", {"prompt": "e", "sampling": {"max_tokens": 1}}]
    (batch,) = batches_of(task="chat", data=data)
    calls = []

    def answer(part):
        chats = ["".join(message["content"] for message in row.conversation()) for row in part.rows]
        calls.append((chats, part.sampling["max_tokens"]))
        return [Answer(row=row.number, text=row.prompt.upper()) for row in part.rows]

    for replica in range(2):
        list(sending.answer_batch(answer, sending.rows_of_replica(batch, replica, 2), row_sampling=False))
    assert calls == [(["a"], 32), (["e"], 1), (["aAb"], 32), (["aAbBc"], 32), (["d"], 32)]


def test_transformers_takes_calls_out_of_the_text_unless_one_is_malformed():
    text = f"Wait.<tool_call>\n{json.dumps(BREST)}\n</tool_call>"
    parsed = tool_calls.parse(Answer(row=1, text=text, finish_reason="stop"))
    assert (parsed.text, parsed.finish_reason) == ("Wait.", "tool_calls")
    assert parsed.tool_calls == [call(port="Brest", days=1)]
    assert tool_calls.parse(Answer(row=1, text=text + "<tool_call>{")).tool_calls == []


@pytest.mark.parametrize(
    ("driver", "workload", "problem"),
    [
        ("vllm", {"score": "numbr", "data": DATA}, "did you mean 'number'"),
        ("vllm", {"score": "exact", "data": [*DATA, "a"]}, "row 3 .* has no `expected`"),
        ("vllm", {"score": "number", "data": [{"prompt": "a", "expected": "two"}]}, "not a number"),
        ("vllm", {"score": "choice", "data": DATA}, "not a letter"),
        ("vllm", {"score": "exact", "task": "embed", "data": DATA}, "needs text"),
        ("vllm", {"score": "tool_call", **TOOLS}, "has no `expected` call"),
        ("vllm", TOOLS, "engine.tool_call_parser"),
        ("vllm", {**TOOLS, "sampling": {"tool_choice": "required"}}, "use vllm_serve"),
        ("transformers", TOOLS, "engine.tool_call_parser"),
        ("transformers", {"data": [{"prompt": "a", "sampling": {"min_p": 1}}]}, "no sampling parameter"),
        ("ray_data", TOOLS, "no parser of tool calls"),
        ("ray_data", {"sampling": {"n": 2, "temperature": 1}}, "does not support n"),
        ("ray_data", {"task": "chat", "data": [{"turns": ["a", "b"]}]}, "no turn can follow"),
    ],
)
def test_what_cannot_be_done_is_refused_at_planning(driver, workload, problem):
    with pytest.raises(ConfigError) as caught:
        validate(driver=driver, workload=workload)
    assert re.search(problem, f"{caught.value} {caught.value.hint}")


def test_a_rows_own_temperature_cannot_be_compared():
    with pytest.raises(ConfigError, match="row 1 has its own temperature"):
        validate(workload={"data": [{"prompt": "a", "temperature": 1}]}, compare={"parallel.tp": 1})
