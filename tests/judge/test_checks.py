import pytest
from cell_support import cell_config

from matrixrun.cell import outputs
from matrixrun.cell.outputs import Answer
from matrixrun.judge.checks import check, validate

DATA = [{"prompt": "Sky?", "expected": "blue"}, {"prompt": "Blood?", "expected": ["red", "crimson"]}]


def judged(out, answers, **workload):
    pairs = answers if answers and isinstance(answers[0], tuple) else enumerate(answers, 1)
    outputs.append(out, [Answer(row=row, text=text) for row, text in pairs], phase=1, replica=0)
    cause = check(cell_config(workload={"data": DATA, **workload}), out, {})
    assert cause is None or cause.kind == "assertion"
    return cause and cause.message


def test_right_answers_pass_in_any_order(tmp_path):
    assert judged(tmp_path, [(2, "Crimson."), (1, " It is BLUE")]) is None


def test_a_wrong_answer_shows_the_row_the_expected_and_the_found(tmp_path):
    message = "expected: row 2 ('Blood?'): expected 'red' or 'crimson', found 'Green\\n'"
    assert judged(tmp_path, ["blue", "Green\n"]) == message


def test_many_long_wrong_answers_make_a_short_message(tmp_path):
    message = judged(tmp_path, ["x" * 10_000] * 100, rows=100)
    assert "100 of 100 fail: rows 1, 2," in message
    assert len(message) < 500


@pytest.mark.parametrize(
    ("expected", "text", "passes"),
    [
        ("red", "coloured", False),
        ("red", "reddish", False),
        ("red", "**Red**", True),
        (8, "18", False),
        (8, "8.", True),
        ("caf", "café", False),
        ("New York", "new\nyork", True),
        ("c++", "It is C++17", True),
        ("a.c", "abc", False),
        ("红", "是红色的", True),
    ],
)
def test_expected_text_is_whole_words_in_any_case(tmp_path, expected, text, passes):
    assert (judged(tmp_path, [text], data=[{"prompt": "?", "expected": expected}]) is None) == passes


@pytest.mark.parametrize(
    ("answers", "found"),
    [
        ([], "found 0: none for rows 1, 2"),
        ([(1, "blue")], "found 1: none for row 2"),
        ([(1, "blue"), (1, "blue")], "found 2: none for row 2; several for row 1"),
        ([(1, "blue"), (2, "red"), (3, "red")], "found 3: unasked row 3"),
    ],
)
def test_each_row_needs_one_answer(tmp_path, answers, found):
    assert judged(tmp_path, answers) == f"count: expected one answer for each of 2 rows, {found}"


def test_blank_text_fails_by_default(tmp_path):
    assert judged(tmp_path, ["a", " \n"], data=["p", "q"]).startswith("non_empty: row 2 ('q')")


def test_contains_wants_every_text_in_every_answer(tmp_path):
    message = judged(tmp_path, ["blue sky!", "red sky"], checks={"contains": ["sky", "!"]})
    assert message == "contains: row 2 ('Blood?'): expected text that contains '!', found 'red sky'"


def test_checks_turn_off_but_no_answer_at_all_never_passes(tmp_path):
    off = {"count": False, "non_empty": False, "expected": False}
    assert judged(tmp_path, [], checks=off)
    assert judged(tmp_path, [""], checks=off) is None


@pytest.mark.parametrize(
    "content",
    [None, b'{"format": 1, "row": 1, "te', b'{"format": 2, "row": 1, "text": "a"}', b"[]", b"\xff\n"],
)
def test_missing_or_damaged_outputs_fail(tmp_path, content):
    if content is not None:
        (tmp_path / "outputs.jsonl").write_bytes(content)
    cause = check(cell_config(workload={"data": ["p"]}), tmp_path, {})
    assert (cause.kind, cause.message.partition(":")[0]) == ("assertion", "outputs")


@pytest.mark.parametrize(
    ("workload", "key", "words"),
    [
        ({"task": "caht"}, "task", "did you mean 'chat'?"),
        ({"checks": {"nonempty": True}}, "checks.nonempty", "did you mean 'non_empty'?"),
        ({"checks": {"count": 3}}, "checks.count", "true or false"),
        ({"checks": {"contains": ""}}, "checks.contains", "must be text"),
        ({"checks": {"contains": []}}, "checks.contains", "could never fail"),
        ({"checks": {"expected": True}}, "checks.expected", "could never fail"),
        ({"data": "nowhere.jsonl"}, "data", "No such file"),
        ({"data": "Hello"}, "data", "write a list"),
        ({"data": 3}, "data", "a list of rows"),
        ({"data": []}, "data", "no rows"),
        ({"data": {"generator": "colors"}}, "data", "did you mean 'colours'?"),
        ({"data": {"generator": "colours"}}, "data", "workload.task=chat"),
        ({"data": ["a", {"promt": "b"}]}, "data", "row 2 has the unknown key 'promt' did you mean 'prompt'?"),
        ({"data": [{"expected": "b"}]}, "data", "row 1 needs a prompt"),
        ({"data": [{"prompt": "a", "expected": True}]}, "data", "in quotes"),
        ({"task": "chat", "data": [{"messages": ["hi"]}]}, "data", "{role, content}"),
        ({"task": "chat", "data": [{"prompt": "a", "images": "no.png"}]}, "data", "no image file no.png"),
        ({"rows": 0}, "rows", "from 1"),
        ({"sampling": {"n": 2}}, "sampling", "n must be 1"),
        ({"phases": [{"repeats": 2}]}, "phases", "did you mean 'repeat'?"),
        ({"phases": [{"rows": "two"}]}, "phases", "from 1"),
    ],
)
def test_a_mistake_in_a_workload_is_found_beforehand(workload, key, words):
    found, problem, hint = validate(cell_config(workload=workload))
    assert found == f"workload.{key}"
    assert words in f"{problem} {hint}"


def test_the_default_workload_is_valid_and_a_driver_without_one_is_not_asked():
    assert validate(cell_config()) is None
    assert validate(cell_config(driver="command", workload={"task": "?"})) is None
