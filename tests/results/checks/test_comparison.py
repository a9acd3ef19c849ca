import pytest
from cell_runner import cell_config

from matrixrun.cell.outputs import Answer
from matrixrun.core.config import CellConfig
from matrixrun.results.checks.comparison import compare_answers


def answer(tokens, runners_up=(), finish_reason="length", **changes):
    """Build an answer in which each token is the likeliest at its step, followed by `runners_up`."""
    fields = {
        "text": " ".join(map(str, tokens)),
        "top_logprobs": [[[candidate, -1.0] for candidate in (token, *runners_up)] for token in tokens],
    }
    return Answer(row=1, token_ids=list(tokens), finish_reason=finish_reason, **fields | changes)


def compare(actual, baseline, task="generate", **checks):
    return compare_answers(
        CellConfig(cell_config(workload={"task": task, "data": ["p"], "checks": checks})),
        [actual],
        [baseline],
    )


def test_equal_answers_agree():
    assert compare(answer([1, 2]), answer([1, 2]), exact=True) is None


def test_a_near_tie_may_go_either_way_unless_exact_is_asked_for():
    actual, baseline = answer([1, 2, 8], [3]), answer([1, 3, 9], [2])
    assert compare(actual, baseline) is None
    message = "row 1 ('p'): expected '1 3 9', found '1 2 8' (token 2 is 2 against 3)"
    assert compare(actual, baseline, exact=True) == message


def test_each_sides_token_must_be_in_the_others_top_n():
    assert "2 is not in the baseline's top 5" in compare(answer([1, 2], [3]), answer([1, 3], [7]))
    assert "3 is not in the cell's top 5" in compare(answer([1, 2], [7]), answer([1, 3], [2]))


def test_only_the_top_n_count_however_many_were_stored():
    actual, baseline = answer([2], [3]), answer([3], [10, 11, 12, 13, 2])
    assert "top 5" in compare(actual, baseline)
    assert compare(actual, baseline, top_n=6) is None


def test_without_log_probabilities_a_difference_is_not_excused():
    assert "log-probabilities are missing" in compare(answer([2], [3]), answer([3], top_logprobs=None))


@pytest.mark.parametrize(
    ("actual", "reason"),
    [
        (answer([1, 2]), "2 tokens against 3"),
        (answer([1, 2], finish_reason="stop"), "2 tokens against 3"),
        (answer([1, 2, 3, 4]), "4 tokens against 3"),
        (answer([1, 5], [2]), "2 tokens against 3"),
        (answer([]), "the text differs"),
        (answer([1, 2, 3], text="123"), "the text differs"),
    ],
)
def test_an_answer_that_is_cut_off_or_wrongly_decoded_differs(actual, reason):
    assert compare(actual, answer([1, 2, 3], [5])).endswith(f"({reason})")


def test_after_a_near_tie_an_answer_may_stop_by_itself():
    assert compare(answer([1, 5], [2], finish_reason="stop"), answer([1, 2, 3], [5])) is None


def test_a_server_may_leave_out_the_token_that_ends_an_answer():
    whole = answer([1, 2, 0], finish_reason="stop", text="1 2")
    assert compare(answer([1, 2], finish_reason="stop"), whole) is None
    assert "2 tokens against 3" in compare(answer([1, 2], finish_reason="length"), whole)
    assert "2 tokens against 3" in compare(answer([1, 2], finish_reason="stop", text="1"), whole)


def test_a_long_answer_is_shown_where_it_differs():
    message = compare(answer([1] * 500 + [22]), answer([1] * 500 + [33]))
    assert "1 33', found ...'" in message
    assert len(message) < 300


def test_a_row_on_one_side_only_differs():
    one, two = Answer(row=1, text="a"), Answer(row=2, text="b")
    config = cell_config(workload={"data": ["p", "q"]})
    assert (
        compare_answers(CellConfig(config), [one], [one, two])
        == "row 2 ('q'): expected an answer, found none"
    )
    assert (
        compare_answers(CellConfig(config), [one, two], [one]) == "row 2 ('q'): expected no answer, found one"
    )


@pytest.mark.parametrize(
    ("vector", "checks", "expected"),
    [
        ([6.0, 8.01], {}, None),
        ([4.0, 3.0], {}, "expected a cosine of at least 0.999, found 0.960000"),
        ([4.0, 3.0], {"cosine": 0.95}, None),
        ([6.0, 8.0], {"exact": True}, "expected the same numbers, found others, with a cosine of 1.000000"),
        ([0.0, 0.0], {}, "expected a cosine of at least 0.999, found nan"),
        ([3.0, float("nan")], {}, "expected a cosine of at least 0.999, found nan"),
        ([3.0], {}, "expected 2 numbers, found 1"),
    ],
)
def test_embeddings_are_compared_by_cosine(vector, checks, expected):
    message = compare(Answer(row=1, embedding=vector), Answer(row=1, embedding=[3.0, 4.0]), "embed", **checks)
    assert (message and message.partition("): ")[2]) == expected


def test_classifications_need_the_same_label_and_similar_probabilities():
    def scored(*probabilities, label="a"):
        return Answer(row=1, text=label, probabilities=list(probabilities))

    assert compare(scored(0.9), scored(0.901), "classify") is None
    assert "cosine" in compare(scored(0.9), scored(0.1), "classify")
    assert "expected a score near -8.6, found -6.9" in compare(scored(-6.9), scored(-8.6), "classify")
    assert "expected 'a', found 'b'" in compare(
        scored(0.499, 0.501, label="b"), scored(0.501, 0.499), "classify"
    )
