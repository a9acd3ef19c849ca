"""Compares the log-probabilities that two cells give to the tokens of one prompt.

Both cells read the same tokens, so every position can be compared. Generated text cannot be after a near tie.
"""

import math
from itertools import accumulate

from matrixrun.cell.outputs import Answer
from matrixrun.results.checks.answer_checks import Mismatch

# One token is too noisy to judge, and the mean of a long prompt would hide a fault in one part of it.
_WINDOW = 16


def compare_prompt_logprobs(actual: Answer, expected: Answer, limit: float) -> Mismatch:
    """Fail if the mean absolute difference is above `limit` over any 16 tokens in a row."""
    own, other = actual.prompt_logprobs, expected.prompt_logprobs
    if not own or not other:
        return "the prompt's log-probabilities", f"none from {'the baseline' if own else 'the cell'}"
    if len(own) != len(other):
        return f"a prompt of {len(other)} tokens", f"one of {len(own)}"
    if len(own) == 1:
        return "a prompt of two tokens or more", "one token, which has no log-probability"
    differences = []
    for position, (one, another) in enumerate(zip(own[1:], other[1:], strict=True), 2):
        if one is None or another is None or not math.isfinite(one - another):
            return f"a finite log-probability of prompt token {position}", f"{one} against {another}"
        differences.append(abs(one - another))
    sums, size = list(accumulate(differences, initial=0.0)), min(_WINDOW, len(differences))
    start = max(range(len(sums) - size), key=lambda start: sums[start + size] - sums[start])
    if (mean := (sums[start + size] - sums[start]) / size) <= limit:
        return None
    found = f"a mean difference of {mean:.3g} over tokens {start + 2} to {start + size + 1}"
    return f"the prompt's log-probabilities within {limit:g}", found
