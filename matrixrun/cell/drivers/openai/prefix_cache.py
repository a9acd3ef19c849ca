"""Keeps a server's prefix cache from answering a prompt that it has seen before.

Prompts that share only their start, such as a system prompt, still share it, as they would in production.
"""

import hashlib
from collections import Counter
from dataclasses import replace
from typing import Any

from matrixrun.cell.workload.rows import Row

_VARIED_TOKENS = 4


class Salts:
    """Gives the first use of every prompt one salt, the second use another, and so on."""

    def __init__(self, seed: str) -> None:
        self._seed = seed  # Empty for a server whose cache is empty.
        self._uses: Counter[int] = Counter()

    def next(self, row: Row) -> str:
        """Return the salt for this use of the row's prompt, or "" if the server cannot have seen it."""
        key = hash((row.asked, row.adapter))
        earlier = self._uses[key]
        self._uses[key] += 1
        return _digest(f"{self._seed}:{earlier}") if self._seed or earlier else ""

    def warmup(self, number: int) -> str:
        return _digest(f"{self._seed}:warmup:{number}")


def vary_start(row: Row, salt: str) -> Row:
    """Return the row with other first tokens, for a server that takes no salt."""
    if row.tokens:
        # The ids are drawn from the prompt's own range, since the size of the vocabulary is not known.
        low, span = min(row.tokens), max(row.tokens) - min(row.tokens) + 1
        first = [low + int(salt, 16) // span**index % span for index in range(_VARIED_TOKENS)]
        return replace(row, tokens=(*first, *row.tokens[_VARIED_TOKENS:])[: len(row.tokens)])
    tag = f"[{salt}] "
    if not row.messages:
        return replace(row, prompt=f"{tag}{row.prompt}")
    first_message, *others = row.messages
    content: Any = first_message.get("content") or ""
    content = tag + content if isinstance(content, str) else [{"type": "text", "text": tag}, *content]
    return replace(row, messages=[{**first_message, "content": content}, *others])


def _digest(text: str) -> str:
    return hashlib.sha256(text.encode()).hexdigest()[:8]
