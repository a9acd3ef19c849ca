from pathlib import Path

import pytest
from cell_runner import cell_config

from matrixrun.cell import outputs
from matrixrun.cell.outputs import Answer
from matrixrun.core.cell import Cell
from matrixrun.core.config import CellConfig
from matrixrun.core.errors import ConfigError
from matrixrun.results.checks.evaluate import run_checks
from matrixrun.runner.validation import CellValidator

DATA = [{"prompt": "Sky?", "expected": "blue"}, {"prompt": "Blood?", "expected": ["red", "crimson"]}]


def check_texts(out, answers, **workload):
    """Run the checks on answers given as texts or (row, text) pairs. Return the failure's message."""
    pairs = answers if answers and isinstance(answers[0], tuple) else enumerate(answers, 1)
    outputs.append(out, [Answer(row=row, text=text) for row, text in pairs], phase=1, replica=0)
    cause = run_checks(CellConfig(cell_config(workload={"data": DATA, **workload})), out, {}, out)
    assert cause is None or cause.kind == "assertion"
    return cause and cause.message


def test_right_answers_pass_in_any_order(tmp_path):
    assert check_texts(tmp_path, [(2, "Crimson."), (1, " It is BLUE")]) is None


def test_a_wrong_answer_shows_the_row_the_expected_and_the_found(tmp_path):
    message = "expected: row 2 ('Blood?'): expected 'red' or 'crimson', found 'Green\\n'"
    assert check_texts(tmp_path, ["blue", "Green\n"]) == message


def test_many_long_wrong_answers_make_a_short_message(tmp_path):
    message = check_texts(tmp_path, ["x" * 10_000] * 100, rows=100)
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
    assert (check_texts(tmp_path, [text], data=[{"prompt": "?", "expected": expected}]) is None) == passes


@pytest.mark.parametrize(
    ("answers", "found"),
    [
        ([], "found 0: none for rows 1, 2"),
        ([(1, "blue")], "found 1: none for row 2"),
        ([(1, "blue"), (1, "blue")], "found 2: none for row 2; several for row 1"),
        ([(1, "blue"), (2, "red"), (3, "red")], "found 3: unexpected row 3"),
    ],
)
def test_each_row_needs_one_answer(tmp_path, answers, found):
    assert check_texts(tmp_path, answers) == f"count: expected one answer for each of 2 rows, {found}"


def test_blank_text_fails_by_default(tmp_path):
    assert check_texts(tmp_path, ["a", " \n"], data=["p", "q"]).startswith("non_empty: row 2 ('q')")


@pytest.mark.parametrize(
    ("workload", "fails"),
    [
        ({}, True),
        ({"load": {"concurrency": 2}}, False),
        ({"load": {"concurrency": 2}, "checks": {"non_empty": True}}, True),
    ],
)
def test_random_tokens_under_a_load_may_be_continued_with_white_space(tmp_path, workload, fails):
    assert bool(check_texts(tmp_path, ["a", " "], data={"generator": "tokens"}, rows=2, **workload)) == fails


def test_contains_requires_every_text_in_every_answer(tmp_path):
    message = check_texts(tmp_path, ["blue sky!", "red sky"], checks={"contains": ["sky", "!"]})
    assert message == "contains: row 2 ('Blood?'): expected text that contains '!', found 'red sky'"


def test_a_cell_with_no_answers_fails_even_with_checks_disabled(tmp_path):
    off = {"count": False, "non_empty": False, "expected": False}
    assert check_texts(tmp_path, [], checks=off)
    assert check_texts(tmp_path, [""], checks=off) is None


@pytest.mark.parametrize(
    "content",
    [None, b'{"format": 1, "row": 1, "te', b'{"format": 2, "row": 1, "text": "a"}', b"[]", b"\xff\n"],
)
def test_missing_or_damaged_outputs_fail(tmp_path, content):
    if content is not None:
        (tmp_path / "outputs.jsonl").write_bytes(content)
    cause = run_checks(CellConfig(cell_config(workload={"data": ["p"]})), tmp_path, {}, tmp_path)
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
        ({"checks": {"adapters": True}}, "checks.adapters", "could never fail"),
        ({"checks": {"structure": True}}, "checks.structure", "could never fail"),
        ({"checks": {"regex": "("}}, "checks.regex", "not a regular expression"),
        ({"checks": {"json_schema": {"type": "objet"}}}, "checks.json_schema", "not a JSON Schema"),
        ({"checks": {"finish_reason": "stopp"}}, "checks.finish_reason", "did you mean 'stop'?"),
        ({"checks": {"function": "job.py"}}, "checks.function", "module:name"),
        ({"checks": {"max_peak_memory": 20}}, "checks.max_peak_memory", "such as 20GiB"),
        ({"checks": {"min_tokens_per_second": 0}}, "checks.min_tokens_per_second", "above 0"),
        ({"checks": {"cosine": 0.9}}, "checks.cosine", "for the task embed or classify, not generate"),
        ({"task": "embed", "checks": {"cosine": 2}}, "checks.cosine", "up to 1"),
        (
            {"sampling": {"structured_outputs": {"choice": [True]}}},
            "sampling.structured_outputs",
            "in quotes",
        ),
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
        ({"sampling": {"n": 0}}, "sampling", "n must be a whole number from 1"),
        ({"sampling": {"n": 2}}, "sampling.n", "a temperature above 0"),
        ({"phases": [{"repeats": 2}]}, "phases", "did you mean 'repeat'?"),
        ({"phases": [{"rows": "two"}]}, "phases", "from 1"),
    ],
)
def test_validate_reports_an_invalid_workload(workload, key, words):
    with pytest.raises(ConfigError) as caught:
        validate(cell_config(workload=workload))
    assert caught.value.where == f"origin of workload.{key}"
    assert words in f"{caught.value.problem} {caught.value.hint}"


def test_the_default_workload_is_valid_and_drivers_without_a_model_are_not_validated():
    validate(cell_config())
    validate(cell_config(driver="command", command=["true"], workload={"task": "?"}))


def validate(config):
    cell = Cell(suite="s", id="c", axes={}, config={**config, "model": {**config["model"], "id": "m"}})
    CellValidator(Path(), lambda cell, key: f"origin of {key}").validate_cell(cell)


def check_answers(out, answers, metrics=None, **workload):
    """Run the checks on answers given as fields, with one row each unless `data` is set."""
    outputs.append(out, [Answer(row=n, **fields) for n, fields in enumerate(answers, 1)], phase=1, replica=0)
    config = cell_config(workload={"data": ["p"] * len(answers), **workload})
    validate(config)
    cause = run_checks(CellConfig(config), out, metrics or {}, out)
    return cause and cause.message


CAT_SCHEMA = {"type": "object", "properties": {"legs": {"type": "integer"}}, "required": ["legs"]}


@pytest.mark.parametrize(
    ("checks", "good", "bad", "words"),
    [
        ({"regex": r"\d{2}"}, "is 42.", "is 4.", r"a match of '\\d{2}', found 'is 4.'"),
        (
            {"json_schema": CAT_SCHEMA},
            ' {"legs": 4}',
            '{"legs": "4"}',
            "$.legs: '4' is not of type 'integer'",
        ),
        ({"json_schema": True}, "[]", "[NaN]", "expected JSON (it has no NaN)"),
        ({"json_schema": True}, "0", "[" * 100_000, "expected JSON"),
        ({"no_repetition": True}, "ha " * 15, "so " + "I am sure. " * 6, "the same 6 times in a row"),
        ({"no_repetition": 7}, "I am sure. " * 6, "ha " * 16, "the same 16 times"),
        ({"no_repetition": True}, "- " * 20 + " ".join(map(str, range(30))), "- " * 20, "no loop"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_a_check_on_text_passes_the_good_row_and_shows_the_bad(tmp_path, checks, good, bad, words):
    message = check_answers(tmp_path, [{"text": good}, {"text": bad}], checks=checks)
    assert message.startswith(f"{next(iter(checks))}: row 2 ('p'): expected")
    assert words in message


def test_a_loop_is_found_in_tokens_where_text_has_no_spaces(tmp_path):
    answer = {"text": "哈" * 20, "token_ids": [7] * 20}
    assert "the same 20 times" in check_answers(tmp_path, [answer], checks={"no_repetition": True})


def test_an_external_schema_reference_fails_and_is_not_fetched(tmp_path):
    (tmp_path / "any.json").write_text("{}")
    checks = {"json_schema": {"$ref": (tmp_path / "any.json").as_uri()}}
    assert "found a $ref to 'file:" in check_answers(tmp_path, [{"text": "1"}], checks=checks)


def test_the_finish_reason_is_checked(tmp_path):
    answers = [{"text": "a", "finish_reason": reason} for reason in ("stop", "length")]
    message = "finish_reason: row 2 ('p'): expected the finish reason stop, found length after 'a'"
    assert check_answers(tmp_path, answers, checks={"finish_reason": "stop"}) == message


@pytest.mark.parametrize(
    ("structure", "good", "bad", "words"),
    [
        ({"choice": ["yes", "no"]}, "no", "nope", "'yes' or 'no'"),
        ({"regex": "a|ab"}, "ab", "abc", "all of it to match"),
        ({"json": CAT_SCHEMA}, '{"legs": 4}', "{}", "'legs' is a required property"),
        ({"json": '{"type": "array"}'}, "[]", "{}", "not of type 'array'"),
        ({"json_object": True}, "{}", "[]", "not of type 'object'"),
    ],
)
def test_a_structured_answer_is_checked_against_its_phases_constraint(tmp_path, structure, good, bad, words):
    phases = [{"rows": 1}, {"rows": 2, "sampling": {"structured_outputs": structure}}]
    answers = [{"text": bad}, {"text": good}, {"text": bad, "finish_reason": "length"}]
    message = check_answers(tmp_path, answers, phases=phases)
    assert message.startswith("structure: row 3 ")
    assert words in message
    assert message.endswith("cut off at workload.sampling.max_tokens")


@pytest.mark.parametrize(
    ("vector", "expected"),
    [
        ([0.1, 0.2], None),
        ([0.1, float("nan")], "expected finite numbers, found 1 of 2 that are not"),
        ([float("inf"), 1.0], "expected finite numbers, found 1 of 2 that are not"),
        ([0.0, 0.0], "expected a vector, found 2 zeros"),
        (None, "expected a vector, found none"),
        ([1.0, 2.0, 3.0], "expected 2 numbers, found 3"),
    ],
)
def test_an_embedding_must_be_finite_and_have_the_right_dimensions(tmp_path, vector, expected):
    message = check_answers(tmp_path, [{"embedding": vector}], task="embed", checks={"dimensions": 2})
    assert (message and message.partition("): ")[2]) == expected


@pytest.mark.parametrize(
    ("texts", "checks", "words"),
    [
        ("xyzab", {}, None),
        ("xbzab", {}, None),
        (
            "xbzab",
            {"adapters": 0.6},
            "expected 'one' to change 60% of its answers, found 1 of 2; row 2 ('q')",
        ),
        (
            "xyaab",
            {},
            "'two' to change 50% of its answers, found 0 of 1; row 3 ('p') is 'a' with it and without",
        ),
    ],
)
def test_each_adapter_must_change_the_base_models_answers(tmp_path, texts, checks, words):
    data = [{"prompt": p, "adapter": a} for p, a in (("p", "one"), ("q", "one"), ("p", "two"))]
    message = check_answers(tmp_path, [{"text": text} for text in texts], data=data, checks=checks)
    assert words in message if words else message is None


@pytest.mark.parametrize(
    ("checks", "expected"),
    [
        ({"min_tokens_per_second": 50, "max_load_seconds": "2m", "max_peak_memory": "3GiB"}, None),
        ({"min_tokens_per_second": 51}, "expected tokens_per_second of at least 51, found 50"),
        ({"max_load_seconds": "1m"}, "expected load_seconds of at most 60, found 90.5"),
        ({"max_peak_memory": "2 GB"}, "expected peak_memory of at most 2 GiB, found 3 GiB"),
        (
            {"max_peak_gpu_memory": "2Gi"},
            "expected peak_gpu_memory of at most 2 GiB, found that it was not measured",
        ),
    ],
)
def test_a_metric_is_checked_against_its_bound(tmp_path, checks, expected):
    metrics = {"tokens_per_second": 50, "load_seconds": 90.5, "peak_memory": 3 * 2**30}
    message = check_answers(tmp_path, [{"text": "a"}], metrics, checks=checks)
    assert (message and message.partition(": ")[2]) == expected
