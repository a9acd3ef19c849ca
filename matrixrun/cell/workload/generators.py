"""Generates rows that need no file. A generator gives the same rows on every machine."""

import base64
import random
import struct
import zlib
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

from matrixrun.cell.mistakes import WorkloadError, require_keys, whole

_MAX_TOKENS = 50_000_000
_COLOURS = (("red", (255, 0, 0)), ("blue", (0, 0, 255)), ("green", (0, 160, 0)))
_OPENINGS = (
    "The capital of France is",
    "Once upon a time, there was a",
    "The three primary colours are red,",
    "To make a cup of tea, first boil the",
)
_COPYING_ROWS = 200
_WORDS = (
    *("cup", "hat", "box", "car", "pen", "bag", "door", "book", "ball", "coat", "chair", "lamp"),
    *("tree", "fish", "bird", "rain", "sun", "road", "ship", "wall", "milk", "salt", "king", "farm"),
)


def generate(key: str, source: Mapping[str, Any], count: int | None) -> list[Any]:
    """Return the rows for `{generator: NAME, ...}`, which is the value of the config key `key`."""
    name = str(source.get("generator"))
    generator, defaults = _GENERATORS.get(name, (None, {}))
    if generator is None and "generator" in source:
        raise WorkloadError(key, f"there is no generator named {name!r}", name, _GENERATORS)
    require_keys(key, "generated data", source, ("generator", *defaults))
    if generator is None:
        raise WorkloadError(key, "generated data needs a generator", "", _GENERATORS)
    # Only an option whose default is 0, which is the seed, may be 0.
    options = {
        option: whole(key, option, source.get(option, default), least=min(default, 1))
        for option, default in defaults.items()
    }
    if (total := options.get("length", 0) * (count or len(_OPENINGS))) > _MAX_TOKENS:
        raise WorkloadError(key, f"rows × length is {total:,} tokens, and the limit is {_MAX_TOKENS:,}")
    return generator(count, **options)


def tokens(count: int | None, *, length: int, vocabulary: int, seed: int) -> list[Any]:
    """Return prompts of random token ids, which need no tokenizer and have an exact length."""
    # Python guarantees the same numbers in every version only for `random()`.
    draw = random.Random(seed).random
    # The lowest ids are often special tokens.
    first = vocabulary // 10
    return [
        {"tokens": [first + int(draw() * (vocabulary - first)) for _ in range(length)]}
        for _ in range(count or len(_OPENINGS))
    ]


def openings(count: int | None) -> list[Any]:
    """Return unfinished sentences, which any language model can continue."""
    return list(_OPENINGS)


def copying(count: int | None, *, seed: int) -> list[Any]:
    """Return a line of words and its copy without the last word, which is the expected text.

    Even a small model gets most of these right with one token, so they can measure accuracy on a CPU.
    """
    draw, rows = random.Random(seed).random, []
    for _ in range(count or _COPYING_ROWS):
        unused = list(_WORDS)
        *words, last = (unused.pop(int(draw() * len(unused))) for _ in range(4))
        rows.append({"prompt": f"{' '.join(words)} {last}\n{' '.join(words)}", "expected": last})
    return rows


def colours(count: int | None) -> list[Any]:
    """Return images of one colour each, with the colour's name as the expected text."""
    rows = []
    for index in range(count or len(_COLOURS)):
        repeat, position = divmod(index, len(_COLOURS))
        name, rgb = _COLOURS[position]
        # Sizes differ so that the engine encodes each image and does not find it in its cache.
        image = _solid_png_url(rgb, 224 + repeat % 100)
        rows.append(
            {"prompt": "What colour is this image? Answer in one word.", "images": [image], "expected": name}
        )
    return rows


@cache
def _solid_png_url(rgb: tuple[int, int, int], side: int) -> str:
    chunks = (
        b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 2, 0, 0, 0),
        b"IDAT" + zlib.compress((b"\0" + bytes(rgb) * side) * side),
        b"IEND",
    )
    body = b"".join(
        struct.pack(">I", len(chunk) - 4) + chunk + struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks
    )
    return "data:image/png;base64," + base64.b64encode(b"\x89PNG\r\n\x1a\n" + body).decode()


# Each generator's function, and the defaults of its options.
_GENERATORS: dict[str, tuple[Callable[..., list[Any]], dict[str, int]]] = {
    "colours": (colours, {}),
    "copying": (copying, {"seed": 0}),
    "openings": (openings, {}),
    "tokens": (tokens, {"length": 32, "vocabulary": 1000, "seed": 0}),
}
