"""Tests of the table of a cell's answers, in real Chromium."""

import builders as b
import pytest
from playwright.sync_api import expect

from matrixrun.cell import outputs
from matrixrun.cell.outputs import Answer
from matrixrun.core.config import CellConfig
from matrixrun.core.masking import NO_SECRETS
from matrixrun.results.checks import prompts


@pytest.fixture
def answer_rows(open_report, tmp_path):
    """Return a function that opens a cell with these answers, and gives the texts of the table's rows."""

    def open_answers(own, baseline=(), **workload):
        settings = {"driver": "vllm", **{f"workload.{key}": value for key, value in workload.items()}}
        other = b.cell({"vars.n": "other"}, set=settings)
        cells = [b.cell(set=settings, baseline=other.key), other]
        for name, answers in (("own", own), ("other", baseline)):
            (tmp_path / name).mkdir()
            outputs.append(tmp_path / name, answers, phase=1, replica=0)
        if "data" in workload:
            prompts.write(tmp_path / "own", CellConfig(other.config).workload, NO_SECRETS)
        run = b.run(cells, *map(b.attempt_events, cells, (b.attempt(out="own"), b.attempt(out="other"))))
        table = open_report(tmp_path, run, "#cell-0").locator(".answers")
        expect(table).to_be_visible()
        return [row.locator("th, td").all_text_contents() for row in table.locator("tr").all()]

    return open_answers


def generated(row, text, tokens, runner_up=0):
    top = [[[token, -1.0], [runner_up, -1.1]] for token in tokens]
    return Answer(row=row, text=text, token_ids=tokens, top_logprobs=top, finish_reason="length")


def test_each_answer_is_beside_its_prompt_and_what_was_expected(answer_rows):
    data = [{"prompt": "2+2?", "expected": ["4", "four"]}, "Once upon"]
    rows = answer_rows([Answer(row=1, text="4"), Answer(row=2, text="a time")], data=data)

    assert rows == [
        ["Row", "Prompt", "Expected", "This cell"],
        ["1", "2+2?", "4 or four", "4"],
        ["2", "Once upon", "", "a time"],
    ]


def test_answers_that_differ_say_why_they_agree_and_come_after_those_that_do_not(answer_rows):
    own = [generated(1, "same", [1]), generated(2, "a cat", [1, 2], 3), generated(3, "a cow", [1, 9])]
    baseline = [generated(1, "same", [1]), generated(2, "a dog", [1, 3], 2), generated(3, "a hen", [1, 4])]
    _, wrong, why_wrong, tied, why_tied, same = answer_rows(own, baseline)

    assert (wrong, tied, same) == (["3", "a cow", "a hen"], ["2", "a cat", "a dog"], ["1", "same", "same"])
    assert why_wrong[1].startswith("≠ disagrees") and "9 is not in the baseline's top" in why_wrong[1]
    assert why_tied[1].startswith(
        "≈ agrees They first differ at token 2, where each one's choice is in the other's"
    )


def test_the_cells_own_checks_decide_whether_a_near_tie_agrees(answer_rows):
    rows = answer_rows([generated(1, "cat", [2], 3)], [generated(1, "dog", [3], 2)], checks={"exact": True})

    assert rows[2][1].startswith("≠ disagrees")


def test_a_later_turn_is_not_compared_after_another_answer(answer_rows):
    own, baseline = ([generated(1, str(n), [n], 3 - n), generated(2, str(n), [n])] for n in (1, 2))
    rows = answer_rows(own, baseline, task="chat", data=[{"turns": ["Hello", "Go on"]}])

    assert rows[4][1] == "≈ agrees It is not compared, because an earlier turn had another answer."


def test_embeddings_show_their_numbers_and_their_cosine(answer_rows):
    own, baseline = ([Answer(row=1, embedding=[1, 2, 3, 4, 5, last])] for last in (6, 6.1))
    _, row, why = answer_rows(own, baseline, task="embed")

    assert row[1] == "[1, 2, 3, 4, and 2 more numbers]"
    assert why[1].startswith("≈ agrees The cosine is 0.9999")


def test_no_answer_looks_like_a_missing_one(answer_rows):
    call = {"name": "weather", "arguments": "{}"}
    own = [Answer(row=1, text="\n\n "), Answer(row=1, index=1), Answer(row=2, tool_calls=[call])]
    rows = answer_rows(own, [*own, Answer(row=3, text="x")])

    assert [row[:2] for row in rows[1:] if row[0]] == [
        ["3.1", "no answer"],
        ["1.1", 'only white space: "\\n\\n "'],
        ["1.2", "empty"],
        ["2.1", "weather({})"],
    ]


def test_a_difference_in_the_middle_of_long_answers_is_shown(answer_rows):
    own, baseline = ([Answer(row=1, text=f"{'a' * 2000} {word} {'z' * 2000}")] for word in ("cat", "dog"))
    _, (_, shown, other), _ = answer_rows(own, baseline)

    assert "a cat z" in shown and "a dog z" in other and len(shown) <= 600
